"""The best of exponentially many moves at once, by elimination on a subgraph of low width.

Each unit either keeps its state or takes one other. Neighbours that have changed together in each
of some *partners*, other good states, are tied into one *block*, which moves as a whole (Houdayer
and Martin 1999). Blocks are then eliminated by least degree. Where that would pass a width, a block
is held in its state instead (Hamze and de Freitas 2004, Selby 2014).

So with no partner this is an exact move on a large subgraph, and with one it exchanges every
cluster that pays. With more, it can take a part of each.

The general engine plans in Python, once for many sums. Here each move has a graph of its own, and
only bits, so planning is compiled too.
"""

from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.search.tables import Flat
from pgmbm.ir.arguments import Array

#: However wide a move may be, its blocks times the entries of its widest table stay below this.
_MAX_ENTRIES = 2**24


class _Choices(NamedTuple):
    """The change in energy, where z is 1 for each block that moves."""

    own: Array  # [block] -> the coefficient of its z
    starts: Array  # [block] -> its pairs
    others: Array
    weights: Array  # of z z'
    #: Tables over three blocks or more: each one's scope and entries, first block fastest.
    scope_starts: Array
    scopes: Array
    places: Array
    entries: Array


@kernel(inline=True)
def _root(parent: Any, unit: int) -> int:
    while parent[unit] != unit:
        parent[unit] = parent[parent[unit]]
        unit = parent[unit]
    return unit


@kernel()
def _tie(flat: Flat, state: Array, partners: Array, rng: Any) -> tuple[Array, Array, int]:
    """Each unit's other state less its own, its block, and the number of blocks."""
    n_units = len(state)
    step, pattern = np.zeros(n_units, np.int64), np.zeros(n_units, np.int64)
    for partner in partners:
        for unit in range(n_units):
            change = partner[unit] - state[unit]
            pattern[unit] = 2 * pattern[unit] + (change != 0)
            step[unit] = change if change else step[unit]
    parent, block, count = np.arange(n_units), np.empty(n_units, np.int64), 0
    for unit, size in enumerate(flat.n_states):
        if size == 2:
            step[unit] = 1 - 2 * state[unit]
        elif step[unit] == 0:
            step[unit] = (state[unit] + 1 + int(rng.random() * (size - 1))) % size - state[unit]
            pattern[unit] = -1 - unit
    for table in range(len(flat.places) if len(partners) else 0):
        for at in range(flat.starts[table] + 1, flat.starts[table + 1]):
            for before in range(flat.starts[table], at):
                if pattern[flat.scopes[at]] == pattern[flat.scopes[before]]:
                    one, other = _root(parent, flat.scopes[at]), _root(parent, flat.scopes[before])
                    parent[max(one, other)] = min(one, other)
    for unit in range(n_units):
        block[unit] = count if parent[unit] == unit else block[parent[unit]]
        count += parent[unit] == unit
    return step, block, count


@kernel()
def _project(flat: Flat, state: Array, step: Array, block: Array, count: int) -> _Choices:
    n_tables, energies = len(flat.places), flat.energies
    own, n_pairs = np.zeros(count), 0
    ends, sizes = np.empty(2 * n_tables, np.int64), np.empty(n_tables)
    scope_starts, places = np.zeros(n_tables + 1, np.int64), np.zeros(n_tables + 1, np.int64)
    scopes, entries, n_wide = np.empty(len(flat.scopes), np.int64), np.empty(len(energies)), 0
    shifts = np.empty(64, np.int64)
    for table in range(n_tables):
        entry, first, order = flat.places[table], scope_starts[n_wide], 0
        for at in range(flat.starts[table], flat.starts[table + 1]):
            unit, axis = flat.scopes[at], 0
            entry += state[unit] * flat.strides[at]
            if step[unit]:
                while axis < order and scopes[first + axis] != block[unit]:
                    axis += 1
                if axis == order:
                    scopes[first + axis], shifts[axis], order = block[unit], 0, order + 1
                shifts[axis] += step[unit] * flat.strides[at]
        if order > 2:
            for moved in range(1 << order):
                source = entry
                for axis in range(order):
                    source += shifts[axis] * (moved >> axis & 1)
                entries[places[n_wide] + moved] = energies[source]
            n_wide += 1
            scope_starts[n_wide], places[n_wide] = first + order, places[n_wide - 1] + (1 << order)
            continue
        for axis in range(order):
            own[scopes[first + axis]] += energies[entry + shifts[axis]] - energies[entry]
        if order == 2:
            both = energies[entry + shifts[0] + shifts[1]] - energies[entry + shifts[0]]
            sizes[n_pairs] = both - (energies[entry + shifts[1]] - energies[entry])
            ends[2 * n_pairs], ends[2 * n_pairs + 1] = scopes[first], scopes[first + 1]
            n_pairs += 1
    starts, others, weights = _by_block(ends[: 2 * n_pairs], sizes, count)
    return _Choices(
        own, starts, others, weights, scope_starts[: n_wide + 1], scopes, places, entries
    )


@kernel()
def _by_block(ends: Array, sizes: Array, count: int) -> tuple[Array, Array, Array]:
    """Each block's pairs. Those with the same other block add up, and often to nothing."""
    starts = np.zeros(count + 2, np.int64)
    for one in ends:
        starts[one + 2] += 1
    for one in range(count):
        starts[one + 2] += starts[one + 1]
    others, weights = np.empty(len(ends), np.int64), np.empty(len(ends))
    for end in range(len(ends)):
        at = starts[ends[end] + 1]
        others[at], weights[at], starts[ends[end] + 1] = ends[end ^ 1], sizes[end // 2], at + 1
    totals, merged, kept = np.zeros(count), np.zeros(count + 1, np.int64), 0
    for one in range(count):
        for at in range(starts[one], starts[one + 1]):
            totals[others[at]] += weights[at]
        for at in range(starts[one], starts[one + 1]):
            other = others[at]
            if totals[other] != 0:
                others[kept], weights[kept], totals[other] = other, totals[other], 0.0
                kept += 1
        merged[one + 1] = kept
    return merged, others, weights


class _Graph(NamedTuple):
    """Edges in a hash table and in linked lists, and the blocks in a ring for each degree."""

    keys: Array
    heads: Array  # [block] -> its newest link; and last, the number of links
    links: Array  # pairs of a neighbour and the link before
    degree: Array
    #: The rings run through blocks, and through one more node for each degree.
    after: Array
    before: Array


@kernel(inline=True)
def _join(graph: Any, one: int, other: int) -> None:
    key, mask = min(one, other) * len(graph.degree) + max(one, other), len(graph.keys) - 1
    at = (key * 0x5851F42D4C957F2D >> 32) & mask
    while graph.keys[at] != 0 and graph.keys[at] != key:
        at = (at + 1) & mask
    if graph.keys[at] == 0:
        graph.keys[at] = key
        for start, end in ((one, other), (other, one)):
            link = graph.heads[-1] = graph.heads[-1] + 1
            graph.links[2 * link], graph.links[2 * link + 1] = end, graph.heads[start]
            graph.heads[start] = link
            graph.degree[start] += 1


@kernel(inline=True)
def _queue(graph: Any, one: int, ring: int) -> None:
    """Take a block out of its ring, and put it first in another unless that is -1."""
    after, before = graph.after, graph.before
    after[before[one]], before[after[one]] = after[one], before[one]
    if ring >= 0:
        node = len(graph.degree) + ring
        after[one], before[one] = after[node], node
        before[after[node]] = one
        after[node] = one


@kernel(inline=True)
def _neighbours(graph: Any, one: int, found: Any) -> int:
    link, count = graph.heads[one], 0
    while link:
        if graph.degree[graph.links[2 * link]] >= 0:
            found[count] = graph.links[2 * link]
            count += 1
        link = graph.links[2 * link + 1]
    return count


@kernel()
def _plan(choices: _Choices, width: int, rng: Any) -> tuple[Array, Array, Array]:
    """The blocks to eliminate, in order, and the neighbours that each has by then."""
    count, room = len(choices.own), 256
    edges = choices.starts[count] + width * (count + len(choices.scope_starts))
    for table in range(len(choices.scope_starts) - 1):
        edges += (choices.scope_starts[table + 1] - choices.scope_starts[table]) ** 2
    while room < edges:
        room *= 2
    rings = np.arange(count + width + 2)
    lists = np.zeros(count + 1, np.int64), np.empty(4 * room + 2, np.int64)
    graph = _Graph(
        np.zeros(2 * room, np.int64), *lists, np.zeros(count, np.int64), rings, rings + 0
    )
    for one in range(count):
        for at in range(choices.starts[one], choices.starts[one + 1]):
            _join(graph, one, choices.others[at])
    for table in range(len(choices.scope_starts) - 1):
        for at in range(choices.scope_starts[table], choices.scope_starts[table + 1]):
            for before in range(choices.scope_starts[table], at):
                _join(graph, choices.scopes[at], choices.scopes[before])
    order, around = np.arange(count), np.empty(count, np.int64)
    for at in range(count):
        other = at + int(rng.random() * (count - at))
        one, order[other] = order[other], order[at]
        _queue(graph, one, min(graph.degree[one], width + 1))

    starts, scopes, done = np.zeros(count + 1, np.int64), np.empty(count * width, np.int64), 0
    for _ in range(count):
        ring = count
        while graph.after[ring] == ring:
            ring += 1
        one = graph.after[ring]
        size = _neighbours(graph, one, around)
        if size <= width and graph.heads[-1] + size * size <= 2 * room:
            for at in range(size):
                scopes[starts[done] + at] = around[at]
                for before in range(at):
                    _join(graph, around[at], around[before])
            order[done], starts[done + 1], done = one, starts[done] + size, done + 1
        else:
            highest = 0.0
            for at in range(size):
                claim = graph.degree[around[at]] * (1 + rng.random())
                if claim > highest:
                    one, highest = around[at], claim
            size = _neighbours(graph, one, around)
        _queue(graph, one, -1)
        graph.degree[one] = -1
        for at in range(size):
            graph.degree[around[at]] -= 1
            _queue(graph, around[at], min(graph.degree[around[at]], width + 1))
    return order[:done], starts, scopes


@kernel()
def _eliminate(choices: _Choices, order: Array, starts: Array, scopes: Array, width: int) -> Array:
    """The best z, with 0 for the blocks that are held. Tables are the wide ones, then messages."""
    count, n_wide, n_steps = len(choices.own), len(choices.scope_starts) - 1, len(order)
    turn = np.full(count, n_steps)
    for step in range(n_steps):
        turn[order[step]] = step
    places, planned, kept = np.zeros(n_steps + 1, np.int64), starts.copy(), 0
    for step in range(n_steps):
        for at in range(planned[step], planned[step + 1]):
            scopes[kept] = scopes[at]
            kept += turn[scopes[at]] < n_steps
        starts[step + 1] = kept
        places[step + 1] = places[step] + (1 << kept - starts[step])
    # Each table waits for the first of its blocks to go.
    waiting, behind = np.full(n_steps + 1, -1), np.empty(n_wide + n_steps, np.int64)
    for table in range(n_wide + n_steps):
        home = n_steps
        for one in _scope(choices, starts, scopes, table):
            home = min(home, turn[one])
        behind[table], waiting[home] = waiting[home], table

    messages, moves = np.empty(places[-1]), np.empty(places[-1], np.bool_)
    moved, index = np.empty(1 << width), np.zeros(1 << width, np.uint64)
    weight, stride = np.zeros(count), np.zeros(count, np.uint64)
    for step, one in enumerate(order):
        scope, stays = (
            scopes[starts[step] : starts[step + 1]],
            messages[places[step] : places[step + 1]],
        )
        for at in range(choices.starts[one], choices.starts[one + 1]):
            weight[choices.others[at]] = choices.weights[at]
        moved[0] = choices.own[one]
        for axis, other in enumerate(scope):
            upper = moved[1 << axis :]
            for entry in range(1 << axis):
                upper[entry] = moved[entry] + weight[other]
        for at in range(choices.starts[one], choices.starts[one + 1]):
            weight[choices.others[at]] = 0.0
        stays.fill(0.0)
        table = waiting[step]
        while table >= 0:
            is_wide, theirs = table < n_wide, _scope(choices, starts, scopes, table)
            entries = (
                choices.entries[choices.places[table] :]
                if is_wide
                else messages[places[table - n_wide] :]
            )
            for axis, other in enumerate(theirs):
                stride[other] = 1 << axis
            for axis, other in enumerate(scope):
                later = index[1 << axis :]
                for entry in range(1 << axis):
                    later[entry] = index[entry] + stride[other]
            for entry in range(len(stays)):
                stays[entry] += entries[index[entry]]
                moved[entry] += entries[index[entry] + stride[one]]
            for other in theirs:
                stride[other] = 0
            table = behind[table]
        chosen = moves[places[step] :]
        for entry in range(len(stays)):
            chosen[entry] = moved[entry] < stays[entry]
            stays[entry] = min(stays[entry], moved[entry])

    z = np.zeros(count, np.int64)
    for step in range(n_steps - 1, -1, -1):
        entry = places[step]
        for at in range(starts[step], starts[step + 1]):
            entry += z[scopes[at]] << at - starts[step]
        z[order[step]] = moves[entry]
    return z


@kernel()
def _scope(choices: Any, starts: Any, scopes: Any, table: int) -> Any:
    step = table - (len(choices.scope_starts) - 1)
    if step < 0:
        return choices.scopes[choices.scope_starts[table] : choices.scope_starts[table + 1]]
    return scopes[starts[step] : starts[step + 1]]


@kernel()
def energy(flat: Flat, state: Array) -> float:
    total = 0.0
    for table, entry in enumerate(flat.places):
        for at in range(flat.starts[table], flat.starts[table + 1]):
            entry += state[flat.scopes[at]] * flat.strides[at]
        total += flat.energies[entry]
    return total


def move(
    flat: Flat, state: Array, partners: Array, width: int, blur: float, rng: np.random.Generator
) -> tuple[Array, float]:
    """The best state within reach, and the share of the blocks that were held.

    States are numbers, and energies are finite. Those within about `blur` are ties, broken at
    random.
    """
    step, block, count = _tie(flat, state, partners, rng)
    choices = _project(flat, state, step, block, count)
    choices.own[:] += rng.uniform(-blur, blur, count)
    width = min(width, max(2, (_MAX_ENTRIES // count).bit_length() - 1))
    order, *scopes = _plan(choices, width, rng)
    z = _eliminate(choices, order, *scopes, width)
    return (state + z[block] * step).astype(state.dtype), 1 - len(order) / count
