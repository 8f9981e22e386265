"""Marginals, moments and the posterior means of rows."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.averages import average
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.query import Query, by_missing_pattern, given
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import mean_statistics, split
from pgmbm.ir.terms import Scope, product_scopes
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Label, Role, State, Units


def slot_means(query: Query, clamped: Array, rows: Array) -> Estimate[Array]:
    """For each row, the mean of every slot and then the variance of every modelled Gaussian."""
    found = query.exactly(exact.marginals, clamped, rows)
    if found is not None:
        value = np.hstack(found)
        return estimate(value, np.broadcast_to(0.0, value.shape), "exact")
    units = query.model.units
    gaussians, is_free = units.first_slot[units.gaussians], ~np.isin(units.gaussians, clamped)

    def first_and_second(slots: Array) -> Array:
        squares = slots[..., gaussians].astype(float) ** 2
        return np.hstack([slots.mean(axis=0, dtype=float), squares.mean(axis=0)])

    def centred(means: Array) -> Array:
        variances = means[:, units.n_slots :] - means[:, gaussians] ** 2
        return np.hstack([means[:, : units.n_slots], np.maximum(variances, 0) * is_free])

    resolution = np.append(_jumps(units, clamped)[units.slot_unit], np.zeros(len(gaussians)))
    return average(query, clamped, rows, first_and_second, centred, resolution=resolution)


def _jumps(units: Units, clamped: Array) -> Array:
    """How far each unit's slots move when it changes state: 0 if Gaussian or unable to."""
    jumps = (units.n_states > 1) * np.where(units.kind == Kind.SPIN, 2.0, 1.0)
    jumps[clamped] = 0
    return jumps


def marginals(query: Query, evidence: Mapping[Any, Any] | None) -> Estimate[dict[Label, Array]]:
    units = query.model.units
    found = slot_means(query, *given(query.model, evidence))
    value, stderr = _by_unit(units, found.value[0], 1), _by_unit(units, found.stderr[0], 0)
    return replace(found, value=value, stderr=stderr)  # type: ignore[arg-type, return-value]


def _by_unit(units: Units, vector: Array, whole: int) -> dict[Label, Array]:
    """State probabilities, or a Gaussian's (mean, variance). With `whole` 0, their errors."""
    first = vector[units.first_slot]
    high = np.where(units.kind == Kind.SPIN, (whole + first) / 2, first).clip(0, 1)
    pairs = np.column_stack([1 - high if whole else high, high])
    is_gaussian = units.kind == Kind.GAUSSIAN
    pairs[is_gaussian] = first[is_gaussian, None] * [1, 0]
    pairs[units.gaussians, 1] = vector[units.n_slots :]
    found = dict(zip(units.labels, pairs, strict=True))
    for index in np.flatnonzero(units.kind == Kind.CATEGORICAL).tolist():
        found[units.label(index)] = vector[units.slots(np.array([index]))]
    return found


def posterior_means(query: Query, data: Any, role: Role) -> Estimate[Array]:
    """For each row, the means of the slots of the units with this role. NaN is summed out."""
    units = query.model.units
    rows = observed_rows(units, data, fractions=True, missing=True)
    wanted = units.slots(np.flatnonzero(units.role == role))
    value, stderr = np.zeros((2, len(rows), len(wanted)))
    method = "exact"
    complaints: list[str] = []
    for numbers, clamped, values in by_missing_pattern(query.model, rows) if len(rows) else ():
        found = slot_means(query, clamped, values)
        value[numbers], stderr[numbers] = found.value[:, wanted], found.stderr[:, wanted]
        method = method if found.exact else found.method
        complaints += found.warnings
    return estimate(value, stderr, method, {}, complaints[:1])


def moments(query: Query, data: Any) -> Estimate[dict[Scope, float]]:
    """Free moments, or their mean over the rows of `data` when clamped."""
    model = query.model
    if data is None:
        groups = [(np.zeros(1), *given(model, None))]
    else:
        groups = list(by_missing_pattern(model, observed_rows(model.units, data, missing=True)))
    if not (count := sum(len(numbers) for numbers, _, _ in groups)):
        raise InvalidValueError("the data has no rows")
    parts = [_summed_moments(query, clamped, rows) for _, clamped, rows in groups]
    value = np.sum([part.value for part in parts], axis=0) / count
    stderr = np.sqrt(np.sum([part.stderr**2 for part in parts], axis=0)) / count
    scopes, least_sure = statistic_scopes(model), min(parts, key=lambda part: part.exact)
    return estimate(
        dict(zip(scopes, value.tolist(), strict=True)),
        dict(zip(scopes, stderr.tolist(), strict=True)),
        least_sure.method,
        least_sure.diagnostics,
        [warning for part in parts for warning in part.warnings][:1],
    )


def _summed_moments(query: Query, clamped: Array, rows: Array) -> Estimate[Array]:
    found = query.exactly(exact.moments, clamped, rows, np.ones(len(rows)))
    if found is not None:
        return estimate(found[1], np.zeros_like(found[1]), "exact")
    model = query.model

    def statistics(slots: Array) -> Array:
        states = model.units.values_from_slots(np.concatenate(slots))
        return mean_statistics(model, states) * slots.shape[1]

    jumps, resolution = _jumps(model.units, clamped), np.zeros_like(query.parameters)
    for scopes, part in zip(unit_scopes(model), split(model, resolution)[0], strict=True):
        part.T[:] = jumps[scopes].max(axis=1, initial=0)
    resolution[query.parameters == -np.inf] = 0
    return average(query, clamped, rows, statistics, pool_rows=True, resolution=resolution)


def statistic_scopes(model: Model) -> list[Scope]:
    """A key for each parameter: a term's labels, a table entry's states, or (x, x) for a square."""
    units = model.units
    scopes = [s for group in model.products.values() for s in product_scopes(units, group.index)]
    for group in model.table_groups:
        for row in group.index:
            states = ([State(units.label(i), s) for s in range(units.n_states[i])] for i in row)
            scopes += itertools.product(*states)
    return scopes + [(units.label(index),) * 2 for index in units.gaussians]
