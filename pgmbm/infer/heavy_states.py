"""The few states that hold nearly all the weight, listed and summed exactly.

Given the other units, those of the largest colour are independent and have a closed sum. If the
others are few, or nearly frozen, then some thousands of their states hold nearly all of Z. Those
are the models that anneal worst: chains freeze early, and in the wrong proportions. So the list
grows from many seeds, each time by the neighbours of its heaviest states. Its total is a lower
bound on Z, and `strata.py` leaves only the states outside it to AIS.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from pgmbm.infer.row_modes import bounds_given
from pgmbm.infer.sampler import Sampler, neutral_start
from pgmbm.ir.arguments import Array

#: The most states that are scored, and the most slots and parameters that they may read in all.
_MOST_STATES, _MOST_CELLS, _MOST_WORK = 2**16, 2**25, 2**30
#: The list is done when the states whose neighbours are untried hold this share of its weight.
#: It is small because the way to another heavy state leads through light ones.
_UNTRIED = 1e-6
_ROUNDS = 64


class HeavyStates:
    """A list, empty at first, for a sampler that has no clamped unit."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, units = sampler, sampler.units
        self._kept = np.setdiff1d(np.arange(len(units)), max(sampler.plan.colours, key=len))
        self._own = units.take(self._kept)
        #: A state's key is its numbers times these, modulo 2^64.
        self._salt = np.random.default_rng(0).integers(2**63, size=len(self._kept))
        self._numbers = np.empty((0, len(self._kept)), np.int32)
        self._keys, self._log_weights = np.empty(0, np.int64), np.empty(0)

    @property
    def log_weight(self) -> float:
        return float(logsumexp(self._log_weights))

    def is_promising(self, slots: Array) -> bool:
        """Whether independent chains met the same states, as they do only where few matter."""
        if self._own.is_real.any():
            return False
        keys = self._numbers_of(slots) @ self._salt
        return len(np.unique(keys)) < 0.9 * len(keys)

    def grow(self, seeds: Array) -> None:
        """From these (states, slots) values, best first."""
        model, n_states = self._sampler.model, self._own.n_states
        given = Sampler(self._sampler.query, self._kept, 0, 0, like=self._sampler)
        most = min(_MOST_STATES, _MOST_CELLS // model.units.n_slots)
        most = min(most, _MOST_WORK // max(1, model.n_parameters))
        # Each move adds a step to one unit's number.
        unit, step = np.nonzero(np.arange(1, n_states.max()) < n_states[:, None])
        batch = most // (_ROUNDS * max(1, len(unit)))
        self._add(given, self._numbers_of(seeds))
        is_tried = np.zeros(0, bool)
        while batch and len(self._keys) < most and self.log_weight > -np.inf:
            is_tried = np.pad(is_tried, (0, len(self._keys) - len(is_tried)))
            untried = softmax(self._log_weights) * ~is_tried
            if untried.sum() < _UNTRIED:
                break
            best = np.argsort(-untried, kind="stable")[: min(batch, np.count_nonzero(untried))]
            is_tried[best] = True
            moved, moves = self._numbers[best, None].repeat(len(unit), axis=1), np.arange(len(unit))
            moved[:, moves, unit] = (moved[:, moves, unit] + step + 1) % n_states[unit]
            self._add(given, np.concatenate(moved))

    def _add(self, given: Sampler, numbers: Array) -> None:
        keys, first = np.unique(numbers @ self._salt, return_index=True)
        is_new = ~np.isin(keys, self._keys)
        if not is_new.any():
            return
        numbers = numbers[first[is_new]]
        # Mean field is exact on independent units, so its bound is their sum.
        sums = bounds_given(given, self._own.values_from_numbers(numbers), np.empty(0))[:, 0]
        self._numbers = np.vstack([self._numbers, numbers])
        self._keys = np.append(self._keys, keys[is_new])
        self._log_weights = np.append(self._log_weights, np.fmax(sums, -np.inf))

    def _numbers_of(self, slots: Array) -> Array:
        values = self._own.values_from_slots(slots[:, self._sampler.units.slots(self._kept)])
        return self._own.state_numbers(values).astype(np.int32)

    def claim(self, slots: Array) -> Array:
        """As `Region.claim`. No region is nearer to a state on the list."""
        keys = self._keys[self._log_weights > -np.inf]
        return np.where(np.isin(self._numbers_of(slots) @ self._salt, keys), np.inf, -np.inf)

    def draw(self, count: int) -> Array:
        """(count, slots) independent samples of the model, given that they are on the list."""
        query = self._sampler.query
        given = Sampler(query, self._kept, 0, 0, like=self._sampler)
        numbers = query.rng.choice(self._numbers, count, p=softmax(self._log_weights))
        rows = self._own.values_from_numbers(numbers)
        chains = given.chains_from(neutral_start(given.units), rows, 1)
        given.sweep(chains, count, given.weights, np.ones(1))
        return given.kernels.read(chains)
