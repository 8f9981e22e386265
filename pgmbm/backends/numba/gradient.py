"""The gradient: each product summed over one set of chains, less its sum over another."""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.blocks import contrasting
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import load, packed, total
from pgmbm.backends.numba.parameters import runs_of, span
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.wiring import TermList, Wiring, list_terms
from pgmbm.ir.arguments import Array
from pgmbm.lower.plan import Plan

# Sums are taken in parts whose number ignores the thread count, so that one seed has one result.
_MAX_PARTS, _MAX_PART_ENTRIES = 8, 2**26


class Walk(NamedTuple):
    """Every product once: the pairs that are wired to `rows`, and then the rest."""

    rows: Array
    wiring: Wiring
    rest: TermList


def walk(plan: Plan, wiring: Wiring) -> Walk:
    """Along the largest colour, so that only the rows of smaller ones need stay in cache."""
    pairs, *higher = plan.layout.terms
    is_walked = plan.layout.rows_of(max(plan.colours, key=len, default=plan.free))
    is_left = is_walked[pairs.rows[:, 0]] == is_walked[pairs.rows[:, 1]]
    rest = list_terms([pairs.take(is_left), *higher])
    return Walk(np.flatnonzero(is_walked).astype(np.uint32), wiring, rest)


class Contrast:
    """The stages that contrast two sets of chains, and their buffers."""

    def __init__(self, plan: Plan, walk: Walk, first: Chains, second: Chains) -> None:
        n_packs, size = max(first.n_packs, second.n_packs), plan.layout.n_parameters
        most = min(_MAX_PARTS, max(2, _MAX_PART_ENTRIES // max(1, size)))
        n_teams = -(-n_packs // first.team_size)
        # Parts would be as long as the blocks, for the few products that lie outside them.
        each = n_teams if plan.layout.blocks else -(-n_teams // most)
        n_parts = -(-n_teams // each)
        parts = np.zeros((n_parts, size), np.float32)
        shares = np.zeros((2, n_packs), packed(np.float32, first.width))
        self._shares = list(shares.view(np.float32))
        sets = (first.values, second.values, shares)
        arguments = (first.team_size, each, sets, walk, parts)
        self.summing = _contrast.stage(n_teams, *arguments, together=each)
        self.finishing = [
            _join.stage(runs_of(size) * (n_parts > 1), parts),
            *contrasting(plan.layout.blocks, first, second, shares.view(np.float32), parts[0]),
        ]
        #: Whether each item of `summing` reads only the team of its own number.
        self.is_by_team = each == 1 and first.n_packs == second.n_packs
        self.result = parts[0]

    def share(self, first_shares: Array, second_shares: Array) -> None:
        for row, shares in zip(self._shares, (first_shares, second_shares), strict=True):
            row[: len(shares)], row[len(shares) :] = shares, 0


@threaded
def _contrast(team: int, team_size: int, each: int, sets: Any, walk: Any, parts: Any) -> None:
    """A part sums `each` teams in turn. `sets` is both sets of chains, and (2, packs) shares."""
    out, adds = parts[team // each], team % each > 0
    first, stop = team * team_size, min((team + 1) * team_size, sets[2].shape[1])
    _walk_rows(walk, _pack_of(sets, first), _pack_of(sets, stop - 1), stop - first > 1, out, adds)
    pairs, higher = walk.rest
    for pack in range(first, stop):
        x, y, x_share, y_share = _pack_of(sets, pack)
        at = unsigned(0)
        while at < len(pairs):
            row, other = pairs[at], pairs[at + ONE]
            x_product, y_product = load(x, row) * load(x, other), load(y, row) * load(y, other)
            _put(out, pairs[at + TWO], x_product * x_share - y_product * y_share, adds)
            at += THREE
        at = unsigned(0)
        while at < len(higher):
            parameter = higher[at]
            x_product, _ = product_at(x, higher, at)
            y_product, at = product_at(y, higher, at)
            _put(out, parameter, x_product * x_share - y_product * y_share, adds)
        adds = True


@kernel(inline=True)
def _pack_of(sets: Any, pack: int) -> Any:
    """Idle lanes have no share, so the smaller set may stand in for packs that it lacks."""
    first, second, shares = sets
    x, y = first[pack % len(first)], second[pack % len(second)]
    return x, y, load(shares[0], pack), load(shares[1], pack)


@kernel(inline=True)
def _walk_rows(walk: Any, one: Any, two: Any, both: bool, out: Any, adds: bool) -> None:
    """Two packs at once share the sum over lanes, and the write to a scattered parameter."""
    starts, pairs, _ = walk.wiring
    (x, y, x_share, y_share), (v, w, v_share, w_share) = one, two
    for row in walk.rows:
        x_row, y_row = load(x, row) * x_share, load(y, row) * y_share
        v_row, w_row = load(v, row) * v_share, load(w, row) * w_share
        at, stop = unsigned(starts[TWO * row]), starts[TWO * row + TWO]
        while at < stop:
            other = pairs[at]
            found = x_row * load(x, other) - y_row * load(y, other)
            if both:
                found = found + v_row * load(v, other) - w_row * load(w, other)
            _put(out, pairs[at + ONE], found, adds)
            at += TWO


@kernel(inline=True)
def _put(out: Any, parameter: Any, lanes: Any, adds: bool) -> None:
    out[parameter] = out[parameter] + total(lanes) if adds else total(lanes)


@threaded
def _join(run: int, parts: Any) -> None:
    result = parts[0]
    for number in range(1, len(parts)):
        part = parts[number]
        for i in range(*span(run, len(result))):
            result[i] += part[i]
