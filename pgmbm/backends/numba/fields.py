"""The fields of a run of rows: with `bonds`, the only part of a sweep that knows the graph.

Where rows hold only 0 and 1, fields are looked up for several weights at a time.
Four weights have sixteen sums, which fill one AVX-512 register (three and eight, with AVX2).
A chain's four states are an index into it, so one permutation stands for four multiply-adds.
The states are read from *packed bits*: one for each chain of a team of two packs.
Those stay in cache where the rows do not, which is most of the gain on a large model.

An index is a register of words that alternate between the packs. Word 2 i + pack serves that
pack's chains i, i + _SPACING, i + 2 _SPACING and so on, each with _SPACING bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.bonds import number_all
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    REGISTER,
    Lanes,
    absolute,
    cast,
    convert,
    filled,
    joined,
    lanes_at,
    load,
    permuted,
    prefetch,
    store,
    total,
)
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned

#: Other processors have no such permutation, and multiply.
CAN_LOOK_UP = REGISTER > 0
GROUP = 4 if REGISTER == 16 else 3
_STRIDE, _ENTRIES = unsigned(2 * GROUP), 2**GROUP
_SPACING = _ENTRIES // 2
_LOWEST_BITS = sum(1 << bit for bit in range(0, 32, _SPACING))
#: By the entries of `pairs` that are left in a row, the bits of an index that count.
_COUNTED = ((2 ** (np.arange(2 * GROUP + 1) // 2) - 1) * _LOWEST_BITS).astype(np.int32)
_WORD = ir.IntType(32)
_INDEX = ir.VectorType(_WORD, _ENTRIES)


@kernel(inline=True)
def pack_bits(x: Any, rows: Any, bits_by_team: Any, pack: int) -> bool:
    """Copy these rows of a pack to its team's packed bits. False if those cannot stand for them."""
    if bits_by_team is None:
        return False
    packed_bits, half, stray = bits_by_team[pack // 2], unsigned(pack % 2), filled(x, 0)
    for row in rows:
        value = load(x, row)
        packed_bits[row, half] = to_bits(value == 1)
        stray += absolute(value * value - value)
    return total(stray) == 0


@kernel(inline=True)
def look_up(
    rows: Any, wiring: Any, weights: Any, bits_by_team: Any, memory: Any, packs: Any, updates: bool
) -> None:
    """memory.fields[each pack of a team, n] = the part of the field of rows[n] that pairs give."""
    if bits_by_team is None:
        return
    starts, pairs, _ = wiring
    packed_bits = bits_by_team[packs[0] // 2]
    first, second = memory.fields[packs[0]], memory.fields[packs[0] + 1]
    x, y = memory.values[packs[0]], memory.values[packs[1] - 1]
    for number in range(unsigned(len(rows))):
        row, found = rows[number], _zeros()
        if updates:  # nothing else has brought these into the cache
            prefetch(x, row)
            prefetch(y, row)
        at, end = unsigned(starts[TWO * row]), unsigned(starts[TWO * row + TWO])
        while at + _STRIDE < end:
            found += permute(*_group_at(at, pairs, weights, packed_bits))
            at += _STRIDE
        # The last group runs over into the next row's pairs, which spares a loop.
        sums, index = _group_at(at, pairs, weights, packed_bits)
        found += permute(sums, index & _COUNTED[end - at])
        ours, theirs = by_pack(found)
        store(first, number, ours)
        store(second, number, theirs)


@kernel(inline=True)
def _group_at(at: Any, pairs: Any, weights: Any, packed_bits: Any) -> Any:
    """Every sum of the next weights, and which of them each chain has."""
    sums, index = _has_bit(0) * weights[pairs[at + ONE]], as_index_bit(packed_bits, pairs[at], 0)
    for bit in range(1, GROUP):
        at += TWO
        sums += _has_bit(bit) * weights[pairs[at + ONE]]
        index |= as_index_bit(packed_bits, pairs[at], bit)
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
def as_index_bit(_: Any, packed_bits: Any, row: Any, bit: Any) -> Any:
    """An index that has each chain's state of this row at `bit`, and no other bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(packed_bits)(context, builder, values[0])
        rows = builder.bitcast(array.data, ir.VectorType(_WORD, 2).as_pointer())
        both = builder.load(builder.gep(rows, [values[1]]), align=8)
        words = lanes_at(builder, both, [word % 2 for word in range(_ENTRIES)])
        down = _INDEX([word // 2 for word in range(_ENTRIES)])
        up = _everywhere(context, builder, values[2])
        if GROUP == 3:  # AVX2 cannot rotate
            return builder.shl(builder.and_(builder.lshr(words, down), _INDEX(_LOWEST_BITS)), up)
        kind = ir.FunctionType(_INDEX, [_INDEX] * 3)
        rotate = cgutils.get_or_insert_function(builder.module, kind, "llvm.fshr.v16i32")
        rotated = builder.call(rotate, [words, words, builder.sub(down, up)])
        return builder.and_(rotated, builder.shl(_INDEX(_LOWEST_BITS), up))

    return Lanes(types.int32, _ENTRIES)(packed_bits, types.uintp, types.intp), emit


def _everywhere(context: Any, builder: Any, number: Any) -> Any:
    return convert(context, builder, number, types.intp, Lanes(types.int32, _ENTRIES))


@intrinsic
def permute(_: Any, table: Any, index: Any) -> Any:
    """The entries that every word picks for its first chain, then for its second, and so on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, words = values
        picks = (builder.lshr(words, _INDEX(shift)) for shift in range(0, 32, _SPACING))
        return joined(builder, [permuted(builder, [sums], pick) for pick in picks])

    return Lanes(types.float32, 64)(table, index), emit


@intrinsic
def by_pack(_: Any, found: Any) -> Any:
    """What `permute` gives, as each pack's lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packs = [lanes_at(builder, values[0], range(pack, 64, 2)) for pack in range(2)]
        return context.make_tuple(builder, signature.return_type, packs)

    return types.UniTuple(Lanes(types.float32, 32), 2)(found), emit


@intrinsic
def to_bits(_: Any, mask: Any) -> Any:
    return types.uint32(mask), lambda _, builder, __, values: builder.bitcast(values[0], _WORD)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    mask = ir.VectorType(ir.IntType(1), 32)
    signature = Lanes(types.boolean, 32)(types.uint32)
    return signature, lambda _, builder, __, values: builder.bitcast(values[0], mask)


@kernel(inline=True)
def fill_fields(
    rows: Any, wiring: Any, weights: Any, memory: Any, packs: Any, has_bits: int, updates: bool
) -> None:
    """memory.fields[pack, n] = the field of rows[n], for the packs of one team.

    `has_bits` has a bit for each of them that is set if its packed bits can stand for its rows.
    `updates` says whether the caller goes on to write the rows.
    """
    starts, pairs, higher = wiring
    if has_bits:
        look_up(rows, wiring, weights, memory.bits_by_team, memory, packs, updates)
    for pack in range(*packs):
        x, fields, outside = memory.values[pack], memory.fields[pack], memory.outside[pack]
        for number in range(unsigned(0 if has_bits >> (pack - packs[0]) & 1 else len(rows))):
            row = rows[number]
            found = cast(load(outside, row) if len(outside) else filled(x, 0), weights.dtype)
            at, end = unsigned(starts[TWO * row]), starts[TWO * row + TWO]
            while at < end:
                found += cast(load(x, pairs[at]), weights.dtype) * weights[pairs[at + ONE]]
                at += TWO
            store(fields, number, found)
        for number in range(unsigned(len(rows) if len(higher) else 0)):
            row, found = rows[number], load(fields, number)
            at, end = unsigned(starts[TWO * row + ONE]), starts[TWO * row + THREE]
            while at < end:
                weight = weights[higher[at]]
                product, at = product_at(x, higher, at)
                found += cast(product, weights.dtype) * weight
            store(fields, number, found)


@kernel(inline=True)
def begin(team: int, memory: Any, runs: Any) -> Any:
    """The team's first and stop packs, and a bit for each whose packed bits are fit to read."""
    first = team * memory.team_size
    packs = first, min(first + memory.team_size, len(memory.values))
    has_bits = 2 ** (packs[1] - first) - 1 if memory.team_size == 2 else 0
    for pack in range(*packs):
        for is_packed in memory.are_packed[pack, : memory.are_packed.shape[1] * runs.trusts]:
            has_bits &= ~((not is_packed) << pack - first)
        has_bits = repack_bits(runs.read_first, memory, pack, packs, has_bits)
        number_all(memory.by_state, memory.values[pack], pack)
    return packs, has_bits


@kernel(inline=True)
def repack_bits(rows: Any, memory: Any, pack: int, packs: Any, has_bits: int) -> int:
    bit = 1 << pack - packs[0]
    if has_bits & bit and not pack_bits(memory.values[pack], rows, memory.bits_by_team, pack):
        return has_bits - bit
    return has_bits


@kernel(inline=True)
def run_at(runs: Any, number: int) -> Any:
    begin, end = runs.bounds[number], runs.bounds[number + 1]
    return runs.sites[begin[0] : end[0]], runs.rows[begin[1] : end[1]]
