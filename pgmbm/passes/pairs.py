"""Numbering the pairs of units that may be joined, so that a few can be drawn from very many."""

import itertools
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import are_among, distinct, in_cache
from pgmbm.ir.units import Role, Units


class Block(NamedTuple):
    """Every pair of a unit from `first` and one from `second`, or of two from `first`."""

    first: Array
    second: Array | None

    @property
    def size(self) -> int:
        n = len(self.first)
        return n * (n - 1) // 2 if self.second is None else n * len(self.second)

    def at(self, ranks: Array) -> Array:
        """The (n, 2) pairs with these numbers."""
        if self.second is None:
            lengths = np.arange(len(self.first) - 1, -1, -1)
            starts = np.cumsum(lengths) - lengths
            row = np.searchsorted(starts, ranks, side="right") - 1
            return np.column_stack([self.first[row], self.first[row + 1 + ranks - starts[row]]])
        pairs = np.empty((len(ranks), 2), self.first.dtype)
        for some in in_cache(len(ranks)):
            row, column = np.divmod(ranks[some], len(self.second))
            pairs[some, 0], pairs[some, 1] = self.first[row], self.second[column]
        return pairs


def pair_blocks(units: Units, left: Array, right: Array) -> list[Block]:
    """Each pair from two selections once, though they overlap; never two inputs."""
    in_left, in_right, is_input = 1, 2, 4
    code = np.where(units.role == Role.INPUT, is_input, 0)
    code[left] |= in_left
    code[right] |= in_right
    return [
        Block(np.flatnonzero(code == a), None if a == b else np.flatnonzero(code == b))
        for a, b in itertools.combinations_with_replacement(np.unique(code).tolist(), 2)
        if ((a & in_left and b & in_right) or (a & in_right and b & in_left))
        and not a & b & is_input
    ]


def pairs_at(blocks: list[Block], ranks: Array) -> Array:
    """The (n, 2) pairs with these ascending numbers."""
    if len(blocks) == 1:
        return blocks[0].at(ranks)
    starts = np.cumsum([0, *(block.size for block in blocks)])
    cuts = np.searchsorted(ranks, starts)
    parts = [block.at(ranks[cuts[i] : cuts[i + 1]] - starts[i]) for i, block in enumerate(blocks)]
    return np.concatenate([np.empty((0, 2), np.int64), *parts])


def draw_ranks(total: int, count: int, rng: np.random.Generator) -> Array:
    """`count` distinct integers below `total`, ascending, in memory proportional to `count`."""
    if total <= 4 * count:
        return np.sort(rng.choice(total, count, replace=False, shuffle=False))
    ranks = distinct(rng.integers(total, size=count))
    while len(ranks) < count:
        drawn = distinct(rng.integers(total, size=count - len(ranks)))
        new = drawn[~are_among(drawn, ranks)]
        ranks = np.insert(ranks, np.searchsorted(ranks, new), new)
    return ranks
