"""The CUDA backend. It gives each call to the fastest of three sets of kernels that can take it.

All three make the same draws, so they differ only in rounding.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pgmbm.backends.cuda import device
from pgmbm.backends.cuda.general import Chains, Structure, Sweeper
from pgmbm.backends.cuda.packed import Bits, Packed, can_pack
from pgmbm.backends.cuda.two_layers import Momentum, TwoLayers, are_two_layers, fit_tiles
from pgmbm.backends.interface import (
    SWEEPS_PER_LOOK,
    UNIT_BETA,
    BaseDistribution,
    Kernels,
    Phases,
    Picked,
    Update,
    momentum_step,
)
from pgmbm.backends.remembering import LastResult
from pgmbm.ir.arguments import Array
from pgmbm.lower.plan import Plan

#: Fewer sweeps would not repay packing the chains into bits.
_WORTH_PACKING = 4
#: Few packed chains keep few processors busy, which pays unless a colour costs more than this.
_FEW_CHAINS, _SMALL_COLOUR = 64, 3e4
#: Up to so many weights in dense blocks, the kernels on bits take them link by link. That is
#: sooner done than the launches between cuBLAS's products.
_MOST_LINKED = 2**21
#: Roughly the seconds that a colour takes however small it is, and that a unit of `Plan.cost` does.
_COLOUR_SECONDS, _COST_SECONDS = 3e-6, 3e-13
_BURST_SECONDS = 0.2
#: Enough to fill a card. Cuts do not depend on the executor, so neither do results.
_PIECE_CHAINS = 2**14

_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")


def _within_memory(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """For methods in which CuPy makes temporaries."""

    @wraps(function)
    def checked(*given: _Given.args, **named: _Given.kwargs) -> _Result:
        with device.current().within_memory():
            return function(*given, **named)

    return checked


class CudaKernels(Kernels[Chains]):
    name = "cuda"
    most_cells = 2**27
    arrays: device.Device

    def __init__(
        self, plan: Plan, threads: int | None = None, structure: Structure | None = None
    ) -> None:
        super().__init__(plan, threads)
        self.arrays, self._layout = device.current(), plan.layout
        self._structure = structure or Structure(self.arrays, plan)
        self._can_link = sum(math.prod(b.shape) for b in self._layout.blocks) <= _MOST_LINKED
        self._can_pack = self._can_link and can_pack(plan, self.arrays.most_shared)
        self._written, self._binary = LastResult[Array](), LastResult[bool]()
        self._two_layers = LastResult[TwoLayers | None]()
        #: The last fused `divergence`, and the last `momentum_step`, for `repeat`.
        self._diverging: tuple[TwoLayers, Array, int, tuple[Array, Array], Array] | None = None
        self._momentum: Momentum | None = None

    def for_fewer(self, plan: Plan) -> "CudaKernels":
        return CudaKernels(plan, self.threads, self._structure)

    def sweeps_per_burst(self, chains: int) -> float:
        return _BURST_SECONDS / self._sweep_seconds(chains)

    def piece_size(self, count: int, slots: int | None) -> float:
        return _PIECE_CHAINS

    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        return Chains(self.arrays, self._layout, count, int(rng.integers(2**63)))

    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        on_card = self._written.of(self.arrays.records, units)
        self._structure.write(chains, on_card, self._picked(data, pick), draw)

    @_within_memory
    def hold(self, chains: Chains, is_held: Array) -> None:
        chains.is_held, chains.held = is_held, None
        if len(is_held):
            chains.held = self.arrays.zeros((is_held.shape[1], 4 * chains.quads), bool)
            chains.held[:, : len(is_held)] = self.arrays.put(is_held).T

    def held(self, chains: Chains) -> Array | None:
        return None if chains.is_held is None else self.arrays.get(chains.is_held)

    def dump(self, chains: Chains) -> Array:
        return self.arrays.get(chains.values[:, : chains.count].T)

    def streams(self, chains: Chains) -> Array:
        return np.array([chains.key, chains.tick], np.uint64)

    def load(self, chains: Chains, values: Array | None, streams: Array | None) -> None:
        if values is not None:
            chains.values[:, : chains.count] = self.arrays.put(values).T
        if streams is not None:
            chains.key, chains.tick = streams.tolist()

    def read(self, chains: Chains) -> Array:
        return self.arrays.get(self._slots(chains))

    @_within_memory
    def total(self, chains: Chains, sample_weights: Array) -> Array:
        values = chains.values[: self._layout.ones, : len(sample_weights)]
        weighted = values * self.arrays.constant(sample_weights, np.float32)
        return self.arrays.get(weighted.sum(axis=1, dtype=float))

    @_within_memory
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
        weights, bits = self.arrays.put(weights), None
        is_plain = update in (Update.DRAW, Update.METROPOLIS) and ladder is None and not keep_means
        if is_plain and self._may_pack(chains, weights, len(betas)):
            bits = self._packed.pack(chains, weights, start)
        if bits is None:
            self._sweeper.sweep(chains, weights, betas, update, keep_means, ladder, start)
        else:
            bits.sweep(betas, update)
        # Launches return at once. Waiting for long ones keeps clocks true and lets Ctrl-C in.
        if len(betas) * self._sweep_seconds(chains.count) > _BURST_SECONDS / 20:
            self.arrays.wait()

    @_within_memory
    def draw_colour(self, chains: Chains, weights: Array, colour: int) -> Array:
        sweep = partial(self._sweeper.sweep, chains, self.arrays.put(weights), UNIT_BETA)
        sweep(keep_means=True, only=colour)
        slots = self.arrays.put(self._layout.units.slots(self.plan.colours[colour]))
        means = self.arrays.get(chains.values[slots])
        sweep(only=colour)
        return means[:, : chains.count]

    @_within_memory
    def trace(self, chains: Chains, weights: Array, count: int, thin: int) -> Array:
        weights = self.arrays.put(weights)
        records = self.arrays.empty((count, chains.count, self._layout.ones), np.float32)
        for number in range(count):
            self.sweep(chains, weights, np.ones(thin))
            records[number] = self._slots(chains)
        return self.arrays.get(records)

    def draw_from_means(self, source: Chains, target: Chains, weights: Array) -> None:
        if source is not target:
            target.values[:] = source.values
        units, structure = self._summed, self._structure
        given = target.struct(1), structure.sites, units, len(units), self.arrays.put(weights)
        structure.kernel("sweeps.cu", "draw_from_means", weights.dtype).over(
            len(units) * target.quads, *given
        )

    @_within_memory
    def score(self, chains: Chains, weights: Array) -> Array:
        scores = self._structure.score(chains, self.arrays.put(weights))
        return self.arrays.get(scores)[: chains.count]

    @_within_memory
    def contrast(
        self, first: Chains, first_sample_weights: Array, second: Chains, sample_weights: Array
    ) -> Array:
        return self._structure.contrast(first, first_sample_weights, second, sample_weights)

    @_within_memory
    def importance(
        self, chains: Chains, weights: Array, betas: Array, start: BaseDistribution
    ) -> Array:
        weights, bits = self.arrays.put(weights), None
        if self._may_pack(chains, weights, len(betas) - 1):
            bits = self._packed_for_weighing.pack(chains, weights, start)
        if bits is None:
            log_weights = self._sweeper.importance(chains, weights, betas, start)
        else:
            log_weights = bits.importance(betas)
        return self.arrays.get(log_weights)[: chains.count]

    def cooler(
        self, weights: Array, hot: float, cold: float
    ) -> Callable[[Chains, Iterable[Array], np.random.Generator], None]:
        return partial(self._cool, self.arrays.put(weights))

    @_within_memory
    def _cool(
        self, weights: Array, chains: Chains, runs: Iterable[Array], rng: np.random.Generator
    ) -> None:
        bits: Bits | None = None
        if self._may_pack(chains, weights, _WORTH_PACKING):
            bits = self._packed.pack(chains, weights, None)
        if bits is not None:
            bits.cool(runs)
            return
        best, records = chains.values.copy(), self._structure.score(chains, weights)
        for betas in runs:
            for first in range(0, len(betas), SWEEPS_PER_LOOK):
                some = betas[first : first + SWEEPS_PER_LOOK]
                self._sweeper.sweep(chains, weights, some, Update.METROPOLIS)
                scores = self._structure.score(chains, weights)
                np.copyto(best, chains.values, where=scores > records)
                records = np.maximum(records, scores)
            self.arrays.wait()
        chains.values = best

    @_within_memory
    def divergence(
        self,
        phases: Phases,
        weights: Array,
        batch: Picked,
        k: int,
        sample_weights: tuple[Array, Array],
    ) -> Array:
        weights, layers = self.arrays.put(weights), self._two_layers.of(self._fused, phases)
        self._diverging, self.can_repeat = None, False
        if (
            layers is None
            or phases.positive.held is not None
            or any(some.min() != some.max() for some in sample_weights)
            or not (phases.draw or self._binary.of(self._is_binary, batch.data))
        ):
            return super().divergence(phases, weights, batch, k, sample_weights)
        gradient = self.arrays.empty(len(weights), np.float32)
        layers.run(self._picked(*batch), k, sample_weights, gradient, weights)
        self._diverging, self.can_repeat = (layers, batch.data, k, sample_weights, gradient), True
        return gradient

    def narrowed(self, values: Array) -> Array:
        return super().narrowed(self.arrays.put(values))

    def momentum_step(self, values: Array, *arguments: Any) -> None:
        velocity, gradient, decay, rate, momentum = arguments
        if (velocity.dtype, gradient.dtype) != (np.float32, np.float32):
            momentum_step(values, *arguments)
            return
        self._momentum = Momentum(values, velocity, decay, float(rate), float(momentum))
        given = values, velocity, gradient, decay, len(values), *self._momentum[3:]
        self.arrays.kernel("vectors.cu", "move").over(len(values), *given)

    def repeat(self, picks: Array, rates: Array) -> None:
        assert self._diverging is not None
        assert self._momentum is not None
        layers, data, k, sample_weights, gradient = self._diverging
        firsts = np.flatnonzero(np.diff(rates, prepend=np.nan) != 0)
        for some, rate in zip(np.split(picks, firsts[1:]), rates[firsts].tolist(), strict=True):
            momentum = self._momentum._replace(rate=rate)
            layers.run(self._picked(data, some.ravel()), k, sample_weights, gradient, momentum)

    def _sweep_seconds(self, chains: int) -> float:
        return _COLOUR_SECONDS * len(self.plan.colours) + _COST_SECONDS * chains * self.plan.cost

    def _slots(self, chains: Chains) -> Array:
        return chains.values[: self._layout.ones, : chains.count].T

    @_within_memory
    def _picked(self, data: Array, pick: Array) -> Array:
        """Rows on the host are picked there, so that only they travel."""
        if isinstance(data, np.ndarray):
            return self.arrays.put(data[pick].astype(np.float32, copy=False))
        return data[self.arrays.put(pick)].astype(np.float32, order="C", copy=False)

    def _is_binary(self, data: Array) -> bool:
        step = max(1, 2**26 // data.shape[1])
        parts = (data[first : first + step] for first in range(0, len(data), step))
        return all(bool(((part == 0) | (part == 1)).all()) for part in parts)

    def _may_pack(self, chains: Chains, weights: Array, n_sweeps: int) -> bool:
        is_free = chains.held is None and weights.dtype == np.float32
        is_small = self.plan.cost <= _SMALL_COLOUR * len(self.plan.colours)
        pays = chains.count >= _FEW_CHAINS or is_small or bool(self._layout.blocks)
        return self._can_pack and is_free and pays and n_sweeps >= _WORTH_PACKING

    def _fused(self, phases: Phases) -> TwoLayers | None:
        can_fuse = self._can_link and are_two_layers(self.plan, phases)
        if can_fuse and fit_tiles(self._linked[0], self.plan.summed):
            return TwoLayers(*self._linked, phases)
        return None

    @cached_property
    def _linked(self) -> tuple[Structure, Plan]:
        structure = self._structure.without_blocks if self._layout.blocks else self._structure
        return structure, Plan(structure.layout, self.plan.colours)

    @cached_property
    def _sweeper(self) -> Sweeper:
        return Sweeper(self._structure, self.plan)

    @cached_property
    def _packed(self) -> Packed:
        structure, plan = self._linked
        return Packed(structure, plan, plan.layout.terms, plan.free[:0])

    @cached_property
    def _packed_for_weighing(self) -> Packed:
        structure, plan = self._linked
        unsummed = plan.free[: len(plan.free) - len(plan.summed)]
        return Packed(structure, plan, plan.unsummed_terms, unsummed)

    @cached_property
    def _summed(self) -> Array:
        return self.arrays.records(self.plan.summed)
