"""Which units share a factor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import ascends, count_in_rows, distinct

if TYPE_CHECKING:
    from pgmbm.ir.model import Model
    from pgmbm.ir.units import Units


def unit_scopes(model: Model) -> Iterator[Array]:
    """For each of `factor_groups`, the (n, order) units of its factors."""
    for group in model.products.values():
        yield model.units.owners(group.index)
    for group in model.table_groups:
        yield group.index


def primal_edges(model: Model) -> Array:
    """The distinct pairs (i < j) of units that share a factor, sorted: (edges, 2)."""
    size = max(1, model.n_units)
    keys = [
        scopes[:, first] * size + scopes[:, second]
        for scopes in unit_scopes(model)
        for first, second in itertools.combinations(range(scopes.shape[1]), 2)
    ]
    if not keys:
        return np.empty((0, 2), np.int64)
    joined = np.concatenate(keys)
    return np.column_stack(np.divmod(joined if ascends(joined) else distinct(joined), size))


def component_numbers(model: Model) -> Array:
    """For each unit, the number of its connected component."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    edges = primal_edges(model)
    graph = coo_array((np.ones(len(edges), bool), edges.T), shape=(model.n_units,) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def are_independent(model: Model, mask: Array) -> bool:
    """Whether no factor holds two of the units under this mask."""
    return all(count_in_rows(mask, scopes).max() <= 1 for scopes in unit_scopes(model))


def adjacency_matrix(edges: Array, n_nodes: int) -> Any:
    """The symmetric boolean CSR array of (n, 2) edges."""
    from scipy import sparse

    dtype = np.int32 if n_nodes < 2**31 else np.int64
    ends = tuple(edges.T.astype(dtype, order="C"))
    half = sparse.csr_array((np.ones(len(edges), bool), ends), shape=(n_nodes, n_nodes))
    del edges, ends
    return half + half.T


def joined_pairs(units: Units, index: Array) -> tuple[Array, Array]:
    """The distinct pairs of units that hold these (n, 2) slots, sorted, and the place of each."""
    keys = units.slot_unit[index[:, 0]] * len(units) + units.slot_unit[index[:, 1]]
    # The products of one pair mostly stand together, so only the first of each run is sorted.
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    found, places = np.unique(keys[firsts], return_inverse=True)
    pairs = np.column_stack(np.divmod(found, len(units)))
    return pairs, places.repeat(np.diff(firsts, append=len(keys)))
