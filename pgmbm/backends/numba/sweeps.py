"""Kernels that move chains. Each works on one pack of chains, whose rows stay in cache."""

from typing import Any

import numpy as np

from pgmbm.backends.interface import Update
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import absolute, cast, filled, larger, load, store, where
from pgmbm.backends.numba.maths import exp, log, rough_exponential
from pgmbm.backends.numba.sites import (
    CATEGORICAL,
    GAUSSIAN,
    ONE,
    SPIN,
    category_of,
    draw_bit,
    draw_category,
    draw_gaussian,
    field,
    high_share_of,
    low_value,
    pick_best_category,
    put_back_category,
    set_two_state,
    site_at,
    softmax,
)
from pgmbm.backends.numba.sums import score_of
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.transposing import transpose

DRAW, MEAN, METROPOLIS, DESCEND = (int(update) for update in Update)


@kernel(inline=True)
def _update(
    sites: Any,
    first: int,
    stop: int,
    how: int,
    beta: Any,
    start: Any,
    stream: Any,
    source: Any,
    holds: Any,
) -> None:
    """Update sites `first` to `stop` in turn. `source` holds the arguments of `field`.

    A lane keeps its value where `holds` has a 1 in the site's first row.
    """
    _, weights, x, _ = source
    anchor, anchor_precision = start
    rest = 1 - beta
    for number in range(first, stop):
        kind, row, detail = site_at(sites, number)
        found = field(row, *source)
        if kind <= SPIN:
            low = low_value(kind)
            span = np.float32(1) - low
            gap = found * span
            if detail:
                gap += field(detail + ONE, *source) - field(detail, *source)
            gap = cast(gap * beta, np.float32) + rest * (span * anchor[row])
            if how == METROPOLIS:
                high = high_share_of(load(x, row), low)
                high = where(gap * (2 * high - 1) < rough_exponential(stream), 1 - high, high)
            elif how == DESCEND:
                high = where(gap == 0, where(load(x, row) == 1, 1, 0), where(gap > 0, 1, 0))
            else:
                high = 1 / (1 + exp(0 - gap))
                if how == DRAW:
                    high = draw_bit(high, stream)
            if len(holds):
                high = where(load(holds, row) == 1, high_share_of(load(x, row), low), high)
            set_two_state(x, row, detail, low, high)
        elif kind == GAUSSIAN:
            precision = beta * (-2 * weights[detail]) + rest * anchor_precision[row]
            value = cast(found * beta + rest * anchor[row], np.float32) / precision
            if how != MEAN and how != DESCEND:
                value = draw_gaussian(value, precision, stream)
            if len(holds):
                value = where(load(holds, row) == 1, load(x, row), value)
            store(x, row, value)
        else:
            state = category_of(x, row, detail) if len(holds) else filled(x, 0)
            store(x, row, found)
            for slot in range(row + ONE, row + detail):
                store(x, slot, field(slot, *source))
            if how == DESCEND:
                pick_best_category(x, row, detail)
            else:
                _, mass = softmax(x, row, detail, beta, anchor, True)
                if how == MEAN:
                    for slot in range(row, row + detail):
                        store(x, slot, load(x, slot) / mass)
                else:
                    draw_category(x, row, detail, stream)
            if len(holds):
                put_back_category(x, row, detail, state, load(holds, row))


@threaded
def sweep(
    pack: int,
    values: Any,
    streams: Any,
    outside: Any,
    holds: Any,
    wiring: Any,
    weights: Any,
    sites: Any,
    start: Any,
    betas: Any,
    ladder: Any,
    how: int,
    n_softened: int,
    records: Any,
) -> None:
    """A sweep at each beta. `records` is filled with states at even intervals."""
    x, stream, count = values[pack], streams[pack], len(sites) // 3
    source = (wiring, weights, x, outside[pack])
    thin = len(betas) // max(1, len(records))
    for step in range(len(betas)):
        beta = load(ladder, pack) * betas[step]
        split = count - n_softened if step == len(betas) - 1 else count
        for first, stop, rule in ((0, split, how), (split, count, MEAN)):
            _update(sites, first, stop, rule, beta, start, stream, source, holds[pack])
        if len(records) and (step + 1) % thin == 0:
            record = records[step // thin, pack]
            for row in range(len(record)):
                store(record, row, load(x, row))


@kernel(inline=True)
def _sum_out(
    sites: Any, first: int, stop: int, before: Any, beta: Any, start: Any, stream: Any, source: Any
) -> Any:
    """Draw these independent sites at `beta`; return the change in their log normaliser."""
    _, weights, x, _ = source
    anchor, anchor_precision = start
    change, ratio = filled(x, 0), filled(x, 1)  # ratios are multiplied up to share one logarithm
    for number in range(first, stop):
        kind, row, detail = site_at(sites, number)
        found = cast(field(row, *source), np.float32)
        if kind <= SPIN:
            low = low_value(kind)
            at_low, at_high = found * low, found
            if detail:
                at_low += cast(field(detail, *source), np.float32)
                at_high += cast(field(detail + ONE, *source), np.float32)
            now, then = (1 - beta) * anchor[row], (1 - before) * anchor[row]
            low_now, high_now = beta * at_low + now * low, beta * at_high + now
            low_then, high_then = before * at_low + then * low, before * at_high + then
            odds = exp(0 - absolute(high_now - low_now))
            ratio *= (1 + odds) / (1 + exp(0 - absolute(high_then - low_then)))
            change += larger(low_now, high_now) - larger(low_then, high_then)
            high = draw_bit(where(high_now > low_now, 1, odds) / (1 + odds), stream)
            set_two_state(x, row, detail, low, high)
        elif kind == GAUSSIAN:
            # Squares of large means are subtracted here, which float32 cannot do.
            wide, wide_beta = cast(found, np.float64), cast(beta, np.float64)
            wide_before, base = cast(before, np.float64), np.float64(anchor_precision[row])
            gain = -2 * np.float64(weights[detail]) - base
            field_now = anchor[row] + wide_beta * (wide - anchor[row])
            field_then = anchor[row] + wide_before * (wide - anchor[row])
            precision, precision_then = base + wide_beta * gain, base + wide_before * gain
            mean = field_now / precision
            squares = field_now * mean - field_then * field_then / precision_then
            narrowing = log(cast(precision / precision_then, np.float32))
            change += (cast(squares, np.float32) - narrowing) * 0.5
            store(x, row, draw_gaussian(mean, precision, stream))
        else:
            store(x, row, found)
            for slot in range(row + ONE, row + detail):
                store(x, slot, field(slot, *source))
            top_then, mass_then = softmax(x, row, detail, before, anchor, False)
            top, mass = softmax(x, row, detail, beta, anchor, True)
            change += top - top_then + log(mass / mass_then)
            draw_category(x, row, detail, stream)
    return change + log(ratio)


@kernel(inline=True)
def _start_score(sites: Any, stop: int, start: Any, x: Any) -> Any:
    anchor, anchor_precision = start
    found = filled(x, 0)
    for number in range(stop):
        kind, row, detail = site_at(sites, number)
        for slot in range(row, row + (detail if kind == CATEGORICAL else ONE)):
            value = load(x, slot)
            found += value * (anchor[slot] - value * (0.5 * anchor_precision[slot]))
    return found


@threaded
def importance(
    pack: int,
    values: Any,
    streams: Any,
    outside: Any,
    holds: Any,
    wiring: Any,
    weights: Any,
    sites: Any,
    start: Any,
    betas: Any,
    unsummed_terms: Any,
    n_unsummed: int,
    n_moved: int,
    log_weights: Any,
) -> None:
    """Steps of AIS. Sites past `n_unsummed` are summed out; then the first `n_moved` move."""
    x, stream, count = values[pack], streams[pack], len(sites) // 3
    source = (wiring, weights, x, outside[pack])
    log_weight = load(log_weights, pack)
    for step in range(1, len(betas)):
        before, beta = filled(x, betas[step - 1]), filled(x, betas[step])
        score = score_of(unsummed_terms, weights, x) - _start_score(sites, n_unsummed, start, x)
        log_weight += score * (np.float64(betas[step]) - np.float64(betas[step - 1]))
        for first in range(n_unsummed, count, 64):  # 64 ratios within [1/2, 2] cannot overflow
            stop = min(first + 64, count)
            log_weight += _sum_out(sites, first, stop, before, beta, start, stream, source)
        _update(sites, 0, n_moved, DRAW, beta, start, stream, source, holds[pack])
    store(log_weights, pack, log_weight)


@threaded
def harden(pack: int, source: Any, target: Any, streams: Any, weights: Any, sites: Any) -> None:
    softened, x, stream = source[pack], target[pack], streams[pack]
    for row in range(len(x)):
        store(x, row, load(softened, row))
    for number in range(len(sites) // 3):
        kind, row, detail = site_at(sites, number)
        if kind <= SPIN:
            low = low_value(kind)
            set_two_state(x, row, detail, low, draw_bit(high_share_of(load(x, row), low), stream))
        elif kind == GAUSSIAN:
            store(x, row, draw_gaussian(load(x, row), filled(x, -2 * weights[detail]), stream))
        else:
            draw_category(x, row, detail, stream)


@threaded
def write(
    pack: int, values: Any, cells: Any, streams: Any, sites: Any, data: Any, pick: Any, draw: bool
) -> None:
    """Set sites from rows `pick` of `data`. `cells` is `values` as (pack, row, lane) scalars."""
    x, stream, width = values[pack], streams[pack], cells.shape[2]
    transpose(data, pick[pack * width : (pack + 1) * width], sites, cells[pack])
    for column in range(len(sites) // 3):
        kind, row, detail = site_at(sites, column)
        value = load(x, row)
        if kind <= SPIN and (draw or detail):
            high = high_share_of(value, low_value(kind))
            high = draw_bit(high, stream) if draw else high
            set_two_state(x, row, detail, low_value(kind), high)
        elif kind == CATEGORICAL:
            for state in range(detail):
                store(x, row + state, where(value == state, 1, 0))
