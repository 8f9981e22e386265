"""log Z, and the log-probabilities of rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import exact, importance
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.query import Effort, Query, by_missing_pattern, given
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError, condition
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Role

_NO_UNITS, _NO_VALUES = np.empty(0, np.int64), np.empty((1, 0))


def log_partition(query: Query, evidence: Mapping[Any, Any] | None) -> Estimate[float]:
    clamped, row = given(query.model, evidence)
    found = query.exactly(exact.log_partition, clamped, row)
    if found is not None:
        if found[0] == -np.inf:
            cause = "the evidence is impossible" if len(clamped) else "Z is 0"
            raise ImpossibleEvidenceError(f"{cause}: hard constraints forbid every state")
        return Estimate(float(found[0]), 0.0, True, "exact")
    query = replace(query, model=condition(query.model, clamped, row[0]))
    sums = importance.forward(query, _NO_UNITS, _NO_VALUES)
    diagnostics = {"ess": float(sums.ess[0]), "chains": sums.chains, "sweeps": sums.steps}
    complaint = sums.complaint("log Z", query.effort.target_error)
    return estimate(float(sums.value[0]), float(sums.stderr[0]), "ais", diagnostics, [complaint])


def log_likelihood(query: Query, data: Any) -> Estimate[float]:
    return mean_of(log_prob(query, data))


def mean_of(rows: Estimate[Array]) -> Estimate[float]:
    """The mean of `log_prob`. Its `row_stderr` is the error from having only these rows."""
    count, diagnostics = len(rows.value), dict(rows.diagnostics)
    if count == 0:
        raise InvalidValueError("the data has no rows")
    shared = diagnostics.get("log_z_stderr", 0.0) ** 2
    own = max(0.0, (rows.stderr**2).mean() - shared)
    # The log of an unbiased estimate is low by half its variance, and that does not average out.
    stderr = float(np.sqrt(shared + own / count + own**2 / 4))
    if count > 1 and np.isfinite(rows.value).all():
        diagnostics["row_stderr"] = float(rows.value.std(ddof=1) / np.sqrt(count))
    return estimate(float(rows.value.mean()), stderr, rows.method, diagnostics, rows.warnings)


def log_prob(query: Query, data: Any) -> Estimate[Array]:
    units = query.model.units
    rows = observed_rows(units, data, missing=True)
    value, error = np.zeros((2, len(rows)))
    complaints: list[str | None] = []
    for numbers, clamped, values in by_missing_pattern(query.model, rows) if len(rows) else ():
        if query.method == "raise":
            sums = importance.reverse(query, clamped, values)
            value[numbers], error[numbers] = sums.value, sums.stderr
        else:
            found = _row_sums(query.preferring_exact(), clamped, values, "the rows' weights")
            value[numbers], error[numbers] = found[:2]
            complaints.append(found[2])
    if query.method == "raise" or not len(rows):
        return estimate(value, error, "raise" if len(rows) else "exact")

    if len(units.inputs):
        inputs = rows[:, units.role[units.observed] == Role.INPUT]
        log_z, log_z_error, complaint = _row_sums(query, units.inputs, inputs, "the rows' log Z")
        error = np.hypot(error, log_z_error)
        method = "ais" if error.any() else "exact"
        return estimate(value - log_z, error, method, {}, [*complaints, complaint])

    total = log_partition(query, None)
    diagnostics = {"log_z": total.value, "log_z_stderr": total.stderr, **total.diagnostics}
    method = "exact" if total.exact and not error.any() else "ais"
    complaints += total.warnings
    return estimate(
        value - total.value, np.hypot(error, total.stderr), method, diagnostics, complaints
    )


def _row_sums(
    query: Query, clamped: Array, rows: Array, what: str
) -> tuple[Array, Array, str | None]:
    found = query.exactly(exact.log_partition, clamped, rows)
    if found is not None:
        return found, np.zeros(len(rows)), None
    if len(clamped) > len(query.model.units.inputs):
        # The effort that was asked for is meant for log Z, which is one sum, not one a row.
        query = replace(query, effort=Effort(target_error=query.effort.target_error))
    sums = importance.forward(query, clamped, rows)
    return sums.value, sums.stderr, sums.complaint(what, query.effort.target_error)
