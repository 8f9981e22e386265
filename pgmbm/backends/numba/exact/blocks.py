"""One elimination step, a block of its result at a time, so that its product is never stored.

The result's last axes form a block. Where each input is read within a block is the same for
all blocks, and is listed once; only each input's start moves from one block to the next.

Entries are read a window at a time: one load and one permutation, and no gather.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import Lanes, filled, larger
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.buckets import Schedule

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


_BLOCK = 1024


class Layout(NamedTuple):
    inputs: Array
    result: int
    #: Of the summed unit, or 1.
    n_states: int
    n_blocks: int
    #: The sizes of the axes outside a block, and each input's strides along those. The last
    #: column is for the summed unit.
    shape: Array
    strides: Array
    #: (inputs, entries of a block)
    within: Array
    #: Whether `read_run` can read every input.
    has_windows: bool


@kernel()
def lay_out(schedule: Schedule, step: int) -> Layout:
    starts, n_states = schedule.scope_starts, schedule.n_states
    result, unit = len(schedule.sizes) - len(schedule.summed) + step, schedule.summed[step]
    inputs = schedule.inputs[schedule.input_starts[step] : schedule.input_starts[step + 1]]
    axes = schedule.scopes[starts[result] : starts[result + 1]]
    n_outer, block = _cut(axes, n_states)
    shape = np.empty(n_outer, np.int64)
    for axis in range(n_outer):
        shape[axis] = n_states[axes[axis]]

    strides = np.zeros((len(inputs), len(axes) + 1), np.int64)
    within = np.zeros((len(inputs), block), np.uint64)
    has_windows = CAN_PERMUTE and block % RUN == 0
    for k, table in enumerate(inputs):
        stride = 1
        for i in range(starts[table + 1] - 1, starts[table] - 1, -1):
            axis = 0
            while axis < len(axes) and axes[axis] != schedule.scopes[i]:
                axis += 1
            strides[k, axis] = stride
            stride *= n_states[schedule.scopes[i]]
        done = 1
        for axis in range(len(axes) - 1, n_outer - 1, -1):
            for i in range(done, done * n_states[axes[axis]]):
                within[k, i] = within[k, i - done] + np.uint64(strides[k, axis])
            has_windows &= done >= WINDOW or WINDOW % (done * n_states[axes[axis]]) == 0
            done *= n_states[axes[axis]]
        has_windows = has_windows and within[k, WINDOW - 1] < WINDOW
    count = n_states[unit] if unit >= 0 else 1
    n_blocks = schedule.sizes[result] // block
    return Layout(inputs, result, count, n_blocks, shape, strides, within, has_windows)


@kernel(inline=True)
def _cut(axes: Array, n_states: Array) -> tuple[int, int]:
    """The number of axes outside a block, and the entries in one."""
    n_outer, block = len(axes), 1
    while n_outer and (block == 1 or block * n_states[axes[n_outer - 1]] <= _BLOCK):
        n_outer -= 1
        block *= n_states[axes[n_outer]]
    return n_outer, block


@kernel()
def steady_axes(schedule: Schedule) -> None:
    """Reorder each result's outer axes, so that they keep their places in its largest input.

    Threads share a table by its first axes, and so mostly read what they wrote themselves. In
    elimination order, half of every table would pass from core to core.
    """
    starts, scopes, sizes = schedule.scope_starts, schedule.scopes, schedule.sizes
    for step in range(len(schedule.summed)):
        result, first = len(sizes) - len(schedule.summed) + step, schedule.input_starts[step]
        source = schedule.inputs[first]
        for table in schedule.inputs[first : schedule.input_starts[step + 1]]:
            source = table if sizes[table] > sizes[source] else source
        axes = scopes[starts[result] : starts[result + 1]]
        n_outer, _ = _cut(axes, schedule.n_states)
        for place, unit in enumerate(scopes[starts[source] : starts[source + 1]][:n_outer]):
            for other in range(n_outer):
                if axes[other] == unit:
                    axes[other], axes[place] = axes[place], unit


@kernel(inline=True)
def find_block(layout: Layout, block: int, starts: Array) -> None:
    """Where this block starts within each input."""
    for k in range(len(starts)):
        starts[k] = 0
    for axis in range(len(layout.shape) - 1, -1, -1):
        size = layout.shape[axis]
        block, state = (block >> 1, block & 1) if size == 2 else (block // size, block % size)
        for k in range(len(starts)):
            starts[k] += state * layout.strides[k, axis]


@kernel(inline=True)
def start_of(layout: Layout, places: Array, starts: Array, k: int, state: int) -> int:
    """Where input k is read from for a block, in this state of the summed unit."""
    return places[layout.inputs[k]] + starts[k] + state * layout.strides[k, -1]


@kernel()
def combine(
    layout: Layout, tables: Array, places: Array, starts: Array, is_log: bool, joint: Array
) -> None:
    """A block of the step's product, as (states of the summed unit, entries)."""
    for state in range(layout.n_states):
        out = joint[state]
        for k in range(len(starts)):
            source, at = tables[start_of(layout, places, starts, k, state) :], layout.within[k]
            if k == 0:
                for i in range(len(out)):
                    out[i] = source[at[i]]
            elif is_log:
                for i in range(len(out)):
                    out[i] += source[at[i]]
            else:
                for i in range(len(out)):
                    out[i] *= source[at[i]]


@kernel(inline=True)
def contract_runs(
    layout: Layout, tables: Array, places: Array, starts: Array, out: Array, extremes: Array
) -> None:
    """A step on two inputs that `has_windows`, in vectors.

    `extremes` gets 2 RUN of the entries, among them the least above 0 and the greatest.
    """
    a, b = places[layout.inputs[0]] + starts[0], places[layout.inputs[1]] + starts[1]
    a_step, b_step = layout.strides[0, -1], layout.strides[1, -1]
    left, right = layout.within[0], layout.within[1]
    least = greatest = filled(read_run(tables, a, left, 0), 0)
    for first in range(0, len(out), RUN):
        total = read_run(tables, a, left, first) * read_run(tables, b, right, first)
        for state in range(1, layout.n_states):
            other = read_run(tables, b + state * b_step, right, first)
            total += read_run(tables, a + state * a_step, left, first) * other
        write_run(out, first, total)
        least, greatest = lesser_above_zero(least, total), larger(greatest, total)
    write_run(extremes, 0, least)
    write_run(extremes, RUN, greatest)


@kernel(inline=True)
def contract_pair(layout: Layout, tables: Array, places: Array, starts: Array, out: Array) -> None:
    """The usual step, in one loop: two inputs and a two-state unit."""
    a = tables[places[layout.inputs[0]] + starts[0] :]
    b = tables[places[layout.inputs[1]] + starts[1] :]
    c, d = a[layout.strides[0, -1] :], b[layout.strides[1, -1] :]
    first, second = layout.within[0], layout.within[1]
    for i in range(len(out)):
        out[i] = a[first[i]] * b[second[i]] + c[first[i]] * d[second[i]]


@kernel(inline=True)
def undo_pair(
    layout: Layout,
    tables: Array,
    kept: Array,
    marginals: Array,
    reused: Array,
    starts: Array,
    above: Array,
) -> None:
    """Share the marginal `above` of a block of `contract_pair` among its inputs' entries."""
    left, right = layout.inputs[0], layout.inputs[1]
    a, b = tables[kept[left] + starts[0] :], tables[kept[right] + starts[1] :]
    p, q = marginals[reused[left] + starts[0] :], marginals[reused[right] + starts[1] :]
    a_on, b_on = np.uint64(layout.strides[0, -1]), np.uint64(layout.strides[1, -1])
    first, second = layout.within[0], layout.within[1]
    for i in range(len(first)):
        if above[i] > 0:
            j, k = first[i], second[i]
            off, on = a[j] * b[k], a[j + a_on] * b[k + b_on]
            ratio = above[i] / (off + on)
            p[j] += off * ratio
            p[j + a_on] += on * ratio
            q[k] += off * ratio
            q[k + b_on] += on * ratio


@kernel(inline=True)
def largest(joint: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = joint[0, i]
    for state in range(1, len(joint)):
        for i in range(len(out)):
            out[i] = joint[state, i] if joint[state, i] > out[i] else out[i]


@kernel(inline=True)
def add_up(joint: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = joint[0, i]
    for state in range(1, len(joint)):
        for i in range(len(out)):
            out[i] += joint[state, i]


@kernel()
def leave_logs(joint: Array, top: Array) -> None:
    """Turn log-weights into weights relative to `top`, the largest over the summed unit."""
    largest(joint, top)
    for state in range(len(joint)):
        for i in range(len(top)):
            value = joint[state, i]
            joint[state, i] = 1.0 if value == top[i] else np.exp(value - top[i])
