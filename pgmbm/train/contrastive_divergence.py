"""Contrastive divergence and its variants, which differ in where the free chains start."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pgmbm.backends.interface import Phases, Update
from pgmbm.infer.tempering import Tempering, first_betas
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.parameters import parameters
from pgmbm.train.hubs import Hubs
from pgmbm.train.jumps import Jumps, can_jump
from pgmbm.train.monte_carlo import MonteCarlo
from pgmbm.train.objective import Batch, Gradient, Job, Schedule

if TYPE_CHECKING:
    from pgmbm.train.options import Training


@dataclass(eq=False, kw_only=True)
class CD(MonteCarlo):
    """Free chains start at the batch, and take k sweeps (Hinton 2002).

    Both phases are one call of the backend, `Kernels.divergence`, so that it can fuse them.
    """

    MAX_REPEATS: ClassVar[int] = 100
    k: Schedule

    def start(self, job: Job) -> None:
        super().start(job)
        negative, is_persistent = self._free_chains(), "negative" in self.persistent
        source = job.model.units.observed, job.options.binarize == "sample"
        keeps_means = job.options.follows_means or "positive" in self.persistent
        chains = self.positive, negative, is_persistent, keeps_means
        self._phases = Phases(self.clamped, *source, self.clamped_betas, *chains)

    def _free_chains(self) -> Any:
        self._n_chains = self.job.batch_size
        return self.negative_chains(self._n_chains)

    def _chain_weights(self, batch: Batch) -> Array:
        return batch.weights

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        weights, rows = self.free.narrowed(parameters), self.rows_for(self.positive, batch.indices)
        both = batch.weights, self._chain_weights(batch)
        vector = self.free.divergence(self._phases, weights, rows, k, both)
        self._weights = weights
        return self.finished(vector, weights, batch, at_means=True)

    def repeats_allowed(self, k: int) -> int:
        """Few enough for progress to show and Ctrl-C to be heard. A step costs about 4k sweeps."""
        if self.rows_in_place is None or len(self.incomplete) or not self.free.can_repeat:
            return 0
        sweeps = self.free.sweeps_per_burst(max(self.job.batch_size, self._n_chains))
        return min(self.MAX_REPEATS, int(sweeps / (4 * k)))

    def repeat(self, batches: list[Batch], rates: Array) -> None:
        self.free.repeat(np.stack([batch.indices for batch in batches]), rates)


@dataclass(eq=False, kw_only=True)
class PCD(CD):
    """Free chains carry on from the last step (Tieleman 2008). By default there is one a row."""

    chains: int | None = None

    def _free_chains(self) -> Any:
        self._n_chains = self.chains or self.job.batch_size
        return _persistent_chains(self, self._n_chains)

    def _chain_weights(self, batch: Batch) -> Array:
        return np.full(self._n_chains, 1 / self._n_chains * batch.weights.sum())


@dataclass(eq=False, kw_only=True)
class JumpingPCD(PCD):
    """The default's gradient: PCD whose chains also move as in `jumps.py` and `hubs.py`.

    With input units no chain can outlive its batch, and it is CD.
    """

    recovers: ClassVar = True
    #: A flip of the hubs costs as much as a step, so a longer run spreads about this many.
    FLIPS: ClassVar[int] = 4000
    k: Schedule = 1

    def start(self, job: Job) -> None:
        super().start(job)
        self._hubs, self._jumps = Hubs(job.model, self.free), None
        if can_jump(self.free.plan):
            self._jumps = Jumps(self.free, self._n_chains, job.rng)
            self._phases = self._phases._replace(keeps_means=True)

    def _free_chains(self) -> Any:
        if not len(self.job.model.units.inputs):
            return super()._free_chains()
        if self.chains:
            raise InvalidValueError("chains has no effect with input units: each row has its own")
        return CD._free_chains(self)

    def _chain_weights(self, batch: Batch) -> Array:
        return super()._chain_weights(batch) if self._phases.is_persistent else batch.weights

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        gradient = super().gradient(parameters, batch, k)
        if self._hubs and self.job.rng.random() * self.job.n_steps < self.FLIPS:
            self._hubs.flip(self._phases.negative, self._weights, self.job.rng)
        if self._jumps:
            self._jumps.jump(
                self._phases.negative, self._weights, self.positive, len(batch.indices)
            )
        return gradient

    def repeats_allowed(self, k: int) -> int:
        return 0 if self._hubs or self._jumps else super().repeats_allowed(k)

    def refresh(self, states: Array) -> None:
        units, chains = self.job.model.units, self._phases.negative
        self.free.draw_from_means(chains, chains, self._weights)
        own = units.values_from_slots(self.free.read(chains)).astype(np.float32)
        own[self.job.rng.permutation(len(own))[: len(states)]] = states
        self.free.write(chains, np.arange(len(units)), own, np.arange(len(own)))

    def state(self) -> dict[str, Array]:
        return super().state() | (self._jumps.state() if self._jumps else {})

    def restore(self, state: dict[str, Array]) -> None:
        super().restore(state)
        if self._jumps:
            self._jumps.restore(state)


@dataclass(eq=False, kw_only=True)
class MeanCD(MonteCarlo):
    """As CD, but after the first draw of the hidden units, all units take their means.

    This follows no likelihood. The weights must then supply the variance that noise would have,
    so they learn to reconstruct.
    """

    follows_likelihood: ClassVar = False
    k: Schedule

    def conflict(self, options: "Training") -> str | None:
        reason = "mean_cd leaves out the noise, so it cannot learn sigma"
        return reason if options.sigma == "learn" else None

    def start(self, job: Job) -> None:
        super().start(job)
        self._negative = self.negative_chains(job.batch_size)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        weights = self.clamp(self.positive, parameters, batch.indices, keep_means=True)
        self.clamped.draw_from_means(self.positive, self._negative, weights)
        self.free.sweep(self._negative, weights, np.ones(k), update=Update.MEAN)
        return self.contrast(weights, batch, self._negative, batch.weights, at_means=True)


@dataclass(eq=False, kw_only=True)
class TemperedPCD(MonteCarlo):
    """PCD with parallel tempering (Desjardins et al. 2010). `chains` counts the ladders."""

    STEPS_PER_TUNING: ClassVar[int] = 100
    k: Schedule
    chains: int = 32
    #: A count of temperatures that space themselves, or a list that stays as it is.
    temperatures: int | list[float] = 10

    def start(self, job: Job) -> None:
        super().start(job)
        if isinstance(self.temperatures, int):
            betas = first_betas(job.model, self.temperatures)
        else:
            betas = np.sort(1 / np.array(self.temperatures, float))
        chains = _persistent_chains(self, self.chains * len(betas))
        self._tempering = Tempering(self.free, chains, betas, self.chains, job.rng)

    def sweeps_per_step(self) -> float:
        return 5 * super().sweeps_per_step()

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        weights = self.clamp(self.positive, parameters, batch.indices, keep_means=True)
        tempering = self._tempering
        if isinstance(self.temperatures, int) and tempering.n_steps >= self.STEPS_PER_TUNING:
            tempering.tune()
        tempering.advance(weights, k)
        chain_weights = np.zeros(tempering.lanes.size)
        chain_weights[tempering.coldest] = batch.weights.sum() / len(tempering.coldest)
        return self.contrast(weights, batch, tempering.chains, chain_weights, at_means=False)

    def state(self) -> dict[str, Array]:
        return super().state() | self._tempering.state()

    def restore(self, state: dict[str, Array]) -> None:
        super().restore(state)
        self._tempering.restore(state)


def _persistent_chains(objective: MonteCarlo, count: int) -> Any:
    """Free chains that start at random rows, and outlive a batch."""
    job = objective.job
    if len(job.model.units.inputs):
        raise InvalidValueError(
            "persistent chains cannot follow input units from batch to batch; "
            "leave out method, or use 'cd', 'annealing' or 'exact'"
        )
    chains = objective.negative_chains(count)
    objective.persistent.add("negative")
    indices = job.rng.integers(len(job.rows), size=count)
    objective.clamp(chains, parameters(job.model), indices, keep_means=False)
    if len(objective.incomplete):  # free the cells that `clamp` held
        objective.clamped.hold(chains, np.zeros((0, job.model.n_units), bool))
    return chains
