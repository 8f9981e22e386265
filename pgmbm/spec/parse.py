"""From a file or a mapping, with overrides, to a checked spec."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from pgmbm.ir.arguments import as_path, mapping
from pgmbm.ir.errors import InvalidValueError, PgmbmError
from pgmbm.spec.document import Document, from_text, text_of
from pgmbm.spec.schema import Spec, spec_type

SpecSource: TypeAlias = str | PathLike[str] | Mapping[str, Any]

#: Unicode's spaces, which no parser takes for blanks.
_ODD_BLANK = "[\xa0\u2000-\u200a\u202f\u205f\u3000]"


@dataclass(frozen=True)
class Parsed:
    spec: Spec
    document: Document

    @contextmanager
    def at(self, *keys: Any) -> Iterator[None]:
        """Say in any error from this block which part of the spec was being carried out."""
        try:
            yield
        except PgmbmError as error:
            raise type(error)(f"{self.document.place(keys)}: {_dotted(keys)}: {error}") from None


def parse(source: SpecSource, overrides: Mapping[str, Any] | None = None) -> Parsed:
    """`overrides` maps dotted keys, such as "train.epochs" or "passes.0.xbm.phi", to values."""
    if isinstance(source, Mapping):
        return parse_document(Document(source), overrides)
    path = as_path(source)
    text = text_of(path)
    # A no-break space comes with text pasted from a page, but a column's name may hold one too.
    if (plain := re.sub(_ODD_BLANK, " ", text)) != text:
        with suppress(PgmbmError):
            if not _has_loose_blank((document := from_text(text, path)).content):
                return parse_document(document, overrides)
    return parse_document(from_text(plain, path), overrides)


def _has_loose_blank(value: Any) -> bool:
    """At an end of a key or a value, or before a comment, where it cannot be part of a name."""
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return any(map(_has_loose_blank, items))
    return isinstance(value, str) and bool(re.search(f"^{_ODD_BLANK}|{_ODD_BLANK}($|#)", value))


def parse_document(document: Document, overrides: Mapping[str, Any] | None) -> Parsed:
    if not isinstance(document.content, Mapping):
        raise InvalidValueError(f"{document.place(())}: a spec is a mapping with the key 'model'")
    content = anchored(document.content, folder_of(document))
    if document.path is not None:
        content.setdefault("version", 1)  # a stored file's meaning must not move with the release
    overrides = {str(key): value for key, value in mapping("overrides", overrides).items()}
    for key, value in overrides.items():
        value = copy.deepcopy({key: value})
        value = value if key.startswith("sweep.") else anchored(value, Path())
        _override(content, key, *value.values())
    try:
        return Parsed(spec_type().model_validate(content), document)
    except ValidationError as error:
        raise InvalidValueError(_explain(error, content, document, overrides)) from None


def folder_of(document: Document) -> Path:
    return document.path.parent if document.path else Path()


def anchored(value: Any, folder: Path, key: Any = None) -> Any:
    """A copy in which every `path` is absolute. A sweep's stay as written, to label its cells."""
    if key == "sweep" or "types" in str(key).split("."):  # a column may be called path
        return copy.deepcopy(value)
    if isinstance(value, list):
        return [anchored(item, folder) for item in value]
    if isinstance(value, Mapping):
        return {name: anchored(item, folder, name) for name, item in value.items()}
    if str(key).split(".")[-1] != "path" or not isinstance(value, str | PathLike):
        return value
    path = Path(value)
    with suppress(RuntimeError):  # ~name is no user's home, so it is a file's name
        path = path.expanduser()
    return str((folder / path).absolute())


def _keys(content: Any, dotted: str) -> list[Any]:
    """In a sweep's grid, the names of axes and the keys of variants hold dots of their own."""
    if not dotted.startswith("sweep.grid."):
        return dotted.split(".")
    rest, sweep = dotted.removeprefix("sweep.grid."), content.get("sweep")
    grid = sweep.get("grid") if isinstance(sweep, dict) else None
    for name, axis in grid.items() if isinstance(grid, dict) else ():
        if isinstance(axis, dict) and rest.startswith(f"{name}."):
            rest = rest.removeprefix(f"{name}.")
            known = [variant for variant in axis if f"{rest}.".startswith(f"{variant}.")]
            variant = max(known, key=lambda v: len(str(v)), default=rest.partition(".")[0])
            key = rest[len(str(variant)) + 1 :]
            return ["sweep", "grid", name, variant, *([key] if key else [])]
    return ["sweep", "grid", rest]


def _override(content: Any, dotted: str, value: Any) -> None:
    keys = _keys(content, dotted)
    for depth, key in enumerate(keys):
        if isinstance(content, list) and str(key).isdecimal() and int(key) < len(content):
            key = int(key)
        elif not isinstance(content, dict):
            holds = f"a list of {len(content)}" if isinstance(content, list) else repr(content)
            raise InvalidValueError(f"cannot set {dotted}: {_dotted(keys[:depth])} is {holds}")
        if depth == len(keys) - 1:
            content[key] = value
            return
        inner = content[key] if isinstance(content, list) else content.get(key)
        if isinstance(inner, str) and isinstance(content, list):
            inner = {inner: {}}  # a bare name among the passes
        content[key] = {} if inner is None else inner
        content = content[key]


def _explain(
    error: ValidationError, content: Any, document: Document, overrides: Mapping[str, Any]
) -> str:
    """The first fault. Of the branches of a union, the one that got furthest speaks."""
    faults = [(_written(content, fault), fault) for fault in error.errors()]
    first = faults[0][0]
    keys, fault = max(
        (pair for pair in faults if pair[0][: len(first)] == first), key=lambda pair: len(pair[0])
    )
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        message = f"the key {fault['loc'][-1]!r} is missing"
    elif fault["type"] not in ("value_error", "unknown_key", "flag"):
        message = message.partition(" or instance of")[0].partition(" or an instance of")[0]
        message = f"{message[0].lower()}{message[1:]}, not {repr(fault['input'])[:60]}"
    dotted = _dotted(keys)
    is_new = fault["type"] == "unknown_key"  # which an override makes on the way to its value
    was_set = any(
        f"{dotted}.".startswith(f"{key}.") or (is_new and key.startswith(f"{dotted}."))
        for key in overrides
    )
    return ": ".join(
        filter(None, ["override" if was_set else document.place(keys), dotted, message])
    )


def _written(content: Any, fault: Any) -> list[Any]:
    """The keys of a fault's location that are in the spec, without pydantic's names of types."""
    keys = []
    for key in (*fault["loc"], *([fault["ctx"]["key"]] if "key" in fault.get("ctx", ()) else [])):
        is_item = isinstance(content, list) and isinstance(key, int) and key < len(content)
        if is_item or (isinstance(content, dict) and key in content):
            keys.append(key)
            content = content[key]
    return keys


def _dotted(keys: Any) -> str:
    return ".".join(map(str, keys))
