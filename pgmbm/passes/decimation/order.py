"""The order in which discrete units go, from the structure alone.

Each round is a set of units that share no factor, so that they can be removed together. Rounds
are chosen greedily: by table size while tables are small, then by the fewest new links.
"""

from collections.abc import Iterator

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.units import Units
from pgmbm.passes.decimation.links import Links, even_units, order_left, pairs_within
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
        # No order changes the star of a unit that has no pending neighbour.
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
    """Serial associations, else stars that have a side of their triangle, else twins, else any.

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
