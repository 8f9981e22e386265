"""A step of training as three scripts, which are bound once and can run on without Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Script, Stage, threaded
from pgmbm.backends.remembering import LastResult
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


class Step:
    def __init__(self, threads: int | None, n_parameters: int) -> None:
        self._threads = threads
        self._weights, self._pick = np.empty(n_parameters, np.float32), np.empty(0, np.int64)
        self._narrowing, self._diverging, self._moving = (LastResult[Script]() for _ in range(3))

    def narrow(self, values: Array) -> Array:
        self._narrowing.of(narrowing, self._threads, values, self._weights).run()
        return self._weights

    def diverge(self, bind: Callable[..., list[Stage]], pick: Array, *arguments: Any) -> None:
        """Run the stages bind(pick, *arguments)."""
        if len(self._pick) != len(pick):
            self._pick = np.empty(len(pick), np.int64)
        self._pick[:] = pick

        def script(*given: Any) -> Script:
            return Script(self._threads, *bind(*given))

        self._diverging.of(script, self._pick, *arguments).run()

    def move(self, *arguments: Any) -> None:
        self._moving.of(stepping, self._threads, *arguments).run()

    def repeat(self, picks: Array) -> None:
        """All three again as they last ran, for each row of `picks`."""
        scripts = self._narrowing.last, self._diverging.last, self._moving.last
        stages = [stage for script in scripts for stage in script.stages]
        advance = _advance.stage(1, picks, np.zeros(1, np.int64), self._pick)
        Script(self._threads, advance, *stages).run(len(picks))


@threaded
def _advance(_: int, picks: Any, done: Any, pick: Any) -> None:
    for chain in range(len(pick)):
        pick[chain] = picks[done[0], chain]
    done[0] += 1
