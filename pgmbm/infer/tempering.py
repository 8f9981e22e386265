"""Parallel tempering with a ladder that tunes itself (Syed et al. 2022).

Neighbouring rungs try to swap in alternating even and odd rounds. Chains keep their states and
trade temperatures, so a swap copies nothing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmbm.backends.interface import Kernels
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model

MAX_RUNGS = 128
#: The hottest that Gaussian units are made: their deviations grow tenfold.
GAUSSIAN_BETA = 0.01
_STATE = ("betas", "lanes", "rejections", "ladder_steps")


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
