"""How kernels are compiled and cached."""

import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

from pgmbm.backends.numba.inlining import FASTMATH, inlined
from pgmbm.ir.errors import warn

_LOCK_SECONDS = 60


def kernel(*, inline: bool = False, allocates: bool = True) -> Callable[[Any], Any]:
    """Compile on first use, without the GIL, and cache on disk.

    An `inline` function is part of its callers' inner loops, and never `allocates`. That spares
    a function reference counts, on which threads would contend.
    """

    def decorate(function: Any) -> Any:
        if inline:
            return inlined(function)
        options = {"nogil": True, "fastmath": FASTMATH, "error_model": "numpy", "_nrt": allocates}
        options["no_cfunc_wrapper"] = True
        function.__qualname__ += "_" + _digest()
        try:
            compiled = numba.njit(function, cache=True, **options)
        except RuntimeError:
            _warn_uncached()
            return numba.njit(function, **options)
        lock = Path(compiled.stats.cache_path, f"{function.__qualname__}.lock")
        compiled.compile = _alone(lock)(_without_collecting()(compiled.compile))
        return compiled

    return decorate


@contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Two processes that cache a function at once can file each other's code under their types.

    With this, the second also loads what the first compiled. Waiting is given up on a process
    that hangs, and on a file system without locks.
    """
    with global_compiler_lock, ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            held.enter_context(FileLock(lock, timeout=_LOCK_SECONDS))
        yield


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Searching numba's many live objects for garbage takes a tenth of the time to compile."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@cache
def _digest() -> str:
    """Of the whole backend, since numba's cache misses edits to the files that a kernel calls."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


@cache
def _warn_uncached() -> None:
    warn("no folder can hold compiled kernels, so every run compiles them; set NUMBA_CACHE_DIR")
