"""A model rewritten about a reference state, as a polynomial in changes to its columns.

A change sets one column to another state, or moves a Gaussian one by a step.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role

#: In place of a change, or of a hidden slot.
NONE = -1


@dataclass(frozen=True)
class Changes:
    #: The reference value of every unit; 0 for the hidden ones.
    reference: Array
    #: For each change, in the order of the units: its unit, and the value that it gives it.
    unit: Array
    value: Array

    def __len__(self) -> int:
        return len(self.unit)

    def states(self, sets: Array) -> Array:
        """The reference with each row of changes made: (sets, units)."""
        states = np.tile(self.reference, (len(sets), 1))
        states[np.arange(len(sets))[:, None], self.unit[sets]] = self.value[sets]
        return states


class Monomials(NamedTuple):
    """Each is weight * its changes' indicators * its hidden slots."""

    #: (n, most changes), ascending and then NONE.
    changes: Array
    #: The last of its hidden slots, or NONE.
    hidden: Array
    weights: Array

    @property
    def size(self) -> Array:
        return (self.changes != NONE).sum(axis=1)

    def take(self, rows: Array) -> "Monomials":
        return Monomials(self.changes[rows], self.hidden[rows], self.weights[rows])


def changes_about(model: Model, given: Mapping[Any, Any] | None) -> Changes:
    units = model.units
    reference, step = _usual_state(model)
    chosen, values = evidence_arrays(units, given)
    if len(hidden := np.intersect1d(chosen, units.hidden)):
        raise InvalidValueError(
            f"{units.label(hidden[0])!r} is hidden and is summed out, so it has no reference value"
        )
    reference[chosen] = values
    counts = np.where(units.is_real, 1, units.n_states - 1)
    counts[units.hidden] = 0
    unit = np.repeat(np.arange(len(units)), counts)
    rank = np.arange(len(unit)) - (np.cumsum(counts) - counts)[unit]
    old = reference[unit]
    value = np.select(
        [units.is_real[unit], units.is_spin[unit]], [old + step[unit], -old], rank + (rank >= old)
    )
    return Changes(reference, unit, value)


def _usual_state(model: Model) -> tuple[Array, Array]:
    """The training data's modes, means and standard deviations; else first states, 0 and sigma."""
    units, rates = model.units, model.notes.base_rates
    state, step = units.low.astype(float), units.sigma.copy()
    if rates is not None:
        mean, variance = rates.T
        known = units.observed[~np.isnan(mean[units.first_slot[units.observed]])]
        for batch in units.batches(known):
            means = mean[batch.slots]
            if batch.type.is_real:
                deviation = np.sqrt(variance[batch.slots[:, 0]])
                state[batch.units] = means[:, 0]
                step[batch.units] = np.where(deviation > 0, deviation, step[batch.units])
            elif batch.type.is_one_hot:
                state[batch.units] = means.argmax(axis=1)
            else:
                low = state[batch.units]
                state[batch.units] = np.where(means[:, 0] > (low + 1) / 2, 1, low)
    state[units.hidden] = 0
    return state, step


def expand(model: Model, changes: Changes, most: int) -> Monomials:
    """Multiply out the model's products, and keep the terms with at most this many changes."""
    empty = Monomials(np.empty((0, most), np.int64), np.empty(0, np.int64), np.empty(0))
    parts = [empty, *_expanded(model, _slots_in_changes(model, changes), most)]
    return Monomials(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _expanded(model: Model, sums: csr_array, most: int) -> Iterator[Monomials]:
    is_hidden = model.units.role[model.units.slot_unit] == Role.HIDDEN
    for group in model.products.values():
        source = np.flatnonzero(group.weights)
        weights, size = group.weights[source], np.zeros(len(source), np.int64)
        made = np.full((len(source), most), NONE)
        for slots in group.index.T:
            parts = sums[slots[source]].tocoo()
            size = size[parts.row] + (parts.col > 0)
            fits = size <= most
            row, change, size = parts.row[fits], parts.col[fits] - 1, size[fits]
            source, made, weights = source[row], made[row], weights[row] * parts.data[fits]
            moved = np.flatnonzero(change != NONE)
            made[moved, size[moved] - 1] = change[moved]
        hidden = np.where(is_hidden[group.index], group.index, NONE).max(axis=1)
        yield Monomials(made, hidden[source], weights)


def _slots_in_changes(model: Model, changes: Changes) -> csr_array:
    """(slots, 1 + changes): a slot is its reference value plus what each change adds to it."""
    units, unit = model.units, changes.unit
    base = units.slot_values(changes.reference[None])[0]
    base[units.slots(units.hidden)] = 1
    first, old, column = units.first_slot[unit], changes.reference[unit], np.arange(len(unit)) + 1
    has_states = units.is_one_hot[unit]
    entered = (first + has_states * changes.value).astype(np.int64)
    left = (first + old)[has_states].astype(np.int64)
    values = [base, np.where(has_states, 1, changes.value - old), np.full(len(left), -1)]
    rows = [np.arange(units.n_slots), entered, left]
    columns = [np.zeros(units.n_slots, np.int64), column, column[has_states]]
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    matrix = csr_array(entries, shape=(units.n_slots, len(unit) + 1))
    matrix.eliminate_zeros()
    return matrix
