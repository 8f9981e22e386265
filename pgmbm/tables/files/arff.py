"""Weka's ARFF files, with dense or sparse rows.

No library reads them whole. scipy's takes neither strings nor sparse rows. liac-arff takes neither
dates, tabs nor a comment after a row, and it rounds long whole numbers.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from pgmbm.io import limits, spelling
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells, check_names, from_matrix
from pgmbm.tables.column import Origin
from pgmbm.tables.read_options import ReadOptions

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_WORD = re.compile(rf"""{_QUOTED}|%.*|[^\s,%'"{{}}][^\s,%{{}}]*+|[^\s,]""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NUMERIC = ("numeric", "real", "integer")

#: A line's number, and its values by column; None is missing.
Row = tuple[int, dict[int, str | None]]


class _Attribute(NamedTuple):
    name: str
    is_numeric: bool
    levels: list[str] | None

    @property
    def omitted(self) -> str:
        """What a sparse row means by leaving the attribute out."""
        return self.levels[0] if self.levels else "0" if self.is_numeric else ""


def read_arff(path: object, content: str, options: ReadOptions) -> Cells:
    """Sparse rows stay sparse if every value is a number and every omitted one is zero."""
    lines = ((n, _words(line)) for n, line in enumerate(content.split("\n"), 1) if line.strip())
    statements = ((number, words) for number, words in lines if words)
    attributes = []
    for number, words in statements:
        if words[0].lower() == "@data":
            break
        if words[0].lower() != "@relation":
            attributes.append(_attribute(f"{path}, line {number}", words))
    names = [attribute.name for attribute in attributes]
    limits.check_columns(path, len(names))
    check_names(names, str(path))
    rows, is_sparse = [], False
    for number, words in statements:
        is_sparse |= words[0] == "{"
        rows.append((number, _row(f"{path}, line {number}", words, len(names))))
    if not rows or not names:
        raise FileError(f"{path} has no @attribute lines, or no rows after @data")
    _check_values(path, attributes, rows)
    if is_sparse and all(map(_is_zero_if_omitted, attributes)):
        return from_matrix(_sparse(rows, len(names)), options, names, str(path))
    if len(rows) * len(names) > len(content) + limits.MAX_UNMENTIONED:
        raise FileError(
            f"{path} omits over {limits.MAX_UNMENTIONED:,} values, the limit for sparse rows "
            f"that hold words; code each attribute as numbers, with 0 as its first value"
        )
    arrays = [
        np.array([values.get(i, attribute.omitted) for _, values in rows], object)
        for i, attribute in enumerate(attributes)
    ]
    origin = Origin(str(path), np.array([number for number, _ in rows]), na=options.na)
    categories = {i: found.levels for i, found in enumerate(attributes) if found.levels}
    return Cells(names, arrays, origin=origin, categories=categories, is_text=True)


def _words(line: str) -> list[str]:
    return [word for word in _WORD.findall(line) if word[0] != "%"]


def _unquoted(word: str) -> str:
    if word[0] not in "'\"" or len(word) < 2:
        return word
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), word[1:-1])


def _attribute(place: str, words: list[str]) -> _Attribute:
    if words[0].lower() != "@attribute" or len(words) < 3:
        found = " ".join(words[:4])[:60]
        raise FileError(f"{place}: expected '@attribute NAME TYPE' or '@data', found {found!r}")
    name, kind = spelling.as_text(_unquoted(words[1])), words[2].lower()
    if kind == "{" and words[-1] == "}":
        return _Attribute(name, False, [spelling.as_text(_unquoted(word)) for word in words[3:-1]])
    if kind not in (*_NUMERIC, "string", "date"):
        expected = "numeric, string, date or {a, list}"
        raise FileError(f"{place}: the type of {name!r} must be {expected}, not {kind[:40]!r}")
    return _Attribute(name, kind in _NUMERIC, None)


def _row(place: str, words: list[str], width: int) -> dict[int, str | None]:
    if len(words) > 3 and words[-3] == "{":
        raise FileError(f"{place}: the row has a weight; make the weights an attribute")
    if words[0] != "{":
        if len(words) != width:
            raise FileError(f"{place}: found {len(words)} values for {width} attributes")
        columns = list(range(width))
    else:
        is_closed = words[-1] == "}" and len(words) % 2 == 0
        indices, words = words[1:-1:2], words[2::2]
        if not is_closed or not all(re.fullmatch(r"[0-9]{1,18}", index) for index in indices):
            raise FileError(f"{place}: expected a sparse row such as {{0 1.5, 3 yes}}")
        columns = list(map(int, indices))
        if columns and max(columns) >= width:
            raise FileError(f"{place}: index {max(columns)} is beyond the {width} attributes")
        if len(set(columns)) < len(columns):
            raise FileError(
                f"{place}: index {Counter(columns).most_common(1)[0][0]} is given twice"
            )
    return {
        i: None if word == "?" else _unquoted(word) for i, word in zip(columns, words, strict=True)
    }


def _check_values(path: object, attributes: list[_Attribute], rows: list[Row]) -> None:
    accepted = {(i, level) for i, found in enumerate(attributes) for level in found.levels or ()}
    for number, values in rows:
        for i, value in values.items() - accepted:
            name, is_numeric, levels = attributes[i]
            if value is None or not (is_numeric or levels):
                continue
            is_listed = (i, spelling.as_text(value)) in accepted
            if not (spelling.parse_number(value, ".") is not None if is_numeric else is_listed):
                expected = "a number" if is_numeric else f"one of {', '.join((levels or [])[:12])}"
                place = f"{path}, line {number}, column {name!r}"
                raise FileError(f"{place}: expected {expected}, found {value[:40]!r}")


def _is_zero_if_omitted(attribute: _Attribute) -> bool:
    is_counted = all(re.fullmatch(r"0|[1-9][0-9]*", level) for level in attribute.levels or ())
    return is_counted and attribute.omitted == "0"


def _sparse(rows: list[Row], width: int) -> object:
    from scipy import sparse

    starts = np.cumsum([0, *(len(values) for _, values in rows)])
    columns = np.array([i for _, values in rows for i in values], np.int64)
    cells = (cell for _, values in rows for cell in values.values())
    data = [None if cell is None else spelling.parse_number(cell, ".") for cell in cells]
    matrix = sparse.csr_array((np.array(data, np.float64), columns, starts), (len(rows), width))
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix
