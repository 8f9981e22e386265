"""One column of a user's table, as labels or as numbers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmbm.io import spelling
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError
from pgmbm.tables.read_options import setting

_REGIONS = frozenset(["EU", "EMEA", "APAC", "APJ", "LATAM", "MEA", "MENA", "OC", "OCE", "ROW"])
_PLAIN_NUMBERS = re.compile(r"[0-9eE+\-.\n]*")


@dataclass(frozen=True, eq=False)
class Origin:
    """Where cells came from, and how they are spelt there."""

    path: str | None = None
    #: The line, or the row of a sheet, that each row stands on.
    lines: Array | None = None
    #: None where the cells do not tell and 1,234 is therefore ambiguous.
    decimal: str | None = "."
    na: Sequence[str] | None = None


class _Distinct(NamedTuple):
    """Each different cell, its text, and which of them each row holds."""

    cells: list[object]
    texts: list[str]
    rows: Array


@dataclass(frozen=True, eq=False)
class Column:
    """`cells` are as given: a numeric array, or objects, of which None is an empty cell."""

    name: str | None
    position: int
    cells: Array
    origin: Origin
    #: The levels that the file or the DataFrame declares.
    categories: list[str] | None = None
    #: A model's labels for the column, or none if it takes numbers. Then they, and not the rows
    #: at hand, settle whether a word such as None is an answer or a gap.
    expected: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def missing(self) -> Array:
        if self._is_typed:
            return missing_numbers(self.cells, self.origin.na)
        return self._absent[self._distinct.rows]

    @property
    def levels(self) -> list[str]:
        """The different cells that are not missing, as text, in order of first appearance."""
        return self._coding[0]

    @property
    def codes(self) -> Array:
        """Each row's position in `levels`, or -1."""
        return self._coding[1]

    @property
    def na_found(self) -> list[str]:
        """What was taken for a missing value, besides empty cells."""
        if self._is_typed:
            found = [spelling.as_text(cell) for cell in np.unique(self.cells[self.missing])]
        else:
            found = [self._distinct.texts[i] for i in np.flatnonzero(self._absent)]
        return list(dict.fromkeys(filter(None, found)))

    def depends_on(self, expected: Sequence[str]) -> bool:
        """Whether expecting these labels would change which cells are missing."""
        return not self._is_typed and (self._absent != self._absent_given(expected)).any()

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every cell that is not missing is a number. Yes and no are none."""
        if self._is_typed:
            return self.cells.dtype.kind != "b"
        unread = np.flatnonzero(np.isnan(self._parsed) & ~self._absent)
        if len(unread) and all(spelling.is_number(self._distinct.texts[i]) for i in unread):
            is_mixed = any("." in text for text in self._distinct.texts)
            if self.origin.decimal is None or is_mixed:
                raise self._fault(int(unread[0]))
        return not len(unread)

    def numbers(self) -> Array:
        """float64 values, with NaN where one is missing, and 1 and 0 for yes and no."""
        if self._is_typed:
            return np.where(self.missing, np.nan, self.cells.astype(np.float64))
        values = np.where(self._absent, np.nan, self._parsed)
        for i in np.flatnonzero(np.isnan(values) & ~self._absent):
            if (truth := spelling.TRUTH.get(self._distinct.texts[i].lower())) is None:
                raise self._fault(int(i))
            values[i] = truth
        return values[self._distinct.rows]

    @cached_property
    def parsed(self) -> Array:
        """Each cell as a number, or NaN if it is none."""
        return self._parsed[self._distinct.rows]

    def place(self, row: int) -> str:
        """Where a cell is, for a message."""
        path, lines = self.origin.path, self.origin.lines
        where = f"row {row}" if lines is None else f"line {lines[row]}"
        name = self.position + 1 if self.name is None else repr(self.name)
        return f"{path + ', ' if path else ''}{where}, column {name}"

    def spellings(self) -> dict[str, object]:
        """For each level, the first cell that holds it."""
        cells, texts, _ = self._distinct
        return {texts[i]: cells[i] for i in np.flatnonzero(~self._absent)[::-1]}

    def _fault(self, distinct: int) -> PgmbmError:
        place = self.place(int(np.argmax(self._distinct.rows == distinct)))
        reason = _number_fault(self._distinct.texts[distinct], self.origin.decimal)
        return (FileError if self.origin.path else InvalidValueError)(f"{place}: {reason}")

    @property
    def _is_typed(self) -> bool:
        return self.cells.dtype.kind in "biuf"

    @cached_property
    def _distinct(self) -> _Distinct:
        if self._is_typed:
            values, first, index = np.unique(self.cells, return_index=True, return_inverse=True)
            order = np.argsort(first)
            cells, index = list(values[order]), np.argsort(order)[index]
        else:
            given = self.cells.tolist()
            try:
                number = dict.fromkeys(given, 0)
            except TypeError:  # lists, in a DataFrame
                given = [spelling.as_text(cell) for cell in given]
                number = dict.fromkeys(given, 0)
            cells = list(number)
            number.update(zip(cells, range(len(cells)), strict=True))
            index = np.fromiter(map(number.__getitem__, given), np.int32, len(given))
        return _Distinct(cells, list(map(spelling.as_text, cells)), index)

    @cached_property
    def _parsed(self) -> Array:
        """Each distinct cell as a number, or NaN."""
        cells, texts, _ = self._distinct
        if self._is_typed:
            return np.array(cells, np.float64)
        mark = self.origin.decimal
        if mark == "." and _PLAIN_NUMBERS.fullmatch("\n".join(texts)):
            try:
                return np.array([float(text or "nan") for text in texts])
            except ValueError:
                pass
        marks = [mark if isinstance(cell, str) else "." for cell in cells]
        values = list(map(spelling.parse_number, texts, marks))
        # One column from elsewhere may have decimal points, as 0.5 shows and 1.234 does not.
        is_foreign = mark == "," and not any("," in text for text in texts)
        if is_foreign and spelling.find_decimal_mark([texts], ";") == ".":
            values = [spelling.parse_number(text, ".") for text in texts]
        return np.array(values, np.float64)

    @cached_property
    def _absent(self) -> Array:
        """Which distinct cells are missing."""
        if self._is_typed:
            return missing_numbers(self._parsed, self.origin.na)
        return self._absent_given(self.expected)

    def _absent_given(self, expected: Sequence[str] | None) -> Array:
        """The rules are those of "Missing values" in docs/data.md."""
        words, na = list(map(str.lower, self._distinct.texts)), self.origin.na
        named = {spelling.as_text(word).lower() for word in na or ()}
        absent = np.array([not word or word in named for word in words], bool)
        if na:
            absent |= np.isin(self._parsed, _na_numbers(na))
        is_usual = np.array([word in spelling.MISSING_NUMBER for word in words], bool) & ~absent
        keeps_defaults = na is None or (bool(named) and all(map(spelling.is_number, named)))
        if not is_usual.any() or (keeps_defaults and self.categories is not None):
            return absent
        if expected is None:
            others = [words[i] for i in np.flatnonzero(~is_usual & ~absent)]
            # Beside yes alone, a dash or None is the other answer.
            is_ticked = all(spelling.TRUTH.get(word) for word in others)
            holds_values = not is_ticked and all(map(spelling.is_value, others))
        else:
            others = [label.lower() for label in expected]
            holds_values = all(map(spelling.is_value, others))
        guessed = spelling.MISSING if keeps_defaults else frozenset()
        if holds_values and (na is None or any(named)):
            guessed = spelling.MISSING_NUMBER
        guessed = guessed.difference(others)
        is_guessed = np.array([word in guessed for word in words], bool)
        if not holds_values:
            labels = [*(expected or ()), *self._distinct.texts]
            # Sodium and a name; and North America or Namibia, where gaps are spelt otherwise.
            is_code = not _REGIONS.isdisjoint(labels) or ("" in words and _are_initials(labels))
            kept = {"Na", "Nan", *["NA"] * is_code}
            is_guessed &= ~np.array([text in kept for text in self._distinct.texts])
        return absent | is_guessed

    @property
    def may_be_called_na(self) -> bool:
        """Whether NA was taken for a gap unasked, though it would fit among the labels."""
        if self.origin.na is not None or "NA" not in self.na_found:
            return False
        words = " ".join(self.levels).lower()
        lacks_north_america = "europe" in words.split() and not re.search(
            r"(?<!south )(?<!latin )america|\busa?\b|united states", words
        )
        return lacks_north_america or _are_initials(self.levels)

    @cached_property
    def _coding(self) -> tuple[list[str], Array]:
        number: dict[str, int] = {}
        codes = [
            -1 if absent else number.setdefault(text, len(number))
            for text, absent in zip(self._distinct.texts, self._absent.tolist(), strict=True)
        ]
        return list(number), np.array(codes, np.int64)[self._distinct.rows]


def _are_initials(labels: Sequence[str]) -> bool:
    """As US and DE, but not as the genotypes AA and AG, or NO beside YES."""
    labels = [label for label in labels if label.lower() not in spelling.MISSING]
    pairs = [label for label in labels if re.fullmatch("(?![ACGT]{2}|AB|BB|NO)[A-Z]{2}", label)]
    return 2 * len(pairs) >= len(labels) > 0


def _na_numbers(na: Sequence[str] | None) -> list[float]:
    values = (spelling.parse_number(text, "," if "," in text else ".") for text in na or ())
    return [value for value in values if value is not None and not math.isnan(value)]


def missing_numbers(values: Array, na: Sequence[str] | None) -> Array:
    """Where an array holds NaN, or a number that `na` names."""
    missing = np.isnan(values)
    for number in _na_numbers(na):
        with np.errstate(over="ignore"):
            missing |= values == number
    return missing


def names_numbers(na: Sequence[str] | None) -> bool:
    return bool(_na_numbers(na))


def _number_fault(cell: str, mark: str | None) -> str:
    """Why `spelling.parse_value` refused this cell."""
    if not spelling.is_number(cell):
        return (
            f"expected a number, found {cell[:40]!r}; correct it, or {setting('na')} "
            f"if it stands for a missing value"
        )
    if mark is None:
        return f"{cell!r} is ambiguous, being over a thousand or not; {setting('decimal')}"
    return f"{cell[:40]!r} does not match the file's other decimal marks; correct it"
