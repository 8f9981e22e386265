"""Kernels over the vector of parameters, which threads share out in pieces."""

from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Script, threaded
from pgmbm.ir.arguments import Array

_PIECE = 2**15


def pieces_of(size: int) -> int:
    return -(-size // _PIECE)


@kernel(inline=True)
def span(piece: int, size: int) -> Any:
    return unsigned(piece * _PIECE), unsigned(min(size, (piece + 1) * _PIECE))


def narrowing(threads: int | None, parameters: Array, weights: Array) -> Script:
    return Script(threads, _narrow.stage(pieces_of(len(weights)), parameters, weights))


def stepping(threads: int | None, values: Array, *arguments: Any) -> Script:
    return Script(threads, _momentum_step.stage(pieces_of(len(values)), values, *arguments))


@threaded
def _narrow(piece: int, parameters: Any, weights: Any) -> None:
    for i in range(*span(piece, len(weights))):
        weight = np.float32(parameters[i])
        weights[i] = np.float32(-FORBIDDEN) if weight < np.float32(-FORBIDDEN) else weight


@threaded
def _momentum_step(
    piece: int, values: Any, velocity: Any, gradient: Any, decay: Any, rate: float, momentum: float
) -> None:
    for i in range(*span(piece, len(values))):
        velocity[i] = momentum * velocity[i] + rate * (gradient[i] - decay[i] * values[i])
        values[i] += velocity[i]
