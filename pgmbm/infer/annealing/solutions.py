"""What annealing returns, judged on the model as the user gave it."""

from dataclasses import dataclass

import numpy as np

from pgmbm.infer.annealing.annealer import Annealer
from pgmbm.infer.annealing.problem import Problem
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import energies, products_at
from pgmbm.ir.rows import row_chunks


@dataclass(frozen=True, eq=False)
class Solutions:
    """What annealing found. Nothing here is proven to be optimal."""

    #: (reads, units), with columns in the order of the model's labels.
    states: Array
    #: In float64, on the model as given. Infinite where a read breaks a hard constraint.
    energies: Array
    best_state: Array
    best_energy: float
    #: Whether each read keeps every hard constraint.
    feasible: Array
    #: The best state's value in the problem's own terms, such as a cut; else its energy.
    objective: float
    backend: str
    #: Sweeps of each chain, over all rounds.
    sweeps: int
    #: The first and the last of the schedule.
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
