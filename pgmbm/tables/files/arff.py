"""Weka's ARFF files, with dense or sparse rows.

No library reads them whole. scipy's takes neither strings nor sparse rows. liac-arff takes neither
dates, tabs nor a comment after a row, and it rounds long whole numbers.
"""

import re
from collections.abc import Sequence
from statistics import mode
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.spelling import as_text, parse_number
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells, check_names, from_matrix
from pgmbm.tables.column import Origin
from pgmbm.tables.read_options import ReadOptions

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_WORD = re.compile(rf"""{_QUOTED}|%.*|[^\s,%'"{{}}][^\s,%{{}}]*+|[^\s,]""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
#: What a sparse row means by leaving out an attribute of each type that lists no values.
_OMITTED = {"numeric": "0", "real": "0", "integer": "0", "string": "", "date": ""}


def read_arff(path: object, content: str, options: ReadOptions) -> Cells:
    """Sparse rows stay sparse if every value is a number and every omitted one is zero."""
    lines = ([w for w in _WORD.findall(line) if w[0] != "%"] for line in content.split("\n"))
    statements = ((number, words) for number, words in enumerate(lines, 1) if words)
    names, omitted, levels = list[str](), list[str](), dict[int, list[str]]()
    for number, words in statements:
        if words[0].lower() == "@data":
            break
        if words[0].lower() != "@relation":
            name, listed = _attribute(f"{path}, line {number}", words)
            levels |= {len(names): listed} if listed else {}
            names.append(name)
            omitted.append(listed[0] if listed else _OMITTED.get(words[2].lower(), ""))
    limits.check_columns(path, len(names))
    check_names(names, str(path))
    rows, is_sparse, checked = {}, False, {(i, None) for i in range(len(names))}
    for number, words in statements:
        is_sparse |= words[0] == "{"
        rows[number] = row = _row(f"{path}, line {number}", words, len(names))
        for i, value in row.items() - checked:
            is_number = omitted[i] == "" or parse_number(str(value), ".") is not None
            if not (as_text(value) in levels[i] if i in levels else is_number):
                expected = f"one of {', '.join(levels[i][:12])}" if i in levels else "a number"
                place = f"{path}, line {number}, column {names[i]!r}"
                raise FileError(f"{place}: expected {expected}, found {str(value)[:40]!r}")
        checked.update(pair for pair in row.items() if pair[0] in levels)
    if not rows or not names:
        raise FileError(f"{path} has no @attribute lines, or no rows after @data")
    are_counts = all(re.fullmatch("0|[1-9][0-9]*", v) for own in levels.values() for v in own)
    if is_sparse and are_counts and set(omitted) == {"0"}:
        return from_matrix(_sparse(list(rows.values()), len(names)), options, names, str(path))
    if len(rows) * len(names) > len(content) + limits.MAX_UNMENTIONED:
        raise FileError(
            f"{path} omits over {limits.MAX_UNMENTIONED:,} values, the limit for sparse rows "
            f"that hold words; code each attribute as numbers, with 0 as its first value"
        )
    arrays = [np.array([r.get(i, o) for r in rows.values()], object) for i, o in enumerate(omitted)]
    origin = Origin(str(path), np.array(list(rows)), na=options.na)
    return Cells(names, arrays, origin=origin, categories=levels, is_text=True)


def _unquoted(word: str) -> str:
    if word[0] not in "'\"" or len(word) < 2:
        return word
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), word[1:-1])


def _attribute(place: str, words: list[str]) -> tuple[str, list[str]]:
    """Its name, and the values that it lists."""
    if words[0].lower() != "@attribute" or len(words) < 3:
        found = " ".join(words[:4])[:60]
        raise FileError(f"{place}: expected '@attribute NAME TYPE' or '@data', found {found!r}")
    name, kind = as_text(_unquoted(words[1])), words[2].lower()
    if kind not in _OMITTED and (kind, words[-1]) != ("{", "}"):
        expected = "numeric, string, date or {a, list}"
        raise FileError(f"{place}: the type of {name!r} must be {expected}, not {kind[:40]!r}")
    return name, [as_text(_unquoted(word)) for word in words[3:-1] if kind == "{"]


def _row(place: str, words: list[str], width: int) -> dict[int, Any]:
    """Its values by column; None is missing."""
    if len(words) > 3 and words[-3] == "{":
        raise FileError(f"{place}: the row has a weight; make the weights an attribute")
    columns: Sequence[int] = range(width)
    if words[0] == "{":
        is_closed = words[-1] == "}" and len(words) % 2 == 0
        indices, words = words[1:-1:2], words[2::2]
        if not is_closed or not all(re.fullmatch(r"[0-9]{1,18}", index) for index in indices):
            raise FileError(f"{place}: expected a sparse row such as {{0 1.5, 3 yes}}")
        if max(columns := list(map(int, indices)), default=-1) >= width:
            raise FileError(f"{place}: index {max(columns)} is beyond the {width} attributes")
        if len(set(columns)) < len(columns):
            raise FileError(f"{place}: index {mode(columns)} is given twice")
    elif len(words) != width:
        raise FileError(f"{place}: found {len(words)} values for {width} attributes")
    return {i: None if w == "?" else _unquoted(w) for i, w in zip(columns, words, strict=True)}


def _sparse(rows: list[dict[int, Any]], width: int) -> object:
    from scipy import sparse

    data = [cell and parse_number(cell, ".") for row in rows for cell in row.values()]
    places = np.array([i for row in rows for i in row], np.int64), np.cumsum([0, *map(len, rows)])
    matrix = sparse.csr_array((np.array(data, np.float64), *places), (len(rows), width))
    matrix.eliminate_zeros()
    return matrix.sorted_indices()
