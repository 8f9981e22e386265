"""Numeric matrices in MATLAB's level 5 files (`save -v6` and `-v7`).

scipy's `loadmat` is not used: it has no limit on inflation, and a damaged type code crashes it.
"""

import math
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError
from pgmbm.tables.files import arrays

_STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 12: "i8", 13: "u8"}
_STORED |= {7: "f4", 9: "f8"}
_MATRIX, _COMPRESSED = 14, 15
_SPARSE_CLASS, _NUMERIC_CLASSES = 5, range(6, 16)
_COMPLEX, _LOGICAL = 0x800, 0x200

Element = tuple[int, memoryview]


def read_mat(path: object, content: bytes, key: str | None, limit: int) -> Any:
    """The matrix `key`, or the only one, in the type in which it is stored."""
    order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(content[124:128])
    if content.startswith(b"MATLAB 7.3"):
        raise FileError(f"{path} is a MATLAB v7.3 file, which is HDF5; write it with `save -v7`")
    if order is None:
        raise FileError(f"{path} is damaged, or not a MATLAB file as `save -v7` writes it")
    found: dict[str, tuple[int, tuple[int, ...], list[Element]]] = {}
    with limits.parsing(path, "a MATLAB file"):
        for kind, data in _elements(memoryview(content)[128:], order):
            if kind == _COMPRESSED:
                inflated = limits.inflate(path, bytes(data), limit)
                limit -= len(inflated)
                kind, data = next(_elements(memoryview(inflated), order))
            if kind != _MATRIX or not data:
                continue
            parts = _elements(data, order)
            flags = int(_numbers(next(parts), order)[0])
            if flags & 0xFF in (_SPARSE_CLASS, *_NUMERIC_CLASSES) and not flags & _COMPLEX:
                shape = tuple(_numbers(next(parts), order)[:32].tolist())
                if name := bytes(next(parts)[1]).decode():
                    found[name] = flags, shape, list(islice(parts, 3))
        if not found:
            raise FileError(f"{path} holds no real matrix outside cells, structs and tables")
        return _matrix(path, *found[arrays.chosen(path, "array", list(found), key)], order)


def _elements(data: memoryview, order: str) -> Iterator[Element]:
    at = 0
    while at < len(data):
        kind, size = struct.unpack_from(order + "II", data, at)
        if kind >> 16:  # up to four bytes share the tag's eight
            yield kind & 0xFFFF, data[at + 4 : at + 4 + min(kind >> 16, 4)]
            at += 8
        elif kind == 0 or at + 8 + size > len(data):
            raise EOFError(f"an element of type {kind} declares {size:,} bytes")
        else:
            yield kind, data[at + 8 : at + 8 + size]
            at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)


def _numbers(element: Element, order: str) -> Array:
    return np.frombuffer(element[1], order + _STORED[element[0]])


def _matrix(
    path: object, flags: int, shape: tuple[int, ...], parts: list[Element], order: str
) -> Any:
    if flags & 0xFF != _SPARSE_CLASS:
        values = _numbers(parts[0], order)
        if min(shape) < 0 or math.prod(shape) != len(values):
            raise ValueError(f"it declares the shape {shape}, but holds {len(values):,} values")
        return np.ascontiguousarray(values.reshape(shape, order="F"))
    rows, starts = (_numbers(part, order).astype(np.int64) for part in parts[:2])
    rows = rows[: starts[-1]]
    values = np.ones(len(rows), np.uint8) if flags & _LOGICAL else _numbers(parts[2], order)
    values = values[: len(rows)].astype(values.dtype.newbyteorder("="))
    return arrays.sparse_matrix(path, "csc", values, rows, starts, shape)
