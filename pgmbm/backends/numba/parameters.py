"""Kernels over the vector of parameters, which threads share out in runs."""

from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Script, threaded
from pgmbm.ir.arguments import Array

_RUN = 2**15


def runs_of(size: int) -> int:
    return -(-size // _RUN)


@kernel(inline=True)
def span(run: int, size: int) -> Any:
    return unsigned(run * _RUN), unsigned(min(size, (run + 1) * _RUN))


def narrowing(threads: int | None, parameters: Array, weights: Array) -> Script:
    return Script(threads, _narrow.stage(runs_of(len(weights)), parameters, weights))


def stepping(threads: int | None, values: Array, *arguments: Any) -> Script:
    return Script(threads, _momentum_step.stage(runs_of(len(values)), values, *arguments))


@threaded
def _narrow(run: int, parameters: Any, weights: Any) -> None:
    for i in range(*span(run, len(weights))):
        weight = np.float32(parameters[i])
        weights[i] = np.float32(-FORBIDDEN) if weight < np.float32(-FORBIDDEN) else weight


@threaded
def _momentum_step(
    run: int, values: Any, velocity: Any, gradient: Any, decay: Any, rate: float, momentum: float
) -> None:
    for i in range(*span(run, len(values))):
        velocity[i] = momentum * velocity[i] + rate * (gradient[i] - decay[i] * values[i])
        values[i] += velocity[i]
