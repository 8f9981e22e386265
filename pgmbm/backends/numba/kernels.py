"""The numba backend: runs the compiled kernels, and BLAS for dense blocks between them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from pgmbm.backends import dense
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.interface import (
    PACK,
    UNIT_BETA,
    BaseDistribution,
    Centres,
    Kernels,
    Phases,
    Picked,
    Update,
)
from pgmbm.backends.numba import annealing, bit_sweeps
from pgmbm.backends.numba.annealing import round_off
from pgmbm.backends.numba.chains import Chains, pack_width, team_size
from pgmbm.backends.numba.dense import feeding, is_staged, matmul
from pgmbm.backends.numba.gradient import Contrast
from pgmbm.backends.numba.slices import Slices
from pgmbm.backends.numba.stages import PACKS_A_PANEL, Stages
from pgmbm.backends.numba.stepping import Step
from pgmbm.backends.numba.tally import should_tally
from pgmbm.backends.numba.threads import Script, Stage
from pgmbm.backends.numba.wiring import Wiring, wire
from pgmbm.backends.remembering import LastResult
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import is_small
from pgmbm.lower.bonds import Bonds, split_bonds
from pgmbm.lower.layout import Layout
from pgmbm.lower.plan import Plan

#: Takes stages, to run them at once or to keep them for later.
_Run: TypeAlias = Callable[..., None]
#: The stages of a divergence: before the writing, that a team goes straight on to, and the rest.
_Bound: TypeAlias = tuple[list[Stage], Stage | None, list[Stage]]
_PIECES_PER_SLOT = 4
_NOTHING = nullcontext()
#: About how many times quicker a product of a bond is than another.
_BOND_GAIN = 8
_USUAL_TYPES = frozenset(map(np.dtype, (np.uint8, np.float32)))
_LARGE_TYPES = frozenset(map(np.dtype, (np.int8, np.int32, np.int64, np.float64)))


class NumbaKernels(Kernels[Chains]):
    name = "numba"
    burst_work = 4e9
    takes_centres = True

    def __init__(
        self, plan: Plan, threads: int | None = None, wider: "NumbaKernels | None" = None
    ) -> None:
        """`wider` kernels move these units and more, and lend their wiring."""
        super().__init__(plan, threads)
        parts = split_bonds(plan.layout) if wider is None else (wider._bonds, wider._layout)
        self._bonds: Bonds | None = parts[0]
        self._layout: Layout = parts[1]
        layout = self._layout
        #: The plan without its bonds.
        self._rest = plan if self._bonds is None else replace(plan, layout=layout)
        wiring: Wiring = wire(self._rest) if wider is None else wider._stages.wiring
        self._stages: Stages = Stages(self._rest, wiring, self._bonds, threads)

        self._step = Step(threads, layout.n_parameters)
        self._contrast, self._after_writing = LastResult[Contrast](), LastResult[_Bound]()

        self._dense = dense.Products(layout.blocks, partial(matmul, threads))
        self._feeds = dense.feeds(layout, plan.free)
        self._summed_rows = layout.rows_of(plan.summed)
        is_moving = layout.rows_of(plan.free)
        # Blocks fed by clamped units alone are folded into the fields once a call.
        self._feeds_change = any(is_moving[feed.source].any() for feed in self._feeds)
        self._colour_feeds = [dense.feeds(layout, c) if self._feeds else [] for c in plan.colours]

    def for_fewer(self, plan: Plan) -> "NumbaKernels":
        return NumbaKernels(plan, self.threads, self)

    def sweeps_per_burst(self, chains: int) -> float:
        return super().sweeps_per_burst(chains) * (1 if self._bonds is None else _BOND_GAIN)

    def piece_size(self, count: int, slots: int | None) -> float:
        """Without dense blocks a pack is the same beside any others, so cuts suit the executor."""
        if self._layout.blocks:
            return super().piece_size(count, slots)
        if slots is None:
            return count
        # A team's packs share work, so they are parted only to keep a worker busy.
        packs = team_size(self._layout) if self._bonds is None else PACKS_A_PANEL
        least = min(packs * PACK, count // slots)
        return max(count / (_PIECES_PER_SLOT * slots), least)

    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        width = pack_width(count) if like is None else like.width
        return Chains(self._layout, count, width, rng, self._bonds is not None)

    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        self._run(self._stages.writing(chains, units, *_readable(data, pick), draw))

    def hold(self, chains: Chains, is_held: Array) -> None:
        chains.hold(self._layout, is_held)

    def held(self, chains: Chains) -> Array | None:
        return chains.is_held

    def dump(self, chains: Chains) -> Array:
        return chains.unpack(chains.values)

    def streams(self, chains: Chains) -> Array:
        return chains.streams["lanes"][:, :4].copy()

    def load(self, chains: Chains, values: Array | None, streams: Array | None) -> None:
        if values is not None:
            chains.cells[:] = chains.by_pack(values)
        if streams is not None:
            chains.streams["lanes"][:, :4] = streams

    def read(self, chains: Chains) -> Array:
        return chains.unpack(chains.values[:, : self._layout.ones])

    def total(self, chains: Chains, sample_weights: Array) -> Array:
        lanes = chains.per_chain(sample_weights, idle=0)["lanes"][..., None]
        with blas_threads(1):
            return (chains.cells[:, : self._layout.ones] @ lanes).sum(axis=(0, 2), dtype=float)

    def sweep(
        self,
        chains: Chains,
        weights: Array,
        betas: Array = UNIT_BETA,
        *,
        update: Update = Update.DRAW,
        keep_means: bool = False,
        ladder: Array | None = None,
        start: BaseDistribution | None = None,
    ) -> None:
        rule: dict[str, Any] = {"update": update, "ladder": ladder, "start": start}
        is_gibbs = update == Update.DRAW and ladder is None and not keep_means
        if is_gibbs and self._in_bits(chains, weights, betas, start):
            return
        if len(self.plan.free):
            self._spread(weights)
        self._sweep(self._run, chains, weights, betas, keep_means, **rule)

    def draw_colour(self, chains: Chains, weights: Array, colour: int) -> Array:
        self._spread(weights, self.plan.colours[colour])
        self._feed(self._run, self._colour_feeds[colour], chains, weights)
        sweeping = partial(self._stages.sweeping, chains, weights, UNIT_BETA, only=colour)
        self._run(sweeping(keep_means=True))
        slots = self._layout.units.slots(self.plan.colours[colour])
        means = chains.cells.swapaxes(0, 1)[slots]
        self._run(sweeping())
        return means.reshape(len(slots), chains.n_packs * chains.width)[:, : chains.count]

    def trace(self, chains: Chains, weights: Array, count: int, thin: int) -> Array:
        if self._feeds:
            return super().trace(chains, weights, count, thin)
        self._spread(weights)
        records = np.empty((count, chains.n_packs, self._layout.ones), chains.values.dtype)
        if not self._in_bits(chains, weights, betas := np.ones(count * thin), records=records):
            self._run(self._stages.sweeping(chains, weights, betas, records=records))
        return chains.unpack(records)

    def draw_from_means(self, source: Chains, target: Chains, weights: Array) -> None:
        self._run(self._stages.drawing_from_means(source, target, weights))

    def score(self, chains: Chains, weights: Array) -> Array:
        vectors = chains.per_chain(np.empty(0), np.float64)
        self._spread(weights)
        self._run(self._stages.scoring(chains, weights, vectors))
        nothing = np.zeros(self._layout.n_rows, bool)
        in_blocks = self._dense.score(weights, chains.matrix, nothing)
        return vectors.view(np.float64)[: chains.count] + in_blocks

    def contrast(
        self, first: Chains, first_sample_weights: Array, second: Chains, sample_weights: Array
    ) -> Array:
        contrast = self._contrast.of(Contrast, self._rest, first, second, self._bonds is not None)
        contrast.share(first_sample_weights, sample_weights)
        in_bonds = self._stages.contrasting_bonds(first, second, contrast)
        self._run(contrast.summing(self._slices.whole_walk), *contrast.finishing, *in_bonds)
        return contrast.result

    def divergence(
        self,
        phases: Phases,
        weights: Array,
        batch: Picked,
        k: int,
        sample_weights: tuple[Array, Array],
    ) -> Array:
        """Launched one by one, its parts would spend half of a small model's step in Python."""
        positive, negative = phases.positive, phases.negative
        has_stages = is_staged(weights.dtype, min(positive.count, negative.count))
        if self._bonds is not None or (self._feeds and not has_stages):
            return super().divergence(phases, weights, batch, k, sample_weights)
        data, pick = _readable(*batch)
        self.can_repeat = data is batch.data
        contrast = self._contrast.of(
            Contrast, self.plan, positive, negative, False, self._slices.count
        )
        contrast.share(*sample_weights)
        with self._blas_held():
            self._step.diverge(self._diverging, pick, phases, data, weights, contrast, k)
        return contrast.result

    def importance(
        self, chains: Chains, weights: Array, betas: Array, start: BaseDistribution
    ) -> Array:
        vectors = chains.per_chain(np.empty(0), np.float64, idle=0)
        log_weights = vectors.view(np.float64)[: chains.count]
        is_all_free = len(self.plan.free) == len(self._layout.units)
        suits_bits = is_all_free and len(self.plan.colours) == 2 and chains.width > 1
        if suits_bits and self._in_bits(chains, weights, betas, start, log_weights=vectors):
            return log_weights
        self._spread(weights)
        weighing = partial(self._stages.weighing, chains, weights, start=start, out=vectors)

        def add_block_scores(beta_change: float) -> None:
            scores = self._dense.score(weights, chains.matrix, self._summed_rows)
            log_weights[:] += beta_change * scores

        if not self._feeds:
            add_block_scores(betas[-1] - betas[0])
            self._run(weighing(betas, moves=True))
            return log_weights
        # The stages are bound once, and see each step's betas as they are written here.
        pair = np.empty(2, np.float32)
        sweeping = partial(self._stages.sweeping, chains, weights, pair[1:], start=start)
        turns = [(self._colour_feeds[-1], weighing(pair, moves=False))]
        turns += [(feeds, sweeping(only=n)) for n, feeds in enumerate(self._colour_feeds[:-1])]
        with self._blas_held():
            for before, beta in pairwise(betas):
                pair[:] = before, beta
                add_block_scores(beta - before)
                for feeds, stage in turns:
                    self._feed(self._run_held, feeds, chains, weights)
                    self._run_held(stage)
        return log_weights

    def cooler(
        self, weights: Array, hot: float, cold: float
    ) -> Callable[[Chains, Iterable[Array], np.random.Generator], None]:
        rounded = round_off(self.plan, self._stages.wiring, weights, hot, cold)
        if rounded is None:
            return super().cooler(weights, hot, cold)
        return partial(annealing.cool, self.threads, rounded)

    def narrowed(self, values: Array) -> Array:
        return self._step.narrow(values)

    def momentum_step(self, *arguments: Any, centres: Centres | None = None) -> None:
        values, velocity, gradient, decay, rate, momentum = arguments
        self._step.move((values, velocity, gradient, decay), rate, momentum, centres)

    def repeat(self, picks: Array, rates: Array) -> None:
        with self._blas_held():
            self._step.repeat(picks, rates)

    def _spread(self, weights: Array, units: Array | None = None) -> None:
        if stages := self._stages.spreading(weights, units):
            self._run(*stages)

    def _run(self, *stages: Stage) -> None:
        with self._blas_held():
            self._run_held(*stages)

    def _run_held(self, *stages: Stage) -> None:
        Script(self.threads, *stages).run()

    def _blas_held(self) -> AbstractContextManager[None]:
        return blas_threads(1) if self._layout.blocks else _NOTHING

    def _feed(self, run: _Run, feeds: list[dense.Feed], chains: Chains, weights: Array) -> None:
        if not feeds:
            return
        if is_staged(weights.dtype, chains.count):
            run(*chains.feeding[id(feeds)].of(partial(feeding, chains=chains), feeds, weights))
        else:
            self._dense.fill_fields(feeds, weights, chains.matrix, chains.outside_matrix)

    def _sweep(
        self, run: _Run, chains: Chains, weights: Array, betas: Array, keep_means: bool, **rule: Any
    ) -> None:
        sweeping: Callable[..., Stage] = partial(self._stages.sweeping, chains, weights, **rule)
        if not self._feeds_change:
            self._feed(run, self._feeds, chains, weights)
            run(sweeping(betas, keep_means=keep_means))
            return
        for step in range(len(betas)):
            for colour, feeds in enumerate(self._colour_feeds):
                self._feed(run, feeds, chains, weights)
                is_last = step == len(betas) - 1 and feeds is self._colour_feeds[-1]
                run(
                    sweeping(betas[step : step + 1], only=colour, keep_means=keep_means and is_last)
                )

    def _diverging(self, pick: Array, phases: Phases, data: Array, *settings: Any) -> list[Stage]:
        """Only the writing is bound anew for rows that are fetched batch by batch."""
        writing = self._slices.writing(phases.positive, phases.units, data, pick, phases.draw)
        forking, first, rest = self._after_writing.of(self._phases, phases, *settings)
        return [*forking, writing.then(first), *rest] if first else [*forking, writing, *rest]

    def _phases(self, phases: Phases, weights: Array, contrast: Contrast, k: int) -> _Bound:
        clamped, positive, negative = phases.clamped, phases.positive, phases.negative
        assert isinstance(clamped, NumbaKernels)
        slices, is_by_team = self._slices, contrast.is_by_team
        if is_by_team and positive.team_size == 2 and should_tally(self.plan, clamped.plan):
            stages, last = slices.tallying(phases, weights, contrast, k)
            finishing = [last]
        else:
            owner, source = (self, negative) if phases.is_persistent else (clamped, positive)
            stages = [
                *clamped._sweeping_to_means(positive, weights, phases.clamped_betas),
                owner._slices.drawing_from_means(source, negative, weights, self.plan.colours[0]),
                *self._sweeping_to_means(negative, weights, np.ones(k)),
                slices.summing(contrast),
            ]
            finishing = contrast.finishing
        forking = slices.forking(positive) + slices.forking(negative)
        if is_by_team and slices.count == 1 and not self._layout.blocks:
            return forking, reduce(Stage.then, stages), finishing
        return forking, None, stages + finishing

    def _sweeping_to_means(self, chains: Chains, weights: Array, betas: Array) -> list[Stage]:
        if not self._feeds:
            return self._slices.sweeping(chains, weights, betas, keep_means=True)
        stages: list[Stage] = []
        self._sweep(lambda *more: stages.extend(more), chains, weights, betas, True)
        return stages

    def _in_bits(
        self, chains: Chains, weights: Array, betas: Array, *more: Any, **out: Any
    ) -> bool:
        """Whether `bit_sweeps` could take this run, and so has."""
        is_plain = weights.dtype == np.float32 and chains.is_held is None
        if not is_plain or len(betas) < bit_sweeps.LEAST_SWEEPS or self._bit_sweeps is None:
            return False
        return self._bit_sweeps.run(chains, weights, betas, *more, **out)

    @cached_property
    def _bit_sweeps(self) -> bit_sweeps.BitSweeps | None:
        suits = bit_sweeps.suits(self.plan)
        return bit_sweeps.BitSweeps(self.plan, self.threads) if suits else None

    @cached_property
    def _slices(self) -> Slices:
        return Slices(self._rest, self._stages)


def _readable(data: Array, pick: Array) -> tuple[Array, Array]:
    """Each type costs a compiled version, which only a large array is worth."""
    is_worth_it = data.dtype in _LARGE_TYPES and not is_small(data)
    if (data.dtype in _USUAL_TYPES or is_worth_it) and data.flags.c_contiguous:
        return data, pick
    return np.ascontiguousarray(data[pick], np.float32), np.arange(len(pick))
