"""The graph of which units share a factor, as seen from the units that are to be removed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import equal_rows
from pgmbm.ir.indexing import are_among, distinct, runs
from pgmbm.passes.decimation.reduction import Reduction


@dataclass(frozen=True, eq=False)
class Links:
    """Distinct (source, target) pairs of units, sorted."""

    n_units: int
    source: Array
    target: Array

    @classmethod
    def of(cls, n_units: int, keys: Iterable[Array]) -> Links:
        """From source * n_units + target, in any order and with repeats."""
        ordered = distinct(np.concatenate([np.empty(0, np.int64), *keys]))
        return cls(n_units, *np.divmod(ordered, n_units))

    @classmethod
    def around(cls, sources: Array, scopes: Iterable[Array]) -> Links:
        """The links from the units under the mask `sources`."""
        keys = (
            (first * len(sources) + second)[sources[first]]
            for scope in scopes
            for first, second in itertools.permutations(scope.T, 2)
        )
        return cls.of(len(sources), keys)

    @cached_property
    def keys(self) -> Array:
        return self.source * self.n_units + self.target

    @cached_property
    def degree(self) -> Array:
        return np.bincount(self.source, minlength=self.n_units)

    def total(self, values: Array) -> Array:
        """For each unit, the sum of its neighbours' values."""
        return np.bincount(self.source, values[self.target], self.n_units)

    def holds(self, source: Array, target: Array) -> Array:
        return are_among(source * self.n_units + target, self.keys)

    def of_sources(self, mask: Array) -> Links:
        rows = mask[self.source]
        return Links(self.n_units, self.source[rows], self.target[rows])

    def stars(self, centres: Array, n_states: Array) -> Iterator[Array]:
        """Rows (centre, *neighbours), in batches whose units agree in their numbers of states."""
        first = np.cumsum(self.degree) - self.degree
        for degree in np.unique(self.degree[centres]).tolist():
            chosen = centres[self.degree[centres] == degree]
            stars = np.column_stack([chosen, self.target[first[chosen, None] + np.arange(degree)]])
            yield from (stars[is_alike] for _, is_alike in equal_rows(n_states[stars]))

    def independent(self, eligible: Array, cost: Array) -> Array:
        """The eligible units that are cheaper than all their eligible neighbours, ascending."""
        contested = eligible[self.source] & eligible[self.target]
        unit, rival = self.source[contested], self.target[contested]
        # Ties broken by position would free one unit of a chain a round; scrambled, a third.
        loses_tie = (cost[unit] == cost[rival]) & (_scramble(unit) > _scramble(rival))
        wins = eligible.copy()
        wins[unit[(cost[unit] > cost[rival]) | loses_tie]] = False
        return np.flatnonzero(wins)


def _scramble(units: Array) -> Array:
    """A fixed one-to-one hash."""
    mixed = units.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)


def pairs_within(owners: Array) -> tuple[Array, Array]:
    """All positions i < j that have the same owner, for sorted `owners`."""
    positions = np.arange(len(owners))
    later = np.searchsorted(owners, owners, side="right") - positions - 1
    return np.repeat(positions, later), runs(positions + 1, later)


def even_units(reduction: Reduction) -> Array:
    """The spins whose factors stay the same when all spins flip, and so leave no odd terms."""
    units = reduction.units
    is_spin = units.is_spin
    is_even = is_spin.copy()
    if not is_spin.any():
        return is_even
    for group in reduction.products:
        if group.order % 2:
            scopes = units.slot_unit[group.index]
            is_even[scopes[group.weights != 0] if group.order == 1 else scopes] = False
        elif not is_spin.all():
            scopes = units.slot_unit[group.index]
            is_even[scopes[~is_spin[scopes].all(axis=1)]] = False
    for group in reduction.tables:
        is_even[group.index] = False
    return is_even


def order_left(degree: Array, is_even: Array) -> Array:
    """The highest order of the products that removing each unit leaves among its neighbours."""
    return degree - is_even * (degree % 2)
