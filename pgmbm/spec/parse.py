"""From YAML, JSON, TOML or a mapping, with overrides, to a checked spec that knows its lines."""

import copy
import io
import json
import re
import tomllib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pgmbm.io import limits
from pgmbm.io.documents import from_json
from pgmbm.io.files import read_text
from pgmbm.ir.arguments import as_path, mapping
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError
from pgmbm.spec.schema import Spec, spec_type

#: tomllib takes quadratic time over one long dotted key.
_DEEP_KEY = re.compile(rf"""(?m)^[ \t\[]*+(?:[\w"' -]++\.){{{limits.MAX_DEPTH}}}""")


@dataclass(frozen=True)
class Document:
    content: Any
    path: Path | None = None
    text: str = ""

    def place(self, keys: Sequence[Any]) -> str:
        """The file and line of a key, or of the nearest enclosing one that was written."""
        if self.path is None:
            return "spec"
        line = (_toml_line if self.path.suffix.lower() == ".toml" else _yaml_line)(self.text, keys)
        return f"{self.path}, line {line}" if line else str(self.path)


def read(path: Path) -> Document:
    return from_text(text_of(path), path)


def text_of(path: Path) -> str:
    text = read_text(path, "a spec is YAML, TOML or JSON")
    if not text.strip():
        raise FileError(f"{path} is empty")
    if len(text) > limits.MAX_SPEC_LENGTH:
        raise FileError(
            f"{path} has {len(text):,} characters, and the limit for a spec is "
            f"{limits.MAX_SPEC_LENGTH:,}; keep data and large models in files of their own"
        )
    return text


def from_text(text: str, path: Path) -> Document:
    parsers: dict[str, Callable[[str], Any]] = {".json": from_json, ".toml": _parse_toml}
    parse = parsers.get(path.suffix.lower(), parse_yaml)
    try:
        return Document(parse(text), path, text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1].strip()
        language = path.suffix[1:].upper()
        raise FileError(f"{path}: not valid {language}: {error}, in {line[:60]!r}") from None
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None


def _parse_toml(text: str) -> Any:
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        content = tomllib.loads(text)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    limits.check_depth(content)
    return content


def parse_yaml(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            if (root := reader.compose(text)) is None:
                return None
            # Measured before it is built, since merge keys copy what they name.
            sizes: dict[int, tuple[int, int]] = {}
            if _measure(root, sizes, 0)[0] - len(sizes) > limits.MAX_ALIASED:
                limit = f"{limits.MAX_ALIASED:,}"
                raise InvalidValueError(f"its aliases expand to more than {limit} values")
            return reader.constructor.construct_document(root)
    except InvalidValueError:
        raise
    except RecursionError:
        raise InvalidValueError(limits.TOO_DEEP) from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", None) or str(error)
        hint = "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        raise InvalidValueError(f"{where}not valid YAML: {problem}{hint}") from None
    except (
        TypeError,
        ValueError,
        AssertionError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:
        raise InvalidValueError(f"not valid YAML: {error}") from None


def format_yaml(content: Any) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(content, text)
    return text.getvalue()


def _measure(node: Node, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The values in a node and the levels below it, with each alias counted in full."""
    if id(node) not in known and depth <= limits.MAX_DEPTH:
        members = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            members = [member for pair in node.value for member in pair]
        below = [_measure(member, known, depth + 1) for member in members]
        known[id(node)] = (
            1 + sum(size for size, _ in below),
            max((n + 1 for _, n in below), default=0),
        )
    if id(node) not in known or depth + known[id(node)][1] > limits.MAX_DEPTH:
        raise InvalidValueError(limits.TOO_DEEP)
    return known[id(node)]


def _yaml_line(text: str, keys: Sequence[Any]) -> int | None:
    try:
        node, line = YAML(typ="safe", pure=True).compose(text.replace("\t", " ")), None
    except YAMLError:
        return None
    for key in keys:
        if isinstance(node, MappingNode):
            found = [pair for pair in node.value if pair[0].value == str(key)]
        elif isinstance(node, SequenceNode) and isinstance(key, int):
            found = [(item, item) for item in node.value[key : key + 1]]
        else:
            found = []
        if not found:
            break
        line, node = found[0][0].start_mark.line + 1, found[0][1]
    return line


def _toml_line(text: str, keys: Sequence[Any]) -> int | None:
    """tomllib keeps no positions, so look for each key after the one that encloses it."""
    at, line = 0, None
    for key in keys:
        pattern = re.compile(rf"(?<![\w-]){re.escape(str(key))}[\"']?\s*[=.\]]")
        if isinstance(key, str) and (match := pattern.search(text, at)):
            at, line = match.start(), text.count("\n", 0, match.start()) + 1
    return line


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
            placed = type(error)(f"{self.document.place(keys)}: {_dotted(keys)}: {error}")
            vars(placed).update(vars(error))
            raise placed from None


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
