"""Annealing as users ask for it: a number of sweeps, or a number of seconds."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from pgmbm.infer.annealing.annealer import Annealer
from pgmbm.infer.annealing.problem import Problem, pose
from pgmbm.infer.annealing.schedule import Schedule
from pgmbm.infer.annealing.solutions import Solutions, judge, quick_energies
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed, flag, generator, positive, whole
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model, require_numeric

READS, SWEEPS = 64, 1000
_FIRST_ROUND, _GROWTH = 4, 4
# The last descent and the final energies are given this many times a round's time between sweeps.
_RESERVE = 1.5
# A piece that waited for a worker cannot tell that it is late, so such rounds aim to end early.
_QUEUED_SHARE = 0.75
_MAX_STIFFENINGS = 5
# A shorter round may break constraints out of haste, whatever the penalty.
_TELLING_ROUND = 200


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
    """Search for the lowest energy by Metropolis sweeps at falling temperatures.

    `temperatures` is (hot, cold), or a schedule that is spread evenly over the sweeps. `initial`
    is one full state, or one for each read. With `seconds`, rounds grow in length (or all take
    `sweeps`), and the best reads of all are kept. `maximize` asks for the highest value of the
    problem's own objective. A read is a local minimum, reached from the best state that its chain
    saw; without `descend` it is simply the state after the last sweep.
    """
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
        if length >= _TELLING_ROUND:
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
