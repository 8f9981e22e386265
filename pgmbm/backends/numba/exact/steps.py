"""Runs of elimination steps. `tables` is (columns, entries), with table t at places[t].

In the linear domain `ranges` (columns, tables, 2) holds the logs of each table's least entry
above 0 and of its greatest. They prove, before each step, that no product leaves float64.
"""

import numpy as np

from pgmbm.backends.numba.exact.blocks import (
    Layout,
    add_up,
    combine,
    contract_pair,
    contract_runs,
    find_block,
    largest,
    lay_out,
    leave_logs,
    start_of,
    undo_pair,
)
from pgmbm.backends.numba.exact.windows import RUN
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.pool import run
from pgmbm.backends.numba.threads import bind
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.schedule import Schedule

LINEAR, LOG_SUM, LOG_MAX = 0, 1, 2
_MAX_LOG = 690.0
#: A table is rescaled only when its greatest entry has drifted this far from 1, in logs.
_MAX_DRIFT = 20.0
MIN_THREADED_ENTRIES = 2**15
_SIGN_OFF = 2**63 - 1


@kernel()
def enter_linear(places: Array, n_given: int, tables: Array, ranges: Array, scale: Array) -> None:
    """Exponentiate the given tables, each relative to its greatest entry."""
    for column in range(len(tables)):
        for table in range(n_given):
            entries = tables[column, places[table] : places[table + 1]]
            least, top = np.inf, -np.inf
            for value in entries:
                if value > -np.inf:
                    least, top = min(least, value), max(top, value)
            scale[column] += top
            if top == -np.inf:
                least = top = 0.0
            for i in range(len(entries)):
                entries[i] = np.exp(entries[i] - top)
            ranges[column, table, 0], ranges[column, table, 1] = least - top, 0.0


@kernel()
def forward(
    schedule: Schedule,
    places: Array,
    steps: tuple[int, int],
    domain: int,
    tables: Array,
    ranges: Array,
    scale: Array,
    board: Array,
    threads: int,
) -> bool:
    """Run the steps, adding to `scale` the logs divided out. False if the range is too wide."""
    extremes = np.empty((threads, len(tables), 2), np.int64)
    for step in range(steps[0], steps[1]):
        layout = lay_out(schedule, step)
        if domain == LINEAR and not _is_safe(layout.inputs, ranges):
            return False
        size = schedule.sizes[layout.result]
        parts = threads if size * len(tables) >= MIN_THREADED_ENTRIES else 1
        task, payload = bind(_fill, (parts, layout, places, domain, tables, extremes))
        run(board, parts, parts, task, payload)
        if domain == LINEAR:
            start = places[layout.result]
            for column in range(len(tables)):
                entries, found = tables[column, start : start + size], ranges[column, layout.result]
                shift, factor = _rescaling(size, extremes[:parts, column], found)
                scale[column] += shift
                if factor != 1:
                    shares = parts if size >= MIN_THREADED_ENTRIES else 1
                    task, payload = bind(_multiply, (shares, entries, factor))
                    run(board, shares, shares, task, payload)
    return True


@kernel(inline=True)
def _is_safe(inputs: Array, ranges: Array) -> bool:
    for column in range(len(ranges)):
        least = greatest = 0.0
        for table in inputs:
            least += min(ranges[column, table, 0], 0.0)
            greatest += max(ranges[column, table, 1], 0.0)
        if least < -_MAX_LOG or greatest > _MAX_LOG:
            return False
    return True


@kernel(inline=True)
def _rescaling(size: int, extremes: Array, found: Array) -> tuple[float, float]:
    """The log of what a new table is to be divided by, and the factor. Records its range after."""
    low, high = _SIGN_OFF, 0
    for part in range(len(extremes)):
        low, high = min(low, extremes[part, 0]), max(high, extremes[part, 1])
    if high == 0:
        found[0] = found[1] = 0.0
        return -np.inf, 1.0
    greatest = np.int64(high).view(np.float64)
    least, top = np.log(np.int64(low + 1).view(np.float64)), np.log(greatest)
    shift = top if abs(top) > _MAX_DRIFT or size == 1 else 0.0
    found[0], found[1] = least - shift, top - shift
    return float(shift), 1 / greatest if shift else 1.0


@kernel(inline=True)
def _multiply(part: int, parts: int, entries: Array, factor: float) -> None:
    own = entries[len(entries) * part // parts : len(entries) * (part + 1) // parts]
    for i in range(len(own)):
        own[i] *= factor


@kernel()
def _fill(
    part: int, parts: int, layout: Layout, places: Array, domain: int, tables: Array, found: Array
) -> None:
    """One part of a step's result, and the bits of its extremes in each column.

    Weights compare as their bits do, and integer comparisons vectorise. Taking 1 from the bits
    turns 0 into the largest, so the least weight found is above 0.
    """
    size, count = layout.within.shape[1], len(tables) * layout.n_blocks
    starts, joint = np.empty(len(layout.inputs), np.int64), np.empty((layout.n_states + 1, size))
    joint, top, extremes, outliers = joint[:-1], joint[-1], found[part], np.empty(2 * RUN)
    for column in range(len(tables)):
        extremes[column, 0], extremes[column, 1] = _SIGN_OFF, 0
    for item in range(count * part // parts, count * (part + 1) // parts):
        column, block = divmod(item, layout.n_blocks)
        own, start = tables[column], places[layout.result] + block * size
        out = own[start : start + size]
        find_block(layout, block, starts)
        if domain == LINEAR and len(starts) == 2 and layout.has_windows:
            contract_runs(layout, own, places, starts, out, outliers)
            out = outliers
        elif domain == LINEAR and len(starts) == 2 and layout.n_states == 2:
            contract_pair(layout, own, places, starts, out)
        else:
            combine(layout, own, places, starts, domain != LINEAR, joint)
            if domain == LINEAR:
                add_up(joint, out)
            elif domain == LOG_MAX or layout.n_states == 1:
                largest(joint, out)
            else:
                leave_logs(joint, top)
                add_up(joint, out)
                for i in range(size):
                    out[i] = top[i] + np.log(out[i])
        if domain == LINEAR:
            bits, low, high = out.view(np.int64), extremes[column, 0], extremes[column, 1]
            for i in range(len(bits)):
                low, high = min(low, (bits[i] - 1) & _SIGN_OFF), max(high, bits[i])
            extremes[column, 0], extremes[column, 1] = low, high


@kernel()
def backward(
    schedule: Schedule, steps: tuple[int, int], is_log: bool, tables: Array, marginals: Array
) -> None:
    """Undo the steps: the marginal of a result times P(summed unit | result) gives its inputs'."""
    kept, reused = schedule.kept, schedule.reused
    for step in range(steps[1] - 1, steps[0] - 1, -1):
        layout = lay_out(schedule, step)
        size, starts = layout.within.shape[1], np.empty(len(layout.inputs), np.int64)
        joint, ratio = np.empty((layout.n_states, size)), np.empty(size)
        for column in range(len(tables)):
            found = marginals[column]
            if schedule.sizes[layout.result] == 1:
                found[reused[layout.result]] = 1.0
            for table in layout.inputs:
                found[reused[table] : reused[table] + schedule.sizes[table]] = 0.0
            for block in range(layout.n_blocks):
                find_block(layout, block, starts)
                above = found[reused[layout.result] + block * size :]
                if not is_log and len(starts) == 2 and layout.n_states == 2:
                    undo_pair(layout, tables[column], kept, found, reused, starts, above)
                    continue
                combine(layout, tables[column], kept, starts, is_log, joint)
                if is_log:
                    leave_logs(joint, ratio)
                add_up(joint, ratio)
                for i in range(size):
                    ratio[i] = above[i] / (ratio[i] if ratio[i] > 0 else 1.0)
                for state in range(layout.n_states):
                    weights = joint[state]
                    for k in range(len(starts)):
                        target = found[start_of(layout, reused, starts, k, state) :]
                        at = layout.within[k]
                        for i in range(size):
                            target[at[i]] += weights[i] * ratio[i]


@kernel()
def spread(schedule: Schedule, steps: tuple[int, int], layers: Array) -> None:
    """Run the steps on (columns, 3, entries): log-weight, and the score's mean and variance."""
    places = schedule.reused
    for step in range(steps[0], steps[1]):
        layout = lay_out(schedule, step)
        size, starts = layout.within.shape[1], np.empty(len(layout.inputs), np.int64)
        joint, top = np.empty((3, layout.n_states, size)), np.empty(size)
        for column in range(len(layers)):
            own = layers[column]
            for block in range(layout.n_blocks):
                find_block(layout, block, starts)
                for layer in range(3):
                    combine(layout, own[layer], places, starts, np.bool_(True), joint[layer])
                leave_logs(joint[0], top)
                for i in range(size):
                    total = mean = variance = 0.0
                    for state in range(layout.n_states):
                        total += joint[0, state, i]
                        mean += joint[0, state, i] * joint[1, state, i]
                    mean /= total
                    for state in range(layout.n_states):
                        deviation = joint[1, state, i] - mean
                        variance += joint[0, state, i] * (joint[2, state, i] + deviation**2)
                    at = places[layout.result] + block * size + i
                    own[0, at], own[1, at] = top[i] + np.log(total), mean
                    own[2, at] = variance / total


@kernel()
def trace(
    schedule: Schedule, domain: int, tables: Array, columns: Array, uniforms: Array, states: Array
) -> None:
    """Set the units in reverse order: by `uniforms`, or in LOG_MAX to their best states."""
    starts, n_states = schedule.scope_starts, schedule.n_states
    weights = np.empty(n_states.max())
    for sample, column in enumerate(columns):
        own, state = tables[column], states[sample]
        for step in range(len(schedule.summed) - 1, -1, -1):
            unit = schedule.summed[step]
            if unit < 0:
                continue
            options = weights[: n_states[unit]]
            options[:] = 1.0 if domain == LINEAR else 0.0
            for k in range(schedule.input_starts[step], schedule.input_starts[step + 1]):
                table, entry, stride = schedule.inputs[k], 0, 0
                for axis in schedule.scopes[starts[table] : starts[table + 1]]:
                    entry = entry * n_states[axis] + state[axis]
                    stride = stride * n_states[axis] + (axis == unit)
                for i in range(len(options)):
                    value = own[schedule.kept[table] + entry + i * stride]
                    options[i] = options[i] * value if domain == LINEAR else options[i] + value
            state[unit] = _pick(options, domain, uniforms[sample, unit])


@kernel(inline=True)
def _pick(options: Array, domain: int, uniform: float) -> int:
    best = 0
    for i in range(len(options)):
        if options[i] > options[best]:
            best = i
    if domain == LOG_MAX:
        return best
    top, total = options[best], 0.0
    for i in range(len(options)):
        total += options[i] if domain == LINEAR else np.exp(options[i] - top)
        options[i] = total
    for i in range(len(options)):
        if uniform * total < options[i]:
            return i
    return best
