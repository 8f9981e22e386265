"""JSON that every parser reads alike."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pgmbm.io import limits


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
