"""JSON documents: read and written as every parser would, and compared key by key."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.ir.rows import row_chunks


def to_json(content: Any, indent: int | None = None) -> str:
    """Arrays become lists, and a number that is not finite becomes null."""
    return json.dumps(_strict(content), indent=indent)


def from_json(text: str) -> Any:
    """As `json.loads`, but deep nesting is a `ValueError`, and so is a repeated key."""
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    limits.check_depth(content)
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


# Telling whether stored work still belongs to its settings and data, and if not, why.

_DIGEST = "sha256:"


def digest(*tables: Any) -> str:
    """Of the values in arrays or sparse matrices, whatever their dtype or container."""
    found = hashlib.sha256()
    for table in tables:
        table = table.tocsr() if hasattr(table, "tocsr") else table
        table = table if hasattr(table, "shape") and table.shape else np.atleast_1d(table)
        found.update(repr(table.shape).encode())
        for rows in row_chunks(table.shape[0], int(np.prod(table.shape[1:]))):
            part = table[rows]
            part = part.toarray() if hasattr(part, "toarray") else np.asarray(part)
            found.update(np.ascontiguousarray(part, "<f8").data)
    return _DIGEST + found.hexdigest()[:32]


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each dotted key at which two JSON-like documents differ."""
    before, after = dict(_leaves("", old)), dict(_leaves("", new))
    return [
        _phrase(key, before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple) and (value or not key):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{key}.{name}" if key else str(name), item)
    else:
        yield key, list(value) if isinstance(value, tuple) else value


def _phrase(key: str, before: Any, after: Any) -> str:
    if any(str(value).startswith(_DIGEST) for value in (before, after)):
        return f"{key} changed"
    was, now = ("not set" if value is None else repr(value) for value in (before, after))
    return f"{key} was {was} and is now {now}"
