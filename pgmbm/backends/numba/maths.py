"""Elementary functions and random numbers on float32 lanes, good to a few parts in 10^7."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    cast,
    end_to_end,
    filled,
    larger,
    load,
    reinterpret,
    smaller,
    sqrt,
    store,
)


def _fit(function: Any, degree: int, low: float, high: float) -> tuple[float, ...]:
    series = Chebyshev.interpolate(function, degree, (low, high)).convert(kind=Polynomial)
    return tuple(series.coef[::-1].tolist())


_EXP2 = _fit(np.exp2, 5, -0.5, 0.5)
_SINE = _fit(lambda square: np.pi * np.sinc(np.sqrt(square)), 4, 0, 0.25)
_ARTANH = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
_ONE_BITS, _ROOT_HALF_BITS = np.array([1, 0.5**0.5], np.float32).view(np.int32).tolist()
LN2, LOG2_E = math.log(2), 1 / math.log(2)
#: Powers of 2 saturate here, which keeps slow subnormal numbers out of later products.
MAX_POWER = 80
# Adding this rounds a power to a whole number, and leaves its biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel(inline=True)
def _polynomial(x: Any, coefficients: Any) -> Any:
    value = filled(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@kernel(inline=True)
def near_exp2(power: Any) -> Any:
    """For powers within MAX_POWER of 0."""
    rounded = power + _ROUNDER
    scale = reinterpret(reinterpret(rounded) << 23)
    return _polynomial(power - (rounded - _ROUNDER), _EXP2) * scale


@kernel(inline=True)
def exp2(power: Any) -> Any:
    return near_exp2(smaller(MAX_POWER, larger(-MAX_POWER, power)))


@kernel(inline=True)
def exp(x: Any) -> Any:
    return exp2(x * LOG2_E)


@kernel(inline=True)
def log(x: Any) -> Any:
    """For positive normal x = m 2^e with m near 1, as e ln 2 + 2 artanh((m - 1) / (m + 1))."""
    shifted = reinterpret(x) + (_ONE_BITS - _ROOT_HALF_BITS)
    mantissa = reinterpret((shifted & 0x7FFFFF) + _ROOT_HALF_BITS)
    ratio = (mantissa - 1) / (mantissa + 1)
    exponent = cast((shifted >> 23) - 127, np.float32)
    return exponent * LN2 + ratio * _polynomial(ratio * ratio, _ARTANH)


@kernel(inline=True)
def take_up(stream: Any) -> Any:
    """A stream's state, for a loop to keep in registers until it is `put_down`."""
    return load(stream, 0), load(stream, 1), load(stream, 2), load(stream, 3)


@kernel(inline=True)
def put_down(stream: Any, state: Any) -> None:
    store(stream, 0, state[0])
    store(stream, 1, state[1])
    store(stream, 2, state[2])
    store(stream, 3, state[3])


@kernel(inline=True)
def next_word(state: Any) -> Any:
    """From one xoshiro128+ generator (Blackman and Vigna) a lane."""
    a, b, c, d = state
    word, c, d = a + d, c ^ a, d ^ b
    return word, (a ^ d, b ^ c, c ^ (b << 9), (d << 11) | (d >> 21))


@kernel(inline=True)
def _as_uniform(word: Any) -> Any:
    """Strictly between 0 and 1."""
    return reinterpret((word >> 9) | _ONE_BITS) - (1 - 2.0**-24)


@kernel(inline=True)
def next_uniform(state: Any) -> Any:
    word, state = next_word(state)
    return _as_uniform(word), state


@kernel(inline=True)
def next_uniform_twins(state: Any) -> Any:
    """Twice as many lanes as `state` has, each of which must go to another chain.

    Twins take a word's halves in opposite orders. Each is as uniform as ever, so each chain is
    exact, and two depend on each other only past their sixteenth bit.
    """
    word, state = next_word(state)
    return _as_uniform(end_to_end(word, (word << 16) | (word >> 16))), state


@kernel(inline=True)
def uniform(stream: Any) -> Any:
    chance, state = next_uniform(take_up(stream))
    put_down(stream, state)
    return chance


@kernel(inline=True)
def normal(stream: Any) -> Any:
    """Box and Muller's transform."""
    radius = sqrt(-2 * log(uniform(stream)))
    angle = uniform(stream) - 0.5
    return radius * angle * _polynomial(angle * angle, _SINE)


@kernel(inline=True)
def rough_exponential(stream: Any) -> Any:
    """-ln(uniform) to within 0.06: a float's bits are a piecewise linear logarithm."""
    return cast(_ONE_BITS - reinterpret(uniform(stream)), np.float32) * (LN2 / 2**23)
