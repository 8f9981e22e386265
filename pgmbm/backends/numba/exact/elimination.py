"""Variable elimination: in the linear domain where that is provably safe, else in logs.

`tables` is (columns, entries), with table t at places[t].
In the linear domain `ranges` (columns, tables, 2) holds the logs of each table's least entry
above 0 and of its greatest. They prove, before each step, that no product leaves float64.
"""

import itertools

import numpy as np

from pgmbm.backends.numba.exact.blocks import (
    RUN,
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
    steady_axes,
    undo_pair,
)
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.threads import bind, board_for, run, thread_count
from pgmbm.backends.scipy.exact.elimination import Passes
from pgmbm.backends.scipy.exact.solver import Spread, finite
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.elimination.buckets import Schedule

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


#: Kernels return to Python after about this many entries.
_RUN_ENTRIES, _IDLE_STEPS = 2**24, 64
#: The entries in a line of the cache, which no window exceeds.
_LINE = 8
_MOST_SPARE_BYTES = 2**28


class FusedPasses(Passes):
    def __init__(self, schedule: Schedule, threads: int | None) -> None:
        schedule = schedule._replace(scopes=schedule.scopes.copy())
        steady_axes(schedule)
        super().__init__(schedule, threads)
        self.roots = schedule.roots
        #: The tables of the last log Z, by their shape: fresh pages can cost more than the sum.
        self._spare: dict[tuple[int, ...], Array] = {}
        number = np.cumsum(schedule.work) // _RUN_ENTRIES
        # Helper threads leave during a long stretch of small steps, and a new run calls them back.
        large = np.flatnonzero(schedule.sizes[schedule.n_given :] >= MIN_THREADED_ENTRIES)
        returns = large[np.diff(large, prepend=0) > _IDLE_STEPS]
        ends = np.union1d(np.flatnonzero(np.diff(number, prepend=-1, append=-1)), returns).tolist()
        self.runs = list(itertools.pairwise(ends))

    def log_partition(self, given: Array) -> Array:
        log_z, tables, _ = self._sum(given, self.schedule.reused)
        if tables.nbytes <= _MOST_SPARE_BYTES:
            self._spare[tables.shape] = tables
        return log_z

    def marginals(self, given: Array) -> tuple[Array, Array]:
        log_z, tables, domain = self._sum(given, self.schedule.kept)
        marginals = np.empty((len(tables), self.schedule.reused[-1]))
        marginals[:, : len(given)] = 1.0
        for some in reversed(self.runs):
            backward(self.schedule, some, domain != LINEAR, tables, marginals)
        return log_z, marginals[:, : len(given)].T

    def maximise(self, given: Array) -> tuple[Array, Array]:
        score, tables = self._in_logs(given, self.schedule.kept, LOG_MAX)
        return score, self._states(tables, LOG_MAX, np.arange(len(tables)), None)

    def draw(self, given: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        log_z, tables, domain = self._sum(given, self.schedule.kept)
        return log_z, self._states(tables, domain, np.ascontiguousarray(columns), rng)

    def spread(self, given: Array) -> Spread:
        places = self.schedule.reused
        layers = np.zeros((given.shape[1], 3, places[-1]))
        layers[:, 0, : len(given)], layers[:, 1, : len(given)] = given.T, finite(given.T)
        for some in self.runs:
            spread(self.schedule, some, layers)
        return Spread(*layers[:, :, places[self.roots]].sum(axis=2).T)

    def _sum(self, given: Array, places: Array) -> tuple[Array, Array, int]:
        """log Z, the tables, and the domain that they are in."""
        tables, log_z = self._with_room(given, places), np.zeros(given.shape[1])
        ranges = np.empty((len(tables), len(self.schedule.sizes), 2))
        enter_linear(places, self.schedule.n_given, tables, ranges, log_z)
        if self._run(places, LINEAR, tables, ranges, log_z):
            return log_z, tables, LINEAR
        del tables
        return *self._in_logs(given, places, LOG_SUM), LOG_SUM

    def _in_logs(self, given: Array, places: Array, domain: int) -> tuple[Array, Array]:
        tables = self._with_room(given, places)
        self._run(places, domain, tables, np.empty((0, 0, 2)), np.empty(0))
        return tables[:, places[self.roots]].sum(axis=1), tables

    def _run(self, places: Array, domain: int, tables: Array, ranges: Array, scale: Array) -> bool:
        is_large = self.schedule.sizes.max(initial=0) * len(tables) >= MIN_THREADED_ENTRIES
        threads, held = thread_count(self.threads) if is_large else 1, (tables, ranges, scale)
        return all(
            forward(self.schedule, places, some, domain, *held, board_for(threads), threads)
            for some in self.runs
        )

    def _states(
        self, tables: Array, domain: int, columns: Array, rng: np.random.Generator | None
    ) -> Array:
        states = np.zeros((len(columns), len(self.schedule.n_states)), np.int64)
        for part in row_chunks(*states.shape):
            shape = states[part].shape
            uniforms = np.zeros(shape) if rng is None else rng.random(shape)
            trace(self.schedule, domain, tables, columns[part], uniforms, states[part])
        return states

    def _with_room(self, given: Array, places: Array) -> Array:
        """Each column's tables, from the start of a cache line, with room to read past them."""
        shape = given.shape[1], (places[-1] // _LINE + 2) * _LINE
        tables = self._spare.pop(shape, None)
        self._spare.clear()
        if tables is None:
            buffer = np.empty(shape[0] * shape[1] + _LINE)
            skip = -(buffer.ctypes.data // 8) % _LINE
            tables = buffer[skip : skip - _LINE].reshape(shape)
        tables[:, : len(given)] = given.T
        return tables
