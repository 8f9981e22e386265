"""Gradient estimators that run chains. They differ only in where the free chains come from."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from pgmbm.backends.interface import Update
from pgmbm.infer.tempering import Tempering, first_betas
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.parameters import with_parameters
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.monte_carlo import MonteCarlo


class ContrastiveDivergence(MonteCarlo):
    """Free chains start at the batch (Hinton 2002)."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._phases = self.phases(self.negative_chains(job.batch_size), is_persistent=False)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        return self.divergence(self._phases, parameters, batch, k, batch.shares)


class MeanDivergence(MonteCarlo):
    """As contrastive divergence, but after the first draw of the hidden units, all take means.

    This follows no likelihood. The weights must then supply the variance that noise would have,
    so they learn to reconstruct.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.negative = self.lasting["negative"] = self.negative_chains(job.batch_size)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        weights = self.clamp(parameters, batch)
        self.clamped.harden(self.positive, self.negative, weights)
        self.free.sweep(self.negative, weights, np.ones(k), update=Update.MEAN)
        return self.subtract(weights, batch, self.negative, batch.shares)


class Persistent(MonteCarlo):
    """Free chains carry on from the last step (Tieleman 2008)."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        count = job.options.chains or job.batch_size
        self._phases = self.phases(self.chains_at_data(count), is_persistent=True)
        self._shares = np.full(count, 1 / count)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        shares = self._shares * batch.shares.sum()
        return self.divergence(self._phases, parameters, batch, k, shares)


class Tempered(MonteCarlo):
    """Persistent chains on ladders of temperatures (Desjardins et al. 2010)."""

    LADDERS, _STEPS_PER_TUNING = 32, 100

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        given = job.options.temperatures or 10
        self._tunes = isinstance(given, int)
        if isinstance(given, int):
            betas = first_betas(job.model, given)
        else:
            betas = np.sort(1 / np.array(given, float))
        ladders = job.options.chains or self.LADDERS
        chains = self.lasting["negative"] = self.chains_at_data(ladders * len(betas))
        self._tempering = Tempering(self.free, chains, betas, ladders, job.rng)

    def state(self) -> dict[str, Array]:
        return super().state() | self._tempering.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._tempering.restore(state)

    def sweeps_per_step(self) -> float:
        return 5 * super().sweeps_per_step()

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        weights = self.clamp(parameters, batch)
        tempering = self._tempering
        if self._tunes and tempering.n_steps >= self._STEPS_PER_TUNING:
            tempering.tune()
        tempering.advance(weights, k)
        shares = np.zeros(tempering.lanes.size)
        shares[tempering.coldest] = batch.shares.sum() / len(tempering.coldest)
        return self.subtract(weights, batch, tempering.chains, shares, softened=False)


class Annealed(MonteCarlo):
    """Both phases are annealed afresh for every row, then measured over k sweeps.

    This is the Boltzmann machine's original rule, and the baseline of Farguell et al.
    """

    def __init__(self, job: Job) -> None:
        given = job.options.temperatures or 20
        if isinstance(given, int):
            # Chains lag behind a falling temperature, so they then rest at 1 for as long again.
            given = [*np.geomspace(10, 1, given).tolist(), *[1.0] * given]
        self._betas = np.sort(1 / np.array(given, float))
        super().__init__(job)
        self._negative = self.lasting["negative"] = self.negative_chains(job.batch_size)
        self._sampled = [(self.free, self._negative)]
        if not self.clamped.plan.is_closed_form:
            self.clamped_betas = self._betas
            self._sampled.append((self.clamped, self.positive))

    def sweeps_per_step(self) -> float:
        return len(self._betas) + 3 * super().sweeps_per_step()

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        weights = self.clamp(parameters, batch)
        self.clamped.harden(self.positive, self._negative, weights)
        self.free.sweep(self._negative, weights, self._betas, soften=True)
        total = self.subtract(weights, batch, self._negative, batch.shares).astype(float)
        for _ in range(k - 1):
            for kernels, chains in self._sampled:
                kernels.harden(chains, chains, weights)
                kernels.sweep(chains, weights, soften=True)
            total += self.subtract(weights, batch, self._negative, batch.shares)
        return total / k


@runtime_checkable
class _Adaptive(Protocol):
    """A source that learns from its own samples."""

    _memory: Array


class Outside(MonteCarlo):
    """Free states come from a `Source`, such as annealing hardware."""

    def state(self) -> dict[str, Array]:
        state = super().state()
        if isinstance(source := self.job.options.method, _Adaptive):
            state["source"] = source._memory
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        if isinstance(source := self.job.options.method, _Adaptive):
            source._memory = state["source"]

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array:
        weights = self.clamp(parameters, batch)
        job, source = self.job, self.job.options.method
        assert callable(source)
        if len(job.model.units.inputs):
            raise InvalidValueError("an outside sampler cannot train a model with input units")
        states, shares = source(with_parameters(job.model, self.arrays.get(parameters)), job.rng)
        states, _ = full_states(job.model.units, states)
        negative = self.negative_chains(len(states))
        self.free.write(negative, np.arange(job.model.n_units), states, np.arange(len(states)))
        shares = np.asarray(shares, float) * batch.shares.sum()
        return self.subtract(weights, batch, negative, shares, softened=False)
