"""The folder of a sweep: a subfolder for each cell, which says what it was run with."""

import hashlib
import math
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pgmbm.io.atomic import replacing
from pgmbm.io.changes import changes, digest
from pgmbm.io.datasets.loading import load_dataset
from pgmbm.io.strict_json import from_json, to_json
from pgmbm.ir.errors import FileError, PgmbmError
from pgmbm.spec import outputs
from pgmbm.spec.measures import Metrics
from pgmbm.spec.parse import parse
from pgmbm.spec.schema import Spec, chosen
from pgmbm.spec.sources import SPLITS
from pgmbm.spec.sweeps.cells import Cell, Finished, text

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
        self._of_file, self._of_dataset = cache(_file_digest), cache(_dataset_digest)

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
            metrics |= {name: float(value) for name, value in dict(record["infinite"]).items()}
        except (OSError, ValueError, KeyError, TypeError):
            return Outcome(cell, folder, "stale", reason=f"{folder / _RECORD} is damaged")
        try:
            now = _without_new_defaults(self.origin(cell), self.origin(cell, stated=True), then)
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
        parsed = cell.parsed()
        if stated:
            found = parsed.spec.model_dump(exclude_defaults=True, warnings=False)
        else:
            found = from_json(to_json(outputs.resolved(parsed.spec)))
        # Results do not depend on threads, nor on where a file of the same content lies.
        found.pop("threads", None)
        passes = (each for step in found.get("passes", ()) for each in step.values())
        for section in (found["model"], *map(found.get("data", {}).get, SPLITS), *passes):
            (section or {}).pop("path", None)
        matched = {}
        for number, match in enumerate(cell.matches()):
            other = self.origin(match.cell, stated=stated)
            kept = {key: item for key, item in other.items() if key not in ("train", "evaluate")}
            matched[str(number)] = kept | {"per": match.per}
        return dict(found, weights_of=matched) | self._contents(parsed.spec)

    def _contents(self, spec: Spec) -> dict[str, str]:
        """A digest of each file and data set that the spec reads."""
        found = {"the model file": self._of_file(spec.model.path)} if spec.model.path else {}
        for number, step in enumerate(spec.passes):
            if path := getattr(chosen(step), "path", None):
                found[f"the file of passes.{number}"] = self._of_file(path)
        for split in SPLITS:
            name, source = f"the {split} data", getattr(spec.data, split)
            if source is not None and source.dataset is not None:
                options = to_json(source.options)
                found[name] = self._of_dataset(source.dataset, source.split or split, options)
            elif source is not None:
                found[name] = self._of_file(source.path)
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


def _file_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return digest(np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _dataset_digest(name: str, split: str, options: str) -> str:
    return digest(load_dataset(name, split, **from_json(options)))


def _without_new_defaults(now: Any, stated: Any, then: Any) -> Any:
    """An option that a later release adds does not make a cell stale while it is left alone."""
    if all(isinstance(each, list) for each in (now, stated, then)) and len(now) == len(then):
        return list(map(_without_new_defaults, now, stated, then))
    if not (isinstance(now, dict) and isinstance(then, dict)):
        return now
    stated = {str(key): item for key, item in stated.items()} if isinstance(stated, dict) else {}
    return {
        key: _without_new_defaults(item, stated.get(key), then.get(key))
        for key, item in now.items()
        if key in then or key in stated
    }
