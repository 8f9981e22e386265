"""A spec's data: loaded, scaled and converted as its sources say."""

from dataclasses import dataclass, replace

import numpy as np

from pgmbm.io.data_file import Table, read_table
from pgmbm.io.datasets import DATASETS, load_dataset
from pgmbm.ir.energy import row_chunks
from pgmbm.ir.errors import InvalidValueError
from pgmbm.spec.data_schema import CrossValidation, Source
from pgmbm.spec.parse import Parsed

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Rows:
    table: Table
    source: Source

    def fixed(self, rng: np.random.Generator) -> Table:
        """With `binarize: sample` carried out once, for uses that cannot draw afresh."""
        if self.source.binarize != "sample":
            return self.table
        means, low = self.table.values, -1 if self.source.spins else 0
        drawn = np.empty(means.shape, np.int8)
        for rows in row_chunks(*means.shape):
            threshold = rng.uniform(low, 1, means[rows].shape)
            drawn[rows] = np.where(threshold < means[rows], 1, low)
        return replace(self.table, values=drawn)


def load_data(parsed: Parsed) -> dict[str, Rows]:
    data, found = parsed.spec.data, {}
    for split in SPLITS:
        if (source := getattr(data, split)) is not None:
            with parsed.at("data", split):
                found[split] = load_source(source, split)
    if (plan := data.cross_validation) is not None:
        with parsed.at("data", "cross_validation"):
            found["train"], found[plan.held_out] = _hold_out(found["train"], plan)
    return found


def _hold_out(rows: Rows, plan: CrossValidation) -> tuple[Rows, Rows]:
    """The rows outside the fold, and those in it. Files are often sorted, so deal at random."""
    values = rows.table.values
    if (n_rows := values.shape[0]) < plan.folds:
        raise InvalidValueError(f"{n_rows} rows cannot make {plan.folds} folds")
    is_held = np.random.default_rng(plan.seed).permutation(n_rows) % plan.folds == plan.fold
    kept, held = (replace(rows.table, values=values[mask]) for mask in (~is_held, is_held))
    return replace(rows, table=kept), replace(rows, table=held)


def load_source(source: Source, split: str) -> Rows:
    if source.dataset is None:
        table, levels = read_table(str(source.path), source.key), source.grey_levels
    else:
        table = Table(load_dataset(source.dataset, source.split or split, **source.options))
        levels = source.grey_levels or DATASETS[source.dataset].grey_levels
    values = table.values
    if source.rows is not None:
        first, stop = source.rows
        if not first < stop <= len(values):
            raise InvalidValueError(f"rows {first} to {stop} are not among its {len(values)}")
        values = values[first:stop]
    if levels not in (None, 1):
        values = np.divide(values, levels, dtype=np.float32)
    if (source.binarize or source.spins) and (values.min() < 0 or values.max() > 1):
        raise InvalidValueError(
            f"binarize and spins need values from 0 to 1, not {values.min():g} to "
            f"{values.max():g}; set grey_levels"
        )
    if source.binarize and np.isnan(values.min()):
        raise InvalidValueError("binarize cannot take missing values")
    if source.binarize == "threshold":
        values = (values >= 0.5).view(np.uint8)
    if source.spins:
        values = 2 * values.astype(np.float32) - 1
    return Rows(replace(table, values=values), source)
