"""Sets of units as rows of 64-bit words."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.ir.arguments import Array

_ONE = np.uint64(1)


def empty_sets(count: int, n_units: int) -> Array:
    return np.zeros((count, -(-n_units // 64)), np.uint64)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, values: builder.ctpop(values[0])


@kernel(inline=True)
def take_lowest(word: Any, place: int) -> tuple[int, Any]:
    """The first unit in the word at this place of a row, and the word without it."""
    return 64 * place + count_bits(~word & (word - _ONE)), word & (word - _ONE)


@kernel(inline=True)
def has(sets: Array, row: int, unit: int) -> bool:
    return sets[np.uint64(row), np.uint64(unit >> 6)] >> np.uint64(unit & 63) & _ONE != 0


@kernel(inline=True)
def add(sets: Array, row: int, unit: int) -> None:
    sets[np.uint64(row), np.uint64(unit >> 6)] |= _ONE << np.uint64(unit & 63)


@kernel(inline=True)
def discard(sets: Array, row: int, unit: int) -> None:
    sets[np.uint64(row), np.uint64(unit >> 6)] &= ~(_ONE << np.uint64(unit & 63))
