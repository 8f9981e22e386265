"""The verifier: what must hold of every model, whoever built it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, is_ordered
from pgmbm.ir.indexing import rows_ascend
from pgmbm.ir.precision import check_normalisable
from pgmbm.ir.terms import product_scopes, table_scopes
from pgmbm.ir.unit_types import UNIT_TYPES
from pgmbm.ir.units import Role, Units

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def verify(model: Model) -> None:
    """Raise `InvalidValueError` unless the model is canonical and its Z is finite."""
    units = model.units
    _verify_units(units)
    if isinstance(model.offset, float) and not np.isfinite(model.offset):
        raise InvalidValueError(f"the offset must be finite, not {model.offset}")
    for group in model.products.values():
        _verify_index(group, units.n_slots)
        if not rows_ascend(units.owners(group.index)):
            raise InvalidValueError("a product names one unit twice")
        if group.weights.dtype != object and (bad := ~np.isfinite(group.weights)).any():
            raise InvalidValueError(
                f"the weight of {product_scopes(units, group.index[bad][:1])[0]} is "
                f"{group.weights[bad][0]}; a hard constraint needs a table"
            )
    for group in model.table_groups:
        _verify_index(group, len(units))
        if (units.n_states[group.index] != group.weights.shape[1:]).any():
            raise InvalidValueError("a table's shape differs from the states of its units")
        _verify_table_entries(units, group)
    check_normalisable(model)


def _verify_units(units: Units) -> None:
    if not np.isin(units.kind, list(UNIT_TYPES)).all() or (units.role >= len(Role)).any():
        raise InvalidValueError("a unit has an unknown type or role")
    expected = 2 * units.is_two_state
    if not np.where(units.is_one_hot, units.n_states >= 1, units.n_states == expected).all():
        raise InvalidValueError("a unit's number of states does not fit its type")
    if len(bad := np.flatnonzero(~(np.isfinite(units.sigma) & (units.sigma > 0)))):
        raise InvalidValueError(f"the sigma of {units.label(bad[0])!r} is {units.sigma[bad[0]]}")


def _verify_index(group: Factors, size: int) -> None:
    index = group.index
    if index.size == 0 or index.min() < 0 or index.max() >= size:
        raise InvalidValueError(f"a factor group is empty, or leaves the indices 0 to {size - 1}")
    if not (rows_ascend(index) and is_ordered(index)):
        raise InvalidValueError("a factor group is not sorted, or holds a factor twice")


def _verify_table_entries(units: Units, group: Factors) -> None:
    if group.weights.dtype == object:
        return
    largest = group.weights.reshape(len(group), -1).max(axis=1)
    if (bad := ~np.isfinite(largest)).any():
        fault = "forbids every state" if largest[bad][0] < 0 else f"holds {largest[bad][0]}"
        scope = table_scopes(units, group.index[bad][:1])[0]
        raise InvalidValueError(f"the table over {scope} {fault}")
