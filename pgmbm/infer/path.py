"""The path of annealed importance sampling: where it starts, and where it takes its steps."""

from typing import Any

import numpy as np

from pgmbm.backends.interface import Start
from pgmbm.infer.runtime import bursts
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Gaussian

#: Salakhutdinov and Murray 2008: this many steps have been taken by these betas.
STEPS = 14_500
_CLASSIC_BETAS, _CLASSIC_STEPS = (0, 0.5, 0.9, 1), (0, 500, 4500, STEPS)
_PILOT_CHAINS, _PILOT_STEPS, _FITTING_SWEEPS = 128, 16, 300
# Means are mixed with uniform ones, so that no state is out of the start's reach.
_DATA_SMOOTHING, _FITTED_SMOOTHING = 0.02, 0.2


class Path:
    """From independent units at beta = 0 to the model, under soft constraints, at beta = 1."""

    def __init__(self, sampler: Sampler, rows: Array) -> None:
        self.sampler = sampler
        self._pilot_rows = rows[np.linspace(0, len(rows) - 1, _PILOT_CHAINS).astype(int)]
        self.start = self._fit_start()
        self.log_start = 0.0
        for batch in sampler.units.batches(sampler.plan.free):
            field, precision = (part[batch.slots, None] for part in self.start)
            self.log_start += batch.type.log_normaliser(field, precision).sum()

    def anneal(self, chains: Any, count: int, betas: Array) -> Array:
        """Each chain's log importance weight, from betas[0] to betas[-1]."""
        kernels, log_weights = self.sampler.kernels, np.zeros(count)
        for some in bursts(kernels, count, len(betas) - 1):
            stretch = betas[some.start : some.stop + 1]
            log_weights += kernels.importance(
                chains, self.sampler.soft_weights, stretch, self.start
            )
        return log_weights

    def betas(self, steps: int) -> Array:
        """Half of the steps follow the classic schedule, and half go where a pilot run varies.

        The pilot's chains are thrown away, so the estimate stays unbiased.
        """
        if self.sampler.plan.is_closed_form:
            return np.array([0.0, 1.0])
        knots = np.geomspace(self.sampler.warmest_beta / 2, 0.05, 10, endpoint=False)
        knots = np.concatenate([[0], knots, np.linspace(0.05, 1, 20)])
        if steps < len(knots):
            return np.linspace(0, 1, steps + 1)
        chains = self.sampler.chains_from(self.start, self._pilot_rows, 1)
        spread = [
            self.anneal(chains, _PILOT_CHAINS, stretch).std()
            for stretch in np.linspace(knots[:-1], knots[1:], _PILOT_STEPS + 1).T
        ]
        length = np.append(0, np.cumsum(np.add(spread, 1e-9)))
        done = (length / length[-1] + np.interp(knots, _CLASSIC_BETAS, _CLASSIC_STEPS) / STEPS) / 2
        return np.interp(np.linspace(0, 1, steps + 1), done, knots)

    def _fit_start(self) -> Start:
        """At the training data's base rates where the model has them, else at its own means."""
        sampler, units = self.sampler, self.sampler.units
        rates, smoothing = sampler.query.model.notes.base_rates, _DATA_SMOOTHING
        doubt = 0.0
        if rates is None or np.isnan(rates[units.slots(sampler.plan.free)]).all():
            chains = sampler.chains_from(sampler.neutral_start, self._pilot_rows, 1)
            sampler.cool(chains, _PILOT_CHAINS, _FITTING_SWEEPS)
            values = sampler.kernels.read(chains).astype(float)
            rates, smoothing = np.column_stack([values.mean(0), values.var(0)]), _FITTED_SMOOTHING
            doubt = 3 / np.sqrt(_PILOT_CHAINS)
        field, precision = sampler.neutral_start
        for batch in units.batches(sampler.plan.free):
            mean, variance = np.split(rates[batch.slots], 2, axis=2)
            own = precision[batch.slots, None]
            neutral = batch.type.mean(np.zeros_like(mean), own)
            # A lean that is only noise would tip a symmetric model toward one of its modes.
            lean = np.nan_to_num(mean - neutral)
            lean -= np.clip(
                lean, *np.multiply.outer([-doubt, doubt], np.nan_to_num(variance) ** 0.5)
            )
            if isinstance(batch.type, Gaussian):
                own = 1 / np.fmax(variance, 1 / own)
            else:
                lean *= 1 - smoothing
            field[batch.slots, None] = batch.type.field_for(neutral + lean, own)
            precision[batch.slots, None] = own
        # The kernels hold the start in float32, and its log normaliser must be of what they hold.
        return Start(*np.array([field, precision], np.float32).astype(float))
