"""log Z, and the log-probabilities of rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pgmbm.infer import constrained, exact
from pgmbm.infer.bounds import bounded, bracket, clipped
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.method import Method, Question
from pgmbm.infer.missing import ever_given, solved
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query, given
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError, condition
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.isolated import isolated
from pgmbm.ir.rows import Rows, mapped, take
from pgmbm.ir.units import Role

T = TypeVar("T")

_HINTS = 16


def log_partition(query: Query, evidence: Mapping[Any, Any] | None) -> Estimate[float]:
    clamped, row = given(query.model, evidence)
    if (alone := isolated(query.model)) is None:
        return _log_partition(query, clamped, row)
    core = _log_partition(replace(query, model=alone.core), *alone.core_evidence(clamped, row))
    log_z = alone.log_z_given(clamped, row)
    return _with_more_log_z(core, log_z).shifted(log_z)


def _with_more_log_z(found: Estimate[T], more: float) -> Estimate[T]:
    """What it says of log Z on the side, once isolated units have added their part."""
    names = found.diagnostics.keys() & {"log_z", "log_z_lower", "log_z_upper"}
    diagnostics = {**found.diagnostics, **{name: found.diagnostics[name] + more for name in names}}
    log_weights = None if found.log_weights is None else found.log_weights + more
    return replace(found, diagnostics=diagnostics, log_weights=log_weights)


def _log_partition(query: Query, clamped: Array, row: Array) -> Estimate[float]:
    found = query.exactly(exact.log_partition, clamped, row)
    if found is not None:
        if found[0] == -np.inf:
            raise _impossible(clamped)
        value = float(found[0])
        return estimate(value, 0.0, "exact").within(value, value)
    query = replace(query, model=condition(query.model, clamped, row[0]))
    sums = constrained.log_z(query)
    if sums.value[0] == -np.inf:
        raise _impossible(clamped)
    sums = bounded(query, NO_UNITS, NO_VALUES, sums, "log Z")
    value, stderr = float(sums.value[0]), float(sums.stderr[0])
    log_weights = None if sums.log_weights is None else sums.log_weights[0]
    total = estimate(value, stderr, sums.method, sums.diagnostics, sums.warnings, log_weights)
    return total.within(*(b if b is None else float(b[0]) for b in (sums.lower, sums.upper)))


def _impossible(clamped: Array) -> ImpossibleEvidenceError:
    cause = "the evidence is impossible" if len(clamped) else "Z is 0"
    return ImpossibleEvidenceError(f"{cause}: hard constraints forbid every state")


def log_likelihood(query: Query, data: Any) -> Estimate[float]:
    return mean_of(log_prob(query, data))


def mean_of(rows: Estimate[Array]) -> Estimate[float]:
    """The mean of `log_prob`. Its `row_stderr` is the error from having only these rows."""
    count, diagnostics = len(rows.value), dict(rows.diagnostics)
    if count == 0:
        raise InvalidValueError("the data has no rows")
    shared = diagnostics.get("log_z_stderr", 0.0) ** 2
    own = np.maximum(0.0, (rows.stderr**2).mean() - shared)
    # Equal rows may share one estimate, and then their errors add up.
    _, which, copies = np.unique(rows.value, return_inverse=True, return_counts=True)
    variance = (np.maximum(0.0, rows.stderr**2 - shared) * copies[which]).mean() / count
    # The log of an unbiased estimate is low by half its variance, and that does not average out.
    stderr = float(np.sqrt(shared + variance + own**2 / 4))
    if count > 1 and np.isfinite(rows.value).all():
        diagnostics["row_stderr"] = float(rows.value.std(ddof=1) / np.sqrt(count))
    mean = float(rows.value.mean())
    found = estimate(mean, stderr, rows.method, diagnostics, rows.warnings, rows.log_weights)
    return found.within(*(b if b is None else float(b.mean()) for b in (rows.lower, rows.upper)))


def log_weight(query: Query, data: Any) -> Estimate[Array]:
    """Each row's log-probability plus log Z."""
    rows = streamed_rows(query.model.units, data, missing=True)
    if not len(rows):
        return estimate(np.zeros(0), np.zeros(0), "exact")
    if alone := isolated(query.model):
        core = log_weight(replace(query, model=alone.core), alone.core_rows(rows))
        return core.shifted(alone.log_weights(rows))
    return _row_sums(query.preferring_exact(), rows, "the rows' weights", query.method.for_rows)


def log_prob(query: Query, data: Any) -> Estimate[Array]:
    units = query.model.units
    rows = streamed_rows(units, data, missing=True)
    if not len(rows):
        return estimate(np.zeros(0), np.zeros(0), "exact").within(np.zeros(0), np.zeros(0))
    if alone := isolated(query.model):
        core = log_prob(replace(query, model=alone.core), alone.core_rows(rows))
        return _with_more_log_z(core, alone.log_z).shifted(alone.log_weights(rows) - alone.log_z)
    if Question.LOG_Z not in query.method.answers:
        return _without_sums(query, rows)
    own = _row_sums(query.preferring_exact(), rows, "the rows' weights", query.method.for_rows)
    total: Estimate[Any]
    if len(units.inputs):
        total = _row_sums(query, _inputs(query, rows), "the rows' log Z", lambda _: query.method)
        diagnostics = {}
    else:
        total = log_partition(_with_hints(query, rows, own.value), None)
        diagnostics = {"log_z": total.value, "log_z_stderr": total.stderr, **total.diagnostics}
        if total.lower is not None and total.upper is not None:
            diagnostics |= {"log_z_lower": total.lower, "log_z_upper": total.upper}
    method = own.method if total.exact else total.method
    value, error = own.value - total.value, np.hypot(own.stderr, total.stderr)
    warnings = own.warnings + total.warnings
    found = estimate(value, error, method, diagnostics, warnings, total.log_weights)
    if found.exact:
        return found.within(value, value)
    if len(units.gaussians):
        return found
    return _within_ratio(query, found, (own.lower, own.upper), (total.lower, total.upper))


def _within_ratio(query: Query, found: Estimate[Array], own: Any, total: Any) -> Estimate[Array]:
    """Given (lower, upper) for the logs of the rows' weights and of Z."""
    with np.errstate(invalid="ignore"):  # an impossible row has -inf for both
        upper = np.where(own[1] == -np.inf, -np.inf, np.fmin(0, own[1] - total[0]))
        lower = np.fmin(own[0] - total[1], upper)
    return clipped(query, found, lower, upper, "a log-probability")


def _without_sums(query: Query, rows: Rows) -> Estimate[Array]:
    found, observed = query.method.log_prob(query, rows), query.model.units.observed
    if len(query.model.units.gaussians):
        return found
    own = bracket(query, *ever_given(observed, rows))
    given = _inputs(query, rows if len(query.model.units.inputs) else rows[:1])
    total = bracket(_with_hints(query, rows, own[0]), *ever_given(observed, given))
    return _within_ratio(query, found, own, total)


def _inputs(query: Query, rows: Rows) -> Rows:
    is_input = query.model.units.role[query.model.units.observed] == Role.INPUT
    return mapped(rows, lambda some: np.where(is_input, some, np.nan))


def _with_hints(query: Query, rows: Rows, log_weights: Array) -> Query:
    """The heaviest rows join the modes that the model remembers, for this query's search."""
    model, units = query.model, query.model.units
    states = np.zeros((min(len(rows), _HINTS), len(units)))
    heaviest = np.asarray(rows[np.sort(np.argsort(-log_weights)[:_HINTS])], float)
    states[:, units.observed] = np.nan_to_num(heaviest)
    hints = np.where(
        units.role[units.slot_unit] == Role.HIDDEN, np.nan, units.slot_values(states)
    ).T
    modes = hints if model.notes.modes is None else np.hstack([model.notes.modes, hints])
    return replace(query, model=replace(model, notes=replace(model.notes, modes=modes)))


def _row_sums(
    query: Query, rows: Rows, what: str, method_for: Callable[[Rows], Method]
) -> Estimate[Array]:
    """The log of each row's total weight: exact where the query allows it and it fits."""
    value, error, lower, upper = np.zeros((4, len(rows)))
    method, warnings = "exact", list[str]()
    for numbers, found in solved(
        query, rows, lambda engine, some: engine.log_partition(query.parameters, some)
    ):
        if found is not None:
            value[numbers] = lower[numbers] = upper[numbers] = found
            continue
        clamped, some = ever_given(query.model.units.observed, take(rows, numbers))
        sums = constrained.log_sums(replace(query, method=method_for(some)), clamped, some, what)
        sums = bounded(query, clamped, some, sums, what)
        value[numbers], error[numbers], method = sums.value, sums.stderr, sums.method
        lower[numbers], upper[numbers] = sums.lower, sums.upper  # NaN with Gaussian units
        warnings += sums.warnings
    return estimate(value, error, method, {}, warnings).within(lower, upper)
