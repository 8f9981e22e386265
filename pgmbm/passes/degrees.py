"""Degree sequences of bipartite graphs, and the graphs that have them."""

from collections.abc import Callable
from functools import cache

import numpy as np

from pgmbm.ir.arguments import Array

# Below this many nodes, interpreting the Havel-Hakimi loop is quicker than compiling it.
_COMPILE_FROM = 200_000


def power_law_degrees(
    n_left: int, n_right: int, gamma: float, min_degree: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Falling degrees for two layers: a rounded Pareto law from 1, raised to `min_degree`.

    They are dealt in turn, the larger layer takes the rest, and each is capped at the other
    layer's size. The two sums differ.
    """
    log_degrees = rng.standard_exponential(n_left + n_right) / (gamma - 1)
    drawn = np.rint(np.exp(np.minimum(log_degrees, np.log(max(n_left, n_right)))))
    degrees = np.sort(np.maximum(drawn, min_degree).astype(np.int64))[::-1]
    dealt, rest = np.split(degrees, [2 * min(n_left, n_right)])
    left = np.concatenate([dealt[0::2], rest])[:n_left]
    right = np.concatenate([dealt[1::2], rest])[:n_right]
    return np.minimum(left, n_right), np.minimum(right, n_left)


def realisable_degrees(left: Array, right: Array, n_edges: int) -> tuple[Array, Array]:
    """Scale two falling lists to `n_edges` each, so that some graph has those degrees.

    Where none has, the hubs are capped ever lower and the other nodes take up their edges. If
    that is not enough, degrees are made to differ by at most one, which can always be realised.
    """
    caps = [len(right), len(left)]
    while True:
        scaled = _apportion(left, n_edges, caps[0]), _apportion(right, n_edges, caps[1])
        if is_realisable(*scaled):
            return scaled
        lower = [max(int(0.9 * degrees[0]), -(-n_edges // len(degrees))) for degrees in scaled]
        if lower == caps:
            return _even(n_edges, len(left)), _even(n_edges, len(right))
        caps = lower


def _even(total: int, size: int) -> Array:
    return total // size + (np.arange(size) < total % size)


def _apportion(shares: Array, total: int, cap: int) -> Array:
    """Falling integers up to `cap` that sum to `total`, in proportion; no 0 if that can be."""
    least = int(total >= len(shares))
    values, counts = np.unique(shares, return_counts=True)
    low, high = 0.0, float(cap)
    for _ in range(100):
        middle = (low + high) / 2
        fits = np.clip(middle * values, least, cap) @ counts <= total
        low, high = (middle, high) if fits else (low, middle)
    exact = np.clip(low * shares, least, cap)
    degrees = exact.astype(np.int64)
    degrees[np.argsort(degrees - exact, kind="stable")[: total - degrees.sum()]] += 1
    return np.sort(degrees)[::-1]


def is_realisable(left: Array, right: Array) -> bool:
    """The Gale-Ryser test, for falling lists of equal sum."""
    at_least = np.cumsum(np.bincount(right, minlength=len(left) + 1)[::-1])[::-1]
    return bool((np.cumsum(left) <= np.cumsum(at_least[1 : len(left) + 1])).all())


def havel_hakimi(left: Array, right: Array) -> Array:
    """The graph with these falling, realisable degrees, as keys i * len(right) + j.

    Each left node in turn, by falling degree, joins the right nodes that lack most edges.
    """
    nodes = np.argsort(left, kind="stable")[::-1][: np.count_nonzero(left)]
    find_runs = _find_runs if len(nodes) < _COMPILE_FROM else _compiled_find_runs()
    runs = np.zeros((len(nodes), 4), np.int64)
    find_runs(left[nodes], -right, runs)
    starts = (runs[:, 0::2] + nodes[:, None] * len(right)).ravel()
    lengths = (runs[:, 1::2] - runs[:, 0::2]).ravel()
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _find_runs(degrees: Array, surplus: Array, runs: Array) -> None:
    """Write each node's neighbours as two runs: (start, stop, start, stop).

    Among ties the last are taken, so `surplus` stays sorted and a node costs O(degree + log n).
    """
    for node in range(len(degrees)):
        degree = degrees[node]
        tied = surplus[degree - 1]
        head = np.searchsorted(surplus, tied, side="left")
        stop = np.searchsorted(surplus, tied, side="right")
        start = stop - (degree - head)
        surplus[:head] += 1
        surplus[start:stop] += 1
        runs[node, 1], runs[node, 2], runs[node, 3] = head, start, stop


@cache
def _compiled_find_runs() -> Callable[[Array, Array, Array], None]:
    import numba

    return numba.njit(_find_runs)
