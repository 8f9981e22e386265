"""Seeking states of low energy: the problem that is posed, and rounds of annealing on it.

`anneal` reduces the model to a `Problem`, runs `annealing.Annealer` for a number of sweeps or of
seconds, and judges the states on the model as the user gave it.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pgmbm.infer.annealing import Annealer, Schedule
from pgmbm.infer.query import given
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed, flag, generator, positive, whole
from pgmbm.ir.condition import condition
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.parameters import energies, parameters, products_at, with_parameters
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units
from pgmbm.passes.basis import with_cheapest_factors
from pgmbm.passes.decimation import Rewrite, maximise_low_degree


@dataclass(frozen=True, eq=False)
class Problem:
    """`sign` times the energy of `original` is to be minimised, by annealing `model`."""

    original: Model
    model: Model
    sign: int
    #: No state of `model` has a lower energy.
    bound: float
    _fixed: Array
    _values: Array
    _rewrite: Rewrite | None

    def restrict(self, states: Array) -> Array:
        """States of `original` as states of `model`."""
        everyone = self.original.units
        stride = everyone.position.max(initial=0) + 1

        def identities(units: Units) -> Array:
            return units.group * stride + units.position

        return states[:, np.isin(identities(everyone), identities(self.model.units))]

    def lift(self, states: Array, rng: np.random.Generator) -> Array:
        """States of `model` as states of `original`, as users get them."""
        if self._rewrite is not None:
            states = self._rewrite.lift(states, rng)
        if len(self._fixed):
            places = self._fixed - np.arange(len(self._fixed))
            states = np.insert(states.astype(np.float64), places, self._values, axis=1)
        return user_states(self.original.units, states)


def pose(
    model: Model, evidence: Any = None, *, maximize: bool = False, reduce: bool = True
) -> Problem:
    """Apply the evidence and the direction. With `reduce`, maximise out low-degree units."""
    fixed, (values,) = given(model, evidence)
    free = condition(model, fixed, values)
    objective = model.notes.objective
    sign = -1 if maximize and (objective is None or objective[1] > 0) else 1
    if sign < 0:
        free = _negated(free)
    bound, rewrite = _lower_bound(free), None
    if reduce and (smaller := maximise_low_degree(free)).model.n_units < free.n_units:
        free, rewrite = smaller.model, smaller
        bound = max(bound, _lower_bound(free))
    return Problem(model, with_cheapest_factors(free), sign, bound, fixed, values, rewrite)


def _negated(model: Model) -> Model:
    if len(gaussians := model.units.gaussians):
        raise InvalidValueError(
            f"the energy has no maximum, as the Gaussian unit {model.units.label(gaussians[0])!r} "
            f"is unbounded; fix it with evidence, or minimise"
        )
    weights = parameters(model)
    flipped = with_parameters(model, np.where(weights == -np.inf, weights, -weights))
    return replace(flipped, offset=-model.offset)


def _lower_bound(model: Model) -> float:
    """The energy if every factor could be at its best at once, as a satisfied formula's are."""
    units = model.units
    if len(units.gaussians):
        return -math.inf
    is_spin = units.is_spin[units.slot_unit]
    score = model.offset
    for group in model.products.values():
        least = -1 * is_spin[group.index].any(axis=1)
        score += np.maximum(group.weights, least * group.weights).sum()
    for group in model.table_groups:
        score += group.weights.reshape(len(group), -1).max(axis=1).sum()
    return -float(score)


@dataclass(frozen=True, eq=False)
class Solutions:
    """What annealing found. Nothing here is proven to be optimal.

    Attributes
    ----------
    states
        (reads, units), with units in the order of the model's labels.
    energies, feasible
        (reads,): the energy in the model as given, and whether all hard constraints hold.
        The energy is infinite where they do not.
    best_state, best_energy
        Of the best read.
    objective
        Its value in the problem's own terms, such as a cut; else its energy.
    backend, sweeps, temperatures
        What ran, each chain's sweeps over all rounds, and the schedule's first and last.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> found = program.anneal(reads=4, sweeps=10, rng=0)
    >>> found.states.shape, found.best_state.tolist()
    ((4, 2), [1, 1])
    """

    states: Array
    energies: Array
    best_state: Array
    best_energy: float
    feasible: Array
    objective: float
    backend: str
    sweeps: int
    temperatures: tuple[float, float]

    def __repr__(self) -> str:
        return f"<Solutions: {len(self.states):,} reads, best energy {self.best_energy:.10g}>"


def judge(
    problem: Problem, annealer: Annealer, states: Array, rng: np.random.Generator
) -> Solutions:
    """Lift states of `problem.model`, and find their energies in the original."""
    states = problem.lift(states, rng)
    found = quick_energies(problem.original, states)
    feasible = found < np.inf
    if not feasible.any():
        warn(
            f"each of the {len(found)} reads breaks a hard constraint; give more sweeps or "
            f"seconds, or check that the constraints and the evidence can hold together"
        )
    best = np.where(feasible, problem.sign * found, np.inf).argmin()
    _, scale, shift = problem.original.notes.objective or ("energy", 1.0, 0.0)
    first, last = annealer.schedule.temperatures[[0, -1]].tolist()
    return Solutions(
        states=states,
        energies=found,
        best_state=states[best],
        best_energy=float(found[best]),
        feasible=feasible,
        objective=float(scale * found[best] + shift),
        backend=annealer.kernels.name,
        sweeps=annealer.sweeps_made,
        temperatures=(first, last),
    )


def quick_energies(model: Model, states: Array) -> Array:
    """`energies`, with products of bits and spins in bytes: else it can outlast the annealing."""
    if model.table_groups or not model.units.is_two_state.all():
        return energies(model, states)
    values = np.ascontiguousarray(states.astype(np.int8).T)
    score = np.full(len(states), float(model.offset))
    for group in model.products.values():
        for some in row_chunks(len(group), 16 * len(states)):
            score += group.weights[some] @ products_at(values, group.index[some]).astype(float)
    return 0.0 - score


READS, SWEEPS = 64, 1000
_FIRST_ROUND, _GROWTH = 4, 4
# Time kept back for the last descent and energies, as a multiple of what they took last round.
_RESERVE = 1.5
# A piece that waited for a worker cannot tell that it is late, so such rounds aim to end early.
_QUEUED_SHARE = 0.75
_MAX_STIFFENINGS = 5
# Shorter rounds can end in forbidden states whatever the penalty, so they do not raise it.
_LONG_ROUND = 200


def anneal(
    model: Model,
    runtime: Runtime,
    *,
    reads: int | None = None,
    sweeps: int | None = None,
    seconds: float | None = None,
    temperatures: Any = None,
    initial: Any = None,
    evidence: Mapping[Any, Any] | None = None,
    maximize: bool = False,
    descend: bool = True,
    rng: Seed = None,
) -> Solutions:
    """Metropolis sweeps at falling temperatures. For the options, see `Program.anneal`."""
    started, source = time.perf_counter(), generator(rng)
    require_numeric(model)
    maximize, descend = flag("maximize", maximize), flag("descend", descend)
    schedule = None if temperatures is None else Schedule.of(temperatures)
    starts = None if initial is None else full_states(model.units, initial)[0]
    count = _count_reads(reads, starts)
    if sweeps is not None:
        sweeps = whole("sweeps", sweeps, minimum=0)
    elif seconds is None:
        sweeps = SWEEPS if schedule is None or schedule.is_range else len(schedule.temperatures)
    if seconds is not None:
        seconds = positive("seconds", seconds)
    if model.notes.decimated_at is not None:
        warn(
            f"the model was decimated at temperature {model.notes.decimated_at}, so its minima "
            f"need not be those of its original; anneal the original instead"
        )

    problem = pose(model, evidence, maximize=maximize, reduce=descend)
    starts = None if starts is None else problem.restrict(starts)
    planned = math.inf if seconds is not None else sweeps or 0
    annealer = Annealer(problem.model, runtime, (count, planned), schedule, source)

    def run(length: int, deadline: float = math.inf) -> Array:
        return annealer.run(
            count, length, source, initial=starts, descend=descend, deadline=deadline
        )

    stiffen = partial(annealer.stiffen, source)
    if seconds is None:
        states = _until_feasible(problem, run, stiffen, sweeps or 0)
    else:
        states = _until_deadline(problem, annealer, run, stiffen, sweeps, started, seconds)
    return judge(problem, annealer, states, source)


def _count_reads(reads: int | None, starts: Array | None) -> int:
    if reads is not None:
        reads = whole("reads", reads)
    if starts is None or len(starts) == 1:
        return reads or READS
    if not len(starts) or reads not in (None, len(starts)):
        raise InvalidValueError(
            f"initial holds {len(starts)} states, but there are {reads or READS} reads; "
            f"give one state, or one for each read"
        )
    return len(starts)


def _until_feasible(
    problem: Problem, run: Callable[[int], Array], stiffen: Callable[[], bool], sweeps: int
) -> Array:
    states = run(sweeps)
    for _ in range(_MAX_STIFFENINGS):
        if not stiffen():
            break
        again = run(sweeps)
        is_better = quick_energies(problem.model, again) < quick_energies(problem.model, states)
        states = np.where(is_better[:, None], again, states)
    return states


def _until_deadline(
    problem: Problem,
    annealer: Annealer,
    run: Callable[[int, float], Array],
    stiffen: Callable[[], bool],
    sweeps: int | None,
    started: float,
    seconds: float,
) -> Array:
    """Short rounds solve easy problems at once, and the last takes most of the time."""
    length = _FIRST_ROUND if sweeps is None else min(sweeps, _FIRST_ROUND)
    kept, lowest = np.empty((0, problem.model.n_units), np.float32), np.empty(0)
    deadline = cold_by = math.inf
    while True:
        before, is_first = time.perf_counter(), deadline == math.inf
        sweeps_before, sweeping_before = annealer.sweeps_made, annealer.seconds_sweeping
        states = run(length, cold_by)
        if sweeps in (None, length):
            kept, lowest = _best_reads(kept, lowest, states, quick_energies(problem.model, states))
        now, sweeping = time.perf_counter(), annealer.seconds_sweeping - sweeping_before
        overhead = now - before - sweeping
        if is_first:
            # This round compiled the kernels, which must not eat into the last half of the time.
            deadline = max(started + seconds, now + seconds / 2)
            overhead = min(overhead, (deadline - now) / 3)
        cold_by = deadline - _RESERVE * overhead
        pace = max(sweeping, 1e-9) / max(1, annealer.sweeps_made - sweeps_before)
        is_late = not is_first and cold_by - now <= overhead + _FIRST_ROUND * pace
        if is_late or (len(lowest) and _is_proven(lowest[0], problem.bound)):
            return kept
        if length >= _LONG_ROUND:
            stiffen()
        left = cold_by - now if annealer.executor is None else _QUEUED_SHARE * (cold_by - now)
        length = _next_length(length, left, pace, overhead) if sweeps is None else sweeps


def _best_reads(kept: Array, lowest: Array, states: Array, found: Array) -> tuple[Array, Array]:
    both = np.append(lowest, found)
    best = np.argsort(both, kind="stable")[: len(states)]
    return np.concatenate([kept, states])[best], both[best]


def _next_length(length: int, left: float, pace: float, overhead: float) -> int:
    """A few times longer, or all that is left if two more rounds would not pay."""
    affordable = left / pace
    if affordable < 2 * _GROWTH * length or left < 2 * _GROWTH * overhead:
        # Rather too long than too short, as a round that is late skips sweeps.
        return max(1, math.ceil(1.2 * affordable))
    return _GROWTH * length


def _is_proven(energy: float, bound: float) -> bool:
    return energy <= bound or math.isclose(energy, bound, rel_tol=1e-13, abs_tol=0)
