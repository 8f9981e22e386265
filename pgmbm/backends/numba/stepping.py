"""A step of training as three scripts, which are bound once and can run on without Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN, Centres
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.sites import unsigned
from pgmbm.backends.numba.threads import Script, Stage, threaded
from pgmbm.backends.remembering import LastResult
from pgmbm.ir.arguments import Array

_PIECE = 2**14
#: Places in a step's *pace*, which its stages read as they run. The last says whether moving the
#: values also narrows them.
_RATE, _MOMENTUM, _NARROWS = range(3)


def pieces_of(size: int) -> int:
    return -(-size // _PIECE)


@kernel(inline=True)
def span(piece: int, size: int) -> Any:
    return unsigned(piece * _PIECE), unsigned(min(size, (piece + 1) * _PIECE))


def narrowing(threads: int | None, parameters: Array, weights: Array) -> Script:
    return Script(threads, _narrow.stage(pieces_of(len(weights)), parameters, weights))


@threaded
def _narrow(piece: int, parameters: Any, weights: Any) -> None:
    for i in range(*span(piece, len(weights))):
        weight = np.float32(parameters[i])
        weights[i] = np.float32(-FORBIDDEN) if weight < np.float32(-FORBIDDEN) else weight


@kernel(inline=True)
def _move(own: Any, vectors: Any, ascent: Any, pace: Any) -> None:
    """The slice `own` of the values, along an ascent that covers just those."""
    values, velocity, weights = vectors[0][own], vectors[1][own], vectors[4][own]
    rate, momentum = velocity.dtype.type(pace[_RATE]), velocity.dtype.type(pace[_MOMENTUM])
    for i in range(unsigned(len(values))):
        velocity[i] = momentum * velocity[i] + rate * ascent[i]
        values[i] += velocity[i]
    for i in range(unsigned(len(values) if pace[_NARROWS] else 0)):
        weights[i] = values[i]


@threaded
def _momentum_step(piece: int, vectors: Any, pace: Any) -> None:
    values, velocity, gradient, decay, weights = vectors
    first, stop = span(piece, len(values))
    rate, momentum = pace[_RATE], pace[_MOMENTUM]
    for i in range(first, stop):
        velocity[i] = momentum * velocity[i] + rate * (gradient[i] - decay[i] * values[i])
        values[i] += velocity[i]
    for i in range(first, stop if pace[_NARROWS] else first):
        weights[i] = values[i]


def _centred_stepping(vectors: tuple[Array, ...], pace: Array, centres: Centres) -> list[Stage]:
    """Every block reads the biases' ascent before any takes its part back from it."""
    ascent, moving, giving_back = np.empty(centres.n_biases, np.float32), [], []
    for block, left, right in centres.blocks:
        (height, width), rows = block.shape, max(1, 2 * _PIECE // block.shape[1])
        sides = ascent[left], centres.means[block.left], ascent[right], centres.means[block.right]
        sums = np.empty(height, np.float32), np.empty((-(-height // rows), 2, width), np.float32)
        place = block.first, block.stride, rows
        moving.append(_move_block.stage(len(sums[1]), place, vectors, pace, sides, sums))
        giving_back.append(_give_back.stage(1, ascent[left], ascent[right], sums))
    first, last = (_biases.stage(1, vectors, pace, ascent, moves) for moves in (False, True))
    return [first, *moving, *giving_back, last]


@threaded
def _biases(_: int, vectors: Any, pace: Any, ascent: Any, moves: bool) -> None:
    if moves:
        _move(slice(0, len(ascent)), vectors, ascent, pace)
        return
    for i in range(len(ascent)):
        ascent[i] = vectors[2][i] - vectors[3][i] * vectors[0][i]


@threaded
def _move_block(strip: int, place: Any, vectors: Any, pace: Any, sides: Any, sums: Any) -> None:
    """Some rows of a block, along the centred gradient. `sums` get what the biases give back."""
    (first, stride, n_rows), (left, left_means, right, right_means) = place, sides
    by_right, ascent, columns = sums[1][strip, 0], sums[1][strip, 1], range(unsigned(len(right)))
    for i in columns:
        by_right[i] = 0
    for row in range(strip * n_rows, min(len(left), (strip + 1) * n_rows)):
        own = slice(first + row * stride, first + row * stride + len(right))
        values, gradient, decay = vectors[0][own], vectors[2][own], vectors[3][own]
        bias, mean, by_left = left[row], left_means[row], np.float32(0)
        for i in columns:
            shift = bias * right_means[i] + mean * right[i]
            ascent[i] = gradient[i] - decay[i] * np.float32(values[i]) - shift
        for i in columns:
            by_left += ascent[i] * right_means[i]
            by_right[i] += ascent[i] * mean
        _move(own, vectors, ascent, pace)
        sums[0][row] = by_left


@threaded
def _give_back(_: int, left: Any, right: Any, sums: Any) -> None:
    for i in range(unsigned(len(left))):
        left[i] -= sums[0][i]
    for strip in sums[1]:
        for i in range(unsigned(len(right))):
            right[i] -= strip[0, i]


class Step:
    def __init__(self, threads: int | None, n_parameters: int) -> None:
        self._threads, self._pace = threads, np.zeros(3)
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

    def move(
        self, vectors: tuple[Array, ...], rate: float, momentum: float, centres: Centres | None
    ) -> None:
        """`vectors` are the values, the velocity, the gradient and the decay."""

        def script(centres: Centres | None, *given: Array) -> Script:
            if centres is not None:
                return Script(self._threads, *_centred_stepping(given, self._pace, centres))
            return Script(
                self._threads, _momentum_step.stage(pieces_of(len(given[0])), given, self._pace)
            )

        self._pace[:] = rate, momentum, False
        self._moving.of(script, centres, *vectors, self._weights).run()

    def repeat(self, picks: Array, rates: Array) -> None:
        """All three again as they last ran, for each row of `picks` and each of `rates`."""
        self._narrowing.last.run()
        self._pace[_NARROWS] = True  # while the values are in cache
        advance = _advance.stage(1, picks, rates, np.zeros(1, np.int64), self._pick, self._pace)
        stages = *self._diverging.last.stages, *self._moving.last.stages
        Script(self._threads, advance, *stages).run(len(picks))


@threaded
def _advance(_: int, picks: Any, rates: Any, done: Any, pick: Any, pace: Any) -> None:
    for chain in range(len(pick)):
        pick[chain] = picks[done[0], chain]
    pace[_RATE] = rates[done[0]]
    done[0] += 1
