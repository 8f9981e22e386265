"""What a result depends on: its spec, and the files that the spec reads."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.documents import digest, from_json, to_json
from pgmbm.ir.errors import FileError
from pgmbm.spec.schema import Spec, chosen
from pgmbm.spec.sources import SPLITS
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
