"""The two halves of the exact gradient: sums with the data clamped, and with only its inputs."""

from typing import NamedTuple

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.missing import MaskedEngine
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.rows import Rows, chunks, columns_of, take
from pgmbm.ir.units import Role
from pgmbm.train.estimator import Batch, Job


class Phase(NamedTuple):
    """Sums over a batch, under its shares: of log Z, and of the expected statistics."""

    log_z: float
    moments: Array


class Free:
    def __init__(self, job: Job) -> None:
        units = job.model.units
        self._inputs: Rows | None = None
        if len(units.inputs):
            self._inputs = columns_of(job.rows, units.role[units.observed] == Role.INPUT)
        self._held = self._inputs[:] if self._inputs is not None and _is_whole(job) else None
        n_rows = 1 if self._inputs is None else job.batch_size
        self.engine = job.runtime.engine(job.model, units.inputs, n_rows, _passes(job))

    def __call__(self, parameters: Array, batch: Batch) -> Phase:
        if self._inputs is None:
            return _solve(self.engine, parameters, np.empty((1, 0)), batch.shares.sum()[None])
        inputs = self._inputs[batch.pick] if self._held is None else self._held
        return _solve(self.engine, parameters, inputs, batch.shares)


class Clamped:
    """Rows that lack cells are summed apart, since each may cost as much as log Z."""

    def __init__(self, job: Job) -> None:
        self._rows, self._is_complete = job.rows, np.ones(len(job.rows), bool)
        #: Moments that are summed only once. Their last bits depend on the weights at that time.
        self.kept: dict[str, Array] = {}
        if job.rows.dtype.kind == "f":
            has_gap = [np.isnan(chunk).any(axis=1) for chunk in chunks(job.rows)]
            self._is_complete = ~np.concatenate(has_gap)
        complete, others = np.flatnonzero(self._is_complete), np.flatnonzero(~self._is_complete)
        if len(complete):
            self._complete = (
                _AllRows(job, complete, self.kept) if _is_whole(job) else _SomeRows(job, complete)
            )
        if len(others):
            n_rows = min(job.batch_size, len(others))
            self._gaps = MaskedEngine(
                job.model, take(job.rows, others), job.runtime, n_rows, _passes(job)
            )

    def __call__(self, parameters: Array, batch: Batch) -> Phase:
        is_complete, phase = self._is_complete[batch.pick], Phase(0.0, np.zeros(len(parameters)))
        if is_complete.any():
            complete = Batch(batch.pick[is_complete], batch.shares[is_complete])
            phase = self._complete(parameters, complete)
        if is_complete.all():
            return phase
        rows, shares = self._rows[batch.pick[~is_complete]], batch.shares[~is_complete]
        log_z, moments = self._gaps.moments(parameters, rows, shares)
        return Phase(phase.log_z + float(shares @ log_z), phase.moments + moments)


class _SomeRows:
    def __init__(self, job: Job, numbers: Array) -> None:
        self._rows, n_rows = job.rows, min(job.batch_size, len(numbers))
        self._engine = job.runtime.engine(job.model, job.model.units.observed, n_rows, _passes(job))

    def __call__(self, parameters: Array, batch: Batch) -> Phase:
        return _solve(self._engine, parameters, self._rows[batch.pick], batch.shares)


class _AllRows:
    """Over the same rows every time, only factors that hold a hidden unit change their moments."""

    def __init__(self, job: Job, numbers: Array, kept: dict[str, Array]) -> None:
        model, observed, engine = job.model, job.model.units.observed, job.runtime.engine
        self._rows, self._offset = take(job.rows, numbers)[:], model.offset
        self._whole_engine = engine(model, observed, len(numbers))
        self._kept = kept
        self._varying, self._varying_engine = np.empty(0, int), None
        if len(model.units.hidden):
            part, self._varying = _hidden_part(model)
            self._varying_engine = engine(part, observed, len(numbers), _passes(job))

    def __call__(self, parameters: Array, batch: Batch) -> Phase:
        if not self._kept:
            whole = _solve(self._whole_engine, parameters, self._rows, batch.shares)
            self._kept["constant"] = whole.moments
            whole.moments[self._varying] = 0
        moments = self._kept["constant"].copy()
        log_z = float(np.where(moments != 0, parameters, 0) @ moments)
        log_z += self._offset * batch.shares.sum()
        if self._varying_engine is None:
            return Phase(log_z, moments)
        varying = _solve(self._varying_engine, parameters[self._varying], self._rows, batch.shares)
        moments[self._varying] = varying.moments
        return Phase(log_z + varying.log_z, moments)


def _is_whole(job: Job) -> bool:
    return job.batch_size == len(job.rows)


def _passes(job: Job) -> int:
    """The work at stake, in sums of one batch."""
    return 3 * max(1, job.n_steps)


def _solve(engine: exact.Engine, parameters: Array, rows: Array, shares: Array) -> Phase:
    log_z, moments = exact.moments(engine, parameters, rows, shares)
    return Phase(float(shares @ log_z), moments)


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
