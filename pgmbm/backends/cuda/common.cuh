// What every kernel shares: the chains, random numbers, and a barrier for the whole grid.
//
// A kernel must be right for any number of blocks and threads that its host code may choose.
// Floats are never added atomically, so a seed gives the same result again. The host defines WARP.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#define OVER_BLOCK(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)
#define OVER_GRID(i, n) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)
#define WHOLE_WARP 0xffffffffu
#ifndef WHILE_WAITING
#define WHILE_WAITING
#endif

extern __shared__ __align__(16) u8 shared[];

// As `Update` in interface.py, and `Kind` in ir/unit_types.py.
enum Update { DRAW, MEAN, METROPOLIS, DESCEND };
enum Kind { BINARY, SPIN, GAUSSIAN, CATEGORICAL };

// One number for each of four neighbouring chains, which one instruction can load.
template <class T>
struct __align__(16) Quad {
    T of[4];
    INLINE T& operator[](int chain) { return of[chain]; }
    INLINE const T& operator[](int chain) const { return of[chain]; }
};

struct Chains {
    Quad<float>* values;  // [row][quad]
    const u32* held;      // [unit][quad], a byte for each chain; or null
    u32* arrivals;        // for `grid_barrier`
    u64 key;
    u64 tick;  // how many passes over the units these chains have drawn for
    int count, quads;

    INLINE Quad<float>& at(int row, int quad) const { return values[(i64)row * quads + quad]; }
};

// Philox4x32 with 7 rounds (Salmon et al. 2011): random bits as a function of key and counter.
INLINE Quad<u32> philox(u64 key, Quad<u32> x) {
    constexpr u32 FIRST = 0xD2511F53, SECOND = 0xCD9E8D57;
    u32 low = (u32)key, high = (u32)(key >> 32);
    UNROLLED(round, 7) {
        x = {__umulhi(SECOND, x[2]) ^ x[1] ^ low, SECOND * x[2],
             __umulhi(FIRST, x[0]) ^ x[3] ^ high, FIRST * x[0]};
        low += 0x9E3779B9u, high += 0xBB67AE85u;
    }
    return x;
}

// Every kernel takes a unit's draw from here, so the fast ones can be checked draw for draw.
INLINE Quad<u32> random_bits(const Chains& chains, u64 ticks_on, int unit, int quad) {
    u64 tick = chains.tick + ticks_on;
    return philox(chains.key, {(u32)unit, (u32)quad, (u32)tick, (u32)(tick >> 32)});
}

// Strictly between 0 and 1: the bits fill a float in [1, 2), which is then moved down.
INLINE float uniform(u32 bits) { return __uint_as_float(bits >> 9 | 0x3f800000u) - 0.99999994f; }

INLINE float sigmoid(float log_odds) { return __fdividef(1.0f, 1.0f + __expf(-log_odds)); }

// The next state of a two-state unit, by any rule but MEAN.
INLINE bool goes_high(int update, float log_odds, bool is_high, float chance) {
    if (update == DRAW) return chance * (1.0f + __expf(-log_odds)) < 1.0f;
    if (update == METROPOLIS) return is_high != (chance < __expf(is_high ? -log_odds : log_odds));
    return log_odds > 0 || (log_odds == 0 && is_high);
}

// softplus(log_odds) - softplus(log_odds - rise), where `mean` is sigmoid(log_odds).
// Steps of AIS are small, and there a Taylor series is both faster and more precise.
INLINE float softplus_gain(float log_odds, float rise, float mean) {
    if (fabsf(rise) < 0.125f) {
        float variance = mean - mean * mean, skew = 1 - 2 * mean;
        float fourth = (6 * variance - 1) / 24 + rise * skew * (1 - 12 * variance) * (1.0f / 120);
        return rise *
               (mean + rise * variance * (rise * (skew * (1.0f / 6) + rise * fourth) - 0.5f));
    }
    float before = log_odds - rise;
    return fmaxf(log_odds, 0) - fmaxf(before, 0) +
           __logf(__fdividef(1 + __expf(-fabsf(log_odds)), 1 + __expf(-fabsf(before))));
}

// All blocks must be running at once, which a cooperative launch sees to. Together they add one
// ROUND to the counter, so it never needs resetting.
INLINE void grid_barrier(u32* arrivals) {
    constexpr u32 ROUND = 1u << 20;
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
        __threadfence();
        u32 round = atomicAdd(arrivals, blockIdx.x ? 1 : ROUND + 1 - gridDim.x) / ROUND;
        while (*(volatile u32*)arrivals / ROUND == round) WHILE_WAITING;
        __threadfence();
    }
    __syncthreads();
}

// As `momentum_step` in interface.py.
INLINE void momentum_step(double& value, float& velocity, float gradient, float decay, float rate,
                          float momentum) {
    velocity = fmaf(momentum, velocity, rate * fmaf(-decay, (float)value, gradient));
    value += velocity;
}
