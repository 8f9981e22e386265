"""The scale-free, small-world topology of Mocanu et al. 2016, Algorithm 1.

An edge from visible i to hidden j is held as the key i * n_hidden + j.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, flag, generator, positive, whole
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.indexing import are_among, distinct
from pgmbm.ir.model import Model
from pgmbm.ir.moments import column_deviations
from pgmbm.ir.paths import adjacency_matrix, path_lengths
from pgmbm.ir.units import Units
from pgmbm.passes.budget import check_budget
from pgmbm.passes.degrees import havel_hakimi, power_law_degrees, realisable_degrees
from pgmbm.passes.pairs import Block, draw_ranks
from pgmbm.passes.topology import Layered

_ATTEMPTS = 10
_TOP_UPS = 12


@dataclass(frozen=True, kw_only=True)
class XBM(Layered):
    """Join two layers by a scale-free graph with local edges added (Algorithm 1).

    The hubs of the first layer go to its units of highest `importance`, or else of highest
    standard deviation in the data. `n_weights` fixes the number of edges exactly.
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
            # A graph in pieces has short paths only for want of long ones.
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
