"""Delimited text as people save it: any common encoding, delimiter and spelling of numbers."""

import codecs
import csv
import gzip
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import NamedTuple

from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "missing", "?", ".")
_WORDS = dict.fromkeys(_MISSING, math.nan) | {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_QUOTED = re.compile(r'"[^"]*"')
_SURE_DECIMAL_COMMA = re.compile(r"\d,(\d{1,2}|\d{4,})(?![\d,.])|(?<![\d,.])(0|\d{4,}),\d|,\d+[eE]")
_SURE_DECIMAL_POINT = re.compile(r"^(?![+-]?[1-9]\d{0,2}\.\d{3}$).*\.\d")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}((\.\d{3})+,\d*|([ ']\d{3})+(,\d*)?)"),
}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


class Record(NamedTuple):
    """The cells of one row, and the number (from 1) of the line on which it ends."""

    line: int
    cells: list[str]


def read_lines(path: str | PathLike[str]) -> list[str]:
    """The lines of a text file. Comment lines, which start with #, are blanked."""
    text = read_text(path, "save a table as CSV")
    return ["" if _is_comment(line) else line for line in text.split("\n")]


def read_text(path: str | PathLike[str], remedy: str = "is it the right file?") -> str:
    """A file's text with Unix line ends, however it was encoded or gzipped."""
    try:
        content = as_path(path).read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        text = _decode(content)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        raise FileError(f"cannot read {path}: {reason}") from None
    if "\0" in text:
        raise FileError(f"{path} is not a text file; {remedy}")
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not re.match(r"\s*#([,;\t]|[A-Z/0]+[!?]|N/A)", line)


def _decode(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding)
    for encoding, high_bytes in (("utf-16-le", content[1:64:2]), ("utf-16-be", content[0:64:2])):
        if high_bytes.count(0) > 0.75 * len(high_bytes):
            return content.decode(encoding)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def find_delimiter(lines: list[str]) -> str:
    """The delimiter that most lines hold outside quotes; " " stands for any white space."""
    sample = [_QUOTED.sub("x", line) for line in lines[:200] if line.strip()]
    for delimiter in ";\t|,":
        holding = [line for line in sample if delimiter in line]
        # Tabs beside another delimiter are only padding.
        if delimiter == "\t" and any(re.search(r",\s*\t|\t\s*,", line) for line in holding):
            continue
        if holding and (2 * len(holding) > len(sample) or delimiter in sample[-1]):
            return delimiter
    return " "


def records(
    path: str | PathLike[str], lines: Iterable[str], delimiter: str, first_line: int = 1
) -> Iterator[Record]:
    """The rows that are not blank, with quotes and padding removed."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Record(first_line + reader.line_num - 1, cells)
    except csv.Error as error:
        line = first_line + reader.line_num - 1
        raise FileError(f"{path}, line {line}: {error}; is a quote left open?") from None


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """A point or a comma; None if these cells do not tell whether 1,234 is over a thousand."""
    has_comma = False
    for cell in cells:
        if "," in cell and _SURE_DECIMAL_COMMA.search(cell) and parse_number(cell, ",") is not None:
            return ","
        if _SURE_DECIMAL_POINT.search(cell) and parse_number(cell, ".") is not None:
            return "."
        has_comma |= "," in cell
    return "," if has_comma and delimiter == ";" else None


def parse_number(cell: str, decimal_mark: str | None) -> float | None:
    """The cell's value, NaN if it says that the value is missing, or None if it is no number."""
    if (word := _WORDS.get(cell.lower())) is not None:
        return word
    cell = cell.translate(_TYPOGRAPHY)
    if "_" in cell or (decimal_mark is None and "," in cell):
        return None
    mark = decimal_mark or "."
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d+\-{mark}]", "", cell)
    elif mark == "," and "." in cell:
        return None
    try:
        return float(cell.replace(mark, "."))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    """Whether the cell is a number, or a missing one, under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def number_fault(cell: str, decimal_mark: str | None) -> str:
    """Why `parse_number` refused this cell."""
    if not is_number(cell):
        return f"expected a number, found {cell[:40]!r}; correct it, or remove or recode the text"
    why = "does not match the file's other decimal marks" if decimal_mark else "is ambiguous"
    return f"{cell!r} {why}; write numbers with a decimal point and no thousands separator"


def protect(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet, or this reader, would evaluate."""
    is_safe = re.match(r"[^\W\d]|[(\[]", name) and not is_number(name)
    is_date = re.fullmatch(r"(?i)(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)\w*\W?\d+", name)
    return name if is_safe and not is_date and name == composed(name) else "'" + name


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") else composed(cell)


def composed(name: str) -> str:
    """One spelling for accented letters, which macOS programs may store in two parts."""
    return unicodedata.normalize("NFC", name)
