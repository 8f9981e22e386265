"""Pairs of columns with many labels, such as town and county, that earn a table of their own.

Hidden bits cannot tell so many labels apart, and mutual information flatters them by chance.
"""

from itertools import combinations

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Units

#: More than the ranges of any column of numbers.
_MANY_LABELS = 24
_MOST_ROWS, _MOST_COLUMNS, _MOST_WEIGHTS = 20_000, 60, 50_000
_LEAST_GAIN, _PRIOR_ROWS = 0.2, 5.0


def strong_pairs(columns: Units, values: Array) -> list[tuple[int, int]]:
    """A forest of them, the best first."""
    n_states = columns.n_states
    chosen = np.argsort(-n_states, kind="stable")[:_MOST_COLUMNS]
    chosen = chosen[n_states[chosen] > 1]
    if not isinstance(values, np.ndarray) or n_states.max() < _MANY_LABELS:
        return []
    rows = np.maximum(values[:: 1 + len(values) // _MOST_ROWS], 0)
    gains = {
        (a, b): _gain(rows[:, a], rows[:, b], int(n_states[a]), int(n_states[b]))
        for a, b in combinations(chosen.tolist(), 2)
        if n_states[a] >= _MANY_LABELS and n_states[a] * n_states[b] <= _MOST_WEIGHTS
    }
    tree, room, pairs = np.arange(len(columns)), _MOST_WEIGHTS, []
    for a, b in sorted(gains, key=lambda pair: -gains[pair]):
        size = columns.width[a] * columns.width[b]
        if gains[a, b] > _LEAST_GAIN and tree[a] != tree[b] and size <= room:
            tree[tree == tree[b]] = tree[a]
            room -= size
            pairs.append((a, b))
    return pairs


def _gain(first: Array, second: Array, height: int, width: int) -> float:
    """The nats a row that `first` tells about `second`, each row predicted from all the others."""
    cells = first.astype(float) * width + second
    cells = cells[~np.isnan(cells)].astype(np.int64)
    counts = np.bincount(cells, minlength=height * width).reshape(height, width)
    alone = counts.sum(axis=0)[cells % width] / max(1, len(cells))
    others = counts.sum(axis=1)[cells // width] - 1
    given = (counts.ravel()[cells] - 1 + _PRIOR_ROWS * alone) / (others + _PRIOR_ROWS)
    return float(np.log(given / alone).sum() / len(first))
