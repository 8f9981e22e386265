"""The order in which discrete units go, from the structure alone.

This is multiple elimination: each round is a set of units that share no factor, so that array
operations remove them together. Rounds are chosen greedily: by table size (minimum degree) while
tables are small, then by the fewest new links (minimum fill). `ir.greedy_order` applies the same
rules to one unit at a time, which gives exact sums better orders but takes a step for each unit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.factors import equal_rows
from pgmbm.ir.indexing import are_among, distinct, runs
from pgmbm.ir.units import Units
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction

#: log2 of a table size below which one more round costs more than a slightly worse order.
_CHEAP_BITS = 8
#: The best units up to this share are eligible at once, so that rounds stay few.
_SHARE = 1 / 32
#: New links decide among the units whose tables are within this many doublings of the smallest.
_SLACK_BITS = 2
#: Counting new links is skipped if it means looking up more pairs of neighbours than this.
_MAX_PAIRS = 10**7


def plan_rounds(
    reduction: Reduction, pending: Array, max_order: int | None, max_entries: float
) -> Iterator[list[Array]]:
    """For each round that removes units under the mask `pending`, its `Links.stars`."""
    units, pending = reduction.units, pending.copy()
    links = Links.around(pending, reduction.scopes())
    _refuse_gaussian_neighbours(units, links)
    is_even = even_units(reduction)
    own_bits = np.log2(units.n_states.clip(2))
    entries = 0.0
    while pending.any():
        bits = (own_bits + links.total(own_bits)).round(6)
        allowed = pending
        if max_order is not None:
            allowed = pending & (order_left(links.degree, is_even) <= max_order)
            if not allowed.any():
                raise _too_high(units, _least(bits, pending), links, is_even, max_order)
        if max_order == 2:
            eligible = _safest_associations(links, allowed, is_even)
        else:
            eligible = _cheapest(links, allowed, bits)
        # A unit with no pending neighbour costs the same whenever it goes, so it goes now.
        chosen = links.independent(eligible | (allowed & (links.total(pending) == 0)), bits)
        entries += np.exp2(bits[chosen].clip(max=900)).sum()
        if entries > max_entries * (1 + 1e-6):
            raise _too_large(units, int(chosen[bits[chosen].argmax()]), links, entries, max_entries)
        stars = list(links.stars(chosen, units.n_states))
        yield stars
        pending[chosen] = False
        for batch in stars:
            is_even[batch[~is_even[batch[:, 0]]]] = False
        joined = Links.around(pending, [batch[:, 1:] for batch in stars])
        is_gone = np.zeros(len(units), bool)
        is_gone[chosen] = True
        remaining = links.keys[~(is_gone[links.source] | is_gone[links.target])]
        links = Links.of(len(units), [remaining, joined.keys])


def _least(values: Array, mask: Array) -> int:
    return int(np.where(mask, values, np.inf).argmin())


def _cheapest(links: Links, allowed: Array, bits: Array) -> Array:
    sizes = bits[allowed]
    if sizes.min() <= _CHEAP_BITS:
        return allowed & (bits <= min(np.quantile(sizes, _SHARE), _CHEAP_BITS))
    near = allowed & (bits <= sizes.min() + _SLACK_BITS)
    if (links.degree[near] ** 2).sum() > _MAX_PAIRS:
        return allowed & (bits == sizes.min())
    missing = links.degree * (links.degree - 1) // 2 - _links_among_neighbours(links, near)
    return near & (missing <= np.quantile(missing[near], _SHARE))


def _safest_associations(links: Links, allowed: Array, is_even: Array) -> Array:
    """The units to remove next in standard decimation, which leaves only pairs.

    In order of preference: those in series between two others, those with two linked neighbours,
    those with the same neighbours as another unit, and then any.
    The first three never spoil a reduction that could succeed, since they only contract links.
    A bias counts as a link to one more unit, which is never removed.
    """
    is_odd = ~is_even
    if (serial := allowed & (links.degree + is_odd <= 2)).any():
        return serial
    sides = _links_among_neighbours(links, allowed) + is_odd * links.total(is_odd)
    if (with_side := allowed & (sides > 0)).any():
        return with_side
    twins = np.zeros_like(allowed)
    for stars in links.stars(np.flatnonzero(allowed), np.ones(len(allowed), np.int64)):
        _, kind, count = np.unique(stars[:, 1:], axis=0, return_inverse=True, return_counts=True)
        twins[stars[:, 0]] = count[kind.ravel()] > 1
    return twins if twins.any() else allowed


def _links_among_neighbours(links: Links, mask: Array) -> Array:
    """For each unit under the mask. Links between two units that stay are not known here."""
    spokes = links.of_sources(mask)
    first, second = pairs_within(spokes.source)
    a, b = spokes.target[first], spokes.target[second]
    linked = links.holds(a, b) | links.holds(b, a)
    return np.bincount(spokes.source[first], linked, links.n_units)


def _refuse_gaussian_neighbours(units: Units, links: Links) -> None:
    if len(faulty := np.flatnonzero(units.is_real[links.target])):
        unit, other = units.label(links.source[faulty[0]]), units.label(links.target[faulty[0]])
        raise NotDecimatableError(
            f"cannot remove {unit!r}: that leaves a function of the Gaussian unit {other!r} that "
            f"is no polynomial; remove {other!r} too, or keep {unit!r}"
        )


def _too_high(
    units: Units, unit: int, links: Links, is_even: Array, max_order: int
) -> NotDecimatableError:
    order = order_left(links.degree, is_even)[unit]
    return NotDecimatableError(
        f"cannot remove {units.label(unit)!r} within max_order={max_order}: its "
        f"{links.degree[unit]} neighbours would be joined by a factor of order {order}; raise "
        f"max_order, or leave it unset"
    )


def _too_large(units: Units, unit: int, links: Links, entries: float, limit: float) -> BudgetError:
    return BudgetError(
        f"removing {units.label(unit)!r}, which by then has {links.degree[unit]} neighbours, "
        f"brings the tables to {entries:.3g} entries ({entries * 8 / 2**30:.3g} GiB), over "
        f"max_entries={limit:,}; remove fewer units, or raise max_entries. For log Z or marginals, "
        f"use log_partition or marginals of the compiled model, which search for a better order"
    )


# The graph of which units share a factor, as seen from the units that are to be removed.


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
        # If position broke ties, a chain would lose one unit a round. By a hash it loses a third.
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
