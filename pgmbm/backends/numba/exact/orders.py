"""Elimination orders on a graph that is small enough to hold as a matrix of bits."""

from typing import Any

import numpy as np

from pgmbm.backends.numba.exact.bit_sets import add, discard, empty_sets, has, take_lowest
from pgmbm.backends.numba.exact.rotations import anneal
from pgmbm.backends.numba.jit import kernel
from pgmbm.ir.arguments import Array

#: The unit of least score is remembered for each run of this many, until one of them changes.
_TEAM = 16


class BitGraph:
    """A `SmallGraph`."""

    def __init__(self, edges: Array, bits: Array) -> None:
        self._edges, self._bits = np.array(edges, np.int64, order="C"), np.array(bits, float)

    def eliminate(
        self, bias: Array, fill_weight: float, size_weight: float, max_bits: float
    ) -> tuple[Array, float, int, float, int]:
        n, rule = len(self._bits), (float(fill_weight), float(size_weight), float(max_bits))
        room = empty_sets(n, n), np.zeros((4, n)), np.full((3, n), -1)
        return _eliminate(self._edges, self._bits, np.array(bias, float), *rule, *room)

    def anneal(self, order: Array, moves: int, rng: np.random.Generator) -> Array:
        return anneal(self._edges, self._bits, order, moves, rng)


@kernel()
def _eliminate(
    edges: Array,
    bits: Array,
    bias: Array,
    fill_weight: float,
    size_weight: float,
    max_bits: float,
    links: Array,
    numbers: Array,
    lists: Array,
) -> tuple[Array, float, int, float, int]:
    """As `eliminate_greedily`. `links` loses each unit as it goes."""
    n, n_words = links.shape
    size, fill, bases, lowest = numbers[0], numbers[1], numbers[2], numbers[3]
    order, around, leaders = lists[0], lists[1], lists[2]
    for unit in range(n):
        bases[unit] = bias[unit]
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
        for a in around[:count]:
            discard(links, a, unit)
            leaders[a // _TEAM] = -1
            size[a] -= bits[unit]
            fill[a] -= bits[unit] * (size[a] - size[unit] + bits[a])
        bases[unit], leaders[unit // _TEAM], order[done] = np.inf, -1, unit
        done += 1
    # These operations are about this many to one look-up of an edge in a hash table.
    return order[:done], work, width, widest, effort // 20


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
