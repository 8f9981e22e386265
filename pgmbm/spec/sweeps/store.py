"""The folder of a sweep: a subfolder for each cell, which says what it was run with."""

import hashlib
import math
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pgmbm.io.documents import changes, digest, from_json, to_json
from pgmbm.io.files import replacing
from pgmbm.ir.errors import FileError, PgmbmError
from pgmbm.spec import outputs
from pgmbm.spec.measures import Metrics
from pgmbm.spec.origin import file_digest, named_files, settings, without_new_defaults
from pgmbm.spec.parse import parse
from pgmbm.spec.schema import Spec, without_ignored_effort
from pgmbm.spec.sources import SPLITS
from pgmbm.spec.sweeps.cells import Cell, Finished, text
from pgmbm.tables.datasets import load_dataset
from pgmbm.train.options import with_ignored_reset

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
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _RECORD).unlink(missing_ok=True)
        except OSError as error:
            raise FileError(f"cannot write to {folder}: {error.strerror}") from None
        return folder

    def _write(self, cell: Cell, record: dict[str, Any]) -> None:
        with replacing(self.folder(cell) / _RECORD) as file:
            file.write(to_json({"labels": cell.labels, **record}).encode())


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
