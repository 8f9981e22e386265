"""Sharing out rows, by what they lack, between exact plans and sampling."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from pgmbm.infer.gaps import Gaps
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.rows import Rows, chunks, columns_of, count_missing, has_missing, row_chunks, take
from pgmbm.ir.units import Units

T = TypeVar("T")

#: Up to this many patterns, each has a plan and a whole budget of its own.
_FEW = 8
#: With more, sampling them all at once is quick, and "auto" gives exact sums less of the budget.
_SHARE, _PLANNING_SECONDS = 0.25, 0.02


def by_missing_pattern(rows: Rows) -> tuple[Array, list[Array]]:
    """The numbers of the complete rows, and of the rows with each pattern of NaN."""
    if not has_missing(rows):
        return np.arange(len(rows)), []
    packed = np.concatenate([np.packbits(np.isnan(chunk), axis=1) for chunk in chunks(rows)])
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    group = np.unique(keys, return_inverse=True)[1]
    members = np.split(np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1])
    has_complete = not packed[members[0][0]].any()
    return (members[0], members[1:]) if has_complete else (np.empty(0, np.int64), members)


def ever_given(units: Units, rows: Rows) -> tuple[Array, Rows]:
    """The units that some row gives, and their columns."""
    mask = count_missing(rows) < len(rows)
    return units.observed[mask], columns_of(rows, mask)


def solved(
    query: Query, rows: Rows, solve: Callable[[Gaps, Array], T], *, skip_complete: bool = False
) -> Iterator[tuple[Array, T | None]]:
    """Row numbers, each with the exact result for those rows, or None if they are to be sampled.

    At most two sets are left to sampling: the complete rows, and the others.
    """
    complete, patterns = by_missing_pattern(rows)
    attempt = partial(_attempt, query, rows, solve)
    if len(complete) and not skip_complete and not (yield from attempt(complete, 1)):
        yield complete, None
    share = 1.0
    if len(patterns) > _FEW:
        incomplete = np.sort(np.concatenate(patterns))
        # If an exact answer was asked for, each pattern alone may yet have one.
        with suppress(BudgetError):
            if (yield from attempt(incomplete, _SHARE)):
                return
        share = _SHARE / len(patterns)
        if query.method != "exact" and share * query.runtime.budget.seconds < _PLANNING_SECONDS:
            yield incomplete, None
            return
    unsolved = []
    for numbers in patterns:
        if not (yield from attempt(numbers, share)):
            unsolved.append(numbers)
    if unsolved:
        yield np.sort(np.concatenate(unsolved)), None


def _attempt(
    query: Query, rows: Rows, solve: Callable[[Gaps, Array], T], numbers: Array, share: float
) -> Generator[tuple[Array, T], None, bool]:
    """Solve these rows, unless that takes over this share of the time. Returns whether it did."""
    if query.method not in ("auto", "exact"):
        return False
    runtime, rows = query.runtime, take(rows, numbers)
    if query.method == "auto":
        seconds = share * runtime.budget.seconds
        runtime = replace(runtime, budget=replace(runtime.budget, seconds=seconds))
    try:
        gaps = Gaps(query.model, rows, runtime, len(rows))
        # The first run of rows is the longest, so no later one can be refused.
        for some in row_chunks(len(rows), query.model.units.n_slots // 4):
            yield numbers[some], solve(gaps, rows[some])
    except ImpossibleEvidenceError:
        if np.isnan(rows[some]).all():
            raise
        row = numbers[some][gaps.log_partition(query.parameters, rows[some]).argmin()]
        raise ImpossibleEvidenceError(
            f"row {row} is impossible: hard constraints forbid every state that agrees with it"
        ) from None
    except BudgetError:
        if query.method == "exact":
            raise
        return False
    return True
