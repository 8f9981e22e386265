"""Checks on the values that users give for units: data rows, full states and evidence."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.containers import as_streamed, is_series
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, SparseRows, cached_chunks
from pgmbm.ir.units import Role, Units


def streamed_rows(
    units: Units, data: Any, *, fractions: bool = False, missing: bool = False
) -> Rows:
    """Data as checked (rows, observed units), uncopied if possible. Sparse data stays sparse.

    `fractions` admits values between a two-state unit's states, and `missing` admits NaN
    wherever the unit is no input.
    """
    columns = units.take(units.observed)
    rows = as_streamed(columns, data, "observed")
    check_values(columns, rows, fractions=fractions, missing=missing)
    return rows


def full_states(units: Units, states: Any) -> tuple[Array, bool]:
    """States as a checked (rows, units) array, and whether a single state was given."""
    if isinstance(states, Mapping):
        index, values = evidence_arrays(units, states)
        if len(index) < len(units):
            absent = np.setdiff1d(np.arange(len(units)), index)[0]
            raise InvalidValueError(f"the state gives no value for {units.label(absent)!r}")
        return values[None], True
    rows = np.asarray(as_streamed(units, states, ""))
    check_values(units, rows)
    return rows, np.ndim(states) == 1


def evidence_arrays(units: Units, evidence: Mapping[Any, Any] | None) -> tuple[Array, Array]:
    """{label: value} as ascending unit indices and their checked values."""
    if evidence is None:
        evidence = {}
    if is_series(evidence):
        evidence = dict(evidence.items())
    if not isinstance(evidence, Mapping):
        raise InvalidValueError(f"evidence must map labels to values, not be {evidence!r}")
    index = np.array([units.index(label) for label in evidence], np.int64)
    numbers = np.array([_number(label, value) for label, value in evidence.items()], np.float64)
    order = np.argsort(index)
    index, values = index[order], numbers[order]
    check_values(units.take(index), values[None])
    return index, values


def _number(label: Any, value: Any) -> float:
    if isinstance(value, Real | np.bool_):
        with suppress(OverflowError):
            return float(value)
    raise InvalidValueError(f"the value for {label!r} must be a number, not {repr(value)[:40]}")


def check_values(
    columns: Units, rows: Rows, *, fractions: bool = False, missing: bool = False
) -> None:
    """Refuse a value that its unit cannot take, naming the row and the unit."""
    allowed = _Allowed(columns, fractions, missing)
    is_quick = isinstance(rows, SparseRows) and not allowed.is_spin.any()
    for row, column in allowed.faulty_entries(rows) if is_quick else allowed.faulty_cells(rows):
        place = f"row {row}, " if len(rows) > 1 else ""
        reason = _refusal(columns, column, rows[row : row + 1][0, column].item())
        raise InvalidValueError(f"{place}column {columns.label(column)!r}: {reason}")


class _Allowed:
    """The values that each column may hold, and the (row, column) of cells that hold others."""

    def __init__(self, columns: Units, fractions: bool, missing: bool) -> None:
        is_gaussian, self.is_spin = columns.is_real, columns.is_spin
        self.low = np.where(is_gaussian, -np.finfo(float).max, columns.low)
        self.high = np.where(is_gaussian, np.finfo(float).max, columns.n_states - 1.0)
        self.is_real = is_gaussian | (fractions & columns.is_two_state)
        self.may_be_missing = missing & (columns.role != Role.INPUT)

    def faulty_cells(self, rows: Rows) -> Iterator[tuple[Any, Any]]:
        is_interval = not self.is_spin.any() and (rows.dtype.kind != "f" or self.is_real.all())
        low, high = self.low.max(initial=-np.inf), self.high.min(initial=np.inf)
        for chunk, values in cached_chunks(rows) if len(self.low) else ():
            if not (is_interval and values.min() >= low and values.max() <= high):
                for place in np.flatnonzero(~self._holds(values, slice(None))):
                    yield chunk.start + place // len(self.low), place % len(self.low)

    def faulty_entries(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        """For `SparseRows` whose columns all allow 0."""
        for first, columns, values in rows.entries():
            for entry in np.flatnonzero(~self._holds(values, columns)):
                yield rows.rows_of(first + entry, 1)[0], columns[entry]

    def _holds(self, values: Array, at: slice | Array) -> Array:
        valid = (values >= self.low[at]) & (values <= self.high[at])
        valid &= ~(self.is_spin[at] & (values == 0))
        if values.dtype.kind == "f":
            valid &= self.is_real[at] | (values == np.rint(values))
            valid |= self.may_be_missing[at] & np.isnan(values)
        return valid


def _refusal(columns: Units, column: int, value: float) -> str:
    if np.isnan(value):
        whose = "an input must always be given" if columns.role[column] == Role.INPUT else None
        return f"the value is missing (NaN), and {whose or 'a complete row is needed here'}"
    reason = columns.type_of(column).refusal(value, int(columns.n_states[column]))
    return f"found {value:g}, but {reason}"


def user_states(units: Units, states: Array) -> Array:
    """States as users get them. Narrower integers would overflow in their sums and products."""
    return states.astype(np.float64 if units.is_real.any() else np.int32)
