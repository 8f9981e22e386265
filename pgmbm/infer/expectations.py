"""Marginals and moments."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.mcmc import Average, jumps, markov_chain
from pgmbm.infer.missing import MaskedEngine, ever_given, solved
from pgmbm.infer.query import Query, given
from pgmbm.infer.sampler import always_given
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import mean_statistics, split
from pgmbm.ir.rows import Rows, take
from pgmbm.ir.terms import Scope, product_scopes
from pgmbm.ir.units import Label, State, Units


def slot_means(query: Query, clamped: Array, rows: Array) -> Estimate[Array]:
    """For each row, the mean of every slot and then the variance of every modelled Gaussian."""
    found = query.exactly(exact.marginals, clamped, rows)
    if found is None:
        return query.method.means(query, clamped, rows, np.arange(query.model.n_units))
    value = np.hstack(found)
    return estimate(value, np.broadcast_to(0.0, value.shape), "exact")


def marginals(query: Query, evidence: Mapping[Any, Any] | None) -> Estimate[dict[Label, Array]]:
    units = query.model.units
    found = slot_means(query, *given(query.model, evidence))
    value, stderr = _by_unit(units, found.value[0], 1), _by_unit(units, found.stderr[0], 0)
    return replace(found, value=value, stderr=stderr)  # type: ignore[arg-type, return-value]


def _by_unit(units: Units, vector: Array, whole: int) -> dict[Label, Array]:
    """State probabilities, or a Gaussian's (mean, variance). With `whole` 0, their errors."""
    first = vector[units.first_slot]
    high = np.where(units.is_spin, (whole + first) / 2, first).clip(0, 1)
    pairs = np.column_stack([1 - high if whole else high, high])
    is_gaussian = units.is_real
    pairs[is_gaussian] = first[is_gaussian, None] * [1, 0]
    pairs[units.gaussians, 1] = vector[units.n_slots :]
    found = dict(zip(units.labels, pairs, strict=True))
    for index in np.flatnonzero(units.is_one_hot).tolist():
        found[units.label(index)] = vector[units.slots(np.array([index]))]
    return found


def moments(query: Query, data: Any) -> Estimate[dict[Scope, float]]:
    """Free moments, or their mean over the rows of `data` when clamped."""
    model = query.model
    if data is None:
        given(model, None)
        data = np.full(len(model.units.observed), np.nan)
    rows = streamed_rows(model.units, data, missing=True)
    if not (count := len(rows)):
        raise InvalidValueError("the data has no rows")

    def solve(engine: MaskedEngine, some: Array) -> Array:
        return engine.moments(query.parameters, some, np.ones(len(some)))[1]

    total, sampled = np.zeros_like(query.parameters), []
    for numbers, found in solved(query, rows, solve, needs_moments=True):
        if found is None:
            sampled.append(_sampled_moments(query, take(rows, numbers)))
        else:
            total += found
    parts = [*sampled, estimate(total, np.zeros_like(total), "exact")]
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


def _sampled_moments(query: Query, rows: Rows) -> Estimate[Array]:
    """Summed over the rows."""
    model = query.model
    clamped, rows = ever_given(model.units.observed, rows)

    def statistics(slots: Array) -> Array:
        states = model.units.values_from_slots(np.concatenate(slots))
        return mean_statistics(model, states) * slots.shape[1]

    sizes = jumps(model.units, always_given(clamped, rows))
    resolution = np.zeros_like(query.parameters)
    for scopes, part in zip(unit_scopes(model), split(model, resolution)[0], strict=True):
        part.T[:] = sizes[scopes].max(axis=1, initial=0)
    resolution[query.parameters == -np.inf] = 0
    what = Average(statistics, pools_rows=True, resolution=resolution)
    return markov_chain(query).average(query, clamped, rows, what)


def statistic_scopes(model: Model) -> list[Scope]:
    """A key for each parameter: a term's labels, a table entry's states, or (x, x) for a square."""
    units = model.units
    scopes = [s for group in model.products.values() for s in product_scopes(units, group.index)]
    for group in model.table_groups:
        for row in group.index:
            states = ([State(units.label(i), s) for s in range(units.n_states[i])] for i in row)
            scopes += itertools.product(*states)
    return scopes + [(units.label(index),) * 2 for index in units.gaussians]
