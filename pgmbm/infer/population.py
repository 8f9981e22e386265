"""Chains in equilibrium across modes: the last states of stratified AIS, resampled by weight.

Gibbs sweeps from there keep the distribution, whether or not they cross between modes. Chains come
in independent groups, each with its own estimate of Z, and errors come from the groups' spread.
"""

from collections.abc import Callable, Iterator

import numpy as np

from pgmbm.infer.strata import Strata
from pgmbm.ir.arguments import Array

_GROUPS = 32
#: The sweeps of all chains together in one measurement, and the most values that chains may hold.
_SWEEPS, _MOST_CELLS = 2**16, 2**24


class Population:
    def __init__(self, strata: Strata, stop: int = 0, least: int = 512, groups: int = _GROUPS):
        """At one stop of the strata, with `least` chains or more if memory allows."""
        sampler, tally, rng = strata.sampler, strata.tally(stop), strata.sampler.query.rng
        self._sampler, self._symmetry, self._beta = sampler, strata.symmetry, strata.stops[stop]
        runs = [(run, own) for run, own in zip(strata.runs, tally.shares, strict=True) if own.any()]
        groups = min(groups, *(run.chains for run, _ in runs))
        wanted = min(
            max(least, 2 * tally.ess), max(groups, _MOST_CELLS / max(1, sampler.units.n_slots))
        )
        each, picked, weights = int(np.ceil(wanted / groups)), [], []
        for group in range(groups):
            shares = [
                own[group::groups] * run.chains / len(own[group::groups]) for run, own in runs
            ]
            total = np.concatenate(shares).cumsum()
            slots = np.concatenate([run.slots[group::groups, stop] for run, _ in runs])
            if total[-1] > 0:
                # Evenly spaced draws keep each run's share of the chains to within one.
                marks = (rng.random() + rng.permutation(each)) / each * total[-1]
                picked.append(
                    slots[np.searchsorted(total, marks, "right").clip(max=len(total) - 1)]
                )
                weights.append(total[-1])
        #: Each group's share of Z. Its chains are adjacent.
        self.weights = np.array(weights) / np.sum(weights)
        self.size = len(picked) * each
        states = sampler.units.values_from_slots(np.concatenate(picked))
        self._chains = sampler.chains_at(np.empty((self.size, 0)), states)

    @property
    def affordable_draws(self) -> int:
        """Draws 4 sweeps apart. A multiple of 12, which symmetries of 2, 3, 4 or 6 steps divide."""
        return 12 * max(1, round(_SWEEPS / (48 * self.size)))

    def draws(self, count: int, thin: int = 4, burn_in: int = 0) -> Iterator[Array]:
        """(groups, chains in each, slots) values. Each draw takes one more step of the symmetry."""
        sampler = self._sampler
        steps = self._symmetry.random_steps(self.size, sampler.query.rng)
        for draw in range(count):
            betas = np.full(thin + burn_in * (draw == 0), self._beta)
            sampler.sweep(self._chains, self.size, sampler.weights, betas)
            slots = self._symmetry.apply(sampler.kernels.read(self._chains), steps + draw)
            yield slots.reshape(len(self.weights), self.size // len(self.weights), -1)

    def scores(self) -> Array:
        """(groups, chains in each) values of -E at beta = 1, for the last draw."""
        scores = self._sampler.kernels.score(self._chains, self._sampler.weights)
        return scores.reshape(len(self.weights), -1) + self._sampler.model.offset


def jackknife(
    means: Array, finish: Callable[[Array], Array], weights: Array | None = None
) -> tuple[Array, Array]:
    """`finish` of the weighted mean of independent groups' means, and its standard error."""
    count = len(means)
    weights = np.full(count, 1 / count) if weights is None else weights / weights.sum()
    mean = np.tensordot(weights, means, 1)
    if weights.max() > 1 - 1e-9:
        return (value := finish(mean)), np.full_like(value, np.inf)
    left_out = [finish((mean - w * own) / (1 - w)) for w, own in zip(weights, means, strict=True)]
    return finish(mean), np.std(left_out, axis=0) * np.sqrt(count - 1)
