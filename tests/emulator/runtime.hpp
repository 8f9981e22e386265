// As much of CUDA as the kernels use, on one thread of the CPU.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <tuple>
#include <vector>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define shared (*block_memory)
#define WHILE_WAITING emulator::yield()

struct Index {
    int x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;
unsigned char (*block_memory)[];

namespace emulator {

struct Barrier {
    int waiting, round;
};
struct Warp {
    Barrier barrier;
    double offers[WARP];
};
struct Block {
    Barrier barrier;
    std::vector<Warp> warps;
    std::vector<unsigned char> memory;
};
struct Fibre {
    jmp_buf place;
    bool is_busy;
};

constexpr int STACK = 1 << 16, GUARD = 64;
static std::vector<Block> blocks;
static std::vector<Fibre*> fibres;
static Fibre* current;
static jmp_buf scheduler;
static void (*job)();

static void yield() {
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier, int count) {
    int round = barrier.round;
    if (++barrier.waiting == count) barrier = {0, round + 1};
    while (barrier.round == round) yield();
}

static void serve() {
    for (;; current->is_busy = false) {
        yield();
        job();
    }
}

// Only a fibre's start needs ucontext, whose switches are a system call each.
static void add_fibre() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = new char[STACK], context.uc_stack.ss_size = STACK;
    makecontext(&context, serve, 0);
    fibres.push_back(current = new Fibre());
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(int number) {
    current = fibres[number];
    blockIdx.x = number / blockDim.x, threadIdx.x = number % blockDim.x;
    block_memory = (unsigned char (*)[])blocks[blockIdx.x].memory.data();
    if (!_setjmp(scheduler)) _longjmp(current->place, 1);
}

// Threads take their turns backward in every other launch, so that no order can be relied on.
static bool run(int n_blocks, int n_threads, int n_bytes) {
    static bool is_backward;
    is_backward = !is_backward;
    gridDim.x = n_blocks, blockDim.x = n_threads;
    Block fresh = {{}, std::vector<Warp>(n_threads / WARP), {}};
    fresh.memory.assign(n_bytes + GUARD, 255);
    blocks.assign(n_blocks, fresh);
    int count = n_blocks * n_threads;
    while ((int)fibres.size() < count) add_fibre();
    for (int i = 0; i < count; ++i) fibres[i]->is_busy = true;
    for (bool goes_on = true; goes_on;) {
        goes_on = false;
        for (int i = 0; i < count; ++i) {
            int number = is_backward ? count - 1 - i : i;
            if (fibres[number]->is_busy) resume(number), goes_on = true;
        }
    }
    for (Block& block : blocks)
        if (memcmp(&block.memory[n_bytes], &fresh.memory[n_bytes], GUARD)) return false;
    return true;
}

// `sizes` counts each argument's words, and ends with a zero.
template <class... Types>
static int launch(void (*kernel)(Types...), int n_blocks, int n_threads, int n_bytes,
                  const char* content, const unsigned char* sizes) {
    static std::tuple<Types...> arguments;
    static void (*chosen)(Types...);
    bool fits = true;
    auto take = [&](auto& argument) {
        if (!(fits = fits && 4 * *sizes++ == sizeof argument)) return;
        memcpy((void*)&argument, content, sizeof argument);
        content += sizeof argument;
    };
    std::apply([&](auto&... each) { (take(each), ...); }, arguments);
    chosen = kernel, job = [] { std::apply(chosen, arguments); };
    return !(fits && !*sizes && run(n_blocks, n_threads, n_bytes));
}

}  // namespace emulator

#define EXPORT(name)                                                                    \
    extern "C" int launch_##name(int blocks, int threads, int bytes, const char* given, \
                                 const unsigned char* sizes) {                          \
        return emulator::launch(name, blocks, threads, bytes, given, sizes);            \
    }

static void __syncthreads() { emulator::wait(emulator::blocks[blockIdx.x].barrier, blockDim.x); }
static void __threadfence() {}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int apart) {
    emulator::Warp& warp = emulator::blocks[blockIdx.x].warps[threadIdx.x / WARP];
    warp.offers[threadIdx.x % WARP] = value;
    emulator::wait(warp.barrier, WARP);
    value = warp.offers[threadIdx.x % WARP ^ apart];
    emulator::wait(warp.barrier, WARP);
    return value;
}

static unsigned atomicAdd(unsigned* place, unsigned more) { return (*place += more) - more; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf

static float __uint_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static void sincospif(float x, float* sine, float* cosine) {
    *sine = sin(M_PI * x), *cosine = cos(M_PI * x);
}
