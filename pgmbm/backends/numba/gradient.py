"""The gradient: each product summed over one set of chains, less its sum over another."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.dense import contrasting
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import aligned_zeros, lane, load, packed, total, totals
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.stepping import pieces_of, span
from pgmbm.backends.numba.threads import Stage, threaded
from pgmbm.backends.numba.wiring import Wiring, stream_of, wire_one_way
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import distinct, part_of
from pgmbm.lower.plan import Plan

# Sums are taken in parts whose number ignores the thread count, so that one seed has one result.
_MAX_PARTS, _MAX_PART_ENTRIES = 8, 2**26
# After each part, a cache line for each slice's sums that are thrown away.
_SPARE = 16
_FOUR_PAIRS = unsigned(8)


class Walk(NamedTuple):
    """Every product once."""

    #: Twice, some rows and a wiring that lists pairs under them.
    pairs: tuple[tuple[Array, Wiring], tuple[Array, Wiring]]
    higher: Array


def walk(plan: Plan, wiring: Wiring, n_slices: int = 1) -> list[Walk]:
    """For each slice, its share of the pairs that are wired to the largest colour, and of the rest.

    So only the rows of smaller colours need stay in cache.
    """
    pairs, *higher = plan.layout.terms
    is_walked = plan.layout.rows_of(max(plan.colours, key=len, default=plan.free))
    rest = pairs.take(is_walked[pairs.rows[:, 0]] == is_walked[pairs.rows[:, 1]])
    walked, others = np.flatnonzero(is_walked), distinct(rest.rows[:, 0].copy())
    wirings, found = (wiring, wire_one_way(rest, plan.layout.n_rows)), []
    for number in range(n_slices):
        a, b = (r[part_of(len(r), number, n_slices)].astype(np.uint32) for r in (walked, others))
        own = [terms.take(part_of(len(terms.rows), number, n_slices)) for terms in higher]
        found.append(Walk(((a, wirings[0]), (b, wirings[1])), stream_of(own)))
    return found


class Contrast:
    """The buffers in which two sets of chains are contrasted, and the stages that do it."""

    def __init__(
        self, plan: Plan, first: Chains, second: Chains, has_bonds: bool, n_slices: int = 1
    ) -> None:
        self._first, self._second = first, second
        n_packs, size = max(first.n_packs, second.n_packs), plan.layout.n_parameters
        most = min(_MAX_PARTS, max(2, _MAX_PART_ENTRIES // max(1, size)))
        self._n_teams = -(-n_packs // first.team_size)
        # Parts would be as long as the blocks and bonds, for the few products outside them.
        is_dense = plan.layout.blocks or has_bonds
        self._each = self._n_teams if is_dense else -(-self._n_teams // most)
        #: Whether each team of both sets has a part of its own.
        self.is_by_team = self._each == 1 and first.n_packs == second.n_packs
        shape = -(-self._n_teams // self._each), size + _SPARE * n_slices
        self.parts = aligned_zeros(shape, np.float32)
        self.result = self.parts[0, :size]
        #: (2, packs), negative for the second set, and zero for idle lanes.
        self.sample_weights = np.zeros((2, n_packs), packed(np.float32, first.width))
        self._lanes = self.sample_weights.view(np.float32)
        self._blocks = plan.layout.blocks

    @cached_property
    def finishing(self) -> list[Stage]:
        size = len(self.result)
        joining = [_join.stage(pieces_of(size), self.parts, size)] if len(self.parts) > 1 else []
        sets = self._first, self._second, self._lanes
        return joining + contrasting(self._blocks, *sets, self.result)

    def share(self, first_sample_weights: Array, second_shares: Array) -> None:
        self._lanes.fill(0)
        self._lanes[0, : len(first_sample_weights)] = first_sample_weights
        self._lanes[1, : len(second_shares)] = -second_shares

    def summing(self, walk: Walk, number: int = 0) -> Stage:
        """`number` is that of the walk's slice."""
        sets = (self._first.values, self._second.values, self.sample_weights)
        end = len(self.result) + _SPARE * (number + 1)
        arguments = (self._first.team_size, self._each, sets, walk, self.parts, end)
        return _contrast.stage(self._n_teams, *arguments, together=self._each)


@threaded
def _contrast(
    team: int, team_size: int, each: int, sets: Any, walk: Any, parts: Any, end: int
) -> None:
    """A part sums `each` teams in turn. `sets` is both sets of chains, and their sample weights."""
    out, adds = parts[team // each, :end], team % each > 0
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
            _sum_pairs(row, wiring, _two_products, ours, out, adds)


@kernel(inline=True)
def _two_products(other: Any, held: Any) -> Any:
    """`held` is a row's vector and the pack that it pairs with, twice."""
    x_row, x, y_row, y = held
    return x_row * load(x, other) + y_row * load(y, other)


@kernel(inline=True)
def _four_products(other: Any, held: Any) -> Any:
    return _two_products(other, held[0]) + _two_products(other, held[1])


@kernel(inline=True)
def _sum_pairs(row: Any, wiring: Any, products: Any, held: Any, out: Any, adds: bool) -> None:
    starts, pairs, _ = wiring
    at, stop = unsigned(starts[TWO * row]), unsigned(starts[TWO * row + TWO])
    while at < stop:
        _put_four(_four_sums(at, pairs, products, held), at, stop, pairs, out, adds)
        at += _FOUR_PAIRS


@kernel(inline=True)
def _four_sums(at: Any, pairs: Any, products: Any, held: Any) -> Any:
    """For four pairs, the total of products(the other row, held). They may run past their row."""
    return totals(
        products(pairs[at], held),
        products(pairs[at + TWO], held),
        products(pairs[at + TWO * TWO], held),
        products(pairs[at + TWO * THREE], held),
    )


@kernel(inline=True)
def _put_four(sums: Any, at: Any, stop: Any, pairs: Any, out: Any, adds: bool) -> None:
    """Those from `stop` on are thrown away."""
    for number in range(4):
        parameter = unsigned(pairs[at + ONE])
        _put(out, parameter if at < stop else unsigned(len(out) - _SPARE), lane(sums, number), adds)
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
