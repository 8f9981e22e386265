"""How the steps of an elimination are cut into tiles, and which tables are never stored.

A step's result is made a *tile* at a time, and a tile a *block* at a time. The result's last axes
run within a block, and some others number the tiles. Where each step of a *chain* reads the
result of the one before, and no step sums out the axes that number the tiles, a tile goes through
the whole chain while it is in a core's cache. Only the chain's last table is then written to
memory, and only that passes from one thread to another.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.buckets import Schedule

#: What an axis of a result numbers: the entries of a block, the blocks of a tile, or the tiles.
ENTRIES, BLOCKS, TILES = 0, 1, 2
#: In entries. Two usual tiles about fit the first level of the cache, and two largest the second.
_BLOCK, _USUAL_TILE, LARGEST_TILE = 2**8, 2**12, 2**15
#: A step with a smaller result is not worth chaining, as that stays in the cache anyway.
_CHAINED = 2**14
#: Kernels return to Python after about this many entries of products, or this many offsets.
_RUN_ENTRIES, _RUN_OFFSETS = 2**25, 2**15
#: For each input of a step and then its result, `offsets` holds the table, the stride of the
#: summed unit, and from LISTS on, the offset of each entry of a block, each block and each tile.
TABLE, STRIDE, LISTS = 0, 1, 2

_FIELDS = "result first_input n_inputs unit n_states size n_blocks n_tiles at span has_windows"
#: `size` is that of a block. The step's offsets begin `at`, and take `span` for each table.
STEP = np.dtype([(name, np.int64) for name in _FIELDS.split()])


class Chain(NamedTuple):
    steps: list[int]
    #: Those that number its tiles.
    units: list[int]


class Tiling(NamedTuple):
    #: For each entry of the schedule's `scopes`: ENTRIES, BLOCKS or TILES.
    levels: Array
    #: Of `STEP`s, in the order of work, with how many offsets each run has.
    runs: list[tuple[Array, int]]
    longest_chain: int


def find_chains(schedule: Schedule) -> list[Chain]:
    """Those that leave the fewest entries to be stored, by dynamic programming."""
    n_given, sizes = schedule.n_given, schedule.sizes
    large = np.flatnonzero(sizes[n_given:] > _CHAINED).tolist()
    size = dict(zip(large, sizes[n_given:][large].tolist(), strict=True))
    summed = dict(zip(large, schedule.summed[large].tolist(), strict=True))
    reader: dict[int, int] = {}
    for step in large:
        inputs = schedule.inputs_of(step)
        reader[int(inputs[sizes[inputs].argmax()]) - n_given] = step
    #: From each step on: the entries stored, the first chain, and the axes that it could use.
    best: dict[int | None, tuple[int, list[int], list[tuple[int, int]]]] = {None: (0, [], [])}
    for first in reversed(large):
        axes = _outer_axes(schedule, first)
        tiles, steps, peak = math.prod(count for _, count in axes), [first], size[first]
        best[first] = size[first] + best[reader.get(first)][0], [first], axes
        while step := reader.get(steps[-1], 0):
            if axes and axes[0][0] == summed[step]:
                tiles, axes = tiles // axes[0][1], axes[1:]
            if peak > tiles * LARGEST_TILE:
                break
            steps, peak = [*steps, step], max(peak, size[step])
            if (stored := size[step] + best[reader.get(step)][0]) <= best[first][0]:
                best[first] = stored, steps, axes
    chains, chained = [], set[int]()
    for first in large:
        _, steps, axes = best[first]
        if len(steps) > 1 and first not in chained:
            chained.update(steps)
            chains.append(Chain(steps, _enough(axes, max(map(size.__getitem__, steps)))))
    return chains


def _outer_axes(schedule: Schedule, step: int) -> list[tuple[int, int]]:
    """(unit, states) for those outside a block. Later steps only add axes after them."""
    scope = schedule.scope(schedule.n_given + step)
    axes = list(zip(scope.tolist(), schedule.n_states[scope].tolist(), strict=True))
    block = axes.pop()[1]
    while axes and (block := block * axes[-1][1]) <= _BLOCK:
        axes.pop()
    return axes


def _enough(axes: list[tuple[int, int]], size: int) -> list[int]:
    """The first few, which cut a table of this size into usual tiles."""
    units = []
    for unit, n_states in axes:
        if size > _USUAL_TILE:
            units.append(unit)
            size //= n_states
    return units


def last_steps(schedule: Schedule, chains: list[Chain]) -> Array:
    """For each step, the one at whose turn it is done: itself, or the last of its chain."""
    last = np.arange(len(schedule.summed))
    for chain in chains:
        last[chain.steps] = chain.steps[-1]
    return last


def tiled(schedule: Schedule, chains: list[Chain], window: int) -> Tiling:
    """`window` entries can be read at once where a result's last axes make just so many."""
    n_given, starts, n_steps = schedule.n_given, schedule.scope_starts, len(schedule.summed)
    owner = np.repeat(np.arange(len(schedule.sizes)), np.diff(starts))
    bits = np.log2(schedule.n_states[schedule.scopes])
    total = np.append(0, np.cumsum(bits))
    # The entries that an axis spans together with the later ones of its table.
    spans = np.rint(np.exp2(total[starts[1:]][owner] - total[:-1]))
    levels = (spans > _BLOCK).astype(np.int64) + (spans > _USUAL_TILE)
    levels[starts[1:][np.diff(starts) > 0] - 1] = ENTRIES
    for chain in chains:
        for table in chain.steps:
            own = slice(starts[n_given + table], starts[n_given + table + 1])
            axes = zip(schedule.scopes[own].tolist(), levels[own].tolist(), strict=True)
            levels[own] = [TILES if unit in chain.units else min(was, BLOCKS) for unit, was in axes]
    counts = np.exp2(np.bincount(3 * owner + levels, bits, 3 * len(schedule.sizes)))
    counts = np.rint(counts[3 * n_given :]).reshape(n_steps, 3)

    steps = np.empty(n_steps, STEP)
    steps["result"], steps["unit"] = n_given + np.arange(n_steps), schedule.summed
    steps["first_input"], steps["n_inputs"] = (
        schedule.input_starts[:-1],
        np.diff(schedule.input_starts),
    )
    steps["n_states"] = np.append(schedule.n_states, 1)[schedule.summed]
    steps["size"], steps["n_blocks"], steps["n_tiles"] = counts.T
    steps["span"] = LISTS + counts.sum(axis=1)
    steps["has_windows"] = np.bincount(owner[spans == window], minlength=len(starts) - 1)[n_given:]
    last = last_steps(schedule, chains)
    order = np.argsort(last, kind="stable")
    runs = _in_runs(steps.take(order), schedule.work[order], np.flatnonzero(last[order] == order))
    return Tiling(levels, runs, max((len(chain.steps) for chain in chains), default=1))


def _in_runs(steps: Array, work: Array, may_end: Array) -> list[tuple[Array, int]]:
    ends = np.append(0, np.cumsum(steps["span"] * (steps["n_inputs"] + 1)))
    number = (np.cumsum(work) // _RUN_ENTRIES + ends[1:] // _RUN_OFFSETS)[may_end]
    stops = 1 + may_end[np.flatnonzero(np.diff(number, append=-1))]
    runs = []
    for first, stop in itertools.pairwise([0, *stops.tolist()]):
        steps["at"][first:stop] = ends[first:stop] - ends[first]
        runs.append((steps[first:stop], int(ends[stop] - ends[first])))
    return runs
