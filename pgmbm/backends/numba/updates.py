"""How a run of like units responds to its fields in one pack, and for AIS, what it weighs.

`sites` holds the run's records, and `fields` those of its rows, in the same order. Where
`others` is None, numba compiles no code for Gaussians and categories.
"""

import math
from typing import Any

import numpy as np

from pgmbm.backends.interface import Update
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import absolute, cast, filled, larger, load, smaller, store, where
from pgmbm.backends.numba.maths import (
    LN2,
    LOG2_E,
    MAX_POWER,
    exp2,
    log,
    near_exp2,
    next_uniform,
    put_down,
    rough_exponential,
    take_up,
    uniform,
)
from pgmbm.backends.numba.sites import (
    BINARY,
    CATEGORICAL,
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


@kernel(inline=True)
def sum_out(
    sites: Any,
    others: bool | None,
    fields: Any,
    before: Any,
    beta: Any,
    start: Any,
    weights: Any,
    x: Any,
    stream: Any,
) -> Any:
    """Draw the run at `beta`; return the change in its log normaliser since `before`."""
    kind, _, detail = site_at(sites, unsigned(0))
    if kind == BINARY and not detail:
        return _sum_out_bits(sites, fields, before, beta, start.field, x, stream)
    if others is not None:
        if kind == GAUSSIAN:
            return _sum_out_gaussians(sites, fields, before, beta, start, weights, x, stream)
        if kind == CATEGORICAL:
            return _sum_out_categories(sites, fields, before, beta, start.field, x, stream)
    return _sum_out_two_state(sites, fields, before, beta, start.field, x, stream)


@kernel(inline=True)
def lesser_odds(gap: Any) -> Any:
    """Of the less likely of two states, whose scores are `gap` bits apart."""
    return near_exp2(0 - smaller(MAX_POWER, absolute(gap)))


@kernel(inline=True)
def is_drawn_high(gap: Any, odds: Any, chance: Any) -> Any:
    """`odds` are the `lesser_odds`."""
    return chance * odds + chance < where(gap > 0, 1, odds)


@kernel(inline=True)
def _sum_out_bits(
    sites: Any, fields: Any, before: Any, beta: Any, anchor: Any, x: Any, stream: Any
) -> Any:
    """`_sum_out_two_state` where the low state scores nothing."""
    now, then, state = np.float32(beta * LOG2_E), np.float32(before * LOG2_E), take_up(stream)
    change, mass, mass_then = filled(x, 0), filled(x, 1), filled(x, 1)
    for number in range(unsigned(len(sites) // 3)):
        row = sites[THREE * number + ONE]
        lean = cast(load(fields, number), np.float32) - anchor[row]
        base = anchor[row] * np.float32(LOG2_E)
        gap, gap_then = lean * now + base, lean * then + base
        odds = lesser_odds(gap)
        mass += mass * odds
        mass_then += mass_then * lesser_odds(gap_then)
        change += larger(0, gap) - larger(0, gap_then)
        chance, state = next_uniform(state)
        store(x, row, where(is_drawn_high(gap, odds, chance), 1, 0))
    put_down(stream, state)
    return change * LN2 + log(mass / mass_then)


@kernel(inline=True)
def _sum_out_two_state(
    sites: Any, fields: Any, before: Any, beta: Any, anchor: Any, x: Any, stream: Any
) -> Any:
    """The units share one logarithm: a run is too short for factors of up to 2 to overflow."""
    low, change, mass, mass_then = low_value(sites[0]), filled(x, 0), filled(x, 1), filled(x, 1)
    for number in range(unsigned(len(sites) // 3)):
        _, row, indicator = site_at(sites, number)
        at = THREE * number if indicator else number
        at_high = cast(load(fields, at), np.float32)
        at_low = at_high * low
        if indicator:
            at_low += cast(load(fields, at + ONE), np.float32)
            at_high += cast(load(fields, at + TWO), np.float32)
        now, then = (1 - beta) * anchor[row], (1 - before) * anchor[row]
        low_now, high_now = beta * at_low + now * low, beta * at_high + now
        low_then, high_then = before * at_low + then * low, before * at_high + then
        odds = lesser_odds((high_now - low_now) * LOG2_E)
        mass += mass * odds
        mass_then += mass_then * lesser_odds((high_then - low_then) * LOG2_E)
        change += larger(low_now, high_now) - larger(low_then, high_then)
        high = where(is_drawn_high(high_now - low_now, odds, uniform(stream)), 1, 0)
        set_two_state(x, row, indicator, low, high)
    return change + log(mass / mass_then)


@kernel(inline=True)
def _sum_out_gaussians(
    sites: Any, fields: Any, before: Any, beta: Any, start: Any, weights: Any, x: Any, stream: Any
) -> Any:
    change = filled(x, 0)
    for number in range(unsigned(len(sites) // 3)):
        _, row, square = site_at(sites, number)
        # Squares of large means are subtracted here, which float32 cannot do.
        anchor, base = np.float64(start.field[row]), np.float64(start.precision[row])
        lean = cast(load(fields, number), np.float64) - anchor
        gain = -2 * np.float64(weights[square]) - base
        field, field_then = anchor + lean * beta, anchor + lean * before
        precision, precision_then = base + beta * gain, base + before * gain
        mean = field / precision
        squares = field * mean - field_then * field_then / precision_then
        change += (cast(squares, np.float32) - math.log(precision / precision_then)) * 0.5
        store(x, row, draw_gaussian(mean, filled(x, precision), stream))
    return change


@kernel(inline=True)
def _sum_out_categories(
    sites: Any, fields: Any, before: Any, beta: Any, anchor: Any, x: Any, stream: Any
) -> Any:
    change = filled(x, 0)
    for number in range(unsigned(len(sites) // 3)):
        _, row, count = site_at(sites, number)
        for state in range(count):
            store(x, row + state, load(fields, number * count + state))
        top_then, mass_then = softmax(x, row, count, filled(x, before), anchor, False)
        top, mass = softmax(x, row, count, filled(x, beta), anchor, True)
        change += top - top_then + log(mass / mass_then)
        draw_category(x, row, count, stream)
    return change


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
        _, row, indicator = site_at(sites, number)
        at = THREE * number if indicator else number
        gap = load(fields, at) * span
        if indicator:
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
        set_two_state(x, row, indicator, low, high)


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
