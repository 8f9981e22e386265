"""A tree decomposition that takes new edges for as long as its bags have room."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.greedy_order import eliminate_greedily

ROUNDING = 1e-9


class Bags:
    """The cliques that summing out units in `order` makes of a graph.

    Bag u is unit u and its neighbours at that time. Unit u has 2^bits[u] states, and no bag may
    have more than 2^capacity.
    """

    def __init__(self, edges: Array, order: Array, bits: Array, capacity: float) -> None:
        n = len(bits)
        self.order, self.bits, self.capacity = order, bits, capacity
        self.rank = np.argsort(order)
        self.members = np.eye(n, dtype=bool)
        is_forward = self.rank[edges[:, 0]] < self.rank[edges[:, 1]]
        self.members[tuple(np.where(is_forward[:, None], edges, edges[:, ::-1]).T)] = True
        self.parents = np.full(n, order[-1])
        for unit in order[:-1].tolist():
            later = self.later(unit)
            # Separate components hang from the last bag, so that a path joins any two bags.
            if len(later):
                self.parents[unit] = later[self.rank[later].argmin()]
                self.members[self.parents[unit], later] = True
        self.sizes = self.members @ bits

    def later(self, unit: int) -> Array:
        """The rest of the unit's bag."""
        members = np.flatnonzero(self.members[unit])
        return members[members != unit]

    def join(self, first: int, second: int) -> bool:
        """Carry one unit along the tree to the nearest bag of the other, if there is room."""
        path = self._path(first, second)
        start = np.count_nonzero(self.members[path, first])
        stop = len(path) - np.count_nonzero(self.members[path, second])
        if start > stop:
            return True
        options = (first, path[start : stop + 1]), (second, path[start - 1 : stop])
        fullest = [self.sizes[bags].max() + self.bits[unit] for unit, bags in options]
        if min(fullest) > self.capacity + ROUNDING:
            return False
        unit, bags = options[int(fullest[1] < fullest[0])]
        self.members[bags, unit] = True
        self.sizes[bags] += self.bits[unit]
        return True

    def tidied(self, edges: Array) -> "Bags":
        """Bags for these edges, which must lie in the present ones, and no larger in total."""
        # Summing each unit out at the last bag that holds it makes no clique outside a bag.
        last = np.where(self.members, self.rank[:, None], -1).max(axis=0)
        kept = Bags(edges, np.argsort(last, kind="stable"), self.bits, self.capacity)
        (first, second), bits = edges.T.tolist(), self.bits.tolist()
        by_fill, work, *_ = eliminate_greedily(
            first, second, bits, [0.0] * len(bits), 1.0, 0.01, self.capacity + ROUNDING
        )
        if len(by_fill) < len(bits) or work >= np.exp2(kept.sizes).sum():
            return kept
        return Bags(edges, np.array(by_fill), self.bits, self.capacity)

    def _path(self, first: int, second: int) -> Array:
        up, down, rank = [first], [second], self.rank
        while up[-1] != down[-1]:
            lower = up if rank[up[-1]] < rank[down[-1]] else down
            lower.append(self.parents[lower[-1]])
        return np.array(up + down[-2::-1])
