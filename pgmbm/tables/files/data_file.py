"""Data files of any format, as the user's own cells or as a table of numbers."""

import io
import re
import zipfile
from dataclasses import replace
from typing import Any

from pgmbm.io import files, limits
from pgmbm.io.archives import read_npy
from pgmbm.io.files import FilePath, plain_suffix
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError
from pgmbm.tables.cells import Cells, from_matrix
from pgmbm.tables.files import arrays
from pgmbm.tables.files.delimited import Delimited
from pgmbm.tables.frames import read_parquet
from pgmbm.tables.matrices import Table
from pgmbm.tables.read_options import ReadOptions, setting

_SUFFIXES = {
    **{f".{name}": name for name in ("csv", "tsv", "xlsx", "parquet", "npy", "npz", "mat")},
    **{".arff": "arff", ".libsvm": "libsvm", ".svm": "libsvm", ".svmlight": "libsvm"},
}
_SIGNATURES = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"MATLAB ": "mat", b"PK\x03\x04": "npz"}
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password; save it as .xlsx or CSV",
    b"\x89HDF": "an HDF5 file; save the array as .npy",
}
_TEXT_FORMATS = ("csv", "tsv", "text", "libsvm", "arff")


def read_cells(
    path: FilePath, options: ReadOptions | None = None, *, keep_blank: bool = False
) -> Cells:
    """Read a data file. `keep_blank` keeps rows whose cells are all empty, for filling in."""
    found = _read(path, options or ReadOptions(), keep_blank)
    return found.cells(keep_blank) if isinstance(found, Delimited) else found


def read_table(path: FilePath, options: ReadOptions | None = None) -> Table:
    """Read a data file that holds only numbers. An array keeps its dtype, and .npy is mapped."""
    found = _read(path, options or ReadOptions(), False)
    if isinstance(found, Delimited):
        if plain := found.plain_numbers():
            return Table(*plain)
        found = found.cells(False)
    return Table(found.numbers(), found.names)


def _read(path: FilePath, options: ReadOptions, keep_blank: bool) -> Cells | Delimited:
    """Text is returned unsplit, since a table of plain numbers has a quicker way."""
    # A pipe can be read only once, and an array on disk need not be read at all.
    start = files.read_bytes(path, 8) if as_path(path).is_file() else b""
    is_mappable = options.format in (None, "npy", "npz", "xlsx")
    is_on_disk = is_mappable and start.startswith((b"\x93NUMPY", b"PK\x03\x04"))
    content = None if is_on_disk else files.read_bytes(path)
    name = options.format or _binary_format(path, start if content is None else content, content)
    if options.key is not None and name not in ("npz", "mat", "xlsx"):
        raise FileError(f"{path} is no .npz, .mat or .xlsx file, so it has no {options.key!r}")
    if name == "npy":
        return _matrix(path, read_npy(path, content), options)
    if name == "npz":
        return _matrix(path, arrays.read_npz(path, content, options.key), options)
    content = files.read_bytes(path) if content is None else content
    limit = limits.inflation_limit(as_path(path).stat().st_size or len(content))
    if name == "idx":
        return _matrix(path, arrays.read_idx(path, content), options)
    if name == "mat":
        return _matrix(path, arrays.read_mat(path, content, options.key, limit), options)
    if name == "xlsx":
        from pgmbm.tables.files.workbook import read_xlsx

        return read_xlsx(path, content, options, keep_blank, limit)
    if name == "parquet":
        return read_parquet(path, content, options, limit)
    remedy = f"save the table as CSV, or {setting('format')} or {setting('encoding')}"
    source = files.decode(path, content, options.encoding, remedy)
    name = name or _text_format(path, source.content)
    if name == "libsvm":
        return _matrix(path, arrays.read_libsvm(path, source.content, options.n_features), options)
    if name == "arff":
        from pgmbm.tables.files.arff import read_arff

        return read_arff(path, source.content, options)
    return Delimited(path, source, replace(options, format=name))


def _binary_format(path: FilePath, start: bytes, content: bytes | None) -> str | None:
    """What the first bytes say, whatever the file is called."""
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise FileError(f"{path} is {what}")
    name = next((name for mark, name in _SIGNATURES.items() if start.startswith(mark)), None)
    if name == "npz":
        file = path if content is None else io.BytesIO(content)
        with limits.parsing(path, "an archive"), zipfile.ZipFile(file) as archive:
            return "xlsx" if "[Content_Types].xml" in archive.namelist() else "npz"
    if name in ("parquet", "mat") and b"\0" not in start[:4096]:
        return None  # a column called PAR1, or a title about MATLAB
    return "idx" if arrays.is_idx(start) else name


def _text_format(path: FilePath, content: str) -> str:
    named = _SUFFIXES.get(plain_suffix(path))
    if named in _TEXT_FORMATS:
        return named
    lines = (line.strip() for line in content[: 2**16].split("\n"))
    head = [line for line in lines if line and line[0] not in "#%"][:20]
    if head and re.match(r"(?i)@relation\s", head[0]):
        return "arff"
    # A time of day after a number looks the same, but has two digits on either side.
    pairs = [
        re.match(r"([-+.\deE]+\s+)?(qid:\d+\s+)?(\d+:[-+.\deE]+)(\s+\d+:|\s*$|\s*#)", line)
        for line in head
    ]
    is_sparse = any(pair and not re.fullmatch(r"\d?\d:[0-5]\d", pair[3]) for pair in pairs)
    return "libsvm" if is_sparse else "text"


def _matrix(path: FilePath, values: Any, options: ReadOptions) -> Cells:
    """One example a row: a vector is a column, and images are flattened."""
    if values.dtype.kind not in "biuf" or values.ndim == 0 or 0 in values.shape:
        raise FileError(
            f"{path} holds {values.dtype} of shape {values.shape}; "
            f"expected numbers, with one example a row"
        )
    if values.ndim != 2:
        values = values.reshape(values.shape[0], -1)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return from_matrix(values, options, path=str(path))
