"""Finding the header and the numbers in a CSV, TSV or space-separated file."""

import itertools
from collections import Counter
from os import PathLike

import numpy as np

from pgmbm.io import text
from pgmbm.io.text import Record
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, warn

_HEAD_ROWS = 50
_BLOCK_CELLS = 2**18


def read_delimited(path: str | PathLike[str]) -> tuple[Array, list[str] | None]:
    """The (rows, columns) float64 values, and the header if there is one."""
    lines = text.read_lines(path)
    delimiter = text.find_delimiter(lines)
    head = list(itertools.islice(text.records(path, lines, delimiter), _HEAD_ROWS))
    header, first = _find_header(path, head, delimiter)
    names = header.cells if header else None
    width = len(names or first.cells)
    # pandas and R write row names under an empty heading.
    skip = int(names is not None and names[0] == "")
    while width > 1 and _is_padding(width - 1, names, head, first.line):
        width -= 1
    body = _Body(path, lines, first.line, delimiter, range(skip, width), names)
    values = body.read()
    if names is not None:
        return values, [text.unprotect(name) for name in names[skip:width]]
    if _numbers_its_columns(values):
        warn(f"{path}, line {first.line}: read 0, 1, 2, ... as the header, not as data")
        return values[1:], [str(column) for column in range(width)]
    return values, None


def _is_text(cells: list[str]) -> bool:
    """Whether a row is words. One word among numbers is more likely a slip in the data."""
    filled = [cell for cell in cells if cell]
    words = sum(not text.is_number(cell) for cell in filled)
    return 2 * words > len(filled)


def _find_header(
    path: str | PathLike[str], head: list[Record], delimiter: str
) -> tuple[Record | None, Record]:
    """The header, if any, and the first row of data. Titles may come before them."""
    if not head:
        raise FileError(f"{path} is empty")
    widths = Counter(len(row.cells) for row in reversed(head))
    width = widths.most_common(1)[0][0]
    filled = max(sum(map(bool, row.cells)) for row in head if len(row.cells) == width)
    header = None
    for row, following in itertools.zip_longest(head, head[1:]):
        cells = row.cells
        count = sum(map(bool, cells))
        stands_apart = following is not None and following.line > row.line + 1
        is_title = not text.is_number(cells[0]) and count < filled - 1 + (filled < 3)
        is_indexed = cells[0] == "" and cells[1:] == [str(i) for i in range(len(cells) - 1)]
        is_indexed &= following is not None and following.cells[0] == "0" and len(cells) > 3
        if header is not None or not (_is_text(cells) or is_title or is_indexed):
            return header, row
        if following is not None and _is_text(following.cells):
            if stands_apart or count < sum(map(bool, following.cells)) or len(cells) != width:
                continue
            header = row
        elif count > 1 or filled == 1:
            is_prose = (delimiter == " " or stands_apart) and len(cells) != width
            header = None if is_prose else row
    raise FileError(f"{path} has no rows of numbers")


def _is_padding(column: int, names: list[str] | None, head: list[Record], start: int) -> bool:
    """Whether a last column comes only from a delimiter at the end of each line."""
    if names is not None:
        return names[column] == ""
    return not any(any(row.cells[column:]) for row in head if row.line >= start)


def _numbers_its_columns(values: Array) -> bool:
    """Whether the first row is 0, 1, 2, ... and looks like no other: pandas' default header."""
    n_rows, width = values.shape
    if width < 3 or n_rows < 3 or (values[0] != np.arange(width)).any():
        return False
    last = values[1:, -1]
    return bool((last <= 1).all() or (last != np.rint(last)).any())


class _Body:
    """The rows of numbers, read in blocks: by numpy where they are plain, else cell by cell."""

    def __init__(
        self,
        path: str | PathLike[str],
        lines: list[str],
        first_line: int,
        delimiter: str,
        columns: range,
        names: list[str] | None,
    ) -> None:
        self.path, self.lines, self.first_line = path, lines, first_line
        self.delimiter, self.columns, self.names = delimiter, columns, names

    def read(self) -> Array:
        step = max(1, _BLOCK_CELLS // self.columns.stop)
        mark = self._decimal_mark()
        values = np.empty((len(self.lines) - self.first_line + 1, len(self.columns)))
        count = 0
        for start in range(self.first_line - 1, len(self.lines), step):
            lines = self.lines[start : start + step]
            block = None if mark == "," else self._plain(lines)
            if block is None:
                rows = text.records(self.path, lines, self.delimiter, start + 1)
                block = np.reshape([self._parse(row, mark) for row in rows], (-1, values.shape[1]))
            values[count : count + len(block)] = block
            count += len(block)
        return values[:count]

    def _decimal_mark(self) -> str | None:
        lines = self.lines[self.first_line - 1 :]
        sign = '"' if self.delimiter == "," else ","
        if not any(sign in line for line in lines):
            return "."
        rows = text.records(self.path, lines, self.delimiter, self.first_line)
        return text.find_decimal_mark((cell for row in rows for cell in row.cells), self.delimiter)

    def _plain(self, lines: list[str]) -> Array | None:
        if not any(map(str.strip, lines)):
            return None
        try:
            block = np.loadtxt(
                lines, delimiter=self.delimiter.strip(" ") or None, comments=None, ndmin=2
            )
        except ValueError:
            return None
        return block[:, self.columns.start :] if block.shape[1] == self.columns.stop else None

    def _parse(self, row: Record, mark: str | None) -> list[float | None]:
        place, width = f"{self.path}, line {row.line}", self.columns.stop
        if len(row.cells) < width or any(row.cells[width:]):
            source = "the header" if self.names else f"line {self.first_line}"
            raise FileError(f"{place}: found {len(row.cells)} values, but {source} has {width}")
        values = [text.parse_number(row.cells[column], mark) for column in self.columns]
        if None in values:
            column = self.columns[values.index(None)]
            name = repr(self.names[column]) if self.names else column + 1
            raise FileError(f"{place}, column {name}: {text.number_fault(row.cells[column], mark)}")
        return values
