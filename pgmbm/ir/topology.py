"""Statistics of a model's primal graph: is it scale-free, and a small world?"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import adjacency_matrix, primal_edges
from pgmbm.ir.arguments import Array, Seed, generator
from pgmbm.ir.model import Model, require_model
from pgmbm.ir.rows import row_chunks

_MIN_TAIL = 10
_MAX_CUTOFFS = 64
_MAX_EXPONENT = 20.0
_CHUNK_ENTRIES = 2**22
#: Roughly how much faster BLAS counts shared neighbours than a sparse product does.
_BLAS_ADVANTAGE = 50


@dataclass(frozen=True, eq=False)
class TopologyStatistics:
    """What `topology_statistics` finds in the graph that joins the units which share a factor.

    Attributes
    ----------
    n_edges, n_components : int
        The edges and the connected components.
    degrees : ndarray of shape (n_units,)
        Each unit's number of neighbours.
    exponent : float or None
        Of p(k) ~ k^-exponent for degrees from `k_min` up; None if there is no tail to fit.
    k_min : int or None
        The least degree of that tail.
    mean_path : float or None
        The mean shortest path, over the pairs that a path joins; None without edges.
    clustering : float or None
        Latapy's coefficient; None unless the graph is bipartite and has edges.
    mean_path_exact, clustering_exact : bool
        False if that mean is over a random sample of nodes.
    """

    n_edges: int
    degrees: Array = field(repr=False)
    exponent: float | None
    k_min: int | None
    n_components: int
    mean_path: float | None
    mean_path_exact: bool
    clustering: float | None
    clustering_exact: bool


def topology_statistics(model: Model, *, rng: Seed = 0) -> TopologyStatistics:
    """Measure the graph that joins the units which share a factor. Large graphs are sampled.

    Parameters
    ----------
    model : Model
    rng : int or numpy.random.Generator, optional
        Picks the nodes that are measured in a large graph.

    Returns
    -------
    TopologyStatistics

    Examples
    --------
    >>> import pgmbm
    >>> found = pgmbm.topology_statistics(pgmbm.rbm(3, 2, rng=0))
    >>> found.degrees, found.mean_path
    (array([2, 2, 2, 3, 3]), 1.4)
    """
    from scipy.sparse import csgraph

    require_model("topology_statistics", model)
    rng, n_units = generator(rng), model.n_units
    edges = primal_edges(model)
    degrees = np.bincount(edges.ravel(), minlength=n_units)
    if len(edges) == 0:
        return TopologyStatistics(0, degrees, None, None, n_units, None, True, None, True)
    graph = adjacency_matrix(edges, n_units)
    n_components, component = csgraph.connected_components(graph, directed=False)
    paths = path_lengths(graph, rng)
    exponent, k_min = fit_power_law(degrees) or (None, None)
    side = _sides(graph, edges, component)
    clustering, is_exact = (None, True) if side is None else bipartite_clustering(graph, side, rng)
    return TopologyStatistics(
        n_edges=len(edges),
        degrees=degrees,
        exponent=exponent,
        k_min=k_min,
        n_components=int(n_components),
        mean_path=paths.mean,
        mean_path_exact=paths.exact,
        clustering=clustering,
        clustering_exact=is_exact,
    )


def fit_power_law(degrees: Array) -> tuple[float, int] | None:
    """The exponent, by discrete maximum likelihood, and the k_min of least KS distance.

    p(k) = k^-exponent / zeta(exponent, k_min), after Clauset, Shalizi and Newman 2009. A fit
    does not show that the degrees follow a power law.
    """
    values, counts = np.unique(degrees[degrees > 0], return_counts=True)
    tail_sizes = np.cumsum(counts[::-1])[::-1]
    # A tail of one or two values would fit anything.
    cutoffs = np.flatnonzero(tail_sizes[:-2] >= _MIN_TAIL)
    if len(cutoffs) > _MAX_CUTOFFS:
        cutoffs = np.unique(np.geomspace(1, len(cutoffs), 2 * _MAX_CUTOFFS).astype(int)) - 1
    fits = [(*_fit_tail(values[i:], counts[i:]), int(values[i])) for i in cutoffs]
    fits = [fit for fit in fits if fit[1] < _MAX_EXPONENT - 0.01]
    return min(fits)[1:] if fits else None


def _fit_tail(values: Array, counts: Array) -> tuple[float, float]:
    """The KS distance and the exponent, for k_min = values[0]."""
    from scipy.optimize import minimize_scalar
    from scipy.special import zeta

    observed, k_min = counts / counts.sum(), values[0]
    mean_log = observed @ np.log(values)
    exponent = minimize_scalar(
        lambda a: a * mean_log + math.log(zeta(a, k_min)),
        bounds=(1.001, _MAX_EXPONENT),
        method="bounded",
    ).x
    at_least = np.cumsum(observed[::-1])[::-1]
    found = np.stack([at_least, at_least - observed])
    fitted = zeta(exponent, np.stack([values, values + 1])) / zeta(exponent, k_min)
    return float(np.abs(found - fitted).max()), float(exponent)


def _sides(graph: Any, edges: Array, component: Array) -> Array | None:
    """Which of two sides each node is on, or None if the graph is not bipartite."""
    from scipy.sparse import csgraph

    roots = np.unique(component, return_index=True)[1]
    depth = csgraph.dijkstra(graph, indices=roots, unweighted=True, min_only=True)
    side = depth % 2 == 1
    return side if (side[edges[:, 0]] != side[edges[:, 1]]).all() else None


def bipartite_clustering(
    graph: Any, side: Array, rng: np.random.Generator, max_work: int = 10**8
) -> tuple[float, bool]:
    """Latapy, Magnien and Del Vecchio 2008, and whether every node was measured.

    A node's coefficient is the mean of |N(u) & N(v)| / |N(u) | N(v)| over the nodes v two steps
    from it, or 0 if there is none. The graph's is the mean over its nodes, or over a random
    sample of them that starts about `max_work` paths of two edges.
    """
    n_nodes, degrees = len(side), np.diff(graph.indptr)
    layers = np.flatnonzero(side), np.flatnonzero(~side)
    area = len(layers[0]) * len(layers[1])
    if graph.nnz == 2 * area:
        return sum(len(layer) for layer in layers if len(layer) > 1) / n_nodes, True
    graph = graph.astype(np.float32 if n_nodes < 2**24 else np.float64)
    two_steps = graph @ degrees.astype(np.float64)
    dense_work = area * n_nodes / _BLAS_ADVANTAGE
    if area <= 4 * _CHUNK_ENTRIES and dense_work < min(two_steps.sum(), max_work):
        block = graph[layers[0]][:, layers[1]].toarray()
        return (_dense_sum(block) + _dense_sum(block.T)) / n_nodes, True
    order = rng.permutation(n_nodes)
    work = np.cumsum(two_steps[order])
    count = min(n_nodes, max(32, int(np.searchsorted(work, max_work))))
    cuts = np.flatnonzero(np.diff(work[:count] // _CHUNK_ENTRIES)) + 1
    total = sum(_sparse_sum(graph, degrees, nodes) for nodes in np.split(order[:count], cuts))
    return total / count, count == n_nodes


def _sparse_sum(graph: Any, degrees: Array, nodes: Array) -> float:
    shared = (graph[nodes] @ graph).tocoo()
    is_other = nodes[shared.row] != shared.col
    row, other, common = shared.row[is_other], shared.col[is_other], shared.data[is_other]
    overlaps = common / (degrees[nodes[row]] + degrees[other] - common)
    return float((np.bincount(row, overlaps) / np.maximum(np.bincount(row), 1)).sum())


def _dense_sum(block: Array) -> float:
    """The sum of the coefficients of the rows of a biadjacency matrix."""
    degrees, total = block.sum(axis=1, dtype=np.float64), 0.0
    for rows in row_chunks(len(block), len(block)):
        common = block[rows] @ block.T
        np.fill_diagonal(common[:, rows], 0)
        overlaps = common / np.maximum(degrees[rows, None] + degrees - common, 1)
        total += (overlaps.sum(axis=1) / np.maximum(np.count_nonzero(common, axis=1), 1)).sum()
    return float(total)


# Shortest paths in large unweighted graphs.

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
