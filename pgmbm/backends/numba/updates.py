"""How a run of like units responds to its fields, for one pack.

`sites` holds the run's records, and `fields` those of its rows, in the same order. Where
`others` is None, numba compiles no code for Gaussians and categories.
"""

from typing import Any

import numpy as np

from pgmbm.backends.interface import Update
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import cast, load, store, where
from pgmbm.backends.numba.maths import (
    LOG2_E,
    exp2,
    next_uniform,
    put_down,
    rough_exponential,
    take_up,
    uniform,
)
from pgmbm.backends.numba.sites import (
    GAUSSIAN,
    ONE,
    SPIN,
    THREE,
    TWO,
    draw_category,
    draw_gaussian,
    high_share_of,
    low_value,
    pick_best_category,
    set_two_state,
    site_at,
    softmax,
    unsigned,
)

DRAW, MEAN, METROPOLIS, DESCEND = (int(update) for update in Update)


@kernel(inline=True)
def update(
    sites: Any,
    others: bool | None,
    fields: Any,
    how: int,
    beta: Any,
    start: Any,
    weights: Any,
    x: Any,
    stream: Any,
) -> None:
    kind, _, detail = site_at(sites, unsigned(0))
    if kind <= SPIN and not detail and how <= MEAN:
        _update_plain(sites, fields, how == DRAW, beta, start.field, x, stream)
    elif kind <= SPIN:
        _update_two_state(sites, fields, how, beta, start.field, x, stream)
    elif others is None:
        return
    elif kind == GAUSSIAN:
        _update_gaussians(sites, fields, how, beta, start, weights, x, stream)
    else:
        _update_categories(sites, fields, how, beta, start.field, x, stream)


@kernel(inline=True)
def _update_plain(
    sites: Any, fields: Any, draws: bool, beta: Any, anchor: Any, x: Any, stream: Any
) -> None:
    """`_update_two_state` for the usual case, in loops with nothing to decide."""
    low = low_value(sites[0])
    slope, rest = beta * ((low - 1) * LOG2_E), (1 - beta) * ((low - 1) * LOG2_E)
    count = unsigned(len(sites) // 3)
    if not draws:
        for number in range(count):
            row = sites[THREE * number + ONE]
            odds = exp2(cast(load(fields, number), np.float32) * slope + rest * anchor[row])
            store(x, row, (np.float32(1) - low) / (1 + odds) + low)
        return
    state = take_up(stream)
    for number in range(count):
        row = sites[THREE * number + ONE]
        odds = exp2(cast(load(fields, number), np.float32) * slope + rest * anchor[row])
        chance, state = next_uniform(state)
        store(x, row, where(chance * odds + chance < 1, 1, low))
    put_down(stream, state)


@kernel(inline=True)
def _update_two_state(
    sites: Any, fields: Any, how: int, beta: Any, anchor: Any, x: Any, stream: Any
) -> None:
    low = low_value(sites[0])
    span = np.float32(1) - low
    for number in range(unsigned(len(sites) // 3)):
        _, row, mirror = site_at(sites, number)
        at = THREE * number if mirror else number
        gap = load(fields, at) * span
        if mirror:
            gap += load(fields, at + TWO) - load(fields, at + ONE)
        gap = cast(gap * beta, np.float32) + (1 - beta) * (span * anchor[row])
        if how == METROPOLIS:
            high = high_share_of(load(x, row), low)
            high = where(gap * (2 * high - 1) < rough_exponential(stream), 1 - high, high)
        elif how == DESCEND:
            high = where(gap == 0, where(load(x, row) == 1, 1, 0), where(gap > 0, 1, 0))
        else:
            high = 1 / (1 + exp2(gap * -LOG2_E))
            if how == DRAW:
                high = where(uniform(stream) < high, 1, 0)
        set_two_state(x, row, mirror, low, high)


@kernel(inline=True)
def _update_gaussians(
    sites: Any, fields: Any, how: int, beta: Any, start: Any, weights: Any, x: Any, stream: Any
) -> None:
    for number in range(unsigned(len(sites) // 3)):
        _, row, square = site_at(sites, number)
        precision = beta * (-2 * weights[square]) + (1 - beta) * start.precision[row]
        field = load(fields, number) * beta + (1 - beta) * start.field[row]
        value = cast(field, np.float32) / precision
        if how != MEAN and how != DESCEND:
            value = draw_gaussian(value, precision, stream)
        store(x, row, value)


@kernel(inline=True)
def _update_categories(
    sites: Any, fields: Any, how: int, beta: Any, anchor: Any, x: Any, stream: Any
) -> None:
    for number in range(unsigned(len(sites) // 3)):
        _, row, count = site_at(sites, number)
        for state in range(count):
            store(x, row + state, load(fields, number * count + state))
        if how == DESCEND:
            pick_best_category(x, row, count)
            continue
        _, mass = softmax(x, row, count, beta, anchor, True)
        if how == MEAN:
            for slot in range(row, row + count):
                store(x, slot, load(x, slot) / mass)
        else:
            draw_category(x, row, count, stream)
