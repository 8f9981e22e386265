"""Stages for dense blocks. Between the products they leave nothing for Python to do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgmbm.backends.dense import Feed
from pgmbm.backends.numba import skipping
from pgmbm.backends.numba.blas import product
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.lanes import store
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Stage, threaded
from pgmbm.ir.arguments import Array
from pgmbm.lower.blocks import Block

_ROWS_AT_ONCE = 64


def feeding(feeds: Sequence[Feed], weights: Array, chains: Chains) -> list[Stage]:
    """Fill the chains' outside fields. The weights must be float32."""
    adds = len(feeds) > 1
    stages = [_by_rows(_clear, chains.outside.T[feed.target]) for feed in feeds if adds]
    for feed in feeds:
        source, target = chains.matrix[feed.source], chains.outside_matrix[feed.target]
        matrix, skips = feed.matrix(weights), np.zeros(1, bool)
        stages += skipping.attempt(source.T, matrix.T, target.T, adds, skips)
        stages.append(product(matrix, source, target, adds=adds, unless=skips))
    return stages


def contrasting(
    blocks: Sequence[Block], first: Chains, second: Chains, shares: Array, gradient: Array
) -> list[Stage]:
    """Fill the blocks' part of `gradient`, with both sets of chains side by side in one product."""
    stages = []
    unweighted = np.ones_like(shares)
    for block in blocks:
        both = []
        for side, factors in ((block.left, unweighted), (block.right, shares)):
            both.append(np.empty((side.stop - side.start, first.count + second.count), np.float32))
            sets = (chains.values.T[side].view(np.float32) for chains in (first, second))
            stages.append(_by_rows(_set_side_by_side, both[-1], *sets, first.count, factors))
        operands, skips = (both[0], both[1].T, block.matrix(gradient)), np.zeros(1, bool)
        stages += skipping.attempt(*operands, False, skips)
        stages.append(product(*operands, unless=skips))
    return stages


def _by_rows(kernel: threaded, matrix: Array, *arguments: Any) -> Stage:
    return kernel.stage(-(-len(matrix) // _ROWS_AT_ONCE), matrix, *arguments)


@threaded
def _clear(part: int, matrix: Any) -> None:
    for row in range(part * _ROWS_AT_ONCE, min(len(matrix), (part + 1) * _ROWS_AT_ONCE)):
        for pack in range(matrix.shape[1]):
            store(matrix[row], pack, 0)


@threaded
def _set_side_by_side(
    part: int, both: Any, first: Any, second: Any, n_first: int, factors: Any
) -> None:
    for row in range(part * _ROWS_AT_ONCE, min(len(both), (part + 1) * _ROWS_AT_ONCE)):
        for chains, scale, out in (
            (first[row], factors[0], both[row, :n_first]),
            (second[row], factors[1], both[row, n_first:]),
        ):
            for chain in range(unsigned(len(out))):
                out[chain] = chains[chain] * scale[chain]
