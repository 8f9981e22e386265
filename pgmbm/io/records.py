"""Lines of text as rows of delimited cells."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pgmbm.ir.errors import FileError

#: Commas that belong to a cell: in prose or a number, on a line that has another delimiter.
_OTHERWISE_PARTED = re.compile(r"(?m)^(.*[;|\t].*|(?=.*\d +-?\d)[-+\d,. ]*)$")
_INNER_COMMA = re.compile(r",(?= )|(?<=\d),(?=\d)")
_PADDING = re.compile(r"(?m)(?<=[ ,;|]) +|(?<=[,;])\t| +(?=[,;|\t]|$)|^ +")
_END = "\0"


class Record(NamedTuple):
    """The cells of one row, and the number (from 1) of the line on which it ends."""

    line: int
    cells: list[str]


def find_delimiter(lines: Iterable[str], candidates: str) -> str:
    """The candidate that parts the lines most regularly, and the first of those that tie.

    The score is CleverCSV's (van den Burg et al. 2019). " " stands for any white space.
    """
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    head = (line for line in lines if line.strip() and not line.startswith("# "))
    rows = list(itertools.islice(head, 200))
    sample = "\n".join(rows[: 5 + 2**16 // max(map(len, rows), default=1)])
    sample = _OTHERWISE_PARTED.sub(lambda line: _INNER_COMMA.sub("", line[0]), sample)
    sample = _PADDING.sub("", sample)
    # With this score for a row of one cell, a few stray marks do not split a single column.
    return max(candidates, key=lambda c: pattern_score(sample, SimpleDialect(c, '"', ""), 0.03))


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
