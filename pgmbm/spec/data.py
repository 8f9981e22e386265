"""A spec's `data` section: each source loaded and binarized, then split, weighted and encoded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import folded
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import chunks, require_room, row_chunks
from pgmbm.spec.parse import Parsed
from pgmbm.spec.schema import CrossValidation, Data, Source, Validation
from pgmbm.tables import matrices
from pgmbm.tables.cells import Cells, as_cells
from pgmbm.tables.datasets import DATASETS, load_dataset
from pgmbm.tables.encoding.rows import encode, holds_bits, read_for
from pgmbm.tables.encoding.table import (
    GROUPS,
    WEIGHTS,
    Encoding,
    infer_encoding,
    position_of,
    warn_of_guesses,
)
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.matrices import Table, take_rows
from pgmbm.tables.models import load

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Rows:
    #: The values of the observed units. With an encoding, it is `Encoded`.
    table: Table
    source: Source
    weights: Array | None = None
    encoding: Encoding | None = None
    #: Each row's place in its source, from 1; None if no row was taken out.
    numbers: Array | None = None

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
    is_converted = source.gray_levels or source.binarize or source.spins or source.one_hot
    if converts and (source.dataset or is_converted):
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
    if source.one_hot is not None:
        return Table(_state_numbers(table.values, source.one_hot))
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
        elif source.binarize == "positive":
            is_missing, values = np.isnan(values), (values > 0).view(np.uint8)
            values = np.where(is_missing, np.float32("nan"), values) if has_gaps else values
        return 2 * values.astype(np.float32) - 1 if source.spins else values

    if source.binarize == "positive":
        has_gaps = any(np.isnan(part.min(initial=0)) for part in chunks(_stored(whole)))
    elif source.binarize or source.spins:
        _require_means(map(scaled, chunks(_stored(whole))), may_lack=not source.binarize)
    if levels in (None, 1) and source.binarize == "sample" and not source.spins:
        return table
    return replace(table, values=_with_values(whole, convert))


def _state_numbers(bits: Any, widths: int | list[int]) -> Array:
    """The place of the 1 in each run, or its width if it has none.

    No two rows get the same numbers, so a likelihood of these is one of the bits.
    """
    widths = [widths] * (bits.shape[1] // widths) if isinstance(widths, int) else widths
    if sum(widths) != bits.shape[1]:
        raise InvalidValueError(f"one_hot covers {sum(widths)} columns of {bits.shape[1]}")
    found = np.empty((bits.shape[0], len(widths)), np.min_scalar_type(max(widths)))
    for some in row_chunks(*bits.shape):
        part = bits[some] if isinstance(bits, np.ndarray) else bits[some].toarray()
        for number, run in enumerate(np.split(part, np.cumsum(widths)[:-1], axis=1)):
            counts = np.count_nonzero(run, axis=1)
            if (is_wrong := (counts > 1) | (run.sum(axis=1) != counts)).any():
                first = sum(widths[:number])
                raise InvalidValueError(
                    f"row {some.start + is_wrong.argmax()}: one_hot needs 0s and at most one 1 in "
                    f"columns {first} to {first + widths[number] - 1}"
                )
            found[some, number] = np.where(counts, run.argmax(axis=1), widths[number])
    return found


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


def in_fold(plan: CrossValidation, n_rows: int) -> Array:
    """Files are often sorted, so deal at random."""
    if n_rows < plan.folds:
        raise InvalidValueError(f"{n_rows} rows cannot make {plan.folds} folds")
    return np.random.default_rng(plan.seed).permutation(n_rows) % plan.folds == plan.fold


def in_share(plan: Validation, n_rows: int, groups: Array | None) -> Array:
    """Whole groups, blocks or rows, drawn until they come nearest to the share; never all."""
    what = "rows"
    if groups is not None:
        groups, what = np.unique(groups, return_inverse=True)[1], f"groups in {plan.group!r}"
    elif plan.blocks is not None:
        groups = np.arange(n_rows) * min(plan.blocks, n_rows) // n_rows
    else:
        groups = np.arange(n_rows)
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise InvalidValueError(f"holding some out needs two or more {what}, not {len(sizes)}")
    order = np.random.default_rng(plan.seed).permutation(len(sizes))
    # A group that is most of the data would leave little to train on, so it is drawn last.
    order = order[np.argsort(sizes[order] > max(plan.share, 0.5) * n_rows, kind="stable")]
    wanted = min(plan.share * n_rows, plan.max_rows or n_rows)
    count = 1 + np.abs(sizes[order].cumsum()[:-1] - wanted).argmin()
    return np.isin(groups, order[:count])


@dataclass(frozen=True)
class _Part:
    """Rows on their way to becoming `Rows`."""

    content: Table | Cells
    source: Source
    weights: Array | None = None
    groups: Array | None = None
    numbers: Array | None = None

    def take(self, rows: Array) -> "_Part":
        content = self.content
        numbers = (np.arange(1, len(content) + 1) if self.numbers is None else self.numbers)[rows]
        content = content.take(rows) if isinstance(content, Cells) else take_rows(content, rows)
        weights, groups = (None if x is None else x[rows] for x in (self.weights, self.groups))
        return _Part(content, self.source, weights, groups, numbers)

    def split(self, is_held: Array) -> tuple["_Part", "_Part"]:
        return self.take(np.flatnonzero(~is_held)), self.take(np.flatnonzero(is_held))


def load_data(parsed: Parsed, tables: dict[str, Cells] | None = None) -> dict[str, Rows]:
    """An encoding is made from the training file, without a cross-validation's fold.

    `tables` holds the cells of splits that need no reading, and gains those that are read.
    """
    tables = {} if tables is None else tables
    data, section = parsed.spec.data, parsed.spec.model
    sources = {split: source for split in SPLITS if (source := getattr(data, split)) is not None}
    with parsed.at("model"):
        saved = load(section.path) if section.path is not None and sources else None
    encoding = saved.encoding if saved else None
    infers = any(group.type == "columns" for group in section.units.values())
    if data.types and not infers:
        with parsed.at("data", "types"):
            raise InvalidValueError("types needs a group of units with type: columns")
    shared: dict[str, Any] = {"na": encoding and encoding.na}
    parts: dict[str, _Part] = {}
    for split, source in sources.items():
        if source.path is not None:
            source = source.model_copy(update=shared | source.reading().given())
        with parsed.at("data", split):
            parts[split] = _read(source, split, data, encoding, tables, infers=infers)
        if len(parts) > 1:
            continue
        # A later LIBSVM file need not mention the last features.
        content = parts[split].content
        width = (content if isinstance(content, Cells) else content.values).shape[1]
        shared = {"na": source.na, "n_features": None if _uses(data) else width - 1 or None}
        if (folds := data.cross_validation) is not None:
            with parsed.at("data", "cross_validation"):
                parts[split], parts[folds.held_out] = parts[split].split(
                    in_fold(folds, len(content))
                )
        if infers:
            with parsed.at("data", *["types"] * bool(data.types)):
                encoding = _inferred(parts[split], data)
    for split, part in parts.items():
        if isinstance(cells := part.content, Cells):
            with parsed.at("data", split if split in sources else "cross_validation"):
                if encoding is None:
                    table = Table(cells.numbers())
                else:
                    table = encode(encoding, saved.units if saved else encoding.units(), cells)
            parts[split] = replace(part, content=table)
    if (plan := data.validation) is not None:
        with parsed.at("data", "validation"):
            train = parts["train"]
            is_held = in_share(plan, len(train.content), train.groups)
            parts["train"], parts["valid"] = train.split(is_held)
    return {
        split: Rows(done.content, done.source, done.weights, encoding, done.numbers)
        for split in SPLITS
        if (done := parts.get(split)) and isinstance(done.content, Table)
    }


def _uses(data: Data) -> dict[Any, str]:
    """The columns that describe rows, and are no units."""
    group = data.validation and data.validation.group
    uses = {group: GROUPS, data.weight: WEIGHTS}
    return {name: use for name, use in uses.items() if name is not None}


def _inferred(part: _Part, data: Data) -> Encoding | None:
    """None for an array of bits, whose columns have neither names nor labels to keep."""
    cells = part.content
    assert isinstance(cells, Cells)
    is_bare = cells.names is None and not (data.types or _uses(data) or part.source.na)
    if is_bare and holds_bits(cells.matrix):
        return None
    encoding = infer_encoding(cells, data.types, part.source.na, _uses(data))
    warn_of_guesses(encoding)
    return encoding


def _read(
    source: Source,
    split: str,
    data: Data,
    encoding: Encoding | None,
    tables: dict[str, Cells],
    *,
    infers: bool,
) -> _Part:
    keeps_cells = infers or encoding is not None
    if not (keeps_cells or _uses(data) or split in tables):
        return _Part(load_source(source, split).table, source)
    if keeps_cells and source.binarize == "sample":
        raise InvalidValueError("binarize: sample draws afresh, so it needs units of a fixed type")
    cells = tables.get(split) or load_cells(source, split, encoding, converts=keeps_cells)
    tables[split] = cells
    weights = groups = None
    if split == "train" and data.weight is not None:
        weights = _weights(cells, data.weight)
    if split == "train" and data.validation and data.validation.group is not None:
        groups = _groups(cells, data.validation.group)
    content: Table | Cells = cells
    if not keeps_cells:
        content = converted(_without(cells, _uses(data), strict=split == "train"), source)
    part = _Part(content, source, weights, groups)
    return part if weights is None or weights.all() else part.take(np.flatnonzero(weights))


def _weights(cells: Cells, name: Any) -> Array:
    column = cells.column(position_of(name, cells))
    weights = column.numbers()
    if (is_wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = int(is_wrong.argmax())
        found = "it is missing" if column.missing[row] else f"not {weights[row]:g}"
        raise InvalidValueError(f"{column.place(row)}: a weight is a number from 0 up; {found}")
    if not weights.any():
        raise InvalidValueError(f"the weights in {name!r} are all zero")
    return weights


def _groups(cells: Cells, name: Any) -> Array:
    """Case and spaces part no group, since that could leak one. Blank cells are one group."""
    column = cells.column(position_of(name, cells))
    if column.is_numeric:
        return np.nan_to_num(column.numbers(), nan=np.inf)
    return np.array([*map(folded, column.levels), ""])[column.codes]


def _without(cells: Cells, names: Any, *, strict: bool) -> Table:
    """Only the training rows must have these columns."""
    present = [n for n in names if strict or cells.names is None or cells.find(str(n)) is not None]
    dropped = {position_of(name, cells) for name in present}
    kept = np.delete(np.arange(cells.shape[1]), list(dropped))
    if not len(kept):
        raise InvalidValueError("the data has no columns besides its weights and groups")
    header = cells.names and [cells.names[position] for position in kept]
    if cells.matrix is not None:
        return Table(cells.matrix[:, kept], header)
    return Table(np.column_stack([cells.column(i).numbers() for i in kept.tolist()]), header)
