"""Variable elimination: in the linear domain where that is provably safe, else in logs.

A column's table t is at places[t] in its own part of one flat array.
In the linear domain `ranges` (columns, tables, 2) holds the binary logs of each table's least entry
above 0 and of its greatest. They prove, after each step, that no product left float64. A step
scales its result by the power of two that undoes its inputs' drift, which rounds nothing.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.exact import FUSED
from pgmbm.backends.numba.exact.blocks import (
    CAN_PERMUTE,
    WINDOW,
    add_up,
    combine,
    contract_runs,
    entry_of,
    find_block,
    find_tops,
    lay_out,
    leave_logs,
    undo_pair,
)
from pgmbm.backends.numba.exact.tiles import (
    LARGEST_TILE,
    LISTS,
    STRIDE,
    TABLE,
    Chain,
    Tiling,
    find_chains,
    last_steps,
    tiled,
)
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.threads import bind, board_for, run, thread_count
from pgmbm.backends.scipy.exact.elimination import Passes
from pgmbm.backends.scipy.exact.solver import Spread, finite
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.elimination.buckets import Schedule, reused_places

#: numba drops the branches that a test for None rules out, so a domain compiles only its own code.
LINEAR, LOG_SUM, LOG_MAX = None, 1, 2
_MAX_BITS, _LN2 = 995, math.log(2)
MIN_THREADED_ENTRIES = 2**15
_SIGN_OFF = 2**63 - 1


class Scratch(NamedTuple):
    """Each thread has a row of each."""

    #: Where a block starts in each table of a step, and the block's product, with two more rows.
    starts: Array
    joint: Array
    #: (columns, steps of a chain, 2): the bits of the least entry above 0, less 1, and of the
    #: greatest. Weights compare as their bits do, and taking 1 turns 0 into the largest.
    extremes: Array


@kernel(allocates=False)
def enter_linear(
    places: Array, n_given: int, width: int, tables: Array, ranges: Array, scale: Array
) -> None:
    """Exponentiate the given tables, each relative to its greatest entry."""
    for column in range(len(scale)):
        for table in range(n_given):
            entries = range(column * width + places[table], column * width + places[table + 1])
            least, top = np.inf, -np.inf
            for i in entries:
                least = tables[i] if -np.inf < tables[i] < least else least
                top = tables[i] if tables[i] > top else top
            scale[column] += top
            if top == -np.inf:
                least = top = 0.0
            for i in entries:
                tables[i] = math.exp(tables[i] - top)
            ranges[column, table, 0], ranges[column, table, 1] = (least - top) / _LN2, 0.0


@kernel(allocates=False)
def forward(
    steps: Array,
    offsets: Array,
    places: Array,
    domain: int | None,
    width: int,
    tables: Array,
    ranges: Array,
    scale: Array,
    scratch: Scratch,
    board: Array,
) -> bool:
    """Run the steps, adding to `scale` the logs divided out. False if the range is too wide."""
    first = entries = 0
    for last in range(len(steps)):
        entries += len(scale) * steps[last].size * steps[last].n_blocks * steps[last].n_tiles
        if places[steps[last].result] < 0:
            continue
        parts = len(scratch.starts) if entries >= MIN_THREADED_ENTRIES else 1
        chain = steps, first, last + 1, offsets, places
        task, payload = bind(_fill, (parts, *chain, domain, width, tables, ranges, scratch))
        run(board, parts, parts, task, payload)
        if domain is None and not _settle(parts, *chain, scratch.extremes, ranges, scale):
            return False
        first, entries = last + 1, 0
    return True


@kernel(inline=True)
def _drift(step: Any, offsets: Array, places: Array, ranges: Array, column: int) -> int:
    """About the bits of the greatest product of the stored inputs. No tile knows the others'."""
    bits = 0.0
    for k in range(step.n_inputs):
        table = offsets[step.at + k * step.span + TABLE]
        bits += ranges[column, table, 1] if places[table] >= 0 else 0.0
    return int(bits) if -_MAX_BITS < bits < _MAX_BITS else 0


@kernel(inline=True)
def _settle(
    parts: int,
    steps: Array,
    first: int,
    stop: int,
    offsets: Array,
    places: Array,
    extremes: Array,
    ranges: Array,
    scale: Array,
) -> bool:
    """Note the ranges of a chain's results, and say whether all its products were in range."""
    for column in range(len(scale)):
        for number in range(first, stop):
            step = steps[number]
            drift = _drift(step, offsets, places, ranges, column)
            scale[column] += drift * _LN2
            low, high = (-drift, 0.0) if drift > 0 else (0.0, -drift)
            for k in range(step.n_inputs):
                table = offsets[step.at + k * step.span + TABLE]
                low += ranges[column, table, 0] if ranges[column, table, 0] < 0 else 0.0
                high += ranges[column, table, 1] if ranges[column, table, 1] > 0 else 0.0
            if low < -_MAX_BITS or high > _MAX_BITS:
                return False
            least, greatest = _SIGN_OFF, 0
            for part in range(parts):
                least = min(least, extremes[part, column, number - first, 0])
                greatest = max(greatest, extremes[part, column, number - first, 1])
            ranges[column, step.result, 0] = math.log2(_as_float(least)) if greatest else 0.0
            ranges[column, step.result, 1] = math.log2(_as_float(greatest)) if greatest else 0.0
    return True


@kernel(inline=True)
def _as_float(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@kernel(inline=True)
def _fill(
    part: int,
    parts: int,
    steps: Array,
    first: int,
    stop: int,
    offsets: Array,
    places: Array,
    domain: int | None,
    width: int,
    tables: Array,
    ranges: Array,
    scratch: Scratch,
) -> None:
    """Take one part of the tiles through a chain."""
    starts, joint, extremes = scratch.starts[part], scratch.joint[part], scratch.extremes[part]
    for column in range(len(ranges)):
        for number in range(stop - first):
            extremes[column, number, 0], extremes[column, number, 1] = _SIGN_OFF, 0
    n_tiles, spare = steps[first].n_tiles, len(ranges) * width + 2 * LARGEST_TILE * part
    count = len(ranges) * n_tiles
    for item in range(count * part // parts, count * (part + 1) // parts):
        column, tile = item // n_tiles, item % n_tiles
        for number in range(stop - first):
            step, factor = steps[first + number], 1.0
            if domain is None:
                factor = _as_float(1023 - _drift(step, offsets, places, ranges, column) << 52)
            least, greatest = extremes[column, number, 0], extremes[column, number, 1]
            for block in range(step.n_blocks):
                find_block(step, offsets, places, (column * width, spare), tile, block, starts)
                if domain is None and step.has_windows:
                    low, high = contract_runs(step, offsets, tables, starts, factor)
                    least, greatest = min(least, low), max(greatest, high)
                    break
                combine(step, offsets, domain, tables, starts, joint)
                out = starts[step.n_inputs]
                if domain is not None:
                    _write_logs(step, domain, joint, tables, out)
                    continue
                add_up(step, joint)
                for i in range(step.size):
                    value = tables[np.uint64(out + i)] = joint[-1, i] * factor
                    bits = np.float64(value).view(np.int64)
                    least, greatest = min(least, bits - 1 & _SIGN_OFF), max(greatest, bits)
            extremes[column, number, 0], extremes[column, number, 1] = least, greatest


@kernel(inline=True)
def _write_logs(step: Any, domain: int, joint: Array, tables: Array, out: int) -> None:
    is_sum = domain == LOG_SUM and step.n_states > 1
    if is_sum:
        leave_logs(step, joint)
        add_up(step, joint)
    else:
        find_tops(step, joint)
    for i in range(step.size):
        tables[np.uint64(out + i)] = joint[-2, i] + (math.log(joint[-1, i]) if is_sum else 0.0)


@kernel(allocates=False)
def backward(
    steps: Array,
    offsets: Array,
    schedule: tuple[Array, Array, Array],
    domain: int | None,
    tables: Array,
    marginals: Array,
    starts: Array,
    targets: Array,
    joint: Array,
) -> None:
    """Undo the steps: the marginal of a result times P(summed unit | result) gives its inputs'."""
    sizes, kept, reused = schedule
    for number in range(len(steps) - 1, -1, -1):
        step = steps[number]
        for column in range(len(tables)):
            own, found = tables[column], marginals[column]
            if sizes[step.result] == 1:
                found[reused[step.result]] = 1.0
            for k in range(step.n_inputs):
                table = offsets[step.at + k * step.span + TABLE]
                for i in range(np.uint64(reused[table]), np.uint64(reused[table] + sizes[table])):
                    found[i] = 0.0
            for item in range(step.n_tiles * step.n_blocks):
                tile, block = item // step.n_blocks, item % step.n_blocks
                find_block(step, offsets, kept, (0, 0), tile, block, starts)
                find_block(step, offsets, reused, (0, 0), tile, block, targets)
                if domain is None and step.n_inputs == 2 and step.n_states == 2:
                    undo_pair(step, offsets, own, starts, found, targets)
                    continue
                combine(step, offsets, domain, own, starts, joint)
                if domain is not None:
                    leave_logs(step, joint)
                add_up(step, joint)
                for i in range(step.size):
                    total = joint[-1, i] if joint[-1, i] > 0 else 1.0
                    joint[-1, i] = found[targets[step.n_inputs] + i] / total
                for state in range(step.n_states):
                    for k in range(step.n_inputs):
                        at = step.at + k * step.span
                        start = targets[k] + state * offsets[at + STRIDE]
                        for i in range(step.size):
                            share = joint[state, i] * joint[-1, i]
                            found[entry_of(offsets, at + LISTS, start, i)] += share


@kernel(allocates=False)
def spread(
    steps: Array, offsets: Array, places: Array, layers: Array, starts: Array, joint: Array
) -> None:
    """Run the steps on (columns, 3, entries): log-weight, and the score's mean and variance."""
    for number in range(len(steps)):
        step = steps[number]
        for column in range(len(layers)):
            own = layers[column]
            for item in range(step.n_tiles * step.n_blocks):
                tile, block = item // step.n_blocks, item % step.n_blocks
                find_block(step, offsets, places, (0, 0), tile, block, starts)
                for layer in range(3):
                    combine(step, offsets, LOG_SUM, own[layer], starts, joint[layer])
                leave_logs(step, joint[0])
                for i in range(step.size):
                    total = mean = variance = 0.0
                    for state in range(step.n_states):
                        total += joint[0, state, i]
                        mean += joint[0, state, i] * joint[1, state, i]
                    mean /= total
                    for state in range(step.n_states):
                        deviation = joint[1, state, i] - mean
                        variance += joint[0, state, i] * (joint[2, state, i] + deviation**2)
                    at = starts[step.n_inputs] + i
                    own[0, at], own[1, at] = joint[0, -2, i] + math.log(total), mean
                    own[2, at] = variance / total


@kernel()
def trace(
    schedule: Schedule,
    domain: int | None,
    tables: Array,
    columns: Array,
    uniforms: Array,
    states: Array,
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
            options[:] = 1.0 if domain is None else 0.0
            for k in range(schedule.input_starts[step], schedule.input_starts[step + 1]):
                table, entry, stride = schedule.inputs[k], 0, 0
                for axis in schedule.scopes[starts[table] : starts[table + 1]]:
                    entry = entry * n_states[axis] + state[axis]
                    stride = stride * n_states[axis] + (axis == unit)
                for i in range(len(options)):
                    value = own[schedule.kept[table] + entry + i * stride]
                    options[i] = options[i] * value if domain is None else options[i] + value
            state[unit] = _pick(options, domain, uniforms[sample, unit])


@kernel(inline=True)
def _pick(options: Array, domain: int | None, uniform: float) -> int:
    best = 0
    for i in range(len(options)):
        if options[i] > options[best]:
            best = i
    if domain is not None and domain == LOG_MAX:
        return best
    top, total = options[best], 0.0
    for i in range(len(options)):
        total += options[i] if domain is None else np.exp(options[i] - top)
        options[i] = total
    for i in range(len(options)):
        if uniform * total < options[i]:
            return i
    return best


#: The entries in a line of the cache, which no window exceeds.
_LINE = 8
_MOST_SPARE_BYTES = 2**28
#: A chain holds its inputs longer, and leaves other gaps. These entries more are let pass.
_MOST_EXCESS = 2**18


class Layout(NamedTuple):
    tiling: Tiling
    #: As in a schedule, but -1 or -2 for a table of which only a tile is ever held.
    places: Array


class FusedPasses(Passes):
    def __init__(self, schedule: Schedule, threads: int | None) -> None:
        super().__init__(schedule, threads)
        self.roots = schedule.roots
        #: The memory of the last log Z, by its size: fresh pages can cost more than the sum.
        self._spare: dict[int, Array] = {}

    @cached_property
    def _kept(self) -> Layout:
        return Layout(self._tiled([]), self.schedule.kept)

    @cached_property
    def _chained(self) -> Layout:
        """For log Z alone, and unless the chains would need more room than was planned."""
        schedule = self.schedule
        if chains := find_chains(schedule):
            last = last_steps(schedule, chains)
            is_passing = last != np.arange(len(last))
            sizes, readers = schedule.sizes.copy(), last.repeat(np.diff(schedule.input_starts))
            sizes[schedule.n_given :][is_passing] = 1
            starts = np.append(0, np.cumsum(np.bincount(readers, minlength=len(last))))
            inputs = schedule.inputs[np.argsort(readers, kind="stable")]
            places = reused_places(sizes, starts, inputs, FUSED.machine)
            for chain in chains:
                passing = schedule.n_given + np.array(chain.steps[:-1])
                places[passing] = ~(np.arange(len(passing)) % 2)
            if places[-1] <= schedule.reused[-1] + min(schedule.reused[-1] // 2, _MOST_EXCESS):
                return Layout(self._tiled(chains), places)
        return Layout(self._kept.tiling, schedule.reused)

    def _tiled(self, chains: list[Chain]) -> Tiling:
        return tiled(self.schedule, chains, WINDOW * CAN_PERMUTE)

    def log_partition(self, given: Array) -> Array:
        log_z, tables, _ = self._sum(given, self._chained)
        self._keep_memory(tables)
        return log_z

    def marginals(self, given: Array) -> tuple[Array, Array]:
        schedule, (log_z, tables, domain) = self.schedule, self._sum(given, self._kept)
        marginals = np.empty((len(tables), schedule.reused[-1]))
        marginals[:, : len(given)] = 1.0
        (starts, targets), (joint, _), _ = _scratch(self._kept.tiling, 2, 0)
        places = schedule.sizes, schedule.kept, schedule.reused
        for laid_out in self._runs(self._kept, -1):
            backward(*laid_out, places, domain, tables, marginals, starts, targets, joint)
        return log_z, marginals[:, : len(given)].T

    def maximise(self, given: Array) -> tuple[Array, Array]:
        score, tables = self._pass(given, self._kept, LOG_MAX)
        assert score is not None
        return score, self._states(tables, LOG_MAX, np.arange(len(tables)), None)

    def draw(self, given: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        log_z, tables, domain = self._sum(given, self._kept)
        return log_z, self._states(tables, domain, np.ascontiguousarray(columns), rng)

    def spread(self, given: Array) -> Spread:
        places = self.schedule.reused
        layers = np.zeros((given.shape[1], 3, places[-1]))
        layers[:, 0, : len(given)], layers[:, 1, : len(given)] = given.T, finite(given.T)
        (starts, *_), joint, _ = _scratch(self._kept.tiling, 3, 0)
        for laid_out in self._runs(self._kept):
            spread(*laid_out, places, layers, starts, joint)
        return Spread(*layers[:, :, places[self.roots]].sum(axis=2).T)

    def _sum(self, given: Array, layout: Layout) -> tuple[Array, Array, int | None]:
        """log Z, the tables, and the domain that they are in."""
        for domain in (LINEAR, LOG_SUM):
            log_z, tables = self._pass(given, layout, domain)
            if log_z is not None:
                return log_z, tables, domain
            self._keep_memory(tables)
            del tables
        raise AssertionError("logs have no range to leave")

    def _pass(self, given: Array, layout: Layout, domain: int | None) -> tuple[Array | None, Array]:
        """Each column's log Z or highest score, or None if it leaves the domain; and its tables."""
        schedule, (tiling, places), n_columns = self.schedule, layout, given.shape[1]
        is_large = (
            schedule.sizes.max(initial=0) * n_columns * tiling.longest_chain >= MIN_THREADED_ENTRIES
        )
        threads = thread_count(self.threads) if is_large else 1
        # Each column starts a line of the cache, and a window may be read past its end.
        width = int(places[-1] // _LINE + 2) * _LINE
        tiles = 2 * LARGEST_TILE * threads + _LINE if tiling.longest_chain > 1 else 0
        memory = self._memory(n_columns * width + tiles)
        tables, scale = memory[: n_columns * width].reshape(n_columns, width), np.zeros(n_columns)
        tables[:, : len(given)] = given.T
        ranges = np.empty((n_columns, len(schedule.sizes) * (domain is LINEAR), 2))
        if domain is LINEAR:
            enter_linear(schedule.kept, schedule.n_given, width, memory, ranges, scale)
        held = domain, width, memory, ranges, scale, _scratch(tiling, threads, n_columns)
        if not all(
            forward(*each, places, *held, board_for(threads)) for each in self._runs(layout)
        ):
            return None, tables
        roots = tables[:, places[self.roots]]
        with np.errstate(divide="ignore"):
            return scale + (np.log(roots) if domain is LINEAR else roots).sum(axis=1), tables

    def _runs(self, layout: Layout, direction: int = 1) -> Iterator[tuple[Array, Array]]:
        """Runs of steps with their offsets, which last until the next run is asked for."""
        schedule, (levels, runs, _) = self.schedule, layout.tiling
        offsets = np.empty(max((count for _, count in runs), default=0), np.int64)
        structure = schedule.n_states, schedule.scope_starts, schedule.scopes, schedule.inputs
        strides = np.zeros(len(schedule.n_states) + 1, np.int64)
        for steps, _ in runs[::direction]:
            lay_out(*structure, levels, layout.places, steps, offsets, strides)
            yield steps, offsets

    def _states(
        self, tables: Array, domain: int | None, columns: Array, rng: np.random.Generator | None
    ) -> Array:
        states = np.zeros((len(columns), len(self.schedule.n_states)), np.int64)
        for part in row_chunks(*states.shape):
            shape = states[part].shape
            uniforms = np.zeros(shape) if rng is None else rng.random(shape)
            trace(self.schedule, domain, tables, columns[part], uniforms, states[part])
        return states

    def _keep_memory(self, tables: Array) -> None:
        if tables.base is not None and tables.base.nbytes <= _MOST_SPARE_BYTES:
            self._spare[tables.base.size] = tables.base

    def _memory(self, size: int) -> Array:
        """From the start of a cache line."""
        memory = self._spare.pop(size + _LINE, None)
        self._spare.clear()
        memory = np.empty(size + _LINE) if memory is None else memory
        skip = -(memory.ctypes.data // 8) % _LINE
        return memory[skip : skip + size]


def _scratch(tiling: Tiling, threads: int, n_columns: int) -> Scratch:
    """Rows are padded, so that no two threads write to one line of the cache."""
    n_inputs, n_states, size = (
        max((steps[name].max() for steps, _ in tiling.runs), default=0)
        for name in ("n_inputs", "n_states", "size")
    )
    return Scratch(
        np.empty((threads, n_inputs + 1 + _LINE), np.int64),
        np.empty((threads, n_states + 2, size + _LINE)),
        np.empty((threads, n_columns + _LINE, tiling.longest_chain, 2), np.int64),
    )
