"""BLAS products, cut into strips that run on the kernels' own threads.

With a pool of its own, BLAS would spin against those threads between one product and the next.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from threadpoolctl import ThreadpoolController

from pgmbm.backends.numba.threads import threaded
from pgmbm.ir.arguments import Array

# Every strip packs the right operand anew, so strips are few. Threads do not change their number.
_STRIP_ROWS, _MAX_STRIPS = 224, 16
_PLAIN, _TRANSPOSED = ord("N"), ord("T")

_SGEMM = get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
_LIBRARIES = ThreadpoolController().select(user_api="blas")  # now that scipy's is loaded
# BLAS's thread count is one setting for the whole process.
_setting_lock = threading.Lock()


def matmul(threads: int | None, left: Array, right: Array, out: Array) -> None:
    """As `np.matmul`, for views that are contiguous along one axis, and `out` along its last."""
    if left.dtype != np.float32 or min(*left.shape, *right.shape) == 1:
        np.matmul(left, right, out=out)
        return
    strips = min(_MAX_STRIPS, 2 ** max(0, (len(left) // _STRIP_ROWS).bit_length() - 1))
    sizes = (*out.shape, len(right))
    with _setting_lock, _LIBRARIES.limit(limits=1):
        _strip(threads, strips, strips, _SGEMM, sizes, *map(_describe, (left, right, out)))


def _describe(matrix: Array) -> tuple[int, int, int, int]:
    """Its address, the bytes from row to row, how Fortran is to read it, and its leading size."""
    by_row, by_column = matrix.strides
    form, leading = (_PLAIN, by_row) if by_column == 4 else (_TRANSPOSED, by_column)
    return matrix.ctypes.data, by_row, form, leading // 4


@threaded
def _strip(
    strip: int, strips: int, sgemm: int, sizes: Any, left: Any, right: Any, out: Any
) -> None:
    rows, columns, inner = sizes
    first, stop = strip * rows // strips, (strip + 1) * rows // strips
    # To Fortran every matrix looks transposed, so the operands change places.
    forms, leading = (right[2], left[2]), (right[3], left[3], out[3])
    addresses = (right[0], left[0] + first * left[1], out[0] + first * out[1])
    _call_sgemm(sgemm, forms, (columns, stop - first, inner), addresses, leading)


@intrinsic
def _call_sgemm(_: Any, sgemm: Any, forms: Any, sizes: Any, addresses: Any, leading: Any) -> Any:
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
        one, zero = (by_reference(ir.FloatType()(number)) for number in (1, 0))
        arguments = [*each(values[1], 8), *each(values[2], 32), one, a, lda, b, ldb, zero, c, ldc]
        function = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(arguments))
        builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)

    return types.void(sgemm, forms, sizes, addresses, leading), emit
