"""Reading the data once, and choosing the spec that fits it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np

from pgmbm.ir.errors import PgmbmWarning, warn
from pgmbm.lower.elimination.cost import Budget
from pgmbm.spec.data import SPLITS, Rows, load_cells, load_data
from pgmbm.spec.parse import Parsed, parse
from pgmbm.tables.cells import Cells
from pgmbm.tables.encoding.rows import holds_bits
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.recipes import (
    WIDE,
    Shape,
    ordered_types,
    recipe_for,
    regressions_recipe,
    suits_regressions,
)

#: The rows that `fit` does not learn from, unless others are given.
HELD_OUT = {"share": 0.1, "max_rows": 2000}
_FEWEST_PIXELS = 14 * 14
#: Of a time limit, what an exact score may take before it is estimated instead.
_EXACT_SHARE = 0.1


@dataclass(frozen=True)
class FitPlan:
    spec: dict[str, Any]
    data: Mapping[str, Rows]

    def parsed(self, overrides: Mapping[str, Any] | None = None) -> Parsed:
        """A recipe without training has no use for its options."""
        return _parse(self.spec, overrides if "train" in self.spec else None)


class _Unwritten(Parsed):
    """A spec that the user has not seen, so that an error has no place in it to point to."""

    @contextmanager
    def at(self, *keys: Any) -> Iterator[None]:
        yield


def _parse(spec: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Parsed:
    parsed = parse(spec, overrides)
    return _Unwritten(parsed.spec, parsed.document)


def plan(
    data: Mapping[str, Any],
    machine: Mapping[str, Any],
    seconds: float | None,
    binarize: str | None,
    *,
    tables: Mapping[str, Cells] | None = None,
    has_checkpoint: bool = False,
) -> FitPlan:
    """`data` is that section of a spec, and `machine` holds its seed, backend and threads.

    `binarize` is as in a source, "never", or None to guess. `tables` take the place of splits'
    files, and are never taken for images. A checkpoint to go on from rules out a recipe that keeps
    none.
    """
    spec = {**machine, "data": dict(data), "model": {"units": {"v": {"type": "columns"}}}}
    tables = dict(tables or {})
    spec, (rows, doubts) = _read(spec, tables, binarize)
    backend, shape, recipe = machine.get("backend", "auto"), _shape(rows), None
    types, encoding = dict(data.get("types", {})), rows["train"].encoding
    if encoding and not has_checkpoint and suits_regressions(shape, encoding, seconds):
        more = ordered_types(encoding, tables["train"], types)
        other = spec | {"data": spec["data"] | {"types": types | more}}
        ordered = _load(other, tables) if more else (rows, doubts)
        if recipe := regressions_recipe(_shape(ordered[0]), seconds):
            types, (rows, doubts) = types | more, ordered
    if encoding := rows["train"].encoding:
        spec["data"]["types"] = _settled_types(encoding, types)
    for doubt in doubts:
        warn(doubt)
    recipe = recipe or recipe_for(shape, backend, seconds)
    scored = [split for split in SPLITS[1:] if split in rows]
    spec["model"]["units"] |= recipe["hidden"]
    spec |= {key: recipe[key] for key in ("passes", "train") if key in recipe}
    spec["backend"] = recipe["backend"] if backend == "auto" else backend
    if seconds is not None and "train" in recipe and recipe["train"]["method"] != "exact":
        spec["budget"] = {"seconds": min(Budget().seconds, _EXACT_SHARE * seconds)}
    spec["evaluate"] = [
        entry
        for on in scored
        for entry in (
            {"log_likelihood": {"on": on, **recipe["effort"]}},
            {"independent_log_likelihood": {"on": on}},
        )
    ]
    return FitPlan(spec, rows)


def _read(
    spec: dict[str, Any], tables: dict[str, Cells], binarize: str | None
) -> tuple[dict[str, Any], tuple[dict[str, Rows], list[str]]]:
    """The spec with any conversion of its columns to bits, and what `_load` gives for it."""
    guesses = binarize is None and not spec["data"].get("types")
    are_files = not tables
    if binarize == "positive" or (guesses and _is_wide_and_sparse(spec, tables)):
        spec = _as_bits(spec, binarize="positive")
        rows, doubts = _load(spec, tables)
        if guesses and not holds_bits(tables["train"].matrix):
            doubts.append(
                f"the {tables['train'].shape[1]:,} sparse columns are read as bits, with 1 for any "
                f"value above 0; to confirm that, or to score such rows, give --binarize positive, "
                f"or in Python the matrix `X > 0`"
            )
        return spec, (rows, doubts)
    loaded = None if binarize in ("sample", "threshold") else _load(spec, tables)
    may_be_images = loaded is None or (guesses and are_files and _has_ranges_alone(loaded[0]))
    if may_be_images and (levels := _gray_levels(spec, is_guess=loaded is not None)):
        spec, loaded = _as_bits(spec, binarize=binarize or "sample", gray_levels=levels), None
    return spec, loaded or _load(spec, {})


def _is_wide_and_sparse(spec: Mapping[str, Any], tables: dict[str, Cells]) -> bool:
    """Guessing a type for each of such columns would take time for every cell, stored or not."""
    if "train" not in tables:
        source = _parse(spec).spec.data.train
        assert source is not None
        tables["train"] = load_cells(source, "train")
    return hasattr(tables["train"].matrix, "tocsr") and tables["train"].shape[1] > WIDE


def family_spec(path: str, machine: Mapping[str, Any], potts: Mapping[str, Any]) -> Parsed:
    """The spec that fits an alignment."""
    return _parse({**machine, "data": {"train": {"path": path}}, "model": {"potts": dict(potts)}})


def _shape(rows: Mapping[str, Rows]) -> Shape:
    values = {split: part.table.values for split, part in rows.items()}
    return Shape.of(values, rows["train"].encoding)


def _load(spec: Mapping[str, Any], tables: dict[str, Cells]) -> tuple[dict[str, Rows], list[str]]:
    """The rows, and the warnings to raise if they are used."""
    with catch_warnings(record=True, action="always", category=PgmbmWarning) as caught:
        filterwarnings("ignore", "left out ", PgmbmWarning)  # the table of columns says so
        return load_data(_parse(spec), tables), [str(each.message) for each in caught]


def _settled_types(encoding: Encoding, given: Mapping[str, str]) -> dict[str, str]:
    """With the columns that were left out, so that the spec runs without a warning about them."""
    return dict.fromkeys(encoding.left_out, "ignore") | dict(given)


def _has_ranges_alone(rows: Mapping[str, Rows]) -> bool:
    """Pixels of ink on paper have no names, and most of them pile up at one grey level."""
    encoding = rows["train"].encoding
    if encoding is None or encoding.has_header or len(encoding.codecs) < _FEWEST_PIXELS:
        return False
    n_ranges = sum(codec.type in ("count", "binned") for codec in encoding.codecs)
    is_dense = isinstance(rows["train"].table.values, np.ndarray)
    return is_dense and 2 * n_ranges > len(encoding.codecs)


def _gray_levels(spec: Mapping[str, Any], *, is_guess: bool) -> int | None:
    """1 or 255. A guess is None unless the values span one of those ranges."""
    source = _parse(spec).spec.data.train
    assert source is not None
    values = load_cells(source, "train").numbers()
    low, high = values.min(), values.max()
    levels = 1 if high <= 1 else 255
    spans = low == 0 and high == levels and (levels == 1 or (values[:1000] % 1 == 0).all())
    return levels if spans or not is_guess else None


def _as_bits(spec: Mapping[str, Any], **conversion: Any) -> dict[str, Any]:
    data = dict(spec["data"])
    for split in data.keys() & SPLITS:
        data[split] = data[split] | conversion
    return {**spec, "data": data, "model": {"units": {"v": {"type": "binary"}}}}
