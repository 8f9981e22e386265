"""Reading a table's entries a window at a time: one load and one permutation, and no gather."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pgmbm.backends.numba.lanes import Lanes

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
#: Whether the processor permutes a vector in one instruction. Elsewhere windows do not pay.
CAN_PERMUTE = "+avx2" in _FEATURES
#: A window is this many entries, and may reach that far past the last one wanted.
WINDOW = 8 if "+avx512f" in _FEATURES else 4
#: The entries in one vector, which is a few windows.
RUN = 32


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, index: Any, width: int) -> Any:
    pointer = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    vector = ir.VectorType(context.get_value_type(kind.dtype), width)
    return builder.bitcast(pointer, vector.as_pointer())


def _constants(numbers: range) -> Any:
    return ir.VectorType(ir.IntType(32), len(numbers))(list(numbers))


def _permuted(builder: Any, window: Any, pattern: Any) -> Any:
    """window[pattern]. LLVM has no portable instruction for it, and does not infer one."""
    kind = window.type
    if WINDOW == 8:
        name = "llvm.x86.avx512.permvar.df.512"
    elif CAN_PERMUTE:
        # AVX2 permutes halves of entries, so place p becomes the pair 2p and 2p + 1.
        name, times, plus = "llvm.x86.avx2.permps", 2 + (2 << 32), 1 << 32
        pairs = builder.add(builder.mul(pattern, pattern.type(times)), pattern.type(plus))
        pattern = builder.bitcast(pairs, ir.VectorType(ir.IntType(32), 8))
        window = builder.bitcast(window, ir.VectorType(ir.FloatType(), 8))
    else:
        picked = window
        for lane in map(ir.IntType(32), range(WINDOW)):
            entry = builder.extract_element(window, builder.extract_element(pattern, lane))
            picked = builder.insert_element(picked, entry, lane)
        return picked
    signature = ir.FunctionType(window.type, [window.type, pattern.type])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.bitcast(builder.call(function, [window, pattern]), kind)


@intrinsic
def read_run(_: Any, source: Any, start: Any, within: Any, first: Any) -> Any:
    """source[start + within[first:first + RUN]].

    Each window of `within` must repeat the first one from an offset, and that be below WINDOW.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offsets = context.make_array(within)(context, builder, values[2]).data
        pattern = _vector_at(context, builder, within, values[2], values[3].type(0), WINDOW)
        pattern, parts = builder.load(pattern, align=8), []
        for lead in range(0, RUN, WINDOW):
            place = builder.gep(offsets, [builder.add(values[3], values[3].type(lead))])
            at = builder.add(values[1], builder.load(place))
            pointer = _vector_at(context, builder, source, values[0], at, WINDOW)
            parts.append(_permuted(builder, builder.load(pointer, align=8), pattern))
        while len(parts) > 1:
            both = _constants(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(*pair, both) for pair in pairs]
        return parts[0]

    return Lanes(types.float64, RUN)(source, types.int64, within, types.int64), emit


@intrinsic
def write_run(_: Any, target: Any, first: Any, run: Any) -> Any:
    """target[first:first + RUN] = run"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _vector_at(context, builder, target, values[0], values[1], RUN)
        builder.store(values[2], pointer, align=8)

    return types.void(target, types.int64, run), emit


@intrinsic
def lesser_above_zero(_: Any, first: Any, second: Any) -> Any:
    """Lane by lane, for weights; 0 if both are. Taking 1 from the bits makes 0 the largest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.VectorType(ir.IntType(64), RUN)
        a, b = (builder.sub(builder.bitcast(value, whole), whole(1)) for value in values)
        least = builder.select(builder.icmp_unsigned("<", a, b), a, b)
        return builder.bitcast(builder.add(least, whole(1)), values[0].type)

    return first(first, second), emit
