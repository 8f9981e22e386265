"""Products whose left operand is mostly zeros, or holds only 0 and 1, as states do.

The right operand is copied a *panel* of columns at a time, and a row of the result is a sum of the
panel's rows. Where few entries are not zero, those are listed. Where all are bits, four rows of the
panel give a table of their sixteen sums, and four entries pick one of them.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import aligned_zeros, load, packed, store, strided, transposed
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Stage, threaded
from pgmbm.ir.arguments import Array

#: The ways to take a product.
BY_BLAS, BY_LISTS, BY_TABLES = range(3)
_PANEL, _MAX_PANELS, _SIDE = 64, 8, 8
_ROWS_LISTED, _ROWS_JUDGED = 16, 12
# A listed sum is bound by the L2 cache, at about a third of the speed of BLAS. So it beats BLAS
# while less than this share of entries are filled, and tables while less than this.
_MOST_FILLED, _MOST_ONES = 0.25, 0.125
#: So many tables fit in the L1 cache.
_TABLES = 6
# Fewer rows would not repay the copy, nor fewer columns the lists; a longer panel leaves the cache.
_LEAST_ROWS, _LEAST_COLUMNS, _INNER = 32, 128, range(64, 2049)


class Lists(NamedTuple):
    """For each row, how many entries are not zero, their columns and their values.

    For tables, `columns` has the entry that each four bits pick.
    """

    counts: Array
    columns: Array
    values: Array


def attempt(left: Array, right: Array, out: Array, adds: bool, way: Array) -> list[Stage]:
    """out = left @ right, unless way[0] is set to BY_BLAS, which leaves it undone.

    They are float32 views of any strides. Shapes that cannot gain get no stages.
    """
    (n_rows, n_columns), inner = out.shape, len(right)
    if n_rows < _LEAST_ROWS or n_columns < _LEAST_COLUMNS or inner not in _INNER:
        return []
    strips = min(-(-n_columns // _PANEL), _MAX_PANELS)
    lists = Lists(*map(np.empty, (n_rows, left.shape, left.shape), ("u4", "u2", "f4")))
    # A strip has the sums for the result's rows, and then a panel, or tables and their rows.
    room = aligned_zeros((strips, n_rows + max(inner, 20 * _TABLES)), packed(np.float32, _PANEL))
    left, right, out = map(strided, (left, right, out))
    return [
        _judge.stage(1, left, way),
        _list.stage(-(-n_rows // _ROWS_LISTED), left, lists, way),
        _multiply.stage(strips, lists, right, out, adds, room, room["lanes"], way),
    ]


@threaded
def _judge(_: int, matrix: Any, way: Any) -> None:
    """By a few rows, since the choice changes only the speed and the rounding."""
    step, n_filled, n_ones = -(-len(matrix) // _ROWS_JUDGED), 0, 0
    rows = range(step // 2, len(matrix), step)
    for row in rows:
        for column in range(unsigned(matrix.shape[1])):
            n_filled += matrix[row, column] != 0
            n_ones += matrix[row, column] == 1
    share = n_filled / (len(rows) * matrix.shape[1])
    if n_ones == n_filled and share > _MOST_ONES:
        way[0] = BY_TABLES
    else:
        way[0] = BY_LISTS if share < _MOST_FILLED else BY_BLAS


@threaded
def _list(part: int, matrix: Any, lists: Any, way: Any) -> None:
    for row in range(part * _ROWS_LISTED, min(len(matrix), (part + 1) * _ROWS_LISTED)):
        entries, columns, values = matrix[row], lists.columns[row], lists.values[row]
        if way[0] == BY_LISTS:
            count = unsigned(0)
            for column, value in enumerate(entries):
                # A zero is overwritten by the next entry, which spares a branch.
                columns[count], values[count] = column, value
                count += unsigned(value != 0)
            lists.counts[row] = count
        elif way[0] == BY_TABLES and not _encode(entries, columns):
            way[0] = BY_BLAS  # in a row that was not judged


@kernel(inline=True)
def _encode(entries: Any, codes: Any) -> bool:
    """Whether all are bits. The codes of a last, short set of tables pick zeros."""
    stray, whole = np.float32(0), unsigned(len(entries) // 4)
    for group in range(whole):
        code = np.float32(0)
        for bit in range(4):
            value = entries[unsigned(4) * group + unsigned(bit)]
            code += value * np.float32(1 << bit)
            stray += abs(value * value - value)
        codes[group] = np.int32(code)
    for group in range(len(entries) // 4, len(entries) // 4 + _TABLES):
        codes[group] = 0
    for bit, value in enumerate(entries[len(entries) // 4 * 4 :]):
        codes[whole] += (value == 1) << bit
        stray += abs(value * value - value)
    return stray == 0


@threaded
def _multiply(
    strip: int, lists: Any, right: Any, out: Any, adds: bool, room: Any, cells: Any, way: Any
) -> None:
    """`cells` is `room` as scalars."""
    if way[0] == BY_BLAS:
        return
    sums, sum_cells = room[strip, : len(out)], cells[strip, : len(out)]
    panel, panel_cells = room[strip, len(out) :], cells[strip, len(out) :]
    for first in range(strip * _PANEL, out.shape[1], len(room) * _PANEL):
        source, target = right[:, first : first + _PANEL], out[:, first : first + _PANEL]
        for row in range(unsigned(len(out))):
            store(sums, row, 0)
        if adds:
            _copy(target, sum_cells)
        if way[0] == BY_LISTS:
            _add_listed(lists, source, panel, panel_cells, sums)
        else:
            _add_from_tables(lists.columns, source, panel, panel_cells, sums)
        _copy(sum_cells, target)


@kernel(inline=True)
def _add_listed(lists: Any, source: Any, panel: Any, cells: Any, sums: Any) -> None:
    _copy(source, cells)
    for row in range(unsigned(len(sums))):
        found, columns, values = load(sums, row), lists.columns[row], lists.values[row]
        for number in range(unsigned(lists.counts[row])):
            found += load(panel, columns[number]) * values[number]
        store(sums, row, found)


@kernel(inline=True)
def _add_from_tables(codes: Any, source: Any, tables: Any, cells: Any, sums: Any) -> None:
    for first in range(0, len(source), 4 * _TABLES):
        _copy(source[first : first + 4 * _TABLES], cells[16 * _TABLES :])
        for table in range(_TABLES):
            entries = tables[16 * table :]
            store(entries, 0, 0)
            for bit in range(4):
                added = load(tables, unsigned(16 * _TABLES + 4 * table + bit))
                for entry in range(1 << bit):
                    store(entries, entry + (1 << bit), load(entries, entry) + added)
        for row in range(unsigned(len(sums))):
            found, own = load(sums, row), codes[row, first // 4 :]
            for table in range(unsigned(_TABLES)):
                found += load(tables, unsigned(16) * table + own[table])
            store(sums, row, found)


@kernel(inline=True)
def _copy(source: Any, target: Any) -> None:
    """The corner that the two matrices share."""
    height, width = min(len(source), len(target)), min(source.shape[1], target.shape[1])
    is_turned = source.strides[1] != target.strides[1]
    if min(height, width) < _SIDE or max(min(source.strides), min(target.strides)) != 4:
        for row in range(height):
            for column in range(width):
                target[row, column] = source[row, column]
        return
    for row in range(0, height, _SIDE):
        for column in range(0, width, _SIDE):
            _copy_square(
                source, target, min(row, height - _SIDE), min(column, width - _SIDE), is_turned
            )


@intrinsic
def _copy_square(_: Any, source: Any, target: Any, row: Any, column: Any, is_turned: Any) -> Any:
    """Each matrix is contiguous along one axis, and `is_turned` unless that is the same one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def lines(kind: Any, value: Any) -> list[Any]:
            array = context.make_array(kind)(context, builder, value)
            first = cgutils.get_item_pointer(context, builder, kind, array, values[2:4])
            down, across = cgutils.unpack_tuple(builder, array.strides)
            step = builder.select(builder.icmp_signed(">", down, across), down, across)
            offsets = (builder.mul(step, step.type(line)) for line in range(_SIDE))
            vector = ir.VectorType(ir.FloatType(), _SIDE).as_pointer()
            return [cgutils.pointer_add(builder, first, offset, vector) for offset in offsets]

        read = [builder.load(line, align=4) for line in lines(source, values[0])]
        written = lines(target, values[1])
        with builder.if_else(values[4]) as (turned, straight):
            for branch in (turned, straight):
                with branch:
                    vectors = transposed(builder, read) if branch is turned else read
                    for vector, line in zip(vectors, written, strict=True):
                        builder.store(vector, line, align=4)

    return types.void(source, target, types.intp, types.intp, types.boolean), emit
