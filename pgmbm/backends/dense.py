"""The dense blocks of a plan, as BLAS products on (rows, chains) arrays. Every backend uses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.arrays import HOST, Arrays
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Block, Layout


class Feed(NamedTuple):
    """The field that one side of a block, `source`, sends to rows `target` of the other."""

    block: Block
    is_rightward: bool
    target: slice
    source: slice

    def matrix(self, weights: Array, arrays: Arrays = HOST) -> Array:
        matrix, side = arrays.block(self.block, weights), self.block.left
        if self.is_rightward:
            matrix, side = matrix.T, self.block.right
        return matrix[self.target.start - side.start : self.target.stop - side.start]


def feeds(layout: Layout, units: Array) -> list[Feed]:
    """The feeds that reach these units."""
    is_target = layout.rows_of(units)
    found = []
    for block in layout.blocks:
        for side, source in ((block.left, block.right), (block.right, block.left)):
            if len(rows := side.start + np.flatnonzero(is_target[side])):
                target = slice(int(rows[0]), int(rows[-1]) + 1)
                found.append(Feed(block, source is block.left, target, source))
    return found


@dataclass(frozen=True)
class Products:
    blocks: tuple[Block, ...]
    #: matmul(left, right, out)
    matmul: Callable[[Array, Array, Array], Any] = np.matmul
    arrays: Arrays = HOST

    def fill_fields(
        self, incoming: Sequence[Feed], weights: Array, values: Array, fields: Array
    ) -> None:
        if len(incoming) == 1:
            (feed,) = incoming
            self.matmul(feed.matrix(weights, self.arrays), values[feed.source], fields[feed.target])
            return
        for feed in incoming:
            fields[feed.target] = 0
        for feed in incoming:
            matrix = feed.matrix(weights, self.arrays)
            fields[feed.target] += self._product(matrix, values[feed.source])

    def score(self, weights: Array, values: Array, ignored: Array) -> Array:
        """The blocks' part of each chain's score, leaving out the rows under the mask `ignored`."""
        total = np.zeros_like(values, float, shape=values.shape[1:])
        for block in self.blocks:
            if not (ignored[block.left].all() or ignored[block.right].all()):
                left, right = (
                    values[side] * self.arrays.put(~ignored[side, None])
                    for side in (block.left, block.right)
                )
                fields = self._product(self.arrays.block(block, weights), right)
                total += (left * fields).sum(0, dtype=float)
        return total

    def contrast(self, first: Array, second: Array, sample_weights: Array, gradient: Array) -> None:
        """Fill the blocks' part of `gradient`. `sample_weights` are signed, and cover both."""
        for block in self.blocks:
            left, right = (np.hstack([first[s], second[s]]) for s in (block.left, block.right))
            right *= sample_weights
            self.matmul(left, right.T, self.arrays.block(block, gradient))

    def _product(self, left: Array, right: Array) -> Array:
        out = np.empty_like(left, order="C", shape=(len(left), right.shape[1]))
        self.matmul(left, right, out)
        return out
