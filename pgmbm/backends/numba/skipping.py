"""Matrix products that skip the zeros of one operand, which is most of many 0/1 states.

Each row of that operand is listed. The other is copied a panel of columns at a time, and a row of
the result is the sum of the panel's listed rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, typeof_impl

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import aligned_zeros, filled, load, packed, store
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Stage, threaded
from pgmbm.ir.arguments import Array

_PANEL, _MAX_STRIPS = 64, 8
_ROWS_AT_ONCE, _ROWS_JUDGED = 16, 12
# A sum is bound by the L2 cache, at about a third of the speed of BLAS.
_MOST_FILLED = 0.25
# Fewer rows would not repay the copy, nor fewer columns the lists; a longer panel leaves the cache.
_LEAST_ROWS, _LEAST_COLUMNS, _INNER = 32, 128, range(64, 2049)


class Lists(NamedTuple):
    """For each row, how many entries are not zero, their columns and their values."""

    counts: Array
    columns: Array
    values: Array


class _Strided(np.ndarray[Any, Any]):
    """A view that numba types alike whatever its strides, so that a kernel is compiled once."""

    __numba_array_subtype_dispatch__ = True
    _numba_type_ = types.float32[:, :]


typeof_impl.register(_Strided)(lambda *_: types.float32[:, :])


def attempt(left: Array, right: Array, out: Array, adds: bool, skips: Array) -> list[Stage]:
    """out = left @ right, if enough of `left` is zero; skips[0] is set to whether it is.

    They are float32 views of any strides. Shapes that cannot gain get no stages.
    """
    (n_rows, n_columns), inner = out.shape, len(right)
    if n_rows < _LEAST_ROWS or n_columns < _LEAST_COLUMNS or inner not in _INNER:
        return []
    strips = min(-(-n_columns // _PANEL), _MAX_STRIPS)
    lists = Lists(*map(np.empty, (n_rows, left.shape, left.shape), ("u4", "u2", "f4")))
    panels = aligned_zeros((strips, inner + 1), packed(np.float32, _PANEL))
    left, right, out = (matrix.view(_Strided) for matrix in (left, right, out))
    return [
        _judge.stage(1, left, skips),
        _list.stage(-(-n_rows // _ROWS_AT_ONCE), left, lists, skips),
        _multiply.stage(strips, lists, right, out, adds, panels, panels["lanes"], skips),
    ]


@threaded
def _judge(_: int, matrix: Any, skips: Any) -> None:
    """By a few rows, since the choice changes only the speed and the rounding."""
    step, n_filled = -(-len(matrix) // _ROWS_JUDGED), 0
    rows = range(step // 2, len(matrix), step)
    for row in rows:
        for column in range(unsigned(matrix.shape[1])):
            n_filled += matrix[row, column] != 0
    skips[0] = n_filled < _MOST_FILLED * len(rows) * matrix.shape[1]


@threaded
def _list(part: int, matrix: Any, lists: Any, skips: Any) -> None:
    if not skips[0]:
        return
    for row in range(part * _ROWS_AT_ONCE, min(len(matrix), (part + 1) * _ROWS_AT_ONCE)):
        columns, values, count = lists.columns[row], lists.values[row], unsigned(0)
        for column, value in enumerate(matrix[row]):
            # A zero is overwritten by the next entry, which spares a branch that cannot be guessed.
            columns[count], values[count] = column, value
            count += unsigned(value != 0)
        lists.counts[row] = count


@threaded
def _multiply(
    strip: int, lists: Any, right: Any, out: Any, adds: bool, panels: Any, cells: Any, skips: Any
) -> None:
    """`cells` is `panels` as scalars. A row of the result passes through a panel's last row."""
    if not skips[0]:
        return
    panel, own, inner = panels[strip], cells[strip], unsigned(len(right))
    for first in range(strip * _PANEL, out.shape[1], len(panels) * _PANEL):
        source, target = right[:, first : first + _PANEL], out[:, first : first + _PANEL]
        for row in range(inner):
            _copy(source[row], own[row])
        for row in range(unsigned(len(out))):
            found = filled(panel, 0)
            if adds:
                _copy(target[row], own[inner])
                found = load(panel, inner)
            columns, values = lists.columns[row], lists.values[row]
            for number in range(unsigned(lists.counts[row])):
                found += load(panel, columns[number]) * values[number]
            store(panel, inner, found)
            _copy(own[inner], target[row])


@kernel(inline=True)
def _copy(source: Any, target: Any) -> None:
    count = min(len(source), len(target))
    if count == _PANEL and source.strides[0] == target.strides[0] == source.itemsize:
        _copy_whole(source, target)
    else:
        for column in range(unsigned(count)):
            target[column] = source[column]


@intrinsic
def _copy_whole(_: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pairs = zip(signature.args, values, strict=True)
        start, end = (context.make_array(kind)(context, builder, v).data for kind, v in pairs)
        cgutils.raw_memcpy(builder, end, start, cgutils.intp_t(_PANEL), 4)

    return types.void(source, target), emit
