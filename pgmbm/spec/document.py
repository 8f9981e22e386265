"""YAML, JSON and TOML text as plain data, and the line that a key stands on."""

import io
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from pgmbm.io.strict_json import from_json
from pgmbm.io.text import read_text
from pgmbm.ir.errors import FileError, InvalidValueError

#: Values in a document, counting each use of a YAML alias.
MAX_VALUES = 10**7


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
    text = read_text(path, "a spec is YAML, TOML or JSON")
    if not text.strip():
        raise FileError(f"{path} is empty")
    parsers: dict[str, Callable[[str], Any]] = {".json": from_json, ".toml": tomllib.loads}
    parse = parsers.get(path.suffix.lower(), parse_yaml)
    try:
        return Document(parse(text), path, text)
    except RecursionError:
        raise FileError(f"{path} is nested too deeply, or holds itself") from None
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None


def parse_yaml(text: str) -> Any:
    try:
        content = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}: " if mark else ""
        problem = getattr(error, "problem", None) or str(error)
        hint = "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        raise InvalidValueError(f"{where}not valid YAML: {problem}{hint}") from None
    except (TypeError, ValueError, AssertionError) as error:
        raise InvalidValueError(f"not valid YAML: {error}") from None
    if _size(content, {}) > MAX_VALUES:
        raise InvalidValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
    return content


def format_yaml(content: Any) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(content, text)
    return text.getvalue()


def _size(value: Any, known: dict[int, int]) -> int:
    if not isinstance(value, dict | list):
        return 1
    if id(value) not in known:
        members = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_size(member, known) for member in members)
    return known[id(value)]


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
