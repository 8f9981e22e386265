"""The host side of packed.cu: long runs on two-state units, with chains as bits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.cuda.device import Device
from pgmbm.backends.cuda.general import Chains, Structure
from pgmbm.backends.cuda.links import Links, cut, term_links
from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Terms
from pgmbm.lower.plan import Plan

#: A hub is cut into pieces no shorter than this, and a colour's links into about so many.
_SHORTEST_PIECE, _PIECES_PER_COLOUR = 40, 256


def can_pack(plan: Plan, most_shared: int) -> bool:
    layout = plan.layout
    return (
        bool(plan.colours)
        and layout.n_rows == len(layout.units) + 1
        and layout.n_rows < most_shared
        and not any(len(terms.rows) for terms in layout.terms[1:])
        and bool((layout.units.kind <= Kind.SPIN).all())
    )


class _Tasks(NamedTuple):
    """The columns of `Task`, with links in place of pairs."""

    first: Array
    length: Array
    unit: Array
    first_part: Array
    n_parts: Array
    bias: Array
    has_start: Array

    @staticmethod
    def of(*columns: Any) -> "_Tasks":
        return _Tasks(*np.broadcast_arrays(*columns))

    def longest_first(self) -> "_Tasks":
        """So that the threads of a warp finish together."""
        order = np.argsort(-(self.length + self.n_parts), kind="stable")
        return _Tasks(*(column[order] for column in self))


class _Fields:
    """Each unit's links to other units, and the parameter of its bias or -1."""

    def __init__(self, links: Links, n_units: int) -> None:
        is_bias = links.other == n_units
        self.bias = np.full(n_units, -1)
        self.bias[links.target[is_bias]] = links.parameter[is_bias]
        self.links = links.take(~is_bias).by_target()
        starts = self.links.starts(n_units)
        self.first, self.length = starts[:-1], np.diff(starts)

    def _count_pieces(self, units: Array) -> Array:
        longest = max(_SHORTEST_PIECE, -(-self.length[units].sum() // _PIECES_PER_COLOUR))
        return np.maximum(1, -(-self.length[units] // longest))

    def moving(self, units: Array) -> list[_Tasks]:
        """The pieces of a colour's hubs, and then its units."""
        counts = self._count_pieces(units)
        counts[counts == 1] = 0
        run, first, length = cut(self.first[units], self.length[units], counts)
        own = self.first[units], self.length[units] * (counts == 0), units
        return [
            _Tasks.of(first, length, units[run], 0, 0, -1, 0),
            _Tasks.of(
                *own, np.cumsum(counts) - counts, counts, self.bias[units], 0
            ).longest_first(),
        ]

    def scoring(self, has_start: Array) -> _Tasks:
        """The score is linear in the pieces, so they need not be added up first."""
        units = np.flatnonzero((self.length > 0) | (self.bias >= 0) | has_start)
        run, first, length = cut(self.first[units], self.length[units], self._count_pieces(units))
        leads, units = np.diff(run, prepend=-1) > 0, units[run]
        bias = np.where(leads, self.bias[units], -1)
        return _Tasks.of(first, length, units, 0, 0, bias, leads & has_start[units]).longest_first()


class Packed:
    """A plan that `can_pack` and has no blocks.

    Its score is made of `terms`, less the start's on `started` units.
    """

    def __init__(
        self, structure: Structure, plan: Plan, terms: Iterable[Terms], started: Array
    ) -> None:
        device = self._device = structure.device
        n_units = len(plan.layout.units)
        fields, scores = _Fields(structure.links, n_units), _Fields(term_links(terms), n_units)
        groups = [tasks for units in plan.colours for tasks in fields.moving(units)]
        scoring = scores.scoring(np.isin(np.arange(n_units), started))
        groups.append(scoring._replace(first=scoring.first + len(fields.links.other)))
        tasks = _Tasks(*map(np.concatenate, zip(*groups, strict=True)))
        sizes = [len(group.unit) for group in groups]
        ends = np.cumsum([0, *sizes]).tolist()

        # Each group begins a new bundle, whose tasks' pairs are interleaved.
        warp, n_pairs = device.warp, (tasks.length + 1) // 2
        column = runs(np.zeros(len(sizes), np.int64), np.array(sizes)) % warp
        heights = np.maximum.reduceat(n_pairs, np.flatnonzero(column == 0))
        first_pair = warp * (np.cumsum(heights) - heights)[np.cumsum(column == 0) - 1] + column
        number = runs(np.zeros_like(tasks.length), tasks.length)
        half = 2 * (first_pair.repeat(tasks.length) + number // 2 * warp) + number % 2
        halves = np.full((2 * warp * (int(heights.sum()) + 1), 2), (0, -1), np.int32)
        links = [np.column_stack([f.links.other, f.links.parameter]) for f in (fields, scores)]
        halves[half] = np.concatenate(links)[runs(tasks.first, tasks.length)]

        lows = -(plan.layout.units.kind == Kind.SPIN).astype(np.int8)
        self._lows, self._halves = device.put(lows), device.put(halves)
        self._tasks = device.records(first_pair, n_pairs, tasks.unit, lows[tasks.unit], *tasks[3:])
        self._colours = device.records(ends[:-2:2], ends[1:-1:2], ends[2::2])
        self._score_span = ends[-2], ends[-1]
        self._most_pieces, self._most_tasks = max(sizes[:-1:2]), max(sizes[:-1])

    def pack(self, chains: Chains, weights: Array, start: BaseDistribution | None) -> "Bits | None":
        """None if these chains hold means, or do not fit in shared memory."""
        device, n_units = self._device, len(self._lows)
        # Wider blocks share each link among more chains, but must not leave processors idle.
        for lanes in (4, 2, 1):
            blocks = -(-chains.quads // (2 * lanes))
            warps = -(-min(self._most_tasks * lanes, device.most_threads) // device.warp)
            shared = lanes * (64 * max(1, warps) + 32 * self._most_pieces + 8 + n_units)
            if shared <= device.most_shared and (lanes == 1 or blocks > 0.75 * device.processors):
                break
        else:
            return None
        bits, flag = device.zeros(blocks * n_units * lanes, np.uint8), device.zeros(1, np.int32)
        shape = self._lows, n_units, lanes
        pack = device.kernel("packed.cu", "pack")
        pack.over(n_units * chains.quads / 2, chains.struct(), *shape, bits, flag)
        if device.get(flag)[0]:
            return None
        pairs = device.zeros(self._halves.shape, np.int32)
        bases = device.empty(len(self._tasks), np.float32)
        counts = len(self._colours), *self._score_span, n_units, lanes, self._most_pieces
        wiring = self._tasks, pairs, bases, self._colours, *counts
        field = None if start is None else device.constant(start.field, np.float32)
        given = wiring, len(bases), self._halves, self._lows, weights, field, pairs, bases
        device.kernel("packed.cu", "bind").over(len(bases), *given)
        grid = _Grid(blocks, max(1, warps) * device.warp, shared, 8 * lanes * blocks)
        return Bits(device, chains, wiring, shape, grid, bits, field)


class _Grid(NamedTuple):
    blocks: int
    threads: int
    shared: int
    chains: int


class Bits(NamedTuple):
    """Chains as bits, bound to weights. Each method leaves the chains' own values up to date."""

    device: Device
    chains: Chains
    wiring: tuple[Any, ...]
    shape: tuple[Array, int, int]
    grid: _Grid
    bits: Array
    start: Array | None

    def sweep(self, betas: Array, update: Update) -> None:
        self._launch("sweep", betas, len(betas), update)
        self._unpack(self.bits)

    def importance(self, betas: Array) -> Array:
        log_weights = self.device.zeros(self.grid.chains, np.float64)
        self._launch("importance", betas, len(betas) - 1, Update.DRAW, log_weights)
        self._unpack(self.bits)
        return log_weights

    def cool(self, schedule: Iterable[Array]) -> None:
        best, records = self.bits.copy(), self.device.put(np.full(self.grid.chains, -np.inf))
        for betas in schedule:
            self._launch("cool", betas, len(betas), Update.METROPOLIS, best, records)
            self.device.wait()
        self._unpack(best)

    def _launch(self, name: str, betas: Array, n_steps: int, update: Update, *more: Array) -> None:
        run = self.bits, self.device.constant(betas, np.float64), self.start, n_steps, int(update)
        blocks, threads, shared, _ = self.grid
        self.device.kernel("packed.cu", name).launch(
            blocks,
            self.chains.struct(n_steps),
            self.wiring,
            run,
            *more,
            threads=threads,
            shared=shared,
        )

    def _unpack(self, bits: Array) -> None:
        unpack = self.device.kernel("packed.cu", "unpack")
        unpack.over(self.shape[1] * self.chains.quads, self.chains.struct(), *self.shape, bits)
