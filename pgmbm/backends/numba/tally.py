"""A phase of training in one pass, for two layers of 0/1 units with only pairs between them.

The hidden means of a run go from the L1 cache straight into the gradient and into the free chains'
packed bits. Written out and read back, they would take a quarter of a large step.
"""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.fields import begin, fill_fields, run_at, to_bits
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import load, store, totals
from pgmbm.backends.numba.maths import LOG2_E, exp2, next_uniform, put_down, take_up
from pgmbm.backends.numba.sites import ONE, THREE, TWO, unsigned
from pgmbm.backends.numba.stepping import span
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.wiring import Wiring
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs as ranges
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.plan import Plan

_FOUR = unsigned(4)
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


class Edges(NamedTuple):
    """Every pair under its hidden row, or under the ones if it has none, padded to fours."""

    starts: Array
    others: Array
    #: Of those that are not padding.
    places: Array
    parameters: Array


def list_edges(plan: Plan, wiring: Wiring) -> Edges:
    layout, (other, parameter) = plan.layout, wiring.pairs.reshape(-1, 2).T
    counts = np.diff(wiring.starts[::2]) // 2
    is_hidden = np.repeat(is_summed := layout.rows_of(plan.summed), counts)
    biases = np.flatnonzero(~is_hidden & (other == layout.ones))
    biased = np.searchsorted(wiring.starts[::2], 2 * biases, side="right") - 1
    counts = np.where(is_summed, counts, 0).astype(np.int64)
    counts[layout.ones] = len(biases)  # without indicators, it is the last row
    starts = np.append(0, np.cumsum(-(-counts // 4) * 4))
    places, others = ranges(starts[:-1], counts).astype(np.uint32), np.zeros(starts[-1], np.uint32)
    others[places] = np.append(other[is_hidden], biased)
    parameters = np.append(parameter[is_hidden], parameter[biases])
    return Edges(starts.astype(np.uint32), others, places, parameters)


@threaded
def tally(
    team: int,
    memory: Any,
    wiring: Any,
    weights: Any,
    runs: Any,
    edges: Any,
    biases: Any,
    sample_weights: Any,
    sums: Any,
    adds: bool,
    keeps: bool,
    drawn: Any,
    draws: bool,
) -> None:
    """Sum the edges of the runs' rows at their means, and the range `biases` of the others.

    If it `keeps`, the means become the rows' values. If it `draws`, states about them become the
    packed bits of the chains `drawn`.
    """
    packs, has_bits = begin(team, memory, runs)
    first, last = packs[0], packs[1] - 1
    x_share, y_share = load(sample_weights, first), load(sample_weights, last) * (last - first)
    given = memory.values[first], memory.values[last]
    _sum_edges(biases, edges.others, x_share, y_share, given, sums[team], adds)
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
                _draw_about(rows, means, drawn[0][team], pack - first, drawn[1][pack])
        for number in range(unsigned(len(rows))):
            own = edges.starts[rows[number]], edges.starts[rows[number] + ONE]
            x_row = load(memory.fields[first], number) * x_share
            y_row = load(memory.fields[last], number) * y_share
            _sum_edges(own, edges.others, x_row, y_row, given, sums[team], adds)


@threaded
def sweep(team: int, memory: Any, wiring: Any, weights: Any, runs: Any) -> None:
    """Draw the runs' rows between the phases. Only look-ups read them, so they stay packed bits."""
    packs, has_bits = begin(team, memory, runs)
    for run in range(len(runs.bounds) - 1):
        _, rows = run_at(runs, run)
        fill_fields(rows, wiring, weights, memory, packs, has_bits, False)
        for pack in range(*packs):
            fields, state = memory.fields[pack], take_up(memory.streams[pack])
            states = memory.bits_by_team[team, :, pack - packs[0]]
            for number in range(unsigned(len(rows))):
                odds = exp2(load(fields, number) * -LOG2_E)
                chance, state = next_uniform(state)
                states[rows[number]] = to_bits(chance * odds + chance < 1)
            put_down(memory.streams[pack], state)


@kernel(inline=True)
def _draw_about(rows: Any, means: Any, packed_bits: Any, half: int, stream: Any) -> None:
    state = take_up(stream)
    for number in range(unsigned(len(rows))):
        chance, state = next_uniform(state)
        packed_bits[rows[number], unsigned(half)] = to_bits(chance < load(means, number))
    put_down(stream, state)


@kernel(inline=True)
def _sum_edges(
    own: Any, others: Any, x_row: Any, y_row: Any, given: Any, sums: Any, adds: bool
) -> None:
    """For each edge, the total of a row's two vectors times those of the other row."""
    (x, y), at = given, unsigned(own[0])
    while at < own[1]:
        a, b, c, d = others[at], others[at + ONE], others[at + TWO], others[at + THREE]
        found = totals(
            x_row * load(x, a) + y_row * load(y, a),
            x_row * load(x, b) + y_row * load(y, b),
            x_row * load(x, c) + y_row * load(y, c),
            x_row * load(x, d) + y_row * load(y, d),
        )
        store(sums, at >> TWO, load(sums, at >> TWO) + found if adds else found)
        at += _FOUR


@threaded
def collect(piece: int, edges: Any, sums: Any, gradient: Any) -> None:
    """Add up the teams' sums, which are given as scalars."""
    (first, stop), result = span(piece, len(edges.places)), sums[0]
    for other in sums[1:]:
        for place in range(unsigned(edges.places[first]), edges.places[stop - ONE] + ONE):
            result[place] += other[place]
    for edge in range(first, stop):
        gradient[edges.parameters[edge]] = result[edges.places[edge]]
