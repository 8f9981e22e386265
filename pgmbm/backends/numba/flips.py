"""What changing one visible unit does to the sum over a layer of hidden bits."""

from typing import Any

import numpy as np

from pgmbm.backends.numba.lanes import filled, larger, load, packed, total
from pgmbm.backends.numba.maths import LN2, LOG2_E, log
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.updates import lesser_odds
from pgmbm.ir.arguments import Array

_WIDTH = 32
#: So many factors of up to 2 share a logarithm.
_RUN = 64


def flip_gains(
    threads: int | None, fields: Array, weights: Array, columns: Array, flips: Array
) -> Array:
    """For each row and each of its `columns`, the change in sum_j log(1 + exp(fields[row, j])) when
    those gain its flip times weights[column]. The sums are taken in float32.
    """
    # A last flip of zero gives the sum to subtract.
    columns, flips = (
        np.pad(each, [(0, 0), (0, 1)]) for each in (columns, flips.astype(np.float32))
    )
    sums = np.empty(flips.shape)
    _sum_hidden(threads, len(sums), _in_bits(fields), _in_bits(weights), columns, flips, sums)
    return sums[:, :-1] - sums[:, -1:]


def _in_bits(matrix: Array) -> Array:
    """Rows of vectors, in units of ln 2."""
    found = np.zeros((len(matrix), -(-matrix.shape[1] // _WIDTH) * _WIDTH), np.float32)
    np.multiply(matrix, LOG2_E, out=found[:, : matrix.shape[1]])
    return found.view(packed(np.float32, _WIDTH))


@threaded
def _sum_hidden(row: int, fields: Any, weights: Any, columns: Any, flips: Any, sums: Any) -> None:
    own = fields[row]
    for number, flip in enumerate(flips[row]):
        pull, found = weights[columns[row, number]], 0.0
        for first in range(0, len(own), _RUN):
            mass, rise = filled(own, 1), filled(own, 0)
            for at in range(unsigned(first), unsigned(min(len(own), first + _RUN))):
                gap = load(own, at) + load(pull, at) * flip
                mass += mass * lesser_odds(gap)
                rise += larger(0, gap) - larger(0, load(own, at))
            found += total(rise * LN2 + log(mass))
        sums[row, number] = found
