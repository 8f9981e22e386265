"""A plan's products as flat lists on the host, from which each kernel's wiring is made."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.lower.layout import Terms
from pgmbm.lower.plan import Incidences, Plan

_MOST_LINKS = 2**31 - 2**16


class Links(NamedTuple):
    """Row `target` gains weight[parameter] times row `other`.

    In a product of higher order `other` is negative, and members[~other] counts the rows that
    follow it there.
    """

    target: Array
    other: Array
    parameter: Array
    members: Array

    def take(self, which: Array) -> "Links":
        return Links(self.target[which], self.other[which], self.parameter[which], self.members)

    def by_target(self) -> "Links":
        if (self.target[1:] >= self.target[:-1]).all():
            return self
        return self.take(np.argsort(self.target, kind="stable"))

    def starts(self, n_rows: int) -> Array:
        """Where each row's links begin, and the last one's end, once they are `by_target`."""
        return np.append(0, np.cumsum(np.bincount(self.target, minlength=n_rows)))


def field_links(plan: Plan) -> Links:
    """What the rows of the free units read, by target."""
    return _joined(plan.incidences(plan.free)).by_target()


def term_links(terms: Iterable[Terms]) -> Links:
    """Each product once. A bias has its unit's row as the target."""
    return _joined(Incidences(rows[:, -1], rows[:, :-1], parameter) for rows, parameter in terms)


def _joined(orders: Iterable[Incidences]) -> Links:
    parts, n_members = [], 0
    for target, others, parameter in orders:
        other, members = others[:, 0], np.empty(0, np.int64)
        if (width := others.shape[1]) > 1:
            members = np.column_stack([np.full(len(others), width), others]).ravel()
            other = ~(n_members + (width + 1) * np.arange(len(others)))
        parts.append((target, other, parameter, members))
        n_members += len(members)
    if (size := max(sum(len(part[0]) for part in parts), n_members)) > _MOST_LINKS:
        raise BudgetError(
            f"the model's fields have {size:,} entries, and the cuda backend indexes at most "
            f"{_MOST_LINKS:,}"
        )
    return Links(*(np.concatenate(column, dtype=np.int32) for column in zip(*parts, strict=True)))


class Pieces(NamedTuple):
    #: Which run each is a piece of.
    run: Array
    first: Array
    length: Array


def cut(firsts: Array, lengths: Array, counts: Array) -> Pieces:
    """Each run of entries in so many pieces, of nearly equal length."""
    run = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
    begins, ends = (lengths[run] * (number + end) // counts[run] for end in (0, 1))
    return Pieces(run, firsts[run] + begins, ends - begins)
