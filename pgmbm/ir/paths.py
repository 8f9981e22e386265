"""Shortest paths in large unweighted graphs."""

import math
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array

_WORD = 64
_EDGES_AT_ONCE = 2**17
#: Visits of an edge or node, after which no further sources are started.
_WORK = 2 * 10**8
#: Deeper than this, one search for each source beats sweeping all edges at each level.
_MAX_LEVELS = 256


class PathLengths(NamedTuple):
    #: Over the pairs that a path joins; NaN if there are none.
    mean: float
    #: The share of pairs that a path joins.
    connected: float
    #: Whether every node was a source, or only a random sample.
    exact: bool


def adjacency_matrix(edges: Array, n_nodes: int) -> Any:
    """The symmetric boolean CSR array of (n, 2) edges."""
    from scipy import sparse

    dtype = np.int32 if n_nodes < 2**31 else np.int64
    ends = tuple(edges.T.astype(dtype, order="C"))
    half = sparse.csr_array((np.ones(len(edges), bool), ends), shape=(n_nodes, n_nodes))
    del edges, ends
    return half + half.T


def path_lengths(
    graph: Any, rng: np.random.Generator, max_sources: int | None = None
) -> PathLengths:
    """Search a symmetric CSR array from sources in random order, until a bound on work."""
    n_nodes = graph.shape[0]
    if graph.nnz == 0:
        return PathLengths(math.nan, 0.0, exact=True)
    # Isolated nodes start no path, and a sample of them would say nothing.
    linked = np.flatnonzero(np.diff(graph.indptr))
    sources = rng.permutation(linked)[:max_sources]
    total = pairs = work = done = 0
    while done < len(sources) and work < _WORK:
        batch = sources[done : done + _WORD]
        histogram = _sweep(graph, linked, batch)
        work += (_MAX_LEVELS if histogram is None else len(histogram)) * (graph.nnz + n_nodes)
        if histogram is None:
            histogram = _search(graph, batch)
        total += int(histogram @ np.arange(len(histogram)))
        pairs += int(histogram[1:].sum())
        done += len(batch)
    connected = pairs / done * len(linked) / (n_nodes * (n_nodes - 1))
    return PathLengths(total / pairs, connected, exact=done == len(linked))


def _sweep(graph: Any, linked: Array, sources: Array) -> Array | None:
    """How many nodes lie at each distance, by breadth-first search with one bit for each source.

    None if the graph is too deep for that.
    """
    frontier = np.zeros(graph.shape[0], np.uint64)
    frontier[sources] = np.uint64(1) << np.arange(len(sources), dtype=np.uint64)
    seen, starts = frontier.copy(), graph.indptr[linked]
    # The edges of a run of nodes at a time, so that there is no temporary as long as them all.
    groups = np.split(linked, np.flatnonzero(np.diff(starts // _EDGES_AT_ONCE)) + 1)
    histogram: list[int] = []
    while count := int(np.bitwise_count(frontier).sum()):
        if len(histogram) == _MAX_LEVELS:
            return None
        histogram.append(count)
        reached = np.zeros_like(frontier)
        for nodes in groups:
            first, stop = graph.indptr[nodes[0]], graph.indptr[nodes[-1] + 1]
            words = frontier.take(graph.indices[first:stop])
            reached[nodes] = np.bitwise_or.reduceat(words, graph.indptr[nodes] - first)
        frontier = reached & ~seen
        seen |= frontier
    return np.array(histogram)


def _search(graph: Any, sources: Array) -> Array:
    from scipy.sparse import csgraph

    graph = graph.astype(np.float64)
    histogram = np.zeros(graph.shape[0], np.int64)
    for source in sources:
        distances = csgraph.dijkstra(graph, indices=source)
        reached = distances[np.isfinite(distances)].astype(np.int64)
        histogram += np.bincount(reached, minlength=len(histogram))
    return histogram
