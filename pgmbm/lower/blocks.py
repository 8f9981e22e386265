"""Finding the complete bipartite blocks that are worth a matrix product."""

from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array

_MIN_SIDE = 4
_MIN_WEIGHTS = 8192


class Block(NamedTuple):
    """Every pair of a slot in `left` and a slot in `right`; its weights form a strided matrix."""

    left: slice
    right: slice
    first: int
    stride: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.stop - self.left.start, self.right.stop - self.right.start

    def matrix(self, weights: Array) -> Array:
        """A (left, right) view of a contiguous parameter vector."""
        size = weights.itemsize
        return np.ndarray(
            self.shape, weights.dtype, weights.data, self.first * size, (self.stride * size, size)
        )


def find_blocks(pairs: Array, first_parameter: int) -> tuple[tuple[Block, ...], Array]:
    """The blocks among sorted (n, 2) pairs, and a mask of the pairs that they cover."""
    left, right = pairs.T
    begins_run = np.ones(len(pairs), bool)
    begins_run[1:] = (left[1:] != left[:-1]) | (right[1:] != right[:-1] + 1)
    starts = np.flatnonzero(begins_run)
    lengths = np.diff(starts, append=len(pairs))
    starts, lengths = starts[lengths >= _MIN_SIDE], lengths[lengths >= _MIN_SIDE]
    order = np.lexsort((left[starts], lengths, right[starts]))
    starts, lengths = starts[order], lengths[order]

    # A run continues a block if it repeats the run above it, at the block's own stride.
    repeats = (np.diff(right[starts]) == 0) & (np.diff(lengths) == 0) & (np.diff(left[starts]) == 1)
    strides = np.diff(starts)
    repeats[1:] &= ~repeats[:-1] | (strides[1:] == strides[:-1])
    tops = np.flatnonzero(np.append(True, ~repeats))[: len(starts)]
    heights = np.diff(tops, append=len(starts))
    is_large = (heights >= _MIN_SIDE) & (heights * lengths[tops] >= _MIN_WEIGHTS)

    blocks, is_covered = [], np.zeros(len(pairs), bool)
    for top, height in zip(tops[is_large], heights[is_large].tolist(), strict=True):
        start, (row, column) = int(starts[top]), pairs[starts[top]].tolist()
        sides = slice(row, row + height), slice(column, column + int(lengths[top]))
        Block(*sides, start, int(strides[top])).matrix(is_covered)[:] = True
        blocks.append(Block(*sides, first_parameter + start, int(strides[top])))
    return tuple(blocks), is_covered
