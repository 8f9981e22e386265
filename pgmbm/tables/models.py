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
    """A visible unit for each usable column, in the group "v", and binary hidden units, "h".

    It has biases only: passes add the rest. `types` overrules the guess at a column's type, and
    `na` lists the spellings of a missing value. See docs/columns.md.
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
    """Read a model. Without `format`, the extension decides, or else the content."""
    model = formats.read(path, format)
    if (stored := model.notes.encoding) is None:
        return model
    try:
        encoding = Encoding.from_data(stored.to_data())
        encoding.verify(model.units)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise FileError(f"{path} is damaged: {error}") from None
    return replace(model, notes=replace(model.notes, encoding=encoding))
