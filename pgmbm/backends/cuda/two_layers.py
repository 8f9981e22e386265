"""The host side of two_layers.cu: whole steps of training for two layers of binary units."""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.cuda.general import Chains, Structure
from pgmbm.backends.cuda.links import cut
from pgmbm.backends.interface import Phases
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.plan import Plan

#: Links in a piece. Short ones are sooner done, but only if all their tiles can run at once.
_PIECES = 8, 12, 16, 24, 32
#: A hidden unit must fit in one tile, and longer pieces than this would hold up the others.
_LONGEST_HIDDEN_PIECE = 256


class Momentum(NamedTuple):
    """The arguments of `momentum_step`, but for the gradient."""

    values: Array
    velocity: Array
    decay: Array
    rate: float
    momentum: float


def are_two_layers(plan: Plan, phases: Phases) -> bool:
    layout, clamped = plan.layout, phases.clamped.plan
    if (
        layout.indicator.any()
        or (layout.units.kind != Kind.BINARY).any()
        or any(len(terms.rows) for terms in layout.terms[1:])
        or (len(plan.colours), len(clamped.colours)) != (2, 1)
    ):
        return False
    visible, hidden = plan.colours
    return np.array_equal(visible, phases.units) and np.array_equal(hidden, clamped.free)


def fit_tiles(structure: Structure, hidden: Array) -> bool:
    most_links = _LONGEST_HIDDEN_PIECE * structure.device.threads // 4
    return np.diff(structure.starts)[hidden].max() <= most_links


class _Layer:
    """Units in tiles. Each has a power of two of pieces, and the largest come first, so that none
    lies across the end of a tile unless it fills whole ones.
    """

    def __init__(
        self, structure: Structure, units: Array, first_link: int, tiles_each: int, n_slices: int
    ) -> None:
        device = structure.device
        records, tile = device.records, device.threads // 4
        lengths = np.diff(structure.starts)[units]
        for piece in _PIECES:
            wanted = np.clip(lengths / piece, 1, tile * tiles_each)
            counts = 2 ** np.ceil(np.log2(wanted)).astype(np.int64)
            if 4 * counts.sum() * n_slices <= device.processors * device.most_threads:
                break
        order = np.lexsort((-lengths, -counts))
        self.units, lengths, counts = units[order], lengths[order], counts[order]
        #: The structure's links, in this layer's order.
        self.links = runs(structure.starts[self.units], lengths)
        seat, first, length = cut(first_link + np.cumsum(lengths) - lengths, lengths, counts)
        begins, padding = np.cumsum(counts) - counts, (0, -len(seat) % tile)
        seat, first, length = (
            np.pad(seat, padding, "edge"),
            *np.pad([first, length], [(0, 0), padding]),
        )
        n_sharing = -(-counts // tile)
        n_pieces = np.where(n_sharing > 1, n_sharing, counts)
        low, high = seat[::tile], seat[tile - 1 :: tile]
        self.n_tiles = len(low)
        by_tile = length.reshape(-1, tile)
        own_links = first[::tile], by_tile.sum(axis=1)
        self.struct = (
            records(low, high - low + 1, by_tile.max(axis=1), n_sharing[low], *own_links),
            records(first, length, begins[seat] % tile, 0),
            records(self.units, begins % tile, n_pieces, begins // tile),
            self.n_tiles,
            len(units),
        )


class TwoLayers:
    """For a plan without blocks, and phases, that `are_two_layers` and `fit_tiles`."""

    def __init__(self, structure: Structure, plan: Plan, phases: Phases) -> None:
        device, links, layout = structure.device, structure.links, plan.layout
        self._device, self._phases, records = device, phases, device.records
        most = max(phases.positive.count, phases.negative.count)
        # The narrowest words that need no more slices than the widest would.
        self._width = 4 * -(-most // (16 * -(-most // 128)))
        self._shared = 4 * self._width * (device.threads + 4) + 8 * device.threads + 16
        n_slices, tile = self._count_slices(most), device.threads // 4
        hidden = self._hidden = _Layer(structure, plan.colours[1], 0, 1, n_slices)
        visible = _Layer(structure, plan.colours[0], len(hidden.links), tile, n_slices)
        self._visible, self._n_parameters = visible, layout.n_parameters
        seat = np.empty(layout.n_rows, np.int64)
        others = []
        for layer, other in ((hidden, visible), (visible, hidden)):
            seat[other.units], seat[layout.ones] = np.arange(len(other.units)), len(other.units)
            others.append(seat[links.other[layer.links]])
        biases = visible.links[links.other[visible.links] == layout.ones]
        order = links.parameter[np.append(hidden.links, biases)]
        twin = np.full(layout.n_parameters, -1)
        twin[links.parameter[visible.links]] = len(hidden.links) + np.arange(len(visible.links))
        self._wiring = (
            visible.struct,
            hidden.struct,
            records(np.concatenate(others), 0),
            *map(records, (order, twin[order], seat[links.target[biases]], seat[phases.units])),
            len(hidden.links),
            len(order),
        )
        self._negative_bits = self._bits(visible, n_slices)
        self._batch_bits = self._bits(visible, 0)
        self._sums = [device.empty((n_slices, len(hidden.links)), np.float32) for _ in range(2)]
        self._workspace = (
            self._bits(hidden, n_slices),
            device.empty((n_slices, visible.n_tiles, 4 * self._width), np.float32),
            device.zeros((n_slices, visible.n_tiles), np.uint32),
            device.zeros(hidden.n_tiles, np.uint32),
        )

    def run(
        self,
        rows: Array,
        k: int,
        sample_weights: tuple[Array, Array],
        gradient: Array,
        at: Array | Momentum,
    ) -> None:
        """A step for each batch of `rows`, which is (steps x batch, visible units) float32.

        A phase has equal sample weights. With weights `at`, there is one step, which moves none.
        """
        phases, device, n_steps = self._phases, self._device, len(rows) // len(sample_weights[0])
        n_slices = self._count_slices(len(sample_weights[0]))
        if len(self._batch_bits) < n_steps * n_slices:
            self._batch_bits = self._bits(self._visible, n_steps * n_slices)
        positive = self._phase(phases.positive, 2 * n_steps, self._batch_bits, 0, sample_weights[0])
        negative = self._phase(
            phases.negative, (k + 1) * n_steps, self._negative_bits, 1, sample_weights[1]
        )
        steps = rows, n_steps, k, phases.draw, phases.is_persistent, bool(phases.keeps_means)
        descent: tuple[Any, ...] = at, gradient, *[None] * 6, 0.0, 0.0
        if isinstance(at, Momentum):
            copies = (device.empty(self._n_parameters, array.dtype) for array in at[:3])
            descent = None, gradient, *at[:3], *copies, float(at.rate), float(at.momentum)
        arguments = self._wiring, positive, negative, self._workspace, steps, descent
        prepare = device.kernel("two_layers.cu", "prepare", WIDTH=self._width)
        prepare.over(max(self._n_parameters, rows.size / self._width), *arguments)
        diverge = device.kernel("two_layers.cu", "diverge", WIDTH=self._width)
        n_jobs = max(self._hidden.n_tiles, self._visible.n_tiles) * len(self._sums[0])
        blocks = diverge.blocks_for(n_jobs * device.threads, self._shared)
        diverge.launch(blocks, *arguments, shared=self._shared)

    def _phase(
        self, chains: Chains, ticks: int, bits: Array, number: int, sample_weights: Array
    ) -> tuple[Any, ...]:
        sizes = len(sample_weights), self._count_slices(len(sample_weights))
        return chains.struct(ticks), bits, self._sums[number], *sizes, float(sample_weights[0])

    def _count_slices(self, chains: int) -> int:
        return -(-chains // (4 * self._width))

    def _bits(self, layer: _Layer, n_slices: int) -> Array:
        """All ones, which the seat for biases stays."""
        bits = self._device.empty((n_slices, len(layer.units) + 1, 4), np.int32)
        bits.fill(-1)
        return bits
