"""The one training loop: follow clamped statistics minus free statistics uphill."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import DivergenceError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import with_parameters
from pgmbm.ir.precision import check_normalisable
from pgmbm.ir.units import Role
from pgmbm.train import monte_carlo
from pgmbm.train.coordinates import Coordinates
from pgmbm.train.estimator import Batch, Estimator, Job
from pgmbm.train.exact import Exact
from pgmbm.train.history import Epoch, History
from pgmbm.train.optimisers import LBFGS, Momentum, Optimiser, Slope
from pgmbm.train.options import Training
from pgmbm.train.preparation import (
    break_symmetry,
    gaussian_deviations,
    require_allowed,
    weighted_rows,
    with_base_rates,
)
from pgmbm.train.progress import progress_bar
from pgmbm.train.standardising import rescaled, standardised

ESTIMATORS: dict[str, Callable[[Job], Estimator]] = {
    "cd": monte_carlo.ContrastiveDivergence,
    "pcd": monte_carlo.Persistent,
    "tempering": monte_carlo.Tempered,
    "annealing": monte_carlo.Annealed,
    "exact": Exact,
}
_SECONDS_PER_REPORT = 0.1


def train(
    model: Model,
    data: Any,
    options: Training,
    runtime: Runtime,
    rng: np.random.Generator,
    *,
    sample_weight: Any = None,
    progress: bool | None = None,
) -> tuple[Model, History]:
    if not (model.units.role == Role.VISIBLE).any() or not model.n_parameters:
        raise InvalidValueError("training needs a model with visible units and factors")
    rows = observed_rows(model.units, data, fractions=True)
    rows, row_weights = weighted_rows(rows, sample_weight)
    require_allowed(model, rows)
    back = None
    if options.standardize:
        model, rows, back = standardised(model, rows)
    model = break_symmetry(with_base_rates(model, rows, row_weights), rng)
    job = Job(model, rows, options, runtime, rng)
    estimator = ESTIMATORS.get(options.method, monte_carlo.Outside)(job)
    coordinates = Coordinates(model, options, gaussian_deviations(model))

    epochs, converged, moments = [], False, None
    with (
        progress_bar(options.epochs * len(rows), progress) as report,
        runtime.blas_threads(),
        np.errstate(over="ignore", invalid="ignore"),  # divergence has a message of its own
    ):
        for epoch, converged in _epochs(job, estimator, coordinates, row_weights, report):
            epochs.append(epoch)
            if converged:
                break
        parameters = coordinates.parameters(coordinates.values)
        if isinstance(estimator, Exact):
            moments = estimator.check(parameters, row_weights, coordinates.fixed)
    history = History(tuple(epochs), estimator.backend, converged, moments)
    model = with_parameters(model, parameters)
    return model if back is None else rescaled(model, back), history


def _epochs(
    job: Job,
    estimator: Estimator,
    coordinates: Coordinates,
    row_weights: Array,
    report: Callable[[int, str], None],
) -> Iterator[tuple[Epoch, bool]]:
    """Run epochs one by one, and say after each whether training has converged."""
    options, values, n_rows = job.options, coordinates.values, len(job.rows)
    curves, guard = options.curves(), _Guard(job.model, coordinates)
    optimiser: Optimiser = Momentum(coordinates, estimator.momentum_step)
    if options.optimizer == "lbfgs":
        optimiser = LBFGS(coordinates)

    def objective(batch: Batch, k: int, at: Array) -> Slope:
        gradient, log_likelihood = estimator.slope(coordinates.parameters(at), batch, k)
        return Slope(coordinates.gradient(at, gradient), log_likelihood)

    step, last_step, reported = 0, max(1, job.n_steps - 1), 0.0
    for number in range(1, options.epochs + 1):
        began, log_likelihoods = time.perf_counter(), []
        for count, batch in enumerate(_batches(job, row_weights)):
            rate, momentum, k = (curve(number, step / last_step) for curve in curves)
            slope = optimiser.step(partial(objective, batch, round(k)), rate, momentum)
            step += 1
            if slope.log_likelihood is not None:
                log_likelihoods.append(slope.log_likelihood * job.batch_size / n_rows)
            if coordinates.n_gaussians:
                guard.check_size(number, step, rate)
            if (now := time.perf_counter()) > reported + _SECONDS_PER_REPORT:
                report((number - 1) * n_rows + count * job.batch_size, f"epoch {number}")
                reported = now
        guard.check_model(number, step, rate)
        ascent = coordinates.within_bounds(values, slope.gradient - coordinates.decay * values)
        steepest = float(np.abs(ascent).max())
        report(number * n_rows, f"epoch {number}")
        log_likelihood = sum(log_likelihoods) if log_likelihoods else None
        seconds = time.perf_counter() - began
        epoch = Epoch(number, seconds, rate, momentum, round(k), steepest, log_likelihood)
        yield epoch, optimiser.is_done or steepest < (options.tolerance or 0)


def _batches(job: Job, row_weights: Array) -> Iterator[Batch]:
    """Every row has the same pull in an epoch, so a short last batch takes a shorter step."""
    n_rows, size = len(job.rows), job.batch_size
    order = np.arange(n_rows) if size == n_rows else job.rng.permutation(n_rows)
    shares = row_weights[order] / size
    for first in range(0, n_rows, size):
        yield Batch(order[first : first + size], shares[first : first + size])


class _Guard:
    """Stops a run that has diverged, before its weights can be kept."""

    def __init__(self, model: Model, coordinates: Coordinates) -> None:
        self._model, self._coordinates = model, coordinates
        # Discrete statistics are bounded, so their weights can only drift. Gaussian ones feed back.
        self._limit = 1e15
        if coordinates.n_gaussians:
            assert model.notes.base_rates is not None
            mean, variance = np.nan_to_num(model.notes.base_rates.T)
            scales = (10, np.abs(coordinates.values).max(), (abs(mean) + variance**0.5).max())
            self._limit = 100 * max(scales)

    def check_size(self, epoch: int, step: int, rate: float) -> None:
        values = self._coordinates.values
        largest = np.abs(values).max()
        if not largest < self._limit:
            raise self._error(epoch, step, rate, f"a parameter reached {largest:.3g}")
        if np.abs(values[self._model.n_parameters :]).max(initial=0) > 40:
            raise self._error(epoch, step, rate, "a sigma left the range of float32")

    def check_model(self, epoch: int, step: int, rate: float) -> None:
        self.check_size(epoch, step, rate)
        if self._coordinates.n_gaussians:
            parameters = self._coordinates.parameters(self._coordinates.values)
            try:
                check_normalisable(with_parameters(self._model, parameters))
            except InvalidValueError:
                cause = "couplings between Gaussian units grew until Z was not finite"
                raise self._error(epoch, step, rate, cause) from None

    def _error(self, epoch: int, step: int, rate: float, cause: str) -> DivergenceError:
        remedy = ", and set standardize" if self._coordinates.n_gaussians else ""
        return DivergenceError(
            f"training diverged by step {step} (epoch {epoch}): {cause}. "
            f"Lower learning_rate (now {rate:g}){remedy}. The model is as it was before."
        )
