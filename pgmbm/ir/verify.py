"""The verifier: what must hold of every model, whoever built it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, is_ordered
from pgmbm.ir.indexing import count_in_rows, rows_ascend
from pgmbm.ir.terms import product_scopes, table_scopes
from pgmbm.ir.units import UNIT_TYPES, Role, Units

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
    model.linear.verify(units)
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


_MAX_GATE_STATES = 2**12
_MAX_DENSE_SIZE = 2000


def check_normalisable(model: Model) -> None:
    """Refuse a model unless its precision matrix is positive definite in every discrete state.

    Scaled by sigma, that matrix is I - C(gates), where the gates are the other units of the
    factors that join two Gaussians. It is positive definite if C's eigenvalues are below 1.
    """
    units = model.units
    couplings = _gaussian_couplings(model)
    if not couplings or any(gated.weights.dtype == object for _, gated in couplings):
        return
    coupled = np.unique(np.concatenate([pairs.ravel() for pairs, _ in couplings]))
    pairs = np.concatenate([pairs for pairs, _ in couplings])
    weights = np.concatenate([gated.weights for _, gated in couplings])
    weights = weights * units.sigma[pairs].prod(axis=1)
    pairs = np.searchsorted(coupled, pairs)
    is_gated = np.concatenate([np.full(len(gated), gated.order > 0) for _, gated in couplings])
    gate_slots = np.concatenate([gated.index[gated.weights != 0].ravel() for _, gated in couplings])
    gates = np.unique(units.slot_unit[gate_slots])
    if len(unbounded := gates[units.is_real[gates]]):
        raise InvalidValueError(
            f"Z is not finite: the unbounded input {units.label(unbounded[0])!r} scales the "
            f"coupling of two Gaussian units"
        )

    def largest(values: Array) -> float:
        return _largest_eigenvalue(pairs, values, len(coupled))

    # By Weyl's inequality this bounds the eigenvalue in all states of the gates at once.
    if largest(weights * ~is_gated) + largest(np.abs(weights) * is_gated) < 1 - 1e-12:
        return
    if math.prod(units.n_states[gates].tolist()) > _MAX_GATE_STATES:
        raise InvalidValueError(
            f"cannot show that Z is finite: {len(gates)} discrete units switch couplings between "
            f"Gaussian units that may be too strong; shrink those weights or the sigmas"
        )
    for slot_values in _gate_states(units, gates):
        active = np.concatenate([slot_values[gated.index].prod(axis=1) for _, gated in couplings])
        if (eigenvalue := largest(weights * active)) >= 1 - 1e-12:
            raise InvalidValueError(
                f"Z is not finite: the precision of the Gaussian units is not positive definite "
                f"(their coupling has eigenvalue {eigenvalue:.4g}, which must be below 1); "
                f"shrink those weights or the sigmas"
            )


def _gaussian_couplings(model: Model) -> list[tuple[Array, Factors]]:
    """The factors that join two modelled Gaussians: those units (n, 2), and the other slots."""
    units = model.units
    if len(units.gaussians) < 2:
        return []
    is_gaussian = np.isin(units.slot_unit, units.gaussians)
    found = []
    for group in model.products.values():
        count = count_in_rows(is_gaussian, group.index)
        if count.max() > 2:
            scope = product_scopes(units, group.index[count > 2][:1])[0]
            raise InvalidValueError(
                f"the factor {scope} holds more than two Gaussian units, so Z is not finite"
            )
        rows = count == 2
        if rows.any():
            coupling = group.take(rows)
            mask = is_gaussian[coupling.index]
            pairs = units.slot_unit[coupling.index[mask].reshape(-1, 2)]
            found.append((pairs, next(coupling.keeping(~mask))))
    return found


def _gate_states(units: Units, gates: Array) -> Iterator[Array]:
    numbers = np.zeros((1, len(units)), np.int64)
    for combination in itertools.product(*map(range, units.n_states[gates])):
        numbers[0, gates] = combination
        yield units.slot_values(units.values_from_numbers(numbers))[0]


def _largest_eigenvalue(pairs: Array, values: Array, size: int) -> float:
    from scipy.sparse import coo_array
    from scipy.sparse.linalg import eigsh

    if not values.any():
        return 0.0
    upper = coo_array((values, pairs.T), shape=(size, size)).tocsr()
    matrix = upper + upper.T
    if size <= _MAX_DENSE_SIZE:
        return float(np.linalg.eigvalsh(matrix.toarray())[-1])
    start = np.cos(np.arange(size))  # fixed, so that the verdict is too
    return float(eigsh(matrix, k=1, which="LA", v0=start, return_eigenvectors=False)[0])
