"""The folder that a run writes."""

import tempfile
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from pgmbm.io.atomic import replacing
from pgmbm.io.strict_json import to_json
from pgmbm.ir.errors import FileError, warn
from pgmbm.ir.model import Model
from pgmbm.spec.document import format_yaml
from pgmbm.spec.schema import Spec

_FILES = ("spec.yaml", "model.npz", "metrics.json", "report.html")


def check_writable(folder: Path) -> None:
    """Find out before the work, and without leaving anything behind."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        for name in folder.parts:
            (existing / name).exists()  # raises if it is too long
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from None


def keep_own_files(folder: Path) -> None:
    """A run replaces an earlier run's files, but first copies the user's own of those names."""
    held = [name for name in _FILES if (folder / name).is_file()]
    is_a_run = (folder / "checkpoint.npz").exists() or {"model.npz", "metrics.json"} <= set(held)
    for path in () if is_a_run else (folder / name for name in held):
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


def resolved(spec: Spec) -> dict[str, Any]:
    """With every default written out, so that it runs the same if a default changes."""
    return _plain(spec.model_dump(exclude_none=True, warnings=False))


def _plain(value: Any) -> Any:
    """In the types that YAML writes. An integer key stays one, since it may be a label."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | None) else str(value)
