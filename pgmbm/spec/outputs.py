"""The folder that a run writes, and the record of its inputs that guards it from other runs."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.documents import changes, digest, from_json, to_json
from pgmbm.io.files import check_folder, replacing
from pgmbm.ir.errors import FileError, warn
from pgmbm.ir.model import Model
from pgmbm.spec.data import SPLITS
from pgmbm.spec.parse import Document, Parsed, format_yaml
from pgmbm.spec.schema import Spec, chosen
from pgmbm.tables.datasets import dataset_files


def resolved(spec: Spec) -> dict[str, Any]:
    """With every default written out, so that it runs the same if a default changes."""
    return _plain(spec.model_dump(exclude_none=True, warnings=False))


def _plain(value: Any) -> Any:
    """In the types that YAML writes. An integer key stays one, since it may be a label."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | None) else str(value)


def settings(spec: Spec, *, stated: bool = False) -> dict[str, Any]:
    """All of a spec that its result depends on; if `stated`, without what is at its default."""
    if stated:
        found = spec.model_dump(exclude_defaults=True, warnings=False)
    else:
        found = from_json(to_json(resolved(spec)))
    # Results do not depend on these, nor on where a file of the same content lies.
    found = {key: value for key, value in found.items() if key not in ("threads", "version")}
    passes = (each for step in found.get("passes", ()) for each in step.values())
    for section in (found["model"], *map(found.get("data", {}).get, SPLITS), *passes):
        (section or {}).pop("path", None)
    return found


def without_new_defaults(now: Any, stated: Any, then: Any) -> Any:
    """An option that a later release adds is no change while it is left alone."""
    if all(isinstance(each, list) for each in (now, stated, then)) and len(now) == len(then):
        return list(map(without_new_defaults, now, stated, then))
    if not (isinstance(now, dict) and isinstance(then, dict)):
        return now
    stated = {str(key): item for key, item in stated.items()} if isinstance(stated, dict) else {}
    return {
        key: without_new_defaults(item, stated.get(key), then.get(key))
        for key, item in now.items()
        if key in then or key in stated
    }


def named_files(spec: Spec) -> dict[str, str]:
    """The path of each file that the spec names, under what that file is."""
    found = {"the model file": spec.model.path}
    for number, step in enumerate(spec.passes):
        found[f"the file of passes.{number}"] = getattr(chosen(step), "path", None)
    for split in SPLITS:
        found[f"the {split} data"] = getattr(getattr(spec.data, split), "path", None)
    return {name: path for name, path in found.items() if path}


def input_files(spec: Spec) -> list[str | Path]:
    """Those that it names, and those in which its data sets may lie."""
    names = {getattr(getattr(spec.data, split), "dataset", None) for split in SPLITS}
    sets = (path for name in names if name for path in dataset_files(name))
    return [*named_files(spec).values(), *sets]


def file_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return digest(np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


CHECKPOINT, UNSCORED, _RECORD = "checkpoint.npz", "unscored.npz", "run.json"
RESULTS = ("spec.yaml", "model.npz", "metrics.json")
_FILES = (*RESULTS, "report.html", _RECORD)


class RunFolder:
    """Making one checks, before the work, that the run would replace no input and no other run."""

    def __init__(self, path: Path, parsed: Parsed, *, resume: bool, overwrite: bool) -> None:
        self.path, spec = path, parsed.spec
        self._holds_a_run = all((path / name).is_file() for name in ("model.npz", "metrics.json"))
        inputs = input_files(spec)
        # A run may be repeated or extended from the spec that it wrote, whose place it keeps.
        if parsed.document.path and not (self._holds_a_run and _is_resolved(parsed.document)):
            inputs.append(parsed.document.path)
        check_folder(path, (*_FILES, CHECKPOINT), inputs)
        self._origin = settings(spec) | {
            name: _content(file) for name, file in named_files(spec).items()
        }
        # Training then compares itself with the checkpoint, and refuses another run's.
        goes_on = resume and spec.train is not None and (path / CHECKPOINT).is_file()
        if self._holds_a_run and not (overwrite or goes_on) and (found := self._changes(spec)):
            raise FileError(
                f"{path} holds the results of another run: {'; '.join(found[:3])}. "
                f"Name another folder with --out, or replace them with --overwrite"
            )

    def _changes(self, spec: Spec) -> list[str]:
        try:
            then = dict(from_json((self.path / _RECORD).read_text("utf-8")))
        except (OSError, ValueError, TypeError):
            return [f"it has no readable {_RECORD} to say what they came from"]
        stated = self._origin | settings(spec, stated=True)
        return changes(then, without_new_defaults(self._origin, stated, then))

    def keep_users_files(self) -> None:
        if not self._holds_a_run:
            keep_copies(self.path, _FILES)

    def write(self, spec: Spec, model: Model, metrics: Mapping[str, Any]) -> None:
        (self.path / _RECORD).unlink(missing_ok=True)  # so that it never speaks for a mixture
        write(self.path, spec, model, metrics)
        with replacing(self.path / _RECORD) as file:
            file.write(to_json(self._origin).encode())

    def write_unscored(self, model: Model) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        keep_copies(self.path, [UNSCORED])
        model.save(self.path / UNSCORED)
        return self.path / UNSCORED

    def write_collapsed(self, best: Model, last: Model) -> list[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        keep_copies(self.path, names := ["model.best.npz", "model.collapsed.npz"])
        for name, model in zip(names, (best, last), strict=True):
            model.save(self.path / name)
        return [self.path / name for name in names]


def _is_resolved(document: Document) -> bool:
    """Whether it is laid out as a run writes it, and so holds no comment or other work of hand."""
    assert document.path is not None
    written = format_yaml(document.content).encode()
    return document.path.is_file() and document.path.read_bytes() == written


def _content(path: str) -> str:
    """A pipe can be read only once, so what it holds counts as new."""
    return file_digest(path) if Path(path).is_file() else f"sha256:{secrets.token_hex(16)}"


def keep_copies(folder: Path, names: Iterable[str]) -> None:
    """For files that have the names of outputs, and are not those of an earlier run."""
    for path in (folder / name for name in names if (folder / name).is_file()):
        copies = (path.with_stem(f"{path.stem}.kept{number or ''}") for number in count())
        copy = next(copy for copy in copies if not copy.exists())
        with replacing(copy) as file:
            file.write(path.read_bytes())
        warn(f"the run will replace {path}, so that is kept as {copy.name}")


def write(folder: Path, spec: Spec, model: Model, metrics: Mapping[str, Any]) -> None:
    texts = {
        "spec.yaml": format_yaml(resolved(spec)),
        "metrics.json": to_json(metrics, indent=2) + "\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "model.npz")
    for name, text in texts.items():
        with replacing(folder / name) as file:
            file.write(text.encode())
