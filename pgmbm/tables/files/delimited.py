"""CSV, TSV and space-separated text."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from pgmbm.io import limits, spelling
from pgmbm.io.files import Text
from pgmbm.io.records import Record, find_delimiter, raw_records
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells, Dialect
from pgmbm.tables.files import grid
from pgmbm.tables.files.header import HEAD_ROWS, find_start
from pgmbm.tables.read_options import ReadOptions, setting

_MOST_RAGGED = 20
_NUMBER = r"[-+.\deE]+|(?i:nan?|true|false|\?)"
#: Rows are gathered in small blocks, since many live lists slow the garbage collector.
_BLOCK_CELLS = 2**13
#: Rows of a wide table are judged until they hold this many cells.
_HEAD_CELLS = 2**19


class Delimited:
    """A file whose delimiter, titles and header have been found."""

    def __init__(self, path: object, source: Text, options: ReadOptions) -> None:
        self.path, self.source, self.options = path, source, options
        self.lines = source.content.split("\n")
        first = min(options.skip_rows or 0, len(self.lines))
        delimiter = options.delimiter
        if stated := re.match(r'(?i)"?sep=(.)"?[,;\t ]*$', self.lines[0]):
            delimiter, first = delimiter or stated[1].strip('"') or None, max(first, 1)
        self.delimiter = delimiter or self._find_delimiter(first)
        if self.delimiter == " ":
            self.lines = ["" if re.match(r"\s*#(?!N/A)", line) else line for line in self.lines]
        opening = rf'(^|[\n{re.escape(self.delimiter)}]) +"'
        self.is_padded = ' "' in source.content and bool(
            re.search(opening, source.content[: 2**20])
        )
        head = self._head(first)
        prose = {  # a space follows each delimiter, as in a sentence
            n
            for n, cells in head
            if self.lines[n - 1].count(self.delimiter + " ") == len(cells) - 1
        }
        self.start = find_start(path, head, options, self.delimiter == " ", prose)
        #: How many lines stand above the table.
        self.above = max((row.line for row in self._above(first)), default=first)
        while not self.lines[self.above].strip():
            self.above += 1
        self.width = len(self.start.row.cells) + self.start.lacks_corner

    @property
    def names(self) -> list[str] | None:
        """The header's cells, before any is left out."""
        if not self.start.is_header:
            return None
        return [grid.column_name(cell, i == 0) for i, cell in enumerate(self.start.row.cells)]

    def cells(self, keep_blank: bool) -> Cells:
        """Split every line below the titles. `keep_blank` keeps rows of empty cells."""
        rows = self._records(self.above)
        header = next(rows) if self.start.is_header else None
        blocks, lines, ragged = [], list[int](), list[Record]()
        body = self._body(rows, header and header.cells, keep_blank, ragged)
        while block := list(itertools.islice(body, max(1, _BLOCK_CELLS // self.width))):
            numbers, texts = zip(*block, strict=True)
            lines += numbers
            blocks.append(self._shared(list(itertools.chain.from_iterable(texts))))
        table = np.concatenate([np.empty(0, object), *blocks]).reshape(-1, self.width)
        if header is not None and self.start.lacks_corner:
            header = Record(header.line, ["", *header.cells])
        dialect = Dialect(self.delimiter, self.source.encoding, next(self.source.line_ends(), "\n"))
        cells = grid.to_cells(self, header, table, lines, keep_blank, dialect)
        for row in ragged:  # a note below the table may be of any length
            if row.line in np.asarray(cells.origin.lines):
                raise self._misfit(row)
        return cells

    def with_edits(
        self, edits: dict[int, dict[int, str]], joined: Callable[[list[str]], str]
    ) -> list[str]:
        """The file's lines, with new cells at {line: {place: text}} and any formula made text."""
        lines = self.source.content.split("\n")
        titles = (
            [c.strip('"') for c in line.split(self.delimiter)] for line in lines[: self.above]
        )
        rows = itertools.starmap(Record, enumerate(titles, 1))
        for line, cells in itertools.chain(rows, self._records(self.above)):
            new = [cell if cell[:1] == "'" else spelling.protect_cell(cell) for cell in cells]
            if changed := edits.get(line):
                new[:0] = [""] * (self.start.lacks_corner and line == self.start.row.line)
                new += [""] * (max(changed) + 1 - len(new))
                new = [changed.get(place, cell) for place, cell in enumerate(new)]
            if new != cells:
                n_breaks = "".join(cells).count("\n")
                lines[line - 1 - n_breaks : line] = joined(new).split("\n", n_breaks)
        return lines

    def plain_numbers(self) -> tuple[Array, list[str] | None] | None:
        """The values and names by numpy's reader, if the table is nothing but plain numbers."""
        names = self.names
        if names and len(set(names) - set(grid.ROW_NAMES)) < self.width:
            return None
        options = self.options
        if options.na or options.skip_footer or options.decimal == "," or self.delimiter == ";":
            return None
        lines = self.lines[self.start.row.line if names else self.above :]
        if not any(map(str.strip, lines)):
            return None
        try:
            values = np.loadtxt(
                lines, delimiter=self.delimiter.strip(" ") or None, comments=None, ndmin=2
            )
        except ValueError:
            return None
        # A last row that sums the others is for `cells` to judge.
        sums = values[:-1].sum(axis=0)
        has_totals = np.isclose(values[-1], sums, rtol=1e-3).all(where=~np.isnan(sums))
        return None if values.shape[1] != self.width or has_totals else (values, names)

    def _find_delimiter(self, first: int) -> str:
        lines = list(itertools.islice(filter(str.strip, self.lines[first:]), HEAD_ROWS))
        # A space parts cells only where it does so in every row, and in a CSV only numbers.
        cell = r"[-+]?\d+,\d+|" + (r"[^\s,;|]+" if self.options.format == "text" else _NUMBER)
        rows = [re.split(" +", line.strip(), maxsplit=50)[:50] for line in lines[len(lines) // 2 :]]
        is_spaced = all(len(row) > 1 and all(re.fullmatch(cell, c) for c in row) for row in rows)
        candidates = "\t;|," if self.options.format == "tsv" else ",;\t|"
        found = find_delimiter(lines, candidates + " " * is_spaced)
        return ";" if found == "," and self._is_one_column(lines) else found

    def _is_one_column(self, lines: list[str]) -> bool:
        """Whether the commas are decimal marks, in a file with no cells to part."""
        decimal, (first, *rest) = self.options.decimal, map(str.strip, lines or [""])
        if not all(spelling.parse_value(line, ",") is not None for line in rest):
            return False
        is_heading = re.fullmatch(r"[^\W\d]\w*", first) is not None
        if decimal is None and is_heading and any(re.search(r",\d*[2-9]", line) for line in rest):
            raise FileError(
                f"{self.path}: {first[:40]!r} may head one column with decimal commas, or be a "
                f"title above two; {setting('decimal')} to a comma for the first, or a point"
            )
        return decimal == "," and ("," not in first or spelling.is_number(first))

    def _records(self, first: int) -> Iterator[Record]:
        lines = itertools.islice(self.lines, first, None)
        return raw_records(self.path, lines, self.delimiter, first + 1, self.is_padded)

    def _head(self, first: int) -> list[Record]:
        """The first rows that are not blank, from which titles and the header are told."""
        head: list[Record] = []
        size = 0
        for line, row in self._records(first):
            limits.check_columns(self.path, len(row))
            if any(cells := [cell.strip() for cell in row]):
                head.append(Record(line, cells))
                size += len(cells)
            if len(head) == HEAD_ROWS or (size > _HEAD_CELLS and len(head) > 3):
                break
        return head

    def _above(self, first: int) -> Iterator[Record]:
        rows = itertools.takewhile(lambda row: row.line < self.start.row.line, self._records(first))
        # Without a header, empty cells above the first value may be a row of missing values.
        return (row for row in rows if self.start.is_header or "".join(row.cells).strip())

    def _body(
        self,
        rows: Iterator[Record],
        header: list[str] | None,
        keep_blank: bool,
        ragged: list[Record],
    ) -> Iterator[Record]:
        """Rows of the table's width. Those that had another are also noted in `ragged`."""
        width, first = self.width, self.start.row.cells
        for row in rows:
            cells = row.cells
            if len(cells) == width > 1 and cells[0].strip() and cells != header:
                yield row  # nearly every row, and so it is tested first
            elif not cells[0].strip() and not "".join(cells).strip():
                if keep_blank and (len(cells) >= width > 1 or cells == [""] * width):
                    yield Record(row.line, (cells + [""] * width)[:width])
            elif len(cells) == width:
                if not self._is_aside(row, header):
                    yield row
            elif not cells[0].lstrip().startswith("#"):
                # A row may have or lack empty cells that no heading stands over.
                may_lack = header is not None and len(first) == width
                is_short = len(cells) < width and (not may_lack or any(first[len(cells) :]))
                if is_short or "".join(cells[width:]).strip():
                    ragged.append(row)
                    cells = [self.delimiter.join(cells)] if not is_short else cells
                if len(ragged) > _MOST_RAGGED:
                    raise self._misfit(ragged[0])
                yield Record(row.line, (cells + [""] * width)[:width])

    def _is_aside(self, row: Record, header: list[str] | None) -> bool:
        """Whether the row is a comment, or the header again where two files were joined."""
        if self.width == 1:
            return self.lines[row.line - 1] == row.cells[0] and row.cells[0].startswith("# ")
        if row.cells != header or self.options.header:
            return False
        return not spelling.is_value(row.cells[-1]) and row.cells[0][:1] != "'"

    def _misfit(self, row: Record) -> FileError:
        source = "the header" if self.start.is_header else f"line {self.start.row.line}"
        return FileError(
            f"{self.path}, line {row.line}: found {len(row.cells)} values, but {source} has "
            f"{self.width}; correct the line, or {setting('delimiter')} if {self.delimiter!r} is "
            f"the wrong one, or {setting('skip_footer')} if the table has ended"
        )

    def _shared(self, cells: list[str]) -> Array:
        """One object for all equal cells, which saves most of the memory."""
        distinct = dict(zip(cells, cells, strict=True))
        if "'" in "".join(distinct):
            distinct = {cell: spelling.unprotect_cell(cell) for cell in distinct}
        return np.fromiter(map(distinct.__getitem__, cells), object, len(cells))
