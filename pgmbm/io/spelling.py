"""How cells spell numbers, truth and absence, and how text is kept from becoming a formula."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

#: Missing in any column. The last two are a genotype that was not called, as VCF writes it.
MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "./.", ".|."])
#: Missing among numbers. Among words each of these may be an answer.
MISSING_NUMBER = MISSING | {
    *("none", "missing", "n.a.", "nat", "-nan", ".", "..", "-", "--", "\u2013", "\u2014"),
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
}
TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}

_TYPOGRAPHY = str.maketrans(
    {"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"}
    | {chr(0xFF00 + code - 0x20): chr(code) for code in b"+,-.0123456789"}  # full width
)
#: How accounts write a negative number.
_ACCOUNTED = re.compile(r"\((\d[\d.,' ]*)\)|(\d[\d.,' ]*)-")
_GROUPED = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}
#: A thousand or so under one decimal mark, and about one under the other.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FORMULA = re.compile(r"'*\s*(=|[-+@](?![\d ]*$).*\w)", re.DOTALL)


def parse_number(cell: str, mark: str | None) -> float | None:
    """The number that the cell spells under this decimal mark, or under either if it is None."""
    if not cell.isascii():
        cell = cell.translate(_TYPOGRAPHY)
    if cell.endswith((")", "-")) and (negative := _ACCOUNTED.fullmatch(cell)):
        cell = "-" + (negative[1] or negative[2])
    if "_" in cell or (mark is None and _EITHER.fullmatch(cell)):
        return None
    mark = mark or "."
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d+\-{mark}]", "", cell)
    elif mark == "," and "." in cell:
        return None
    try:
        return float(cell.replace(mark, "."))
    except ValueError:
        return None


def parse_value(cell: str, mark: str | None) -> float | None:
    """As `parse_number`, with 1 and 0 for yes and no, and NaN for a missing value."""
    word = cell.lower()
    return math.nan if word in MISSING_NUMBER else TRUTH.get(word, parse_number(cell, mark))


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def is_value(cell: str) -> bool:
    """Whether the cell could stand in a column of numbers."""
    return cell.lower() in MISSING_NUMBER or cell.lower() in TRUTH or is_number(cell)


def find_decimal_mark(columns: Iterable[Iterable[str]], delimiter: str | None) -> str | None:
    """A point or a comma; None if the cells do not tell whether 1,234 is over a thousand."""
    sure: set[str] = set()
    unsure: set[str] = set()
    for column in columns:
        marks, either = _marks_in(column)
        sure |= marks
        unsure |= either
    if len(sure) == 1:
        return sure.pop()
    if sure or unsure == {","}:
        return "," if delimiter == ";" else "." if sure else None
    return None if "," in unsure or (unsure and delimiter == ";") else "."


def _marks_in(column: Iterable[str]) -> tuple[set[str], set[str]]:
    """The decimal mark that a column's first telling cell shows, and marks that tell nothing."""
    either: set[str] = set()
    sure: set[str] = set()
    checked = 0
    for cell in column:
        if _EITHER.fullmatch(cell):
            either.add(cell[-4])
        elif ("," in cell or "." in cell) and cell.lower() not in MISSING_NUMBER:
            marks = {mark for mark in ".," if parse_number(cell, mark) is not None}
            if not marks:
                return set(), set()  # words, dates or lists
            sure, checked = sure or marks, checked + 1
            if checked == 50:
                break
    return sure, either


def as_text(cell: object) -> str:
    """One spelling for a cell of any type, which is empty if the cell is."""
    if isinstance(cell, str):
        return composed(cell.strip())
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, float | np.floating):
        if math.isnan(cell):
            return ""
        return str(int(cell)) if abs(float(cell)) < 2.0**53 and cell == int(cell) else str(cell)
    if isinstance(cell, Decimal):
        return "" if cell.is_nan() else format(cell, "f")
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, bytes):
        return as_text(cell.decode(errors="replace"))
    return "" if cell is None else str(cell)


def protect_cell(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return "'" + cell if _is_formula(cell) else cell


def unprotect_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return _FORMULA.match(cell) is not None and not is_number(cell.strip())


def protect(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet, or this reader, would evaluate."""
    is_safe = re.match(r"[^\W\d]|[(\[]", name) and not is_value(name)
    is_date = re.fullmatch(r"(?i)(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)\w*\W?\d+", name)
    return name if is_safe and not is_date and name == composed(name) else "'" + name


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") else composed(cell)


def composed(name: str) -> str:
    """One spelling for accented letters, which macOS programs may store in two parts."""
    return unicodedata.normalize("NFC", name)
