"""A plan as the flat uint32 arrays that the kernels walk.

Pairs have records of fixed length. Higher products are a stream of records
[parameter, count, row, ..., row].
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import runs
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Layout, Terms
from pgmbm.lower.plan import Plan

_SPARE_RECORDS = 4
#: A run has at most this many rows, unless one unit has more. Their fields stay in the L1 cache.
_RUN_ROWS = 32


class Wiring(NamedTuple):
    """What each row's field is made of."""

    starts: Array  # [row] -> where its pairs begin, and where its higher products do
    #: Records [other row, parameter], flattened. Kernels read the blank ones that `_flat` leaves
    #: past the end, so this must never be copied.
    pairs: Array
    higher: Array


class TermList(NamedTuple):
    """Every product once."""

    pairs: Array  # records [row, row, parameter], flattened
    higher: Array


class Runs(NamedTuple):
    """Units to update in turn, in runs. Those of a run are alike, and share a colour."""

    bounds: Array  # (runs + 1, 2): where each begins in `sites`, and in `rows`
    sites: Array
    rows: Array  # of each unit: its slots, then any indicator rows
    #: The rows that may be read before they are updated.
    read_first: Array
    #: None if all units have two states, which halves the code to compile.
    others: bool | None
    #: Whether stages before have packed the bits of all that is read.
    trusts: bool = False


def site_table(layout: Layout, units: Array) -> Array:
    """Records [kind, first row, detail], flattened.

    The detail is a two-state unit's indicator row, a Gaussian's square, or a number of categories.
    """
    kind = layout.units.kind[units]
    detail = np.where(
        kind == Kind.CATEGORICAL,
        layout.units.n_states[units],
        layout.indicator[units] + layout.square[units],
    )
    return _flat(kind, layout.units.first_slot[units], detail)


def longest_run(layout: Layout) -> int:
    return max(_RUN_ROWS, int(layout.units.width.max(initial=0)))


def in_runs(layout: Layout, colours: Sequence[Array]) -> tuple[Runs, Array]:
    """With the number of runs of each colour."""
    units = np.concatenate([np.empty(0, np.int64), *colours])
    colour = np.repeat(np.arange(len(colours)), [len(some) for some in colours]).astype(int)
    size = layout.units.width[units] + 2 * (layout.indicator[units] > 0)
    key = (colour * (size.max(initial=0) + 1) + size) * len(Kind) + layout.units.kind[units]
    order = np.argsort(key, kind="stable")
    units, size, key = units[order], size[order], key[order]
    place = np.arange(len(key)) - np.searchsorted(key, key)
    firsts = np.flatnonzero(place % np.maximum(1, _RUN_ROWS // size) == 0)

    ends = np.append(0, np.cumsum(size))
    rows = runs(layout.units.first_slot[units], size)
    in_tables = np.flatnonzero(layout.indicator[units])
    rows[ends[in_tables, None] + [1, 2]] = layout.indicator[units[in_tables], None] + [0, 1]
    stops = np.append(firsts, len(units))
    bounds = np.column_stack([3 * stops, ends[stops]])
    read_first = np.flatnonzero(~layout.rows_of(units[colour == 0]))
    others = True if (layout.units.kind > Kind.SPIN).any() else None
    found = Runs(bounds, site_table(layout, units), _flat(rows), _flat(read_first), others)
    return found, np.bincount(colour[firsts], minlength=len(colours))


def wire(plan: Plan) -> Wiring:
    pairs, *higher = plan.incidences(plan.free)
    stream = stream_of((part.others, part.parameter) for part in higher)
    owner = _joined(np.repeat(part.target, part.others.shape[1] + 2) for part in higher)
    by_owner = np.argsort(owner, kind="stable")
    bounds = np.arange(plan.layout.n_rows + 1)
    starts = 2 * np.searchsorted(pairs.target, bounds), np.searchsorted(owner[by_owner], bounds)
    return Wiring(_flat(*starts), _flat(pairs.others, pairs.parameter), stream[by_owner])


def wire_one_way(pairs: Terms, n_rows: int) -> Wiring:
    """Each pair under its first row alone."""
    rows, parameter = pairs.take(np.argsort(pairs.rows[:, 0], kind="stable"))
    starts = 2 * np.searchsorted(rows[:, 0], np.arange(n_rows + 1))
    return Wiring(_flat(starts, 0 * starts), _flat(rows[:, 1], parameter), _joined([]))


def list_terms(terms: Sequence[Terms]) -> TermList:
    return TermList(_flat(*terms[0]), stream_of(terms[1:]))


def stream_of(groups: Iterable[tuple[Array, Array]]) -> Array:
    return _joined(
        _flat(parameter, np.full(len(rows), rows.shape[1]), rows) for rows, parameter in groups
    )


def _flat(*columns: Array) -> Array:
    """Records with these columns. A few blank ones lie past the end, for kernels to run over."""
    blocks = [column[:, None] if column.ndim == 1 else column for column in columns]
    count, width = len(blocks[0]), sum(block.shape[1] for block in blocks)
    records = np.zeros((count + _SPARE_RECORDS, width), np.uint32)[:count]
    return np.concatenate(blocks, axis=1, out=records, casting="unsafe").ravel()


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.uint32), *parts])
