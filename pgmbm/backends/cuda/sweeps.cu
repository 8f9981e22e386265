// Sweeps and AIS for every model: any order, any type of unit, and chains as rows of float32.
// A thread updates one unit in four chains, and the grid waits between colours.
#include "products.cuh"

struct __align__(8) Span {
    int first, last;
};

// Its units, and the pieces of their fields that are summed beforehand.
struct Colour {
    Span units, pieces;
};

struct Wiring {
    const Site* sites;  // [unit]
    const int* starts;  // [row] -> its first link
    const Link* links;
    const int* members;
    const int* units;  // in the order of a sweep
    const Colour* colours;
    const Span* pieces;  // -> links
    const Span* parts;   // [row] -> its pieces, from the first of its colour; empty for most
    int n_colours;
};

// Independent units at beta = 0, by slot. Both are null if there are none.
struct BaseDistribution {
    const float *field, *precision;
};

struct Run {
    const Real* weights;
    const double* betas;        // [step]; for AIS, the one before the first is at -1
    const Quad<float>* ladder;  // [quad], or null
    const Quad<Real>* outside;  // [row][quad]: fields from dense blocks, or null
    Quad<Real>* piece_sums;     // [piece][quad]
    BaseDistribution start;
    Span turns;  // which of a sweep's colours to take, by their places in it
    int n_steps, update, keep_means;
};

// For AIS: the terms without the last colour, and [team][quad] shares of the log weights.
struct Weighing {
    Terms unsummed;
    Quad<double>* shares;
};

// ---- One-site mathematics. Each takes a unit's conditional in four chains, and moves the unit.

INLINE float normal(Quad<u32> bits, int c) {  // Box and Muller
    float radius = sqrtf(-2 * logf((bits[c & 2] + 0.5f) * 0x1p-32f)), sine, cosine;
    sincospif(2 * uniform(bits[c | 1]), &sine, &cosine);
    return radius * (c & 1 ? sine : cosine);
}

struct Visit {
    const Chains& chains;
    Site site;
    int quad;
    Quad<u32> bits;
    u32 held;

    INLINE void put(int row, Quad<float> value) const {
        if (held) {
            Quad<float> old = chains.at(row, quad);
            UNROLLED(c, 4)
                if (held >> 8 * c & 1) value[c] = old[c];
        }
        chains.at(row, quad) = value;
    }

    // `high` is the chance, or the fact, of the upper state.
    INLINE void put_two_state(Quad<float> high) const {
        Quad<float> value, low;
        UNROLLED(c, 4) value[c] = site.low() + (1 - site.low()) * high[c], low[c] = 1 - high[c];
        put(site.slot, value);
        if (site.indicator) put(site.indicator, low), put(site.indicator + 1, high);
    }

    INLINE void draw_two_state(Quad<float> mean) const {
        Quad<float> high;
        UNROLLED(c, 4) high[c] = uniform(bits[c]) < (mean[c] - site.low()) / (1 - site.low());
        put_two_state(high);
    }

    // chance(state) gives shares of `total`. Rounding can leave the threshold unreached, and then
    // the last state that is possible is taken.
    template <class Chance>
    INLINE void draw_categorical(Quad<float> total, Chance chance) const {
        Quad<float> left;
        Quad<int> chosen = {};
        UNROLLED(c, 4) left[c] = uniform(bits[c]) * total[c];
        for (int state = 0; state < site.states(); ++state) {
            Quad<float> share = chance(state);
            UNROLLED(c, 4) {
                if (left[c] > 0 && share[c] > 0) chosen[c] = state;
                left[c] -= share[c];
            }
        }
        put_state(chosen);
    }

    INLINE void put_state(Quad<int> chosen) const {
        for (int state = 0; state < site.states(); ++state) {
            Quad<float> indicator;
            UNROLLED(c, 4) indicator[c] = chosen[c] == state;
            put(site.slot + state, indicator);
        }
    }
};

// The step's inverse temperature in each chain, and for AIS the one before it.
struct Heat {
    Quad<Real> beta;
    double now, before;
    INLINE Real mix(int c, Real own, Real start) const {
        return beta[c] * own + (1 - beta[c]) * start;
    }
};

INLINE float of_start(const float* by_slot, int slot) { return by_slot ? by_slot[slot] : 0; }

// Below, field(row) gives a row's field. With WEIGHS, `gain` takes the rise in the unit's log
// normaliser from the last beta to this one.
template <bool WEIGHS, class Field>
INLINE void two_state(const Visit& visit, const Run& run, const Heat& heat, int update, Field field,
                      Quad<double>& gain) {
    Site site = visit.site;
    Real low = site.low(), span = 1 - low, start = span * of_start(run.start.field, site.slot);
    // The scores of the lower state, and of the upper one above that.
    Quad<Real> lower = field(site.slot), gap;
    UNROLLED(c, 4) gap[c] = span * lower[c], lower[c] *= low;
    if (site.indicator) {
        Quad<Real> if_low = field(site.indicator), if_high = field(site.indicator + 1);
        UNROLLED(c, 4) gap[c] += if_high[c] - if_low[c], lower[c] += if_low[c];
    }
    Quad<float> old = {}, high;
    if (update >= METROPOLIS) old = visit.chains.at(site.slot, visit.quad);
    UNROLLED(c, 4) {
        float log_odds = heat.mix(c, gap[c], start);
        high[c] = update == MEAN ? sigmoid(log_odds)
                                 : goes_high(update, log_odds, old[c] == 1, uniform(visit.bits[c]));
        if (WEIGHS) {
            Real change = heat.now - heat.before;
            gain[c] += change * (lower[c] - low * start / span) +
                       softplus_gain(log_odds, change * (gap[c] - start), sigmoid(log_odds));
        }
    }
    visit.put_two_state(high);
}

template <bool WEIGHS, class Field>
INLINE void gaussian(const Visit& visit, const Run& run, const Heat& heat, int update, Field field,
                     Quad<double>& gain) {
    int slot = visit.site.slot;
    Real own_precision = -2 * run.weights[visit.site.square];
    Real start = of_start(run.start.field, slot), tightness = of_start(run.start.precision, slot);
    Quad<Real> own = field(slot);
    Quad<float> value;
    UNROLLED(c, 4) {
        Real precision = heat.mix(c, own_precision, tightness);
        value[c] = heat.mix(c, own[c], start) / precision;
        if (update == DRAW || update == METROPOLIS)
            value[c] += normal(visit.bits, c) / sqrtf(precision);
        if (WEIGHS) {
            // It grows as the square of the mean, which float32 cannot take differences of.
            auto log_normaliser = [&](double beta) {
                double pull = beta * own[c] + (1 - beta) * start;
                double stiffness = beta * own_precision + (1 - beta) * tightness;
                return (pull * pull / stiffness - log(stiffness)) / 2;
            };
            gain[c] += log_normaliser(heat.now) - log_normaliser(heat.before);
        }
    }
    visit.put(slot, value);
}

template <bool WEIGHS, class Field>
INLINE void categorical(const Visit& visit, const Run& run, const Heat& heat, int update,
                        Field field, Quad<double>& gain) {
    int slot = visit.site.slot, states = visit.site.states();
    auto logits = [&](int state) {
        Quad<Real> found = field(slot + state);
        UNROLLED(c, 4) found[c] = heat.mix(c, found[c], of_start(run.start.field, slot + state));
        return found;
    };
    Quad<Real> top = logits(0);
    Quad<int> best = {};
    for (int state = 1; state < states; ++state) {
        Quad<Real> found = logits(state);
        UNROLLED(c, 4)
            if (found[c] > top[c]) top[c] = found[c], best[c] = state;
    }
    if (update == DESCEND) return visit.put_state(best);
    auto chance = [&](int state) {
        Quad<Real> found = logits(state);
        Quad<float> share;
        UNROLLED(c, 4) share[c] = __expf(found[c] - top[c]);
        return share;
    };
    Quad<float> total = {};
    for (int state = 0; state < states; ++state) {
        Quad<float> share = chance(state);
        UNROLLED(c, 4) total[c] += share[c];
    }
    if (WEIGHS) {
        auto add_log_normaliser = [&](double beta, double sign) {
            Quad<double> peak = {-1e300, -1e300, -1e300, -1e300}, sum = {};
            for (int state = 0; state < states; ++state) {
                Quad<Real> own = field(slot + state);
                UNROLLED(c, 4) {
                    double logit = beta * own[c] + (1 - beta) * run.start.field[slot + state];
                    double less = exp(-fabs(logit - peak[c]));
                    sum[c] = logit > peak[c] ? sum[c] * less + 1 : sum[c] + less;
                    peak[c] = fmax(peak[c], logit);
                }
            }
            UNROLLED(c, 4) gain[c] += sign * (peak[c] + log(sum[c]));
        };
        add_log_normaliser(heat.now, 1), add_log_normaliser(heat.before, -1);
    }
    if (update != MEAN) return visit.draw_categorical(total, chance);
    for (int state = 0; state < states; ++state) {
        Quad<float> share = chance(state);
        UNROLLED(c, 4) share[c] /= total[c];
        visit.put(slot + state, share);
    }
}

// ---- Sweeps

INLINE Quad<Real> gather(const Chains& chains, const Wiring& wiring, const Real* weights,
                         Span links, int quad) {
    Quad<Real> total = {};
#pragma unroll 4
    for (int place = links.first; place < links.last; ++place) {
        Link link = wiring.links[place];
        Quad<float> value = product(chains, wiring.members, link.other, quad);
        Real weight = weights[link.parameter];
        UNROLLED(c, 4) total[c] += weight * value[c];
    }
    return total;
}

// A categorical unit's rows are all summed beforehand, so its code leaves out the gathering.
template <bool MAY_GATHER>
INLINE Quad<Real> field_of(const Chains& chains, const Wiring& wiring, const Run& run, int row,
                           int quad) {
    Span parts = wiring.parts[row], links = {wiring.starts[row], wiring.starts[row + 1]};
    Quad<Real> total = {};
    if (MAY_GATHER && parts.first == parts.last)
        total = gather(chains, wiring, run.weights, links, quad);
#pragma unroll 4
    for (int piece = parts.first; piece < parts.last; ++piece) {
        Quad<Real> part = run.piece_sums[(i64)piece * chains.quads + quad];
        UNROLLED(c, 4) total[c] += part[c];
    }
    if (run.outside) {
        Quad<Real> part = run.outside[(i64)row * chains.quads + quad];
        UNROLLED(c, 4) total[c] += part[c];
    }
    return total;
}

// A hub's field, summed by one thread, would keep the whole grid waiting.
INLINE void sum_pieces(const Chains& chains, const Wiring& wiring, const Run& run, Span pieces) {
    if (pieces.first == pieces.last) return;
    over_quads(chains, [&](int quad, int team, int teams) {
        for (int piece = team; piece < pieces.last - pieces.first; piece += teams)
            run.piece_sums[(i64)piece * chains.quads + quad] =
                gather(chains, wiring, run.weights, wiring.pieces[pieces.first + piece], quad);
    });
    grid_barrier(chains.arrivals);
}

template <bool WEIGHS>
INLINE Quad<double> move_units(const Chains& chains, const Wiring& wiring, const Run& run,
                               Span units, int step, int update, int quad, int team, int teams) {
    Heat heat = {{}, run.betas[step], WEIGHS ? run.betas[step - 1] : 0};
    UNROLLED(c, 4) heat.beta[c] = run.ladder ? heat.now * run.ladder[quad][c] : heat.now;
    auto field = [&](int row) { return field_of<true>(chains, wiring, run, row, quad); };
    auto summed = [&](int row) { return field_of<false>(chains, wiring, run, row, quad); };
    Quad<double> gain = {};
    for (int place = units.first + team; place < units.last; place += teams) {
        int unit = wiring.units[place];
        u32 held = chains.held ? chains.held[(i64)unit * chains.quads + quad] : 0;
        Visit visit = {chains, wiring.sites[unit], quad, random_bits(chains, step, unit, quad),
                       held};
        if (!HAS_OTHER_KINDS || visit.site.kind() <= SPIN)
            two_state<WEIGHS>(visit, run, heat, update, field, gain);
        else if (visit.site.kind() == GAUSSIAN)
            gaussian<WEIGHS>(visit, run, heat, update, field, gain);
        else categorical<WEIGHS>(visit, run, heat, update, summed, gain);
    }
    return gain;
}

KERNEL __launch_bounds__(THREADS, 2) sweep(Chains chains, Wiring wiring, Run run) {
    for (int step = 0; step < run.n_steps; ++step)
        for (int turn = run.turns.first; turn < run.turns.last; ++turn) {
            Colour colour = wiring.colours[turn];
            bool is_last = step == run.n_steps - 1 && turn == run.turns.last - 1;
            int update = is_last && run.keep_means ? MEAN : run.update;
            sum_pieces(chains, wiring, run, colour.pieces);
            over_quads(chains, [&](int quad, int team, int teams) {
                move_units<false>(chains, wiring, run, colour.units, step, update, quad, team,
                                  teams);
            });
            if (!is_last) grid_barrier(chains.arrivals);
        }
}

// The start's score over these units.
INLINE Quad<double> start_share(const Chains& chains, const Wiring& wiring, BaseDistribution start,
                                int n_units, int quad, int team, int teams) {
    Quad<double> total = {};
    for (int place = team; place < n_units; place += teams) {
        Site site = wiring.sites[wiring.units[place]];
        int n_slots = site.kind() == CATEGORICAL ? site.states() : 1;
        for (int slot = site.slot; slot < site.slot + n_slots; ++slot) {
            Quad<float> x = chains.at(slot, quad);
            UNROLLED(c, 4)
                total[c] += x[c] * (start.field[slot] - 0.5 * start.precision[slot] * x[c]);
        }
    }
    return total;
}

// Steps from betas[0]. In each, turn 0 weighs the chains and draws the last colour.
KERNEL __launch_bounds__(THREADS, 2)
    importance(Chains chains, Wiring wiring, Run run, Weighing weighing) {
    ++run.betas;
    for (int step = 0; step < run.n_steps; ++step)
        for (int turn = run.turns.first; turn < run.turns.last; ++turn) {
            Colour colour = wiring.colours[(turn ? turn : wiring.n_colours) - 1];
            sum_pieces(chains, wiring, run, colour.pieces);
            over_quads(chains, [&](int quad, int team, int teams) {
                Span units = colour.units;
                if (turn) {
                    move_units<false>(chains, wiring, run, units, step, DRAW, quad, team, teams);
                    return;
                }
                Quad<double> own =
                    score_share(chains, weighing.unsummed, run.weights, quad, team, teams);
                Quad<double> start =
                    start_share(chains, wiring, run.start, units.first, quad, team, teams);
                Quad<double> gain =
                    move_units<true>(chains, wiring, run, units, step, DRAW, quad, team, teams);
                double change = run.betas[step] - run.betas[step - 1];
                Quad<double>& share = weighing.shares[team * chains.quads + quad];
                UNROLLED(c, 4) share[c] += gain[c] + change * (own[c] - start[c]);
            });
            grid_barrier(chains.arrivals);
        }
}

// ---- Setting units

// Draws units about the means that they hold.
KERNEL draw_from_means(Chains chains, const Site* sites, const int* units, int n_units,
                       const Real* weights) {
    over_quads(chains, [&](int quad, int team, int teams) {
        for (int place = team; place < n_units; place += teams) {
            int unit = units[place];
            Site site = sites[unit];
            Visit visit = {chains, site, quad, random_bits(chains, 0, unit, quad), 0};
            auto mean = [&](int state) { return chains.at(site.slot + state, quad); };
            if (site.kind() <= SPIN) {
                visit.draw_two_state(mean(0));
            } else if (site.kind() == GAUSSIAN) {
                Quad<float> value = mean(0);
                UNROLLED(c, 4) value[c] += normal(visit.bits, c) / sqrtf(-2 * weights[site.square]);
                visit.put(site.slot, value);
            } else {
                visit.draw_categorical({1, 1, 1, 1}, mean);
            }
        }
    });
}

// `rows` is [chain][place among the units], and may end before the chains do.
KERNEL write_rows(Chains chains, const Site* sites, const int* units, int n_units,
                  const float* rows, int n_rows, int draw) {
    OVER_GRID(item, (i64)n_units * ((n_rows + 3) / 4)) {
        int place = item % n_units, quad = item / n_units, unit = units[place];
        Site site = sites[unit];
        Visit visit = {chains, site, quad, random_bits(chains, 0, unit, quad), 0};
        Quad<float> value, high;
        Quad<int> state;
        UNROLLED(c, 4) {
            value[c] = rows[(i64)min(4 * quad + c, n_rows - 1) * n_units + place];
            high[c] = (value[c] - site.low()) / (1 - site.low()), state[c] = (int)value[c];
        }
        if (site.kind() == CATEGORICAL) visit.put_state(state);
        else if (site.kind() == GAUSSIAN) visit.put(site.slot, value);
        else if (draw) visit.draw_two_state(value);
        else visit.put_two_state(high);
    }
}
