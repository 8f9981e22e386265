"""Flips of hubs, for the chains of a sparse model of two layers.

A hub's many neighbours come to copy it, and then hold it where it is for thousands of sweeps. Each
pattern of the hubs is then a mode of its own, whose weight drifts unseen. With the last layer
summed out nothing holds a hub of the first, so it is flipped there, by the Metropolis rule.
"""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.interface import BaseDistribution, Kernels
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model

#: A hub has this many times the mean degree of its layer, and only the largest few are flipped.
_DEGREE_RATIO, _MOST_HUBS = 8, 8
#: Means are in float32, and say too little of a neighbour whose odds a flip changes by more nats.
_MOST_CHANGE = 10
#: Annealing flips this often, and a hub's flip costs this much `Plan.cost` for each summed unit.
_STEPS_PER_FLIP, _COST = 16, 100


class _Hub(NamedTuple):
    unit: int
    #: Its neighbours' places in the last layer, and its weights' places in the parameters.
    neighbours: Array
    weights: Array


class Hubs:
    """A model's hubs, and false if it has none that can be flipped.

    Every unit must be free, with two states and a bias, and every other factor must be a pair.
    """

    def __init__(self, model: Model, kernels: Kernels[Any]) -> None:
        units, plan = model.units, kernels.plan
        self._kernels, self._low = kernels, units.low.astype(np.float32)
        self._hubs: list[_Hub] = []
        biased, pairs = (model.factors(order)[0] for order in (1, 2))
        is_plain = len(biased) == len(plan.free) == len(units) == model.n_parameters - len(pairs)
        if not (is_plain and units.is_two_state.all() and len(plan.colours) == 2):
            return
        self._bias, place = np.argsort(biased[:, 0]), np.empty(len(units), int)
        place[plan.summed] = np.arange(len(plan.summed))
        degrees, layer = np.bincount(pairs.ravel(), minlength=len(units)), plan.colours[0]
        widest = layer[np.argsort(-degrees[layer], kind="stable")[:_MOST_HUBS]]
        least = max(1, _DEGREE_RATIO * degrees[layer].mean())
        for unit in widest[degrees[widest] >= least].tolist():
            own, end = np.nonzero(pairs == unit)
            self._hubs.append(_Hub(unit, place[pairs[own, 1 - end]], len(units) + own))

    def __bool__(self) -> bool:
        return bool(self._hubs)

    @property
    def step_cost(self) -> float:
        """Of one step of `importance` for one chain, in units of `Plan.cost`."""
        plan = self._kernels.plan
        return plan.cost + _COST * len(self._hubs) * len(plan.summed) / _STEPS_PER_FLIP

    def importance(
        self,
        chains: Any,
        weights: Array,
        betas: Array,
        start: BaseDistribution,
        rng: np.random.Generator,
    ) -> Array:
        """`Kernels.importance`, with flips along the way."""
        kernels, length = self._kernels, _STEPS_PER_FLIP if self else len(betas)
        logs = kernels.importance(chains, weights, betas[: length + 1], start)
        for first in range(length, len(betas) - 1, length):
            tempered = weights * float(betas[first])
            tempered[self._bias] += (1 - betas[first]) * start.field
            kernels.sweep(chains, tempered, keep_means=True)
            self.flip(chains, tempered, rng)
            logs = logs + kernels.importance(
                chains, weights, betas[first : first + length + 1], start
            )
        return logs

    def flip(self, chains: Any, weights: Array, rng: np.random.Generator) -> None:
        """Offer each hub a flip. The last layer must be at its means, and is drawn about them."""
        slots, layer = self._kernels.read(chains), self._kernels.plan.summed
        units, low = [hub.unit for hub in self._hubs], self._low[layer]
        values, chances = slots[:, units], (slots.take(layer, axis=1) - low) / (1 - low)
        weights = self._kernels.arrays.get(weights)
        for hub, own in zip(self._hubs, values.T, strict=True):
            self._offer(hub, own, chances, weights, rng)
        means = np.hstack([values, low + (1 - low) * chances], dtype=np.float32)
        self._kernels.write(chains, np.r_[units, layer], means, np.arange(len(means)), draw=True)

    def _offer(
        self, hub: _Hub, values: Array, chances: Array, weights: Array, rng: np.random.Generator
    ) -> None:
        """In place: the hub's `values`, and the last layer's (chains, units) `chances` of a 1."""
        span, low = 1 - self._low[hub.unit], self._low[self._kernels.plan.summed]
        own = np.zeros_like(low)
        own[hub.neighbours] = weights[hub.weights]
        if not np.abs(changes := span * own * (1 - low)).max() < _MOST_CHANGE:
            return
        # A flip multiplies a neighbour's odds by 1 + growth, and the sum over its states by `sums`.
        growth, is_up = np.expm1([-changes, changes]), (values < 1).astype(int)
        sums = growth[is_up]
        sums *= chances
        sums += 1
        gains = (2 * is_up - 1) * span * (weights[self._bias[hub.unit]] + own @ low)
        gains += np.log(sums).sum(axis=1)
        flipped = np.flatnonzero(-gains < rng.standard_exponential(len(values)))
        values[flipped] = 1 + self._low[hub.unit] - values[flipped]
        chances[flipped] = 1 - (1 - chances[flipped]) / sums[flipped]
