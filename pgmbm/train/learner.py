"""One step of training, from an objective, a parameter map and an optimiser."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import DivergenceError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import with_parameters
from pgmbm.ir.ties import with_values
from pgmbm.ir.verify import check_normalisable
from pgmbm.train.objective import Batch, Gradient, Job, Objective
from pgmbm.train.optimisers import OPTIMISERS
from pgmbm.train.parameter_map import Centring, ParameterMap
from pgmbm.train.table_centring import TableCentring
from pgmbm.train.tied_centring import TiedCentring

#: section -> name -> array, on the host. Checkpoints store these names.
State: TypeAlias = dict[str, dict[str, Array]]
_STEPS_PER_AVERAGING = 10
#: The weight of a new batch in the running mean of a hidden slot.
_SLIDING = 0.1


class Step(NamedTuple):
    """A batch, and the settings that the schedules give it."""

    epoch: int
    #: From 1, and on through the epochs.
    number: int
    batch: Batch
    rate: float
    momentum: float
    k: int
    #: How many of the steps that follow differ from it in nothing but their rows and rates.
    n_alike: int


class Learner:
    """All that changes from step to step, while the model's structure stays the same."""

    def __init__(self, job: Job, objective: Objective | None = None) -> None:
        model, options = job.model, job.options
        self.objective = objective or options.objective()
        self.objective.start(job)
        self.job, self._arrays = self.objective.job, self.objective.arrays
        assert model.notes.base_rates is not None
        self._rates = model.notes.base_rates
        #: Each slot's mean with the data clamped: known if observed, and tracked if hidden.
        self.means = self._rates[:, 0].copy()
        variances = np.nan_to_num(self._rates[model.units.first_slot[model.units.gaussians], 1])
        self.map = ParameterMap(model, options, np.sqrt(variances), self._arrays)
        self._centring: Centring | None = None
        if options.center and self.map.has_linear_ties:
            self._centring = TiedCentring(model, self.map)
        elif options.center:
            centring = TableCentring if self.objective.centres_tables else Centring
            self._centring = centring(model, self.map)
        kind = OPTIMISERS[options.optimizer or "momentum"]
        self.optimiser = kind(self.map, self._centring, self.objective, job.batch_size)
        self._average = self.map.values.copy() if options.average else None
        self.n_steps = self._n_averaged = 0
        # Discrete statistics are bounded, so their weights only drift. Gaussian ones feed back.
        self._limit = 1e15
        if self.map.n_gaussians:
            mean, variance = np.nan_to_num(self._rates.T)
            largest = float(np.abs(self.map.values).max())
            self._limit = 100 * max(10, largest, (abs(mean) + variance**0.5).max())
        self._centre()

    def for_model(self, model: Model) -> "Learner":
        """A new learner for the same rows and options."""
        return Learner(replace(self.job, model=model))

    def arranged(self, order: Array) -> Array:
        """An epoch's shuffled row numbers, in the order in which batches should take them."""
        return order

    def advance(self, step: Step, rest: Iterator[Step]) -> tuple[Step, Gradient | None]:
        """Take this step, and perhaps some of the `rest` of its epoch.

        Returns the last one and its gradient, which may be None unless the epoch can end there.
        """
        gradient = self.optimiser.step(partial(self._gradient, step), step.rate, step.momentum)
        self.n_steps += 1
        if more := list(islice(rest, step.n_alike and min(step.n_alike, self._repeats(step)))):
            rates = np.array([each.rate for each in more], float)
            self.objective.repeat([each.batch for each in more], rates)  # and `gradient` with it
            self.n_steps, step = self.n_steps + len(more), more[-1]
        if self.map.n_gaussians:
            self.check_divergence(step)
        if not self._until_averaging(step):
            self.update_averages()
        return step, gradient

    def _gradient(self, step: Step, values: Array) -> Gradient:
        vector, likelihood = self.objective.gradient(
            self.map.parameters(values), step.batch, step.k
        )
        return Gradient(self.map.gradient(values, vector), likelihood)

    def _until_averaging(self, step: Step) -> int:
        """The steps after this one."""
        return -((step.number - 1) % self.job.steps_per_epoch) % _STEPS_PER_AVERAGING

    def _repeats(self, step: Step) -> int:
        """Kernels can repeat only a step of momentum, with no work in Python between two."""
        options = self.job.options
        is_plain = options.optimizer == "momentum" and self.map.is_identity
        if not is_plain or (self._centring and not self.optimiser.centres_in_kernels):
            return 0
        most = self.objective.repeats_allowed(step.k)
        return (
            min(most, self._until_averaging(step))
            if options.follows_means or options.average
            else most
        )

    def update_averages(self) -> None:
        """Of the hidden means and the weights. They move too slowly to be worth every step."""
        options, n_new = self.job.options, self.n_steps - self._n_averaged
        self._n_averaged = self.n_steps
        if n_new and options.follows_means and (new := self.objective.clamped_means()) is not None:
            old = np.where(np.isnan(self.means), new, self.means)
            is_hidden = np.isnan(self._rates[:, 0])
            self.means[is_hidden] = np.nan_to_num(old + _SLIDING * (new - old))[is_hidden]
            self._centre()
        if n_new and self._average is not None and options.average:
            # Shamir and Zhang 2013: no end need be known, so training may stop at any time.
            weight = min(1, n_new / (options.average * self.n_steps))
            self._average += weight * (self.map.values - self._average)

    def _centre(self) -> None:
        if self._centring is not None:
            self._centring.move_to(self.means)

    def check_divergence(self, step: Step, *, with_z: bool = False) -> None:
        """Raise if the weights have blown up. `with_z` adds the slow check that Z is finite."""
        values, model, cause = self.map.values, self.job.model, None
        largest = float(np.maximum(values.max(), -values.min())) if len(values) else 0.0
        if not largest < self._limit:
            cause = f"a parameter reached {largest:.3g}"
        elif self.map.n_gaussians and np.abs(self.map.log_sigmas()).max() > 40:
            cause = "a sigma left the range of float32"
        elif self.map.n_gaussians and with_z:
            try:
                check_normalisable(self.model(averaged=False))
            except InvalidValueError:
                cause = "couplings between Gaussian units grew until Z was not finite"
        if cause:
            rates = self._rates[model.units.first_slot[model.units.is_real]]
            is_unscaled = self.map.n_gaussians and (abs(rates - (0, 1)) > 0.5).any()
            raise DivergenceError(
                f"training diverged by step {step.number} (epoch {step.epoch}): {cause}. Lower "
                f"learning_rate (now {step.rate:g}){', and set standardize' if is_unscaled else ''}"
                f". The model is as it was before."
            )

    def parameters(self, *, averaged: bool = True) -> Array:
        """A copy, on the host."""
        return np.array(self._arrays.get(self.map.parameters(self._values(averaged))))

    def _values(self, averaged: bool) -> Array:
        return self._average if averaged and self._average is not None else self.map.values

    def model(self, *, averaged: bool = True) -> Model:
        vector, tying = self.map.parameters(self._values(averaged)), self.map.tying
        model = with_parameters(self.job.model, self._arrays.get(vector))
        return model if tying is None else with_values(model, tying.symbols(self._values(averaged)))

    def direction(self, gradient: Array) -> tuple[Array, Array]:
        """The move of the values along a gradient, and on the host that of the parameters.

        Sigmas and nonlinear symbols stay as they are, so the one is linear in the other.
        """
        values, put = self.map.values, self._arrays.put
        move = self.map.gradient(values, put(gradient.astype(np.float32))).astype(np.float32)
        if self._centring is not None:
            self._centring.gradient(move)
            self._centring.step(move)
        first = self.job.model.n_parameters
        move[first : first + self.map.n_gaussians if self.map.has_linear_ties else None] = 0
        change = self.map.parameters(values + move) - self.map.parameters(values)
        return move, np.nan_to_num(self._arrays.get(change)).astype(np.float32)

    def shift(self, move: Array) -> None:
        for values in (self.map.values, self._average):
            if values is not None:
                values += move
                self.map.project(values)

    def state(self) -> State:
        get = self._arrays.get
        own = {"values": get(self.map.values), "counts": np.array([self.n_steps, self._n_averaged])}
        return {
            "learner": own if self._average is None else own | {"average": get(self._average)},
            "means": {"values": self.means},
            "optimiser": self.optimiser.state(),
            "estimator": self.objective.state(),
        }

    def restore(self, state: State) -> None:
        """Go on from those sections of a `state` that are given."""
        if own := state.get("learner"):
            self.map.values[:] = self._arrays.put(own["values"])
            self.n_steps, self._n_averaged = own["counts"].tolist()
            if self._average is not None:
                self._average[:] = self._arrays.put(own["average"])
        if state.get("optimiser"):
            self.optimiser.restore(state["optimiser"])
        if "estimator" in state:
            self.objective.restore(state["estimator"])
        self.means[:] = state["means"]["values"]
        self._centre()
