"""Tables of numbers in .npy, .npz and text files."""

import codecs
import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from pgmbm.io.atomic import replacing
from pgmbm.io.delimited import read_delimited
from pgmbm.io.text import protect
from pgmbm.io.tokens import plain_suffix
from pgmbm.ir.arguments import Array
from pgmbm.ir.energy import row_chunks
from pgmbm.ir.errors import FileError, InvalidValueError, unknown
from pgmbm.ir.units import Label


@dataclass(frozen=True, eq=False)
class Table:
    """(rows, columns) values and their header, if any. It serves wherever a DataFrame does."""

    values: Array
    columns: list[str] | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Array:
        return self.values[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)


def read_table(path: str | PathLike[str], key: str | None = None) -> Table:
    """Read a .npy file (memory-mapped), the array `key` of an .npz file, or delimited text."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(6) if Path(path).is_file() else b""
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    is_archive = start.startswith(b"PK\x03\x04")
    if key is not None and not is_archive:
        raise FileError(f"{path} is no .npz file, so it has no array {key!r}")
    if not is_archive and start != b"\x93NUMPY":
        return Table(*read_delimited(path))
    try:
        values = _from_archive(path, key) if is_archive else np.load(path, mmap_mode="r")
    except FileError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path} is truncated, damaged or not numeric: {error}") from None
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or values.size == 0:
        raise FileError(
            f"{path} holds {values.dtype} of shape {values.shape}; "
            f"expected numbers, with one example a row"
        )
    return Table(values[:, None] if values.ndim == 1 else values)


def _from_archive(path: str | PathLike[str], key: str | None) -> Array:
    with Path(path).open("rb") as file, np.load(file) as archive:
        names = [name[:-4] for name in archive.zip.namelist() if name.endswith(".npy")]
        if not names:
            raise FileError(f"{path} is an archive without arrays; save a spreadsheet as CSV")
        if key is None and len(names) > 1:
            raise FileError(f"{path} holds the arrays {', '.join(names)}; name one as the key")
        if key is not None and key not in names:
            raise FileError(f"{path}: {unknown('array', key, names)}")
        return archive[key or names[0]]


def write_table(
    target: str | PathLike[str] | TextIO, values: Any, labels: Sequence[Label] | None = None
) -> None:
    """Write CSV to a text stream, or a file as its name says: .npy, .npz, .tsv, .gz or CSV."""
    values = np.asarray(values)
    if values.ndim != 2 or (labels is not None and len(labels) != values.shape[1]):
        raise InvalidValueError(f"values of shape {values.shape} do not have a column per label")
    if not isinstance(target, str | PathLike):
        target.writelines(_csv_chunks(values, labels))
        return
    suffix = Path(target).suffix.lower()
    with replacing(target) as file:
        if suffix == ".npy":
            np.save(file, values, allow_pickle=False)
        elif suffix == ".npz":
            np.savez(file, data=values)
        else:
            packed = gzip.GzipFile("", "wb", fileobj=file, mtime=0) if suffix == ".gz" else None
            with packed or nullcontext(file) as stream:
                if not all(str(label).isascii() for label in labels or ()):
                    stream.write(codecs.BOM_UTF8)  # or Excel takes UTF-8 for a local code page
                delimiter = "\t" if plain_suffix(target) == ".tsv" else ","
                stream.writelines(text.encode() for text in _csv_chunks(values, labels, delimiter))


def _csv_chunks(
    values: Array, labels: Sequence[Label] | None, delimiter: str = ","
) -> Iterator[str]:
    if labels is not None:
        names = [protect(str(label)) for label in labels]
        is_plain = not re.search(r"[\s,;|]", "".join(names))
        header = io.StringIO()
        csv.writer(
            header,
            delimiter=delimiter,
            lineterminator="\n",
            quoting=csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL,
        ).writerow(names)
        yield header.getvalue()
    if values.dtype == bool:
        values = values.view(np.uint8)
    for rows in row_chunks(*values.shape):
        yield "".join(delimiter.join(map(repr, row)) + "\n" for row in values[rows].tolist())
