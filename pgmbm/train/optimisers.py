"""Ways to climb the penalised log-likelihood, one step at a time."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.train.coordinates import Coordinates


class Slope(NamedTuple):
    """The gradient of a batch's mean log-likelihood, and that mean where it is known."""

    gradient: Array
    log_likelihood: float | None = None


Objective: TypeAlias = Callable[[Array], Slope]
MomentumStep: TypeAlias = Callable[[Array, Array, Array, Array, float, float], None]


class Optimiser(Protocol):
    #: True once no step can gain anything.
    is_done: bool

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        """Move the coordinates' values in place; return the slope from before the move."""


class Momentum:
    """Mocanu et al., Eq. 7: step = momentum * last step + rate * (gradient - decay * values)."""

    is_done = False

    def __init__(self, coordinates: Coordinates, kernel: MomentumStep) -> None:
        self._coordinates, self._kernel = coordinates, kernel
        self._velocity = np.zeros_like(coordinates.values)

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        values, decay = self._coordinates.values, self._coordinates.decay
        slope = objective(values)
        self._kernel(values, self._velocity, slope.gradient, decay, rate, momentum)
        self._coordinates.project(values)
        return slope


class LBFGS:
    """Limited-memory BFGS with a backtracking search, for an objective free of noise.

    scipy's own driver runs to the end in one call, and cannot back away from weights that leave
    Gaussian units without a distribution.
    """

    def __init__(self, coordinates: Coordinates, memory: int = 20) -> None:
        self._coordinates = coordinates
        self._moves: deque[tuple[Array, Array]] = deque(maxlen=memory)
        self._slope: Slope | None = None
        self.is_done = False

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        coordinates, values = self._coordinates, self._coordinates.values
        slope = self._slope or objective(values)
        height, ascent = self._penalised(values, slope)
        move = coordinates.within_bounds(values, self._direction(ascent))
        for _ in range(40):
            trial = values + move
            coordinates.project(trial)
            promise = ascent @ (trial - values)
            if promise <= 1e-15 * max(1, abs(height)):
                break
            self._slope = objective(trial)
            new_height, new_ascent = self._penalised(trial, self._slope)
            if new_height >= height + 1e-4 * promise:
                if (trial - values) @ (ascent - new_ascent) > 0:
                    self._moves.append((trial - values, ascent - new_ascent))
                values[:] = trial
                return slope
            move /= 2
        self._slope, self.is_done = slope, not self._moves
        self._moves.clear()  # the next step tries the plain gradient
        return slope

    def _penalised(self, values: Array, slope: Slope) -> tuple[float, Array]:
        assert slope.log_likelihood is not None
        pull = self._coordinates.decay * values
        ascent = self._coordinates.within_bounds(values, slope.gradient - pull)
        return slope.log_likelihood - float(pull @ values) / 2, ascent

    def _direction(self, ascent: Array) -> Array:
        from scipy.optimize import LbfgsInvHessProduct

        if not self._moves:
            return ascent / max(1.0, float(np.linalg.norm(ascent)))
        moves, changes = map(np.array, zip(*self._moves, strict=True))
        scale = (moves[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
        return scale * LbfgsInvHessProduct(moves, scale * changes).matvec(ascent)
