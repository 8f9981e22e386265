"""The factors of a model as tables over its discrete units, linear in its parameters."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import primal_edges, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.fold import distinct_rows


@dataclass(frozen=True)
class Tables:
    """One table for each Gaussian, of its field over its neighbours, then one for each scope.

    No factor of `model` may join two Gaussians.
    """

    model: Model
    #: Table t is over scopes[starts[t]:starts[t + 1]], ascending; the last unit runs fastest.
    starts: Array
    scopes: Array
    sizes: Array
    #: For each of the model's factor groups, the table that each factor is added to.
    homes: list[Array]

    @property
    def n_terms(self) -> float:
        """A bound on the nonzero entries of `spread`."""
        return sum(self.sizes[home].sum(dtype=float) for home in self.homes)

    @property
    def owners(self) -> Array:
        """The table of each entry of `scopes`."""
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.starts))

    @property
    def strides(self) -> Array:
        """The stride of each entry of `scopes` in its table."""
        strides, lengths = np.ones(len(self.scopes), np.int64), np.diff(self.starts)
        for back in range(2, lengths.max(initial=0) + 1):
            at = self.starts[1:][lengths >= back] - back
            strides[at] = strides[at + 1] * self.model.units.n_states[self.scopes[at + 1]]
        return strides


def tabulate(model: Model) -> Tables:
    units = model.units
    is_gaussian, gaussians = units.is_real, units.gaussians
    lengths, scopes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    if len(gaussians):
        edges = primal_edges(model)
        edges = np.concatenate([edges, edges[:, ::-1]])
        edges = distinct_rows(edges[is_gaussian[edges[:, 0]]])[0]
        lengths.append(np.bincount(edges[:, 0], minlength=len(units))[gaussians])
        scopes.append(edges[:, 1])

    homes, by_order = [], defaultdict(list)
    for scope in unit_scopes(model):
        gaussian = np.where(is_gaussian[scope], scope, -1).max(axis=1)
        homes.append(np.searchsorted(gaussians, gaussian))
        by_order[scope.shape[1]].append((homes[-1], gaussian < 0, scope[gaussian < 0]))
    for order, parts in by_order.items():
        distinct, inverse = distinct_rows(np.concatenate([scope for _, _, scope in parts]))
        inverse += sum(map(len, lengths))
        for home, is_discrete, scope in parts:
            home[is_discrete], inverse = inverse[: len(scope)], inverse[len(scope) :]
        lengths.append(np.full(len(distinct), order))
        scopes.append(distinct.ravel())

    length, flat = np.concatenate(lengths), np.concatenate(scopes)
    sizes = np.ones(len(length), np.int64)
    np.multiply.at(sizes, np.repeat(np.arange(len(length)), length), units.n_states[flat])
    return Tables(model, np.append(0, np.cumsum(length)), flat, sizes, homes)


def spread(tables: Tables) -> Any:
    """The sparse matrix that takes the weights of the factors to the entries of the tables."""
    from scipy.sparse import csc_array

    counts, entries, values = map(np.concatenate, zip(*_columns(tables), strict=True))
    shape = (tables.sizes.sum(), len(counts))
    return csc_array((values, entries, np.append(0, np.cumsum(counts))), shape=shape)


def _columns(tables: Tables) -> Iterator[tuple[Array, Array, Array]]:
    """For each factor group: how many entries each weight reaches, which, and with what sign."""
    model, units = tables.model, tables.model.units
    firsts = np.cumsum(tables.sizes) - tables.sizes
    keys = tables.owners * len(units) + tables.scopes
    strides = np.append(tables.strides, 1)
    for group, home in zip(model.products.values(), tables.homes, strict=False):
        sizes = tables.sizes[home]
        product = np.repeat(np.arange(len(group)), sizes)
        entry = np.arange(len(product)) - (np.cumsum(sizes) - sizes)[product]
        value = np.ones(len(product))
        for slot in group.index.T:
            unit = units.slot_unit[slot]
            stride = strides[np.searchsorted(keys, home * len(units) + unit)]
            # A Gaussian counts as a unit of one state, in which its slot is 1.
            state = entry // stride[product] % np.maximum(units.n_states[unit], 1)[product]
            on = np.where(units.is_two_state[unit], 1, slot - units.first_slot[unit])
            value *= np.where(state == on[product], 1, units.low[unit][product])
        used = value != 0
        counts = np.bincount(product[used], minlength=len(group))
        yield counts, (firsts[home][product] + entry)[used], value[used]
    for group, home in zip(model.table_groups, tables.homes[len(model.products) :], strict=True):
        entry = (firsts[home][:, None] + np.arange(group.weights[0].size)).ravel()
        yield np.ones(len(entry), np.int64), entry, np.ones(len(entry))
