"""Simulated annealing (Kirkpatrick et al. 1983), on factors of any order and units of any type.

Chains take Metropolis sweeps down a `Schedule` of temperatures, and then descend to a local
minimum. Hard constraints become finite penalties, which are raised if breaking one pays.

The calls run `Annealer.run`, `Cooling.run`, and then the kernels' `cooler`.
"""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pgmbm import backends
from pgmbm.backends.interface import FORBIDDEN, Kernels, Update, kernel_weights
from pgmbm.infer.cluster import Executor, in_order
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.sampler import bursts, cut, forks, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, split
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.plan import Plan, lower

# Kernels hold inverse temperatures in float32.
_WIDEST_RATIO = 1e30


@dataclass(frozen=True, eq=False)
class Schedule:
    """Two temperatures are the ends of a geometric range. Others are each held equally long."""

    temperatures: Array

    @classmethod
    def of(cls, temperatures: Any) -> "Schedule":
        """Check what a user gave."""
        if isinstance(temperatures, Schedule):
            return temperatures
        try:
            values = np.array(temperatures, np.float64)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.ndim != 1 or not len(values):
            raise InvalidValueError(
                f"temperatures must be (hot, cold) or one for each sweep, not {temperatures!r}"
            )
        if len(faulty := values[~((values > 0) & np.isfinite(values))]):
            raise InvalidValueError(f"temperatures must be finite and above 0, not {faulty[0]:g}")
        if values.min() < values.max() / _WIDEST_RATIO:
            raise InvalidValueError(
                f"temperatures from {values.max():g} to {values.min():g} are more than "
                f"{_WIDEST_RATIO:g} times apart; narrow the range"
            )
        if len(values) == 2 and values[0] < values[1]:
            raise InvalidValueError(
                f"temperatures are (hot, cold), but {values[0]:g} is below {values[1]:g}; swap them"
            )
        return cls(values)

    @property
    def is_range(self) -> bool:
        return len(self.temperatures) == 2

    def lower(self, share: float) -> "Schedule":
        """Of a range, the part that is this share of the way up from its cold end."""
        hot, cold = self.temperatures[[0, -1]]
        return self if share == 1 else Schedule(np.array([cold * (hot / cold) ** share, cold]))

    def at(self, steps: slice, sweeps: int) -> Array:
        """The temperatures of these steps, in a run of `sweeps` that ends on the last one."""
        done = np.arange(steps.start, steps.stop) + 1
        if not self.is_range:
            return self.temperatures[(done * len(self.temperatures) - 1) // sweeps]
        hot, cold = self.temperatures
        return cold * (hot / cold) ** ((sweeps - done) / max(1, sweeps - 1))


def default_schedule(costs: Array) -> Schedule:
    """The range for a model in whose local minima single moves raise the energy by `costs`.

    At the hot end even a dear move is taken about once in a hundred tries. At the cold end a
    cheap one is rarer than that, and a typical one all but never happens.
    """
    costs = costs[costs > 1e-12 * costs.max(initial=0)]  # the rest are ties, blurred by rounding
    cheap, typical, dear = np.quantile(costs if len(costs) else 1.0, [0.1, 0.5, 0.9])
    cold = min(cheap / 6, typical / 10)
    return Schedule(np.array([max(dear / 4.5, 4 * cold), cold]))


def move_costs(plan: Plan, weights: Array, slot_values: Array) -> Array:
    """The rise in energy from each change of one discrete unit, in (states, slots) values."""
    from pgmbm.backends.scipy.sites import Fields

    layout, units = plan.layout, plan.layout.units
    values = np.ones((layout.n_rows, len(slot_values)))
    values[: layout.ones] = slot_values.T
    # A table reads a two-state unit through two indicator rows, which follow its value.
    in_tables = np.flatnonzero(layout.indicator)
    low, high = layout.indicator[in_tables], layout.indicator[in_tables] + 1
    values[high] = values[units.first_slot[in_tables]] > 0
    values[low] = 1 - values[high]
    fields = np.zeros_like(values)
    everywhere = Fields(plan, plan.free)
    fields[everywhere.rows] = everywhere(weights, values)

    own, field = values[: layout.ones], fields[: layout.ones]
    gap = field * (1 - units.low)[units.slot_unit, None]
    gap[units.first_slot[in_tables]] += fields[high] - fields[low]
    flips = np.where(own > 0, gap, -gap)[units.is_two_state[units.slot_unit]]
    present = np.add.reduceat(own * field, units.first_slot)[units.slot_unit]
    # Of a category's moves only the cheapest counts, so that every unit has one vote.
    others = np.minimum.reduceat(np.where(own > 0, np.inf, present - field), units.first_slot)
    changes = others[units.is_one_hot & (units.n_states > 1)]
    return np.append(flips, changes)


# With a deadline, bursts are this many times shorter, so that the clock is read more often.
_CLOCK_RATE = 4


class Round(NamedTuple):
    chains: int
    sweeps: int
    #: Whether chains end in the best state that they saw, and not in their last.
    keeps_best: bool
    #: Sweeps are skipped if need be, to end cold within this time.
    seconds: float
    #: Below 1, chains are only reheated, to this share of the schedule.
    heat: float = 1.0


class Spent(NamedTuple):
    sweeps: int
    seconds: float


def on_time(runs: Iterable[slice], asked: Round) -> Iterator[slice]:
    """The runs of sweeps, less those that must be skipped for the last to end in time."""
    started, last_burst = time.perf_counter(), 0.0
    for steps in runs:
        now = time.perf_counter()
        due = asked.sweeps * (now + last_burst - started) / max(asked.seconds, 1e-9)
        if steps.stop >= min(due, asked.sweeps):
            yield steps
            last_burst = time.perf_counter() - now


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

        for_start = forks(rng, pieces, lambda count: kernels.chains(count, rng))
        for_sweeps = forks(
            rng, pieces, lambda n: asked.keeps_best and self._cool(blank(n), (), rng)
        )
        items = (
            (asked, piece.stop - piece.start, None if initial is None else initial[piece], *rngs)
            for piece, *rngs in zip(pieces, for_start, for_sweeps, strict=True)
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
        start_rng: np.random.Generator,
        sweep_rng: np.random.Generator,
    ) -> tuple[Array, Spent]:
        chains = new_chains(self._kernels, self._strict_weights, count, initial, start_rng)
        spent = self._sweep(chains, asked, sweep_rng)
        return self._kernels.dump(chains), spent

    def _sweep(self, chains: Any, asked: Round, rng: np.random.Generator) -> Spent:
        started, made, schedule = time.perf_counter(), 0, self.schedule.lower(asked.heat)
        if asked.heat < 1:
            # Else the best state that a chain saw would mostly be the one that it was given.
            betas = self._unit / schedule.temperatures[[0, 0]]
            self._kernels.sweep(chains, self.weights, betas, update=Update.METROPOLIS)

        def runs() -> Iterator[Array]:
            nonlocal made
            rate = 1 if asked.seconds == math.inf else _CLOCK_RATE
            for steps in on_time(bursts(self._kernels, asked.chains, asked.sweeps, rate), asked):
                made += steps.stop - steps.start
                yield self._unit / schedule.at(steps, asked.sweeps)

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


#: Fewer chains would cost as much, and would need kernels of their own.
MIN_CHAINS = 8
_PILOT_CHAINS = 32
# Sweeps of a descent. Only strongly coupled Gaussians, or ties blurred by rounding, need so many.
_MAX_DESCENT = 10_000
# A score above this many times the smallest weight could round that weight away.
_LARGEST_EXACT_SCORE = 2.0**45
_STIFFENING = 3


class Anneals(Protocol):
    """What a search needs of `Annealer`, or of `swap_annealing.SwapAnnealer`."""

    backend: str
    executor: "Executor | None"
    schedule: Schedule
    sweeps_made: int
    seconds_sweeping: float

    def run(
        self,
        reads: int,
        sweeps: int,
        rng: np.random.Generator,
        *,
        initial: Array | None = None,
        descend: bool = True,
        deadline: float = math.inf,
    ) -> Array: ...

    def stiffen(self, rng: np.random.Generator) -> bool: ...


class Annealer:
    """For a model without inputs or linear constraints.

    `schedule` defaults to one measured on a few quenched chains.
    """

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        job: tuple[int, float],
        schedule: Schedule | None,
        rng: np.random.Generator,
    ) -> None:
        """`job` is the chains and sweeps to come, which decide the backend."""
        self.model, self.executor = model, runtime.executor
        self.kernels = runtime.kernels(lower(model), *job)
        self.backend = self.kernels.name
        self.sweeps_made, self.seconds_sweeping = 0, 0.0
        self._given, self.is_schedule_given = schedule, schedule is not None
        weights = parameters(model)
        sizes = np.abs(weights[weights > -np.inf])
        # A descent must feel the smallest weight beside the largest.
        smallest = max(sizes[sizes > 0].min(), 1e-12 * sizes.max()) if sizes.any() else 1.0
        self._strict_weights = kernel_weights(weights / power_of_two(smallest))
        self._score_is_exact = (
            not len(model.units.gaussians)
            and not self.kernels.plan.layout.blocks
            and np.abs(self._strict_weights).sum(dtype=float) < _LARGEST_EXACT_SCORE
        )
        self._sufficient_penalty = 2 * sizes.sum()  # no violation can pay for this
        self._penalty = _first_penalty(model) if len(sizes) < len(weights) else math.inf
        self._is_too_soft = False
        self._calibrate(rng)

    def run(
        self,
        reads: int,
        sweeps: int,
        rng: np.random.Generator,
        *,
        initial: Array | None = None,
        descend: bool = True,
        deadline: float = math.inf,
        heat: float = 1.0,
    ) -> Array:
        """(reads, units) states. Sweeps are skipped if need be, to end cold by the `deadline`."""
        kernels, count = self.kernels, max(reads, MIN_CHAINS)
        asked = Round(count, sweeps, descend, deadline - time.perf_counter(), heat)
        starts = None if initial is None else initial[np.arange(count) % len(initial)]
        chains, spent = self._cooling.run(asked, starts, rng, self.executor)
        self.sweeps_made += spent.sweeps
        self.seconds_sweeping += spent.seconds
        if sweeps and self._penalty < self._sufficient_penalty:
            # Checked before the descent, which would hide the fault by repairing constraints.
            best = kernels.score(chains, self._cooling.weights).argmax()
            self._is_too_soft = kernels.score(chains, self._strict_weights)[best] < -FORBIDDEN / 2
        values = self.descend(chains) if descend else kernels.read(chains)
        return self.model.units.values_from_slots(values[:reads])

    def stiffen(self, rng: np.random.Generator) -> bool:
        """Raise the penalty on hard constraints, if breaking one paid best in the last run."""
        if not self._is_too_soft:
            return False
        self._penalty, self._is_too_soft = _STIFFENING * self._penalty, False
        self._calibrate(rng)
        return True

    def _calibrate(self, rng: np.random.Generator) -> None:
        finite = _with_penalty(self.model, self._penalty)
        self.schedule = self._given or default_schedule(self._pilot_costs(finite, rng))
        weights = finite, self.schedule, self._strict_weights
        self._cooling = Cooling(self.model, self.kernels, *weights)

    def _pilot_costs(self, weights: Array, rng: np.random.Generator) -> Array:
        if not self.model.n_units:
            return np.empty(0)
        chains = new_chains(self.kernels, self._strict_weights, _PILOT_CHAINS, None, rng)
        minima = self.descend(chains, 20)
        few = next(row_chunks(len(minima), self.model.units.n_slots + self.model.n_parameters))
        return move_costs(self.kernels.plan, weights, minima[few])

    def descend(self, chains: Any, limit: int = _MAX_DESCENT) -> Array:
        """Give each unit its best state until none moves. Returns (chains, slots) values."""
        has_gaussians = len(self.model.units.gaussians) > 0
        # Scores are far cheaper to compare than states, but can round a small gain away.
        scores = self.kernels.score(chains, self._strict_weights)
        for _ in range(limit):
            self.kernels.sweep(chains, self._strict_weights, update=Update.DESCEND)
            earlier, scores = scores, self.kernels.score(chains, self._strict_weights)
            if (scores <= earlier).all():
                break
        before = self.kernels.read(chains)
        if self._score_is_exact and np.array_equal(scores, earlier):
            return before
        for _ in range(limit):
            self.kernels.sweep(chains, self._strict_weights, update=Update.DESCEND)
            after = self.kernels.read(chains)
            if np.array_equal(before, after) or (
                has_gaussians and np.allclose(before, after, rtol=1e-6, atol=1e-6 * self._spread)
            ):
                break
            before = after
        return after

    @property
    def _spread(self) -> Array:
        return self.model.units.sigma[self.model.units.slot_unit]


def _first_penalty(model: Model) -> float:
    """Small beside what one move can gain, since chains must cross forbidden states to mix."""
    units = model.units
    swing = np.zeros(len(units))
    for group in model.products.values():
        np.add.at(swing, units.slot_unit[group.index], 2 * np.abs(group.weights)[:, None])
    for group in model.table_groups:
        entries = np.ma.masked_invalid(group.weights.reshape(len(group), -1))
        np.add.at(swing, group.index, entries.ptp(axis=1).filled(0)[:, None])
    return swing.max() / 6 or 1.0


def _with_penalty(model: Model, penalty: float) -> Array:
    """The parameters, with each forbidden entry `penalty` below the rest of its table."""
    weights = parameters(model)
    for tables in split(model, weights)[0][len(model.products) :]:
        entries = tables.reshape(len(tables), -1)
        worst = np.ma.masked_invalid(entries).min(axis=1, keepdims=True).filled(0)
        np.copyto(entries, worst - penalty, where=entries == -np.inf)
    return weights
