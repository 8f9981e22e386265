"""Training on standardised Gaussian columns, for a model that speaks the data's own units."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.rows import Rows, chunks, columns_of, mapped
from pgmbm.ir.units import Role, Units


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
