"""Users' rows, states and evidence, matched to units by name and checked against their support."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import (
    LazyRows,
    Rows,
    SparseRows,
    cached_chunks,
    device_rows,
    is_on_card,
    sparse_rows,
)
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
    given = map(units.numbered, index, evidence.values())
    numbers = np.array(list(map(_number, evidence, given)), np.float64)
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


# Arrays, sparse matrices, DataFrames and tables, as rows of numbers in the order of units.


def as_streamed(columns: Units, data: Any, adjective: str) -> Rows:
    """Numeric (rows, len(columns)). A DataFrame, or one row of it, is matched by name."""
    if isinstance(data, str | PathLike):
        raise InvalidValueError(f"data must be a table of numbers, not the name {str(data)!r}")
    data = as_frame(data)
    if getattr(data, "columns", None) is not None:
        data = _match_by_name(columns, data)
    elif is_series(data):
        data = _match_by_name(columns, data.to_frame().T)
    elif _is_sparse(getattr(data, "values", None)):
        data = data.values
    rows = data if isinstance(data, LazyRows) else _numbers(data)
    if rows.shape[1] != len(columns):
        units = f"{len(columns)} {adjective} units".replace("  ", " ")
        raise InvalidValueError(f"the data has {rows.shape[1]} columns, but the model has {units}")
    return rows


def as_frame(data: Any) -> Any:
    """Named columns of any kind as a pandas DataFrame. Other data is left alone.

    These are polars' and Arrow's tables, records, and a mapping of columns or of one row's values.
    """
    is_mapping = isinstance(data, Mapping) and not _is_sparse(data)  # DOK is a dict
    if isinstance(data, list | tuple):
        is_records = bool(data) and all(isinstance(row, Mapping) for row in data)
    else:
        is_records = isinstance(data, np.ndarray) and data.dtype.names is not None
    if not (is_mapping or is_records or is_foreign_frame(data)):
        return data
    import narwhals.stable.v2 as nw
    import pandas as pd
    import pyarrow as pa

    try:
        if is_mapping or is_records:
            is_one_row = is_mapping and not any(map(np.ndim, data.values()))
            return pd.DataFrame([data] if is_one_row else data)
        found = nw.from_native(data, pass_through=True)
        found = found.collect() if isinstance(found, nw.LazyFrame) else found
        table = found.to_arrow() if isinstance(found, nw.DataFrame) else pa.table(data)
        # Arrow's own types keep whole numbers whole beside a gap. Dictionaries are categories.
        return table.to_pandas(
            types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
        )
    except ValueError as error:
        raise InvalidValueError(f"the data's columns do not make a table: {error}") from None


def is_foreign_frame(data: Any) -> bool:
    """Whether it is a table of another library than pandas."""
    return hasattr(type(data), "schema")


def _numbers(data: Any) -> Rows:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        data = np.where(data.mask, np.nan, data.data)
    try:
        if is_on_card(data):
            if data.ndim == 2 and (on_card := device_rows(data)).dtype.kind in "iuf":
                return on_card
            data = np.from_dlpack(data, device="cpu", copy=True)
        rows = data if _is_sparse(data) else np.asarray(data)
        if rows.dtype.kind not in "biufc":
            rows = rows.astype(np.float64)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidValueError(f"data must be a table of numbers: {error}") from None
    if rows.dtype.kind == "c" or rows.ndim not in (1, 2):
        raise InvalidValueError(
            f"data must be real, with one example a row, not {rows.dtype} of shape {rows.shape}"
        )
    if _is_sparse(rows):
        return sparse_rows(rows.reshape(1, -1) if rows.ndim == 1 else rows)
    return np.atleast_2d(rows.view(np.uint8) if rows.dtype == bool else rows)


def _match_by_name(columns: Units, frame: Any) -> Any:
    places = places_by_name(columns, frame.columns, has_names=is_named(columns))
    if places is None or places == list(range(len(frame.columns))):
        return _values(frame)
    return _values(frame.iloc[:, places] if hasattr(frame, "iloc") else frame[:, places])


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


def is_series(data: Any) -> bool:
    return hasattr(data, "to_frame") and hasattr(data, "iloc")


# Which column of a table belongs to which unit.


def folded(name: str) -> str:
    """What two names share if they differ only in letter case and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def is_named(columns: Units) -> bool:
    """Whether any unit has a name of its own. Labels such as v[0] are only positions."""
    return any(columns.groups[group].labels for group in np.unique(columns.group))


def remembering(units: Units, places: Sequence[int], header: Sequence[Any]) -> Units:
    """The units, with the i-th observed one noting that its column was `header[places[i]]`."""
    groups = list(units.groups)
    for number in np.unique(units.group[units.observed]).tolist():
        members = np.flatnonzero(units.group[units.observed] == number).tolist()
        positions = units.position[units.observed[members]].tolist()
        names = {at: str(header[places[i]]) for at, i in zip(positions, members, strict=True)}
        size = units.position[units.group == number].max() + 1
        groups[number] = groups[number]._replace(columns=tuple(map(names.get, range(size))))
    return replace(units, groups=tuple(groups))


def remembered(columns: Units) -> list[str] | None:
    """What the training data called these units, if their labels do not say."""
    if all(columns.groups[group].columns is None for group in np.unique(columns.group)):
        return None
    own = (columns.groups[group].columns for group in columns.group.tolist())
    found = (names and names[at] for names, at in zip(own, columns.position.tolist(), strict=True))
    return [
        str(label if name is None else name)
        for name, label in zip(found, columns.labels, strict=True)
    ]


def finder(header: Sequence[Any], source: str = "the data") -> Callable[[Any], int | None]:
    """Gives the place of a name, or else of the only one that differs in case or spaces alone."""
    exact, loose = defaultdict(list), defaultdict(list)
    for place, text in enumerate(map(str, header)):
        exact[text].append(place)
        loose[folded(text)].append(place)

    def find(label: Any) -> int | None:
        same = exact.get(str(label), [])
        if len(same) > 1:  # the labels 1 and "1" differ only by their types
            same = [place for place in same if header[place] == label]
        if len(same) > 1:
            raise InvalidValueError(f"{source} has two columns named {label!r}; rename one")
        alike = same or loose.get(folded(str(label)), [])
        return alike[0] if len(alike) == 1 else None

    return find


def places_by_name(
    columns: Units, header: Sequence[Any], *, has_names: bool, source: str = "the data"
) -> list[int] | None:
    """Each unit's place in the header, or None if one side has no names and order must tell.

    `has_names` says whether the units' labels are names. A header of 0, 1, 2, ... need not be.
    """
    header, known = list(header), remembered(columns)
    texts = list(map(str, header))
    if texts == known:
        return list(range(len(texts)))
    find, absent = finder(header, source), None
    for wanted in filter(None, [known, columns.labels]):
        found = list(map(find, wanted))
        for i, at in enumerate(found):  # "a" must not stand for both "a" and "A"
            if at is not None and texts[at] != str(wanted[i]) and found.count(at) > 1:
                found[i] = None
        if None not in found:
            return [place for place in found if place is not None]
        are_names = (
            has_names if wanted is not known else set(known) != set(map(str, range(len(known))))
        )
        if absent is None and (are_names or set(found) != {None}):
            absent = wanted[found.index(None)]
    if absent is None or header == list(range(len(header))):
        return None
    raise InvalidValueError(
        f"{source} has no column named {absent!r}; it has {header[:12]}. "
        f"If its values are all unknown, add it and leave it empty"
    )
