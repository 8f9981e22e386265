"""Long runs of Gibbs sampling and AIS on pairs of two-state units, with a bit for each state.

The weights stay the same throughout such a run, so the tables of `fields` are made beforehand, and
the chains' rows are read only at its start and written at its end. A table holds *gaps*: by how
much the high state's score exceeds the low one's.

A *site* is a unit's place in the order of a sweep. Run r begins at site 32 r, so some are blank.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.interface import BaseDistribution
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.fields import (
    CAN_LOOK_UP,
    GROUP,
    as_index_bit,
    by_pack,
    from_bits,
    permute,
    to_bits,
)
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    aligned_zeros,
    cast,
    filled,
    gather,
    larger,
    load,
    packed,
    store,
    total,
    where,
)
from pgmbm.backends.numba.maths import (
    LN2,
    LOG2_E,
    exp2,
    log,
    next_uniform,
    next_uniform_twins,
    put_down,
    take_up,
)
from pgmbm.backends.numba.sites import ONE, unsigned
from pgmbm.backends.numba.threads import Script, threaded
from pgmbm.backends.numba.updates import is_drawn_high, lesser_odds
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs as ranges
from pgmbm.lower.plan import Plan

#: A shorter run would not repay the packing.
LEAST_SWEEPS = 8
#: Tables take eight times the memory of the weights that they are made of.
_MOST_PAIRS = 2**21
_RUN, _GROUP = unsigned(32), unsigned(GROUP)
_VECTOR = packed(np.float32, _RUN)


def suits(plan: Plan) -> bool:
    layout = plan.layout
    is_plain = len(layout.terms) == 1 and not (layout.blocks or layout.indicator.any())
    is_small = len(layout.terms[0].rows) <= _MOST_PAIRS and not plan.is_closed_form
    return bool(CAN_LOOK_UP and is_plain and is_small and layout.units.is_two_state.all())


class Sites(NamedTuple):
    """Clamped units have the last runs, which no sweep takes."""

    #: For each run, the number of its sites that are not blank, and their low value.
    counts: Array
    lows: Array
    rows: Array
    #: Where each site's groups of neighbours begin, and for each group, their sites.
    starts: Array
    members: Array


class BitSweeps:
    def __init__(self, plan: Plan, threads: int | None) -> None:
        self._plan, self._threads = plan, threads
        units, pairs = plan.layout.units, next(plan.incidences(plan.free))
        is_link = pairs.others[:, 0] != plan.layout.ones
        target, other = pairs.target[is_link], pairs.others[is_link, 0]
        degree = np.bincount(target, minlength=len(units))
        colour = np.full(len(units), len(plan.colours))
        for number, members in enumerate(plan.colours):
            colour[members] = number
        n_groups = np.maximum(1, -(-degree // GROUP))

        # Neighbouring sites have as many groups, so that the processor can guess where loops end.
        key = 2 * colour + units.is_spin
        order = np.lexsort((n_groups, key))
        is_first = (np.arange(len(order)) - np.searchsorted(key[order], key[order])) % 32 == 0
        firsts, self._site = np.flatnonzero(is_first), np.empty(len(units), np.int64)
        counts = np.diff(firsts, append=len(order))
        self._site[order] = ranges(32 * np.arange(len(counts)), counts)
        self._n_runs = np.bincount(colour[order[firsts]], minlength=len(plan.colours) + 1)[:-1]
        starts = np.append(0, np.cumsum(self._by_site(n_groups, len(counts))))

        self._first_group = starts[self._site]
        self._places = ranges(GROUP * self._first_group, degree)
        members = np.zeros(GROUP * starts[-1], np.uint32)
        members[self._places] = self._site[other]
        self._links = target, other, pairs.parameter[is_link]
        self._biases = pairs.target[~is_link], pairs.parameter[~is_link]
        lows, rows = units.low[order[firsts]], self._by_site(np.arange(len(units)), len(counts))
        self._sites = Sites(
            counts, lows.astype(np.float32), *(a.astype(np.uint32) for a in (rows, starts, members))
        )
        self._weights: Array | None = None
        self._by_lane: tuple[Array, Array] | None = None

    def _by_site(self, by_unit: Array, n_runs: int) -> Array:
        found = np.zeros(32 * n_runs, by_unit.dtype)
        found[self._site] = by_unit
        return found

    def _tabulate(self, weights: Array) -> None:
        if self._weights is not None and np.array_equal(weights, self._weights):
            return
        self._weights, low = weights.copy(), self._plan.layout.units.low.astype(float)
        (target, other, parameter), span = self._links, 1 - low
        self._bias = np.bincount(self._biases[0], weights[self._biases[1]], len(low))
        steps = np.zeros((len(self._sites.members) // GROUP, GROUP), np.float32)
        steps.flat[self._places] = weights[parameter] * span[target] * span[other]
        self._steps, self._by_lane = steps, None
        self._tables = aligned_zeros((len(steps), 2**GROUP), np.float32)
        all_low = self._bias + np.bincount(target, weights[parameter] * low[other], len(low))
        self._tables[self._first_group, 0] = span * all_low
        for bit in range(GROUP):
            self._tables[:, 2**bit : 2 * 2**bit] = self._tables[:, : 2**bit] + steps[:, bit, None]

    def run(
        self,
        chains: Chains,
        weights: Array,
        betas: Array,
        start: BaseDistribution | None = None,
        *,
        records: Array | None = None,
        log_weights: Array | None = None,
    ) -> bool:
        """As `sweeps.sweep`, or with `log_weights` as `sweeps.importance` on two free colours.

        False, and nothing done, if a chain holds a mean and not a state.
        """
        self._tabulate(weights)
        low, n_runs = self._plan.layout.units.low, len(self._sites.counts)
        anchor = np.zeros(len(low)) if start is None else start.field.astype(np.float32)
        anchors, leans = (
            self._by_site((1 - low) * each, n_runs).astype(np.float32)
            for each in (anchor, self._bias - anchor)
        )
        betas, order = np.array(betas, np.float32), np.arange(self._n_runs.sum())
        records = chains.no_records if records is None else records
        if chains.width == 1:
            return self._run_alone(chains, anchors, betas, records)

        n_teams = -(-chains.n_packs // 2)
        bits, strays = np.zeros((n_teams, 32 * n_runs + 8, 2), np.uint32), np.zeros(chains.n_packs)
        is_live = chains.per_chain(np.ones(chains.count), idle=0)
        packing = chains.values, self._sites, is_live, bits, strays
        Script(self._threads, _pack.stage(chains.n_packs, *packing, together=2)).run()
        if strays.any():
            return False
        n_summed, sums = 0, chains.per_chain(np.empty(0), np.float64, idle=0)
        if log_weights is not None:
            n_summed, sums = int(self._n_runs[1]), log_weights
            at_low = (low * (self._bias - anchor))[self._plan.colours[0]].sum()
            sums["lanes"] += (float(betas[-1]) - float(betas[0])) * at_low
        halves = chains.streams.view(packed(np.int32, 16))[:, ::2]
        memory = chains.values, halves, bits, aligned_zeros((2 * n_teams, 32), _VECTOR), records
        tables = self._tables.view(packed(np.float32, 2**GROUP))[:, 0]
        path = np.roll(order, n_summed), n_summed, betas, anchors, leans
        _sweep(self._threads, n_teams, memory, self._sites, tables, path, sums)
        return True

    @cached_property
    def _lanes(self) -> tuple[Array, Array, Array]:
        """With a run's sites as lanes: its first vector of neighbours, and each member's place."""
        starts = self._sites.starts.astype(np.int64)
        counts = np.diff(starts)
        firsts = GROUP * np.append(0, np.cumsum(counts.reshape(-1, 32).max(axis=1)))
        site = np.arange(len(counts)).repeat(GROUP * counts)
        places = 32 * (firsts[site // 32] + np.arange(len(site)) - GROUP * starts[site]) + site % 32
        members = aligned_zeros((32 * firsts[-1],), np.int32)
        members[places] = self._sites.members
        return firsts.astype(np.uint32), places, members.view(packed(np.int32, _RUN))

    def _run_alone(self, chains: Chains, anchors: Array, betas: Array, records: Array) -> bool:
        """Too few chains to fill lanes, so those are the sites of a run."""
        low, states = self._plan.layout.units.low, chains.cells[:, : len(self._site), 0]
        if ((states != 1) & (states != low)).any():
            return False
        firsts, places, members = self._lanes
        if self._by_lane is None:
            steps, at_low = aligned_zeros((32 * len(members),), "f4"), np.zeros_like(anchors)
            steps[places] = self._steps.ravel()
            at_low[self._site] = self._tables[self._first_group, 0]
            self._by_lane = steps.view(_VECTOR), at_low.view(_VECTOR)
        bits = aligned_zeros((chains.count, len(anchors)), np.float32)
        bits[:, self._site] = states == 1
        streams = aligned_zeros((chains.count, 4), packed(np.int32, _RUN))
        for own, wide in zip(chains.streams["lanes"][:, :4], streams["lanes"], strict=True):
            drawn = np.random.default_rng(own[:, 0].view(np.uint32)).integers(2**32, size=(4, 33))
            own[:], wide[:] = np.split(drawn.astype(np.int32), [1], axis=1)
        kept = np.zeros((len(records), *bits.shape), np.int8)
        memory, graph = (streams, bits, bits.view(_VECTOR), kept), (firsts, members, *self._by_lane)
        path = int(self._n_runs.sum()), betas, anchors.view(_VECTOR)
        _sweep_alone(self._threads, chains.count, memory, graph, path)
        states[:] = np.where(bits[:, self._site], 1, low)
        if len(records):
            records["lanes"][..., 0] = np.where(kept[..., self._site], 1, low)
        return True


@threaded
def _pack(pack: int, values: Any, sites: Any, is_live: Any, bits: Any, strays: Any) -> None:
    x, own, stray = values[pack], bits[pack // 2], filled(values[pack], 0)
    for run in range(unsigned(len(sites.counts))):
        for site in range(_RUN * run, _RUN * run + unsigned(sites.counts[run])):
            value = load(x, sites.rows[site])
            own[site, pack % 2] = to_bits(value == 1)
            stray = where(value == 1, stray, where(value == sites.lows[run], stray, 1))
    strays[pack] = total(stray * load(is_live, pack))


@kernel(inline=True)
def _unpack(bits: Any, sites: Any, pack: int, x: Any) -> None:
    for run in range(unsigned(len(sites.counts))):
        for site in range(_RUN * run, _RUN * run + unsigned(sites.counts[run])):
            store(x, sites.rows[site], where(from_bits(bits[site, pack % 2]), 1, sites.lows[run]))


@threaded
def _sweep(team: int, memory: Any, sites: Any, tables: Any, path: Any, log_weights: Any) -> None:
    """With `n_summed` runs to sum out, which come first, the steps lead from each beta to the next.

    `leans` are what a high state adds to the score of the model, less that of the start.
    """
    values, streams, all_bits, room, records = memory
    order, n_summed, betas, anchors, leans = path
    bits, packs = all_bits[team], range(2 * team, min(2 * team + 2, len(values)))
    thin = len(betas) // (len(records) or 1)
    for step in range(n_summed > 0, len(betas)):
        before, beta = betas[step - 1], betas[step]
        for place, run in enumerate(order):
            own = _RUN * unsigned(run), _RUN * unsigned(run) + unsigned(sites.counts[run])
            _look_up(own, sites, tables, bits, anchors, beta, place < n_summed, room[2 * team :])
            for pack in packs:
                fields, states, stream = room[pack], bits[:, pack % 2], streams[pack]
                if place < n_summed:
                    low = sites.lows[run]
                    gain = _sum_out(own, fields, anchors, low, before, beta, states, stream)
                    store(log_weights, pack, load(log_weights, pack) + gain)
                    continue
                if n_summed:  # of the states from before this step
                    score = filled(fields, 0)
                    for site in range(*own):
                        score += where(from_bits(states[site]), leans[site], 0)
                    change = cast(score, np.float64) * (np.float64(beta) - np.float64(before))
                    store(log_weights, pack, load(log_weights, pack) + change)
                _draw(own, fields, states, stream)
        if len(records) and (step + 1) % thin == 0:
            for pack in packs:
                _unpack(bits, sites, pack, records[step // thin, pack])
    for pack in packs:
        _unpack(bits, sites, pack, values[pack])


@kernel(inline=True)
def _look_up(
    own: Any, sites: Any, tables: Any, bits: Any, anchors: Any, beta: Any, raw: bool, room: Any
) -> None:
    """Leave each site's odds of the low state at `beta`, or if `raw` its gap, in `room`."""
    slope, rest = np.float32(-beta * LOG2_E), np.float32((beta - 1) * LOG2_E)
    ours, theirs = room[0], room[1]
    for site in range(*own):
        first, stop = unsigned(sites.starts[site]), unsigned(sites.starts[site + ONE])
        table, index = load(tables, first), _index(sites.members, bits, first)
        if stop == first + ONE and not raw:  # a table has fewer entries than a team has chains
            found = permute(exp2(table * slope + rest * anchors[site]), index)
        else:
            found = permute(table, index)
            for group in range(first + ONE, stop):
                found += permute(load(tables, group), _index(sites.members, bits, group))
            if not raw:
                found = exp2(found * slope + rest * anchors[site])
        both = by_pack(found)
        store(ours, site - own[0], both[0])
        store(theirs, site - own[0], both[1])


@kernel(inline=True)
def _index(members: Any, bits: Any, group: Any) -> Any:
    index = as_index_bit(bits, members[_GROUP * group], 0)
    for bit in range(1, GROUP):
        index |= as_index_bit(bits, members[_GROUP * group + unsigned(bit)], bit)
    return index


@kernel(inline=True)
def _draw(own: Any, odds: Any, states: Any, stream: Any) -> None:
    state = take_up(stream)
    for site in range(*own):
        chance, state = next_uniform_twins(state)
        states[site] = to_bits(chance * load(odds, site - own[0]) + chance < 1)
    put_down(stream, state)


@kernel(inline=True)
def _sum_out(
    own: Any, gaps: Any, anchors: Any, low: Any, before: Any, beta: Any, states: Any, stream: Any
) -> Any:
    """Draw the run at `beta`; return the change in its log normaliser since `before`."""
    now, then, state = np.float32(beta * LOG2_E), np.float32(before * LOG2_E), take_up(stream)
    change, mass, mass_then = filled(gaps, 0), filled(gaps, 1), filled(gaps, 1)
    at_low = (now - then) * low / (np.float32(1) - low)
    for site in range(*own):
        lean, base = load(gaps, site - own[0]) - anchors[site], anchors[site] * np.float32(LOG2_E)
        gap, gap_then = lean * now + base, lean * then + base
        odds = lesser_odds(gap)
        mass += mass * odds
        mass_then += mass_then * lesser_odds(gap_then)
        change += lean * at_low + (larger(0, gap) - larger(0, gap_then))
        chance, state = next_uniform_twins(state)
        states[site] = to_bits(is_drawn_high(gap, odds, chance))
    put_down(stream, state)
    return change * LN2 + log(mass / mass_then)


@threaded
def _sweep_alone(chain: int, memory: Any, graph: Any, path: Any) -> None:
    """The bits are given as scalars, and as a vector for each run."""
    streams, all_bits, bit_vectors, records = memory
    (firsts, members, steps, at_low), (n_runs, betas, anchors) = graph, path
    bits, state = all_bits[chain], take_up(streams[chain])
    thin = len(betas) // (len(records) or 1)
    for step, beta in enumerate(betas):
        slope, rest = np.float32(-beta * LOG2_E), np.float32((beta - 1) * LOG2_E)
        for run in range(unsigned(n_runs)):
            gaps = load(at_low, run)
            for at in range(firsts[run], firsts[run + ONE]):
                gaps += gather(bits, load(members, at)) * load(steps, at)
            odds = exp2(gaps * slope + load(anchors, run) * rest)
            chance, state = next_uniform(state)
            store(bit_vectors[chain], run, where(chance * odds + chance < 1, 1, 0))
        if len(records) and (step + 1) % thin == 0:
            for site in range(len(bits)):
                records[step // thin, chain, site] = bits[site]
