"""JSON that every parser reads."""

import json
import math
from collections.abc import Mapping
from typing import Any


def to_json(content: Any, indent: int | None = None) -> str:
    """Arrays become lists, and a number that is not finite becomes null."""
    return json.dumps(_strict(content), indent=indent)


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
