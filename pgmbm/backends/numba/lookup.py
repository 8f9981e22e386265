"""Fields of rows that hold only 0 and 1, looked up for several weights at a time.

Four weights have sixteen sums, which fill one AVX-512 register (three and eight, with AVX2).
A chain's four states are an index into it, so one permutation stands for four multiply-adds.
The states are read from a *shadow* of the rows, with a bit for each chain of a team of two packs.
That stays in cache where the rows do not, which is most of the gain on a large model.

An index is a register of words that alternate between the packs. Word 2 i + pack serves that
pack's chains i, i + _SPACING, i + 2 _SPACING and so on, each with _SPACING bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    Lanes,
    absolute,
    convert,
    filled,
    lanes_at,
    load,
    prefetch,
    store,
    total,
)
from pgmbm.backends.numba.sites import ONE, TWO, unsigned

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
#: Other processors have no such permutation, and multiply.
IS_AVAILABLE = "+avx2" in _FEATURES
_GROUP, _PERMUTE = (4, "avx512.permvar.sf.512") if "+avx512f" in _FEATURES else (3, "avx2.permps")
_STRIDE, _ENTRIES = unsigned(2 * _GROUP), 2**_GROUP
_SPACING = _ENTRIES // 2
_LOWEST_BITS = sum(1 << bit for bit in range(0, 32, _SPACING))
#: By the entries of `pairs` that are left in a row, the bits of an index that count.
_COUNTED = ((2 ** (np.arange(2 * _GROUP + 1) // 2) - 1) * _LOWEST_BITS).astype(np.int32)
_WORD = ir.IntType(32)
_INDEX = ir.VectorType(_WORD, _ENTRIES)


@kernel(inline=True)
def shade(x: Any, rows: Any, shadows: Any, pack: int) -> bool:
    """Copy these rows of a pack to its team's shadow. False if that cannot stand for them."""
    if shadows is None:
        return False
    shadow, half, stray = shadows[pack // 2], unsigned(pack % 2), filled(x, 0)
    for row in rows:
        value = load(x, row)
        shadow[row, half] = to_bits(value == 1)
        stray += absolute(value * value - value)
    return total(stray) == 0


@kernel(inline=True)
def look_up(
    rows: Any, wiring: Any, weights: Any, shadows: Any, memory: Any, packs: Any, updates: bool
) -> None:
    """memory.fields[each pack of a team, n] = the part of the field of rows[n] that pairs give."""
    if shadows is None:
        return
    starts, pairs, _ = wiring
    shadow = shadows[packs[0] // 2]
    first, second = memory.fields[packs[0]], memory.fields[packs[0] + 1]
    x, y = memory.values[packs[0]], memory.values[packs[1] - 1]
    for number in range(unsigned(len(rows))):
        row, found = rows[number], _zeros()
        if updates:  # nothing else has brought these into the cache
            prefetch(x, row)
            prefetch(y, row)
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
    sums, index = _has_bit(0) * weights[pairs[at + ONE]], _as_index_bit(shadow, pairs[at], 0)
    for bit in range(1, _GROUP):
        at += TWO
        sums += _has_bit(bit) * weights[pairs[at + ONE]]
        index |= _as_index_bit(shadow, pairs[at], bit)
    return sums, index


@intrinsic
def _zeros(_: Any) -> Any:
    kind = Lanes(types.float32, 64)
    return kind(), lambda context, *_: context.get_value_type(kind)(None)


@intrinsic
def _has_bit(_: Any, bit: Any) -> Any:
    """1 in the entries of a table whose index has this bit."""
    kind = Lanes(types.float32, _ENTRIES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.lshr(_INDEX(list(range(_ENTRIES))), _everywhere(context, builder, values[0]))
        return builder.uitofp(builder.and_(bits, _INDEX(1)), context.get_value_type(kind))

    return kind(types.intp), emit


@intrinsic
def _as_index_bit(_: Any, shadow: Any, row: Any, bit: Any) -> Any:
    """An index that has each chain's state of this row at `bit`, and no other bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(shadow)(context, builder, values[0])
        rows = builder.bitcast(array.data, ir.VectorType(_WORD, 2).as_pointer())
        both = builder.load(builder.gep(rows, [values[1]]), align=8)
        words = lanes_at(builder, both, [word % 2 for word in range(_ENTRIES)])
        down = _INDEX([word // 2 for word in range(_ENTRIES)])
        up = _everywhere(context, builder, values[2])
        if _GROUP == 3:  # AVX2 cannot rotate
            return builder.shl(builder.and_(builder.lshr(words, down), _INDEX(_LOWEST_BITS)), up)
        kind = ir.FunctionType(_INDEX, [_INDEX] * 3)
        rotate = cgutils.get_or_insert_function(builder.module, kind, "llvm.fshr.v16i32")
        rotated = builder.call(rotate, [words, words, builder.sub(down, up)])
        return builder.and_(rotated, builder.shl(_INDEX(_LOWEST_BITS), up))

    return Lanes(types.int32, _ENTRIES)(shadow, types.uintp, types.intp), emit


def _everywhere(context: Any, builder: Any, number: Any) -> Any:
    return convert(context, builder, number, types.intp, Lanes(types.int32, _ENTRIES))


@intrinsic
def _permute(_: Any, table: Any, index: Any) -> Any:
    """The entries that every word picks for its first chain, then for its second, and so on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, words = values
        kind = ir.FunctionType(sums.type, [sums.type, _INDEX])
        permute = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{_PERMUTE}")
        picks = (builder.lshr(words, _INDEX(shift)) for shift in range(0, 32, _SPACING))
        parts = [builder.call(permute, [sums, pick]) for pick in picks]
        while len(parts) > 1:
            size = 2 * parts[0].type.count
            both = ir.VectorType(_WORD, size)(list(range(size)))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
        return parts[0]

    return Lanes(types.float32, 64)(table, index), emit


@intrinsic
def _by_pack(_: Any, found: Any) -> Any:
    """What `_permute` gives, as each pack's lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packs = [lanes_at(builder, values[0], range(pack, 64, 2)) for pack in range(2)]
        return context.make_tuple(builder, signature.return_type, packs)

    return types.UniTuple(Lanes(types.float32, 32), 2)(found), emit


@intrinsic
def to_bits(_: Any, mask: Any) -> Any:
    return types.uint32(mask), lambda _, builder, __, values: builder.bitcast(values[0], _WORD)
