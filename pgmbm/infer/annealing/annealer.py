"""One model made ready for annealing: its kernels, temperatures and penalty, and a single run."""

import math
import time
from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN, Update, kernel_weights
from pgmbm.infer.annealing.cooling import Cooling, Round, new_chains, power_of_two
from pgmbm.infer.annealing.schedule import Schedule, default_schedule, move_costs
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, split
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.plan import lower

#: Fewer chains would cost as much, and would need kernels of their own.
MIN_CHAINS = 8
_PILOT_CHAINS = 32
# Only strongly coupled Gaussians, or ties that rounding breaks both ways, get this far.
_MAX_DESCENT = 10_000
# In units of the smallest weight, which a larger sum could round away.
_LARGEST_TELLING_SCORE = 2.0**45
_STIFFENING = 3


class Annealer:
    """For a model without inputs. `schedule` defaults to one measured on a few quenched chains."""

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        job: tuple[int, float],
        schedule: Schedule | None,
        rng: np.random.Generator,
    ) -> None:
        """`job` is the chains and sweeps to come, which decide the backend."""
        self.model, self.executor = model, runtime.executor
        self.kernels = runtime.kernels(lower(model), *job)
        self.sweeps_made, self.seconds_sweeping = 0, 0.0
        self._given = schedule
        weights = parameters(model)
        sizes = np.abs(weights[weights > -np.inf])
        # A descent must feel the smallest weight beside the largest.
        smallest = max(sizes[sizes > 0].min(), 1e-12 * sizes.max()) if sizes.any() else 1.0
        self._strict_weights = kernel_weights(weights / power_of_two(smallest))
        self._score_tells_all = (
            not len(model.units.gaussians)
            and not self.kernels.plan.layout.blocks
            and np.abs(self._strict_weights).sum(dtype=float) < _LARGEST_TELLING_SCORE
        )
        self._sufficient_penalty = 2 * sizes.sum()  # no violation can pay for this
        self._penalty = _first_penalty(model) if len(sizes) < len(weights) else math.inf
        self._is_too_soft = False
        self._calibrate(rng)

    def run(
        self,
        reads: int,
        sweeps: int,
        rng: np.random.Generator,
        *,
        initial: Array | None = None,
        descend: bool = True,
        deadline: float = math.inf,
    ) -> Array:
        """(reads, units) states. Sweeps are skipped if need be, to end cold by the `deadline`."""
        kernels, count = self.kernels, max(reads, MIN_CHAINS)
        asked = Round(count, sweeps, descend, deadline - time.perf_counter())
        starts = None if initial is None else initial[np.arange(count) % len(initial)]
        chains, spent = self._cooling.run(asked, starts, rng, self.executor)
        self.sweeps_made += spent.sweeps
        self.seconds_sweeping += spent.seconds
        if sweeps and self._penalty < self._sufficient_penalty:
            # Judged before the descent, which would mend constraints blindly.
            best = kernels.score(chains, self._cooling.weights).argmax()
            self._is_too_soft = kernels.score(chains, self._strict_weights)[best] < -FORBIDDEN / 2
        values = self._descend(chains) if descend else kernels.read(chains)
        return self.model.units.values_from_slots(values[:reads])

    def stiffen(self, rng: np.random.Generator) -> bool:
        """Raise the penalty on hard constraints, if breaking one paid best in the last run."""
        if not self._is_too_soft:
            return False
        self._penalty, self._is_too_soft = _STIFFENING * self._penalty, False
        self._calibrate(rng)
        return True

    def _calibrate(self, rng: np.random.Generator) -> None:
        finite = _with_penalty(self.model, self._penalty)
        self.schedule = self._given or default_schedule(self._pilot_costs(finite, rng))
        weights = finite, self.schedule, self._strict_weights
        self._cooling = Cooling(self.model, self.kernels, *weights)

    def _pilot_costs(self, weights: Array, rng: np.random.Generator) -> Array:
        if not self.model.n_units:
            return np.empty(0)
        chains = new_chains(self.kernels, self._strict_weights, _PILOT_CHAINS, None, rng)
        minima = self._descend(chains, 20)
        few = next(row_chunks(len(minima), self.model.units.n_slots + self.model.n_parameters))
        return move_costs(self.kernels.plan, weights, minima[few])

    def _descend(self, chains: Any, limit: int = _MAX_DESCENT) -> Array:
        """Give each unit its best state until none moves. Returns (chains, slots) values."""
        has_gaussians = len(self.model.units.gaussians) > 0
        # Scores are far cheaper to compare than states, but can round a small gain away.
        scores = self.kernels.score(chains, self._strict_weights)
        for _ in range(limit):
            self.kernels.sweep(chains, self._strict_weights, update=Update.DESCEND)
            earlier, scores = scores, self.kernels.score(chains, self._strict_weights)
            if (scores <= earlier).all():
                break
        before = self.kernels.read(chains)
        if self._score_tells_all and np.array_equal(scores, earlier):
            return before
        for _ in range(limit):
            self.kernels.sweep(chains, self._strict_weights, update=Update.DESCEND)
            after = self.kernels.read(chains)
            if np.array_equal(before, after) or (
                has_gaussians and np.allclose(before, after, rtol=1e-6, atol=1e-6 * self._spread)
            ):
                break
            before = after
        return after

    @property
    def _spread(self) -> Array:
        return self.model.units.sigma[self.model.units.slot_unit]


def _first_penalty(model: Model) -> float:
    """Mild beside what a move can gain, since chains get about by crossing broken states."""
    units = model.units
    swing = np.zeros(len(units))
    for group in model.products.values():
        np.add.at(swing, units.slot_unit[group.index], 2 * np.abs(group.weights)[:, None])
    for group in model.table_groups:
        entries = np.ma.masked_invalid(group.weights.reshape(len(group), -1))
        np.add.at(swing, group.index, entries.ptp(axis=1).filled(0)[:, None])
    return swing.max() / 6 or 1.0


def _with_penalty(model: Model, penalty: float) -> Array:
    """The parameters, with each forbidden entry `penalty` below the rest of its table."""
    weights = parameters(model)
    for tables in split(model, weights)[0][len(model.products) :]:
        entries = tables.reshape(len(tables), -1)
        worst = np.ma.masked_invalid(entries).min(axis=1, keepdims=True).filled(0)
        np.copyto(entries, worst - penalty, where=entries == -np.inf)
    return weights
