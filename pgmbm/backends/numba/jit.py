"""How kernels are compiled, cached and given threads."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from pgmbm.ir.errors import warn

# These let LLVM fuse and reorder arithmetic while NaN and infinity keep their meaning.
_FASTMATH = {"contract", "reassoc", "arcp", "nsz"}


def kernel(*, parallel: bool = False, inline: bool = False) -> Callable[[Any], Any]:
    """Compile on first use, without the GIL, and cache on disk.

    An `inline` function is part of its callers' inner loops. It may not allocate, and so is
    spared reference counts, on which threads would contend.
    """

    def decorate(function: Any) -> Any:
        options: dict[str, Any] = {"nogil": True, "fastmath": _FASTMATH, "error_model": "numpy"}
        if inline:
            bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
            return numba.njit(function, forceinline=True, _nrt=False, **bare, **options)
        function.__qualname__ += "_" + source_digest(function)
        try:
            return numba.njit(function, cache=True, parallel=parallel, **options)
        except RuntimeError:
            _warn_uncached()
            return numba.njit(function, parallel=parallel, **options)

    return decorate


def source_digest(function: Any) -> str:
    """Of the function's folder, since numba's cache misses edits to the files that it calls."""
    return _digest(Path(function.__code__.co_filename).parent)


@cache
def _digest(folder: Path) -> str:
    sources = sorted({Path(__file__), *folder.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


@cache
def _warn_uncached() -> None:
    warn("no folder can hold compiled kernels, so every run compiles them; set NUMBA_CACHE_DIR")


_pool_lock = threading.RLock()
_pool_was_forked = threading.Event()


def _note_fork() -> None:
    # A pool does not survive a fork, and GNU OpenMP ends a child process that touches it.
    with suppress(ValueError):
        numba.threading_layer()  # raises unless the parent had started a pool
        _pool_was_forked.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def team(threads: int | None) -> Iterator[int]:
    """Make numba's thread pool safe to use, and give the number of threads to use.

    A parallel kernel must not enter `prange` when that number is 1.
    """
    available = numba.config.NUMBA_NUM_THREADS
    count = min(threads or available, available)
    if count == 1 or _pool_was_forked.is_set():
        yield 1
        return
    previous = numba.get_num_threads()
    # Of numba's pools, only this one cannot serve two of the caller's threads at once.
    with _pool_lock if numba.threading_layer() == "workqueue" else nullcontext():
        if count != previous:
            numba.set_num_threads(count)
        try:
            yield count
        finally:
            if count != previous:
                numba.set_num_threads(previous)
