"""How far a model's moments are from the data's, and where they can never meet."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Role

_ROUNDING = 1e-9


def gaps_in_errors(model: Model, clamped: Array, free: Array, n_rows: float) -> Array:
    """|clamped - free|, over the standard error that the moment would have in `n_rows` rows.

    A statistic's mean square is exact for indicators and for spins. For other mixtures of types
    it is taken as a bound, or from its factors, so the error is an approximation there.
    """
    units = model.units
    assert model.notes.base_rates is not None
    mean, variance = model.notes.base_rates.T
    kind = units.kind[units.slot_unit]
    real_square = np.where(np.isnan(mean), units.sigma[units.slot_unit] ** 2, mean**2 + variance)
    slot_square = np.where(kind == Kind.GAUSSIAN, real_square, 1)

    middle = (clamped + free) / 2
    mean_square = middle.copy()  # an indicator is its own square
    parts, squares = split(model, mean_square)
    for group, part in zip(model.products.values(), parts, strict=False):
        is_signed = np.isin(kind[group.index], (Kind.SPIN, Kind.GAUSSIAN)).any(axis=1)
        part[is_signed] = slot_square[group.index[is_signed]].prod(axis=1)
    gaussian_mean = np.nan_to_num(mean[units.first_slot[units.gaussians]])
    squares[:] = 3 * squares**2 - 2 * gaussian_mean**4
    spread = np.maximum(mean_square - middle**2, 0) + 1 / n_rows  # one row's worth, at least
    return np.abs(clamped - free) / np.sqrt(spread / n_rows)


def unbounded(model: Model, clamped: Array) -> Array:
    """A mask of the factors over visible discrete units that are extreme in every row.

    That includes a pair of bits that are always equal, or of which one implies the other.
    """
    units = model.units
    assert model.notes.base_rates is not None
    mean = model.notes.base_rates[:, 0]
    is_plain = (units.role == Role.VISIBLE) & (units.kind != Kind.GAUSSIAN)
    found = np.zeros(len(clamped), bool)
    masks, moments = split(model, found)[0], split(model, clamped)[0]
    for number, group in enumerate(model.factor_groups):
        moment = moments[number]
        if number >= len(model.products):
            masks[number][:] = ((moment < _ROUNDING).T & is_plain[group.index].all(axis=1)).T
            continue
        members = units.slot_unit[group.index]
        has_spin = (units.kind[members] == Kind.SPIN).any(axis=1)
        ceiling = np.where(has_spin | (group.order == 1), 1, mean[group.index].min(axis=1))
        is_extreme = (moment > ceiling - _ROUNDING) | (moment < _ROUNDING - has_spin)
        masks[number][:] = is_extreme & is_plain[members].all(axis=1)
    return found
