"""The computer, the libraries' versions, and the limits that kernels are held against."""

import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.section import CORES

LIBRARIES = (
    *("numpy", "scipy", "numba", "scikit-learn", "torch", "learnergy", "rbms"),
    *("dwave-samplers", "openjij", "cotengra", "cotengrust", "pyagrum", "thrml"),
)
#: What each limit is, and its unit.
LIMITS = {
    "float32": ("float32 multiply-adds in registers", "GFLOP/s"),
    "float64": ("float64 multiply-adds in registers", "GFLOP/s"),
    "sgemm": ("float32 matrix product in BLAS, 2,048 square", "GFLOP/s"),
    "cache": ("reading 256 kB a core, from cache", "GB/s"),
    "memory": ("copying 256 MB a core, in memory", "GB/s"),
}
_SIDE, _CACHED_BYTES, _UNCACHED_BYTES = 2048, 2**18, 2**28


def describe():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = [n for n, flag in (("AVX-512", "avx512f"), ("AVX2", "avx2")) if flag in text.split()]
    processor = (name[1] if name else platform.machine()) + (f" ({vectors[0]})" if vectors else "")
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    versions = {"Python": platform.python_version()}
    versions |= {name: installed[name] for name in LIBRARIES if name in installed}
    (blas, *_) = (found for found in threadpool_info() if found["user_api"] == "blas")
    kernels = f" on its {blas['architecture']} kernels" if "architecture" in blas else ""
    versions[blas["internal_api"]] = f"{blas['version']}{kernels}"
    limits = {name: _arithmetic_rate(name) for name in ("float32", "float64")}
    limits |= {"sgemm": _product_rate(), "cache": _cache_rate(), "memory": _memory_rate()}
    return {"processor": processor, "cores": CORES, "versions": versions, "limits": limits}


def _best_seconds(run, repeats=5):
    """A limit is the best that was seen, not the median."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _product_rate():
    left, right, out = np.random.default_rng(0).random((3, _SIDE, _SIDE), np.float32)
    return 2 * _SIDE**3 / _best_seconds(lambda: np.matmul(left, right, out=out))


def _on_every_core(function, arrays):
    time.sleep(0.2)  # until BLAS's threads stop spinning
    with ThreadPoolExecutor(CORES) as pool:
        return _best_seconds(lambda: list(pool.map(function, arrays)))


def _arithmetic_rate(dtype, passes=10**7):
    """Twelve independent vectors keep the units busy; the faster of two widths counts."""
    from numba import njit

    from pgmbm.backends.numba.lanes import aligned_zeros, load, packed, store

    @njit(nogil=True)
    def multiply_add(rows):
        a, b, c, factor = load(rows, 0), load(rows, 1), load(rows, 2), rows[3].lanes[0]
        for _ in range(passes):
            a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
        store(rows, 0, a + b + c)

    def rate(n_bytes):
        lanes = n_bytes // np.dtype(dtype).itemsize
        arrays = aligned_zeros((CORES, 4), packed(dtype, lanes))
        return 2 * 3 * lanes * passes * CORES / _on_every_core(multiply_add, arrays)

    return max(rate(128), rate(256))


def _cache_rate(passes=10_000):
    from numba import njit

    from pgmbm.backends.numba.lanes import aligned_zeros, load, packed, store

    @njit(nogil=True)
    def read(rows):
        # Whole numbers add in one cycle, so the loads are the only bound.
        total = load(rows, 0)
        for _ in range(passes):
            for row in range(len(rows)):
                total += load(rows, row)
            store(rows, 0, total)

    vector = packed(np.int32, 64)
    arrays = aligned_zeros((CORES, _CACHED_BYTES // vector.itemsize), vector)
    return arrays.nbytes * passes / _on_every_core(read, arrays)


def _memory_rate():
    """Bytes read and bytes written both count."""
    pairs = np.ones((CORES, 2, _UNCACHED_BYTES), np.uint8)
    return pairs.nbytes / _on_every_core(lambda pair: np.copyto(*pair), pairs)
