"""All that changes from step to step while a model's structure stays the same."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from pgmbm.backends.arrays import Arrays
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.train import free_phases
from pgmbm.train.centring import Centring, SlotMeans
from pgmbm.train.coordinates import Coordinates
from pgmbm.train.estimator import Batch, Estimator, Job, Step
from pgmbm.train.exact import Exact
from pgmbm.train.guard import Guard
from pgmbm.train.monte_carlo import MonteCarlo
from pgmbm.train.optimisers import LBFGS, Adam, Momentum, MomentumStep, Optimiser, Slope
from pgmbm.train.preparation import gaussian_deviations

ESTIMATORS: dict[str, Callable[[Job], Estimator]] = {
    "cd": free_phases.ContrastiveDivergence,
    "mean_cd": free_phases.MeanDivergence,
    "pcd": free_phases.Persistent,
    "tempering": free_phases.Tempered,
    "annealing": free_phases.Annealed,
    "exact": Exact,
}

#: section -> name -> array
State: TypeAlias = dict[str, dict[str, Array]]
_STEPS_PER_LOOK = 10


def estimator_for(job: Job) -> Estimator:
    return ESTIMATORS.get(job.options.method, free_phases.Outside)(job)


class Learner(ABC):
    """The weights and the optimiser's memory. A subclass says where the steps are taken."""

    #: That of its kernels.
    backend: str

    def __init__(self, job: Job, arrays: Arrays, momentum_step: MomentumStep) -> None:
        self.job, options = job, job.options
        self._arrays, deviations = arrays, gaussian_deviations(job.model)
        self.coordinates = Coordinates(job.model, options, deviations, self._arrays)
        self.guard = Guard(job.model, self.coordinates)
        self.means = SlotMeans(job.model)
        self._centring = Centring(job.model, self.coordinates) if options.center else None
        self.optimiser = self._optimiser(momentum_step)
        self._average = self.coordinates.values.copy() if options.average else None
        #: The steps taken, and how many of them had been taken at the last `look`.
        self._counts = [0, 0]
        self._centre()

    @abstractmethod
    def advance(self, step: Step, rest: Iterator[Step]) -> tuple[Step, Slope | None]:
        """Take this step, and any of the `rest` of its epoch. Give the last, and its slope.

        That may be left out unless the epoch can end there.
        """

    @abstractmethod
    def for_model(self, model: Model) -> "Learner":
        """A new one for the same rows and options."""

    @abstractmethod
    def summed_gradient(self, model: Model, batches: Iterable[Batch], k: int) -> Array:
        """Of another model with the same units, from copies of the chains. On the host."""

    @abstractmethod
    def _follow_means(self) -> None: ...

    @abstractmethod
    def _chains(self) -> dict[str, Array]: ...

    @abstractmethod
    def _restore_chains(self, state: dict[str, Array]) -> None: ...

    def arranged(self, order: Array) -> Array:
        """An epoch's row numbers, in an order whose batches it can take."""
        return order

    def _optimiser(self, momentum_step: MomentumStep) -> Optimiser:
        if self.job.options.optimizer == "lbfgs":
            return LBFGS(self.coordinates)
        if self.job.options.optimizer == "adam":
            return Adam(self.coordinates, self._centring)
        return Momentum(self.coordinates, momentum_step, self._centring)

    @property
    def n_steps(self) -> int:
        """Since the structure last changed."""
        return self._counts[0]

    def look(self) -> None:
        """Update what moves too slowly to be worth the cost at every step."""
        options, (steps, looked) = self.job.options, self._counts
        if steps == looked:
            return
        self._counts[1] = steps
        if options.follows_means:
            self._follow_means()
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
            "estimator": self._chains(),
        }

    def restore(self, state: State) -> None:
        """Go on from the sections of a `state` that are given."""
        if own := state.get("learner"):
            self.coordinates.values[:] = self._arrays.put(own["values"])
            self._counts[:] = own["counts"].tolist()
            if self._average is not None:
                self._average[:] = self._arrays.put(own["average"])
        if state.get("optimiser"):
            self.optimiser.restore(state["optimiser"])
        if "estimator" in state:
            self._restore_chains(state["estimator"])
        self.means.values[:] = state["means"]["values"]
        self._centre()


class Local(Learner):
    """It takes the steps itself, with the gradients of an estimator."""

    def __init__(self, job: Job) -> None:
        self.estimator = estimator_for(job)
        self.backend = self.estimator.backend
        super().__init__(job, self.estimator.arrays, self.estimator.momentum_step)

    def advance(self, step: Step, rest: Iterator[Step]) -> tuple[Step, Slope]:
        is_due = (step.number - 1) % self.job.steps_per_epoch % _STEPS_PER_LOOK == 0
        objective = partial(self._objective, step.batch, step.k)
        slope = self.optimiser.step(objective, step.rate, step.momentum)
        self._counts[0] += 1
        if more := list(islice(rest, step.n_alike and min(step.n_alike, self._room(step.k)))):
            assert isinstance(self.estimator, MonteCarlo)
            # The slope's array then holds the last one's gradient.
            self.estimator.free.repeat(np.stack([each.batch.pick for each in more]))
            self._counts[0], step = self._counts[0] + len(more), more[-1]
        if self.coordinates.n_gaussians:
            self.guard.check_size(step.epoch, step.number, step.rate)
        if is_due:
            self.look()
        return step, slope

    def _room(self, k: int) -> int:
        """For repeats: 0 unless a step is nothing but kernels, and `look` has nothing to do."""
        options, estimator = self.job.options, self.estimator
        is_plain = options.optimizer == "momentum" and not (
            options.follows_means or options.average
        )
        if is_plain and self.coordinates.are_parameters and isinstance(estimator, MonteCarlo):
            return estimator.room_to_repeat(k)
        return 0

    def _objective(self, batch: Batch, k: int, at: Array) -> Slope:
        parameters = self.coordinates.parameters(at)
        gradient, log_likelihood = self.estimator.slope(parameters, batch, k)
        return Slope(self.coordinates.gradient(at, gradient), log_likelihood)

    def for_model(self, model: Model) -> "Local":
        return Local(replace(self.job, model=model))

    def summed_gradient(self, model: Model, batches: Iterable[Batch], k: int) -> Array:
        estimator = estimator_for(replace(self.job, model=model))
        estimator.restore(self.estimator.state())
        at = estimator.arrays.put(parameters(model))
        total = np.zeros_like(at)
        for batch in batches:
            total += estimator.slope(at, batch, k).gradient
        return estimator.arrays.get(total)

    def _follow_means(self) -> None:
        self.means.follow(self.estimator.clamped_means())
        self._centre()

    def _chains(self) -> dict[str, Array]:
        return self.estimator.state()

    def _restore_chains(self, state: dict[str, Array]) -> None:
        self.estimator.restore(state)
