"""Dense blocks, as stages that leave nothing for Python to do between the products.

A product goes to BLAS in strips that run on the kernels' own threads. With a pool of its own,
BLAS would spin against those between one product and the next.

Where one operand is mostly zeros, as many 0/1 states are, another kernel skips them. Each row of
that operand is listed. The other is copied a panel of columns at a time, and a row of the result
is the sum of the panel's listed rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic, typeof_impl

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.dense import Feed
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import aligned_zeros, filled, load, packed, store
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Script, Stage, threaded
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Block

# Every strip packs the right operand anew, so strips are few. Threads do not change their number.
_STRIP_ROWS, _MAX_STRIPS = 224, 16
_PLAIN, _TRANSPOSED = ord("N"), ord("T")
_NEVER = np.zeros(1, bool)

_SGEMM = get_cython_function_address("scipy.linalg.cython_blas", "sgemm")


def matmul(threads: int | None, left: Array, right: Array, out: Array) -> None:
    """As `np.matmul`, for views that are contiguous along one axis, and `out` along its last."""
    with blas_threads(1):
        if is_staged(left.dtype, right.shape[1]):
            Script(threads, product(left, right, out)).run()
        else:
            np.matmul(left, right, out=out)


def is_staged(dtype: Any, n_chains: int) -> bool:
    """numpy takes double precision, and a single chain, for which it has a quicker routine."""
    return dtype == np.float32 and n_chains > 1


def product(
    left: Array, right: Array, out: Array, *, adds: bool = False, unless: Array = _NEVER
) -> Stage:
    """Of float32 views, as for `matmul`. BLAS must be held to one thread while it runs.

    It does nothing while unless[0] is set.
    """
    strips = min(_MAX_STRIPS, 2 ** max(0, (len(left) // _STRIP_ROWS).bit_length() - 1))
    matrices = tuple(map(_describe, (left, right, out)))
    sizes = *out.shape, len(right)
    stage = _strip.stage(strips, strips, _SGEMM, sizes, adds, matrices, unless)
    return stage._replace(kept_alive=(stage, left, right, out))


def _describe(matrix: Array) -> tuple[int, int, int, int]:
    """Its address, the bytes from row to row, how Fortran is to read it, and its leading size."""
    by_row, by_column = matrix.strides
    if by_column == 4:  # a single row may have any stride
        return matrix.ctypes.data, by_row, _PLAIN, max(by_row // 4, matrix.shape[1])
    return matrix.ctypes.data, by_row, _TRANSPOSED, max(by_column // 4, len(matrix))


@threaded
def _strip(
    strip: int, strips: int, sgemm: int, sizes: Any, adds: bool, matrices: Any, unless: Any
) -> None:
    if unless[0]:
        return
    (rows, columns, inner), (left, right, out) = sizes, matrices
    first, stop = strip * rows // strips, (strip + 1) * rows // strips
    # To Fortran every matrix looks transposed, so the operands change places.
    forms, leading = (right[2], left[2]), (right[3], left[3], out[3])
    addresses = (right[0], left[0] + first * left[1], out[0] + first * out[1])
    _call_sgemm(sgemm, forms, (columns, stop - first, inner), addresses, leading, np.float32(adds))


@intrinsic
def _call_sgemm(
    _: Any, sgemm: Any, forms: Any, sizes: Any, addresses: Any, leading: Any, kept: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def by_reference(value: Any) -> Any:
            return builder.bitcast(cgutils.alloca_once_value(builder, value), cgutils.voidptr_t)

        def each(packed: Any, bits: int) -> list[Any]:
            numbers = cgutils.unpack_tuple(builder, packed)
            return [by_reference(builder.trunc(number, ir.IntType(bits))) for number in numbers]

        a, b, c = (
            builder.inttoptr(address, cgutils.voidptr_t)
            for address in cgutils.unpack_tuple(builder, values[3])
        )
        lda, ldb, ldc = each(values[4], 32)
        one, beta = by_reference(ir.FloatType()(1)), by_reference(values[5])
        arguments = [*each(values[1], 8), *each(values[2], 32), one, a, lda, b, ldb, beta, c, ldc]
        function = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(arguments))
        builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)

    return types.void(sgemm, forms, sizes, addresses, leading, kept), emit


_PANEL, _MAX_PANELS = 64, 8
_ROWS_LISTED, _ROWS_JUDGED = 16, 12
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
    strips = min(-(-n_columns // _PANEL), _MAX_PANELS)
    lists = Lists(*map(np.empty, (n_rows, left.shape, left.shape), ("u4", "u2", "f4")))
    panels = aligned_zeros((strips, inner + 1), packed(np.float32, _PANEL))
    left, right, out = (matrix.view(_Strided) for matrix in (left, right, out))
    return [
        _judge.stage(1, left, skips),
        _list.stage(-(-n_rows // _ROWS_LISTED), left, lists, skips),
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
    for row in range(part * _ROWS_LISTED, min(len(matrix), (part + 1) * _ROWS_LISTED)):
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


_ROWS_AT_ONCE = 64


def feeding(feeds: Sequence[Feed], weights: Array, chains: Chains) -> list[Stage]:
    """Fill the chains' outside fields. The weights must be float32."""
    adds = len(feeds) > 1
    stages = [_by_rows(_clear, chains.outside.T[feed.target]) for feed in feeds if adds]
    for feed in feeds:
        source, target = chains.matrix[feed.source], chains.outside_matrix[feed.target]
        matrix, skips = feed.matrix(weights), np.zeros(1, bool)
        stages += attempt(source.T, matrix.T, target.T, adds, skips)
        stages.append(product(matrix, source, target, adds=adds, unless=skips))
    return stages


def contrasting(
    blocks: Sequence[Block], first: Chains, second: Chains, sample_weights: Array, gradient: Array
) -> list[Stage]:
    """Fill the blocks' part of `gradient`, with both sets of chains side by side in one product."""
    stages = []
    unweighted = np.ones_like(sample_weights)
    for block in blocks:
        both = []
        for side, factors in ((block.left, unweighted), (block.right, sample_weights)):
            both.append(np.empty((side.stop - side.start, first.count + second.count), np.float32))
            sets = (chains.values.T[side].view(np.float32) for chains in (first, second))
            stages.append(_by_rows(_set_side_by_side, both[-1], *sets, first.count, factors))
        operands, skips = (both[0], both[1].T, block.matrix(gradient)), np.zeros(1, bool)
        stages += attempt(*operands, False, skips)
        stages.append(product(*operands, unless=skips))
    return stages


def _by_rows(kernel: threaded, matrix: Array, *arguments: Any) -> Stage:
    return kernel.stage(-(-len(matrix) // _ROWS_AT_ONCE), matrix, *arguments)


@threaded
def _clear(part: int, matrix: Any) -> None:
    for row in range(part * _ROWS_AT_ONCE, min(len(matrix), (part + 1) * _ROWS_AT_ONCE)):
        for pack in range(matrix.shape[1]):
            store(matrix[row], pack, 0)


@threaded
def _set_side_by_side(
    part: int, both: Any, first: Any, second: Any, n_first: int, factors: Any
) -> None:
    for row in range(part * _ROWS_AT_ONCE, min(len(both), (part + 1) * _ROWS_AT_ONCE)):
        for chains, scale, out in (
            (first[row], factors[0], both[row, :n_first]),
            (second[row], factors[1], both[row, n_first:]),
        ):
            for chain in range(unsigned(len(out))):
                out[chain] = chains[chain] * scale[chain]
