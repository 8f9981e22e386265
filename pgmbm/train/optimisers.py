"""Optimisers, which climb the penalised log-likelihood one step at a time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.train.objective import Gradient, Objective
from pgmbm.train.parameter_map import Centring, ParameterMap

#: Free parameters -> the gradient there, on the current batch.
GradientAt: TypeAlias = Callable[[Array], Gradient]


@dataclass
class Optimiser:
    map: ParameterMap
    centring: Centring | None
    #: It has the backend's kernels for steps of momentum.
    stepper: Objective
    batch_size: int
    #: True once no step can gain anything.
    is_done: bool = False

    def __post_init__(self) -> None:
        """Set up the state."""

    @property
    def centres_in_kernels(self) -> bool:
        return bool(self.centring and self.centring.centres and self.stepper.takes_centres)

    def step(self, objective: GradientAt, rate: float, momentum: float) -> Gradient:
        """Move the map's values in place. Returns the gradient from before the move."""
        raise NotImplementedError

    def state(self) -> dict[str, Array]:
        """On the host. All but scalars have one entry a parameter on their last axis."""
        raise NotImplementedError

    def restore(self, state: dict[str, Array]) -> None:
        raise NotImplementedError


class Momentum(Optimiser):
    """Mocanu et al., Eq. 7: step = momentum * last step + rate * (gradient - decay * values)."""

    _velocity: Array | None = None

    def step(self, objective: GradientAt, rate: float, momentum: float) -> Gradient:
        gradient = objective(self.map.values)
        vector, decay = gradient.vector, self.map.decay
        if self._velocity is None:
            self._velocity = np.zeros_like(vector)  # it need be no more precise than that
        move = self.stepper.momentum_step
        if self.centring is not None and self.centres_in_kernels:
            move = partial(move, centres=self.centring.centres)
        elif self.centring is not None:
            vector, decay = self.map.ascent(vector), self._no_decay
            self.centring.gradient(vector)
            self.centring.step(vector)
        move(self.map.values, self._velocity, vector, decay, rate, momentum)
        (self.centring or self.map).project(self.map.values)
        return gradient

    @cached_property
    def _no_decay(self) -> Array:
        return np.zeros_like(self.map.decay)

    def state(self) -> dict[str, Array]:
        return {} if self._velocity is None else {"velocity": self.map.arrays.get(self._velocity)}

    def restore(self, state: dict[str, Array]) -> None:
        self._velocity = self.map.arrays.put(state["velocity"].copy())


class Adam(Optimiser):
    """Kingma and Ba 2015, with `momentum` as their beta 1, on the penalised gradient."""

    _BETA_2, _EPSILON = 0.999, 1e-8

    def __post_init__(self) -> None:
        #: Running means of the gradient and its square, and their bias corrections.
        self._moments = self.map.arrays.put(np.zeros((2, len(self.map.values)), np.float32))
        self._corrections = [0.0, 0.0]

    def step(self, objective: GradientAt, rate: float, momentum: float) -> Gradient:
        values = self.map.values
        gradient = objective(values)
        ascent = self.map.ascent(gradient.vector).astype(np.float32, copy=False)
        if self.centring is not None:
            self.centring.gradient(ascent)
        # The small constants keep a vanishing gradient out of the slow subnormal range.
        news = ascent + np.float32(1e-30), ascent**2 + np.float32(self._EPSILON**2)
        for power, beta in enumerate((momentum, self._BETA_2)):
            moment, new = self._moments[power], news[power]
            moment -= new
            moment *= beta
            moment += new
            self._corrections[power] = beta * self._corrections[power] + 1 - beta
        step = self._scaled(ascent, rate)
        step[self.map.fixed] = 0
        if self.centring is not None:
            self.centring.step(step)
        values += step
        (self.centring or self.map).project(values)
        return gradient

    def _scaled(self, ascent: Array, rate: float) -> Array:
        """The step, once the moments include `ascent`, which may be overwritten."""
        step = np.divide(self._moments[0], np.sqrt(self._moments[1], out=ascent), out=ascent)
        step *= rate * self._corrections[1] ** 0.5 / self._corrections[0]
        return step

    def state(self) -> dict[str, Array]:
        first, second = map(np.array, self._corrections)
        moments = self.map.arrays.get(self._moments)
        return {"moments": moments, "first": first, "second": second}

    def restore(self, state: dict[str, Array]) -> None:
        self._moments[:] = self.map.arrays.put(state["moments"])
        self._corrections = [float(state["first"]), float(state["second"])]


class DampedAdam(Adam):
    """Adam, with short steps along the few directions in which the likelihood curves most.

    Those set the odds of whole clusters, which one plain step can move by many nats. With Adam's
    scales D and the Fisher matrix F, the step is the implicit (1 / (rate D) + F / reach)^-1 g. So
    it never goes further along any direction than `reach` times Newton's step. F is the covariance
    of a row's statistics, and so shows in the differences between successive gradients. A sketch
    of low rank keeps its leading part, as in Povey et al. 2015.
    """

    _REACH, _RANK, _MOST_VALUES = 0.3, 16, 2**24
    #: The sketch forgets over about this many steps.
    _MEMORY = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        size = len(self.map.values)
        self._rank = rank = min(size, int(np.clip(self._MOST_VALUES // size, 2, self._RANK)))
        #: In Adam's scales: orthogonal rows whose squares add up to F, and then new differences.
        self._sketch = self.map.arrays.put(np.zeros((2 * rank, size), np.float32))
        self._last = self.map.arrays.put(np.zeros(size, np.float32))
        self._curvatures, self._count = np.zeros(rank), 0

    def _scaled(self, ascent: Array, rate: float) -> Array:
        arrays, rank = self.map.arrays, self._rank
        root = np.sqrt(np.sqrt(self._moments[1]))
        np.divide(np.float32(self._corrections[1] ** 0.25), root, out=root)
        new = self._sketch[rank + self._count % rank]
        np.multiply(np.subtract(ascent, self._last, out=new), root, out=new)
        self._last[:] = ascent
        self._count += 1
        if self._count % rank == 0:
            self._fold()
        step, leading = np.multiply(self._moments[0], root, out=ascent), self._sketch[:rank]
        shrinking = rate / (self._REACH + rate * self._curvatures)
        step -= (leading @ step * arrays.put(shrinking.astype(np.float32))) @ leading
        step *= root
        step *= rate / self._corrections[0]
        return step

    def _fold(self) -> None:
        """Take the new differences into the leading rows."""
        arrays, rank = self.map.arrays, self._rank
        share = rank / min(self._count, self._MEMORY)
        # A difference of two means over a batch has 2 / batch_size of one row's covariance.
        scales = np.repeat([1 - share, share / rank * self.batch_size / 2], rank) ** 0.5
        gram = arrays.get(self._sketch @ self._sketch.T) * np.outer(scales, scales)
        if not np.isfinite(gram).all():  # the learner reports the divergence
            return
        mixing = np.linalg.eigh(gram)[1][:, rank:].T * scales
        leading = self._sketch[:rank]
        leading[:] = arrays.put(mixing.astype(np.float32)) @ self._sketch
        self._curvatures = arrays.get((leading * leading).sum(axis=1)).astype(float)

    def state(self) -> dict[str, Array]:
        own = {"sketch": self._sketch, "last": self._last}
        own = {name: self.map.arrays.get(array) for name, array in own.items()}
        return super().state() | own | {"count": np.array(self._count)}

    def restore(self, state: dict[str, Array]) -> None:
        super().restore(state)
        arrays, leading = self.map.arrays, self._sketch[: self._rank]
        self._sketch[:], self._last[:] = arrays.put(state["sketch"]), arrays.put(state["last"])
        self._curvatures = arrays.get((leading * leading).sum(axis=1)).astype(float)
        self._count = int(state["count"])


class _Point(NamedTuple):
    """The penalised log-likelihood at `values`, and its gradient."""

    values: Array
    gradient: Gradient
    height: float
    ascent: Array


class LBFGS(Optimiser):
    """Limited-memory BFGS within bounds, for an objective free of noise.

    scipy's own driver runs to the end in one call, and cannot back away from weights that leave
    Gaussian units without a distribution.
    """

    _MEMORY, _MAX_TRIALS = 20, 50

    def __post_init__(self) -> None:
        #: Each step, and the fall of the penalised gradient over it: the usual (s, y).
        self._steps: deque[tuple[Array, Array]] = deque(maxlen=self._MEMORY)
        self._here: _Point | None = None

    def step(self, objective: GradientAt, rate: float, momentum: float) -> Gradient:
        here = self._here or self._point(objective, self.map.values.copy())
        there = self._search(objective, here)
        if there is here and self._steps:
            self._steps.clear()  # what is left is to try the plain gradient
            there = self._search(objective, here)
        self._steps.append((there.values - here.values, here.ascent - there.ascent))
        self._here, self.is_done = there, there is here
        self.map.values[:] = there.values
        return here.gradient

    def state(self) -> dict[str, Array]:
        shape = len(self._steps), 2, len(self.map.values)
        return {"steps": np.reshape(self._steps, shape)}

    def restore(self, state: dict[str, Array]) -> None:
        self._steps.extend((move, fall) for move, fall in state["steps"])

    def _point(self, objective: GradientAt, values: Array) -> _Point:
        gradient, pull = objective(values), self.map.decay * values
        assert gradient.log_likelihood is not None
        height = gradient.log_likelihood - float(pull @ values) / 2
        return _Point(values, gradient, height, gradient.vector - pull)

    def _search(self, objective: GradientAt, here: _Point) -> _Point:
        """Double, then bisect, to a step that meets the weak Wolfe conditions; or stay `here`."""
        direction, best = self._direction(here), here
        short, length, long = 0.0, 1.0, np.inf
        for _ in range(self._MAX_TRIALS):
            values = here.values + length * direction
            self.map.project(values)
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

        ascent = self.map.within_bounds(here.values, here.ascent)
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
        return self.map.within_bounds(here.values, direction)


OPTIMISERS: dict[str, type[Optimiser]] = {
    "momentum": Momentum,
    "adam": Adam,
    "damped_adam": DampedAdam,
    "lbfgs": LBFGS,
}
