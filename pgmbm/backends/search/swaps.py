"""Annealing under linear constraints, one chain at a time, with running sums.

A move changes one unit. If that is refused and has broken a constraint, it goes on to change a unit
that pulls the sum back, and so on: an ejection chain (Glover 1996). Two steps swap an item of a
knapsack, or two places of a permutation. Moves need not be reversible, since nothing is sampled.

A hard constraint costs its *price* times the distance from its limits. Each chain has prices of its
own, which rise while it breaks a constraint and fall while it does not.

A *literal* is one state of one unit, and a *member* is a literal that adds to a constraint's sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.search.tables import flatten
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model

#: The most units that one move changes.
_DEPTH = 4
#: The log of the factor by which a sweep raises the price of a broken constraint.
_RISE = 0.1
#: Prices stay above their first values over this, and fall by as much when one has run away.
_RANGE = 1e3
_MAX_DESCENT = 1000


class Landscape(NamedTuple):
    first: Array  # [unit] -> its first literal
    owner: Array  # [literal] -> its unit
    own: Array  # [literal] -> the energy of the tables over its unit alone
    link_starts: Array  # [unit] -> its links to the other tables
    link_table: Array
    link_stride: Array
    places: Array  # [table] -> its first entry
    energies: Array
    member_starts: Array  # [literal] -> its members
    row: Array  # [member] -> its constraint
    size: Array  # [member] -> what it adds, which is above 0
    literal: Array  # [member]
    row_starts: Array  # [constraint] -> its places in `by_row`
    by_row: Array  # members, by constraint and then by literal
    lower: Array
    upper: Array
    penalty: Array
    power: Array
    first_prices: Array
    #: No two states differ by more in energy; and a typical unit's share of that.
    span: float
    swing: float


def lay_out(model: Model) -> Landscape:
    """For a discrete model whose tables are finite."""
    flat, linear, n_units = flatten(model), model.linear, model.n_units
    first, owner = np.append(0, np.cumsum(flat.n_states)), np.arange(n_units).repeat(flat.n_states)
    orders = np.diff(flat.starts)
    table = np.arange(len(orders)).repeat(orders)
    alone = np.full(n_units, -1)
    alone[flat.scopes[orders[table] == 1]] = flat.places[orders == 1]
    entries = np.where(alone[owner] < 0, -1, alone[owner] + np.arange(len(owner)) - first[owner])
    links = np.flatnonzero(orders[table] > 1)
    links = links[np.argsort(flat.scopes[links], kind="stable")]

    members, base = _members(model, first, owner)
    literal = np.arange(len(owner)).repeat(np.diff(members.indptr))
    row, by_row = members.indices.astype(np.int64), np.argsort(members.indices, kind="stable")
    least, most = flat.extremes()
    swings = np.bincount(flat.scopes, (most - least)[table], n_units)
    swing = float(np.median(swings[swings > 0])) if swings.any() else 1.0
    counts, totals = (np.bincount(row, each, len(linear)) for each in (None, members.data))
    soft = np.where(linear.is_hard, 0, np.abs(linear.penalty))
    return Landscape(
        first,
        owner,
        np.append(flat.energies, 0.0)[entries],
        np.searchsorted(flat.scopes[links], np.arange(n_units + 1)),
        table[links],
        flat.strides[links],
        flat.places,
        flat.energies,
        members.indptr.astype(np.int64),
        row,
        members.data,
        literal,
        np.append(0, np.cumsum(counts)),
        by_row,
        linear.lower - base - linear.tolerance / 2,
        linear.upper - base + linear.tolerance / 2,
        np.array(linear.penalty),
        np.array(linear.power),
        swing / 2 * np.maximum(counts, 1) / np.where(counts, totals, 1),
        float((most - least).sum() + (soft * totals**linear.power).sum()),
        swing,
    )


def _members(model: Model, first: Array, owner: Array) -> tuple[Any, Array]:
    """The (constraints, literals) sizes, by column; and the sums to which they add."""
    from scipy.sparse import coo_array

    units, linear = model.units, model.linear
    unit, shape = units.slot_unit[linear.slot], (len(linear), len(owner))
    span = 1 - units.low[unit]
    on = first[unit] + units.slot_state[linear.slot]
    sizes = coo_array((linear.coefficient * span, (linear.row, on)), shape)
    # A unit with a negative size is counted from there, so that its other states have sizes.
    firsts = np.flatnonzero(np.diff(linear.row * len(units) + unit, prepend=-1))
    least = np.minimum(np.minimum.reduceat(linear.coefficient * span, firsts), 0)
    pairs = linear.row[firsts][least < 0], unit[firsts][least < 0]
    lows = coo_array((least[least < 0], pairs), (len(linear), len(units)))
    states = coo_array(
        (np.ones(len(owner)), (owner, np.arange(len(owner)))), (len(units), shape[1])
    )
    members = (sizes - lows @ states).tocsc().astype(np.float64)
    members.eliminate_zeros()
    return members, linear.total(linear.coefficient * units.low[unit]) + lows.sum(axis=1)


class Chains(NamedTuple):
    """Each has a row for each chain."""

    states: Array  # the literal of each unit
    best: Array  # the best that kept every hard constraint
    records: Array  # (1,): its energy
    prices: Array
    seeds: Array  # (1,)
    costs: Array  # [literal] -> the least that a refused move which began with it would have cost

    def one(self, number: int) -> "Chains":
        return Chains(*(column[number] for column in self))


def new_chains(land: Landscape, numbers: Array, seeds: Array) -> Chains:
    """From (chains, units) numbers of states."""
    states, count = numbers + land.first[:-1], len(numbers)
    records, prices = np.full((count, 1), np.inf), np.tile(land.first_prices, (count, 1))
    costs = np.full((count, len(land.owner)), np.inf)
    return Chains(states, states.copy(), records, prices, seeds.reshape(-1, 1).copy(), costs)


class _Running(NamedTuple):
    """What follows from a chain's state, and is kept up to date."""

    state: Array
    entry: Array  # [table]
    sums: Array
    #: Each constraint's members, with those that are on first; their count; a member's place.
    order: Array
    n_on: Array
    place: Array
    #: The literals that the present move has left and taken.
    left: Array
    taken: Array


@kernel(inline=True)
def draw(seed: Array) -> float:
    """Uniform on [0, 1), by SplitMix64 (Steele et al. 2014)."""
    seed[0] += np.uint64(0x9E3779B97F4A7C15)
    z = (seed[0] ^ (seed[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z >> np.uint64(11)) * 2.0**-53


@kernel(inline=True)
def _beyond(land: Any, row: int, total: float) -> float:
    return max(land.lower[row] - total, total - land.upper[row], 0.0)


@kernel(inline=True)
def _add(land: Any, sums: Any, prices: Any, literal: int, sign: float) -> tuple[float, float, int]:
    """The rise in soft constraints' energy, in hard ones' prices, and in how many are broken."""
    energy, price, broken = 0.0, 0.0, 0
    for member in range(land.member_starts[literal], land.member_starts[literal + 1]):
        row = land.row[member]
        before = _beyond(land, row, sums[row])
        sums[row] += sign * land.size[member]
        after = _beyond(land, row, sums[row])
        if land.penalty[row] == np.inf:
            price += prices[row] * (after - before)
            broken += int(after > 0) - int(before > 0)
        else:
            energy += (
                land.penalty[row]
                * (after - before)
                * (after + before if land.power[row] == 2 else 1.0)
            )
    return energy, price, broken


@kernel(inline=True)
def _take(land: Any, now: Any, prices: Any, new: int) -> tuple[float, float, int]:
    """Put a literal in place of its unit's present one. Gives the rises, as `_add` does."""
    unit = land.owner[new]
    old, now.state[unit] = now.state[unit], new
    energy = land.own[new] - land.own[old]
    for link in range(land.link_starts[unit], land.link_starts[unit + 1]):
        table = land.link_table[link]
        energy -= land.energies[now.entry[table]]
        now.entry[table] += (new - old) * land.link_stride[link]
        energy += land.energies[now.entry[table]]
    off, on = _add(land, now.sums, prices, old, -1.0), _add(land, now.sums, prices, new, 1.0)
    return energy + off[0] + on[0], off[1] + on[1], off[2] + on[2]


@kernel(inline=True)
def _take_back(land: Any, now: Any, old: int, new: int) -> None:
    unit = land.owner[new]
    now.state[unit] = old
    for link in range(land.link_starts[unit], land.link_starts[unit + 1]):
        now.entry[land.link_table[link]] += (old - new) * land.link_stride[link]
    for member in range(land.member_starts[new], land.member_starts[new + 1]):
        now.sums[land.row[member]] -= land.size[member]
    for member in range(land.member_starts[old], land.member_starts[old + 1]):
        now.sums[land.row[member]] += land.size[member]


@kernel(inline=True)
def _file(land: Any, now: Any, literal: int, is_on: int) -> None:
    """Move a literal's members to the other side of `order`."""
    for member in range(land.member_starts[literal], land.member_starts[literal + 1]):
        row = land.row[member]
        edge = land.row_starts[row] + now.n_on[row] - 1 + is_on
        other, at = now.order[edge], now.place[member]
        now.order[at], now.place[other] = other, at
        now.order[edge], now.place[member] = member, edge
        now.n_on[row] += 2 * is_on - 1


@kernel(inline=True)
def _repair(land: Any, now: Any, seed: Any, depth: int) -> int:
    """A literal that pulls back a sum which the move so far has pushed out, or -1."""
    over = under = -1
    n_over = n_under = 0
    for step in range(depth):
        new, old = now.taken[step], now.left[step]
        for member in range(land.member_starts[new], land.member_starts[new + 1]):
            if now.sums[land.row[member]] > land.upper[land.row[member]]:
                n_over += 1
                over = land.row[member] if n_over == 1 or draw(seed) * n_over < 1 else over
        for member in range(land.member_starts[old], land.member_starts[old + 1]):
            if now.sums[land.row[member]] < land.lower[land.row[member]]:
                n_under += 1
                under = land.row[member] if n_under == 1 or draw(seed) * n_under < 1 else under
    if over >= 0:
        if now.n_on[over] == 0:
            return -1
        at = land.row_starts[over] + int(draw(seed) * now.n_on[over])
        old = land.literal[now.order[at]]
        new = _in_place_of(land, seed, old, under)
    elif under >= 0:
        at = land.row_starts[under] + now.n_on[under]
        if at == land.row_starts[under + 1]:
            return -1
        new = land.literal[now.order[at + int(draw(seed) * (land.row_starts[under + 1] - at))]]
    else:
        return -1
    for step in range(depth):
        if land.owner[now.taken[step]] == land.owner[new]:
            return -1
    return new


@kernel(inline=True)
def _in_place_of(land: Any, seed: Any, old: int, under: int) -> int:
    """Another literal of the same unit: if it can be, one that adds to the constraint `under`."""
    first, stop = land.first[land.owner[old]], land.first[land.owner[old] + 1]
    if under >= 0 and stop - first > 2:
        low, end = land.row_starts[under], land.row_starts[under + 1]
        high = end
        while low < high:
            middle = (low + high) // 2
            is_before = land.literal[land.by_row[middle]] < first
            low, high = (middle + 1, high) if is_before else (low, middle)
        while high < end and land.literal[land.by_row[high]] < stop:
            high += 1
        if high > low:
            return land.literal[land.by_row[low + int(draw(seed) * (high - low))]]
    new = old + 1 + int(draw(seed) * (stop - first - 1))
    return new if new < stop else new - (stop - first)


@kernel(inline=True)
def _begin(land: Any, now: Any) -> tuple[float, int]:
    """Fill `now` from its state. Gives the energy, and the number of broken hard constraints."""
    energy, broken = 0.0, 0
    for at in range(len(now.order)):
        now.place[now.order[at]] = at
    for unit, literal in enumerate(now.state):
        energy += land.own[literal]
        for link in range(land.link_starts[unit], land.link_starts[unit + 1]):
            now.entry[land.link_table[link]] += (literal - land.first[unit]) * land.link_stride[
                link
            ]
        for member in range(land.member_starts[literal], land.member_starts[literal + 1]):
            now.sums[land.row[member]] += land.size[member]
        _file(land, now, literal, 1)
    # The tables over one unit have no links, so they add the same to every state.
    for entry in now.entry:
        energy += land.energies[entry]
    for row, total in enumerate(now.sums):
        beyond = _beyond(land, row, total)
        if land.penalty[row] == np.inf:
            broken += int(beyond > 0)
        else:
            energy += land.penalty[row] * beyond * (beyond if land.power[row] == 2 else 1.0)
    return energy, broken


@kernel(inline=True)
def _adjust(land: Any, sums: Any, prices: Any, temperature: float) -> None:
    """Prices settle where a chain breaks about one constraint at a time, of however many."""
    rise, fall, has_run_away = math.exp(_RISE), math.exp(-_RISE / len(sums)), False
    for row in range(len(sums)):
        beyond = _beyond(land, row, sums[row])
        if beyond > 0 and land.penalty[row] == np.inf:
            prices[row] *= rise
            has_run_away |= prices[row] * beyond > max(land.span, _RANGE * temperature)
        else:
            prices[row] = max(prices[row] * fall, land.first_prices[row] / _RANGE)
    # No energy makes up for such a price. The chain is stuck, and must melt again.
    for row in range(len(sums) * has_run_away):
        prices[row] = max(prices[row] / _RANGE, land.first_prices[row] / _RANGE)


@kernel()
def sweep(land: Landscape, chain: Chains, temperatures: Array, descend: bool) -> None:
    """At each temperature, a move that begins with each literal.

    To `descend` is to go back to the best state, and take the moves that lower its energy and
    break nothing, until none is found. A chain that has no best state seeks one first.
    """
    state, seed, prices, n_rows = chain.states, chain.seeds, chain.prices, len(land.lower)
    for unit in range(len(state) * (descend and chain.records[0] < np.inf)):
        state[unit] = chain.best[unit]
    n_on, steps = np.zeros(n_rows, np.int64), np.zeros(2 * _DEPTH, np.int64)
    lists = land.by_row.copy(), n_on, land.by_row.copy(), steps[:_DEPTH], steps[_DEPTH:]
    now = _Running(state, land.places.copy(), np.zeros(n_rows), *lists)
    energy, broken = _begin(land, now)
    # Only the units that have changed since are copied to the best state.
    changed, is_changed = np.arange(len(state)), np.ones(len(state), np.bool_)
    n_changed, tiny = len(state), 1e-13 * land.swing
    for turn in range(_MAX_DESCENT if descend else len(temperatures)):
        temperature, has_moved = 0.0 if descend else temperatures[turn], False
        for literal in range(len(land.owner) + 1):
            if broken == 0 and energy < chain.records[0]:
                for at in range(n_changed):
                    chain.best[changed[at]], is_changed[changed[at]] = state[changed[at]], False
                chain.records[0], n_changed = energy, 0
            new = literal if literal < len(land.owner) else -1
            allowed, least = -temperature * math.log(1 - draw(seed)), np.inf
            rise, price, breaks, depth, is_taken = 0.0, 0.0, 0, 0, False
            while new >= 0 and new != state[land.owner[new]]:
                now.left[depth], now.taken[depth] = state[land.owner[new]], new
                step = _take(land, now, prices, new)
                rise, price, breaks, depth = (
                    rise + step[0],
                    price + step[1],
                    breaks + step[2],
                    depth + 1,
                )
                least = min(least, rise + price)
                if not descend:
                    is_taken = rise + price <= allowed
                else:
                    is_taken = price < -tiny if broken else breaks == 0 and rise < -tiny
                new = -1 if is_taken or depth == _DEPTH else _repair(land, now, seed, depth)
            if depth and not is_taken:
                chain.costs[literal] = min(chain.costs[literal], least)
            for at in range(depth - 1, -1, -1):
                if not is_taken:
                    _take_back(land, now, now.left[at], now.taken[at])
                    continue
                _file(land, now, now.left[at], 0)
                _file(land, now, now.taken[at], 1)
                unit = land.owner[now.taken[at]]
                if not is_changed[unit]:
                    changed[n_changed], is_changed[unit] = unit, True
                    n_changed += 1
            if is_taken:
                energy, broken, has_moved = energy + rise, broken + breaks, True
        if descend and not has_moved:
            break
        if not descend and n_rows:
            _adjust(land, now.sums, prices, temperature)
