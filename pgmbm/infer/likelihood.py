"""log Z, and the log-probabilities of rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import exact, importance
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.patterns import by_missing_pattern, ever_given, solved
from pgmbm.infer.query import Effort, Query, given
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError, condition
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, has_missing, mapped, take
from pgmbm.ir.units import Role

_NO_UNITS, _NO_VALUES = np.empty(0, np.int64), np.empty((1, 0))
#: For each of many rows with missing cells, which are few beside those that it gives.
_GAP_SWEEPS = 100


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
    value, stderr = float(sums.value[0]), float(sums.stderr[0])
    return estimate(value, stderr, "ais", diagnostics, [complaint], sums.log_weights[0])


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
    mean = float(rows.value.mean())
    return estimate(mean, stderr, rows.method, diagnostics, rows.warnings, rows.log_weights)


def log_prob(query: Query, data: Any) -> Estimate[Array]:
    units = query.model.units
    rows = streamed_rows(units, data, missing=True)
    if not len(rows):
        return estimate(np.zeros(0), np.zeros(0), "exact")
    if query.method == "raise":
        return _reversed(query, rows)
    # The effort that was asked for is meant for log Z, which is one sum, not one a row.
    # Rows with gaps only take it as a ceiling.
    brief = replace(query.preferring_exact(), effort=Effort(target_error=query.effort.target_error))
    value, error, complaints = _row_sums(brief, rows, "the rows' weights", query.effort)
    if len(units.inputs):
        is_input = units.role[units.observed] == Role.INPUT
        inputs = mapped(rows, lambda some: np.where(is_input, some, np.nan))
        log_z, log_z_error, more = _row_sums(query, inputs, "the rows' log Z", Effort())
        error = np.hypot(error, log_z_error)
        method = "ais" if error.any() else "exact"
        return estimate(value - log_z, error, method, {}, complaints + more)

    total = log_partition(query, None)
    diagnostics = {"log_z": total.value, "log_z_stderr": total.stderr, **total.diagnostics}
    method = "exact" if total.exact and not error.any() else "ais"
    value, error = value - total.value, np.hypot(error, total.stderr)
    complaints += total.warnings
    return estimate(value, error, method, diagnostics, complaints, total.log_weights)


def _row_sums(
    query: Query, rows: Rows, what: str, most: Effort
) -> tuple[Array, Array, list[str | None]]:
    value, error = np.zeros((2, len(rows)))
    complaints = []
    for numbers, found in solved(
        query, rows, lambda gaps, some: gaps.log_partition(query.parameters, some)
    ):
        if found is not None:
            value[numbers] = found
            continue
        clamped, some = ever_given(query.model.units, take(rows, numbers))
        effort = query.effort
        if has_missing(some):
            sweeps = int(np.clip(50_000 // len(some), _GAP_SWEEPS, 2000))
            effort = replace(effort, sweeps=min(sweeps, max(most.sweeps or sweeps, _GAP_SWEEPS)))
            if most.chains and most.chains < 512:
                effort = replace(effort, chains=int(np.clip(2 * most.chains // len(some), 4, 128)))
        sums = importance.forward(replace(query, effort=effort), clamped, some)
        value[numbers], error[numbers] = sums.value, sums.stderr
        complaints.append(sums.complaint(what, effort.target_error))
    return value, error, complaints


def _reversed(query: Query, rows: Rows) -> Estimate[Array]:
    value, error = np.zeros((2, len(rows)))
    (complete, patterns), complaints = by_missing_pattern(rows), []
    for numbers in filter(len, [complete, *patterns]):
        sums = importance.reverse(query, *ever_given(query.model.units, take(rows, numbers)))
        value[numbers], error[numbers] = sums.value, sums.stderr
        complaints.append(sums.complaint("the rows by RAISE", query.effort.target_error))
    return estimate(value, error, "raise", {}, list(filter(None, complaints))[:1])
