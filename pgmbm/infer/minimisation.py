"""Seeking states of low energy: the problem that is posed, and rounds of annealing on it.

`anneal` reduces the model to a `Problem`, runs an annealer for a number of sweeps or of seconds,
and judges the states on the model as the user gave it.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.infer.annealing import Annealer, Anneals, Schedule
from pgmbm.infer.optimality import Proof, each_at_its_best, scale_of
from pgmbm.infer.query import given
from pgmbm.infer.rounds import Asked, search
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed, flag, generator, positive, whole
from pgmbm.ir.condition import condition
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model, require_numeric, tabulated
from pgmbm.ir.parameters import parameters, quick_energies, with_parameters
from pgmbm.ir.units import Label, Units
from pgmbm.passes.basis import with_cheapest_factors
from pgmbm.passes.decimation import Rewrite, maximise_low_degree


@dataclass(frozen=True, eq=False)
class Problem:
    """`sign` times the energy of `original` is to be minimised, by annealing `model`."""

    original: Model
    model: Model
    sign: int
    #: What is known of the least energy of `model`.
    proof: Proof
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
    sign = -1 if maximize and objective_of(model).scale > 0 else 1
    if sign < 0:
        free = _negated(free)
    bound, scale, rewrite = each_at_its_best(free), scale_of(free), None
    if reduce and (smaller := maximise_low_degree(free)).model.n_units < free.n_units:
        free, rewrite = smaller.model, smaller
        bound = max(bound, each_at_its_best(free))
    free = with_cheapest_factors(free)
    return Problem(model, free, sign, Proof(free, scale, bound), fixed, values, rewrite)


class Objective(NamedTuple):
    """A problem in its own terms, such as a cut: `scale` times the energy, plus `shift`."""

    name: str = "energy"
    scale: float = 1.0
    shift: float = 0.0

    def at(self, energy: float) -> float:
        return float(self.scale * energy + self.shift)


def objective_of(model: Model) -> Objective:
    return Objective(*model.notes.objective or ())


def _negated(model: Model) -> Model:
    if len(gaussians := model.units.gaussians):
        raise InvalidValueError(
            f"the energy has no maximum, as the Gaussian unit {model.units.label(gaussians[0])!r} "
            f"is unbounded; fix it with evidence, or minimise"
        )
    weights = parameters(model)
    flipped = with_parameters(model, np.where(weights == -np.inf, weights, -weights))
    linear = model.linear
    penalty = np.where(linear.is_hard, np.inf, -linear.penalty)
    return replace(flipped, offset=-model.offset, linear=replace(linear, penalty=penalty))


@dataclass(frozen=True, eq=False)
class Solutions:
    """What annealing found, and how far from optimal it may be.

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
    >>> found.states.shape, found.by_label, found.optimal
    ((4, 2), {'a': 1, 'b': 1}, True)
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
    _problem: Problem
    #: For the bound, which is worked out when it is first read.
    _runtime: Runtime

    @cached_property
    def by_label(self) -> dict[Label, Any]:
        """The best state, as {label: the unit's value, or the name of its state}."""
        return self._problem.original.named(self.best_state)

    @cached_property
    def bound(self) -> float:
        """No allowed state has a lower energy; or a higher one, if the energy was maximised."""
        sign, proof = self._problem.sign, self._problem.proof
        energy = sign * self.best_energy if self.feasible.any() else math.inf
        if proof.least(energy) < energy:
            proof = proof.worked_out(self._runtime)
        return sign * proof.least(energy)

    @property
    def objective_bound(self) -> float:
        """`bound` in the terms of `objective`."""
        return objective_of(self._problem.original).at(self.bound)

    @property
    def gap(self) -> float:
        """The most by which any state's energy can be better than `best_energy`."""
        return abs(self.best_energy - self.bound) if self.feasible.any() else math.inf

    @property
    def optimal(self) -> bool:
        """Whether the best state is proven to be optimal, to within rounding."""
        return self.gap == 0

    def to_frame(self) -> Any:
        """A pandas DataFrame of the reads, as in `by_label`, indexed by number and energy."""
        import pandas as pd

        reads = pd.DataFrame(map(self._problem.original.named, self.states))
        return reads.rename_axis("read").set_index(
            pd.Index(self.energies, name="energy"), append=True
        )

    def __repr__(self) -> str:
        return f"<Solutions: {len(self.states):,} reads, best energy {self.best_energy:.10g}>"


def judge(
    problem: Problem,
    annealer: Anneals,
    states: Array,
    runtime: Runtime,
    rng: np.random.Generator,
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
    first, last = annealer.schedule.temperatures[[0, -1]].tolist()
    return Solutions(
        states=states,
        energies=found,
        best_state=states[best],
        best_energy=float(found[best]),
        feasible=feasible,
        objective=objective_of(problem.original).at(found[best]),
        backend=annealer.backend,
        sweeps=annealer.sweeps_made,
        temperatures=(first, last),
        _problem=problem,
        _runtime=runtime,
    )


READS, SWEEPS = 64, 1000
_MAX_STIFFENINGS = 5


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
    annealer = _annealer(problem.model, runtime, (count, planned), schedule, source)
    here = replace(runtime, executor=None)
    if seconds is None:
        run = partial(annealer.run, count, sweeps or 0, source, initial=starts, descend=descend)
        states = _until_feasible(problem, run, partial(annealer.stiffen, source))
    else:
        asked = Asked(count, sweeps, starts, descend, started, seconds)
        states, proof = search(annealer, problem.proof, here, asked, source)
        problem = replace(problem, proof=proof)
    return judge(problem, annealer, states, here, source)


def _annealer(
    model: Model,
    runtime: Runtime,
    job: tuple[int, float],
    schedule: Schedule | None,
    rng: np.random.Generator,
) -> Anneals:
    """Only compiled kernels on discrete units keep running sums; others need tables."""
    if (
        len(model.linear)
        and runtime.backend in ("auto", COMPILED)
        and not model.units.is_real.any()
    ):
        from pgmbm.infer.swap_annealing import SwapAnnealer

        return SwapAnnealer(model, runtime, schedule, rng)
    remedy = (
        f"without tables, anneal needs the backend 'auto' or {COMPILED!r}, and no Gaussian unit"
    )
    return Annealer(tabulated(model, remedy), runtime, job, schedule, rng)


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
    problem: Problem, run: Callable[[], Array], stiffen: Callable[[], bool]
) -> Array:
    states = run()
    for _ in range(_MAX_STIFFENINGS):
        if not stiffen():
            break
        again = run()
        is_better = quick_energies(problem.model, again) < quick_energies(problem.model, states)
        states = np.where(is_better[:, None], again, states)
    return states
