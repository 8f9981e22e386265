"""A stand-in for CuPy, so that the CUDA backend's own source and host code run without a card.

g++ compiles the kernels against runtime.hpp, where each thread is a fibre that runs until it must
wait. So barriers and shuffles do their real work, on a small grid. What it cannot show is a race
between threads that run at the same moment; compute-sanitizer finds those on a card.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.emulator.arrays import DeviceArray, OutOfMemoryError, memory

RUNTIME = (Path(__file__).parent / "runtime.hpp").read_text()
LIMITS = {
    "MultiProcessorCount": 2,
    "WarpSize": 4,
    "MaxThreadsPerBlock": 16,
    "MaxSharedMemoryPerBlockOptin": 2**16,
}


class Module:
    def __init__(self, folder, code, options, enable_cooperative_groups):
        names = re.findall(r"^KERNEL(?: __launch_bounds__\(.*?\))?\s+(\w+)\(", code, re.MULTILINE)
        text = "\n".join([RUNTIME, code, *(f"EXPORT({name})" for name in names)])
        path = folder / f"{hashlib.sha256(repr((text, options)).encode()).hexdigest()}.so"
        if not path.exists():
            own = path.with_suffix(f".{os.getpid()}")
            flags = "-x c++ -std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing"
            # A kernel's name may be one of libc's too.
            command = ["g++", *flags.split(), "-Wl,-Bsymbolic", *options, "-", "-o", own]
            subprocess.run(command, input=text, text=True, check=True)
            own.replace(path)
        # PyDLL keeps the GIL, so launches follow one another as they do on a stream.
        self._library, self._is_cooperative = ctypes.PyDLL(path), enable_cooperative_groups

    def get_function(self, name):
        return Function(getattr(self._library, f"launch_{name}"), self._is_cooperative)


class Function:
    kernel = SimpleNamespace(ptr=0)
    max_dynamic_shared_size_bytes = 0

    def __init__(self, launch, is_cooperative):
        self._launch, self._is_cooperative = launch, is_cooperative

    def __call__(self, grid, block, arguments, shared_mem):
        assert block[0] <= LIMITS["MaxThreadsPerBlock"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert not self._is_cooperative or grid[0] <= LIMITS["MultiProcessorCount"]
        sizes = bytes(argument.nbytes // 4 for argument in arguments)
        content = b"".join([argument.tobytes() for argument in arguments])
        failed = self._launch(grid[0], block[0], shared_mem, content, sizes)
        assert not failed, "the arguments do not fit the kernel, or it overran its shared memory"


def _as_strided(array, shape, strides):
    return DeviceArray(np.lib.stride_tricks.as_strided(array.own, shape, strides))


def _empty(shape, dtype):
    """Filled with NaN or -1, so that what is read before it is written shows."""
    array = DeviceArray(np.empty(shape, dtype))
    array.own.reshape(-1).view(np.uint8)[:] = 255
    return array


def _as_array(array):
    memory.sent += array.nbytes
    return DeviceArray(np.array(array))


def _as_numpy(array):
    return array.get() if isinstance(array, DeviceArray) else np.asarray(array)


def cupy(folder):
    """All of CuPy that the backend uses. Compiled kernels are kept in `folder`."""
    cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(attributes=LIMITS, mem_info=(memory.size, memory.size)),
        runtime=SimpleNamespace(CUDARuntimeError=OSError),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 1),
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=DeviceArray,
        RawModule=functools.partial(Module, folder),
        asarray=_as_array,
        asnumpy=_as_numpy,
        empty=_empty,
        zeros=lambda shape, dtype: DeviceArray(np.zeros(shape, dtype)),
        from_dlpack=lambda array: DeviceArray(array.own),
        lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided)),
        get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
    )
