"""Degree sequences of bipartite graphs, and the graphs that have them."""

from array import array

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs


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


def _conjugate(degrees: Array, length: int = 0) -> Array:
    """How many of the degrees are at least 1, at least 2, and so on: `length` counts or more."""
    return np.cumsum(np.bincount(degrees, minlength=length + 1)[::-1])[::-1][1:]


def is_realisable(left: Array, right: Array) -> bool:
    """The Gale-Ryser test, for falling lists of equal sum."""
    return bool((np.cumsum(left) <= np.cumsum(_conjugate(right, len(left))[: len(left)])).all())


def havel_hakimi(left: Array, right: Array) -> Array:
    """The graph with these falling, realisable degrees, as ascending keys i * len(right) + j.

    Each left node in turn, by falling degree, joins the right nodes that lack most edges. Among
    ties the last are taken, so the right nodes stay sorted and the neighbours are two runs.
    """
    left = left[left > 0]
    nodes = np.argsort(left, kind="stable")[::-1]
    heads, stops = np.empty((2, len(left)), np.int64)
    heads[nodes], stops[nodes] = _tied_runs(left, _conjugate(right))
    firsts = np.arange(len(left)) * len(right)
    starts = np.column_stack([firsts, firsts + stops - (left - heads)])
    return runs(starts.ravel(), np.column_stack([heads, left - heads]).ravel())


def _tied_runs(degrees: Array, conjugate: Array) -> tuple[Array, Array]:
    """For each degree d in turn, where the run of right nodes that tie with the d-th lies.

    Those two ends are the neighbours of d in the conjugate of what the right nodes lack, and
    joining d nodes merges them into head + stop - d. The conjugate is kept as two stacks that
    meet at d. As d only falls, the whole takes linear time.
    """
    above, below = array("q", conjugate.astype(np.int64).tobytes()), array("q")
    heads, stops = array("q"), array("q")
    for degree in array("q", degrees.astype(np.int64).tobytes()):
        while below and below[-1] >= degree:
            above.append(below.pop())
        while above[-1] < degree:
            below.append(above.pop())
        head = below.pop() if below else 0
        heads.append(head)
        stops.append(above[-1])
        above[-1] += head - degree
    return np.asarray(heads), np.asarray(stops)
