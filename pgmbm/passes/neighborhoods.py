"""A topology learnt from the data: each hidden unit sees features that vary together."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.errors import BudgetError, InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Role
from pgmbm.passes.base import check_budget
from pgmbm.passes.dependence import Dependence, Measure
from pgmbm.passes.topology import Layered

_DEFAULT_DEGREE = 20
#: Pairs of features to weigh: over an hour's work.
_MAX_PAIRS = 10**11


@dataclass(frozen=True, kw_only=True)
class Neighborhoods(Layered):
    """Join each hidden unit to a centre feature and to features that depend on it in the data.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.
    n_weights : int, optional
        The most edges to add, links included. By default 20 for each hidden unit, and the links.
    n_links : int
        Join this many of the most dependent pairs of features directly.
    measure : {"correlation", "mutual_information"}
        How dependence is measured. Mutual information suits rare events.
    sharpness : float
        A feature is drawn with probability proportional to its dependence to this power.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 3 else "hidden") for i in range(5)}
    >>> layers = Model.from_terms({}, units=units)
    >>> rows = [[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1]]
    >>> linked = passes.Neighborhoods(n_weights=1, n_links=1).apply(layers, data=rows, rng=0)
    >>> linked.factors(2)[0]
    array([[0, 2]])
    """

    n_weights: int | None = None
    n_links: int = 0
    measure: Measure = "correlation"
    sharpness: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("n_links", self.n_links, minimum=0)
        one_of("measure", self.measure, get_args(Measure))
        positive("sharpness", self.sharpness, or_zero=True)
        if self.n_weights is not None and whole("n_weights", self.n_weights) < self.n_links:
            raise InvalidValueError(
                f"n_weights ({self.n_weights:,}) includes the n_links ({self.n_links:,}), "
                f"so it cannot be smaller"
            )

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng, units = generator(rng), model.units
        features, hidden = self.layers(units, needs_second=self.n_weights != self.n_links)
        if len(unseen := features[units.role[features] == Role.HIDDEN]):
            raise InvalidValueError(
                f"neighborhoods reads its first layer from the data, "
                f"but {units.label(unseen[0])!r} is hidden"
            )
        if data is None:
            raise InvalidValueError(
                "neighborhoods learns from rows: give data=X, or data.train in a spec"
            )
        dependence = Dependence(units, features, data)
        n_live = int(dependence.varies.sum())
        n_links = min(self.n_links, n_live * (n_live - 1) // 2)
        n_edges = _DEFAULT_DEGREE * len(hidden)
        if self.n_weights is not None:
            n_edges = self.n_weights - self.n_links
        n_edges = min(n_edges, n_live * len(hidden))
        check_budget("neighborhoods", n_edges + n_links, 2, "lower n_weights")
        if (n_pairs := (len(hidden) + n_live * bool(n_links)) * len(features)) > _MAX_PAIRS:
            raise BudgetError(
                f"neighborhoods would weigh {n_pairs:.2g} pairs of features, over its limit of "
                f"{_MAX_PAIRS:.0e}; use xbm, which is linear, or fewer hidden units and no n_links"
            )

        degrees = np.diff(np.arange(len(hidden) + 1) * n_edges // max(len(hidden), 1))
        hidden, degrees = hidden[degrees > 0], degrees[degrees > 0]
        centres = _centres(dependence.spread, len(hidden), rng)
        is_input = units.role[features] == Role.INPUT
        strongest = _StrongestPairs(n_links, dependence.varies, is_input)
        edges = []
        wanted = np.flatnonzero(dependence.varies) if n_links else np.unique(centres)
        for block in dependence.blocks(wanted):
            strength = dependence.strength(block, self.measure)
            strongest.offer(block, strength)
            members = np.flatnonzero(np.isin(centres, block))
            # Many hidden units may share a centre, so their rows are bounded separately.
            for chunk in row_chunks(len(members), len(features)):
                part = members[chunk]
                rows = strength[np.searchsorted(block, centres[part])]
                row, drawn = self._draw(rows, centres[part], degrees[part], dependence.varies, rng)
                edges.append(np.column_stack([features[drawn], hidden[part[row]]]))
        pairs = np.concatenate([*edges, features[strongest.pairs]])
        return self.join_layers(model, pairs, features, rng)

    def _draw(
        self, strength: Array, centres: Array, degrees: Array, live: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """For each row, its centre and others without replacement, by the Gumbel top-k trick."""
        keys = self.sharpness * np.log(np.maximum(strength, 1e-12)) + rng.gumbel(
            size=strength.shape
        )
        keys[:, ~live] = -np.inf
        keys[np.arange(len(keys)), centres] = np.inf
        most = int(degrees.max())
        # Degrees differ by one at most, so only the last of the best need be in its place.
        best = np.argpartition(-keys, most - 1, axis=1)[:, :most]
        row, rank = np.nonzero(np.arange(most) < degrees[:, None])
        return row, best[row, rank]


def _centres(spread: Array, count: int, rng: np.random.Generator) -> Array:
    """Features in proportion to their spread, by systematic sampling: evenly along the columns."""
    if count == 0:
        return np.empty(0, np.int64)
    live = np.flatnonzero(spread)
    ends = np.cumsum(spread[live])
    points = (np.arange(count) + rng.random()) * ends[-1] / count
    return live[np.searchsorted(ends[:-1], points, side="right")]


class _StrongestPairs:
    """The `count` strongest pairs among the blocks of rows seen so far. Never two inputs."""

    def __init__(self, count: int, is_live: Array, is_input: Array) -> None:
        self.count, self.is_live, self.is_input = count, is_live, is_input
        self.pairs, self.strength = np.empty((0, 2), np.int64), np.empty(0)

    def offer(self, block: Array, strength: Array) -> None:
        if self.count == 0:
            return
        is_candidate = (block[:, None] < np.arange(len(self.is_live))) & self.is_live
        is_candidate &= ~(self.is_input[block, None] & self.is_input)
        if len(self.pairs) == self.count:
            is_candidate &= strength > self.strength.min()
        row, column = np.nonzero(is_candidate)
        self.pairs = np.concatenate([self.pairs, np.column_stack([block[row], column])])
        self.strength = np.concatenate([self.strength, strength[row, column]])
        if len(self.pairs) > self.count:
            kept = np.argpartition(-self.strength, self.count - 1)[: self.count]
            self.pairs, self.strength = self.pairs[kept], self.strength[kept]
