"""Before the first step: checks of the data and the model, first weights, and standardising."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, refuse_constraints
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.parameters import parameters, split, with_parameters
from pgmbm.ir.rows import Rows, chunks, columns_of, mapped, row_chunks, take
from pgmbm.ir.ties import tied_positions
from pgmbm.ir.units import Role, Units

#: Hidden bits are *sparse* if a smaller share of them is on.
_SPARSE = 0.25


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


def require_trainable(model: Model) -> None:
    """Refuse a group of hidden units that no path of factors joins to the data.

    A sparse topology may leave single units out, and that is no mistake.
    """
    refuse_constraints("training", model)
    units, hidden = model.units, model.units.hidden
    if not (units.role == Role.VISIBLE).any() or not model.n_parameters:
        raise InvalidValueError("training needs a model with visible units and factors")
    scopes = [units.owners(g.index) for g in model.products.values() if g.order > 1]
    scopes += [g.index for g in model.table_groups]
    is_reached, groups = units.role != Role.HIDDEN, units.group[hidden]
    while len(idle := hidden[~np.isin(groups, groups[is_reached[hidden]])]):
        n_before = is_reached.sum()
        for index in scopes:
            is_reached[index[is_reached[index].any(axis=1)]] = True
        if is_reached.sum() == n_before:
            raise InvalidValueError(
                f"the hidden unit {units.label(int(idle[0]))!r} and the rest of its group are "
                f"joined to no observed unit, so they cannot learn; add terms or a pass, as in "
                f"compile(model, [pgmbm.passes.Dense()]), or leave them out"
            )


def with_base_rates(model: Model, rows: Rows, row_weights: Array) -> Model:
    """Note the mean and variance of each observed slot in the data."""
    units = model.units
    rates = np.full((units.n_slots, 2), np.nan)
    rates[units.slots(units.observed)] = slot_rates(units.take(units.observed), rows, row_weights)
    return replace(model, notes=replace(model.notes, base_rates=rates))


def with_hidden_rates(model: Model, means: Array) -> Model:
    """Note sparse hidden bits' rates too, from the `means` of all slots, NaN if not tracked.

    AIS would otherwise start with half of them on, far from any state that the model visits.
    Where about half are on anyway, their rates gain it little.
    """
    assert model.notes.base_rates is not None
    units = model.units
    slots = units.first_slot[units.hidden[units.is_bit[units.hidden]]]
    if not (len(slots) and means[slots].mean() < _SPARSE):
        return model
    rates, own = model.notes.base_rates.copy(), means[slots]
    rates[slots] = np.column_stack([own, own * (1 - own)])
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
    return _with_untied(model, vector)


def _with_untied(model: Model, vector: Array) -> Model:
    """These parameters, but for the tied ones."""
    at = tied_positions(model)
    vector[at] = parameters(model)[at]
    return with_parameters(model, vector)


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
    return _with_untied(model, vector)


class Scaling(NamedTuple):
    """y = shift + scale x, with one entry a unit."""

    shift: Array
    scale: Array

    def inverse(self) -> "Scaling":
        return Scaling(-self.shift / self.scale, 1 / self.scale)


def standardised(model: Model, rows: Rows) -> tuple[Model, Rows, Scaling]:
    """The model and rows to train on, and the scaling that leads back to the data's units.

    A model that was never trained has weights that suit any data, so they are kept as they are.
    """
    if any(group.frozen.any() for group in model.products.values()):
        raise InvalidValueError("standardize would change frozen weights; scale the data yourself")
    units, observed = model.units, model.units.observed
    is_real = units.is_real[observed]
    rates = slot_rates(units.take(observed[is_real]), columns_of(rows, is_real), np.ones(len(rows)))
    mean, deviation = np.nan_to_num(rates[:, 0]), np.sqrt(rates[:, 1])
    back = Scaling(np.zeros(len(units)), np.ones(len(units)))
    back.shift[observed[is_real]] = mean
    back.scale[observed[is_real]] = np.where(deviation > 1e-10 * np.abs(mean), deviation, 1)
    if model.notes.base_rates is not None:
        model = rescaled(model, back.inverse())
    shift, scale = back.shift[observed], back.scale[observed]
    if is_real.any():
        rows = mapped(rows, partial(_standard_scores, shift, scale))
    return model, rows, back


def _standard_scores(shift: Array, scale: Array, rows: Array) -> Array:
    return (rows - shift) / scale


def log_factor(units: Units, rows: Rows, row_weights: Array, back: Scaling) -> float:
    """What the mean log-likelihood of standardised rows gains in the data's own units."""
    logs = np.where(units.role == Role.VISIBLE, -np.log(back.scale), 0)[units.observed]
    each = np.concatenate([~np.isnan(chunk) @ logs for chunk in chunks(rows)])
    return float(np.average(each, weights=row_weights))


def rescaled(model: Model, scaling: Scaling) -> Model:
    """The model that gives y the energy that `model` gives x."""
    units = model.units
    shift, scale = (part[units.slot_unit] for part in scaling)
    products = [part for g in model.products.values() for part in _substituted(g, shift, scale)]
    sigma = units.sigma.copy()
    sigma[units.gaussians] *= scaling.scale[units.gaussians]
    centre, precision = scaling.shift[units.gaussians], sigma[units.gaussians] ** -2
    products.append(Factors.of(units.first_slot[units.gaussians, None], centre * precision))
    notes = model.notes
    if notes.base_rates is not None:
        mean, variance = notes.base_rates.T
        rates = np.column_stack([shift + scale * mean, scale**2 * variance])
        notes = replace(notes, base_rates=rates)
    offset = model.offset - centre**2 @ precision / 2
    return assemble(units.with_columns(sigma=sigma), products, model.table_groups, offset, notes)


def _substituted(group: Factors, shift: Array, scale: Array) -> list[Factors]:
    """Multiply out x = (y - shift) / scale in each place of each product."""
    index, weights = group.index, group.weights / scale[group.index].prod(axis=1)
    keep = np.ones(index.shape, bool)
    for place in range(group.order):
        moved = np.flatnonzero(shift[index[:, place]])
        weights = np.append(weights, -weights[moved] * shift[index[moved, place]])
        index = np.concatenate([index, index[moved]])
        keep = np.concatenate([keep, keep[moved] & (np.arange(group.order) != place)])
    return list(Factors.of(index, weights).keeping(keep))
