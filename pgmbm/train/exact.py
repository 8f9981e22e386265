"""Exact learning: both phases from the exact engine, batched over patterns."""

from collections import deque
from typing import NamedTuple

import numpy as np

from pgmbm.backends.interface import momentum_step
from pgmbm.infer import exact
from pgmbm.infer.fractions import refuse_fractions_in_tables
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.units import Role
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.history import MomentCheck
from pgmbm.train.matching import compare
from pgmbm.train.optimisers import Slope


class _Phase(NamedTuple):
    """Sums over a batch, under its shares: of log Z, and of the expected statistics."""

    log_z: float
    moments: Array


class Exact:
    """The gradient of log p(visible | input), and that log-likelihood itself."""

    momentum_step = staticmethod(momentum_step)

    def __init__(self, job: Job) -> None:
        if job.options.binarize:
            raise InvalidValueError("exact training has no noise: binarize the data beforehand")
        self._job, units = job, job.model.units
        refuse_fractions_in_tables(job.model, units.observed, job.rows)
        self._inputs = job.rows.compress(units.role[units.observed] == Role.INPUT, axis=1)
        self._is_whole_batch = job.batch_size == len(job.rows)
        passes, size = 3 * max(1, job.n_steps), job.batch_size
        n_free_rows = size if len(units.inputs) else 1
        clamped_passes = 1 if self._is_whole_batch else passes
        engine = job.runtime.engine
        try:
            self._free_engine = engine(job.model, units.inputs, n_free_rows, passes)
            self._clamped_engine = engine(job.model, units.observed, size, clamped_passes)
        except BudgetError as error:
            raise BudgetError(f'{error}. In fit, method="cd" is one that samples') from None
        # Over all the rows, only factors that hold a hidden unit change their clamped moments.
        # The moments of the others are kept from the first step.
        self._constant_moments: Array | None = None
        self._varying, self._varying_engine = np.empty(0, int), None
        if self._is_whole_batch and len(units.hidden):
            part, self._varying = _hidden_part(job.model)
            self._varying_engine = engine(part, units.observed, size, passes)
        self._last_gradients: deque[Array] = deque(maxlen=2)
        self.backend = self._free_engine.backend

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        """Where Gaussian units have no distribution, it is NaN at a log-likelihood of -inf."""
        try:
            clamped, free = self._clamped(parameters, batch), self._free(parameters, batch)
        except ImpossibleEvidenceError:
            raise InvalidValueError(
                "a row of the data breaks a hard constraint; log_prob gives such rows -inf"
            ) from None
        except InvalidValueError:
            if not len(self._job.model.units.gaussians):
                raise
            return Slope(np.full(len(parameters), np.nan), -np.inf)
        gradient = clamped.moments - free.moments
        if self._is_whole_batch and self._job.options.optimizer == "momentum":
            self._last_gradients.append(gradient.copy())
        return Slope(gradient, clamped.log_z - free.log_z)

    def check(self, parameters: Array, row_weights: Array, fixed: Array) -> MomentCheck:
        """Compare the model's moments with those of all the data."""
        count, size = len(row_weights), self._job.batch_size
        clamped, free = np.zeros((2, len(parameters)))
        for pick in np.split(np.arange(count), range(size, count, size)):
            batch = Batch(pick, row_weights[pick] / count)
            clamped += self._clamped(parameters, batch).moments
            free += self._free(parameters, batch).moments
        effective_rows = row_weights.sum() ** 2 / (row_weights**2).sum()
        check = compare(self._job.model, clamped, free, effective_rows, fixed)
        if not check.met and self._is_swinging(clamped - free, fixed):
            warn(
                "the moments are not met, and each step overshoots the last: "
                "lower learning_rate, or use optimizer='lbfgs'"
            )
        return check

    def _is_swinging(self, gradient: Array, fixed: Array) -> bool:
        """Whether each of the last two steps turned the gradient round."""
        last = np.delete([*self._last_gradients, gradient], fixed, axis=1)
        return len(last) == 3 and bool(((last[1:] * last[:-1]).sum(axis=1) < 0).all())

    def _clamped(self, parameters: Array, batch: Batch) -> _Phase:
        rows = self._picked(self._job.rows, batch)
        if self._constant_moments is None:
            phase = _solve(self._clamped_engine, parameters, rows, batch.shares)
            if self._is_whole_batch:
                self._constant_moments = phase.moments.copy()
                self._constant_moments[self._varying] = 0
            return phase
        moments = self._constant_moments.copy()
        log_z = self._job.model.offset + float(np.where(moments != 0, parameters, 0) @ moments)
        if self._varying_engine is None:
            return _Phase(log_z, moments)
        varying = _solve(self._varying_engine, parameters[self._varying], rows, batch.shares)
        moments[self._varying] = varying.moments
        return _Phase(log_z + varying.log_z, moments)

    def _free(self, parameters: Array, batch: Batch) -> _Phase:
        inputs, shares = self._picked(self._inputs, batch), batch.shares
        if not inputs.shape[1]:
            inputs, shares = inputs[:1], shares.sum(keepdims=True)
        return _solve(self._free_engine, parameters, inputs, shares)

    def _picked(self, rows: Array, batch: Batch) -> Array:
        return rows if self._is_whole_batch else rows[batch.pick]


def _solve(engine: exact.Engine, parameters: Array, rows: Array, shares: Array) -> _Phase:
    log_z, moments = exact.moments(engine, parameters, rows, shares)
    return _Phase(float(shares @ log_z), moments)


def _hidden_part(model: Model) -> tuple[Model, Array]:
    """The model of only the factors that hold a hidden unit, and its parameters' positions."""
    is_hidden = model.units.role == Role.HIDDEN
    is_kept = np.ones(model.n_parameters + len(model.units.gaussians), bool)
    groups = []
    for group, scope, mask in zip(
        model.factor_groups, unit_scopes(model), split(model, is_kept)[0], strict=True
    ):
        holds_hidden = is_hidden[scope].any(axis=1)
        mask[~holds_hidden] = False
        groups.append(group.take(holds_hidden))
    products = {group.order: group for group in groups[: len(model.products)] if len(group)}
    tables = tuple(filter(len, groups[len(model.products) :]))
    return Model(model.units, 0.0, products, tables), np.flatnonzero(is_kept)
