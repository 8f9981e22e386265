"""The scale-free, small-world topology of Mocanu et al. 2016, and its random baseline.

An edge from visible i to hidden j is held as the key i * n_hidden + j.
"""

import math
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import adjacency_matrix
from pgmbm.ir.arguments import Array, Seed, flag, generator, positive, share, whole
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.indexing import are_among, distinct, runs
from pgmbm.ir.model import Model
from pgmbm.ir.moments import column_deviations
from pgmbm.ir.topology import path_lengths
from pgmbm.ir.units import Units
from pgmbm.passes.base import check_budget
from pgmbm.passes.topology import Between, Block, Layered, draw_ranks, pair_blocks, pairs_at

_ATTEMPTS = 10
_TOP_UPS = 12


@dataclass(frozen=True, kw_only=True)
class XBM(Layered):
    """Join two layers by a scale-free graph with local edges: Algorithm 1 of Mocanu et al. 2016.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.
    gamma : float
        The exponent of the power law of the degrees, above 1.
    min_degree : int
        Smaller degrees are raised to this.
    sigma_neigh : float
        How far a local edge strays from a unit's own place in the other layer, as a standard
        deviation.
    phi : int
        The rounds of local edges. Each round gives every unit one.
    relabel_last : bool
        Place the hubs after adding the local edges, as the paper's prose does. That scatters them.
    importance : list of float, optional
        One for each unit of the first layer: the highest get the hubs. By default, the standard
        deviations of the data.
    n_weights : int, optional
        The exact number of edges, which otherwise varies from draw to draw.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 40 else "hidden") for i in range(60)}
    >>> layers = Model.from_terms({}, units=units)
    >>> passes.XBM(n_weights=300).apply(layers, rng=0).n_weights
    300
    """

    gamma: float = 2.0
    min_degree: int = 4
    sigma_neigh: float = 5.0
    phi: int = 5
    relabel_last: bool = False
    importance: list[float] | None = None
    n_weights: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if positive("gamma", self.gamma) <= 1:
            raise InvalidValueError(f"gamma must be above 1, not {self.gamma}")
        whole("min_degree", self.min_degree)
        positive("sigma_neigh", self.sigma_neigh)
        whole("phi", self.phi, minimum=0)
        flag("relabel_last", self.relabel_last)
        if self.n_weights is not None:
            whole("n_weights", self.n_weights)
        if self.importance is not None:
            object.__setattr__(self, "importance", _finite_numbers(self.importance))

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng = generator(rng)
        visible, hidden = self.layers(model.units)
        if (self.n_weights or 0) > (total := len(visible) * len(hidden)):
            raise InvalidValueError(
                f"n_weights is {self.n_weights:,}, but only {total:,} edges can exist"
            )
        keys = self._small_world(self._importance(model.units, visible, data), len(hidden), rng)
        pairs = Block(visible, hidden).at(keys)
        del keys
        return self.join(model, pairs, rng)

    def draw(self, importance: Array, n_hidden: int, rng: np.random.Generator) -> Array:
        """Steps 1 to 5: the ascending keys of one graph."""
        n_visible = len(importance)
        shape = n_visible, n_hidden
        degrees = power_law_degrees(*shape, self.gamma, self.min_degree, rng)
        natural = max(int(layer.sum()) for layer in degrees)
        most = self.n_weights or natural + self.phi * sum(shape)
        check_budget("xbm", most, 2, "raise gamma or lower n_weights")

        def scale_free(n_edges: int) -> Array:
            keys = havel_hakimi(*realisable_degrees(*degrees, n_edges))
            return keys if self.relabel_last else _relabel(keys, importance, n_hidden)

        local = _local_edges(shape, self.phi, self.sigma_neigh, rng)
        keys = distinct(np.concatenate([scale_free(natural), local]))
        if self.n_weights is not None:
            ratio = self.n_weights / len(keys)
            # With as many edges as the larger layer has units, no unit is left out.
            share = max(round(natural * ratio), min(self.n_weights, max(shape)))
            rounds = max(1, math.ceil(self.phi * ratio))
            keys = np.sort(scale_free(share))
            keys = _top_up(keys, self.n_weights, shape, rounds, self.sigma_neigh, rng)
        return np.sort(_relabel(keys, importance, n_hidden)) if self.relabel_last else keys

    def _small_world(self, importance: Array, n_hidden: int, rng: np.random.Generator) -> Array:
        """Step 6: draw until the mean shortest path is below ln(units)."""
        n_visible = len(importance)
        n_units = n_visible + n_hidden
        layers = Block(*np.split(np.arange(n_units, dtype=np.int32), [n_visible]))
        best, shortest = np.empty(0, np.int64), math.inf
        for _ in range(_ATTEMPTS):
            keys = self.draw(importance, n_hidden, rng)
            graph = adjacency_matrix(layers.at(keys), n_units)
            paths = path_lengths(graph, rng, max_sources=64 if n_units > 4096 else None)
            # The mean is over connected pairs, so a graph in small pieces must not pass.
            mean = paths.mean if paths.connected > 0.5 else math.inf
            if mean < math.log(n_units) or len(keys) == n_visible * n_hidden:
                return keys
            if mean <= shortest:
                best, shortest = keys, mean
        found = "is in pieces" if shortest == math.inf else f"has a mean path of {shortest:.2f}"
        warn(
            f"xbm found no small world (mean path below {math.log(n_units):.2f}) in {_ATTEMPTS} "
            f"draws; the one kept {found}. Raise n_weights or min_degree"
        )
        return best

    def _importance(self, units: Units, visible: Array, data: Any) -> Array:
        if self.importance is not None:
            if len(self.importance) != len(visible):
                raise InvalidValueError(
                    f"importance has {len(self.importance)} values, "
                    f"but the first layer has {len(visible)} units"
                )
            return np.array(self.importance)
        deviations = np.zeros(len(units))
        if data is not None:
            deviations[units.observed] = column_deviations(units.take(units.observed), data)
        return deviations[visible]


def _finite_numbers(importance: Any) -> list[float]:
    try:
        values = np.asarray(importance, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise InvalidValueError("importance must be a list of finite numbers, one for each unit")
    return values.tolist()


def _relabel(keys: Array, importance: Array, n_hidden: int) -> Array:
    """Step 4, on ascending keys: the nodes of highest degree go to the most important features."""
    nodes = np.arange(len(importance))
    degrees = np.diff(np.searchsorted(keys, nodes * n_hidden), append=len(keys))
    feature = np.empty_like(nodes)
    feature[np.argsort(-degrees, kind="stable")] = np.argsort(-importance, kind="stable")
    moved = np.repeat((feature - nodes) * n_hidden, degrees)
    return np.add(moved, keys, out=moved)


def _local_edges(
    shape: tuple[int, int], rounds: int, sigma: float, rng: np.random.Generator
) -> Array:
    """Step 5: in each round, every unit joins one near its own place in the other layer."""
    n_visible, n_hidden = shape
    from_visible = _neighbours(n_visible, n_hidden, rounds, sigma, rng)
    from_hidden = _neighbours(n_hidden, n_visible, rounds, sigma, rng)
    return np.concatenate(
        [
            (np.arange(n_visible) * n_hidden + from_visible).ravel(),
            (from_hidden * n_hidden + np.arange(n_hidden)).ravel(),
        ]
    )


def _neighbours(n: int, n_other: int, rounds: int, sigma: float, rng: np.random.Generator) -> Array:
    """ceil(Normal(i n_other / n, sigma)) within 1..n_other for i in 1..n, less 1: (rounds, n).

    Inverting the truncated law is the same as drawing again when out of range, but always ends.
    """
    from scipy.special import ndtr, ndtri

    centres = np.arange(1, n + 1) * n_other / n
    quantiles = rng.uniform(ndtr(-centres / sigma), ndtr((n_other - centres) / sigma), (rounds, n))
    return np.clip(np.ceil(centres + sigma * ndtri(quantiles)), 1, n_other).astype(np.int64) - 1


def _top_up(
    keys: Array,
    n_edges: int,
    shape: tuple[int, int],
    rounds: int,
    sigma: float,
    rng: np.random.Generator,
) -> Array:
    """Add local edges to ascending keys until there are `n_edges`.

    Neighbourhoods widen as they fill, and the last gaps of a nearly complete graph are drawn
    uniformly.
    """
    for _ in range(_TOP_UPS):
        if (missing := n_edges - len(keys)) == 0:
            return keys
        drawn = distinct(_local_edges(shape, rounds, sigma, rng))
        new = drawn[~are_among(drawn, keys)]
        if len(new) > missing:
            new = new[draw_ranks(len(new), missing, rng)]
        elif 4 * len(new) < missing:
            sigma *= 2
        keys = np.sort(np.concatenate([keys, new]))
    gaps = draw_ranks(math.prod(shape) - len(keys), n_edges - len(keys), rng)
    gaps += np.searchsorted(keys - np.arange(len(keys)), gaps, side="right")
    return np.sort(np.concatenate([keys, gaps]))


@dataclass(frozen=True, kw_only=True)
class FixProb(Between):
    """Add edges uniformly at random. By default, as many as one draw of `XBM` would.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.
    probability : float, optional
        Add each possible edge with this probability.
    n_weights : int, optional
        Add exactly this many edges instead.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 40 else "hidden") for i in range(60)}
    >>> layers = Model.from_terms({}, units=units)
    >>> passes.FixProb(n_weights=100).apply(layers, rng=0).n_weights
    100
    """

    probability: float | None = None
    n_weights: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_weights is not None:
            whole("n_weights", self.n_weights)
        if self.probability is not None:
            if self.n_weights is not None:
                raise InvalidValueError("fixprob takes a probability or n_weights, not both")
            share("probability", self.probability, or_zero=True)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng = generator(rng)
        left, right = self.sides(model.units)
        blocks = pair_blocks(model.units, left, right)
        total = sum(block.size for block in blocks)
        if self.probability is not None:
            count = int(rng.binomial(total, self.probability))
        elif self.n_weights is None:
            count = min(total, len(XBM().draw(np.zeros(len(left)), len(right), rng)))
        elif (count := self.n_weights) > total:
            raise InvalidValueError(f"n_weights is {count:,}, but only {total:,} edges can exist")
        check_budget("fixprob", count, 2, "ask for fewer")
        return self.join(model, pairs_at(blocks, draw_ranks(total, count, rng)), rng)


# Degree sequences of bipartite graphs, and the graphs that have them.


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


def _apportion(wanted: Array, total: int, cap: int) -> Array:
    """Falling integers up to `cap` that sum to `total`, in proportion; no 0 if that can be."""
    least = int(total >= len(wanted))
    values, counts = np.unique(wanted, return_counts=True)
    low, high = 0.0, float(cap)
    for _ in range(100):
        middle = (low + high) / 2
        fits = np.clip(middle * values, least, cap) @ counts <= total
        low, high = (middle, high) if fits else (low, middle)
    exact = np.clip(low * wanted, least, cap)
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
