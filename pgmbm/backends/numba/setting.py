"""Kernels that set one pack's units from outside: from rows of data, or about their means."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    Lanes,
    convert,
    emit_prefetch,
    filled,
    load,
    store,
    transposed,
    where,
)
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

_SIDE = 8


@kernel(inline=True)
def transpose(data: Any, pick: Any, sites: Any, columns: Any, cells: Any) -> None:
    """cells[each site's first row, lane] = data[pick[lane], that site's column], for some columns.

    `pick` may go on past the last lane, with the rows that will be wanted next.
    """
    (first, stop), n_lanes = columns, min(len(pick), cells.shape[1])
    if stop - first < _SIDE or cells.shape[1] < _SIDE:
        for column in range(first, stop):
            for lane in range(n_lanes):
                cells[site_at(sites, column)[1], lane] = data[pick[lane], column]
        return
    for lane in range(0, n_lanes, _SIDE):
        rows, later = _eight_of(pick, lane), _eight_of(pick, lane + _SIDE)
        for column in range(first, stop, _SIDE):
            _square(data, sites, cells, rows, later, lane, min(column, stop - _SIDE))


@intrinsic
def _eight_of(_: Any, pick: Any, first: Any) -> Any:
    """Past its end, the last is repeated."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, number = context.make_array(pick)(context, builder, values[0]), values[1].type
        last, found = builder.sub(array.nitems, number(1)), []
        for offset in range(_SIDE):
            at = builder.add(values[1], number(offset))
            at = builder.select(builder.icmp_signed("<", at, last), at, last)
            place = cgutils.get_item_pointer(context, builder, pick, array, [at])
            found.append(builder.load(place))
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(pick.dtype, _SIDE)(pick, types.intp), emit


@intrinsic
def _square(
    _: Any, data: Any, sites: Any, cells: Any, rows: Any, later: Any, lane: Any, column: Any
) -> Any:
    """Eight lanes of eight columns. Shuffled rows are far apart, so `later` ones are prefetched."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds, (rows, later, lane, column) = signature.args[:3], values[3:]
        arrays = [
            context.make_array(k)(context, builder, v) for k, v in zip(kinds, values, strict=False)
        ]
        number = lane.type

        def pointer(which: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[which], arrays[which], index)

        def as_vector(address: Any) -> Any:
            return builder.bitcast(address, ir.VectorType(address.type.pointee, _SIDE).as_pointer())

        for row in cgutils.unpack_tuple(builder, later):
            emit_prefetch(builder, pointer(0, row, column))
        vectors, floats = [], Lanes(types.float32, _SIDE)
        for row in cgutils.unpack_tuple(builder, rows):
            cells = builder.load(as_vector(pointer(0, row, column)), align=1)
            vectors.append(convert(context, builder, cells, Lanes(data.dtype, _SIDE), floats))
        for offset, vector in enumerate(transposed(builder, vectors)):
            record = builder.mul(builder.add(column, number(offset)), number(3))
            row = builder.zext(builder.load(pointer(1, builder.add(record, number(1)))), number)
            builder.store(vector, as_vector(pointer(2, row, lane)), align=4)

    return types.void(data, sites, cells, rows, later, types.intp, types.intp), emit


@threaded
def draw_from_means(
    pack: int, source: Any, target: Any, streams: Any, weights: Any, sites: Any, other_rows: Any
) -> None:
    at_means, x, stream = source[pack], target[pack], streams[pack]
    for row in other_rows:
        store(x, row, load(at_means, row))
    for number in range(_draw_bits(sites, at_means, x, stream), len(sites) // 3):
        kind, row, detail = site_at(sites, number)
        mean = load(at_means, row)
        if kind <= SPIN:
            low = low_value(kind)
            set_two_state(x, row, detail, low, draw_bit(high_share_of(mean, low), stream))
        elif kind == GAUSSIAN:
            store(x, row, draw_gaussian(mean, filled(x, -2 * weights[detail]), stream))
        else:
            for slot in range(row, row + detail):
                store(x, slot, load(at_means, slot))
            draw_category(x, row, detail, stream)


@kernel(inline=True)
def _draw_bits(sites: Any, means: Any, x: Any, stream: Any) -> int:
    """Draw the leading sites that are plain bits, which is often all. Returns their number."""
    number, state = 0, take_up(stream)
    while number < len(sites) // 3:
        kind, row, indicator = site_at(sites, number)
        if kind != BINARY or indicator:
            break
        chance, state = next_uniform(state)
        store(x, row, where(chance < load(means, row), 1, 0))
        number += 1
    put_down(stream, state)
    return number


@threaded
def write(
    pack: int, chains: Any, all_sites: Any, columns: Any, data: Any, pick: Any, draw: bool
) -> None:
    """Set the sites of this range of columns from rows `pick` of `data`."""
    values, cells, streams = chains
    x, stream, width = values[pack], streams[pack], cells.shape[2]
    if pack * width >= len(pick):
        return
    transpose(data, pick[pack * width :], all_sites, columns, cells[pack])
    sites = all_sites[3 * columns[0] : 3 * columns[1]]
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
