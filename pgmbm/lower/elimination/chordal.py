"""The order that joins no new pair, where a graph has one; in Python that can be compiled."""

from typing import Any


def perfect_ranks(first: Any, second: Any, n: int) -> list[int]:
    """Each unit's place in that order, or an empty list if the graph is not chordal.

    Maximum cardinality search (Tarjan and Yannakakis 1984) finds the order from its end: the next
    unit is one with the most neighbours placed. It stops once those neighbours are no clique.
    """
    neighbours = [[unit][:0] for unit in range(n)]
    for edge in range(len(first)):
        neighbours[first[edge]].append(second[edge])
        neighbours[second[edge]].append(first[edge])
    ranks, marks = [-1] * n, [-1] * n
    placed = [[unit][:0] for unit in range(n)]
    by_count, most = [list(range(n))], 0
    for rank in range(n - 1, -1, -1):
        unit = -1
        while unit < 0 or ranks[unit] >= 0:
            while not by_count[most]:
                most -= 1
            unit = by_count[most].pop()
        ranks[unit] = rank
        if placed[unit]:
            latest = placed[unit][-1]
            for other in placed[latest]:
                marks[other] = unit
            for other in placed[unit][:-1]:
                if marks[other] != unit:
                    return ranks[:0]
        for other in neighbours[unit]:
            if ranks[other] < 0:
                placed[other].append(unit)
                if len(placed[other]) == len(by_count):
                    by_count.append([unit][:0])
                by_count[len(placed[other])].append(other)
                most = max(most, len(placed[other]))
    return ranks
