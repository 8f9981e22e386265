"""Elimination orders on a graph that is small enough to hold as a matrix of bits.

A greedy order is improved by simulated annealing, with rotations of its tree as the moves.
A unit's *boundary* is its neighbours when it is summed out, and its parent is the first of them
to go. A rotation lets a unit go just after its parent. It then has the boundary that its parent
had, and the parent gets a new one; no other changes, so a move is judged in a few operations on
words. Units are numbered by their places in the order that is given.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.ir.arguments import Array

_ONE = np.uint64(1)


def empty_sets(count: int, n_units: int) -> Array:
    return np.zeros((count, -(-n_units // 64)), np.uint64)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, values: builder.ctpop(values[0])


@kernel(inline=True)
def take_lowest(word: Any, place: int) -> tuple[int, Any]:
    """The first unit in the word at this place of a row, and the word without it."""
    return 64 * place + count_bits(~word & (word - _ONE)), word & (word - _ONE)


@kernel(inline=True)
def has(sets: Array, row: int, unit: int) -> bool:
    return sets[np.uint64(row), np.uint64(unit >> 6)] >> np.uint64(unit & 63) & _ONE != 0


@kernel(inline=True)
def add(sets: Array, row: int, unit: int) -> None:
    sets[np.uint64(row), np.uint64(unit >> 6)] |= _ONE << np.uint64(unit & 63)


@kernel(inline=True)
def discard(sets: Array, row: int, unit: int) -> None:
    sets[np.uint64(row), np.uint64(unit >> 6)] &= ~(_ONE << np.uint64(unit & 63))


#: A branch whose tables all have at most this many entries is left as it is.
_SETTLED_ENTRIES = 8
#: A move that multiplies the work of its two steps by r is taken with probability r^-beta.
_FIRST_BETA, _LAST_BETA, _QUENCH_BETA = 2.0, 5.0, 10.0
_STAGES, _QUENCH_STAGES, _QUANTILE_BITS = 40, 2, 6
#: Effort is counted in words touched, since a move beside a hub costs hundreds of usual ones.
_LEAST_EFFORT, _USUAL_EFFORT = 20, 36
# A linear congruential generator (Knuth's MMIX).
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


class Tree(NamedTuple):
    #: Each unit's neighbours in the graph, and its boundary. A last row is spare.
    links: Array
    boundary: Array
    #: In one row, the units that have other than two states.
    unusual: Array
    n_states: Array
    #: The joint states of each boundary.
    entries: Array
    #: -1 stands for none. A unit's children are `child` and then each one's `sibling`.
    parent: Array
    child: Array
    sibling: Array


def anneal(edges: Array, bits: Array, order: Array, moves: int, rng: np.random.Generator) -> Array:
    """The order after the effort of this many usual moves, depth first. It may be worse."""
    order = order[np.argsort(~_tree_of(order, edges, bits)[1], kind="stable")]
    tree, is_settled = _tree_of(order, edges, bits)
    if not is_settled.all():
        betas = np.linspace(_FIRST_BETA, _LAST_BETA, _STAGES)
        betas[-_QUENCH_STAGES:] = _QUENCH_BETA
        quantiles = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
        allowances, seed = quantiles ** (-1 / betas[:, None]), int(rng.integers(2**63))
        _rotate_at_random(tree, int(is_settled.sum()), allowances, moves // _STAGES, seed)
    _children_first(tree.parent, tree.child, tree.sibling, places := np.empty_like(order))
    return order[places]


def _tree_of(order: Array, edges: Array, bits: Array) -> tuple[Tree, Array]:
    n, bits = len(order), bits[order]
    unusual = np.packbits(np.pad(bits != 1, (0, -n % 64)), bitorder="little").view("<u8")
    sets = empty_sets(n, n), empty_sets(n + 1, n), unusual.astype(np.uint64)
    tree = Tree(*sets, np.rint(2**bits), np.empty(n), *np.full((3, n), -1))
    _grow(tree, np.argsort(order)[edges], _SETTLED_ENTRIES, is_settled := np.ones(n, bool))
    return tree, is_settled


@kernel(inline=True)
def _entries(tree: Tree, row: int, first_word: int) -> float:
    count, product = 0, 1.0
    for place in range(np.uint64(first_word), np.uint64(len(tree.unusual))):
        word = tree.boundary[np.uint64(row), place]
        count += count_bits(word & ~tree.unusual[place])
        word &= tree.unusual[place]
        while word:
            unit, word = take_lowest(word, np.int64(place))
            product *= tree.n_states[unit]
    return product * np.int64(1023 + min(count, 1000) << 52).view(np.float64)  # times 2^count


@kernel(inline=True)
def _unite(boundary: Array, target: int, source: int, first_word: int) -> None:
    for place in range(np.uint64(first_word), np.uint64(boundary.shape[1])):
        boundary[np.uint64(target), place] |= boundary[np.uint64(source), place]


@kernel(inline=True)
def _adopt(tree: Tree, parent: int, unit: int) -> None:
    tree.parent[unit], tree.sibling[unit] = parent, tree.child[parent]
    tree.child[parent] = unit


@kernel(inline=True)
def _disown(tree: Tree, parent: int, unit: int) -> int:
    """Gives the number of siblings passed."""
    before, passed = tree.child[parent], 0
    if before == unit:
        tree.child[parent] = tree.sibling[unit]
        return passed
    while tree.sibling[before] != unit:
        before, passed = tree.sibling[before], passed + 1
    tree.sibling[before] = tree.sibling[unit]
    return passed


@kernel(allocates=False)
def _grow(tree: Tree, edges: Array, small: int, is_settled: Array) -> None:
    """Fill in the tree of the order 0, 1, ..., and say which units' branches are settled."""
    boundary = tree.boundary
    for edge in range(len(edges)):
        a, b = edges[edge, 0], edges[edge, 1]
        add(tree.links, a, b)
        add(tree.links, b, a)
        add(boundary, min(a, b), max(a, b))
    for unit in range(len(is_settled)):
        tree.entries[unit] = _entries(tree, unit, 0)
        is_settled[unit] &= tree.entries[unit] <= small
        for place in range(boundary.shape[1]):
            if boundary[unit, place]:
                parent, _ = take_lowest(boundary[unit, place], place)
                _adopt(tree, parent, unit)
                _unite(boundary, parent, unit, place)
                discard(boundary, parent, parent)
                is_settled[parent] &= is_settled[unit]
                break


@kernel(allocates=False)
def _rotate_at_random(tree: Tree, first: int, allowances: Array, moves: int, seed: int) -> None:
    """Metropolis moves of the units from `first` on, at each stage's quantiles of allowance."""
    entries, n_states, state = tree.entries, tree.n_states, np.uint64(seed)
    for stage in range(len(allowances)):
        effort = 0
        while effort < moves * _USUAL_EFFORT:
            effort += _LEAST_EFFORT
            state = state * _MULTIPLIER + _INCREMENT
            share = state >> np.uint64(32)
            unit = first + np.int64(share * np.uint64(len(entries) - first) >> np.uint64(32))
            parent = tree.parent[unit]
            if parent < 0:
                continue
            proposed, relatives = _propose(tree, unit, parent, first // 64)
            effort += (1 + relatives) * (len(tree.unusual) - first // 64)
            before = entries[unit] * n_states[unit] + entries[parent] * n_states[parent]
            after = entries[parent] * n_states[unit] + proposed * n_states[parent]
            if after <= before * allowances[stage, share % np.uint64(2**_QUANTILE_BITS)]:
                effort += _rotate(tree, unit, parent, first // 64)
                entries[unit], entries[parent] = entries[parent], proposed


@kernel(inline=True)
def _propose(tree: Tree, unit: int, parent: int, first_word: int) -> tuple[float, int]:
    """Put the parent's new boundary in the spare row; give its entries, and the children seen."""
    boundary, spare, row = tree.boundary, len(tree.parent), np.uint64(parent)
    for place in range(np.uint64(first_word), np.uint64(boundary.shape[1])):
        boundary[np.uint64(spare), place] = tree.links[row, place] & boundary[row, place]
    seen = 0
    for holder in (parent, unit):
        child = tree.child[holder]
        while child >= 0:
            if child != unit and has(boundary, child, parent):
                _unite(boundary, spare, child, first_word)
            child, seen = tree.sibling[child], seen + 1
    discard(boundary, spare, parent)
    add(boundary, spare, unit)
    return _entries(tree, spare, first_word), seen


@kernel(inline=True)
def _rotate(tree: Tree, unit: int, parent: int, first_word: int) -> int:
    boundary, above, child = tree.boundary, tree.parent[parent], tree.child[unit]
    passed = _disown(tree, parent, unit)
    tree.child[unit] = tree.parent[unit] = tree.sibling[unit] = -1
    while child >= 0:
        following = tree.sibling[child]
        _adopt(tree, parent if has(boundary, child, parent) else unit, child)
        child = following
    if above >= 0:
        passed += _disown(tree, above, parent)
        _adopt(tree, above, unit)
    _adopt(tree, unit, parent)
    for place in range(np.uint64(first_word), np.uint64(boundary.shape[1])):
        boundary[np.uint64(unit), place] = boundary[np.uint64(parent), place]
        boundary[np.uint64(parent), place] = boundary[np.uint64(len(tree.parent)), place]
    return passed


@kernel(allocates=False)
def _children_first(parent: Array, child: Array, sibling: Array, order: Array) -> None:
    """Each branch in one run, so that a table is read soon after it is made. Spends the tree."""
    done = 0
    for root in range(len(order)):
        unit = root if parent[root] < 0 else -1
        while unit >= 0:
            first = child[unit]
            if first >= 0:
                child[unit], unit = sibling[first], first
            else:
                order[done], unit = unit, parent[unit]
                done += 1


@cache
def compiled(function: Any) -> Any:
    return kernel()(function)


#: The unit of least score is remembered for each run of this many, until one of them changes.
_TEAM = 16


class BitGraph:
    """A `SmallGraph`."""

    def __init__(self, edges: Array, bits: Array) -> None:
        self._edges, self._bits = np.array(edges, np.int64, order="C"), np.array(bits, float)

    def eliminate(
        self, bias: Array, fill_weight: float, size_weight: float, max_bits: float
    ) -> tuple[Array, float, int, float, int]:
        return self._run(bias, (fill_weight, size_weight, max_bits, np.inf))[0]

    def peel(self, max_bits: float) -> tuple[tuple[Array, float, int, float, int], Array]:
        most_fill = 1.9 * self._bits.min(initial=np.inf) ** 2
        found, links = self._run(np.zeros(len(self._bits)), (1.0, 0.01, max_bits, most_fill))
        rest = np.delete(np.arange(len(links)), found[0])
        words = links[rest].astype("<u8", copy=False).view(np.uint8)
        is_joined = np.unpackbits(words, axis=1, bitorder="little")[:, rest].view(bool)
        edges = np.column_stack(np.divmod(np.flatnonzero(is_joined), max(1, len(rest))))
        return found, edges[edges[:, 0] < edges[:, 1]]

    def _run(self, bias: Array, rule: tuple[float, ...]) -> tuple[Any, Array]:
        n = len(self._bits)
        links, (order, *lists) = empty_sets(n, n), np.full((3, n), -1)
        given = self._edges, self._bits, np.array(bias, float), *map(float, rule)
        done, *figures = _eliminate(*given, links, *np.zeros((3, n)), order, *lists)
        return (order[:done], *figures), links

    def anneal(self, order: Array, moves: int, rng: np.random.Generator) -> Array:
        return anneal(self._edges, self._bits, order, moves, rng)


@kernel(allocates=False)
def _eliminate(
    edges: Array,
    bits: Array,
    bases: Array,
    fill_weight: float,
    size_weight: float,
    max_bits: float,
    max_score: float,
    links: Array,
    size: Array,
    fill: Array,
    lowest: Array,
    order: Array,
    around: Array,
    leaders: Array,
) -> tuple[int, float, int, float, int]:
    """As `eliminate_greedily`, with the length of the order. `links` loses each unit as it goes."""
    n, n_words = links.shape
    graph, effort = (links, bits, size, fill, leaders, fill_weight != 0), 0
    for edge in range(len(edges)):
        effort += _join(graph, edges[edge, 0], edges[edge, 1])
    work, width, widest, done = 0.0, 0, 0.0, 0
    while done < n:
        unit, least = 0, np.inf
        for team in range(-(-n // _TEAM)):
            if leaders[team] < 0:
                leaders[team], lowest[team] = 0, np.inf
                for other in range(team * _TEAM, min(team * _TEAM + _TEAM, n)):
                    score = bases[other] + fill_weight * fill[other] + size_weight * size[other]
                    if score < lowest[team]:
                        leaders[team], lowest[team] = other, score
            if lowest[team] < least:
                unit, least = leaders[team], lowest[team]
        if least > max_score:
            break
        count = 0
        for place in range(n_words):
            word = links[unit, place]
            while word:
                around[count], word = take_lowest(word, place)
                count += 1
        width, widest = max(width, count), max(widest, size[unit] + bits[unit])
        if widest > max_bits:
            break
        work += 2.0 ** (size[unit] + bits[unit])
        effort += n // _TEAM + (_TEAM + count) * (1 + count)
        for i in range(count):
            for j in range(i):
                if not has(links, around[i], around[j]):
                    effort += _join(graph, around[i], around[j])
        for i in range(count):
            a = around[i]
            discard(links, a, unit)
            leaders[a // _TEAM] = -1
            size[a] -= bits[unit]
            fill[a] -= bits[unit] * (size[a] - size[unit] + bits[a])
        bases[unit], leaders[unit // _TEAM], order[done] = np.inf, -1, unit
        done += 1
    # These operations are about this many to one look-up of an edge in a hash table.
    return done, work, width, widest, effort // 20


@kernel(inline=True)
def _join(graph: Any, a: int, b: int) -> int:
    links, bits, size, fill, leaders, counts_fill = graph
    effort = 8
    if counts_fill:
        shared = 0.0
        for place in range(links.shape[1]):
            word = links[a, place] & links[b, place]
            effort += 2
            while word:
                c, word = take_lowest(word, place)
                shared += bits[c]
                fill[c] -= bits[a] * bits[b]
                leaders[c // _TEAM] = -1
                effort += 4
        fill[a] += bits[b] * (size[a] - shared)
        fill[b] += bits[a] * (size[b] - shared)
    add(links, a, b)
    add(links, b, a)
    size[a] += bits[b]
    size[b] += bits[a]
    return effort
