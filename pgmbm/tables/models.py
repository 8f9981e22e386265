"""Making and loading a model together with the encoding of its table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.io.files import FilePath
from pgmbm.io.models import formats
from pgmbm.ir.arguments import mapping, whole
from pgmbm.ir.data import as_frame
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, Notes, assemble
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.tables.cells import as_cells
from pgmbm.tables.encoding.rows import named_after
from pgmbm.tables.encoding.table import Encoding, infer_encoding, warn_of_guesses
from pgmbm.tables.read_options import ReadOptions


def from_columns(
    data: Any,
    n_hidden: int = 0,
    *,
    types: Mapping[Any, str] | None = None,
    na: Sequence[Any] | None = None,
) -> Model:
    """Make a model with a visible unit for each usable column of a table.

    The model has biases only; passes add the rest. It keeps the table's `encoding`, so that its
    queries take and give the table's own labels and scales. See docs/columns.md.

    Parameters
    ----------
    data : table of shape (rows, columns)
        A data frame (pandas, polars or pyarrow), a mapping of columns, records, an array or a
        sparse matrix.
    n_hidden : int
        The number of binary hidden units.
    types : mapping, optional
        {column: type}, to overrule a guess. A type is "binary", "spin", "categorical", "code",
        "count", "binned", "gaussian", "positive", "ordered", "date", "scale" or "ignore".
    na : sequence, optional
        The spellings of a missing value, such as ``[-999, "refused"]``.

    Returns
    -------
    Model
        The columns are the group "v", labelled by their names. The hidden units are "h".

    Warns
    -----
    PgmbmWarning
        If a column is left out unasked, as identifiers, dates and free text are.

    Examples
    --------
    >>> import pgmbm
    >>> table = {"smoker": ["yes", "no", "no", "no"], "diet": ["fish", "meat", "vegan", "meat"]}
    >>> print(pgmbm.from_columns(table).encoding)
    smoker  binary       'no', 'yes'
    diet    categorical  'fish', 'meat', 'vegan'
    """
    options, data = ReadOptions(na=na), as_frame(data)
    encoding = infer_encoding(as_cells(data, options), mapping("types", types), options.na)
    warn_of_guesses(encoding)
    units = encoding.units("v")
    if whole("n_hidden", n_hidden, minimum=0):
        units = Units.concatenate([units, Units.uniform(Group("h"), Unit(role="hidden"), n_hidden)])
    require_distinct(units)
    biases = Factors.of(np.arange(units.n_slots)[:, None], 0.0)
    return named_after(assemble(units, [biases], notes=Notes(encoding=encoding)), data)


def require_distinct(units: Units) -> None:
    columns = set(units.take(units.observed).labels)
    for label in columns.intersection(units.take(units.hidden).labels):
        raise InvalidValueError(f"{label!r} is both a column and a hidden unit; rename the column")


def load(path: FilePath, format: str | None = None) -> Model:
    """Read a model from a model file or a problem file. See docs/formats.md.

    Parameters
    ----------
    path : str or path
        The file, which may be packed by gzip, bzip2, xz or zstd.
    format : str, optional
        Such as "npz", "uai", "qubo", "gset" or "cnf". Without it, the extension decides, or else
        the content.

    Returns
    -------
    Model
        With the encoding of its table, if it was saved with one.

    Examples
    --------
    >>> import pathlib, tempfile, pgmbm
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.npz")
    ...     pgmbm.rbm(3, 2, rng=0).save(path)
    ...     pgmbm.load(path).n_units
    5
    """
    model = formats.read(path, format)
    if (stored := model.notes.encoding) is None:
        return model
    try:
        encoding = Encoding.from_data(stored.to_data())
        encoding.verify(model.units)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise FileError(f"{path} is damaged: {error}") from None
    return replace(model, notes=replace(model.notes, encoding=encoding))
