"""Kernels that set one pack's units from outside: from rows of data, or about their means."""

from typing import Any

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import filled, load, store, where
from pgmbm.backends.numba.maths import next_uniform, put_down, take_up
from pgmbm.backends.numba.sites import (
    BINARY,
    CATEGORICAL,
    GAUSSIAN,
    SPIN,
    draw_bit,
    draw_category,
    draw_gaussian,
    high_share_of,
    low_value,
    set_two_state,
    site_at,
)
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.transposing import transpose


@threaded
def harden(
    pack: int, source: Any, target: Any, streams: Any, weights: Any, sites: Any, other_rows: Any
) -> None:
    softened, x, stream = source[pack], target[pack], streams[pack]
    for row in other_rows:
        store(x, row, load(softened, row))
    for number in range(_draw_bits(sites, softened, x, stream), len(sites) // 3):
        kind, row, detail = site_at(sites, number)
        mean = load(softened, row)
        if kind <= SPIN:
            low = low_value(kind)
            set_two_state(x, row, detail, low, draw_bit(high_share_of(mean, low), stream))
        elif kind == GAUSSIAN:
            store(x, row, draw_gaussian(mean, filled(x, -2 * weights[detail]), stream))
        else:
            for slot in range(row, row + detail):
                store(x, slot, load(softened, slot))
            draw_category(x, row, detail, stream)


@kernel(inline=True)
def _draw_bits(sites: Any, means: Any, x: Any, stream: Any) -> int:
    """Draw the leading sites that are plain bits, which is often all. Returns their number."""
    number, state = 0, take_up(stream)
    while number < len(sites) // 3:
        kind, row, mirror = site_at(sites, number)
        if kind != BINARY or mirror:
            break
        chance, state = next_uniform(state)
        store(x, row, where(chance < load(means, row), 1, 0))
        number += 1
    put_down(stream, state)
    return number


@threaded
def write(
    pack: int, values: Any, cells: Any, streams: Any, sites: Any, data: Any, pick: Any, draw: bool
) -> None:
    """Set sites from rows `pick` of `data`. `cells` is `values` as (pack, row, lane) scalars."""
    x, stream, width = values[pack], streams[pack], cells.shape[2]
    if pack * width >= len(pick):
        return
    transpose(data, pick[pack * width :], sites, cells[pack])
    for column in range(_draw_bits(sites, x, x, stream) if draw else 0, len(sites) // 3):
        kind, row, detail = site_at(sites, column)
        value = load(x, row)
        if kind <= SPIN and (draw or detail):
            high = high_share_of(value, low_value(kind))
            high = draw_bit(high, stream) if draw else high
            set_two_state(x, row, detail, low_value(kind), high)
        elif kind == CATEGORICAL:
            for state in range(detail):
                store(x, row + state, where(value == state, 1, 0))
