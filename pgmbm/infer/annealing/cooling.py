"""The sweeps of an annealing run, which are the part that workers can share."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmbm import backends
from pgmbm.backends.interface import Kernels, Update, kernel_weights
from pgmbm.infer.annealing.schedule import Schedule
from pgmbm.infer.cluster import Executor, in_order
from pgmbm.infer.pieces import bursts, cut, forks
from pgmbm.infer.sampler import neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.lower.plan import lower

# Against a deadline, the clock is read this many times as often as Python usually gets a turn.
_CLOCK_RATE = 4


class Round(NamedTuple):
    chains: int
    sweeps: int
    #: Whether chains end in the best state that they saw, and not in their last.
    keeps_best: bool
    #: Sweeps are skipped if need be, to end cold within this time.
    seconds: float


class Spent(NamedTuple):
    sweeps: int
    seconds: float


class Cooling:
    """A model's kernels, bound to finite `parameters` and to a schedule."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels[Any],
        parameters: Array,
        schedule: Schedule,
        strict_weights: Array,
    ) -> None:
        self._model, self._kernels, self._parameters = model, kernels, parameters
        self.schedule, self._strict_weights = schedule, strict_weights
        self._unit = power_of_two(schedule.temperatures.min())
        self.weights = kernel_weights(parameters / self._unit)
        in_units = schedule.temperatures / self._unit
        self._cool = kernels.cooler(self.weights, in_units.max(), in_units.min())

    def __reduce__(self) -> tuple[Any, ...]:
        machine = self._kernels.name, self._kernels.threads or 1
        rest = self._parameters, self.schedule, self._strict_weights
        return _on_worker, (self._model, *machine, *rest)

    def run(
        self,
        asked: Round,
        initial: Array | None,
        rng: np.random.Generator,
        executor: "Executor | None",
    ) -> tuple[Any, Spent]:
        """The chains after their sweeps. `initial` has a state for each."""
        kernels, started = self._kernels, time.perf_counter()
        pieces = cut(kernels, asked.chains, executor)
        # A timed round need not be repeatable, and in one piece it keeps to its time.
        is_whole = executor is None and (len(pieces) == 1 or asked.seconds < math.inf)
        if is_whole or not asked.sweeps:
            chains = new_chains(kernels, self._strict_weights, asked.chains, initial, rng)
            return chains, self._sweep(chains, asked, rng)

        def blank(count: int) -> Any:
            return kernels.chains(count, np.random.default_rng(0))

        births = forks(rng, pieces, lambda count: kernels.chains(count, rng))
        lives = forks(rng, pieces, lambda n: asked.keeps_best and self._cool(blank(n), (), rng))
        items = (
            (asked, piece.stop - piece.start, None if initial is None else initial[piece], *rngs)
            for piece, *rngs in zip(pieces, births, lives, strict=True)
        )
        values, spent = zip(*in_order(executor, Cooling._piece, (self,), items), strict=True)
        chains = blank(asked.chains)
        kernels.load(chains, np.concatenate(values), None)
        return chains, Spent(min(each.sweeps for each in spent), time.perf_counter() - started)

    def _piece(
        self,
        asked: Round,
        count: int,
        initial: Array | None,
        birth: np.random.Generator,
        life: np.random.Generator,
    ) -> tuple[Array, Spent]:
        chains = new_chains(self._kernels, self._strict_weights, count, initial, birth)
        spent = self._sweep(chains, asked, life)
        return self._kernels.dump(chains), spent

    def _sweep(self, chains: Any, asked: Round, rng: np.random.Generator) -> Spent:
        started, made = time.perf_counter(), 0

        def runs() -> Iterator[Array]:
            nonlocal made
            rate, last_burst = 1 if asked.seconds == math.inf else _CLOCK_RATE, 0.0
            for steps in bursts(self._kernels, asked.chains, asked.sweeps, rate):
                now = time.perf_counter()
                due = asked.sweeps * (now + last_burst - started) / max(asked.seconds, 1e-9)
                if steps.stop >= min(due, asked.sweeps):
                    made += steps.stop - steps.start
                    yield self._unit / self.schedule.at(steps, asked.sweeps)
                    last_burst = time.perf_counter() - now

        if not asked.keeps_best:
            for betas in runs():
                self._kernels.sweep(chains, self.weights, betas, update=Update.METROPOLIS)
        elif asked.sweeps:
            self._cool(chains, runs(), rng)
        return Spent(made, time.perf_counter() - started)


def _on_worker(model: Model, backend: str, threads: int, *rest: Any) -> Cooling:
    return Cooling(model, backends.build(backend, lower(model), threads), *rest)


def new_chains(
    kernels: Kernels[Any],
    weights: Array,
    count: int,
    initial: Array | None,
    rng: np.random.Generator,
) -> Any:
    """In the `initial` states, or else anywhere."""
    chains, units = kernels.chains(count, rng), kernels.plan.layout.units
    if initial is None:
        kernels.sweep(chains, weights, np.zeros(1), start=neutral_start(units))
    else:
        kernels.write(chains, np.arange(len(units)), initial, np.arange(count))
    return chains


def power_of_two(scale: float) -> float:
    """The nearest one, as dividing by it rounds no weight."""
    return 2.0 ** round(math.log2(scale))
