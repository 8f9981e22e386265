"""Dense blocks, as stages that leave nothing for Python to do between the products.

A product goes to BLAS in strips that run on the kernels' own threads. With a pool of its own,
BLAS would spin against those between one product and the next.

Two kinds of product do better without it: those of a few chains, and those of `state_products`.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.dense import Feed
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import filled, load, packed, store, strided
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.state_products import attempt
from pgmbm.backends.numba.threads import Script, Stage, threaded
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Block

# Every strip packs the right operand anew, so strips are few. Threads do not change their number.
_STRIP_ROWS, _MAX_STRIPS = 224, 16
_PLAIN, _TRANSPOSED = ord("N"), ord("T")
_NEVER = np.zeros(1, np.uint8)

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


#: Up to here BLAS would spend longer on repacking the weights than on the product.
_FEW_CHAINS = 32
_LANES, _TARGETS = 16, 64


@threaded
def _feed_few(part: int, matrix: Any, source: Any, target: Any, adds: bool) -> None:
    """Rows of `matrix` times one vector of chains, eight at a time, whose sums overlap."""
    last = len(matrix) - 1
    for first in range(part * _TARGETS, min(len(matrix), (part + 1) * _TARGETS), 8):
        one, two = _four_rows(matrix, first, last), _four_rows(matrix, first + 4, last)
        zero = filled(source, 0)
        sums = others = zero, zero, zero, zero
        for column in range(unsigned(len(source))):
            x = load(source, column)
            sums, others = _added(sums, x, one, column), _added(others, x, two, column)
        for number, found in enumerate(sums + others):
            row = first + number
            if row <= last:
                store(target, row, found + load(target, row) if adds else found)


@kernel(inline=True)
def _four_rows(matrix: Any, first: int, last: int) -> Any:
    """Past the end, the last is repeated."""
    a, b = matrix[min(first, last)], matrix[min(first + 1, last)]
    return a, b, matrix[min(first + 2, last)], matrix[min(first + 3, last)]


@kernel(inline=True)
def _added(sums: Any, x: Any, rows: Any, column: Any) -> Any:
    a, b = sums[0] + x * rows[0][column], sums[1] + x * rows[1][column]
    return a, b, sums[2] + x * rows[2][column], sums[3] + x * rows[3][column]


_ROWS_AT_ONCE = 64


def feeding(feeds: Sequence[Feed], weights: Array, chains: Chains) -> list[Stage]:
    """Fill the chains' outside fields. The weights must be float32."""
    adds = len(feeds) > 1
    stages = [_by_rows(_clear, chains.outside.T[feed.target]) for feed in feeds if adds]
    for feed in feeds:
        source, target = chains.matrix[feed.source], chains.outside_matrix[feed.target]
        matrix, way = feed.matrix(weights), np.zeros(1, np.uint8)
        if chains.count <= _FEW_CHAINS <= chains.width:
            sides = chains.values.T[feed.source], chains.outside.T[feed.target]
            sources, targets = (side.view(packed(np.float32, _LANES)).T for side in sides)
            bind = partial(_feed_few.stage, -(-len(matrix) // _TARGETS), strided(matrix))
            halves = range(-(-chains.count // _LANES))
            stages.append(reduce(Stage.then, (bind(sources[n], targets[n], adds) for n in halves)))
        else:
            stages += attempt(source.T, matrix.T, target.T, adds, way)
            stages.append(product(matrix, source, target, adds=adds, unless=way))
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
        operands, way = (both[0], both[1].T, block.matrix(gradient)), np.zeros(1, np.uint8)
        stages += attempt(*operands, False, way)
        stages.append(product(*operands, unless=way))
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
