"""Telling whether stored work still belongs to its settings and data, and if not, why."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pgmbm.ir.rows import row_chunks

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
