"""Ways to climb the penalised log-likelihood, one step at a time."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.train.centring import Centring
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

    def state(self) -> dict[str, Array]:
        """Its memory, on the host. All but scalars have an entry a parameter on their last axis."""

    def restore(self, state: dict[str, Array]) -> None: ...


class Momentum:
    """Mocanu et al., Eq. 7: step = momentum * last step + rate * (gradient - decay * values)."""

    is_done = False

    def __init__(
        self, coordinates: Coordinates, kernel: MomentumStep, centring: Centring | None = None
    ) -> None:
        self._coordinates, self._kernel, self._centring = coordinates, kernel, centring
        self._no_decay = np.zeros_like(coordinates.decay)
        self._velocity: Array | None = None

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        values, decay = self._coordinates.values, self._coordinates.decay
        slope = objective(values)
        if self._velocity is None:
            self._velocity = np.zeros_like(slope.gradient)  # it need be no more precise than that
        gradient = slope.gradient
        if self._centring is not None:
            gradient, decay = self._coordinates.ascent(slope.gradient), self._no_decay
            self._centring.gradient(gradient)
            self._centring.step(gradient)
        self._kernel(values, self._velocity, gradient, decay, rate, momentum)
        (self._centring or self._coordinates).project(values)
        return slope

    def state(self) -> dict[str, Array]:
        velocity = self._velocity
        return {} if velocity is None else {"velocity": self._coordinates.arrays.get(velocity)}

    def restore(self, state: dict[str, Array]) -> None:
        self._velocity = self._coordinates.arrays.put(state["velocity"].copy())


class Adam:
    """Kingma and Ba 2015, with `momentum` as their beta 1, on the penalised gradient."""

    is_done = False
    _SQUARES_MEMORY, _EPSILON = 0.999, 1e-8

    def __init__(self, coordinates: Coordinates, centring: Centring | None = None) -> None:
        self._coordinates, self._centring = coordinates, centring
        #: Running means of the gradient and its square, and the weight that each has gathered.
        self._moments = coordinates.arrays.put(np.zeros((2, len(coordinates.values)), np.float32))
        self._gathered = [0.0, 0.0]

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        values = self._coordinates.values
        slope = objective(values)
        ascent = self._coordinates.ascent(slope.gradient).astype(np.float32, copy=False)
        if self._centring is not None:
            self._centring.gradient(ascent)
        # The epsilon in the square also keeps a vanishing gradient out of the slow subnormal range.
        news = ascent + np.float32(1e-30), ascent**2 + np.float32(self._EPSILON**2)
        for power, memory in enumerate((momentum, self._SQUARES_MEMORY)):
            moment, new = self._moments[power], news[power]
            moment -= new
            moment *= memory
            moment += new
            self._gathered[power] = memory * self._gathered[power] + 1 - memory
        step = np.divide(self._moments[0], np.sqrt(self._moments[1], out=ascent), out=ascent)
        step *= rate * self._gathered[1] ** 0.5 / self._gathered[0]
        step[self._coordinates.fixed] = 0
        if self._centring is not None:
            self._centring.step(step)
        values += step
        (self._centring or self._coordinates).project(values)
        return slope

    def state(self) -> dict[str, Array]:
        first, second = map(np.array, self._gathered)
        moments = self._coordinates.arrays.get(self._moments)
        return {"moments": moments, "first": first, "second": second}

    def restore(self, state: dict[str, Array]) -> None:
        self._moments[:] = self._coordinates.arrays.put(state["moments"])
        self._gathered = [float(state["first"]), float(state["second"])]


class _Point(NamedTuple):
    """The penalised log-likelihood at `values`, and its gradient."""

    values: Array
    slope: Slope
    height: float
    ascent: Array


class LBFGS:
    """Limited-memory BFGS within bounds, for an objective free of noise.

    scipy's own driver runs to the end in one call, and cannot back away from weights that leave
    Gaussian units without a distribution.
    """

    _MEMORY, _MAX_TRIALS = 20, 50

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        #: Each step, and how much the ascent fell over it.
        self._steps: deque[tuple[Array, Array]] = deque(maxlen=self._MEMORY)
        self._here: _Point | None = None
        self.is_done = False

    def step(self, objective: Objective, rate: float, momentum: float) -> Slope:
        here = self._here or self._point(objective, self._coordinates.values.copy())
        there = self._search(objective, here)
        if there is here and self._steps:
            self._steps.clear()  # what is left is to try the plain gradient
            there = self._search(objective, here)
        self._steps.append((there.values - here.values, here.ascent - there.ascent))
        self._here, self.is_done = there, there is here
        self._coordinates.values[:] = there.values
        return here.slope

    def state(self) -> dict[str, Array]:
        shape = len(self._steps), 2, len(self._coordinates.values)
        return {"steps": np.reshape(self._steps, shape)}

    def restore(self, state: dict[str, Array]) -> None:
        self._steps.extend((move, fall) for move, fall in state["steps"])

    def _point(self, objective: Objective, values: Array) -> _Point:
        slope, pull = objective(values), self._coordinates.decay * values
        assert slope.log_likelihood is not None
        height = slope.log_likelihood - float(pull @ values) / 2
        return _Point(values, slope, height, slope.gradient - pull)

    def _search(self, objective: Objective, here: _Point) -> _Point:
        """Double, then bisect, to a step that meets the weak Wolfe conditions; or stay `here`."""
        direction, best = self._direction(here), here
        short, length, long = 0.0, 1.0, np.inf
        for _ in range(self._MAX_TRIALS):
            values = here.values + length * direction
            self._coordinates.project(values)
            move = values - here.values
            promise = here.ascent @ move
            if abs(promise) <= 1e-15 * max(1, abs(here.height)):  # lost in rounding
                break
            there = self._point(objective, values)
            if best.height < there.height < np.inf and there.height >= here.height + 1e-4 * promise:
                best, short = there, length
                if there.ascent @ move <= 0.9 * promise:
                    break
            elif np.array_equal(values, best.values):  # bounds hold it there
                break
            else:
                long = length
            length = min(2 * length, (short + long) / 2)
        return best

    def _direction(self, here: _Point) -> Array:
        """The quasi-Newton step for the coordinates that no bound holds."""
        from scipy.optimize import LbfgsInvHessProduct

        ascent = self._coordinates.within_bounds(here.values, here.ascent)
        is_loose = ascent == here.ascent
        steps = list(self._steps)
        if not is_loose.all():
            steps = [(move * is_loose, fall * is_loose) for move, fall in steps]
        steps = [(move, fall) for move, fall in steps if move @ fall > 0]
        if not steps:
            return ascent / max(1.0, float(np.linalg.norm(ascent)))
        moves, falls = map(np.array, zip(*steps, strict=True))
        scale = (moves[-1] @ falls[-1]) / (falls[-1] @ falls[-1])
        falls *= scale  # scipy starts from the identity, not from this multiple of it
        direction = scale * LbfgsInvHessProduct(moves, falls).matvec(ascent)
        return self._coordinates.within_bounds(here.values, direction)
