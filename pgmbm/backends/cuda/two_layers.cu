// Whole steps of contrastive divergence for two layers of binary units, without leaving the card.
//
// States are bits, and hidden means are used where they are made and never stored. Chains come in
// slices of four words of WIDTH bits. A unit's links are cut into pieces, and four threads, one for
// each word, sum a piece. A block takes a tile of pieces at a time, in three stages: sum the
// pieces, add them up and move the units, then multiply the means back along the same links.
// The host defines WIDTH and THREADS.
#include "common.cuh"

constexpr int QUADS = WIDTH / 4, PIECES = THREADS / 4;

// `other` is a seat of the other layer. The seat after the last is all ones, for biases.
struct __align__(8) Link {
    int other;
    float weight;
};

// `home` is the first piece, in the tile, of the same unit.
struct __align__(16) Piece {
    int first, count, home, unused;
};

// A layer's units, in the order of their pieces.
struct __align__(16) Seat {
    int unit, home, n_pieces, first_tile;
};

// If `n_sharing` > 1, so many tiles hold the pieces of one unit.
struct __align__(8) Tile {
    int first_seat, n_seats, longest, n_sharing, first_link, n_links;
};

struct Layer {
    const Tile* tiles;
    const Piece* pieces;
    const Seat* seats;
    int n_tiles, n_seats;
};

// Parameters are taken in the order of the hidden layer's links, and then the visible biases.
struct Wiring {
    Layer visible, hidden;
    Link* links;            // the hidden layer's, then the visible layer's
    const int* order;       // -> place in the model's parameters
    const int* twins;       // -> the visible layer's link with the same weight, or -1
    const int* bias_seats;  // [visible bias]
    const int* columns;     // [column of the data] -> seat
    int n_hidden_links, n_parameters;
};

struct Phase {
    Chains chains;
    u32* visible;  // [slice][seat][word]; in the positive phase, that for each step
    float* sums;   // [slice][hidden link]: the statistics
    int count, n_slices;
    double share;
};

struct Workspace {
    u32* hidden;               // [slice][seat][word]
    Quad<float>* shared_sums;  // [slice][tile][quad][word], for units that fill several tiles
    u32* arrivals;             // [slice][tile], for the same
    u32* finished;             // [hidden tile]: how many slices have left their statistics
};

struct Steps {
    const float* rows;  // [step][chain][column]
    int n_steps, k, draws_rows, is_persistent, keeps_means;
};

// One step at `weights`, or if that is null, steps of momentum on `values`. The last `gradient` is
// kept.
struct Descent {
    const float* weights;
    float* gradient;
    double* values;
    float* velocity;
    const float* decay;
    // Copies in the wiring's order, which are read and written many times faster.
    double* own_values;
    float *own_velocity, *own_decay;
    double rate, momentum;
};

// What a pass over a layer reads and leaves. Any of the pointers but `source` may be null.
struct Pass {
    const u32* source;
    u32* drawn;
    float* sums;
    u64 tick;
    int count, n_slices;
    bool keeps_draws, keeps_means, learns;
};

INLINE i64 word_place(const Layer& layer, int slice, int seat, int word) {
    return ((i64)slice * (layer.n_seats + 1) + seat) * 4 + word;
}

INLINE void sum_piece(const Link* links, Piece piece, const u32* source, float (&field)[WIDTH]) {
    UNROLLED(c, WIDTH) field[c] = 0;
    for (int done = 0; done < piece.count; done += 4) {
        Link link[4];
        u32 bits[4];
        UNROLLED(i, 4) link[i] = links[piece.first + min(done + i, piece.count - 1)];
        UNROLLED(i, 4) bits[i] = source[4 * link[i].other];
        UNROLLED(i, 4)
            if (done + i < piece.count) {
                UNROLLED(c, WIDTH)
                    if (bits[i] >> c & 1) field[c] += link[i].weight;
            }
    }
}

// For each link, the sum of the means over the chains in which its other end is 1.
INLINE void correlate(const Link* links, Piece piece, int longest, const u32* source,
                      const float (&mean)[WIDTH], float* sums) {
    int word = threadIdx.x % 4;
    for (int done = 0; done < longest; done += 4) {
        u32 bits[4];
        float total[4] = {};
        UNROLLED(i, 4)
            bits[i] = done + i < piece.count ? source[4 * links[piece.first + done + i].other] : 0;
        UNROLLED(i, 4)
            if (done + i < longest) {
                UNROLLED(c, WIDTH)
                    if (bits[i] >> c & 1) total[i] += mean[c];
            }
        // The four threads trade halves, until each has the whole sum of one link.
        bool is_odd = word & 1, is_late = word & 2;
        float early = (is_odd ? total[1] : total[0]) +
                      __shfl_xor_sync(WHOLE_WARP, is_odd ? total[0] : total[1], 1);
        float late = (is_odd ? total[3] : total[2]) +
                     __shfl_xor_sync(WHOLE_WARP, is_odd ? total[2] : total[3], 1);
        float sum =
            (is_late ? late : early) + __shfl_xor_sync(WHOLE_WARP, is_late ? early : late, 2);
        if (done + word < piece.count) sums[piece.first + done + word] = sum;
    }
}

struct Board {
    Quad<float> fields[QUADS][THREADS + 4];  // the padding keeps threads on different banks
    u8 drawn[THREADS][8];                    // four bits in each
    bool is_last;
};

// Whether this block is the last of `count` to come here. That one sees what the others wrote.
INLINE bool is_last_to_arrive(Board& board, u32* arrivals, int count) {
    __syncthreads();
    if (count == 1) return true;
    if (threadIdx.x == 0) {
        __threadfence();
        board.is_last = atomicAdd(arrivals, 1u) == count - 1;
        if (board.is_last) *arrivals = 0;
        __threadfence();
    }
    __syncthreads();
    return board.is_last;
}

// Each tile of a hub leaves its sum, and the last to finish takes them all as its pieces.
INLINE bool is_last_to_share(Board& board, const Workspace& space, i64 own, i64 first,
                             int n_sharing) {
    OVER_BLOCK(item, 4 * QUADS) {
        Quad<float> total = {};
        for (int piece = 0; piece < PIECES; ++piece) {
            Quad<float> part = board.fields[item / 4][4 * piece + item % 4];
            UNROLLED(c, 4) total[c] += part[c];
        }
        space.shared_sums[own * 4 * QUADS + item] = total;
    }
    if (!is_last_to_arrive(board, space.arrivals + first, n_sharing)) return false;
    OVER_BLOCK(item, n_sharing * 4 * QUADS)
        board.fields[item / 4 % QUADS][item / (4 * QUADS) * 4 + item % 4] =
            space.shared_sums[first * 4 * QUADS + item];
    __syncthreads();
    return true;
}

INLINE void move_units(Board& board, const Layer& layer, Tile tile, const Chains& chains,
                       const Pass& pass, int slice) {
    OVER_BLOCK(item, tile.n_seats * 4 * QUADS) {
        int word = item % 4, q = item / 4 % QUADS, place = item / (4 * QUADS);
        int quad = (4 * slice + word) * QUADS + q, high = 0;
        Seat seat = layer.seats[tile.first_seat + place];
        Quad<float>* home = &board.fields[q][4 * seat.home + word];
        Quad<float> mean = *home, state;
        for (int piece = 1; piece < seat.n_pieces; ++piece) {
            Quad<float> part = home[4 * piece];
            UNROLLED(c, 4) mean[c] += part[c];
        }
        UNROLLED(c, 4) mean[c] = 4 * quad + c < pass.count ? sigmoid(mean[c]) : 0;
        *home = mean;
        if (pass.drawn) {
            Quad<u32> random = random_bits(chains, pass.tick, seat.unit, quad);
            UNROLLED(c, 4) high |= (uniform(random[c]) < mean[c]) << c;
            board.drawn[4 * place + word][q] = high;
        }
        if ((pass.keeps_draws || pass.keeps_means) && quad < chains.quads) {
            UNROLLED(c, 4) state[c] = pass.keeps_means ? mean[c] : high >> c & 1;
            chains.at(seat.unit, quad) = state;
        }
    }
}

// If the pass `learns`, learn(link) is called once that link's statistics are all there.
template <class Learn>
INLINE void run_pass(const Wiring& wiring, bool is_down, const Workspace& space,
                     const Chains& chains, const Pass& pass, Learn learn) {
    Board& board = *(Board*)shared;
    Layer layer = wiring.hidden, other = wiring.visible;
    if (is_down) layer = wiring.visible, other = wiring.hidden;
    int word = threadIdx.x % 4;
    for (int job = blockIdx.x; job < layer.n_tiles * pass.n_slices; job += gridDim.x) {
        int number = job / pass.n_slices, slice = job % pass.n_slices;
        Tile tile = layer.tiles[number];
        Piece piece = layer.pieces[number * PIECES + threadIdx.x / 4];
        const u32* source = pass.source + word_place(other, slice, 0, word);
        float field[WIDTH];
        sum_piece(wiring.links, piece, source, field);
        __syncthreads();  // the last tile is done with the board
        UNROLLED(q, QUADS)
            board.fields[q][threadIdx.x] = {field[4 * q], field[4 * q + 1], field[4 * q + 2],
                                            field[4 * q + 3]};
        __syncthreads();
        if (tile.n_sharing > 1) {
            i64 first = (i64)slice * layer.n_tiles, own = first + number;
            first += layer.seats[tile.first_seat].first_tile;
            if (!is_last_to_share(board, space, own, first, tile.n_sharing)) continue;
        }
        move_units(board, layer, tile, chains, pass, slice);
        __syncthreads();
        if (pass.drawn && threadIdx.x < 4 * tile.n_seats) {
            u32 bits = 0;
            UNROLLED(q, QUADS) bits |= (u32)board.drawn[threadIdx.x][q] << 4 * q;
            pass.drawn[word_place(layer, slice, tile.first_seat, 0) + threadIdx.x] = bits;
        }
        if (pass.sums) {
            UNROLLED(q, QUADS) {
                Quad<float> mean = board.fields[q][4 * piece.home + word];
                UNROLLED(c, 4) field[4 * q + c] = mean[c];
            }
            float* sums = pass.sums + (i64)slice * wiring.n_hidden_links;
            correlate(wiring.links, piece, tile.longest, source, field, sums);
        }
        if (pass.learns && is_last_to_arrive(board, space.finished + number, pass.n_slices))
            OVER_BLOCK(link, tile.n_links) learn(tile.first_link + link);
    }
}

// A word of draws about mean(chain), or with no `draws`, of the values themselves.
template <class Mean>
INLINE u32 drawn_word(const Phase& phase, u64 tick, int unit, int word, bool draws, Mean mean) {
    u32 bits = 0;
    UNROLLED(q, QUADS) {
        Quad<u32> random = random_bits(phase.chains, tick, unit, word * QUADS + q);
        UNROLLED(c, 4) {
            int chain = word * WIDTH + 4 * q + c;
            if (chain < phase.count && (draws ? uniform(random[c]) : 0.5f) < mean(chain))
                bits |= 1u << (4 * q + c);
        }
    }
    return bits;
}

INLINE void set_weight(const Wiring& wiring, int place, float weight) {
    int twin = wiring.twins[place];
    if (place < wiring.n_hidden_links) wiring.links[place].weight = weight;
    if (twin >= 0) wiring.links[twin].weight = weight;
}

// Makes ready for `diverge`: the weights, the bits of every batch, and persistent hidden states.
KERNEL prepare(Wiring wiring, Phase positive, Phase negative, Workspace space, Steps steps,
               Descent descent) {
    OVER_GRID(place, wiring.n_parameters) {
        int parameter = wiring.order[place];
        set_weight(wiring, place,
                   descent.weights ? descent.weights[parameter] : descent.values[parameter]);
        if (descent.weights) continue;
        descent.own_values[place] = descent.values[parameter];
        descent.own_velocity[place] = descent.velocity[parameter];
        descent.own_decay[place] = descent.decay[parameter];
    }
    int width = wiring.visible.n_seats, n_words = 4 * positive.n_slices;
    OVER_GRID(item, (i64)steps.n_steps * n_words * width) {
        int column = item % width, word = item / width % n_words, step = item / width / n_words;
        int seat = wiring.columns[column], unit = wiring.visible.seats[seat].unit;
        const float* cells = steps.rows + (i64)step * positive.count * width + column;
        u32 bits = drawn_word(positive, 2 * step, unit, word, steps.draws_rows,
                              [&](int chain) { return cells[(i64)chain * width]; });
        positive.visible[word_place(wiring.visible, step * positive.n_slices, seat, 0) +
                         word_place(wiring.visible, word / 4, 0, word % 4)] = bits;
        if (steps.keeps_means && step == steps.n_steps - 1)
            for (int c = 0, chain = word * WIDTH; c < WIDTH && chain < positive.count; ++c, ++chain)
                positive.chains.at(unit, chain / 4)[chain % 4] = bits >> c & 1;
    }
    n_words = steps.is_persistent ? 4 * negative.n_slices : 0;
    OVER_GRID(item, (i64)wiring.hidden.n_seats * n_words) {
        int word = item % n_words, seat = item / n_words, unit = wiring.hidden.seats[seat].unit;
        space.hidden[word_place(wiring.hidden, word / 4, seat, word % 4)] =
            drawn_word(negative, 0, unit, word, true,
                       [&](int chain) { return negative.chains.at(unit, chain / 4)[chain % 4]; });
    }
}

INLINE float link_statistic(const Wiring& wiring, const Phase& phase, int link) {
    float total = phase.sums[link];
    for (int slice = 1; slice < phase.n_slices; ++slice)
        total += phase.sums[(i64)slice * wiring.n_hidden_links + link];
    return (float)phase.share * total;
}

INLINE float bias_statistic(const Wiring& wiring, const Phase& phase, const u32* visible,
                            int bias) {
    int total = 0, seat = wiring.bias_seats[bias];
    for (int slice = 0; slice < phase.n_slices; ++slice) {
        Quad<u32> bits = *(const Quad<u32>*)(visible + word_place(wiring.visible, slice, seat, 0));
        UNROLLED(word, 4) total += __popc(bits[word]);
    }
    return (float)phase.share * total;
}

INLINE void descend(const Wiring& wiring, const Descent& descent, int place, float gradient,
                    bool is_last) {
    if (is_last) descent.gradient[wiring.order[place]] = gradient;
    if (descent.weights) return;
    double value = descent.own_values[place];
    float velocity = descent.own_velocity[place];
    momentum_step(value, velocity, gradient, descent.own_decay[place], descent.rate,
                  descent.momentum);
    set_weight(wiring, place, value);
    descent.own_values[place] = value, descent.own_velocity[place] = velocity;
    if (is_last)
        descent.values[wiring.order[place]] = value,
        descent.velocity[wiring.order[place]] = velocity;
}

// Draws use the ticks that the general kernels would: in each step, the negative chains take one
// to draw the hidden units about their means, and one for each sweep.
KERNEL __launch_bounds__(THREADS, MOST_THREADS / THREADS)
    diverge(Wiring wiring, Phase positive, Phase negative, Workspace space, Steps steps,
            Descent descent) {
    for (int step = 0; step < steps.n_steps; ++step) {
        const u32* batch =
            positive.visible + word_place(wiring.visible, step * positive.n_slices, 0, 0);
        bool is_last = step == steps.n_steps - 1, persists = steps.is_persistent;
        u64 tick = (u64)step * (steps.k + 1);
        for (int turn = 0; turn <= 2 * steps.k; ++turn) {
            bool is_down = turn % 2, is_final = turn >= 2 * steps.k - 1;
            Pass pass = {is_down ? space.hidden : negative.visible,
                         is_down ? negative.visible : space.hidden,
                         nullptr,
                         tick + (turn + 1) / 2,
                         negative.count,
                         negative.n_slices};
            if (turn == 0) {
                pass = {batch,          persists ? nullptr : space.hidden,
                        positive.sums,  tick,
                        positive.count, positive.n_slices,
                        false,          is_last && steps.keeps_means};
            } else if (is_final && is_down) {
                pass.keeps_draws = is_last && persists;
            } else if (is_final) {
                pass.sums = negative.sums, pass.learns = true;
                pass.keeps_means = is_last && persists;
                // These are the draws that the next step begins with.
                pass.tick += 1, pass.drawn = persists ? space.hidden : nullptr;
            }
            Chains chains = negative.chains;
            if (turn == 0)
                chains.values = positive.chains.values, chains.quads = positive.chains.quads;
            run_pass(wiring, is_down, space, chains, pass, [&](int link) {
                float gradient =
                    link_statistic(wiring, positive, link) - link_statistic(wiring, negative, link);
                descend(wiring, descent, link, gradient, is_last);
            });
            if (turn < 2 * steps.k && (turn || !persists)) grid_barrier(negative.chains.arrivals);
        }
        OVER_GRID(bias, wiring.n_parameters - wiring.n_hidden_links) {
            float gradient = bias_statistic(wiring, positive, batch, bias) -
                             bias_statistic(wiring, negative, negative.visible, bias);
            descend(wiring, descent, wiring.n_hidden_links + bias, gradient, is_last);
        }
        // With one slice, the next pass of CD reads no weight but those that its block has set.
        if (persists || positive.n_slices > 1) grid_barrier(negative.chains.arrivals);
        else __syncthreads();
    }
}
