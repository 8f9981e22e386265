"""One source of a spec: its rows loaded, scaled and binarized."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import chunks, require_room
from pgmbm.spec.data_schema import Source
from pgmbm.tables import matrices
from pgmbm.tables.cells import Cells, as_cells
from pgmbm.tables.datasets import DATASETS, load_dataset
from pgmbm.tables.encoding.rows import read_for
from pgmbm.tables.encoding.table import (
    Encoding,
)
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.matrices import Table, take_rows

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Rows:
    #: The values of the observed units. With an encoding, it is `Encoded`.
    table: Table
    source: Source
    weights: Array | None = None
    encoding: Encoding | None = None

    def fixed(self, rng: np.random.Generator) -> Table:
        """With `binarize: sample` carried out once, for uses that cannot draw afresh."""
        if self.source.binarize != "sample":
            return self.table
        low = -1 if self.source.spins else 0

        def draw(values: Array) -> Array:
            return np.where(rng.uniform(low, 1, values.shape) < values, 1, low).astype(np.int8)

        return replace(self.table, values=_with_values(self.table.values, draw))


def load_cells(
    source: Source, split: str, encoding: Encoding | None = None, *, converts: bool = True
) -> Cells:
    """A source's rows as the user wrote them, unless it is to be scaled or binarized."""
    if converts and (source.dataset or source.gray_levels or source.binarize or source.spins):
        return as_cells(load_source(source, split).table)
    if source.dataset is not None:
        return as_cells(_loaded(source, split))
    cells = read_for(encoding, str(source.path), source.reading())
    return cells if source.rows is None else cells.take(_range(source.rows, len(cells)))


def load_source(source: Source, split: str) -> Rows:
    return Rows(converted(_loaded(source, split), source), source)


def _loaded(source: Source, split: str) -> Table:
    if source.dataset is None:
        table = read_table(str(source.path), source.reading())
    else:
        table = Table(load_dataset(source.dataset, source.split or split, **source.options))
    return table if source.rows is None else take_rows(table, _range(source.rows, len(table)))


def _range(rows: tuple[int, int], count: int) -> slice:
    if not rows[0] < rows[1] <= count:
        raise InvalidValueError(f"rows {rows[0]} to {rows[1]} are not among its {count}")
    return slice(*rows)


def converted(table: Table, source: Source) -> Table:
    levels = source.gray_levels or (source.dataset and DATASETS[source.dataset].gray_levels)
    if levels in (None, 1) and not (source.binarize or source.spins):
        return table
    whole: Any = table.values
    if source.spins and not isinstance(whole, np.ndarray):
        require_room("spins: true", whole.shape, 4 + whole.dtype.itemsize, "use binary units")
        whole = whole.toarray()  # no spin is zero

    def scaled(values: Array) -> Array:
        return values if levels in (None, 1) else np.divide(values, levels, dtype=np.float32)

    def convert(values: Array) -> Array:
        values = scaled(values)
        if source.binarize == "threshold":
            values = (values >= 0.5).view(np.uint8)
        return 2 * values.astype(np.float32) - 1 if source.spins else values

    if source.binarize or source.spins:
        _require_means(map(scaled, chunks(_stored(whole))), may_lack=not source.binarize)
    if levels in (None, 1) and source.binarize == "sample" and not source.spins:
        return table
    return replace(table, values=_with_values(whole, convert))


def _require_means(parts: Iterable[Array], *, may_lack: bool) -> None:
    low, high, is_lacking = 1.0, 0.0, False
    for part in parts:
        low = min(low, np.fmin.reduce(part, None, initial=1))
        high = max(high, np.fmax.reduce(part, None, initial=0))
        is_lacking |= bool(np.isnan(part.min(initial=0)))
    if low < 0 or high > 1:
        raise InvalidValueError(
            f"binarize and spins need values from 0 to 1, not {low:g} to {high:g}; set gray_levels"
        )
    if is_lacking and not may_lack:
        raise InvalidValueError("binarize cannot take missing values")


def _stored(matrix: Any) -> Array:
    """An array itself, or a sparse matrix's entries as a column."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.data[:, None]


def _with_values(matrix: Any, function: Callable[[Array], Array]) -> Any:
    values = matrices.converted(_stored(matrix), function)
    if isinstance(matrix, np.ndarray):
        return values
    return type(matrix)((values.ravel(), matrix.indices, matrix.indptr), shape=matrix.shape)
