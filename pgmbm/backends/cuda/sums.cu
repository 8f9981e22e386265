// Sums of products of rows: over terms for each chain's score, and over chains for the gradient.
#include "products.cuh"

// `sample_weights` is [team][quad], for the host to add up.
KERNEL score(Chains chains, Terms terms, const Real* weights, Quad<double>* sample_weights) {
    over_quads(chains, [&](int quad, int team, int teams) {
        sample_weights[team * chains.quads + quad] =
            score_share(chains, terms, weights, quad, team, teams);
    });
}

// Chains, and the share of each. Those that are ignored have 0, and may hold anything.
struct Phase {
    Chains chains;
    const Quad<float>* sample_weights;
    int quads;
};

INLINE float statistic(const Phase& phase, const Terms& terms, int term, int lane, int lanes) {
    float total = 0;
#pragma unroll 2
    for (int quad = lane; quad < phase.quads; quad += lanes) {
        Quad<float> value = term_value(phase.chains, terms, term, quad),
                    share = phase.sample_weights[quad];
        UNROLLED(c, 4) total += share[c] == 0 ? 0 : share[c] * value[c];
    }
    return total;
}

// `lanes` neighbouring threads, a power of two, share a term.
KERNEL contrast(Phase first, Phase second, Terms terms, int lanes, float* gradient) {
    i64 whole_warps = ((i64)terms.count * lanes + WARP - 1) / WARP * WARP;
    int shift = __popc(lanes - 1), lane = threadIdx.x & (lanes - 1);
    OVER_GRID(place, whole_warps) {
        int term = min((int)(place >> shift), terms.count - 1);
        float total = statistic(first, terms, term, lane, lanes) -
                      statistic(second, terms, term, lane, lanes);
        for (int apart = 1; apart < lanes; apart *= 2)
            total += __shfl_xor_sync(WHOLE_WARP, total, apart);
        if (lane == 0 && place >> shift == term) gradient[terms.links[term].parameter] = total;
    }
}
