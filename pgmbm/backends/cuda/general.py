"""Chains on the card, and the host side of sweeps.cu and sums.cu, which serve every model."""

from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.backends import dense
from pgmbm.backends.cuda.device import Device, Kernel
from pgmbm.backends.cuda.links import Links, cut, field_links, term_links
from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Layout
from pgmbm.lower.plan import Plan


class Chains:
    """A row of float32 for each of the layout's rows, padded to whole bytes of eight chains."""

    def __init__(self, device: Device, layout: Layout, count: int, key: int) -> None:
        self.count, self.quads = count, 2 * -(-count // 8)
        self.values = device.zeros((layout.n_rows, 4 * self.quads), np.float32)
        self.values[layout.ones] = 1
        #: A draw is a function of the key, the tick, the unit and the chain.
        self.key, self.tick = key, 0
        #: As given to `hold`, and as (units, padded chains).
        self.is_held: Array | None = None
        self.held: Array | None = None
        self._arrivals = device.zeros(1, np.uint32)

    def struct(self, ticks: int = 0) -> tuple[Any, ...]:
        """`Chains` of common.cuh, for a kernel that takes so many ticks."""
        stream = np.uint64(self.key), np.uint64(self.tick)
        self.tick += ticks
        return self.values, self.held, self._arrivals, *stream, self.count, self.quads

    def padded(self, by_chain: Array) -> Array:
        """One float32 for each of the first chains, and zeros up to a whole quad."""
        found = np.zeros(4 * -(-len(by_chain) // 4), np.float32)
        found[: len(by_chain)] = by_chain
        return found


#: A row with more links is summed in pieces, which costs its colour one more barrier.
_LONGEST_ROW = 48
_TERMS_PER_THREAD = 8


class Structure:
    """What all plans share that move some of the same units. Each part is made when first used."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self._plan, self.layout = device, plan, plan.layout
        self.products = dense.Products(plan.layout.blocks, arrays=device)
        self._macros = {
            "HAS_HIGHER": int(any(len(terms.rows) for terms in plan.layout.terms[1:])),
            "HAS_OTHER_KINDS": int((plan.layout.units.kind > Kind.SPIN).any()),
        }

    def kernel(self, file: str, name: str, dtype: Any = np.float32) -> Kernel:
        real = "double" if dtype == np.float64 else "float"
        return self.device.kernel(file, name, Real=real, **self._macros)

    @cached_property
    def without_blocks(self) -> "Structure":
        return Structure(self.device, Plan(self.layout.without_blocks(), self._plan.colours))

    @cached_property
    def links(self) -> Links:
        return field_links(self._plan)

    @cached_property
    def starts(self) -> Array:
        return self.links.starts(self.layout.n_rows)

    @cached_property
    def sites(self) -> Array:
        layout, units = self.layout, self.layout.units
        kind_and_states = units.kind + 4 * units.n_states.astype(np.int64)
        return self.device.records(
            units.first_slot, kind_and_states, layout.indicator, layout.square
        )

    @cached_property
    def fields(self) -> tuple[Array, ...]:
        links, records = self.links, self.device.records
        return records(self.starts), records(links.other, links.parameter), records(links.members)

    @cached_property
    def terms(self) -> tuple[Any, ...]:
        return self.terms_of(term_links(self.layout.terms))

    def terms_of(self, links: Links) -> tuple[Any, ...]:
        """`Terms` of products.cuh."""
        records = self.device.records
        pairs = records(links.other, links.parameter)
        return records(links.target), pairs, records(links.members), len(links.target)

    def write(self, chains: Chains, units: Array, rows: Array, draw: bool) -> None:
        """`units` are int32 and `rows` float32, both on the card."""
        given = chains.struct(1), self.sites, units, len(units), rows, len(rows), bool(draw)
        self.kernel("sweeps.cu", "write_rows").over(rows.size / 4, *given)

    def score(self, chains: Chains, weights: Array) -> Array:
        kernel = self.kernel("sums.cu", "score", weights.dtype)
        blocks = kernel.blocks_for(chains.quads * self.terms[-1] / _TERMS_PER_THREAD)
        sample_weights = self.shares_of_teams(chains, blocks)
        kernel.launch(blocks, chains.struct(), self.terms, weights, sample_weights)
        nothing = np.zeros(self.layout.n_rows, bool)
        return sample_weights.sum(axis=0) + self.products.score(weights, chains.values, nothing)

    def shares_of_teams(self, chains: Chains, blocks: int) -> Array:
        """Zeros for each chain and each team of `over_quads`."""
        teams = max(1, blocks * self.device.threads // chains.quads)
        return self.device.zeros((teams, 4 * chains.quads), np.float64)

    def contrast(self, first: Chains, own: Array, second: Chains, sample_weights: Array) -> Array:
        device, sides = self.device, ((first, own), (second, sample_weights))
        gradient = device.zeros(self.layout.n_parameters, np.float32)
        phases = [
            (chains.struct(), device.constant(chains.padded(some), np.float32), -(-len(some) // 4))
            for chains, some in sides
        ]
        quads = max(phase[-1] for phase in phases)
        lanes = min(device.warp, 1 << (max(1, quads // 3).bit_length() - 1))
        arguments = *phases, self.terms, lanes, gradient
        self.kernel("sums.cu", "contrast").over(self.terms[-1] * lanes, *arguments)
        if self.layout.blocks:
            used = first.values[:, : len(own)], second.values[:, : len(sample_weights)]
            signed = device.constant(np.append(own, -sample_weights), np.float32)
            self.products.contrast(*used, signed, gradient)
        return gradient


class Sweeper:
    """One plan's sweeps. Dense blocks go to cuBLAS, between launches for single colours."""

    def __init__(self, structure: Structure, plan: Plan) -> None:
        self._structure, self._plan, self._device = structure, plan, structure.device
        layout, records = plan.layout, structure.device.records
        self._feeds = [dense.feeds(layout, units) for units in plan.colours if layout.blocks]

        colour = np.full(len(layout.units), -1)
        sizes = [len(units) for units in plan.colours]
        colour[plan.free] = np.arange(len(sizes)).repeat(sizes)
        in_tables = np.flatnonzero(layout.indicator).repeat(2)
        row_colour = np.concatenate([colour[layout.units.slot_unit], [-1], colour[in_tables]])
        lengths = np.diff(structure.starts)
        is_cut = lengths > _LONGEST_ROW
        # A categorical unit reads each of its fields several times.
        is_cut[: layout.ones] |= layout.units.kind[layout.units.slot_unit] == Kind.CATEGORICAL
        rows = np.flatnonzero(is_cut & (row_colour >= 0))
        rows = rows[np.argsort(row_colour[rows], kind="stable")]
        counts = np.ceil(np.minimum(lengths[rows] / 16, np.sqrt(lengths[rows]))).astype(np.int64)
        pieces = cut(structure.starts[rows], lengths[rows], counts)
        piece_ends = np.searchsorted(row_colour[rows][pieces.run], np.arange(len(sizes) + 1))
        parts = np.zeros((2, layout.n_rows), np.int64)
        parts[:, rows] = np.cumsum(counts) - piece_ends[row_colour[rows]] - [counts, 0 * counts]
        unit_ends = np.cumsum([0, *sizes])

        self._most_pieces = int(np.diff(piece_ends).max(initial=0))
        self._most_items = max(self._most_pieces, *sizes, 0)
        self._wiring = (
            structure.sites,
            *structure.fields,
            records(plan.free),
            records(unit_ends[:-1], unit_ends[1:], piece_ends[:-1], piece_ends[1:]),
            records(pieces.first, pieces.first + pieces.length),
            records(*parts),
            len(sizes),
        )

    @cached_property
    def _unsummed(self) -> tuple[Any, ...]:
        return self._structure.terms_of(term_links(self._plan.unsummed_terms))

    def sweep(
        self,
        chains: Chains,
        weights: Array,
        betas: Array,
        update: Update = Update.DRAW,
        keep_means: bool = False,
        ladder: Array | None = None,
        start: BaseDistribution | None = None,
        only: int | None = None,
    ) -> None:
        kernel = self._structure.kernel("sweeps.cu", "sweep", weights.dtype)
        blocks = kernel.blocks_for(self._most_items * chains.quads)
        if ladder is not None:
            ladder = self._device.put(np.resize(ladder, 4 * chains.quads).astype(np.float32))
        outside, shared = self._prepare(chains, weights, ladder, start)
        betas = self._device.constant(betas, np.float64)
        colours = range(len(self._plan.colours)) if only is None else range(only, only + 1)

        def launch(betas: Array, turns: tuple[int, int], keep_means: bool, ticks: int) -> None:
            run = weights, betas, *shared, turns, len(betas), int(update), keep_means
            kernel.launch(blocks, chains.struct(ticks), self._wiring, run)

        if outside is None:
            launch(betas, (colours.start, colours.stop), keep_means, len(betas))
            return
        for step in range(len(betas)):
            for colour in colours:
                self._feed(colour, chains, weights, outside)
                is_last = colour == colours[-1]
                ends = is_last and step == len(betas) - 1
                launch(
                    betas[step : step + 1], (colour, colour + 1), keep_means and ends, int(is_last)
                )

    def importance(
        self, chains: Chains, weights: Array, betas: Array, start: BaseDistribution
    ) -> Array:
        structure, n_colours = self._structure, len(self._plan.colours)
        if not n_colours:
            return float(betas[-1] - betas[0]) * structure.score(chains, weights)
        kernel = structure.kernel("sweeps.cu", "importance", weights.dtype)
        most = max(self._most_items, self._unsummed[-1] / _TERMS_PER_THREAD)
        blocks = kernel.blocks_for(most * chains.quads)
        sample_weights = structure.shares_of_teams(chains, blocks)
        outside, shared = self._prepare(chains, weights, None, start)
        on_card = self._device.constant(betas, np.float64)

        def launch(betas: Array, turns: tuple[int, int], ticks: int) -> None:
            run = weights, betas, *shared, turns, len(betas) - 1, int(Update.DRAW), False
            kernel.launch(
                blocks, chains.struct(ticks), self._wiring, run, (self._unsummed, sample_weights)
            )

        if outside is None:
            launch(on_card, (0, n_colours), len(betas) - 1)
            return sample_weights.sum(axis=0)
        summed = structure.layout.rows_of(self._plan.summed)
        for step, change in enumerate(np.diff(betas).tolist()):
            sample_weights[0] += change * structure.products.score(weights, chains.values, summed)
            for turn in range(n_colours):
                self._feed(turn - 1, chains, weights, outside)
                launch(on_card[step : step + 2], (turn, turn + 1), int(turn == n_colours - 1))
        return sample_weights.sum(axis=0)

    def _prepare(
        self, chains: Chains, weights: Array, ladder: Array | None, start: BaseDistribution | None
    ) -> tuple[Array | None, tuple[Any, ...]]:
        """The fields from dense blocks, and the middle of a `Run`."""
        device = self._device
        outside = device.zeros(chains.values.shape, weights.dtype) if any(self._feeds) else None
        piece_sums = device.empty((self._most_pieces, 4 * chains.quads), weights.dtype)
        parts = (None, None) if start is None else (device.constant(p, np.float32) for p in start)
        return outside, (ladder, outside, piece_sums, tuple(parts))

    def _feed(self, colour: int, chains: Chains, weights: Array, outside: Array) -> None:
        self._structure.products.fill_fields(self._feeds[colour], weights, chains.values, outside)
