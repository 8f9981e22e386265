// Products of rows of float32 values, of any order. The host defines Real, the type of the
// weights, and HAS_HIGHER if some product has more than two rows.
#include "common.cuh"

// A weight times row `other`. If that is negative, members[~other] counts rows that follow it.
struct __align__(8) Link {
    int other, parameter;
};

// What a unit's rows are. `indicator` and `square` are as in lower/layout.py.
struct __align__(16) Site {
    int slot, kind_and_states, indicator, square;
    INLINE int kind() const { return kind_and_states & 3; }
    INLINE int states() const { return kind_and_states >> 2; }
    INLINE float low() const { return kind() == SPIN ? -1.0f : 0.0f; }
};

// Products for scores and statistics: row `row` times a link.
struct Terms {
    const int* rows;
    const Link* links;
    const int* members;
    int count;
};

INLINE Quad<float> product(const Chains& chains, const int* members, int other, int quad) {
    if (!HAS_HIGHER || other >= 0) return chains.at(other, quad);
    Quad<float> total = {1, 1, 1, 1};
    for (int place = 1; place <= members[~other]; ++place) {
        Quad<float> value = chains.at(members[~other + place], quad);
        UNROLLED(c, 4) total[c] *= value[c];
    }
    return total;
}

INLINE Quad<float> term_value(const Chains& chains, const Terms& terms, int term, int quad) {
    Quad<float> value = product(chains, terms.members, terms.links[term].other, quad);
    Quad<float> own = chains.at(terms.rows[term], quad);
    UNROLLED(c, 4) value[c] *= own[c];
    return value;
}

// Calls body(quad, team, teams). A team is a thread for each quad, and takes every `teams`-th
// item of work. So a warp reads neighbouring chains, and a thread can keep sums for its own.
template <class Body>
INLINE void over_quads(const Chains& chains, Body body) {
    int threads = gridDim.x * blockDim.x, teams = max(1, threads / chains.quads);
    for (int place = blockIdx.x * blockDim.x + threadIdx.x; place < teams * chains.quads;
         place += threads)
        body(place % chains.quads, place / chains.quads, teams);
}

INLINE Quad<double> score_share(const Chains& chains, const Terms& terms, const Real* weights,
                                int quad, int team, int teams) {
    Quad<double> total = {};
#pragma unroll 4
    for (int term = team; term < terms.count; term += teams) {
        Quad<float> value = term_value(chains, terms, term, quad);
        double weight = weights[terms.links[term].parameter];
        UNROLLED(c, 4) total[c] += weight * value[c];
    }
    return total;
}
