"""How far a model's moments are from the data's, and where they can never meet."""

import itertools
from statistics import NormalDist

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import warn
from pgmbm.ir.factors import row_keys
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.printer import format_scope
from pgmbm.ir.terms import Scope, product_scopes
from pgmbm.ir.units import Role, State
from pgmbm.train.history import MomentCheck

_FALSE_ALARM_RATE = 0.05
_ROUNDING = 1e-10
#: Above this order, the 2^order joint states of a product's units are not looked through.
_MAX_TABULATED_ORDER = 4


def compare(model: Model, clamped: Array, free: Array, n_rows: float, fixed: Array) -> MomentCheck:
    """Judge the moments from `n_rows` rows. `fixed` lists the parameters that were not trained."""
    gaps = _gaps_in_errors(model, clamped, free, n_rows)
    is_trained = np.ones(len(gaps), bool)
    is_trained[fixed] = False
    allowed = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / 2 / max(1, len(gaps)))
    wide = np.flatnonzero(gaps > allowed)
    wide = wide[np.argsort(-gaps[wide], kind="stable")]
    unbounded = _scopes(model, _unbounded(model, np.where(is_trained, clamped, np.nan)))
    if unbounded:
        named = "; ".join(map(format_scope, unbounded[:5])) + "; ..." * (len(unbounded) > 5)
        warn(
            f"the best weight is infinite for {len(unbounded)} of the terms ({named}), as a state "
            f"of their units never occurs in the data; weight_decay and epochs decide those weights"
        )
    return MomentCheck(
        largest_gap=float(gaps[is_trained].max(initial=0)),
        allowed_gap=allowed,
        unmet=_scopes(model, wide[is_trained[wide]]),
        unmet_frozen=_scopes(model, wide[~is_trained[wide]]),
        unbounded=unbounded,
    )


def _gaps_in_errors(model: Model, clamped: Array, free: Array, n_rows: float) -> Array:
    """|clamped - free|, over the standard error that the moment would have in `n_rows` rows.

    A statistic's mean square is exact for indicators and for spins. For other mixtures of types
    it is taken as a bound, or from its factors, so the error is an approximation there.
    """
    units = model.units
    assert model.notes.base_rates is not None
    mean, variance = model.notes.base_rates.T
    may_be_negative = (units.is_spin | units.is_real)[units.slot_unit]
    real_square = mean**2 + variance
    real_square[units.first_slot[units.gaussians]] = split(model, clamped)[1]
    slot_square = np.where(units.is_real[units.slot_unit], real_square, 1)

    middle = (clamped + free) / 2
    mean_square = middle.copy()  # an indicator is its own square
    parts, squares = split(model, mean_square)
    scale = np.ones(len(middle))  # of one row's statistic
    scales, square_scales = split(model, scale)
    for group, part, size in zip(model.products.values(), parts, scales, strict=False):
        is_signed = may_be_negative[group.index].any(axis=1)
        part[is_signed] = size[is_signed] = slot_square[group.index[is_signed]].prod(axis=1)
    gaussian_mean = np.nan_to_num(mean[units.first_slot[units.gaussians]])
    square_scales[:] = squares**2
    squares[:] = 3 * squares**2 - 2 * gaussian_mean**4
    spread = np.maximum(mean_square - middle**2, 0) + scale / n_rows  # one row's worth, at least
    return np.abs(clamped - free) / np.sqrt(np.maximum(spread / n_rows, np.finfo(float).tiny))


def _unbounded(model: Model, moments: Array) -> Array:
    """The parameters, over visible discrete units, that can rule out a state unseen in the data.

    `moments` is NaN for a parameter that was not trained.
    """
    units = model.units
    is_plain = (units.role == Role.VISIBLE) & ~units.is_real
    found = np.zeros(len(moments), bool)
    masks, parts = split(model, found)[0], split(model, moments)[0]
    by_order = dict(zip(model.products, parts, strict=False))
    for group, mask in zip(model.products.values(), masks, strict=False):
        rows = np.flatnonzero(is_plain[units.slot_unit[group.index]].all(axis=1))
        index, moment = group.index[rows], by_order[group.order][rows]
        is_spin = units.is_spin[units.slot_unit[index]]
        mask[rows] = (moment > 1 - _ROUNDING) | (moment < _ROUNDING - is_spin.any(axis=1))
        if len(rows) and group.order <= _MAX_TABULATED_ORDER:
            shares = _joint_shares(model, by_order, index, is_spin)
            mask[rows] |= (shares < _ROUNDING).any(axis=1)
    tables = slice(len(model.products), None)
    for group, mask, part in zip(model.table_groups, masks[tables], parts[tables], strict=True):
        mask[:] = ((part < _ROUNDING).T & is_plain[group.index].all(axis=1)).T
    return np.flatnonzero(found)


def _joint_shares(model: Model, moments: dict[int, Array], index: Array, is_spin: Array) -> Array:
    """(products, 2^order): how often the slots of each product take each joint state.

    A state's indicator is a sum of products of those slots. Its share is NaN if one of them is not
    trained, because then no change of weights lowers that state alone.
    """
    count, order = index.shape
    table = np.ones((*[2] * order, count))
    for subset in itertools.islice(itertools.product((0, 1), repeat=order), 1, None):
        table[subset] = _look_up(model, moments, index[:, np.flatnonzero(subset)])
    for axis, spin in enumerate(is_spin.T):
        without, having = np.moveaxis(table, axis, 0)
        on = np.where(spin, (without + having) / 2, having)
        table = np.stack([without - on, on], axis)
    return table.reshape(-1, count).T


def _look_up(model: Model, moments: dict[int, Array], index: Array) -> Array:
    """The moments of these products, or NaN where the model has none."""
    order = index.shape[1]
    if order not in moments:
        return np.full(len(index), np.nan)
    known, wanted = row_keys(model.products[order].index, index)
    place = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return np.where(known[place] == wanted, moments[order][place], np.nan)


def _scopes(model: Model, positions: Array) -> tuple[Scope, ...]:
    """The keys that `Program.moments` has for these parameters, without spelling out the rest."""
    units, first = model.units, 0
    found: dict[int, Scope] = {}
    for group in model.factor_groups:
        inside = positions[(first <= positions) & (positions < first + group.weights.size)]
        rows, *states = np.unravel_index(inside - first, group.weights.shape)
        if states:
            scopes: list[Scope] = [
                tuple(State(units.label(i), int(s)) for i, s in zip(row, state, strict=True))
                for row, state in zip(group.index[rows], np.transpose(states), strict=True)
            ]
        else:
            scopes = product_scopes(units, group.index[rows])
        found.update(zip(inside.tolist(), scopes, strict=True))
        first += group.weights.size
    for position in positions[positions >= first].tolist():
        found[position] = (units.label(units.gaussians[position - first]),) * 2
    return tuple(found[position] for position in positions.tolist())
