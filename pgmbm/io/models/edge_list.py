"""Edge lists: on each line two labels and perhaps a weight."""

import math
import re

import numpy as np

from pgmbm.io import files, spelling
from pgmbm.io.files import FilePath
from pgmbm.io.records import Record, find_delimiter, records
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, unknown
from pgmbm.ir.units import Units

_WEIGHT = re.compile(r"'weight': (?:np\.\w+\()?([^,)}]+)")
_HEADING = re.compile(
    r"(?i)(source|src|target|dst|from|to|node|unit|vertex|label)[\W_]?\w?|[abijuv]"
)


def read_edges(path: FilePath, units: Units) -> tuple[Array, list[float | None]]:
    """(n, 2) indices of units, and n weights, None where a line gives none."""
    content = spelling.composed(files.read_text(path, "save the edges as CSV"))
    lines = list(map(_with_plain_weight, content.split("\n")))
    delimiter = find_delimiter((line for line in lines if line[:1] != "#"), "\t;,| ")
    index = {spelling.composed(str(label)): i for i, label in enumerate(units.labels)}
    # Of the labels 1 and "1", text names the string.
    index |= {label: i for i, label in enumerate(units.labels) if isinstance(label, str)}
    rows = _edge_rows(path, list(records(path, lines, delimiter)), index)
    mark = spelling.find_decimal_mark([[cell for row in rows for cell in row.cells[2:]]], delimiter)
    ends, weights = [], []
    for line, cells in rows:
        place = f"{path}, line {line}"
        if len(cells) < 2 or any(cells[3:]):
            raise FileError(f"{place}: expected two labels and perhaps a weight, found {cells[:6]}")
        for cell in cells[:2]:
            if cell not in index:
                raise FileError(f"{place}: {unknown('unit', cell, units.labels[:10_000])}")
            ends.append(index[cell])
        cell = cells[2] if len(cells) > 2 else ""
        if (weight := spelling.parse_value(cell, mark)) is None:
            expected = "a weight, with one decimal mark throughout and no thousands separator"
            raise FileError(f"{place}: expected {expected}, found {cell[:40]!r}")
        if cell and not math.isfinite(weight):
            raise FileError(f"{place}: a weight must be finite or left empty, not {cell!r}")
        weights.append(weight if cell else None)
    return np.array(ends, np.int64).reshape(-1, 2), weights


def _with_plain_weight(line: str) -> str:
    """networkx.write_edgelist ends a line with a dictionary of attributes."""
    ends, brace, attributes = line.partition("{")
    if not brace or not attributes.rstrip().endswith("}"):
        return line
    weight = _WEIGHT.search(attributes)
    return ends + (weight[1] if weight else "")


def _edge_rows(path: FilePath, rows: list[Record], index: dict[str, int]) -> list[Record]:
    """The rows after any titles and header, with their cells as (first, second, weight)."""
    start = 0
    while start < len(rows) and _is_heading(rows[start].cells, index):
        start += 1
    if start == len(rows):
        raise FileError(f"{path} has no edges between units of the model")
    names = [cell.lower() for cell in rows[start - 1].cells] if start else []
    named = [names.index(name) for name in ("source", "target", "weight") if name in names]
    if "source" not in names or "target" not in names:
        return rows[start:]
    # An unknown further column may be the weight under another name, so it is not dropped.
    if len(named) == 2:
        named += [i for i, name in enumerate(names) if name and i not in named]
    return [
        Record(line, [cells[i] for i in named if i < len(cells)]) for line, cells in rows[start:]
    ]


def _is_heading(cells: list[str], index: dict[str, int]) -> bool:
    """Whether a row is a title or header, and not an edge with misspelt labels."""
    filled = [cell for cell in cells if cell]
    if len(filled) > 3 and not all(cell in index for cell in cells[:2]):
        return not spelling.is_value(filled[2]) or not any(cell in index for cell in cells[:2])
    if any(cell in index for cell in filled):
        return False
    if len(filled) == 2:
        return all(map(_HEADING.fullmatch, filled))
    return not spelling.is_value(filled[-1])
