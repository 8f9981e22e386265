"""Checks on the values that users give for units: data rows, full states and evidence."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import LazyRows, Rows, SparseRows, row_chunks, sparse_rows
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Role, Units


def observed_rows(
    units: Units, data: Any, *, fractions: bool = False, missing: bool = False
) -> Array:
    """`streamed_rows` as one array, for uses whose result is as large as that anyway."""
    return np.asarray(streamed_rows(units, data, fractions=fractions, missing=missing))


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
    rows = as_rows(units, states, "")
    check_values(units, rows)
    return rows, np.ndim(states) == 1


def evidence_arrays(units: Units, evidence: Mapping[Any, Any] | None) -> tuple[Array, Array]:
    """{label: value} as ascending unit indices and their checked values."""
    if evidence is None:
        evidence = {}
    if _is_series(evidence):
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


def _is_series(data: Any) -> bool:
    return hasattr(data, "to_frame") and hasattr(data, "iloc")


def as_rows(columns: Units, data: Any, adjective: str) -> Array:
    return np.asarray(as_streamed(columns, data, adjective))


def as_streamed(columns: Units, data: Any, adjective: str) -> Rows:
    """Numeric (rows, len(columns)). A DataFrame, or one row of it, is matched by name."""
    if isinstance(data, str | PathLike):
        raise InvalidValueError(f"data must be a table of numbers, not the name {str(data)!r}")
    if getattr(data, "columns", None) is not None:
        data = _match_by_name(columns, data)
    elif _is_series(data):
        data = _match_by_name(columns, data.to_frame().T)
    elif _is_sparse(getattr(data, "values", None)):
        data = data.values
    rows = data if isinstance(data, LazyRows) else _numbers(data)
    if rows.shape[1] != len(columns):
        units = f"{len(columns)} {adjective} units".replace("  ", " ")
        raise InvalidValueError(f"the data has {rows.shape[1]} columns, but the model has {units}")
    return rows


def _numbers(data: Any) -> Rows:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        data = np.where(data.mask, np.nan, data.data)
    try:
        rows = data if _is_sparse(data) else np.asarray(data)
        if rows.dtype.kind not in "biufc":
            rows = rows.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"data must be a table of numbers: {error}") from None
    if rows.dtype.kind == "c" or rows.ndim not in (1, 2):
        raise InvalidValueError(
            f"data must be real, with one example a row, not {rows.dtype} of shape {rows.shape}"
        )
    if _is_sparse(rows):
        return sparse_rows(rows.reshape(1, -1) if rows.ndim == 1 else rows)
    return np.atleast_2d(rows.view(np.uint8) if rows.dtype == bool else rows)


def _match_by_name(columns: Units, frame: Any) -> Any:
    names = list(frame.columns)
    # Headers read from text are strings, whatever the labels are.
    position: dict[Any, int] = {str(name): i for i, name in enumerate(names)}
    position |= {name: i for i, name in enumerate(names)}
    found = [position.get(label, position.get(str(label))) for label in columns.labels]
    if None not in found:
        counts = Counter(names)
        if repeated := {names[i] for i in found if i is not None and counts[names[i]] > 1}:
            raise InvalidValueError(f"the data has two columns named {repeated.pop()!r}")
        if found == list(range(len(names))):
            return _values(frame)
        return _values(frame.iloc[:, found] if hasattr(frame, "iloc") else frame[:, found])
    has_own_names = any(columns.groups[group].labels for group in np.unique(columns.group))
    if not has_own_names and set(found) == {None}:
        return _values(frame)  # v[0], v[1], ... are positions, not names
    if names == list(range(len(names))):
        return _values(frame)
    absent = columns.labels[found.index(None)]
    raise InvalidValueError(f"the data has no column named {absent!r}; it has {names[:12]}")


def _is_sparse(data: Any) -> bool:
    return hasattr(type(data), "tocsr")


def _values(frame: Any) -> Any:
    """The missing value of pandas' nullable types becomes NaN."""
    if _is_sparse(frame):
        return frame
    if not hasattr(frame, "iloc") and _is_sparse(getattr(frame, "values", None)):
        return frame.values
    values = np.asarray(frame)
    if values.dtype == object and hasattr(frame, "isna"):
        return np.where(frame.isna(), np.nan, values)
    return values


def check_values(
    columns: Units, rows: Rows, *, fractions: bool = False, missing: bool = False
) -> None:
    """Refuse a value that its unit cannot take, naming the row and the unit."""
    allowed = _Allowed(columns, fractions, missing)
    is_quick = isinstance(rows, SparseRows) and not allowed.is_spin.any()
    for row, column in allowed.faulty_entries(rows) if is_quick else allowed.faulty_cells(rows):
        place = f"row {row}, " if len(rows) > 1 else ""
        reason = _complaint(columns, column, rows[row : row + 1][0, column].item())
        raise InvalidValueError(f"{place}column {columns.label(column)!r}: {reason}")


class _Allowed:
    """The values that each column may hold, and the (row, column) of cells that hold others."""

    def __init__(self, columns: Units, fractions: bool, missing: bool) -> None:
        is_gaussian, self.is_spin = columns.kind == Kind.GAUSSIAN, columns.kind == Kind.SPIN
        self.low = np.where(is_gaussian, -np.finfo(float).max, -1.0 * self.is_spin)
        self.high = np.where(is_gaussian, np.finfo(float).max, columns.n_states - 1.0)
        self.is_real = is_gaussian | (fractions & (columns.kind != Kind.CATEGORICAL))
        self.may_be_missing = missing & (columns.role != Role.INPUT)

    def faulty_cells(self, rows: Rows) -> Iterator[tuple[int, int]]:
        is_interval = not self.is_spin.any() and (rows.dtype.kind != "f" or self.is_real.all())
        low, high = self.low.max(initial=-np.inf), self.high.min(initial=np.inf)
        for chunk in row_chunks(*rows.shape) if len(self.low) else ():
            values = rows[chunk]
            if not (is_interval and values.min() >= low and values.max() <= high):
                for place in np.flatnonzero(~self._holds(values, slice(None))):
                    yield chunk.start + place // len(self.low), place % len(self.low)

    def faulty_entries(self, rows: Any) -> Iterator[tuple[int, int]]:
        """For `SparseRows` whose columns all allow 0."""
        for first, columns, values in rows.entries():
            for entry in np.flatnonzero(~self._holds(values, columns)):
                row = np.searchsorted(rows.matrix.indptr, first + entry, side="right") - 1
                yield row, columns[entry]

    def _holds(self, values: Array, at: slice | Array) -> Array:
        valid = (values >= self.low[at]) & (values <= self.high[at])
        valid &= ~(self.is_spin[at] & (values == 0))
        if values.dtype.kind == "f":
            valid &= self.is_real[at] | (values == np.rint(values))
            valid |= self.may_be_missing[at] & np.isnan(values)
        return valid


def _complaint(columns: Units, column: int, value: float) -> str:
    kind = columns.kind[column]
    if np.isnan(value):
        whose = "an input must always be given" if columns.role[column] == Role.INPUT else None
        return f"the value is missing (NaN), and {whose or 'a complete row is needed here'}"
    if kind == Kind.BINARY:
        remedy = "; scale grey levels to [0, 1] and binarize them" if value > 1 else ""
        remedy = "; binarize fractions before scoring" if 0 < value < 1 else remedy
        return f"found {value:g}, but a binary unit is 0 or 1{remedy}"
    if kind == Kind.SPIN:
        remedy = "; convert 0/1 data with 2 * x - 1" if value == 0 else ""
        return f"found {value:g}, but a spin is -1 or +1{remedy}"
    if kind == Kind.CATEGORICAL:
        return f"found {value:g}, but its states are 0 to {columns.n_states[column] - 1}"
    return f"found {value:g}, but a Gaussian unit takes finite values"


def user_states(units: Units, states: Array) -> Array:
    """States as users get them. Narrower integers would overflow in their sums and products."""
    return states.astype(np.float64 if (units.kind == Kind.GAUSSIAN).any() else np.int32)
