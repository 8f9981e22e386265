"""All that a recipe may know about the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import chunks
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.spec.recipes.pairs import strong_pairs
from pgmbm.spec.sources import Rows


@dataclass(frozen=True)
class Shape:
    columns: Units
    #: By split: the rows, and those of them that lack a cell.
    n_rows: Mapping[str, int]
    n_gappy: Mapping[str, int]
    #: The share of the training cells that are stored; 1 unless they are sparse.
    density: float = 1.0
    strong_pairs: Sequence[tuple[int, int]] = ()

    @classmethod
    def of(cls, data: Mapping[str, Rows]) -> "Shape":
        train = data["train"]
        values = train.table.values
        n_rows, width = values.shape
        bits = Units.uniform(Group("v"), Unit(), width)
        columns = train.encoding.units() if train.encoding else bits
        return cls(
            columns,
            {split: len(rows.table) for split, rows in data.items()},
            {split: _count_gappy(rows) for split, rows in data.items()},
            getattr(values, "nnz", n_rows * width) / (n_rows * width),
            strong_pairs(columns, values),
        )

    @property
    def n_train(self) -> int:
        return self.n_rows["train"]

    @property
    def discrete(self) -> Array:
        return np.flatnonzero(self.columns.n_states > 0)

    def named(self, chosen: Array) -> str | list[str]:
        """These columns, as a pass selects them."""
        if len(chosen) == len(self.columns):
            return "v"
        return [str(self.columns.label(index)) for index in chosen]


def typical_width(width: Array) -> float:
    """The slots of a column, where columns of many states are chosen more often."""
    return float((width**2).sum() / width.sum())


def _count_gappy(rows: Rows) -> int:
    values = rows.table.values
    if values.dtype.kind != "f":
        return 0
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        return len(np.unique(entries.row[np.isnan(entries.data)]))
    return sum(int(np.isnan(chunk).any(axis=1).sum()) for chunk in chunks(values))
