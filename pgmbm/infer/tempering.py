"""Parallel tempering with a ladder that tunes itself (Syed et al. 2022).

Neighbouring rungs try to swap in alternating even and odd rounds. Chains keep their states and
trade temperatures, so a swap copies nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.backends.interface import Kernels, kernel_weights
from pgmbm.infer.mcmc import Job, MarkovChain, Record, new_chains, replace_forbidden
from pgmbm.infer.sampler import GAUSSIAN_BETA, Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model

MAX_RUNGS = 128
_STATE = ("betas", "lanes", "rejections", "ladder_steps")


@dataclass(frozen=True)
class ParallelTempering(MarkovChain):
    """Each of its `chains` is a ladder of temperatures, whose coldest rung gives the draws."""

    name = "tempering"
    replicas, most_chains = 16, 32

    def run(self, sampler: Sampler, job: Job, record: Record) -> dict[str, float]:
        """The burn-in tunes the ladder in rounds that double in length; then it is held fixed."""
        query, kernels, (rows, each, burn_in, thin, _) = sampler.query, sampler.kernels, job
        # No gain elsewhere can pay this penalty, so the coldest rung keeps the hard constraints.
        weights = kernel_weights(query.parameters, 40 + 2 * sampler.sizes.sum())
        chains = new_chains(sampler, job, self.replicas)
        betas = first_betas(query.model, self.replicas)
        tempering = Tempering(kernels, chains, betas, len(rows) * each, query.rng)
        for share in (128, 128, 64, 32, 16, 8, 4):
            if burn_in >= share:
                tempering.advance(weights, burn_in // share)
                tempering = tempering.resized()
        tempering.advance(weights, burn_in // 4)
        shape = (len(rows), each, len(tempering.betas))
        diagnostics = replace_forbidden(sampler, tempering.chains, shape)
        tempering.advance(weights, burn_in // 4)
        n_mended = 0
        for _ in range(record.count):
            tempering.advance(weights, thin)
            is_allowed = sampler.are_allowed(tempering.chains, tempering.lanes.size)
            if not is_allowed[tempering.coldest].all():
                # The ladder is then too coarse to be in equilibrium, and is reported as stuck.
                replace_forbidden(sampler, tempering.chains, shape)
                n_mended += 1
            record.add(kernels.read(tempering.chains)[None, tempering.coldest].astype(np.float32))
        swap_rate = 0.0 if n_mended else 1 - float(tempering.rejection_rates.max())
        return {"rungs": len(tempering.betas), "swap_rate": swap_rate, **diagnostics}

    def faults(
        self, series: Array, each: int, has_mixed: bool, diagnostics: dict[str, float]
    ) -> list[str]:
        is_stuck = diagnostics["swap_rate"] < 0.02
        return ["some temperatures hardly swap, so the chains may be stuck"] if is_stuck else []


def first_betas(model: Model, count: int) -> Array:
    """A ladder to tune from. It starts at 0, unless Gaussian units need a finite variance."""
    if len(model.units.gaussians):
        return np.geomspace(GAUSSIAN_BETA, 1, count)
    return np.linspace(0, 1, count) ** 2


class Tempering:
    """Independent ladders over one set of chains, which must number ladders x len(betas)."""

    def __init__(
        self,
        kernels: Kernels[Any],
        chains: Any,
        betas: Array,
        ladders: int,
        rng: np.random.Generator,
    ) -> None:
        self.kernels, self.chains, self.betas, self._rng = kernels, chains, betas, rng
        #: (ladders, rungs): which chain stands on each rung, from the hottest.
        self.lanes = np.arange(ladders * len(betas)).reshape(ladders, len(betas))
        self.n_steps = 0
        self._rejections = np.zeros(len(betas) - 1)

    @property
    def coldest(self) -> Array:
        return self.lanes[:, -1]

    @property
    def rejection_rates(self) -> Array:
        """Of swaps between each pair of neighbouring rungs, since the last tuning."""
        return self._rejections / max(1, self.n_steps)

    def state(self) -> dict[str, Array]:
        """The ladders, without their chains."""
        parts = (self.betas, self.lanes, self._rejections, self.n_steps)
        return {name: np.array(part) for name, part in zip(_STATE, parts, strict=True)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.betas, self.lanes, self._rejections, n_steps = (state[name].copy() for name in _STATE)
        self.n_steps = int(n_steps)

    def advance(self, weights: Array, steps: int) -> None:
        """Each step is a sweep of every chain and a round of swaps."""
        lanes, ladder = self.lanes, np.empty(self.lanes.size)
        weights = self.kernels.arrays.put(weights)
        for _ in range(steps):
            ladder[lanes] = self.betas
            self.kernels.sweep(self.chains, weights, ladder=ladder)
            scores = self.kernels.score(self.chains, weights)[lanes]
            accept = np.exp(np.minimum(0, -np.diff(self.betas) * np.diff(scores)))
            self._rejections += 1 - accept.mean(axis=0)
            turn = self.n_steps % 2
            swaps = self._rng.random(accept[:, turn::2].shape) < accept[:, turn::2]
            hotter, colder = lanes[:, turn:-1:2], lanes[:, turn + 1 :: 2]
            hotter[swaps], colder[swaps] = colder[swaps], hotter[swaps]
            self.n_steps += 1

    def tune(self) -> None:
        """Space the rungs so that all swaps are rejected equally often."""
        self.betas = self._even_betas(len(self.betas))
        self.n_steps, self._rejections = 0, np.zeros_like(self._rejections)

    def resized(self) -> "Tempering":
        """Tuned ladders with enough rungs for about half of all swaps to succeed."""
        count = int(np.clip(np.ceil(2 * self.rejection_rates.sum()) + 2, 4, MAX_RUNGS))
        betas = self._even_betas(count)
        nearest = np.abs(betas[:, None] - self.betas).argmin(axis=1)
        units = self.kernels.plan.layout.units
        states = units.values_from_slots(self.kernels.read(self.chains))
        pick = self.lanes[:, nearest].ravel()
        chains = self.kernels.chains(len(pick), self._rng)
        self.kernels.write(chains, np.arange(len(units)), states, pick)
        if (is_held := self.kernels.held(self.chains)) is not None:
            self.kernels.hold(chains, is_held[pick])
        return Tempering(self.kernels, chains, betas, len(self.lanes), self._rng)

    def _even_betas(self, count: int) -> Array:
        barrier = np.append(0, np.cumsum(self.rejection_rates + 1e-3))
        return np.interp(np.linspace(0, barrier[-1], count), barrier, self.betas)
