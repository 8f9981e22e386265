"""What is settled about the data and the model before the first step."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.parameters import parameters, split, with_parameters
from pgmbm.ir.rows import Rows, row_chunks, take
from pgmbm.ir.units import Role


def weighted_rows(rows: Rows, sample_weight: Any) -> tuple[Rows, Array]:
    """The rows that count, and their weights scaled to a mean of 1."""
    if len(rows) == 0:
        raise InvalidValueError("the data has no rows")
    if sample_weight is None:
        return rows, np.ones(len(rows))
    try:
        weights = np.asarray(sample_weight, float)
    except (TypeError, ValueError):
        raise InvalidValueError("sample_weight must hold numbers") from None
    if weights.shape != (len(rows),):
        raise InvalidValueError(
            f"{len(rows)} rows were given sample weights of shape {weights.shape}"
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise InvalidValueError("sample weights must be finite, 0 or more, and not all zero")
    if weights.min() == 0:
        rows, weights = take(rows, np.flatnonzero(weights)), weights[weights > 0]
    return rows, weights / weights.mean()


def require_allowed(model: Model, rows: Rows) -> None:
    """Refuse a row that a table over observed units forbids: it has no likelihood to raise."""
    units = model.units
    column = np.full(len(units), -1)
    column[units.observed] = np.arange(len(units.observed))
    for group in model.table_groups:
        is_hard = (group.weights == -np.inf).reshape(len(group), -1).any(axis=1)
        hard = group.take(is_hard & (column[group.index] >= 0).all(axis=1))
        lowest = units.low[hard.index]
        for chunk in row_chunks(len(rows), hard.index.size + len(units)) if len(hard) else ():
            values = rows[chunk][:, column[hard.index]].astype(float)
            is_whole = ((values == lowest) | ((values > 0) & (values % 1 == 0))).all(axis=2)
            numbers = np.moveaxis(np.fmax(values, 0).astype(int), 2, 0)
            is_broken = is_whole & (hard.weights[(np.arange(len(hard)), *numbers)] == -np.inf)
            if is_broken.any():
                row, table = np.argwhere(is_broken)[0]
                scope = tuple(units.label(index) for index in hard.index[table])
                raise InvalidValueError(
                    f"a row of the data breaks a hard constraint: the table over {scope} forbids "
                    f"the values {values[row, table].astype(int).tolist()}; leave such rows out"
                )


def with_base_rates(model: Model, rows: Rows, row_weights: Array) -> Model:
    """Note the mean and variance of each observed slot in the data."""
    units = model.units
    rates = np.full((units.n_slots, 2), np.nan)
    rates[units.slots(units.observed)] = slot_rates(units.take(units.observed), rows, row_weights)
    return replace(model, notes=replace(model.notes, base_rates=rates))


def with_data_biases(model: Model, n_rows: int) -> Model:
    """Set the discrete visible units' biases so that alone they would have their base rates."""
    assert model.notes.base_rates is not None
    units, rates = model.units, model.notes.base_rates[:, :1]
    fields = np.full(units.n_slots, np.nan)
    chosen = np.flatnonzero((units.role == Role.VISIBLE) & ~units.is_real)
    for kind, _, slots in units.batches(chosen):
        none = np.zeros((*slots.shape, 1))
        # One more row, spread over all states, keeps the bias of an unseen state finite.
        means = (n_rows * rates[slots] + kind.mean(none, none)) / (n_rows + 1)
        fields[slots] = kind.field_for(means, none)[..., 0]
    vector = parameters(model)
    if (biases := model.products.get(1)) is not None:
        found = fields[biases.index[:, 0]]
        vector[: len(biases)] = np.where(np.isnan(found) | biases.frozen, biases.weights, found)
    return with_parameters(model, vector)


def gaussian_deviations(model: Model) -> Array:
    """Each modelled Gaussian's standard deviation in the data, or 0 if it is hidden."""
    assert model.notes.base_rates is not None
    variance = model.notes.base_rates[model.units.first_slot[model.units.gaussians], 1]
    return np.sqrt(np.nan_to_num(variance))


def break_symmetry(model: Model, rng: np.random.Generator) -> Model:
    """Give small random weights to hidden units that have none but zeros: a saddle point."""
    if all(group.weights.all() for group in model.factor_groups if group.order > 1):
        return model
    units = model.units
    is_idle, degree = units.role == Role.HIDDEN, np.zeros(len(units))
    scopes = list(unit_scopes(model))
    for group, scope in zip(model.factor_groups, scopes, strict=True):
        if group.order > 1:
            is_live = group.weights.reshape(len(group), -1).any(axis=1)
            is_idle[scope.compress(is_live, axis=0)] = False
            degree += np.bincount(scope.ravel(), minlength=len(units))
    if not (is_idle & (degree > 0)).any():
        return model
    vector = parameters(model)
    for group, scope, part in zip(
        model.factor_groups, scopes, split(model, vector)[0], strict=True
    ):
        if group.order > 1:
            chosen = is_idle[scope].any(axis=1) & ~group.frozen
            members = scope[chosen]
            scale = 0.3 / np.sqrt(degree[members].max(axis=1)) / units.sigma[members].prod(axis=1)
            part[chosen] = (rng.standard_normal(part[chosen].shape).T * scale).T
    return with_parameters(model, vector)
