"""The gradient: each product summed over one set of chains, less its sum over another.

Two layers of 0/1 units with only pairs between them take a phase of training in one pass, a
*tally*. The hidden means of a run go from the L1 cache straight into the gradient and into the
free chains' packed bits. Written out and read back, they would take a quarter of a large step.
"""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.dense import contrasting
from pgmbm.backends.numba.fields import begin, fill_fields, run_at, to_bits
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import aligned_zeros, load, packed, store, total, totals
from pgmbm.backends.numba.maths import LOG2_E, exp2, next_uniform, put_down, take_up
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.stepping import pieces_of, span
from pgmbm.backends.numba.threads import Stage, threaded
from pgmbm.backends.numba.wiring import Wiring, list_terms, wire_one_way
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import distinct
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.plan import Plan

# The means of fewer hidden units stay in cache anyway.
_LEAST_HIDDEN = 2048


def should_tally(free: Plan, clamped: Plan) -> bool:
    """For a layout whose fields are looked up. The visible rows are read at random, so they must
    not be the larger layer.
    """
    layout = free.layout
    if len(free.colours) != 2 or len(clamped.colours) != 1 or len(layout.terms) != 1:
        return False
    if len(free.summed) < max(_LEAST_HIDDEN, len(free.colours[0])):
        return False
    is_plain = not layout.indicator.any() and (layout.units.kind[free.summed] == Kind.BINARY).all()
    has_inputs = len(free.free) < len(layout.units)
    return bool(is_plain and not has_inputs and np.array_equal(free.summed, clamped.summed))


@threaded
def tally(
    team: int,
    memory: Any,
    wiring: Any,
    weights: Any,
    runs: Any,
    sample_weights: Any,
    sums: Any,
    is_second: bool,
    keeps: bool,
    drawn: Any,
    draws: bool,
) -> None:
    """Sum the pairs of the runs' rows, at their means and under `sample_weights`.

    `sums` is where the first phase leaves them, in the order of the wiring, and the parts in which
    the second puts those of both. If it `keeps`, the means become the rows' values. If it
    `draws`, states about them become the packed bits of the chains `drawn`.
    """
    (starts, pairs, _), waiting, part = wiring, sums[0][team], sums[1][team]
    packs, has_bits = begin(team, memory, runs)
    first, last = packs[0], packs[1] - 1
    x, y = memory.values[first], memory.values[last]
    x_share, y_share = (
        load(sample_weights, first),
        load(sample_weights, last) * np.float32(last - first),
    )
    for run in range(len(runs.bounds) - 1):
        _, rows = run_at(runs, run)
        fill_fields(rows, wiring, weights, memory, packs, has_bits, keeps)
        for pack in range(*packs):
            means = memory.fields[pack]
            for number in range(unsigned(len(rows))):
                store(means, number, 1 / (1 + exp2(load(means, number) * -LOG2_E)))
            for number in range(unsigned(len(rows) * keeps)):
                store(memory.values[pack], rows[number], load(means, number))
            if draws:
                _draw(rows, means, drawn.bits_by_team[team], pack - first, drawn.streams[pack])
        for number in range(unsigned(len(rows))):
            row = rows[number]
            x_row = load(memory.fields[first], number) * x_share
            held = x_row, x, load(memory.fields[last], number) * y_share, y
            at, stop = unsigned(starts[TWO * row]), unsigned(starts[TWO * row + TWO])
            while at < stop:
                a, b, c, d = four_sums(at, pairs, two_products, held)
                # Rows ascend, so what runs over into the next one's places is overwritten.
                n = at >> ONE
                if is_second:
                    a, b = a + waiting[n], b + waiting[n + ONE]
                    c, d = c + waiting[n + TWO], d + waiting[n + THREE]
                    put_four((a, b, c, d), at, stop, pairs, part, False)
                else:
                    waiting[n], waiting[n + ONE], waiting[n + TWO], waiting[n + THREE] = a, b, c, d
                at += FOUR_PAIRS


@kernel(inline=True)
def _draw(rows: Any, means: Any, packed_bits: Any, half: int, stream: Any) -> None:
    state = take_up(stream)
    for number in range(unsigned(len(rows))):
        chance, state = next_uniform(state)
        packed_bits[rows[number], unsigned(half)] = to_bits(chance < load(means, number))
    put_down(stream, state)


# Sums are taken in parts whose number ignores the thread count, so that one seed has one result.
_MAX_PARTS, _MAX_PART_ENTRIES = 8, 2**26
# After each part, a cache line for sums that are thrown away.
_SPARE = 16
FOUR_PAIRS = unsigned(8)


class Walk(NamedTuple):
    """Every product once."""

    #: Twice, some rows and a wiring that lists pairs under them.
    pairs: tuple[tuple[Array, Wiring], tuple[Array, Wiring]]
    higher: Array


def walk(plan: Plan, wiring: Wiring, units: Array, *, only_rest: bool = False) -> Walk:
    """The pairs that are wired to these units, which share no factor, and then the rest."""
    pairs, *higher = plan.layout.terms
    is_walked = plan.layout.rows_of(units)
    rest = pairs.take(is_walked[pairs.rows[:, 0]] == is_walked[pairs.rows[:, 1]])
    walked = np.flatnonzero(is_walked & (not only_rest)).astype(np.uint32)
    others = distinct(rest.rows[:, 0].astype(np.uint32)), wire_one_way(rest, plan.layout.n_rows)
    return Walk(((walked, wiring), others), list_terms([rest, *higher]).higher)


class Contrast:
    """The buffers in which two sets of chains are contrasted, and the stages that do it."""

    def __init__(self, plan: Plan, first: Chains, second: Chains, has_bonds: bool) -> None:
        self._first, self._second = first, second
        n_packs, size = max(first.n_packs, second.n_packs), plan.layout.n_parameters
        most = min(_MAX_PARTS, max(2, _MAX_PART_ENTRIES // max(1, size)))
        self._n_teams = -(-n_packs // first.team_size)
        # Parts would be as long as the blocks and bonds, for the few products outside them.
        is_dense = plan.layout.blocks or has_bonds
        self._each = self._n_teams if is_dense else -(-self._n_teams // most)
        #: Whether each team of both sets has a part of its own.
        self.is_by_team = self._each == 1 and first.n_packs == second.n_packs
        self.parts = aligned_zeros((-(-self._n_teams // self._each), size + _SPARE), np.float32)
        self.result = self.parts[0, :size]
        #: (2, packs), negative for the second set, and zero for idle lanes.
        self.sample_weights = np.zeros((2, n_packs), packed(np.float32, first.width))
        self._lanes = self.sample_weights.view(np.float32)
        self.finishing = [
            _join.stage(pieces_of(size) * (len(self.parts) > 1), self.parts, size),
            *contrasting(plan.layout.blocks, first, second, self._lanes, self.result),
        ]

    def share(self, first_sample_weights: Array, second_shares: Array) -> None:
        self._lanes.fill(0)
        self._lanes[0, : len(first_sample_weights)] = first_sample_weights
        self._lanes[1, : len(second_shares)] = -second_shares

    def summing(self, walk: Walk) -> Stage:
        sets = (self._first.values, self._second.values, self.sample_weights)
        arguments = (self._first.team_size, self._each, sets, walk, self.parts)
        return _contrast.stage(self._n_teams, *arguments, together=self._each)


@threaded
def _contrast(team: int, team_size: int, each: int, sets: Any, walk: Any, parts: Any) -> None:
    """A part sums `each` teams in turn. `sets` is both sets of chains, and their sample weights."""
    out, adds = parts[team // each], team % each > 0
    first, stop = team * team_size, min((team + 1) * team_size, sets[2].shape[1])
    one, two, higher = _pack_of(sets, first), _pack_of(sets, stop - 1), walk.higher
    for rows, wiring in walk.pairs:
        _walk_rows(rows, wiring, one, two, stop - first > 1, out, adds)
    for pack in range(first, stop):
        x, y, x_share, y_share = _pack_of(sets, pack)
        at = unsigned(0)
        while at < len(higher):
            parameter = higher[at]
            x_product, _ = product_at(x, higher, at)
            y_product, at = product_at(y, higher, at)
            _put(out, parameter, total(x_product * x_share + y_product * y_share), adds)
        adds = True


@kernel(inline=True)
def _pack_of(sets: Any, pack: int) -> Any:
    """Idle lanes have no share, so the smaller set may stand in for packs that it lacks."""
    first, second, sample_weights = sets
    x, y = first[pack % len(first)], second[pack % len(second)]
    return x, y, load(sample_weights[0], pack), load(sample_weights[1], pack)


@kernel(inline=True)
def _walk_rows(
    rows: Any, wiring: Any, one: Any, two: Any, both: bool, out: Any, adds: bool
) -> None:
    """Two packs at once share the sum over lanes, and the write to a scattered parameter."""
    (x, y, x_share, y_share), (v, w, v_share, w_share) = one, two
    for row in rows:
        ours = load(x, row) * x_share, x, load(y, row) * y_share, y
        if both:
            theirs = load(v, row) * v_share, v, load(w, row) * w_share, w
            _sum_pairs(row, wiring, _four_products, (ours, theirs), out, adds)
        else:
            _sum_pairs(row, wiring, two_products, ours, out, adds)


@kernel(inline=True)
def two_products(other: Any, held: Any) -> Any:
    """`held` is a row's vector and the pack that it pairs with, twice."""
    x_row, x, y_row, y = held
    return x_row * load(x, other) + y_row * load(y, other)


@kernel(inline=True)
def _four_products(other: Any, held: Any) -> Any:
    return two_products(other, held[0]) + two_products(other, held[1])


@kernel(inline=True)
def _sum_pairs(row: Any, wiring: Any, products: Any, held: Any, out: Any, adds: bool) -> None:
    starts, pairs, _ = wiring
    at, stop = unsigned(starts[TWO * row]), unsigned(starts[TWO * row + TWO])
    while at < stop:
        put_four(four_sums(at, pairs, products, held), at, stop, pairs, out, adds)
        at += FOUR_PAIRS


@kernel(inline=True)
def four_sums(at: Any, pairs: Any, products: Any, held: Any) -> Any:
    """For four pairs, the total of products(the other row, held). They may run past their row."""
    return totals(
        products(pairs[at], held),
        products(pairs[at + TWO], held),
        products(pairs[at + TWO * TWO], held),
        products(pairs[at + TWO * THREE], held),
    )


@kernel(inline=True)
def put_four(sums: Any, at: Any, stop: Any, pairs: Any, out: Any, adds: bool) -> None:
    """Those from `stop` on are thrown away."""
    for value in sums:
        parameter = unsigned(pairs[at + ONE])
        _put(out, parameter if at < stop else unsigned(len(out) - _SPARE), value, adds)
        at += TWO


@kernel(inline=True)
def _put(out: Any, parameter: Any, value: Any, adds: bool) -> None:
    out[parameter] = out[parameter] + value if adds else value


@threaded
def _join(piece: int, parts: Any, size: int) -> None:
    result = parts[0]
    for number in range(1, len(parts)):
        part = parts[number]
        for i in range(*span(piece, size)):
            result[i] += part[i]
