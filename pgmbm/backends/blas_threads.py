"""BLAS's thread count: one setting for the whole process, which several callers may hold at once.

The last bits of a product depend on it, so a caller must not have it raised by another's leaving.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_holds: list[int] = []
#: {library's path: its thread count before the first hold}
_usual: dict[str, int] = {}


@contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    """Allow BLAS at most this many threads, or the fewest that any caller asks for meanwhile."""
    if threads is None:
        yield
        return
    holds = _holds
    with _lock:
        holds.append(threads)
        _apply()
    try:
        yield
    finally:
        with _lock:
            holds.remove(threads)
            _apply()


def _apply() -> None:
    for library in _libraries("scipy.linalg.cython_blas" in sys.modules):
        now = library.num_threads
        _usual.setdefault(library.filepath, now)
        wanted = min(_holds) if _holds else _usual.pop(library.filepath)
        if wanted != now:
            _set(library, wanted)


def _set(library: Any, threads: int) -> None:
    """threadpoolctl 3.8 ignores every thread but the first to set OpenBLAS, until that lets go."""
    let_go = getattr(library, "clear_controlling_thread", lambda force: None)
    let_go(force=True)
    library.set_num_threads(threads)
    let_go(force=True)


@cache
def _libraries(with_scipy: bool) -> list[Any]:
    """scipy brings a BLAS of its own, which is found only once it is loaded."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _start_afresh() -> None:
    """A forked child lacks the threads that held the lock and the setting."""
    global _lock, _holds
    _lock, _holds = threading.Lock(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
