"""A numba type for an LLVM vector, so that a value for each of 32 chains stays in registers.

LLVM maps it to AVX2, AVX-512 or NEON. Operators work lane by lane, and a scalar operand takes
the vector's type. In memory, vectors are the elements of arrays whose dtype is `packed(...)`.
"""

import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
    typeof_impl,
)

from pgmbm.ir.arguments import Array

_ALIGNMENT = 64
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
#: The float32 lanes of a register that `permuted` can work on, or 0 if the processor has none.
REGISTER = 16 if "+avx512f" in _FEATURES else 8 if "+avx2" in _FEATURES else 0


@cache
def packed(dtype: Any, width: int) -> np.dtype[Any]:
    return np.dtype([("lanes", dtype, (width,))])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    skip = -buffer.ctypes.data % _ALIGNMENT
    return buffer[skip : skip + size].view(dtype).reshape(shape)


class _Strided(np.ndarray[Any, Any]):
    """A view that numba types alike whatever its strides, so that a kernel is compiled once."""

    __numba_array_subtype_dispatch__ = True
    _numba_type_ = types.float32[:, :]


typeof_impl.register(_Strided)(lambda *_: types.float32[:, :])


def strided(matrix: Array) -> Array:
    return matrix.view(_Strided)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def convert(context: Any, builder: Any, value: Any, source: Any, target: Lanes) -> Any:
    vector = context.get_value_type(target)
    if not isinstance(source, Lanes):
        scalar = context.cast(builder, value, source, target.dtype)
        single = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), target.width)(None)
        return builder.shuffle_vector(single, single, everywhere)
    if source == target:
        return value
    is_float = [isinstance(lanes.dtype, types.Float) for lanes in (source, target)]
    widens = target.dtype.bitwidth > source.dtype.bitwidth
    if all(is_float):
        return (builder.fpext if widens else builder.fptrunc)(value, vector)
    if not any(is_float):
        return (builder.sext if widens else builder.trunc)(value, vector)
    if is_float[0]:
        return builder.fptosi(value, vector)
    return (builder.sitofp if source.dtype.signed else builder.uitofp)(value, vector)


def _common(*operands: Any) -> Lanes | None:
    vectors = [operand for operand in operands if isinstance(operand, Lanes)]
    return max(vectors, key=lambda lanes: getattr(lanes.dtype, "bitwidth", 1), default=None)


def _define(function: Any, emit: Any, compares: bool = False) -> None:
    @type_callable(function)
    def _type(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Lanes | None:
            common = _common(left, right)
            return Lanes(types.boolean, common.width) if common and compares else common

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        common = _common(*signature.args)
        assert common is not None
        pairs = zip(values, signature.args, strict=True)
        left, right = (convert(context, builder, *pair, common) for pair in pairs)
        return emit(builder, left, right, isinstance(common.dtype, types.Float))

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


def _arithmetic(on_floats: str, on_integers: str) -> Any:
    # Fusing is allowed, but not reordering: draws rely on sums that are repeated exactly.
    return lambda builder, left, right, is_float: (
        getattr(builder, on_floats)(left, right, flags=["contract"])
        if is_float
        else getattr(builder, on_integers)(left, right)
    )


def _comparison(symbol: str) -> Any:
    return lambda builder, left, right, is_float: (
        builder.fcmp_ordered(symbol, left, right, flags=["nsz"])
        if is_float
        else builder.icmp_signed(symbol, left, right)
    )


def _choice(symbol: str) -> Any:
    # A NaN on the right passes through, so that divergence shows.
    return lambda builder, left, right, _: builder.select(
        builder.fcmp_ordered(symbol, left, right), left, right
    )


def larger(left: Any, right: Any) -> Any:
    raise NotImplementedError("only compiled code has lanes")


def smaller(left: Any, right: Any) -> Any:
    raise NotImplementedError("only compiled code has lanes")


for _functions, _emit in (
    ((operator.add, operator.iadd), _arithmetic("fadd", "add")),
    ((operator.sub, operator.isub), _arithmetic("fsub", "sub")),
    ((operator.mul, operator.imul), _arithmetic("fmul", "mul")),
    ((operator.truediv,), _arithmetic("fdiv", "")),
    ((operator.or_, operator.ior), _arithmetic("", "or_")),
    ((operator.and_,), _arithmetic("", "and_")),
    ((operator.xor, operator.ixor), _arithmetic("", "xor")),
    ((operator.lshift,), _arithmetic("", "shl")),
    ((operator.rshift,), _arithmetic("", "lshr")),
    ((larger,), _choice(">")),
    ((smaller,), _choice("<")),
):
    for _function in _functions:
        _define(_function, _emit)
for _function, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _define(_function, _comparison(_symbol), compares=True)


def _element(array: Any) -> Lanes:
    nested = array.dtype.typeof("lanes")
    return Lanes(nested.dtype, nested.shape[0])


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, index_type = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    index = context.cast(builder, values[1], index_type, types.intp)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, [index])
    return builder.bitcast(pointer, context.get_value_type(_element(kind)).as_pointer())


def lanes_at(builder: Any, vector: Any, places: Any) -> Any:
    picks = ir.VectorType(ir.IntType(32), len(places))(list(places))
    return builder.shuffle_vector(vector, vector, picks)


def joined(builder: Any, parts: list[Any]) -> Any:
    """End to end. Their number is a power of two."""
    while len(parts) > 1:
        size = 2 * parts[0].type.count
        both = ir.VectorType(ir.IntType(32), size)(list(range(size)))
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
    return parts[0]


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Of 8 x 8. Each round swaps one bit of a vector's number with the same bit of a lane's."""
    order = ir.VectorType(ir.IntType(32), 8)
    for bit in (1, 2, 4):
        lower = [8 + lane - bit if lane & bit else lane for lane in range(8)]
        masks = order(lower), order([lane + bit for lane in lower])
        vectors = [
            builder.shuffle_vector(vectors[i & ~bit], vectors[i | bit], masks[bool(i & bit)])
            for i in range(8)
        ]
    return vectors


def permuted(builder: Any, tables: list[Any], index: Any) -> Any:
    """For each lane of `index`, that entry of these registers. Of one, only its low bits count."""

    def call(name: str, *arguments: Any) -> Any:
        kind = ir.FunctionType(tables[0].type, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
        return builder.call(function, arguments)

    if REGISTER == 16 and len(tables) == 2:
        return call("avx512.vpermi2var.ps.512", tables[0], index, tables[1])
    name = "avx512.permvar.sf.512" if REGISTER == 16 else "avx2.permps"
    found, *others = (call(name, table, index) for table in tables)
    for number, other in enumerate(others, 1):
        is_past = builder.icmp_signed(">", index, index.type(number * REGISTER - 1))
        found = builder.select(is_past, other, found)
    return found


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _element(array)(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = convert(context, builder, values[2], signature.args[2], _element(array))
        builder.store(vector, _address(context, builder, signature, values), align=4)

    return types.void(array, index, value), emit


@intrinsic
def gather(_: Any, array: Any, index: Any) -> Any:
    """array[index] for each int32 lane of `index`, from contiguous float32. It needs AVX2."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        eight, words = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.IntType(32), 8)
        kind = ir.FunctionType(eight, [eight, data.type, words, eight, ir.IntType(8)])
        name, parts = "llvm.x86.avx2.gather.d.ps.256", []
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        for first in range(0, index.width, 8):
            own = lanes_at(builder, values[1], range(first, first + 8))
            every_lane, item_size = eight(-1.0), ir.IntType(8)(4)
            parts.append(builder.call(function, [eight(None), data, own, every_lane, item_size]))
        return joined(builder, parts)

    return Lanes(types.float32, index.width)(array, index), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Into the L2 cache."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(2), word(1)])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """A vector that will soon be loaded or stored."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        for offset in range(0, array.dtype.size, _ALIGNMENT):
            emit_prefetch(builder, builder.gep(first, [ir.IntType(32)(offset)]))

    return types.void(array, index), emit


@intrinsic
def cast(_: Any, value: Any, dtype: Any) -> Any:
    """Convert every lane to a numpy scalar type, or to an array's `dtype`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return convert(context, builder, values[0], value, signature.return_type)

    return Lanes(dtype.dtype, value.width)(value, dtype), emit


@intrinsic
def filled(_: Any, like: Any, scalar: Any) -> Any:
    """A vector of the same type as `like`, or as its elements if it is an array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return convert(context, builder, values[1], signature.args[1], signature.return_type)

    return (like if isinstance(like, Lanes) else _element(like))(like, scalar), emit


@intrinsic
def end_to_end(_: Any, first: Any, second: Any) -> Any:
    result = Lanes(first.dtype, 2 * first.width)
    return result(first, second), lambda _, builder, __, values: joined(builder, list(values))


@intrinsic
def lane(_: Any, value: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return value.dtype(value, types.int32), emit


@intrinsic
def reinterpret(_: Any, value: Any) -> Any:
    """The bits of float32 lanes as int32, or the reverse."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    other = types.int32 if value.dtype == types.float32 else types.float32
    return Lanes(other, value.width)(value), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    result = _common(chosen, otherwise) or Lanes(types.float32, mask.width)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(convert(context, builder, *p, result) for p in pairs))

    return result(mask, chosen, otherwise), emit


def _unary(name: str) -> Any:
    def definition(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.FunctionType(values[0].type, [values[0].type])
            full_name = f"llvm.{name}.v{value.width}f{value.dtype.bitwidth}"
            function = cgutils.get_or_insert_function(builder.module, kind, full_name)
            return builder.call(function, values)

        return value(value), emit

    return intrinsic(definition)


sqrt, absolute, rint = _unary("sqrt"), _unary("fabs"), _unary("rint")


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum over lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_folded(builder, values[0], 1), ir.IntType(32)(0))

    return value.dtype(value), emit


@intrinsic
def totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The `total` of each, as four lanes. They share shuffles, and take under half the time."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def merged(left: Any, right: Any, *picks: list[int]) -> Any:
            size = left.type.count
            halves = []
            for pick in picks:
                lanes = [at + n % 4 + n // 4 * size for at in range(0, size, 4) for n in pick]
                order = ir.VectorType(ir.IntType(32), size)(lanes)
                halves.append(builder.shuffle_vector(left, right, order))
            return builder.fadd(*halves)

        vectors = [_folded(builder, value, 16) for value in values]
        if a.width == 1:
            return joined(builder, vectors)
        twos = (merged(*vectors[n : n + 2], [0, 4, 1, 5], [2, 6, 3, 7]) for n in (0, 2))
        return _folded(builder, merged(*twos, [0, 1, 4, 5], [2, 3, 6, 7]), 4)

    return Lanes(a.dtype, 4)(a, b, c, d), emit


def _folded(builder: Any, vector: Any, width: int) -> Any:
    """Its halves are added until at most `width` lanes are left."""
    while (size := vector.type.count // 2) >= width:
        halves = (lanes_at(builder, vector, range(first, first + size)) for first in (0, size))
        vector = builder.fadd(*halves)
    return vector
