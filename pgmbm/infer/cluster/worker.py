"""The worker's side of a task."""

import ctypes
import hashlib
import os
import pickle
import platform
import threading
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.ir.errors import PgmbmError, collected_warnings, warn

T = TypeVar("T")

PROTOCOL = 5
# Kernels have scratch space, so each thread keeps its own copy of what the last job shared.
_kept = threading.local()
_DASK_TRIM_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None
    warnings: tuple[str, ...] = ()

    def result(self) -> Any:
        """Warn and raise as the task did."""
        for message in self.warnings:
            warn(message)
        if self.error is not None:
            raise self.error
        return self.value


@cache
def release() -> str:
    """The version, and a digest of the source: two checkouts of one version may differ."""
    from importlib.metadata import PackageNotFoundError, version

    package = Path(__file__).parents[2]
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.cu*")], key=lambda path: path.parts)
    text = b"".join(path.read_bytes() for path in sources).replace(b"\r\n", b"\n")
    try:
        number = version("pgmbm")
    except PackageNotFoundError:
        number = "uninstalled"
    return f"{number} (source {hashlib.sha256(text).hexdigest()[:8]})"


def compute(function: Callable[..., T], *arguments: Any) -> T:
    """On one BLAS thread, here as on a worker: their number changes a product's last bits."""
    with blas_threads(1):
        return function(*arguments)


def serve(expected: str, *task: Any) -> bytes | str | None:
    """A pickled `Reply`; None if the shared part must be sent; or the release, if it is another.

    Other releases call this too, so its place and its first argument must stay as they are.
    """
    if expected != release():
        return release()
    key, parcel, call, _ = task
    if parcel is None and getattr(_kept, "key", None) != key:
        return None
    _reuse_freed_memory()
    value = failure = None
    with collected_warnings() as messages:
        try:
            function, item = pickle.loads(call)
            value = compute(function, *_shared(key, parcel), *item)
        except Exception as error:
            failure = _portable(error)
    return pickle.dumps(Reply(value, failure, tuple(messages)), PROTOCOL)


@cache
def _reuse_freed_memory() -> None:
    """Dask has glibc return freed memory at once, so that every temporary array faults its pages
    in anew, which can take several times as long as the work. A user's own setting is left alone.
    """
    is_dask_default = os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASK_TRIM_THRESHOLD
    if is_dask_default and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32_000_000)
        mallopt(_M_TRIM_THRESHOLD, 256_000_000)


def _shared(key: str, parcel: bytes) -> tuple[Any, ...]:
    if getattr(_kept, "key", None) != key:
        vars(_kept).clear()  # so that two models are never in memory at once
        _kept.shared, _kept.key = pickle.loads(parcel), key
    return _kept.shared


def _portable(error: Exception) -> Exception:
    """A copy that can be pickled. One that is not the user's doing says where it arose."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, PgmbmError | MemoryError):
        copy.add_note("On a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy
