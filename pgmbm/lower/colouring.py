"""Splitting free units into colours, within which no two share a factor."""

import numpy as np

from pgmbm.ir.adjacency import are_independent, primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import count_in_rows
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role


def colour(model: Model, is_free: Array) -> tuple[Array, ...]:
    """The units of each colour, in the order of a sweep.

    The last colour is the one that is summed out or replaced by its means. It is the hidden
    units if they are independent, and otherwise as large as the colouring allows.
    """
    is_hidden = is_free & (model.units.role == Role.HIDDEN)
    is_last = is_hidden if are_independent(model, is_hidden) else np.zeros_like(is_hidden)
    colours = _colour_subgraph(model, is_free & ~is_last)
    if is_last.any() and len(colours) == 2:
        whole = _two_colours(_edges_among(model, is_free), is_free, is_hidden)
        if whole is not None:
            return tuple(whole)
    return tuple(units for units in (*colours, np.flatnonzero(is_last)) if len(units))


def _colour_subgraph(model: Model, is_chosen: Array) -> list[Array]:
    if are_independent(model, is_chosen):
        return [np.flatnonzero(is_chosen)]
    edges = _edges_among(model, is_chosen)
    sides = _two_colours(edges, is_chosen, model.units.role == Role.HIDDEN)
    return _greedy_colours(edges, is_chosen) if sides is None else sides


def _edges_among(model: Model, is_chosen: Array) -> Array:
    edges = primal_edges(model)
    return edges.compress(count_in_rows(is_chosen, edges) == 2, axis=0)


def _two_colours(edges: Array, is_chosen: Array, is_hidden: Array) -> list[Array] | None:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Join each unit to a copy of its neighbours. A unit reaches its own copy only by an odd cycle.
    size = len(is_chosen)
    ends = (edges.ravel(), edges[:, ::-1].ravel() + size)
    cover = coo_array((np.ones(edges.size, bool), ends), shape=(2 * size, 2 * size))
    side, opposite = np.split(connected_components(cover, directed=False)[1], 2)
    if (side == opposite).any():
        return None
    merit = np.bincount(side, weights=1 + size * is_hidden, minlength=2 * size)
    lead = merit[side] - merit[opposite]
    is_last = (lead > 0) | ((lead == 0) & (side > opposite))
    return [np.flatnonzero(is_chosen & ~is_last), np.flatnonzero(is_chosen & is_last)]


def _greedy_colours(edges: Array, is_chosen: Array) -> list[Array]:
    import igraph

    graph = igraph.Graph(n=len(is_chosen), edges=edges)
    chosen = np.flatnonzero(is_chosen)
    numbers = np.array(graph.vertex_coloring_greedy())[chosen]
    colours = np.split(chosen[np.argsort(numbers, kind="stable")], np.bincount(numbers).cumsum())
    return sorted(filter(len, colours), key=len)
