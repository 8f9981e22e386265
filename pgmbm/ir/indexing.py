"""Work on arrays of indices that numpy lacks, or does slowly on millions of them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks


def in_cache(length: int) -> Iterator[slice]:
    """Slices of a long array, short enough that their temporaries stay in the cache."""
    return row_chunks(length, 64)


def runs(starts: Array, lengths: Array) -> Array:
    """The ranges with these starts and lengths, one after another."""
    found = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    for some in in_cache(len(found)):
        found[some] += np.arange(some.start, some.stop)
    return found


def distinct(keys: Array) -> Array:
    """As `np.unique`, whose hashing is far slower than a sort. `keys` is sorted in place."""
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys if is_first.all() else keys[is_first]


def are_among(keys: Array, ascending: Array) -> Array:
    """As `np.isin`, for sorted candidates."""
    if not len(ascending):
        return np.zeros(keys.shape, bool)
    return ascending[np.searchsorted(ascending[:-1], keys)] == keys


def count_in_rows(mask: Array, index: Array) -> Array:
    """`mask[index].sum(axis=1)`, by columns, since numpy is slow along a short axis."""
    counts = np.zeros(len(index), np.min_scalar_type(index.shape[1]))
    for column in mask[index].T:
        counts += column
    return counts


def ascends(keys: Array) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def rows_ascend(index: Array) -> bool:
    return all((later > earlier).all() for earlier, later in pairwise(index.T))


def part_of(length: int, number: int, count: int) -> slice:
    """One of `count` even parts of a sequence."""
    return slice(int(length) * number // count, int(length) * (number + 1) // count)
