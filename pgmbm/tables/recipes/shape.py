"""All that a recipe may know about the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import chunks
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.recipes.pairs import strong_pairs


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
    def of(cls, data: Mapping[str, Any], encoding: Encoding | None) -> "Shape":
        """`data` holds each split's values of units. Without an encoding, those are bits."""
        values = data["train"]
        n_rows, width = values.shape
        bits = Units.uniform(Group("v"), Unit(), width)
        columns = encoding.units() if encoding else bits
        return cls(
            columns,
            {split: rows.shape[0] for split, rows in data.items()},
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


def _count_gappy(values: Any) -> int:
    if values.dtype.kind != "f":
        return 0
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        return len(np.unique(entries.row[np.isnan(entries.data)]))
    return sum(int(np.isnan(chunk).any(axis=1).sum()) for chunk in chunks(values))
