"""Files that hold one matrix of numbers, dense or sparse: .npz, IDX, MATLAB and LIBSVM."""

import math
import re
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.archives import Archive, open_archive
from pgmbm.io.files import FilePath
from pgmbm.io.models.tokens import as_tokens
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, unknown
from pgmbm.tables.read_options import setting

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SPARSE_PARTS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "coo": ("row", "col"),
}

_STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 12: "i8", 13: "u8"}
_STORED |= {7: "f4", 9: "f8"}
_MATRIX, _COMPRESSED = 14, 15
_SPARSE_CLASS, _NUMERIC_CLASSES = 5, range(6, 16)
_COMPLEX, _LOGICAL = 0x800, 0x200

Element = tuple[int, memoryview]


def read_npz(path: FilePath, content: bytes | None, key: str | None) -> Any:
    """The array `key`, or the only one, or the matrix that `scipy.sparse.save_npz` wrote."""
    with open_archive(path, content) as archive:
        if not archive.names:
            raise FileError(f"{path} is an archive without arrays; unpack it first")
        if key is None and {"format", "shape", "data"} <= set(archive.names):
            return _sparse(path, archive)
        return archive[chosen(path, "array", archive.names, key)]


def chosen(path: object, what: str, names: Sequence[str], key: str | None) -> str:
    """`key` if the file holds it, or the only name if there is no key."""
    if key is None and len(names) > 1:
        shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise FileError(f"{path} holds the {what}s {shown}; {setting('key')} to name one")
    if key is not None and key not in names:
        raise FileError(f"{path}: {unknown(what, key, names)}")
    return names[0] if key is None else key


def _sparse(path: object, archive: Archive) -> Any:
    with limits.parsing(path, "a sparse matrix"):
        layout = archive["format"].astype(str).item()
        if layout not in _SPARSE_PARTS:
            raise FileError(f"{path} holds a sparse matrix as {layout[:9]!r}; save it as CSR")
        names = _SPARSE_PARTS[layout]
        first, second = archive["coords"] if "coords" in archive else (archive[n] for n in names)
        shape = tuple(archive["shape"].tolist())
        return sparse_matrix(path, layout, archive["data"], first, second, shape)


def sparse_matrix(
    path: object, layout: str, data: Array, first: Array, second: Array, shape: tuple[int, ...]
) -> Any:
    """A CSR array from parts that are checked first, since scipy's kernels trust them."""
    from scipy import sparse

    limits.check_sparse_shape(path, shape, len(data))
    if data.dtype.kind not in "biuf" or {first.dtype.kind, second.dtype.kind} - set("iu"):
        raise ValueError("its parts are not real numbers and whole positions")
    if layout == "coo":
        return sparse.coo_array((data, (first, second)), shape).tocsr()
    if (np.diff(second.astype(np.int64)) < 0).any():
        raise ValueError("its rows or columns overlap")
    matrix = (sparse.csr_array if layout == "csr" else sparse.csc_array)(
        (data, first, second), shape
    )
    matrix.check_format(full_check=True)
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    return matrix


def is_idx(start: bytes) -> bool:
    return len(start) > 3 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3] > 0


def read_idx(path: object, content: bytes) -> Array:
    """MNIST's format: two zero bytes, the type, the rank, each size, then the values."""
    if not is_idx(content) or len(content) < (start := 4 + 4 * content[3]):
        raise FileError(f"{path} is truncated or not an IDX file")
    shape = np.frombuffer(content[4:start], ">u4").tolist()
    dtype = np.dtype(_IDX_TYPES[content[2]])
    if math.prod(shape) * dtype.itemsize != len(content) - start or 0 in shape:
        raise FileError(
            f"{path} is truncated or damaged: it declares {dtype.name} of shape "
            f"{tuple(shape[:8])}, but holds {len(content) - start:,} bytes"
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape[0], -1)


def read_mat(path: object, content: bytes, key: str | None, limit: int) -> Any:
    """The matrix `key`, or the only one, in the type in which it is stored.

    It is a level 5 file, from `save -v6` or `-v7`. scipy's `loadmat` is not used: it has no limit
    on inflation, and a damaged type code crashes it.
    """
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
        return _mat_matrix(path, *found[chosen(path, "array", list(found), key)], order)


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


def _mat_matrix(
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
    return sparse_matrix(path, "csc", values, rows, starts, shape)


def read_libsvm(path: Any, content: str, n_features: int | None) -> Any:
    """A CSR array of the features and then the label. Indices start at 1, unless one is 0."""
    from scipy import sparse

    words = as_tokens(path, content).without(rb"#.*|\bqid:\S+")
    # Each colon becomes a word, so that the numbers on either side of it do too.
    tokens = type(words)(path, re.sub(rb"(?<=\S):(?=\S)", b" : ", words.text))
    if not len(tokens):
        raise FileError(f"{path} is empty")
    is_first = np.diff(tokens.lines, prepend=0) > 0
    row = np.cumsum(is_first) - 1
    colons = np.flatnonzero(tokens.words[:-1] == b":")
    tokens.require(~is_first[colons] & ~is_first[colons + 1], colons, "index:value")
    uses = np.bincount(np.concatenate([colons - 1, colons, colons + 1]), minlength=len(tokens))
    tokens.require((uses == 1) | (is_first & (uses == 0)), np.arange(len(tokens)), "index:value")
    labelled = np.flatnonzero(uses == 0)
    if len(labelled):
        firsts = np.flatnonzero(is_first)
        tokens.require(uses[firsts] == 0, firsts, "a label, as on the other lines")

    index = tokens.integers(colons - 1, "an index")
    index -= index.min(initial=1)
    width = n_features or int(index.max(initial=-1)) + 1
    if (beyond := np.flatnonzero(index >= width)).size:
        fault = f"index {tokens.word(colons[beyond[0]] - 1)} is beyond the {width} features"
        raise tokens.error(colons[beyond[0]], f"{fault}; {setting('n_features')} higher")
    shape = int(row[-1]) + 1, width + bool(len(labelled))
    limits.check_sparse_shape(path, shape, len(colons))

    given = np.concatenate([colons + 1, labelled])
    values = tokens.values[given]
    for position in given[~np.isfinite(values)]:
        if tokens.word(position).lower() != "nan":
            raise tokens.unexpected(position, "a finite number, or nan")
    columns = np.concatenate([index, np.full(len(labelled), width)])
    matrix = sparse.coo_array((values, (row[given], columns)), shape).tocsr()
    if matrix.nnz < len(given):
        keys = row[colons] * width + index
        order = np.argsort(keys, kind="stable")
        again = colons[order[1:][np.diff(keys[order]) == 0]].min() - 1
        raise tokens.error(again, f"index {tokens.word(again)} is given twice")
    matrix.eliminate_zeros()
    return matrix
