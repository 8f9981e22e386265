// Long runs on two-state units with pairwise weights, with a bit for each unit and chain.
//
// A block keeps its chains in shared memory for the whole run, and waits for no other block.
// A row there is `lanes` bytes, and a thread moves one unit in the eight chains of one byte.
#include "common.cuh"

constexpr int SWEEPS_PER_LOOK = 8, STEPS_PER_SUM = 16;

// Two links, to rows' bytes. Those of WARP neighbouring tasks are interleaved.
struct __align__(16) Pair {
    int first;
    float first_weight;
    int second;
    float second_weight;
};

// Sums `n_pairs` pairs, and `n_parts` results of earlier tasks, for the field of `unit`.
struct __align__(16) Task {
    int first_pair, n_pairs, unit, low, first_part, n_parts, bias, has_start;
};

// Tasks for the pieces of hubs' fields begin at `pieces`, and those that move units at `units`.
struct Colour {
    int pieces, units, end;
};

struct Wiring {
    const Task* tasks;
    const Pair* pairs;
    const float* bases;  // [task]: its sum when every bit is 0
    const Colour* colours;
    int n_colours;
    int first_score, last_score;  // tasks whose sums, times their units' values, make the score
    int n_rows, lanes, most_pieces;
};

struct Run {
    u8* bits;             // [block][row][lane]
    const double* betas;  // [step]; for AIS, the one before the first is at -1
    const float* start;   // [unit]: its field at beta = 0; or null
    int n_steps, update;
};

struct Eight {
    Quad<float> halves[2];
    INLINE float& operator[](int chain) { return halves[chain / 4][chain % 4]; }
};

// A block's view of its shared memory.
struct Block {
    const Wiring& wiring;
    double* warp_sums;  // [warp][chain]
    Eight* parts;       // [piece][lane]
    u8* marks;          // [chain]
    u8* bits;           // [row][lane]
    int lane, team, teams, n_bytes, n_chains;

    INLINE Block(const Wiring& wiring) : wiring(wiring) {
        n_bytes = wiring.n_rows * wiring.lanes, n_chains = 8 * wiring.lanes;
        warp_sums = (double*)shared;
        parts = (Eight*)(warp_sums + blockDim.x / WARP * n_chains);
        marks = (u8*)(parts + wiring.most_pieces * wiring.lanes);
        bits = marks + n_chains;
        lane = threadIdx.x % wiring.lanes;
        team = threadIdx.x / wiring.lanes, teams = blockDim.x / wiring.lanes;
    }

    INLINE u8* own(u8* all) const { return all + (i64)blockIdx.x * n_bytes; }
    INLINE u8& byte_of(int unit) const { return bits[unit * wiring.lanes + lane]; }

    INLINE void load(u8* all) const {
        OVER_BLOCK(i, n_bytes) bits[i] = own(all)[i];
        __syncthreads();
    }

    INLINE void store(u8* all) const {
        OVER_BLOCK(i, n_bytes) own(all)[i] = bits[i];
    }

    INLINE Eight field(int place, const Task& task) const {
        Eight total;
        const Pair* pair = wiring.pairs + task.first_pair;
        const u8* mine = bits + lane;
        // Each pair is fetched a turn ahead. There is padding after the last.
        Pair next = *pair;
        float base = wiring.bases[place];
        UNROLLED(c, 8) total[c] = base;
#pragma unroll 2
        for (int done = 0; done < task.n_pairs; ++done) {
            Pair now = next;
            next = *(pair += WARP);
            u32 first = mine[now.first], second = mine[now.second];
            UNROLLED(c, 8)
                if (first >> c & 1) total[c] += now.first_weight;
            UNROLLED(c, 8)
                if (second >> c & 1) total[c] += now.second_weight;
        }
#pragma unroll 2
        for (int piece = task.first_part; piece < task.first_part + task.n_parts; ++piece) {
            Eight part = parts[piece * wiring.lanes + lane];
            UNROLLED(c, 8) total[c] += part[c];
        }
        return total;
    }

    // With WEIGHS, `gain` takes the rise in the units' log normalisers since the last beta.
    template <int UPDATE, bool WEIGHS>
    INLINE void move(const Chains& chains, const Run& run, int step, Colour colour,
                     Eight& gain) const {
        if (colour.pieces < colour.units) {
            for (int place = colour.pieces + team; place < colour.units; place += teams)
                parts[(place - colour.pieces) * wiring.lanes + lane] =
                    field(place, wiring.tasks[place]);
            __syncthreads();
        }
        float beta = run.betas[step], change = WEIGHS ? run.betas[step] - run.betas[step - 1] : 0;
        int first_quad = 2 * (blockIdx.x * wiring.lanes + lane);
        for (int place = colour.units + team; place < colour.end; place += teams) {
            Task task = wiring.tasks[place];
            float span = 1 - task.low, start = run.start ? run.start[task.unit] : 0;
            float slope = span * beta, rest = span * (1 - beta) * start;
            Eight own = field(place, task);
            u32 old = byte_of(task.unit), high = 0;
            UNROLLED(half, 2) {
                Quad<u32> random = random_bits(chains, step, task.unit, first_quad + half);
                UNROLLED(i, 4) {
                    int c = 4 * half + i;
                    float log_odds = slope * own[c] + rest;
                    if (goes_high(UPDATE, log_odds, old >> c & 1, uniform(random[i])))
                        high |= 1 << c;
                    if (WEIGHS) {
                        float rise = change * (own[c] - start);
                        gain[c] += task.low * rise +
                                   softplus_gain(log_odds, span * rise, sigmoid(log_odds));
                    }
                }
            }
            byte_of(task.unit) = high;
        }
    }

    template <int UPDATE>
    INLINE void sweep(const Chains& chains, const Run& run, int step, int n_colours) const {
        Eight unused;
        for (int colour = 0; colour < n_colours; ++colour) {
            move<UPDATE, false>(chains, run, step, wiring.colours[colour], unused);
            __syncthreads();
        }
    }

    // Adds this thread's share of `factor` times the score.
    INLINE void add_score(float factor, Eight& total) const {
        for (int place = wiring.first_score + team; place < wiring.last_score; place += teams) {
            Task task = wiring.tasks[place];
            Eight own = field(place, task);
            u32 high = byte_of(task.unit);
            float if_low = factor * task.low;
            UNROLLED(c, 8) total[c] += own[c] * (high >> c & 1 ? factor : if_low);
        }
    }

    // Calls take(chain in the block, the sum of all threads' shares), and empties the shares.
    template <class Take>
    INLINE void sum_up(Eight& shares, Take take) const {
        UNROLLED(c, 8) {
            double sum = shares[c];
            for (int apart = wiring.lanes; apart < WARP; apart *= 2)
                sum += __shfl_xor_sync(WHOLE_WARP, sum, apart);
            if (threadIdx.x % WARP == lane)
                warp_sums[threadIdx.x / WARP * n_chains + 8 * lane + c] = sum;
            shares[c] = 0;
        }
        __syncthreads();
        OVER_BLOCK(chain, n_chains) {
            double sum = 0;
            for (int warp = 0; warp < blockDim.x / WARP; ++warp)
                sum += warp_sums[warp * n_chains + chain];
            take(chain, sum);
        }
        __syncthreads();
    }
};

KERNEL __launch_bounds__(MOST_THREADS) sweep(Chains chains, Wiring wiring, Run run) {
    Block block(wiring);
    block.load(run.bits);
    for (int step = 0; step < run.n_steps; ++step) {
        if (run.update == DRAW) block.sweep<DRAW>(chains, run, step, wiring.n_colours);
        else block.sweep<METROPOLIS>(chains, run, step, wiring.n_colours);
    }
    block.store(run.bits);
}

// Steps from betas[0]. The score's tasks leave out the last colour, and take off the start.
KERNEL __launch_bounds__(MOST_THREADS)
    importance(Chains chains, Wiring wiring, Run run, double* log_weights) {
    Block block(wiring);
    block.load(run.bits);
    Eight gain = {};
    ++run.betas;
    for (int step = 0; step < run.n_steps; ++step) {
        block.add_score(run.betas[step] - run.betas[step - 1], gain);
        block.move<DRAW, true>(chains, run, step, wiring.colours[wiring.n_colours - 1], gain);
        __syncthreads();
        block.sweep<DRAW>(chains, run, step, wiring.n_colours - 1);
        if ((step + 1) % STEPS_PER_SUM == 0 || step + 1 == run.n_steps)
            block.sum_up(gain, [&](int chain, double sum) {
                log_weights[blockIdx.x * block.n_chains + chain] += sum;
            });
    }
    block.store(run.bits);
}

// Metropolis sweeps that keep each chain's best state in `best`, and its score in `records`.
KERNEL __launch_bounds__(MOST_THREADS)
    cool(Chains chains, Wiring wiring, Run run, u8* best, double* records) {
    Block block(wiring);
    block.load(run.bits);
    for (int step = 0; step <= run.n_steps; ++step) {
        if (step % SWEEPS_PER_LOOK == 0 || step == run.n_steps) {
            Eight score = {};
            block.add_score(1, score);
            block.sum_up(score, [&](int chain, double sum) {
                double& record = records[blockIdx.x * block.n_chains + chain];
                if ((block.marks[chain] = sum > record)) record = sum;
            });
            u32 better = 0;
            UNROLLED(c, 8) better |= block.marks[8 * block.lane + c] << c;
            u8* kept = block.own(best);
            if (better)
                OVER_BLOCK(i, block.n_bytes) kept[i] = kept[i] & ~better | block.bits[i] & better;
            __syncthreads();
        }
        if (step < run.n_steps) block.sweep<METROPOLIS>(chains, run, step, wiring.n_colours);
    }
    block.store(run.bits);
}

// ---- To and from bits

// Fills in `pairs` and `bases` for these weights. A spin is -1 + 2 bit, so its weights are doubled
// and its -1 goes to the base. `links` holds a row and a parameter, or -1, for each half of a pair.
// A task that `has_start` takes off its unit's field in `start`.
KERNEL bind(Wiring wiring, int n_tasks, const Quad<int>* links, const signed char* lows,
            const float* weights, const float* start, Pair* pairs, float* bases) {
    OVER_GRID(place, n_tasks) {
        Task task = wiring.tasks[place];
        double base = task.bias < 0 ? 0 : weights[task.bias];
        if (task.has_start) base -= start[task.unit];
        auto bound = [&](int row, int parameter) {
            float weight = parameter < 0 ? 0 : weights[parameter];
            base += lows[row] * weight;
            return (1 - lows[row]) * weight;
        };
        for (int done = 0; done < task.n_pairs; ++done) {
            int pair = task.first_pair + done * WARP;
            Quad<int> link = links[pair];
            pairs[pair] = {link[0] * wiring.lanes, bound(link[0], link[1]), link[2] * wiring.lanes,
                           bound(link[2], link[3])};
        }
        bases[place] = base;
    }
}

INLINE i64 byte_place(int row, int byte, int n_rows, int lanes) {
    return ((i64)(byte / lanes) * n_rows + row) * lanes + byte % lanes;
}

// Sets `is_fractional` if some unit is in neither of its states.
KERNEL pack(Chains chains, const signed char* lows, int n_rows, int lanes, u8* bits,
            int* is_fractional) {
    int n_bytes = chains.quads / 2;
    OVER_GRID(item, (i64)n_rows * n_bytes) {
        int row = item / n_bytes, byte = item % n_bytes, high = 0;
        Eight value = {{chains.at(row, 2 * byte), chains.at(row, 2 * byte + 1)}};
        UNROLLED(c, 8) {
            high |= (value[c] == 1) << c;
            if (value[c] != 1 && value[c] != lows[row] && 8 * byte + c < chains.count)
                *is_fractional = 1;
        }
        bits[byte_place(row, byte, n_rows, lanes)] = high;
    }
}

KERNEL unpack(Chains chains, const signed char* lows, int n_rows, int lanes, const u8* bits) {
    OVER_GRID(item, (i64)n_rows * chains.quads) {
        int row = item / chains.quads, quad = item % chains.quads;
        u32 high = bits[byte_place(row, quad / 2, n_rows, lanes)] >> 4 * (quad % 2);
        Quad<float> value;
        UNROLLED(c, 4) value[c] = high >> c & 1 ? 1 : lows[row];
        chains.at(row, quad) = value;
    }
}
