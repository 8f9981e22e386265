"""The numba backend: hands flat arrays to the compiled kernels, and dense blocks to BLAS."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pgmbm.backends import dense
from pgmbm.backends.interface import UNIT_BETA, Kernels, Phases, Start, Update
from pgmbm.backends.numba import fixed_point, sums, sweeps
from pgmbm.backends.numba.blas import matmul
from pgmbm.backends.numba.chains import Chains, pack_width
from pgmbm.backends.numba.divergence import divergence
from pgmbm.backends.numba.lanes import packed
from pgmbm.backends.numba.rounding import round_off
from pgmbm.backends.numba.wiring import TermList, list_terms, site_table, wire
from pgmbm.ir.arguments import Array
from pgmbm.lower.plan import Plan

# Gradients are summed in this many parts whatever the thread count, so one seed has one result.
_GRADIENT_PARTS = 8


class NumbaKernels(Kernels[Chains]):
    name = "numba"

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        super().__init__(plan, threads)
        layout = self._layout = plan.layout
        self._wiring = wire(plan)
        self._colour_sites = [site_table(layout, units) for units in plan.colours]
        self._sites = site_table(layout, plan.free)
        self._summed_sites = site_table(layout, plan.summed)
        self._no_start = Start(*np.zeros((2, layout.ones), np.float32))
        self._written: tuple[Array, Array] = (plan.free, self._sites)
        self._sums = np.empty((0, 0), np.float32)

        self._dense = dense.Products(layout.blocks, partial(matmul, threads))
        self._feeds = dense.feeds(layout, plan.free)
        self._summed_rows = layout.rows_of(plan.summed)
        is_moving = layout.rows_of(plan.free)
        # Blocks fed by clamped units alone are folded into the fields once a call.
        self._feeds_change = any(is_moving[feed.source].any() for feed in self._feeds)
        self._colour_feeds = [dense.feeds(layout, c) for c in plan.colours if self._feeds]

    @cached_property
    def _terms(self) -> TermList:
        return list_terms(self._layout.terms)

    @cached_property
    def _unsummed_terms(self) -> TermList:
        return list_terms(self.plan.unsummed_terms)

    def _run(self, kernel: Any, n_items: int, *arguments: Any) -> None:
        kernel(self.threads, n_items, *arguments)

    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        width = pack_width(self._layout, count) if like is None else like.width
        return Chains(self._layout, count, width, rng)

    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        arguments = self._writing(chains, units, data, pick, draw)
        self._run(sweeps.write, -(-len(pick) // chains.width), *arguments)

    def hold(self, chains: Chains, is_held: Array) -> None:
        chains.hold(self._layout, is_held)

    def held(self, chains: Chains) -> Array | None:
        return chains.is_held

    def dump(self, chains: Chains) -> tuple[Array, Array]:
        return chains.unpack(chains.values), chains.streams["lanes"][:, :4].copy()

    def load(self, chains: Chains, values: Array, streams: Array | None) -> None:
        chains.cells[:] = chains.by_pack(values)
        if streams is not None:
            chains.streams["lanes"][:, :4] = streams

    def read(self, chains: Chains) -> Array:
        return chains.unpack(chains.values[:, : self._layout.ones])

    def sweep(
        self,
        chains: Chains,
        weights: Array,
        betas: Array = UNIT_BETA,
        *,
        update: Update = Update.DRAW,
        soften: bool = False,
        ladder: Array | None = None,
        start: Start | None = None,
    ) -> None:
        factors = chains.flat_ladder if ladder is None else chains.per_chain(ladder)
        n_softened = len(self.plan.summed) if soften else 0

        def run(sites: Array, some_betas: Array, softened: int) -> None:
            common = self._arguments(chains, weights, sites, start, some_betas)
            rule = (factors, int(update), softened, chains.no_records)
            self._run(sweeps.sweep, chains.n_packs, *common, *rule)

        if not self._feeds_change:
            self._feed(self._feeds, chains, weights)
            run(self._sites, betas, n_softened)
            return
        for step in range(len(betas)):
            for feeds, sites in zip(self._colour_feeds, self._colour_sites, strict=True):
                self._feed(feeds, chains, weights)
                is_last = step == len(betas) - 1 and feeds is self._colour_feeds[-1]
                run(sites, betas[step : step + 1], n_softened * is_last)

    def draw_colour(self, chains: Chains, weights: Array, colour: int) -> Array:
        self._feed(self._colour_feeds[colour] if self._feeds else [], chains, weights)
        common = self._arguments(chains, weights, self._colour_sites[colour], None, UNIT_BETA)

        def update(how: Update) -> None:
            rule = (chains.flat_ladder, int(how), 0, chains.no_records)
            self._run(sweeps.sweep, chains.n_packs, *common, *rule)

        update(Update.MEAN)
        slots = self._layout.units.slots(self.plan.colours[colour])
        means = chains.cells.swapaxes(0, 1)[slots].reshape(
            len(slots), chains.n_packs * chains.width
        )
        update(Update.DRAW)
        return means[:, : chains.count]

    def trace(self, chains: Chains, weights: Array, count: int, thin: int) -> Array:
        if self._feeds:
            return super().trace(chains, weights, count, thin)
        records = np.empty((count, chains.n_packs, self._layout.ones), chains.values.dtype)
        common = self._arguments(chains, weights, self._sites, None, np.ones(count * thin))
        rule = (chains.flat_ladder, int(Update.DRAW), 0, records)
        self._run(sweeps.sweep, chains.n_packs, *common, *rule)
        return chains.unpack(records)

    def harden(self, source: Chains, target: Chains, weights: Array) -> None:
        arguments = (source.values, target.values, target.streams, weights, self._summed_sites)
        self._run(sweeps.harden, target.n_packs, *arguments)

    def score(self, chains: Chains, weights: Array) -> Array:
        scores = chains.per_chain(np.empty(0), np.float64)
        self._run(sums.score, chains.n_packs, chains.values, self._terms, weights, scores)
        nothing = np.zeros(self._layout.n_rows, bool)
        in_blocks = self._dense.score(weights, chains.matrix, nothing)
        return scores.view(np.float64)[: chains.count] + in_blocks

    def contrast(self, first: Chains, first_shares: Array, second: Chains, shares: Array) -> Array:
        arguments = self._contrasting(first, first_shares, second, shares)
        self._run(sums.contrast, len(self._sums), *arguments)
        if not self._layout.blocks:
            return self._summed()
        parts = first.matrix[:, : len(first_shares)], second.matrix[:, : len(shares)]
        signed = np.append(first_shares, -shares).astype(np.float32)
        self._dense.contrast(*parts, signed, self._sums[0])
        return self._sums[0]

    def divergence(
        self, phases: Phases, weights: Array, pick: Array, k: int, shares: tuple[Array, Array]
    ) -> Array:
        clamped, positive, negative = phases.clamped, phases.positive, phases.negative
        if self._layout.blocks or positive.n_packs != negative.n_packs:
            return super().divergence(phases, weights, pick, k, shares)
        assert isinstance(clamped, NumbaKernels)
        owner, source = (self, negative) if phases.is_persistent else (clamped, positive)
        writing = clamped._writing(positive, phases.units, phases.data, pick, phases.draw)
        sweeping = (
            clamped._softening(positive, weights, phases.clamped_betas),
            self._softening(negative, weights, np.ones(k)),
        )
        hardening = (source.values, negative.values, negative.streams, weights, owner._summed_sites)
        contrasting = self._contrasting(positive, shares[0], negative, shares[1])
        self._run(divergence, len(self._sums), writing, sweeping, hardening, contrasting)
        return self._summed()

    def importance(self, chains: Chains, weights: Array, betas: Array, start: Start) -> Array:
        vectors = chains.per_chain(np.empty(0), np.float64, idle=0)
        log_weights = vectors.view(np.float64)[: chains.count]
        n_unsummed = len(self.plan.free) - len(self.plan.summed)

        def run(some_betas: Array, n_moved: int) -> None:
            common = self._arguments(chains, weights, self._sites, start, some_betas)
            rule = (self._unsummed_terms, n_unsummed, n_moved, vectors)
            self._run(sweeps.importance, chains.n_packs, *common, *rule)

        def add_block_scores(beta_change: float) -> None:
            scores = self._dense.score(weights, chains.matrix, self._summed_rows)
            log_weights[:] += beta_change * scores

        if not self._feeds:
            add_block_scores(betas[-1] - betas[0])
            run(betas, n_unsummed)
            return log_weights
        for step in range(1, len(betas)):
            add_block_scores(betas[step] - betas[step - 1])
            self._feed(self._colour_feeds[-1], chains, weights)
            run(betas[step - 1 : step + 1], 0)
            for feeds, sites in zip(self._colour_feeds[:-1], self._colour_sites[:-1], strict=True):
                self._feed(feeds, chains, weights)
                common = self._arguments(chains, weights, sites, start, betas[step : step + 1])
                rule = (chains.flat_ladder, int(Update.DRAW), 0, chains.no_records)
                self._run(sweeps.sweep, chains.n_packs, *common, *rule)
        return log_weights

    def cooler(
        self, weights: Array, hot: float, cold: float
    ) -> Callable[[Chains, Iterable[Array], np.random.Generator], None]:
        rounded = round_off(self.plan, self._wiring, weights, hot, cold)
        if rounded is None:
            return super().cooler(weights, hot, cold)
        return partial(fixed_point.cool, self._run, rounded)

    def momentum_step(self, values: Array, *arguments: Any) -> None:
        self._run(sums.momentum_step, -(-len(values) // sums.STEP_RUN), values, *arguments)

    def _feed(self, feeds: list[dense.Feed], chains: Chains, weights: Array) -> None:
        if feeds:
            self._dense.fill_fields(feeds, weights, chains.matrix, chains.outside_matrix)

    def _arguments(
        self, chains: Chains, weights: Array, sites: Array, start: Start | None, betas: Array
    ) -> tuple[Any, ...]:
        start = self._no_start if start is None else Start(*np.array(start, np.float32))
        own = (chains.values, chains.streams, chains.outside, chains.holds)
        return (*own, self._wiring, weights, sites, start, betas.astype(np.float32))

    def _summed(self) -> Array:
        total, *others = self._sums
        for part in others:
            total += part
        return total

    def _softening(self, chains: Chains, weights: Array, betas: Array) -> tuple[Any, ...]:
        rule = (chains.flat_ladder, int(Update.DRAW), len(self.plan.summed), chains.no_records)
        return *self._arguments(chains, weights, self._sites, None, betas), *rule

    def _writing(
        self, chains: Chains, units: Array, data: Array, pick: Array, draw: bool
    ) -> tuple[Any, ...]:
        if self._written[0] is not units:
            self._written = (units, site_table(self._layout, units))
        if data.dtype not in (np.uint8, np.float32) or not data.flags.c_contiguous:
            data, pick = np.ascontiguousarray(data[pick], np.float32), np.arange(len(pick))
        data = np.asarray(data).view()
        data.flags.writeable = False  # one compiled version then serves both kinds of array
        return chains.values, chains.cells, chains.streams, self._written[1], data, pick, draw

    def _contrasting(
        self, first: Chains, first_shares: Array, second: Chains, shares: Array
    ) -> tuple[Any, ...]:
        n_packs = max(first.n_packs, second.n_packs)
        both = np.zeros((2, n_packs * first.width), np.float32)
        both[0, : len(first_shares)], both[1, : len(shares)] = first_shares, shares
        n_parts = 1 if self._layout.blocks else min(n_packs, _GRADIENT_PARTS)
        if len(self._sums) != n_parts:
            self._sums = np.zeros((n_parts, self._layout.n_parameters), np.float32)
        vectors = both.view(packed(np.float32, first.width))
        return first.values, second.values, vectors, self._terms, self._sums
