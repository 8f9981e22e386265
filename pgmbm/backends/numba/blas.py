"""BLAS products, cut into strips that run on the kernels' own threads.

With a pool of its own, BLAS would spin against those threads between one product and the next.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.numba.threads import Script, Stage, threaded
from pgmbm.ir.arguments import Array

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
