"""All that changes from step to step while a model's structure stays the same."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import with_parameters
from pgmbm.train import free_phases
from pgmbm.train.centring import Centring, SlotMeans
from pgmbm.train.coordinates import Coordinates
from pgmbm.train.estimator import Batch, Estimator, Job
from pgmbm.train.exact import Exact
from pgmbm.train.guard import Guard
from pgmbm.train.monte_carlo import MonteCarlo
from pgmbm.train.optimisers import LBFGS, Adam, Momentum, Optimiser, Slope
from pgmbm.train.preparation import gaussian_deviations

ESTIMATORS: dict[str, Callable[[Job], Estimator]] = {
    "cd": free_phases.ContrastiveDivergence,
    "mean_cd": free_phases.MeanDivergence,
    "pcd": free_phases.Persistent,
    "tempering": free_phases.Tempered,
    "annealing": free_phases.Annealed,
    "exact": Exact,
}

#: part -> name -> array
State: TypeAlias = dict[str, dict[str, Array]]


def estimator_for(job: Job) -> Estimator:
    return ESTIMATORS.get(job.options.method, free_phases.Outside)(job)


class Learner:
    def __init__(self, job: Job) -> None:
        self.job, options = job, job.options
        self.estimator = estimator_for(job)
        self._arrays, deviations = self.estimator.arrays, gaussian_deviations(job.model)
        self.coordinates = Coordinates(job.model, options, deviations, self._arrays)
        self.guard = Guard(job.model, self.coordinates)
        self.means = SlotMeans(job.model)
        self._centring = Centring(job.model, self.coordinates) if options.center else None
        self.optimiser = self._optimiser()
        self._average = self.coordinates.values.copy() if options.average else None
        #: The steps taken, and how many of them had been taken at the last `look`.
        self._counts = [0, 0]
        self._centre()

    def _optimiser(self) -> Optimiser:
        if self.job.options.optimizer == "lbfgs":
            return LBFGS(self.coordinates)
        if self.job.options.optimizer == "adam":
            return Adam(self.coordinates, self._centring)
        return Momentum(self.coordinates, self.estimator.momentum_step, self._centring)

    @property
    def n_steps(self) -> int:
        """Since the structure last changed."""
        return self._counts[0]

    def step(self, batch: Batch, rate: float, momentum: float, k: int) -> Slope:
        self._counts[0] += 1
        return self.optimiser.step(partial(self._objective, batch, k), rate, momentum)

    def room_to_repeat(self, k: int) -> int:
        """0 unless a step consists of nothing but kernels, and `look` has nothing to do."""
        options, estimator = self.job.options, self.estimator
        is_plain = options.optimizer == "momentum" and not (
            options.follows_means or options.average
        )
        if is_plain and self.coordinates.are_parameters and isinstance(estimator, MonteCarlo):
            return estimator.room_to_repeat(k)
        return 0

    def repeat(self, batches: list[Batch]) -> None:
        """The last step again on batches with the same shares. Its slope becomes the last one's."""
        assert isinstance(self.estimator, MonteCarlo)
        self._counts[0] += len(batches)
        self.estimator.free.repeat(np.stack([batch.pick for batch in batches]))

    def _objective(self, batch: Batch, k: int, at: Array) -> Slope:
        parameters = self.coordinates.parameters(at)
        gradient, log_likelihood = self.estimator.slope(parameters, batch, k)
        return Slope(self.coordinates.gradient(at, gradient), log_likelihood)

    def look(self) -> None:
        """Update what moves too slowly to be worth the cost at every step."""
        options, (steps, looked) = self.job.options, self._counts
        if steps == looked:
            return
        self._counts[1] = steps
        if options.follows_means:
            self.means.follow(self.estimator.clamped_means())
            self._centre()
        if self._average is not None and options.average:
            # Shamir and Zhang 2013: no end need be known, so training may stop at any time.
            share = min(1, (steps - looked) / (options.average * steps))
            self._average += share * (self.coordinates.values - self._average)

    def _centre(self) -> None:
        if self._centring is not None:
            self._centring.move_to(self.means.values)

    def steepest(self, slope: Slope) -> float:
        """The largest entry of the penalised gradient that no bound holds back."""
        coordinates, largest = self.coordinates, [0.0]
        for some in self._arrays.chunks(len(coordinates.values)):
            ascent = coordinates.ascent(slope.gradient, some)
            ascent = coordinates.within_bounds(coordinates.values[some], ascent, some)
            largest.append(float(np.abs(ascent).max()))
        return float(np.max(largest))

    def model(self, *, averaged: bool = True) -> Model:
        values = self._average if averaged and self._average is not None else None
        values = self.coordinates.values if values is None else values
        return with_parameters(
            self.job.model, self._arrays.get(self.coordinates.parameters(values))
        )

    def state(self) -> State:
        """On the host."""
        get = self._arrays.get
        own = {"values": get(self.coordinates.values), "counts": np.array(self._counts)}
        return {
            "learner": own if self._average is None else own | {"average": get(self._average)},
            "means": {"values": self.means.values},
            "optimiser": self.optimiser.state(),
            "estimator": self.estimator.state(),
        }

    def restore(self, state: State) -> None:
        """Go on from the parts of a `state` that are given."""
        if own := state.get("learner"):
            self.coordinates.values[:] = self._arrays.put(own["values"])
            self._counts[:] = own["counts"].tolist()
            if self._average is not None:
                self._average[:] = self._arrays.put(own["average"])
        if state.get("optimiser"):
            self.optimiser.restore(state["optimiser"])
        self.estimator.restore(state.get("estimator", {}))
        self.means.values[:] = state["means"]["values"]
        self._centre()
