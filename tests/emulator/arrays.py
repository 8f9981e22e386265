"""numpy's arrays with CuPy's rules: nothing passes between host and card unless it is asked to."""

from types import SimpleNamespace

import numpy as np

#: No array may be larger than `size`. The others count bytes that have passed each way.
memory = SimpleNamespace(size=2**32, sent=0, fetched=0)


class OutOfMemoryError(MemoryError):
    pass


def _unwrapped(value, *, is_index=False):
    if isinstance(value, DeviceArray):
        return value.own
    if isinstance(value, tuple | list):
        return type(value)(_unwrapped(part, is_index=is_index) for part in value)
    if isinstance(value, np.ndarray) and value.ndim:
        if not is_index:
            raise TypeError("an array on the host was mixed with one on the card")
        memory.sent += value.nbytes
    return value


def _call(function, arguments, options):
    if "initial" in options:
        raise TypeError("CuPy's reductions have no `initial`")
    found = function(*_unwrapped(arguments), **{k: _unwrapped(v) for k, v in options.items()})
    return DeviceArray(np.asarray(found)) if isinstance(found, np.ndarray | np.generic) else found


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, own):
        if own.nbytes > memory.size:
            raise OutOfMemoryError(f"Out of memory allocating {own.nbytes:,} bytes")
        self.own = own

    @property
    def data(self):
        return SimpleNamespace(ptr=self.own.ctypes.data)

    def get(self):
        memory.fetched += self.own.nbytes
        return self.own.copy()

    def set(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        memory.sent += array.nbytes
        self.own[:] = array

    def __getattr__(self, name):
        if name.startswith("_") or name == "own":
            raise AttributeError(name)
        if callable(found := getattr(self.own, name)):
            return lambda *arguments, **options: _call(found, arguments, options)
        return DeviceArray(found) if isinstance(found, np.ndarray) else found

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on the card was taken for one on the host")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _call(getattr(ufunc, method), arguments, options)

    def __array_function__(self, function, types, arguments, options):
        return _call(function, arguments, options)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device=None, **options):
        assert dl_device == (1, 0), "only a copy on the host can be exported"
        return self.get().__dlpack__(**options)

    def __getitem__(self, index):
        return DeviceArray(np.asarray(self.own[_unwrapped(index, is_index=True)]))

    def __setitem__(self, index, value):
        self.own[_unwrapped(index, is_index=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.own)

    def __bool__(self):
        return bool(self.own)

    def __float__(self):
        return float(self.own)
