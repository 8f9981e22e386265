"""One elimination step, a block of its result at a time, so that its product is never stored.

Where each input is read within a block is the same for all blocks, and is listed once; only each
input's start moves from one block to the next. `tiles.py` says how the lists are laid out.

Entries are read a window at a time: one load and one permutation, and no gather.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pgmbm.backends.numba.exact.tiles import LARGEST_TILE, LISTS, STRIDE, TABLE, TILES
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import Lanes, filled, joined, larger, smaller
from pgmbm.ir.arguments import Array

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
def read_run(_: Any, source: Any, start: Any, offsets: Any, at: Any, first: Any) -> Any:
    """source[start + within[first:first + RUN]], where within = offsets[at:].

    Each window of `within` must repeat the first one from an offset, and that be below WINDOW.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pattern = _vector_at(context, builder, offsets, values[2], values[3], WINDOW)
        within = builder.bitcast(pattern, values[4].type.as_pointer())
        pattern, parts = builder.load(pattern, align=8), []
        for lead in range(0, RUN, WINDOW):
            place = builder.gep(within, [builder.add(values[4], values[4].type(lead))])
            index = builder.add(values[1], builder.load(place))
            pointer = _vector_at(context, builder, source, values[0], index, WINDOW)
            parts.append(_permuted(builder, builder.load(pointer, align=8), pattern))
        return joined(builder, parts)

    return Lanes(types.float64, RUN)(source, types.int64, offsets, types.int64, types.int64), emit


@intrinsic
def write_run(_: Any, target: Any, first: Any, run: Any) -> Any:
    """target[first:first + RUN] = run"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _vector_at(context, builder, target, values[0], values[1], RUN)
        builder.store(values[2], pointer, align=8)

    return types.void(target, types.int64, run), emit


@intrinsic
def just_below(_: Any, run: Any) -> Any:
    """The next lesser weights. 0 becomes a NaN, which a search for the least passes over."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.VectorType(ir.IntType(64), RUN)
        lesser = builder.sub(builder.bitcast(values[0], whole), whole(1))
        return builder.bitcast(lesser, values[0].type)

    return run(run), emit


@intrinsic
def extremes_of(_: Any, least: Any, greatest: Any) -> Any:
    """The bits of the least lane of one vector of weights, and of the greatest of another."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole, found = ir.VectorType(ir.IntType(64), RUN), []
        for name, value in zip(("smin", "smax"), values, strict=True):
            kind = ir.FunctionType(whole.element, [whole])
            name = f"llvm.vector.reduce.{name}.v{RUN}i64"
            reduce = cgutils.get_or_insert_function(builder.module, kind, name)
            found.append(builder.call(reduce, [builder.bitcast(value, whole)]))
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(types.int64, 2)(least, greatest), emit


@kernel(allocates=False)
def lay_out(
    n_states: Array,
    starts: Array,
    scopes: Array,
    inputs: Array,
    levels: Array,
    places: Array,
    steps: Array,
    offsets: Array,
    strides: Array,
) -> None:
    """List the steps' offsets. `strides` is zeros, one for each unit and one more, and stays so."""
    for number in range(len(steps)):
        step = steps[number]
        for k in range(step.n_inputs + 1):
            table = inputs[step.first_input + k] if k < step.n_inputs else step.result
            at, stride = step.at + k * step.span, 1
            for i in range(starts[table + 1] - 1, starts[table] - 1, -1):
                if places[table] >= 0 or levels[i] != TILES:
                    strides[scopes[i]] = stride
                    stride *= n_states[scopes[i]]
            offsets[at + TABLE], offsets[at + STRIDE] = table, strides[step.unit]
            first = at + LISTS
            for level in range(3):
                offsets[first], done = 0, 1
                for i in range(starts[step.result + 1] - 1, starts[step.result] - 1, -1):
                    if levels[i] == level:
                        stride, end = strides[scopes[i]], first + done * n_states[scopes[i]]
                        for j in range(np.uint64(first + done), np.uint64(end)):
                            offsets[j] = offsets[j - np.uint64(done)] + stride
                        done = end - first
                first += done
            for i in range(starts[table], starts[table + 1]):
                strides[scopes[i]] = 0
            if step.size % RUN or offsets[at + LISTS + WINDOW - 1] >= WINDOW:
                step.has_windows = 0


@kernel(inline=True)
def find_block(
    step: Any, offsets: Array, places: Array, origins: Any, tile: int, block: int, starts: Array
) -> None:
    """Where a block starts in each input, and then in the result.

    `origins` are those of the stored tables, and of the two tiles that places -1 and -2 stand for.
    """
    for k in range(step.n_inputs + 1):
        at = step.at + k * step.span
        place, at = places[offsets[at + TABLE]], at + LISTS + step.size
        place = origins[0] + place if place >= 0 else origins[1] + ~place * LARGEST_TILE
        starts[k] = place + offsets[at + block] + offsets[at + step.n_blocks + tile]


@kernel(inline=True)
def contract_runs(
    step: Any, offsets: Array, tables: Array, starts: Array, factor: float
) -> tuple[int, int]:
    """A whole tile of a step that `has_windows`, in vectors, from the starts of its first block.

    It gives the bits of a bound just below the entries that are above 0, and of the greatest.
    """
    size, span, n_inputs, n_states = step.size, step.span, step.n_inputs, step.n_states
    left, right = step.at + LISTS, step.at + LISTS + span
    a_step, b_step = offsets[step.at + STRIDE], offsets[step.at + span + STRIDE]
    zeros = filled(read_run(tables, starts[0], offsets, left, 0), 0)
    least, greatest = zeros + np.inf, zeros
    for block in range(size, size + step.n_blocks):
        a, b = starts[0] + offsets[left + block], starts[1] + offsets[right + block]
        out = starts[n_inputs] + offsets[left + n_inputs * span + block]
        for first in range(0, size, RUN):
            if n_inputs == 2 and n_states == 2:  # the usual step, which is a third quicker unrolled
                off = read_run(tables, a, offsets, left, first)
                on = read_run(tables, a + a_step, offsets, left, first)
                total = off * read_run(tables, b, offsets, right, first)
                total += on * read_run(tables, b + b_step, offsets, right, first)
            else:
                total = zeros
                for state in range(n_states):
                    product = zeros + 1.0
                    for k in range(n_inputs):
                        at = left + k * span
                        start = (
                            starts[k] + offsets[at + block] + state * offsets[at - LISTS + STRIDE]
                        )
                        product *= read_run(tables, start, offsets, at, first)
                    total += product
            total *= factor
            write_run(tables, out + first, total)
            least, greatest = smaller(just_below(total), least), larger(greatest, total)
    return extremes_of(least, greatest)


@kernel(inline=True)
def entry_of(offsets: Array, within: int, start: int, i: int) -> Any:
    """Where an input is read for a block's entry i. Unsigned indices are spared a test of sign."""
    return np.uint64(start + offsets[np.uint64(within + i)])


@kernel(inline=True)
def combine(
    step: Any, offsets: Array, domain: int | None, tables: Array, starts: Array, joint: Array
) -> None:
    """A block of the step's product, as (states of the summed unit, entries)."""
    size = step.size
    for state in range(step.n_states):
        out = joint[state]
        for k in range(step.n_inputs):
            at = step.at + k * step.span
            at, start = at + LISTS, starts[k] + state * offsets[at + STRIDE]
            if k == 0:
                for i in range(size):
                    out[i] = tables[entry_of(offsets, at, start, i)]
                continue
            for i in range(size):
                value = tables[entry_of(offsets, at, start, i)]
                out[i] = out[i] * value if domain is None else out[i] + value


@kernel(inline=True)
def add_up(step: Any, joint: Array) -> None:
    """Put the sums over the summed unit in the last row."""
    size, sums = step.size, joint[-1]
    for i in range(size):
        sums[i] = 0.0
    for state in range(step.n_states):
        for i in range(size):
            sums[i] += joint[state, i]


@kernel(inline=True)
def find_tops(step: Any, joint: Array) -> None:
    """Put the largest over the summed unit in the last row but one."""
    size, tops = step.size, joint[-2]
    for i in range(size):
        tops[i] = -np.inf
    for state in range(step.n_states):
        for i in range(size):
            tops[i] = tops[i] if tops[i] > joint[state, i] else joint[state, i]


@kernel(inline=True)
def leave_logs(step: Any, joint: Array) -> None:
    """Turn log-weights into weights relative to those of `find_tops`."""
    find_tops(step, joint)
    for state in range(step.n_states):
        for i in range(step.size):
            value, top = joint[state, i], joint[-2, i]
            joint[state, i] = 1.0 if value == top else np.exp(value - top)


@kernel(inline=True)
def undo_pair(
    step: Any, offsets: Array, tables: Array, starts: Array, marginals: Array, targets: Array
) -> None:
    """Share a block's marginal among its inputs' entries, for two inputs and a two-state unit."""
    left, right = step.at + LISTS, step.at + step.span + LISTS
    a_on, b_on = offsets[step.at + STRIDE], offsets[step.at + step.span + STRIDE]
    a, b, p, q, above = starts[0], starts[1], targets[0], targets[1], targets[2]
    for i in range(step.size):
        share = marginals[np.uint64(above + i)]
        if share > 0:
            j, k = offsets[np.uint64(left + i)], offsets[np.uint64(right + i)]
            off = tables[np.uint64(a + j)] * tables[np.uint64(b + k)]
            on = tables[np.uint64(a + j + a_on)] * tables[np.uint64(b + k + b_on)]
            ratio = share / (off + on)
            marginals[np.uint64(p + j)] += off * ratio
            marginals[np.uint64(p + j + a_on)] += on * ratio
            marginals[np.uint64(q + k)] += off * ratio
            marginals[np.uint64(q + k + b_on)] += on * ratio
