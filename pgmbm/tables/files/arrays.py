"""The matrix of data in an .npz or IDX file, dense or sparse."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.archives import Archive, open_archive
from pgmbm.io.text import FilePath
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, unknown
from pgmbm.tables.read_options import setting

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SPARSE_PARTS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "coo": ("row", "col"),
}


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
