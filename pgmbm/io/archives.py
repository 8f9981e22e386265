"""numpy's files and zip archives, whose headers are checked before they are trusted."""

import io
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import numpy as np

from pgmbm.io import limits
from pgmbm.io.files import FilePath
from pgmbm.ir.arguments import Array, as_path
from pgmbm.ir.errors import FileError


def read_npy(path: FilePath, content: bytes | None) -> Array:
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
def open_archive(path: FilePath, content: bytes | None = None) -> Iterator[Archive]:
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


def _stored(path: FilePath) -> int:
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
