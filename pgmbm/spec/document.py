"""YAML, JSON and TOML text as plain data, and the line that a key stands on."""

import io
import json
import re
import tomllib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pgmbm.io import limits
from pgmbm.io.documents import from_json
from pgmbm.io.files import read_text
from pgmbm.ir.errors import FileError, InvalidValueError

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
