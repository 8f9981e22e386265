"""A model as an exponential family: -E(x) = offset + parameters . statistics(x).

Both vectors have one layout: products by rising order, every entry of every table, and last
x^2 for each modelled Gaussian, whose parameter is -1 / (2 sigma^2).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pgmbm.ir.adjacency import joined_pairs
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors, equal_rows
from pgmbm.ir.rows import row_chunks

if TYPE_CHECKING:
    from pgmbm.ir.model import Model

#: Making tables of products takes as long as multiplying them out for this many rows.
_WORTH_TABULATING = 8
#: The most entries of such a table for each product.
_MAX_EMPTINESS = 32


def parameters(model: Model) -> Array:
    squares = -0.5 / model.units.sigma[model.units.gaussians] ** 2
    return np.concatenate([*(group.weights.ravel() for group in model.factor_groups), squares])


def split(model: Model, vector: Array) -> tuple[list[Array], Array]:
    """Views of a vector, shaped as the weights of each of `factor_groups`, and the squares."""
    groups = model.factor_groups
    *parts, squares = np.split(vector, np.cumsum([g.weights.size for g in groups], dtype=int))
    return [part.reshape(g.weights.shape) for part, g in zip(parts, groups, strict=True)], squares


def with_parameters(model: Model, vector: Array) -> Model:
    """The same structure with other parameters. It is not verified."""
    parts, squares = split(model, np.array(vector, np.float64))
    groups = [g.with_weights(part) for g, part in zip(model.factor_groups, parts, strict=True)]
    units = model.units
    if len(squares):
        sigma, gaussians = units.sigma.copy(), units.gaussians
        # The square root would not give back an unchanged sigma to the last bit.
        changed = squares != -0.5 / sigma[gaussians] ** 2
        sigma[gaussians[changed]] = np.sqrt(-0.5 / squares[changed])
        units = units.with_columns(sigma=sigma)
    products = dict(zip(model.products, groups, strict=False))
    return replace(
        model, units=units, products=products, table_groups=tuple(groups[len(products) :])
    )


def mean_statistics(model: Model, states: Array, weights: Array | None = None) -> Array:
    """The mean of statistics(x) over (rows, units) states, or its sum under `weights`."""
    gaussians = model.units.gaussians
    if weights is None:
        weights = np.full(len(states), 1 / len(states))
    total = np.zeros(model.n_parameters + len(gaussians))
    parts, squares = split(model, total)
    for rows, chunk, slot_values, entries in _in_chunks(model, states):
        for group, part in zip(model.products.values(), parts, strict=False):
            part += products_at(slot_values, group.index) @ weights[rows]
        for at, part in zip(entries, parts[len(model.products) :], strict=True):
            np.add.at(part.reshape(-1), at.ravel(), np.tile(weights[rows], len(at)))
        squares += weights[rows] @ chunk[:, gaussians] ** 2
    return total


def row_statistics(model: Model, states: Array) -> Array:
    """(rows, parameters): the statistics of each state, without the squares of Gaussians."""
    found = np.zeros((model.n_parameters, len(states)))
    firsts = np.cumsum([0, *(group.weights.size for group in model.factor_groups)])
    for rows, _, slot_values, entries in _in_chunks(model, states):
        for first, group in zip(firsts, model.products.values(), strict=False):
            found[first : first + len(group), rows] = products_at(slot_values, group.index)
        for first, at in zip(firsts[len(model.products) :], entries, strict=False):
            np.put_along_axis(found[:, rows], first + at, 1, 0)
    return found.T


def products_at(slot_values: Array, index: Array) -> Array:
    """(slots, rows) values and an (n, order) index -> each product's value, (n, rows)."""
    if index.shape[1] == 0:
        return np.ones((len(index), slot_values.shape[1]), slot_values.dtype)
    product = slot_values[index[:, 0]]
    for column in index.T[1:]:
        product *= slot_values[column]
    return product


def energies(model: Model, states: Array) -> Array:
    """E of each of the (rows, units) states, which are taken to be valid."""
    units, found = model.units, np.empty(len(states))
    if len(states) >= _WORTH_TABULATING and 2 in model.products and units.is_one_hot.any():
        model = _tabulated(model)
    for rows, chunk, slot_values, entries in _in_chunks(model, states):
        total = model.offset - ((chunk / units.sigma)[:, units.gaussians] ** 2).sum(axis=1) / 2
        for group in model.products.values():
            total += group.weights @ products_at(slot_values, group.index)
        for at, group in zip(entries, model.table_groups, strict=True):
            total += group.weights.take(at).sum(axis=0)
        if len(model.linear):
            total -= model.linear.costs_at(slot_values).sum(axis=0)
        found[rows] = 0.0 - total
    return found


def quick_energies(model: Model, states: Array) -> Array:
    """`energies`, with products of bits and spins in bytes: else it can outlast the annealing."""
    if model.table_groups or len(model.linear) or not model.units.is_two_state.all():
        return energies(model, states)
    values = np.ascontiguousarray(states.astype(np.int8).T)
    score = np.full(len(states), float(model.offset))
    for group in model.products.values():
        for some in row_chunks(len(group), 16 * len(states)):
            score += group.weights[some] @ products_at(values, group.index[some]).astype(float)
    return 0.0 - score


def _tabulated(model: Model) -> Model:
    """With tables in place of many products of the same two units. It is not canonical."""
    units, pairs, tables = model.units, model.products[2], list(model.table_groups)
    ends, bond = joined_pairs(units, pairs.index)
    counts, shapes = np.bincount(bond), units.n_states[ends].astype(np.int64)
    pays = (units.is_one_hot | units.is_bit)[ends].all(axis=1)
    pays &= counts >= np.maximum(2, shapes.prod(axis=1) / _MAX_EMPTINESS)
    for shape, is_alike in equal_rows(shapes) if pays.any() else ():
        if (is_chosen := is_alike & pays).any():
            weights, own = np.zeros((is_chosen.sum(), *shape)), np.flatnonzero(is_chosen[bond])
            table = (np.cumsum(is_chosen) - 1)[bond[own]]
            weights[table, *units.slot_state[pairs.index[own].T]] = pairs.weights[own]
            tables.append(Factors(ends[is_chosen], weights, np.zeros(len(weights), bool)))
    products = {**model.products, 2: pairs.take(~pays[bond])}
    return replace(model, products=products, table_groups=tuple(tables))


def _in_chunks(model: Model, states: Array) -> Iterator[tuple[slice, Array, Array, list[Array]]]:
    """Some rows, their values, their (slots, rows) values, and the entries they pick in tables.

    Those are (tables, rows) positions in each group's flattened weights.
    """
    units = model.units
    widest = max([units.n_slots, len(model.linear), *(g.index.size for g in model.factor_groups)])
    for rows in row_chunks(len(states), widest):
        chunk = np.asarray(states[rows], np.float64)
        numbers, entries = np.ascontiguousarray(units.state_numbers(chunk).T), []
        for group in model.table_groups:
            at = np.arange(len(group))[:, None]
            for members, size in zip(group.index.T, group.weights.shape[1:], strict=True):
                before, at = at, numbers.take(members, axis=0)
                before *= size
                at += before
            entries.append(at)
        yield rows, chunk, np.ascontiguousarray(units.slot_values(chunk).T), entries
