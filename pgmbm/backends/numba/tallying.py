"""A phase of training in one pass, for two layers of 0/1 units with only pairs between them.

The hidden means of a run go from the L1 cache straight into the gradient and into the free
chains' shadow. Written out and read back, they would take a quarter of a large model's step.
"""

from typing import Any

import numpy as np

from pgmbm.backends.numba.fields import begin, fill_fields, run_at
from pgmbm.backends.numba.gradient import FOUR_PAIRS, four_sums, put_four, two_products
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import load, store
from pgmbm.backends.numba.lookup import to_bits
from pgmbm.backends.numba.maths import LOG2_E, exp2, next_uniform, put_down, take_up
from pgmbm.backends.numba.sites import ONE, THREE, TWO, unsigned
from pgmbm.backends.numba.threads import threaded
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
    is_plain = not layout.mirror.any() and (layout.units.kind[free.summed] == Kind.BINARY).all()
    has_inputs = len(free.free) < len(layout.units)
    return bool(is_plain and not has_inputs and np.array_equal(free.summed, clamped.summed))


@threaded
def tally(
    team: int,
    memory: Any,
    wiring: Any,
    weights: Any,
    runs: Any,
    shares: Any,
    sums: Any,
    is_second: bool,
    keeps: bool,
    drawn: Any,
    draws: bool,
) -> None:
    """Sum the pairs of the runs' rows, at their means and under `shares`.

    `sums` is where the first phase leaves them, in the order of the wiring, and the parts in which
    the second puts those of both. If it `keeps`, the means become the rows' values. If it
    `draws`, states about them become the shadow of the chains `drawn`.
    """
    (starts, pairs, _), waiting, part = wiring, sums[0][team], sums[1][team]
    packs, shaded = begin(team, memory, runs)
    first, last = packs[0], packs[1] - 1
    x, y = memory.values[first], memory.values[last]
    x_share, y_share = load(shares, first), load(shares, last) * np.float32(last - first)
    for run in range(len(runs.bounds) - 1):
        _, rows = run_at(runs, run)
        fill_fields(rows, wiring, weights, memory, packs, shaded, keeps)
        for pack in range(*packs):
            means = memory.fields[pack]
            for number in range(unsigned(len(rows))):
                store(means, number, 1 / (1 + exp2(load(means, number) * -LOG2_E)))
            for number in range(unsigned(len(rows) * keeps)):
                store(memory.values[pack], rows[number], load(means, number))
            if draws:
                _draw(rows, means, drawn.shadows[team], pack - first, drawn.streams[pack])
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
def _draw(rows: Any, means: Any, shadow: Any, half: int, stream: Any) -> None:
    state = take_up(stream)
    for number in range(unsigned(len(rows))):
        chance, state = next_uniform(state)
        shadow[rows[number], unsigned(half)] = to_bits(chance < load(means, number))
    put_down(stream, state)
