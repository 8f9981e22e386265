"""Refusing an array that the machine cannot hold, before the system ends the process for it."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from pgmbm.ir.errors import BudgetError

FEWER_ROWS = "give it a slice of the rows at a time"


@cache
def total_bytes() -> float:
    """The machine's memory, or a container's share of it. Infinite if the system does not say."""
    found = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(size for size in found if size > 0)


def require_room(what: str, shape: tuple[int, ...], bytes_each: int, remedy: str) -> None:
    """`bytes_each` counts the working copies of a value too."""
    if (needed := math.prod(shape) * bytes_each) > total_bytes():
        raise BudgetError(
            f"{what} needs {needed / 1e9:,.1f} GB for {' x '.join(f'{n:,}' for n in shape)} "
            f"values, and this machine has {total_bytes() / 1e9:,.1f} GB; {remedy}"
        )
