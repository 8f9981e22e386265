"""exp and log on float64 lanes, good to rounding."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import Lanes, cast, filled, larger, rint

_LN2 = math.log(2)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ARTANH_SERIES = tuple(2 / odd for odd in range(21, 0, -2))
_ONE_BITS, _ROOT_HALF_BITS = np.array([1, 0.5**0.5]).view(np.int64).tolist()
_MANTISSA_BITS = 52


@intrinsic
def _reinterpret(_: Any, value: Any) -> Any:
    """The bits of float64 lanes as int64, or the reverse."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    other = types.int64 if value.dtype == types.float64 else types.float64
    return Lanes(other, value.width)(value), emit


@kernel(inline=True)
def _series(x: Any, coefficients: tuple[float, ...]) -> Any:
    value = filled(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@kernel(inline=True)
def exp_of_negative(x: Any) -> Any:
    """Never less than exp(-600), which no sum that holds a 1 can feel."""
    x = larger(-600.0, x)
    power = rint(x * (1 / _LN2))
    scale = _reinterpret((cast(cast(power, np.int32), np.int64) << _MANTISSA_BITS) + _ONE_BITS)
    return _series(x - power * _LN2, _EXP_SERIES) * scale


@kernel(inline=True)
def log_of_large(x: Any) -> Any:
    """For x = m 2^e >= 1 with m near 1, as e ln 2 + 2 artanh((m - 1) / (m + 1))."""
    power = _reinterpret(x) - _ROOT_HALF_BITS >> _MANTISSA_BITS
    mantissa = _reinterpret(_reinterpret(x) - (power << _MANTISSA_BITS))
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = cast(cast(power, np.int32), np.float64)
    return whole * _LN2 + ratio * _series(ratio * ratio, _ARTANH_SERIES)
