"""Each visible unit's distribution given the rest of its row, for discrete models of any order.

The log-odds of a unit's states are linear in the parameters. `design` is that linear map, from
which the pseudolikelihood, its gradient and its curvature all follow.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_softmax

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.indexing import runs
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows, chunks, row_chunks
from pgmbm.ir.units import Role, Units


def require_complete(units: Units, rows: Rows, user: str) -> None:
    """Refuse all but rows in which every unit has a value, and every modelled one a state."""
    if len(units.hidden) or len(units.gaussians):
        raise InvalidValueError(
            f"{user} needs a model without hidden units whose visible units are discrete"
        )
    for chunk in chunks(rows) if rows.dtype.kind == "f" else ():
        is_state = (chunk % 1 == 0) & ((chunk != 0) | ~units.is_spin)
        if (is_bad := ~np.where(units.is_real, np.isfinite(chunk), is_state)).any():
            row, column = np.argwhere(is_bad)[0]
            found = "a missing value" if np.isnan(chunk[row, column]) else chunk[row, column]
            raise InvalidValueError(
                f"{user} needs a state in every cell, but {units.label(column)!r} has {found}; "
                f"leave out such rows, or fill them in"
            )


class Conditionals(NamedTuple):
    """A *case* is one state of one visible unit in one row. They are listed row by row."""

    #: (cases, parameters): the statistics that hold the unit, with the unit in that state.
    design: csr_array
    #: (rows, cases of a row): the probability given the rest of the row, and whether it is seen.
    probabilities: Array
    is_seen: Array
    #: (rows,) sums over the units of log p(unit | the rest).
    log_probabilities: Array

    def gradient(self, shares: Array) -> Array:
        return self.design.T @ ((self.is_seen - self.probabilities) * shares[:, None]).ravel()


def case_counts(units: Units) -> Array:
    return np.where(units.role == Role.VISIBLE, units.n_states, 0)


def conditionals(
    model: Model, parameters: Array, rows: Rows
) -> Iterator[tuple[slice, Conditionals]]:
    """For a few rows at a time."""
    units, counts = model.units, case_counts(model.units)
    firsts, visible = np.cumsum(counts) - counts, np.flatnonzero(counts)
    width = sum(group.index.size for group in model.factor_groups) * int(counts.max())
    for some in row_chunks(len(rows), max(width, int(counts.sum()))):
        chunk = np.asarray(rows[some], float)
        matrix = design(model, chunk)
        logs = (matrix @ parameters).reshape(len(chunk), -1)
        for size in np.unique(counts[visible]).tolist():
            cases = firsts[counts == size, None] + np.arange(size)
            logs[:, cases] = log_softmax(logs[:, cases], axis=2)
        seen = firsts[visible] + units.state_numbers(chunk)[:, visible]
        is_seen = np.zeros(logs.shape, bool)
        np.put_along_axis(is_seen, seen, True, axis=1)
        totals = np.take_along_axis(logs, seen, axis=1).sum(axis=1)
        yield some, Conditionals(matrix, np.exp(logs), is_seen, totals)


def design(model: Model, rows: Array) -> csr_array:
    units, counts = model.units, case_counts(model.units)
    firsts, n_cases = np.cumsum(counts) - counts, int(counts.sum())
    slots, numbers = units.slot_values(rows), units.state_numbers(rows)
    before = n_cases * np.arange(len(rows))[:, None]
    values, cases, columns, first = [np.empty(0)], [np.empty(0, int)], [np.empty(0, int)], 0
    for number, group in enumerate(model.factor_groups):
        is_table = number >= len(model.products)
        for place in range(group.order):
            others = np.delete(group.index, place, axis=1)
            unit = group.index[:, place] if is_table else units.slot_unit[group.index[:, place]]
            factor = np.repeat(np.arange(len(group)), counts[unit])
            state = runs(np.zeros(len(group), int), counts[unit])
            if is_table:
                entry = [numbers[:, column[factor]] for column in others.T]
                entry.insert(place, state)
                column, value = np.ravel_multi_index((factor, *entry), group.weights.shape), 1.0
            else:
                is_on = state == units.slot_state[group.index[factor, place]]
                own = np.where(is_on, 1, units.low[unit[factor]])
                factor, state, own = factor[own != 0], state[own != 0], own[own != 0]
                column, value = factor, own * slots[:, others].prod(axis=2)[:, factor]
            found = np.broadcast_arrays(
                value, before + firsts[unit[factor]] + state, first + column
            )
            for parts, part in zip((values, cases, columns), found, strict=True):
                parts.append(part[found[0] != 0])
        first += group.weights.size
    entries = np.concatenate(values), (np.concatenate(cases), np.concatenate(columns))
    return csr_array(entries, shape=(len(rows) * n_cases, first))
