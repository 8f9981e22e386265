"""A sweep's cells: one run for each point of the grid, seed and fold.

A `Cell` is a picklable value that `run_cell` turns into a result. The `Store` keeps that in a
subfolder, with a record of what it was run with. Until then, training keeps a checkpoint there.
"""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import ValidationError

from pgmbm.io.documents import changes, digest, from_json, to_json
from pgmbm.io.files import replacing
from pgmbm.ir.arguments import mapping
from pgmbm.ir.errors import BudgetError, FileError, InvalidValueError, PgmbmError, one_of
from pgmbm.spec import outputs
from pgmbm.spec.data import SPLITS, load_data
from pgmbm.spec.measures import Metrics
from pgmbm.spec.outputs import file_digest, named_files, settings, without_new_defaults
from pgmbm.spec.parse import Parsed, SpecSource, anchored, folder_of, parse, parse_document
from pgmbm.spec.run import Result, run_loaded, untrained_model
from pgmbm.spec.schema import Axis, Spec, Sweep, WeightsOf, without_ignored_effort
from pgmbm.tables.datasets import load_dataset
from pgmbm.train.checkpoints import Checkpoint
from pgmbm.train.options import with_ignored_reset

MAX_CELLS = 100_000
_FOLD = "data.cross_validation.fold"

#: {axis: a variant's name, a number, or any other value as text}
Point: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Match:
    """A `weights_of`, with the cell that it refers to."""

    cell: "Cell"
    per: float | str

    def count(self) -> int:
        model = untrained_model(self.cell.content, self.cell.filled(Match.count))
        per = len(model.units.select(self.per)) if isinstance(self.per, str) else self.per
        return max(1, round(model.n_weights / (per or 1)))


@dataclass(frozen=True)
class Cell:
    content: Mapping[str, Any]
    overrides: Mapping[str, Any]
    point: Point
    seed: int
    fold: int | None = None

    @property
    def labels(self) -> Point:
        return self.point | {"seed": self.seed} | ({} if self.fold is None else {"fold": self.fold})

    def filled(self, count: Callable[[Match], object]) -> dict[str, Any]:
        """The overrides, with a number for each `Match`."""
        found = _mapped(self.overrides, lambda v: count(v) if isinstance(v, Match) else v)
        return found | {"seed": self.seed} | ({} if self.fold is None else {_FOLD: self.fold})

    def parsed(self) -> Parsed:
        """Checked without building anything, so 1 stands in for each `Match`."""
        return parse(self.content, self.filled(lambda _: 1))

    def matches(self) -> list[Match]:
        found: list[Match] = []
        self.filled(found.append)
        return found


class Finished(NamedTuple):
    #: With the true number for each `Match`.
    overrides: dict[str, Any]
    result: Result


class SweepPlan(NamedTuple):
    parsed: Parsed
    sweep: Sweep
    cells: list[Cell]


class _CellCheckpoint(Checkpoint):
    how_to_resume = "the same sweep goes on from there"


def run_cell(cell: Cell, checkpoint: Path | None, progress: bool | None) -> Finished:
    """Reads the spec's data, and keeps nothing but the checkpoint, so it can run anywhere."""
    overrides = cell.filled(Match.count)
    return Finished(overrides, _run(cell, overrides, checkpoint, progress))


def run_on_worker(cell: Cell, checkpoint: Path | None) -> Finished:
    """On one thread unless the spec says otherwise, since other cells run beside it."""
    if checkpoint is not None and not os.access(checkpoint.parents[1], os.W_OK):
        checkpoint = None  # this machine does not share the sweep's folder
    overrides = cell.filled(Match.count)
    threads = {"threads": cell.parsed().spec.threads or 1}
    return Finished(overrides, _run(cell, overrides | threads, checkpoint, False))


def _run(
    cell: Cell, overrides: Mapping[str, Any], checkpoint: Path | None, progress: bool | None
) -> Result:
    parsed = parse(cell.content, overrides)
    return run_loaded(
        parsed,
        load_data(parsed),
        None,
        checkpoint=None if checkpoint is None else _CellCheckpoint(checkpoint),
        resume=checkpoint is not None and checkpoint.exists(),
        progress=progress,
        scores_collapse=True,
    )


def plan(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> SweepPlan:
    """Every cell, checked. An override holds in all cells, and narrows an axis of the same key."""
    given = {str(key): value for key, value in mapping("overrides", overrides).items()}
    own = {key: value for key, value in given.items() if key.split(".")[0] == "sweep"}
    shared = {key: value for key, value in given.items() if key not in own}
    parsed = parse(source, own)
    if (sweep := parsed.spec.sweep) is None:
        raise InvalidValueError(
            f"{parsed.document.place(())} has no sweep section; add one, as in "
            "sweep: {grid: {train.epochs: [1, 2]}, seeds: [0, 1]}"
        )
    seeds = sweep.seeds or [parsed.spec.seed]
    if "seed" in shared:
        seeds = [parse_document(parsed.document, {"seed": shared.pop("seed")}).spec.seed]
    narrowed = {k: [v] for k, v in shared.items() if isinstance(sweep.grid.get(k), list)}
    grid = _Grid(parsed, sweep.grid | narrowed, shared)
    with parsed.at("sweep"):
        if len(set(seeds)) < len(seeds):
            raise InvalidValueError(f"seeds repeats a seed: {seeds}")
        _check_size(math.prod(map(len, grid.axes.values())) * len(seeds))
        _check_figures(sweep)
        for name in sweep.choose.axes if sweep.choose else ():
            one_of("axis", name, sweep.grid)
    cells: list[Cell] = []
    for labels in itertools.product(*grid.axes.values()):
        point = dict(zip(grid.axes, labels, strict=True))
        with parsed.at("sweep", "grid"):
            folds = grid.folds(point)
            _check_size(len(cells) + len(seeds) * len(folds))
        cells += [grid.cell(point, seed, fold) for seed in seeds for fold in folds]
    return SweepPlan(parsed, sweep, cells)


def _check_size(count: int) -> None:
    if count > MAX_CELLS:
        raise BudgetError(f"it has {count:,} cells or more, and the limit is {MAX_CELLS:,}")


def _check_figures(sweep: Sweep) -> None:
    for figure in sweep.figures.values():
        sides = [figure.x, figure.y] if figure.kind == "heatmap" else []
        for name in (*sides, *(figure.by or ()), *figure.where):
            one_of("axis", name, sweep.grid)
        for name in figure.log:
            one_of("name under log", name, filter(None, [figure.x, *figure.panels()]))


class _Grid:
    def __init__(self, parsed: Parsed, axes: Mapping[str, Axis], shared: Mapping[str, Any]) -> None:
        folder = folder_of(parsed.document)
        content = {key: item for key, item in parsed.document.content.items() if key != "sweep"}
        if parsed.document.path is not None:
            content.setdefault("version", 1)  # as `parse` reads a file; a mapping is the newest
        self._content, self._shared = anchored(content, folder), anchored(shared, Path())
        self._named = [name for name, axis in axes.items() if isinstance(axis, dict)]
        #: {axis: {label: overrides}}
        self.axes: dict[str, dict[Any, dict[str, Any]]] = {}
        for name, axis in axes.items():
            if isinstance(axis, list):
                found = {label(value): {name: value} for value in axis}
            else:
                found = {variant: keys or {} for variant, keys in axis.items()}
            if len({text(each) for each in found}) < len(axis):
                with parsed.at("sweep", "grid", name):
                    raise InvalidValueError("it repeats a value")
            self.axes[name] = {each: anchored(found[each], folder) for each in found}

    def folds(self, point: Point) -> list[int] | list[None]:
        """Also checks the point's spec."""
        try:
            cell = self.cell(point, 0, None)
            folding = cell.parsed().spec.data.cross_validation
        except InvalidValueError as error:
            message = str(error).removeprefix("override: ").removeprefix("spec: ")
            raise InvalidValueError(f"at {describe(point) or 'its cell'}: {message}") from None
        return [None] if folding is None or _FOLD in cell.overrides else [*range(folding.folds)]

    def cell(self, point: Point, seed: int, fold: int | None, via: tuple[Point, ...] = ()) -> Cell:
        if point in via:
            raise InvalidValueError("weights_of leads back to the variant that asks for it")

        def matched(value: Any) -> Any:
            if not isinstance(value, Mapping) or "weights_of" not in value:
                return value
            asked = _weights_of(value)
            other = point | {self._axis_of(asked.weights_of): asked.weights_of}
            return Match(self.cell(other, seed, fold, (*via, point)), asked.per)

        overrides: dict[str, Any] = {}
        for keys in (*(self.axes[name][at] for name, at in point.items()), self._shared):
            # A key that is set again moves to the end, since overrides are applied in order.
            overrides = {k: v for k, v in overrides.items() if k not in keys} | keys
        if "seed" in overrides:
            raise InvalidValueError("a variant cannot set the seed; list seeds under sweep.seeds")
        return Cell(self._content, _mapped(overrides, matched), point, seed, fold)

    def _axis_of(self, variant: str | int) -> str:
        one_of("variant", variant, [each for name in self._named for each in self.axes[name]])
        homes = [name for name in self._named if variant in self.axes[name]]
        if len(homes) > 1:
            raise InvalidValueError(f"{variant!r} is a variant of both {homes[0]} and {homes[1]}")
        return homes[0]


def _weights_of(value: Mapping[str, Any]) -> WeightsOf:
    try:
        return WeightsOf.model_validate(value)
    except ValidationError:
        raise InvalidValueError(
            f"expected {{weights_of: a variant, per: a number or a group}}, not {value}"
        ) from None


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists and mappings, with `change` applied at every level."""
    value = change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else value


def label(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return value
    try:
        return to_json(value)
    except TypeError:
        return str(value)


def text(value: Any) -> str:
    """One spelling for each label, so that 1, 1.0 and "1" pick the same cells."""
    value = label(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def describe(labels: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())


def wanted(choice: Mapping[str, Any], among: list[Point]) -> list[bool]:
    """Which points have, on each axis that `choice` names, its value or one of its list."""
    keep = [True] * len(among)
    for name, values in choice.items():
        one_of("axis", name, dict.fromkeys(key for labels in among for key in labels))
        present = [text(labels[name]) if name in labels else None for labels in among]
        known = [each for each in dict.fromkeys(present) if each is not None]
        if text(values) in known or not isinstance(values, list | tuple | range):
            values = [values]
        chosen = {one_of(f"value of {name}:", text(value), known) for value in values}
        keep = [kept and each in chosen for kept, each in zip(keep, present, strict=True)]
    return keep


_RECORD = "cell.json"


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    folder: Path
    status: Literal["done", "failed", "stale", "not run"] = "not run"
    metrics: Metrics = field(default_factory=dict)
    #: {field of `Epoch`: its value in each epoch}
    epochs: dict[str, list[Any]] = field(default_factory=dict)
    #: The error of a failed cell, or what has changed under a stale one.
    reason: str = ""


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._of_file, self._of_dataset = cache(file_digest), cache(_dataset_digest)

    def folder(self, cell: Cell) -> Path:
        """Readable, safe on any file system, and the same when an axis grows or moves."""
        labels = {name: text(value) for name, value in cell.labels.items()}
        words = re.sub(r"[^a-z0-9]+", "-", "-".join(v for _, v in sorted(labels.items())).lower())
        code = hashlib.sha256(to_json(sorted(labels.items())).encode()).hexdigest()[:10]
        return self._folder / "cells" / f"{words.strip('-')[:60]}_{code}"

    def checkpoint(self, cell: Cell, origin: dict[str, Any]) -> Path:
        """Named after all that training depends on, so that a stale one is never opened."""
        training = {key: item for key, item in origin.items() if key != "evaluate"}
        code = hashlib.sha256(to_json(training).encode()).hexdigest()[:16]
        folder = self.folder(cell).absolute()
        with _writing_to(folder.parent):  # a worker that shares this folder then finds it
            return folder / f"checkpoint-{code}.npz"

    def load(self, cell: Cell) -> Outcome:
        folder = self.folder(cell)
        if not (folder / _RECORD).exists():
            return Outcome(cell, folder)
        try:
            record = from_json((folder / _RECORD).read_text("utf-8"))
            if "error" in record:
                return Outcome(cell, folder, "failed", reason=str(record["error"]))
            then, metrics, epochs = (dict(record[key]) for key in ("origin", "metrics", "epochs"))
            then = _migrated(then)
            metrics |= {name: float(value) for name, value in dict(record["infinite"]).items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return Outcome(cell, folder, "stale", reason=f"{folder / _RECORD} is damaged")
        try:
            now = without_new_defaults(self.origin(cell), self.origin(cell, stated=True), then)
        except PgmbmError as error:
            return Outcome(cell, folder, "stale", reason=f"its data cannot be read: {error}")
        if changed := changes(then, now):
            return Outcome(cell, folder, "stale", reason="; ".join(changed))
        return Outcome(cell, folder, "done", metrics, epochs)

    def save(self, cell: Cell, origin: dict[str, Any], finished: Finished) -> Outcome:
        """The record is written last, so a cell that has one is whole."""
        folder, result = self._cleared(cell), finished.result
        spec = parse(cell.content, finished.overrides).spec
        metrics = {"n_hidden": len(result.model.units.hidden)} | result.metrics
        outputs.write(folder, spec, result.model, result.metrics)
        steps = [asdict(epoch) for epoch in result.history or ()]
        epochs = {key: [step[key] for step in steps] for key in (steps[0] if steps else ())}
        # JSON has no infinity, and a run that scores -inf must not drop out of a mean.
        floats = {name: value for name, value in metrics.items() if isinstance(value, float)}
        infinite = {name: str(value) for name, value in floats.items() if not math.isfinite(value)}
        record = {"origin": origin, "metrics": metrics, "infinite": infinite, "epochs": epochs}
        self._write(cell, record)
        for checkpoint in folder.glob("checkpoint-*.npz"):
            checkpoint.unlink(missing_ok=True)
        return Outcome(cell, folder, "done", metrics, epochs)

    def save_failure(self, cell: Cell, error: Exception) -> Outcome:
        reason = str(error).removeprefix("spec: ")
        if not isinstance(error, PgmbmError):
            reason = f"{type(error).__name__}: {reason}"
        folder = self._cleared(cell)
        self._write(cell, {"error": reason})
        return Outcome(cell, folder, "failed", reason=reason)

    def origin(self, cell: Cell, *, stated: bool = False) -> dict[str, Any]:
        """All that a cell's result depends on; if `stated`, without what is at its default."""
        spec, matched = cell.parsed().spec, {}
        for number, match in enumerate(cell.matches()):
            other = self.origin(match.cell, stated=stated)
            kept = {key: item for key, item in other.items() if key not in ("train", "evaluate")}
            matched[str(number)] = kept | {"per": match.per}
        return dict(settings(spec, stated=stated), weights_of=matched) | self._contents(spec)

    def _contents(self, spec: Spec) -> dict[str, str]:
        """A digest of each file and data set that the spec reads."""
        found = {name: self._of_file(path) for name, path in named_files(spec).items()}
        for split in SPLITS:
            if (source := getattr(spec.data, split)) is not None and source.dataset is not None:
                part = source.dataset, source.split or split, to_json(source.options)
                found[f"the {split} data"] = self._of_dataset(*part)
        return found

    def _cleared(self, cell: Cell) -> Path:
        folder = self.folder(cell)
        with _writing_to(folder):
            (folder / _RECORD).unlink(missing_ok=True)
        return folder

    def _write(self, cell: Cell, record: dict[str, Any]) -> None:
        with replacing(self.folder(cell) / _RECORD) as file:
            file.write(to_json({"labels": cell.labels, **record}).encode())


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Make the folder, and name it in any error of the file system."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from None


def _dataset_digest(name: str, split: str, options: str) -> str:
    return digest(load_dataset(name, split, **from_json(options)))


def _migrated(origin: dict[str, Any]) -> dict[str, Any]:
    """Cells of specs of version 1 recorded that number, and options that had no effect."""
    if "version" not in origin:
        return origin
    origin = {key: item for key, item in origin.items() if key != "version"}
    if "train" in origin:
        origin["train"] = with_ignored_reset(origin["train"])
    if "evaluate" in origin:
        origin["evaluate"] = without_ignored_effort(origin["evaluate"])
    matched = {name: _migrated(other) for name, other in origin["weights_of"].items()}
    return origin | {"weights_of": matched}
