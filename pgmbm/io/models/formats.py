"""The table of model formats, and the guess at which one a file is in."""

import re
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pgmbm.io.files import FilePath, plain_suffix
from pgmbm.io.models import cnf, model_file, problems, uai
from pgmbm.io.models.tokens import read_tokens
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError, InvalidValueError, one_of
from pgmbm.ir.model import Model, require_model


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    read: Callable[[FilePath], Model]
    write: Callable[[Model, FilePath], None] | None = None


def _coo_of(unit_type: str) -> Format:
    read = partial(problems.read_coo, unit_type=unit_type)
    return Format((), read, partial(problems.write_coo, unit_type=unit_type))


FORMATS = {
    "npz": Format((".npz",), model_file.load, model_file.save),
    "uai": Format((".uai", ".lg"), uai.read_model, uai.write_model),
    "gset": Format((".gset",), problems.read_gset),
    "biqmac": Format((".sparse",), problems.read_biqmac),
    "qubo": Format((".qubo",), problems.read_qubo, problems.write_qubo),
    "coo": Format((".coo",), problems.read_coo, problems.write_coo),
    "coo-spin": _coo_of("spin"),
    "coo-binary": _coo_of("binary"),
    "cnf": Format((".cnf", ".dimacs"), cnf.read_cnf),
    "wcnf": Format((".wcnf",), cnf.read_wcnf),
}

#: What the first line that is no comment looks like, in each text format.
_FIRST_LINES = {
    "uai": rb"(MARKOV|BAYES)\b.*",
    "cnf": rb"p\s+cnf\b.*",
    "wcnf": rb"p\s+wcnf\b.*|h\s+-?\d.*",
    "qubo": rb"p\s+qubo\b.*",
    "gset": rb"\d+\s+\d+",
    "coo": rb"\d+\s+\d+\s+\S+",
}


def read(path: FilePath, format: str | None = None) -> Model:
    """As `pgmbm.load`, but a table's encoding stays as it was stored."""
    if format is not None:
        name = one_of("format", format, FORMATS)
    elif as_path(path).is_file() and zipfile.is_zipfile(path):  # whatever its name
        name = "npz"
    else:
        name = _by_suffix(path) or _by_content(path)
    return FORMATS[name].read(path)


def save(model: Model, path: FilePath, format: str | None = None) -> None:
    """Write a model to a file, atomically. `Model.save` does the same.

    Parameters
    ----------
    model : Model
    path : str or path
        The file to write, under exactly this name.
    format : {"npz", "uai", "qubo", "coo", "coo-spin", "coo-binary"}, optional
        By default the one that the extension names, or npz if there is no extension. Only npz keeps
        everything; the others keep every energy, or refuse.

    Examples
    --------
    >>> import tempfile
    >>> import pgmbm
    >>> model = pgmbm.rbm(3, 2, rng=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pgmbm.save(model, f"{folder}/model.npz")
    ...     pgmbm.load(f"{folder}/model.npz") == model
    True
    """
    require_model("save", model)
    write(model, path, format, otherwise="npz")


def write(
    model: Model, path: FilePath, format: str | None = None, *, otherwise: str | None = None
) -> None:
    """Write atomically, if every energy is kept: in `format`, or else by the extension.

    `otherwise` is the format for a name without an extension.
    """
    name = _to_write(path, otherwise) if format is None else one_of("format", format, FORMATS)
    writer = FORMATS[name].write if name else None
    if writer is None:
        writable = ", ".join(name for name, found in FORMATS.items() if found.write)
        fault = f"{name} files are only read" if name else "its extension names no format"
        raise InvalidValueError(f"cannot write {path}: {fault}; choose one of {writable}")
    writer(model, path)


def _to_write(path: FilePath, otherwise: str | None) -> str | None:
    suffix, name = as_path(path).suffix.lower(), _by_suffix(path)
    if name == "npz" and suffix != ".npz":  # an archive is not compressed again
        return None
    return name if suffix else otherwise


def _by_suffix(path: FilePath) -> str | None:
    suffix = plain_suffix(path)
    return next((name for name, found in FORMATS.items() if suffix in found.suffixes), None)


def _by_content(path: FilePath) -> str:
    text = read_tokens(path).text
    if problems.VARTYPE.search(text):
        return "coo"
    first = re.search(rb"(?m)^[ \t]*([^cC#\s][^#\n]*)", text)
    if first is None:
        raise FileError(f"{path}, line 1: the file is empty, or holds only comments")
    line = first[1].strip()
    if cnf.is_headless(text, line):
        return "wcnf"
    for name, pattern in _FIRST_LINES.items():
        if re.fullmatch(pattern, line, re.IGNORECASE):
            return "biqmac" if name == "gset" and problems.DIAGONAL.search(text) else name
    number = text.count(b"\n", 0, first.start()) + 1
    raise FileError(
        f"{path}, line {number}: no model format starts with "
        f"{line[:40].decode(errors='replace')!r}; give the format, one of {', '.join(FORMATS)}"
    )
