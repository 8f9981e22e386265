"""Numeric arrays in .npy, .npz and IDX files, whose headers are checked before they are trusted."""

import io
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import IO, Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.tables.read_options import setting
from pgmbm.ir.arguments import Array, as_path
from pgmbm.ir.errors import FileError, unknown

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SPARSE_PARTS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "coo": ("row", "col"),
}


def read_npy(path: str | PathLike[str], content: bytes | None) -> Array:
    """The array in `content`, or else the file as a memory map."""
    with limits.parsing(path, "a numpy array"), warnings.catch_warnings(action="ignore"):
        if content is not None:
            return _read_array(path, io.BytesIO(content), len(content))
        with as_path(path).open("rb") as file:
            _check_header(path, file, as_path(path).stat().st_size)
        return np.load(path, mmap_mode="r")


def _check_header(path: object, file: IO[bytes], size: int) -> None:
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise FileError(f"{path} holds pickled objects, which are never loaded; save numbers")
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > size - file.tell():
        raise FileError(
            f"{path} is truncated or damaged: it declares {dtype} of shape {shape}, "
            f"but holds {size - file.tell():,} bytes"
        )


def _read_array(path: object, file: IO[bytes], size: int) -> Array:
    _check_header(path, file, size)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


class Archive(Mapping[str, Array]):
    """The arrays of an .npz file, each read when it is asked for."""

    def __init__(self, path: object, packed: zipfile.ZipFile) -> None:
        self._path, self._packed = path, packed
        self.names = [name[:-4] for name in packed.namelist() if name.endswith(".npy")]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: str) -> Array:
        with limits.parsing(self._path, "an .npz file"), warnings.catch_warnings(action="ignore"):
            entry = self._packed.getinfo(f"{name}.npy")
            with self._packed.open(entry) as file:
                return _read_array(self._path, file, entry.file_size)


@contextmanager
def open_archive(path: str | PathLike[str], content: bytes | None = None) -> Iterator[Archive]:
    try:
        file = as_path(path).open("rb") if content is None else io.BytesIO(content)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    with file:
        limit = limits.inflation_limit(
            file.seek(0, io.SEEK_END) if content is None else _stored(path)
        )
        with checked_zip(path, file, limit, "an .npz file") as packed:
            yield Archive(path, packed)


def _stored(path: str | PathLike[str]) -> int:
    """The size on disk, so that an archive inside a gzip file does not inflate twice."""
    return as_path(path).stat().st_size


def checked_zip(path: object, file: IO[bytes], limit: int, what: str) -> zipfile.ZipFile:
    """An archive that unpacks to at most `limit` bytes. zipfile holds it to the sizes it states."""
    with limits.parsing(path, what):
        packed = zipfile.ZipFile(file)
        entries = packed.infolist()
        if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
            raise ValueError("an entry is packed by another method than deflate")
    limits.check_inflation(path, sum(entry.file_size for entry in entries), limit)
    return packed


def read_npz(path: str | PathLike[str], content: bytes | None, key: str | None) -> Any:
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
