"""How finely each ordered column is cut, which depends on what the other columns say about it.

A number that others pin down needs narrow ranges, or the relation would blur. Any other does better
with a few wide ones, which leave room for more relations.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import RANGES, Ordered

_MOST_RANGES, _RANGES_OF_A_TABLE = 64, 450
#: The most values that get a state each because a column of labels decides them.
_MOST_LISTED = 200
_MOST_ROWS, _MOST_LABELLED = 5000, 100
#: The share of the rows that may break a rule which is still taken for one.
_SLIPS = 0.01


def refined(codecs: Sequence[Codec], column_of: Callable[[Codec], Column]) -> list[Codec]:
    ordered = {i: codec for i, codec in enumerate(codecs) if isinstance(codec, Ordered)}
    if not ordered:
        return list(codecs)
    numbers = [codec.numbers(column_of(codec)) for codec in ordered.values()]
    some = slice(None, None, 1 + len(numbers[0]) // _MOST_ROWS)
    labelled = [codec for codec in codecs if isinstance(codec, Labels)]
    codes = [column_of(codec).codes for codec in labelled[:_MOST_LABELLED]]
    most = min(_MOST_RANGES, _RANGES_OF_A_TABLE / len(ordered), 1.3 * len(numbers[0]) ** 0.5)
    wanted = (0.85 * RANGES / _unexplained([each[some] for each in numbers])).clip(max=most)
    ranked = [_ranks(each) for each in numbers]
    listed = [ranks for ranks in ranked[:_MOST_LABELLED] if ranks.max() < _MOST_LISTED]
    found = list(codecs)
    for (i, codec), own, ranks, count in zip(ordered.items(), numbers, ranked, wanted, strict=True):
        is_given, values = ranks >= 0, np.unique(own[ranks >= 0])
        others = (each[is_given] for each in (*codes, *listed) if each is not ranks)
        if len(values) <= _MOST_LISTED and any(_decides(each, ranks[is_given]) for each in others):
            count = len(values)
        steps = (_thresholds(ranks[is_given], each[is_given]) for each in codes)
        breaks = [value for each in steps for value in values[each]]
        found[i] = codec.refitted(own[is_given], round(max(count, RANGES)), breaks)
    return found


def _ranks(numbers: Array) -> Array:
    """Among the distinct numbers, with -1 for a gap."""
    return np.where(np.isnan(numbers), -1, np.unique(numbers, return_inverse=True)[1])


def _unexplained(numbers: Sequence[Array]) -> Array:
    """The share of each column's spread that the others leave: all along a line, or one curved."""
    import pandas as pd

    ranks = pd.DataFrame(np.column_stack(numbers)).rank(pct=True)
    correlation = np.nan_to_num(ranks.corr(min_periods=20).to_numpy())
    np.fill_diagonal(correlation, 1)
    # Gaps can make the smallest eigenvalues negative; their size is then that of the noise.
    values, vectors = np.linalg.eigh(correlation)
    straight = (vectors**2 @ (1 / np.maximum(values, 1e-3 - 2 * min(values[0], 0)))) ** -0.5

    groups = (ranks[column].mul(RANGES).floordiv(1) for column in ranks)
    within = np.array([(ranks - ranks.groupby(each).transform("mean")).std() for each in groups])
    curved = np.nan_to_num(within / ranks.std().clip(lower=1e-9).to_numpy(), nan=1)
    is_given = ranks.notna().to_numpy(float)
    curved[(is_given.T @ is_given < 5 * RANGES) | np.eye(len(curved), dtype=bool)] = 1
    # A curve blurs unless both of its columns are cut finely.
    return np.minimum(straight, np.minimum(curved, curved.T).min(axis=0).clip(1e-3))


def _decides(codes: Array, ranks: Array) -> bool:
    """Whether each label goes with one number, as a product does with its price."""
    codes, ranks = codes[codes >= 0], ranks[codes >= 0]
    if len(codes) < 3 * len(np.unique(codes)) or len(np.unique(ranks)) < 3:
        return False
    counts = np.zeros((codes.max() + 1, ranks.max() + 1))
    np.add.at(counts, (codes, ranks), 1)
    return bool(
        len(codes) - counts.max(axis=1).sum() <= _SLIPS * (len(codes) - counts.sum(0).max())
    )


def _thresholds(ranks: Array, codes: Array) -> Array:
    """The ranks at which the label changes, if it is a step function of them, as age groups are."""
    ranks, codes = ranks[codes >= 0], codes[codes >= 0]
    order = np.lexsort((codes, ranks))
    changes = np.flatnonzero(np.diff(codes[order])) + 1
    is_steps = len(changes) <= min(2 * RANGES, 2 * len(np.unique(codes)), len(codes) / 10)
    return ranks[order][changes] if is_steps else ranks[:0]
