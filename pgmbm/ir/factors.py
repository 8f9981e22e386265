"""Factors, held in groups of arrays, and the one canonical form that every group is kept in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, read_only
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.expressions import as_weights
from pgmbm.ir.indexing import are_among, ascends, in_cache, rows_ascend
from pgmbm.ir.units import Units


@dataclass(frozen=True, eq=False)
class Factors:
    """n factors of order m: products of slots, or log-tables over units.

    For products, `index` (n, m) holds slots and `weights` is (n,). For tables, `index` holds
    units and `weights` is (n, states of the first unit, ..., states of the last).

    In a model each row of `index` ascends, and the rows are distinct and in lexicographic order.
    """

    index: Array
    weights: Array
    frozen: Array

    def __post_init__(self) -> None:
        read_only(self.index, self.weights, self.frozen)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, so that a copy's arrays are read-only too."""
        return Factors, (self.index, self.weights, self.frozen)

    @classmethod
    def of(cls, index: Any, weights: Any, frozen: Any = False) -> Factors:
        """Check and copy arrays from outside. A single weight or flag serves all factors."""
        index, weights = np.asarray(index), as_weights(weights)
        if index.ndim != 2 or (index.size and index.dtype.kind not in "iu"):
            raise InvalidValueError(
                f"a factor index must be an (n, order) array of integers, "
                f"not {index.dtype} of shape {index.shape}"
            )
        if weights.ndim == 0:
            weights = np.full(len(index), weights)
        frozen = np.array(frozen, bool)
        if frozen.ndim == 0:
            frozen = np.full(len(index), frozen)
        if not len(index) == len(weights) == len(frozen):
            raise InvalidValueError(
                f"{len(index)} factors were given {len(weights)} weights "
                f"and {len(frozen)} frozen flags"
            )
        return cls(index.astype(np.int64), weights, frozen)

    @classmethod
    def concatenate(cls, groups: list[Factors]) -> Factors:
        if len(groups) == 1:
            return groups[0]
        return cls(
            np.concatenate([group.index for group in groups]),
            np.concatenate([group.weights for group in groups]),
            np.concatenate([group.frozen for group in groups]),
        )

    def __len__(self) -> int:
        return len(self.index)

    @property
    def order(self) -> int:
        return self.index.shape[1]

    def take(self, rows: Array | slice) -> Factors:
        return Factors(self.index[rows], self.weights[rows], self.frozen[rows])

    def with_index(self, index: Array) -> Factors:
        return Factors(index, self.weights, self.frozen)

    def with_weights(self, weights: Array) -> Factors:
        return Factors(self.index, weights, self.frozen)

    def keeping(self, keep: Array) -> Iterator[Factors]:
        """Drop the index entries outside the (n, m) mask `keep`; yield one group per new order."""
        orders = keep.sum(axis=1)
        for order in np.unique(orders).tolist():
            rows = orders == order
            group = self.take(rows)
            yield group.with_index(group.index[keep[rows]].reshape(len(group), order))


def row_keys(*indices: Array) -> list[Array]:
    """One integer per row that sorts and compares as the row does, across all these arrays."""
    order = indices[0].shape[1]
    base = max(int(index.max(initial=0)) for index in indices) + 1
    if base**order < 2**63:
        place_values = base ** np.arange(order - 1, -1, -1, dtype=np.int64)
        return [index @ place_values for index in indices]
    ranks = np.unique(np.concatenate(indices), axis=0, return_inverse=True)[1].ravel()
    return np.split(ranks, np.cumsum([len(index) for index in indices[:-1]]))


def is_ordered(index: Array) -> bool:
    """Whether the rows are distinct and in lexicographic order."""
    parts = (index[some.start : some.stop + 1] for some in in_cache(len(index)))
    return all(ascends(*row_keys(part)) for part in parts)


def equal_rows(rows: Array) -> Iterator[tuple[Array, Array]]:
    """Each distinct row of whole numbers, in ascending order, and a mask of where it stands."""
    (keys,) = row_keys(rows)
    for first in np.unique(keys, return_index=True)[1]:
        yield rows[first], keys == keys[first]


def distinct_rows(index: Array) -> tuple[Array, Array]:
    """The distinct rows in order, and the place of each row among them."""
    _, first, inverse = np.unique(row_keys(index)[0], return_index=True, return_inverse=True)
    return index[first], inverse


def rows_in(index: Array, other: Array) -> Array:
    """Which rows of `index` are rows of `other` too. The order within a row does not count."""
    keys, other_keys = row_keys(_sorted_rows(index), _sorted_rows(other))
    return are_among(keys, np.sort(other_keys))


def _sorted_rows(index: Array) -> Array:
    return index if rows_ascend(index) else np.sort(index, axis=1)


def canonical(
    units: Units, products: Iterable[Factors], tables: Iterable[Factors]
) -> tuple[Any, dict[int, Factors], tuple[Factors, ...]]:
    """Sort, simplify and merge factors. Returns their constant part, products and tables."""
    by_order: defaultdict[int, list[Factors]] = defaultdict(list)
    by_shape: defaultdict[tuple[int, ...], list[Factors]] = defaultdict(list)
    for group in filter(len, products):
        for simplified in filter(len, _simplify_products(units, group)):
            by_order[simplified.order].append(simplified)
    for group in filter(len, tables):
        for aligned in _sort_table_axes(units, group):
            by_shape[aligned.weights.shape[1:]].append(aligned)
    constants = by_order.pop(0, []) + by_shape.pop((), [])
    return (
        sum(group.weights.sum() for group in constants),
        {order: _merge(by_order[order]) for order in sorted(by_order)},
        tuple(_merge(by_shape[shape]) for shape in sorted(by_shape, key=lambda s: (len(s), s))),
    )


def _check_range(index: Array, size: int) -> None:
    if index.size and (index.min() < 0 or index.max() >= size):
        found = index.min() if index.min() < 0 else index.max()
        raise InvalidValueError(f"a factor names index {found}, outside 0 to {size - 1}")


def _simplify_products(units: Units, group: Factors) -> Iterator[Factors]:
    """Apply x x = x for bits and indicators and s s = 1 for spins."""
    _check_range(group.index, units.n_slots)
    if group.weights.ndim != 1:
        raise InvalidValueError(f"a product has one weight, not shape {group.weights.shape[1:]}")
    index = _sorted_rows(group.index)
    owner = units.owners(index)
    if rows_ascend(owner):
        yield group.with_index(index)
        return
    same_unit = owner[:, 1:] == owner[:, :-1]
    repeated = owner[:, 1:][same_unit]
    if len(squared := repeated[units.is_real[repeated]]):
        raise InvalidValueError(
            f"the Gaussian unit {units.label(squared[0])!r} appears twice in one factor; "
            f"set its sigma instead"
        )
    keep = np.ones(index.shape, bool)
    for column in range(1, group.order):
        repeats = same_unit[:, column - 1]
        is_spin = units.is_spin[owner[:, column]]
        keep[:, column] = ~(repeats & is_spin & keep[:, column - 1])
        keep[repeats, column - 1] = False
    # Two states of one categorical unit never hold together, so their product is no factor.
    possible = ~(same_unit & (index[:, 1:] != index[:, :-1])).any(axis=1)
    yield from group.with_index(index).take(possible).keeping(keep[possible])


def _sort_table_axes(units: Units, group: Factors) -> Iterator[Factors]:
    _check_range(group.index, len(units))
    shape = group.weights.shape[1:]
    fits = len(shape) == group.order and (units.n_states[group.index] == shape).all(axis=1)
    distinct = (np.diff(np.sort(group.index, axis=1), axis=1) > 0).all(axis=1)
    if len(faulty := group.index[~(distinct & fits)]):
        scope = tuple(map(units.label, faulty[0]))
        expected = tuple(units.n_states[faulty[0]].tolist())
        if 0 in expected:
            raise InvalidValueError(f"the table over {scope} holds a Gaussian unit")
        if len(set(scope)) < len(scope):
            raise InvalidValueError(f"the table over {scope} names a unit twice")
        raise InvalidValueError(f"the table over {scope} has shape {shape}, expected {expected}")
    for axes, is_alike in equal_rows(np.argsort(group.index, axis=1)):
        alike = group.take(is_alike)
        weights = np.ascontiguousarray(alike.weights.transpose(0, *(axes + 1)))
        yield Factors(alike.index[:, axes], weights, alike.frozen)


def _merge(groups: list[Factors]) -> Factors:
    """Add up factors of equal scope. The sum is frozen if any of its parts was."""
    joined = Factors.concatenate(groups)
    if is_ordered(joined.index):
        return joined
    (keys,) = row_keys(joined.index)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return Factors(
        joined.index[order[starts]],
        np.add.reduceat(joined.weights[order], starts),
        np.logical_or.reduceat(joined.frozen[order], starts),
    )


# Exact conversions between log-tables and products. Weights may be numbers or expressions.


def products_table(units: Units, group: Factors) -> list[Factors]:
    """Log-tables, one group for each shape, that equal these products of discrete units.

    Each product becomes a table over its own units. Tables of equal scope are not added up.
    """
    owners = units.slot_unit[group.index]
    tables = []
    for shape, rows in equal_rows(units.n_states[owners]):
        alike = group.take(rows)
        signs = np.ones(len(alike), np.int8)
        for axis, n_states in enumerate(shape):
            is_on = np.arange(n_states) == units.slot_state[alike.index[:, axis], None]
            values = np.where(is_on, 1, units.low[owners[rows, axis], None]).astype(np.int8)
            signs = signs[..., None] * values.reshape(len(alike), *[1] * axis, n_states)
        weights = alike.weights.reshape(len(alike), *[1] * group.order) * signs
        tables.append(Factors(owners[rows], weights, alike.frozen))
    return tables


def table_products(units: Units, group: Factors) -> list[Factors]:
    """Products, one group for each order from 0 up, whose sum is these finite tables.

    Each entry of a table becomes one product, zero or not, with the table's frozen flag. The
    products of a categorical unit leave out its state 0.
    """
    coefficients = _coefficients(group.weights, units.is_spin[group.index])
    shape = group.weights.shape[1:]
    n_entries = int(np.prod(shape))
    coefficients = coefficients.reshape(len(group), n_entries)
    entries = np.indices(shape, np.min_scalar_type(max(shape, default=1)))
    entries = entries.reshape(group.order, n_entries).T
    orders = np.count_nonzero(entries, axis=1)
    first_slots, is_categorical = units.first_slot[group.index], units.is_one_hot[group.index]
    products = []
    for order in np.unique(orders).tolist():
        chosen = np.flatnonzero(orders == order)
        axes = np.nonzero(entries[chosen])[1].reshape(len(chosen), order)
        states = entries[chosen[:, None], axes]
        slots = first_slots[:, axes] + is_categorical[:, axes] * states
        index = slots.reshape(len(group) * len(chosen), order)
        frozen = np.repeat(group.frozen, len(chosen))
        products.append(Factors(index, coefficients[:, chosen].ravel(), frozen))
    return products


def _coefficients(tables: Array, is_spin: Array) -> Array:
    """Along each axis, replace (t_0, t_1, ...) by a constant and the weights of the unit's slots.

    Bits and categories give (t_0, t_1 - t_0, ...), the Möbius transform. Spins give
    ((t_0 + t_1) / 2, (t_1 - t_0) / 2), the Walsh-Hadamard transform.
    """
    coefficients = tables.copy()
    for axis, spins in enumerate(is_spin.T, start=1):
        view = np.moveaxis(coefficients, axis, 1)
        view[:, 1:] -= view[:, :1]
        if spins.any():
            rows = slice(None) if spins.all() else spins
            view[rows, 1] /= 2
            view[rows, 0] += view[rows, 1]
    return coefficients
