"""Lines of text as rows of delimited cells."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pgmbm.io.spelling import is_value
from pgmbm.ir.errors import FileError

_QUOTED = re.compile(r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"')
_END = "\0"


class Record(NamedTuple):
    """The cells of one row, and the number (from 1) of the line on which it ends."""

    line: int
    cells: list[str]


def find_delimiter(lines: Iterable[str]) -> str | None:
    """What splits most lines alike outside quotes. " " is any white space; None, one column."""
    head = itertools.islice((line for line in lines if line.strip()), 200)
    sample = _QUOTED.sub("x", "\n".join(head)).split("\n")
    sample = [line for line in sample if not line.startswith("# ")] or sample
    best, most = None, 0
    for delimiter in ";\t|,":
        # Beside another delimiter, a comma between digits is a decimal mark.
        lines = [re.sub(r"\d,\d", "0", line) for line in sample] if best else sample
        holding = [line for line in lines if delimiter in line]
        if not holding or (2 * len(holding) <= len(sample) and delimiter not in sample[-1]):
            continue
        if delimiter == "\t" and all(map(_is_padded_with_tabs, holding)):
            continue
        alike = Counter(line.count(delimiter) for line in holding).most_common(1)[0][1]
        if alike > most:
            best, most = delimiter, alike
    if best in (None, ",") and _are_spaced_numbers(sample[len(sample) // 2 :]):
        return " "
    return best


def _is_padded_with_tabs(line: str) -> bool:
    parts = re.split("[,;]", line)
    return "\t" not in "".join(map(str.strip, parts)) and len(parts) > 1


def _are_spaced_numbers(lines: list[str]) -> bool:
    rows = [line.split(None, 50)[:50] for line in lines]
    return all(
        len(row) > 1 and all(is_value(cell) and cell[-1] != "," != cell[0] for cell in row)
        for row in rows
    )


def raw_records(
    path: object, lines: Iterable[str], delimiter: str, first_line: int = 1, padded: bool = True
) -> Iterator[Record]:
    """Each row as written, less its quotes. `padded` lets spaces stand before an opening quote."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    ended = itertools.chain((line + "\n" for line in lines), [_END])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=padded or delimiter == " ")
    line = first_line - 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row != [_END]:
                    raise csv.Error("the file ends inside a cell")
                return
            line = first_line + reader.line_num - 1
            if row:
                yield Record(line, row)
    except csv.Error as error:
        remedy = "is a quote left open? If the line is a title, set `skip_rows` (--skip-rows)"
        raise FileError(f"{path}, line {line + 1}: {error}; {remedy}") from None


def records(path: object, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """The rows that are neither blank nor comments, with quotes and padding removed."""
    lines = ("" if line.lstrip().startswith("#") else line for line in lines)
    for line, row in raw_records(path, lines, delimiter):
        if any(cells := [cell.strip() for cell in row]):
            yield Record(line, cells)
