"""Slicing a long sum further than memory demands, so that several workers can share it.

The slices follow from structure alone and are made on one machine too, so that a result is the
same to the last bit wherever it is computed. They must therefore add little work.
"""

import math

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.cost import Budget, Machine, Task
from pgmbm.lower.elimination.layers import Layers
from pgmbm.lower.elimination.plan import Buckets, Plan, Problem, eliminated, enumerated

_MAX_OVERHEAD = 1.1
#: A sum of one second is cut in this many pieces, and one of a hundred in ten times as many.
_PIECES_OF_A_SECOND = 8


def count_pieces(plan: Plan, seconds: float, batches: int = 1) -> int:
    """For so long a run of this plan, which memory cuts in so many batches anyway.

    A cut between batches is free. Others repeat the plan's start, so a piece must outlast that.
    """
    wanted = _PIECES_OF_A_SECOND * math.sqrt(seconds)
    repaid = seconds / max(10 * plan.start_seconds, 1e-9)
    return int(max(min(batches, max(wanted, _PIECES_OF_A_SECOND)), min(wanted, repaid), 1))


def sliced_to_share(
    problem: Problem, plan: Plan, budget: Budget, machine: Machine, task: Task
) -> Plan:
    """The same sum in more slices, if it has too few rows and slices and more come cheap."""
    wanted = count_pieces(plan, plan.cost.seconds) / (problem.n_rows * plan.cost.slices)
    if wanted < 2 or plan.fold is None or plan.structure is None:
        return plan
    free, structure = plan.fold.free, plan.structure
    if isinstance(structure, Layers):
        units = free[structure.high.units]
        units = units[np.cumsum(problem.bits[units]) <= math.log2(wanted)]
    else:
        units = free[_nearly_everywhere(structure, wanted)]
    for count in range(len(units), 0, -1):
        sliced = np.append(plan.sliced, units[:count])
        if isinstance(structure, Layers):
            in_core = ~np.isin(np.arange(problem.model.n_units), free[structure.leaves])
            finer = enumerated(problem, in_core, sliced, machine)
        else:
            order = free[structure.schedule.summed[structure.schedule.summed >= 0]]
            order = order[~np.isin(order, sliced)]
            finer = eliminated(problem, order, sliced, budget, machine, task)
        if (
            finer is not None
            and finer.cost.seconds <= _MAX_OVERHEAD * plan.cost.seconds
            and finer.room.least(task) <= budget.memory
        ):
            return finer
    return plan


def _nearly_everywhere(buckets: Buckets, most_slices: float) -> Array:
    """Units that are cheap to slice, best first: every slice repeats the steps that lack one."""
    steps = buckets.schedule
    starts, numbers = steps.scope_starts[steps.n_given :], np.flatnonzero(steps.summed >= 0)
    member = np.append(steps.scopes[starts[0] :], steps.summed[numbers])
    step = np.append(np.repeat(np.arange(len(steps.summed)), np.diff(starts)), numbers)
    work, found = steps.work, list[int]()
    limit = _MAX_OVERHEAD * work.sum()
    while len(found) < len(numbers) - 1:
        lacking = work.sum() - np.bincount(member, work[step], len(steps.n_states))
        lacking[found] = np.inf
        unit = int(lacking.argmin())
        n_states = steps.n_states[unit]
        most_slices /= n_states
        if most_slices < 1 or work.sum() + (n_states - 1) * lacking[unit] > limit:
            break
        work = work * n_states
        work[step[member == unit]] /= n_states
        found.append(unit)
    return np.array(found, np.int64)
