"""Fields of rows that hold only 0 and 1, looked up for several weights at a time.

Four weights have sixteen sums, which fill one AVX-512 register (three and eight, with AVX2).
A chain's four states are an index into it, so one permutation stands for four multiply-adds.
The states are read from a *shadow* of the rows: a byte a chain, 0 or 255, for a team of two
packs. It is a quarter of their size, which is most of the gain where they outgrow the cache.

A pack's part of a shadow is eight words. Byte k of word i is that of lane 8 k + i.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import Lanes, absolute, filled, lanes_at, load, store, total
from pgmbm.backends.numba.sites import ONE, TWO, unsigned

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
#: Other processors have no such permutation, and multiply.
IS_AVAILABLE = "+avx2" in _FEATURES
_GROUP, _PERMUTE = (4, "avx512.permvar.sf.512") if "+avx512f" in _FEATURES else (3, "avx2.permps")
_STRIDE, _EACH_BYTE = unsigned(2 * _GROUP), 0x01010101
#: By the entries of `pairs` that are left in a row, the bits of an index that count.
_COUNTED = np.array([(2 ** (left // 2) - 1) * _EACH_BYTE for left in range(9)], np.int32)
_WORD = ir.IntType(32)


@kernel(inline=True)
def shade(x: Any, rows: Any, shadows: Any, pack: int) -> bool:
    """Copy these rows of a pack to its team's shadow. False if that cannot stand for them."""
    if shadows is None:
        return False
    shadow, half, stray = shadows[pack // 2], pack % 2, filled(x, 0)
    for row in rows:
        value = load(x, row)
        store(shadow[row], half, _to_bytes(value == 1))
        stray += absolute(value * value - value)
    return total(stray) == 0


@kernel(inline=True)
def look_up(rows: Any, wiring: Any, weights: Any, shadows: Any, team: int, fields: Any) -> None:
    """fields[each pack of the team, n] = the part of the field of rows[n] that pairs give."""
    if shadows is None:
        return
    starts, pairs, _ = wiring
    shadow, first, second = shadows[team], fields[2 * team], fields[2 * team + 1]
    for number in range(unsigned(len(rows))):
        row, found = rows[number], _zeros()
        at, end = unsigned(starts[TWO * row]), unsigned(starts[TWO * row + TWO])
        while at + _STRIDE < end:
            found += _permute(*_group_at(at, pairs, weights, shadow))
            at += _STRIDE
        # The last group runs over into the next row's pairs, which spares a loop.
        sums, index = _group_at(at, pairs, weights, shadow)
        found += _permute(sums, index & _COUNTED[end - at])
        ours, theirs = _by_pack(found)
        store(first, number, ours)
        store(second, number, theirs)


@kernel(inline=True)
def _group_at(at: Any, pairs: Any, weights: Any, shadow: Any) -> Any:
    """Every sum of the next weights, and which of them each chain has."""
    sums = _has_bit(0) * weights[pairs[at + ONE]]
    index = _both_packs(shadow, pairs[at]) & _EACH_BYTE
    for bit in range(1, _GROUP):
        at += TWO
        sums += _has_bit(bit) * weights[pairs[at + ONE]]
        index |= _both_packs(shadow, pairs[at]) & (_EACH_BYTE << bit)
    return sums, index


@intrinsic
def _zeros(_: Any) -> Any:
    kind = Lanes(types.float32, 64)
    return kind(), lambda context, *_: context.get_value_type(kind)(None)


@intrinsic
def _has_bit(_: Any, bit: Any) -> Any:
    """1 in the entries of a table whose index has this bit."""
    kind = Lanes(types.float32, 2**_GROUP)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        found = vector(None)
        for place in range(_GROUP):
            pattern = vector([entry >> place & 1 for entry in range(kind.width)])
            is_chosen = builder.icmp_signed("==", values[0], values[0].type(place))
            found = builder.select(is_chosen, pattern, found)
        return found

    return kind(types.intp), emit


@intrinsic
def _both_packs(_: Any, shadow: Any, row: Any) -> Any:
    """A row of a team's shadow."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(shadow)(context, builder, values[0])
        rows = builder.bitcast(array.data, ir.VectorType(_WORD, 16).as_pointer())
        number = context.cast(builder, values[1], row, types.intp)
        return builder.load(builder.gep(rows, [number]), align=4)

    return Lanes(types.int32, 16)(shadow, row), emit


@intrinsic
def _permute(_: Any, table: Any, index: Any) -> Any:
    """The entries that the first byte of every word picks, then the second, and so on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (sums, words), size = values, table.width
        kind = ir.FunctionType(sums.type, [sums.type, ir.VectorType(_WORD, size)])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{_PERMUTE}")
        parts = []
        for byte in range(4):
            shifted = builder.lshr(words, words.type([8 * byte] * 16))
            for first in range(0, 16, size):
                picks = lanes_at(builder, shifted, range(first, first + size))
                parts.append(builder.call(function, [sums, picks]))
        while len(parts) > 1:
            both = ir.VectorType(_WORD, 2 * size)(list(range(size := 2 * size)))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
        return parts[0]

    return Lanes(types.float32, 64)(table, index), emit


@intrinsic
def _by_pack(_: Any, found: Any) -> Any:
    """What `_permute` gives, as each pack's lanes in their order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = np.arange(64).reshape(4, 2, 8).swapaxes(0, 1).reshape(2, 32).tolist()
        packs = [lanes_at(builder, values[0], some) for some in places]
        return context.make_tuple(builder, signature.return_type, packs)

    return types.UniTuple(Lanes(types.float32, 32), 2)(found), emit


@intrinsic
def _to_bytes(_: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(_WORD, 32)
        full = vector([255 << lane // 8 * 8 for lane in range(32)])
        found = builder.select(values[0], full, vector(None))
        for size in (16, 8):
            halves = (lanes_at(builder, found, range(first, first + size)) for first in (0, size))
            found = builder.or_(*halves)
        return found

    return Lanes(types.int32, 8)(mask), emit
