"""Orders that push a short front across the graph, as suits a lattice. Each gives units' ranks."""

from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array

_PIVOTS, _SMOOTHINGS, _DIRECTIONS = 8, 100, 48


def breadth_first_sweep(edges: Array, n: int) -> Array:
    """Toward a unit of least degree, which is usually on the rim."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(_graph(edges, n), symmetric_mode=True)
    return np.argsort(order).astype(np.float64)


def straight_sweep(edges: Array, n: int) -> Array:
    """Across a drawing of the graph, in the direction that keeps the front shortest.

    Where a lattice has diagonal links, a breadth-first front turns a corner and is twice as long.
    """
    is_drawn, points = _drawing(edges, n)
    keys = np.abs(points).sum() + breadth_first_sweep(edges, n)

    def ranks_along(angle: float) -> Array:
        keys[is_drawn] = points @ [np.cos(angle), np.sin(angle)]
        return np.argsort(np.argsort(keys, kind="stable"))

    sweeps = map(ranks_along, np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS)
    return min(sweeps, key=lambda rank: _log_work(edges, rank)).astype(np.float64)


def log_work_from_rim(edges: Array, n: int) -> float:
    """log2 of the work of a breadth-first sweep of the largest component, between far ends."""
    from scipy.sparse.csgraph import breadth_first_order

    graph = _graph(edges, n)
    order = np.flatnonzero(is_swept := _largest_component(graph))
    for _ in range(2):
        order = breadth_first_order(graph, order[-1], return_predecessors=False)
    rank = np.argsort(np.append(order, np.flatnonzero(~is_swept))[::-1])
    return _log_work(edges[is_swept[edges[:, 0]]], rank)


def _graph(edges: Array, n: int) -> Any:
    from scipy.sparse import csr_array

    ends = (edges.ravel(), edges[:, ::-1].ravel())
    return csr_array((np.ones(edges.size, bool), ends), shape=(n, n))


def _largest_component(graph: Any) -> Array:
    from scipy.sparse.csgraph import connected_components

    component = connected_components(graph, directed=False)[1]
    return component == np.bincount(component).argmax()


def _drawing(edges: Array, n: int) -> tuple[Array, Array]:
    """The largest component as a mask, and its (units, 2) pivot MDS (Brandes and Pich 2007)."""
    from scipy.sparse.csgraph import dijkstra

    graph = _graph(edges, n)
    is_drawn = _largest_component(graph)
    members = np.flatnonzero(is_drawn)
    nearest, distances = np.full(len(members), np.inf), []
    for _ in range(1 + _PIVOTS):
        distances.append(dijkstra(graph, indices=members[nearest.argmax()])[members])
        # The first pivot is arbitrary, and only serves to find the rim.
        nearest = np.min(distances[1:] or distances, axis=0)
    squares = np.column_stack(distances[1:]) ** 2
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    axes = np.linalg.eigh(squares.T @ squares)[1][:, -2:]
    return is_drawn, _smoothed(graph[members][:, members], squares @ axes)


def _smoothed(graph: Any, points: Array) -> Array:
    """Move units toward their neighbours' mean, which straightens the rows of a lattice."""
    graph, size = graph.astype(np.float64), 1 + np.diff(graph.indptr)[:, None]
    for _ in range(_SMOOTHINGS):
        points = (points + graph @ points) / size
    return points


def _log_work(edges: Array, rank: Array) -> float:
    """log2 of the sum, over steps, of 2^front. A unit is in the front once a neighbour is gone."""
    joins = rank.copy()
    np.minimum.at(joins, edges.ravel(), rank[edges[:, ::-1].ravel()])
    front = np.bincount(joins, minlength=len(rank)).cumsum() - np.arange(len(rank))
    return float(np.logaddexp2.reduce(front))
