"""The choice among the ways to sum a model exactly.

Every plan fixes some units: those that the caller clamps, those that hard zeros force, and
*sliced* ones, whose states are tried in turn. One method then sums the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.buckets import Schedule, Tables, schedule, tabulate
from pgmbm.lower.elimination.cost import (
    BLAS_SECONDS,
    ELEMENT_SECONDS,
    LOG_Z,
    MAX_BITS,
    Budget,
    Cost,
    Machine,
    Room,
    Task,
)
from pgmbm.lower.elimination.fold import Fold, fold
from pgmbm.lower.elimination.layers import BLOCK_STATES, Layers, find_core, split_layers
from pgmbm.lower.elimination.order import HOPELESS_BITS, find_order

CLOSED_FORM, NORMAL = "closed form", "multivariate normal"
ENUMERATION, ELIMINATION = "enumeration", "elimination"

_NONE, _NO_ROOM = np.empty(0, np.int64), Room(0.0)
_ENUMERATION_OVERHEAD = 2e-4
#: Rows in a typical batch, which share the overhead of an elimination step if memory allows.
_BATCH = 128
#: The search for an order takes no more than this share of the budget.
_SEARCH_SHARE = 0.02


class Buckets(NamedTuple):
    tables: Tables
    schedule: Schedule


@dataclass(frozen=True)
class ExactPlan:
    #: The time is that of log Z for all `n_rows`. The memory is that of the task planned for.
    cost: Cost
    sliced: Array
    #: The part of `cost.seconds` that does not grow with the rows.
    start_seconds: float = 0.0
    room: Room = _NO_ROOM
    #: Both are None where nothing needed building, or the plan was too costly to build.
    fold: Fold | None = None
    structure: Layers | Buckets | None = None

    def seconds_for(self, share: float) -> float:
        """The time of log Z, for this fraction of the rows that were planned for."""
        return self.start_seconds + share * (self.cost.seconds - self.start_seconds)


@dataclass(frozen=True)
class Problem:
    """A model with some units clamped, to be summed for `n_rows` rows of their values."""

    model: Model
    clamped: Array
    n_rows: int
    plans: dict[tuple[Budget, Machine, Task], ExactPlan] = field(default_factory=dict, init=False)
    #: The last one made, by its sliced units.
    _folds: dict[bytes, Fold] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.model, self.clamped, self.n_rows)

    def serves(self, model: Model, clamped: Array) -> bool:
        """Whether only weights and sigmas differ, and no hard zero."""
        if not np.array_equal(clamped, self.clamped):
            return False
        pairs = zip_longest(_structure(model), _structure(self.model))
        return model is self.model or all(a is b or np.array_equal(a, b) for a, b in pairs)

    def posed_for(self, model: Model, n_rows: int) -> "Problem":
        """For a model that it `serves`. Only plans depend on the rows at stake."""
        other, plans = replace(self), self.plans if n_rows == self.n_rows else {}
        vars(other).update(vars(self), model=model, n_rows=n_rows, plans=plans)
        return other

    @cached_property
    def forced(self) -> tuple[Array, Array]:
        """The units, clamped ones aside, that have one possible state, and its number."""
        states = forced_states(self.model)
        states[self.clamped] = -1
        return np.flatnonzero(states >= 0), states[states >= 0]

    @cached_property
    def is_free(self) -> Array:
        is_free = np.ones(self.model.n_units, bool)
        is_free[self.clamped] = is_free[self.forced[0]] = False
        return is_free

    @cached_property
    def is_gaussian(self) -> Array:
        return self.model.units.is_real

    @cached_property
    def bits(self) -> Array:
        return np.log2(np.maximum(self.model.units.n_states, 1))

    @cached_property
    def edges(self) -> Array:
        """The pairs of free units that share a factor."""
        edges = primal_edges(self.model)
        return edges[self.is_free[edges[:, 0]] & self.is_free[edges[:, 1]]]

    def fold(self, sliced: Array) -> Fold:
        if (found := self._folds.get(key := sliced.tobytes())) is None:
            self._folds.clear()
            fixed = np.concatenate([self.clamped, self.forced[0], sliced])
            found = self._folds[key] = fold(self.model, fixed)
        return found

    def count(self, units: Array) -> int:
        """The joint states of these discrete units."""
        if self.bits[units].sum() > MAX_BITS:
            return 2 ** int(MAX_BITS)
        return math.prod(self.model.units.n_states[units].tolist())


def _structure(model: Model) -> Iterator[Any]:
    yield from (model.units.kind, model.units.n_states, len(model.products))
    yield from (group.index for group in model.factor_groups)
    yield from (group.weights == -np.inf for group in model.table_groups)


class Problems:
    """Those that were last asked, so that a query is planned once."""

    #: A likelihood takes two, and each is about as large as the model.
    _KEPT = 3

    def __init__(self) -> None:
        self._kept: list[Problem] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Problems, ()

    def get(self, model: Model, clamped: Array, n_rows: int) -> Problem:
        old = next((each for each in self._kept if each.serves(model, clamped)), None)
        found = old.posed_for(model, n_rows) if old else Problem(model, clamped, n_rows)
        self._kept = [found, *(each for each in self._kept if each is not old)][: self._KEPT]
        return found


def plan(problem: Problem, budget: Budget, machine: Machine, task: Task = LOG_Z) -> ExactPlan:
    """The fastest plan with room for the task, or else the fastest found: check `cost.fits`."""
    if (key := (budget, machine, task)) not in problem.plans:
        problem.plans[key] = _fastest(problem, budget, machine, task)
    return problem.plans[key]


def _fastest(problem: Problem, budget: Budget, machine: Machine, task: Task) -> ExactPlan:
    gaussian_ends = problem.is_gaussian[problem.edges]
    if (gaussian_ends[:, 0] & gaussian_ends[:, 1]).any():
        return _normal(problem, task)
    if len(problem.edges) == 0 and not _holds_table(problem, problem.is_free):
        return _closed_form(problem, _NONE)
    plans = list(_enumerations(problem, machine))
    rival = min((p.cost.seconds for p in plans if p.cost.fits(budget)), default=np.inf)
    plans.append(_elimination(problem, budget, machine, rival, task))
    return min(plans, key=lambda p: (not p.cost.fits(budget), p.cost.is_partial, p.cost.seconds))


def _holds_table(problem: Problem, mask: Array) -> bool:
    return any(mask[group.index].any() for group in problem.model.table_groups)


def _folding_seconds(model: Model) -> float:
    """For one row and slice."""
    return model.units.n_slots * ELEMENT_SECONDS + model.n_parameters * 10 * BLAS_SECONDS


def _closed_form(problem: Problem, sliced: Array) -> ExactPlan:
    slices, model = problem.count(sliced), problem.model
    seconds = _folding_seconds(model) * problem.n_rows * slices
    room = Room(64.0 * model.units.n_slots)
    return ExactPlan(Cost(CLOSED_FORM, len(sliced), seconds, room.fixed, slices), sliced, room=room)


def _normal(problem: Problem, task: Task) -> ExactPlan:
    """Coupled Gaussians are integrated jointly, in every state of the discrete units."""
    model = problem.model
    sliced = np.flatnonzero(problem.is_free & ~problem.is_gaussian)
    is_integrated = problem.is_free & problem.is_gaussian
    size, slices = float(is_integrated.sum()), problem.count(sliced)
    is_gated = any(
        (is_integrated[model.units.slot_unit[group.index]].sum(axis=1) == 2).any()
        for order, group in model.products.items()
        if order > 2
    )
    factoring = 2 * size**3 * BLAS_SECONDS + 10 * size**2 * ELEMENT_SECONDS
    each = _folding_seconds(model) + size**2 * BLAS_SECONDS + len(problem.edges) * ELEMENT_SECONDS
    seconds = factoring + (each + is_gated * factoring) * problem.n_rows * slices
    method = f"{NORMAL} over {size:.0f} coupled Gaussian units in each discrete state"
    room = Room(0.0, scratch=40 * size**2) if is_gated else Room(40 * size**2)
    return ExactPlan(
        Cost(method, len(sliced), seconds, room.least(task), slices), sliced, factoring, room
    )


def _enumerations(problem: Problem, machine: Machine) -> Iterator[ExactPlan]:
    """Plans that try every state of a core and sum the other units in closed form."""
    in_core = find_core(problem.edges, problem.bits, problem.is_gaussian)
    if in_core is None:
        return
    if not _holds_table(problem, problem.is_free & ~in_core):
        yield _closed_form(problem, np.flatnonzero(in_core))
    # A matrix product would turn a hard zero into NaN.
    for group in problem.model.table_groups:
        if np.isinf(group.weights[problem.is_free[group.index].any(axis=1)]).any():
            return
    if found := enumerated(problem, in_core, _NONE, machine):
        yield found


def enumerated(
    problem: Problem, in_core: Array, sliced: Array, machine: Machine
) -> ExactPlan | None:
    """The plan that takes the states of the core, less the sliced units, as a grid."""
    folded, slices = problem.fold(sliced), problem.count(sliced)
    if (layers := split_layers(folded.reduced, in_core[folded.free])) is None:
        return None
    high, low, n_leaves = layers.high, layers.low, len(layers.leaves)
    rank = min(len(high.features), len(low.features)) + n_leaves - layers.n_two_state
    each = ELEMENT_SECONDS + rank * BLAS_SECONDS + layers.n_two_state * machine.leaf
    held = layers.spread.shape[0] + sum(
        half.size * (len(half.features) + 3 * n_leaves) for half in (high, low)
    )
    seconds = each * high.size * low.size + held * ELEMENT_SECONDS / 4 + _ENUMERATION_OVERHEAD
    width = len(high.units) + len(low.units)
    block = min(high.size * low.size, max(BLOCK_STATES, low.size))
    fields = min(block * layers.n_two_state, max(block, BLOCK_STATES))
    room = Room(24.0 * held + 64 * block + machine.scratch * fields)
    cost = Cost(ENUMERATION, width, seconds * problem.n_rows * slices, room.fixed, slices)
    return ExactPlan(cost, sliced, room=room, fold=folded, structure=layers)


def _elimination(
    problem: Problem, budget: Budget, machine: Machine, rival: float, task: Task
) -> ExactPlan:
    """Search for an order and slice it to fit, unless another plan's `rival` seconds beat it."""
    discrete = np.flatnonzero(problem.is_free & ~problem.is_gaussian)
    n_rows = problem.n_rows

    def seconds(work: float) -> float:
        return n_rows * work * machine.entry + len(discrete) * machine.step * (1 + n_rows / _BATCH)

    def stake(work: float) -> float:
        return min(rival / 4, n_rows * work * machine.entry)

    def hopeless(width: int, bits: float) -> ExactPlan:
        entries = 2 ** min(bits, MAX_BITS)
        return ExactPlan(
            Cost(ELIMINATION, width, seconds(entries), 4 * entries, is_partial=True), _NONE
        )

    links = problem.edges[problem.is_gaussian[problem.edges].any(axis=1)]
    links = np.where(problem.is_gaussian[links[:, :1]], links, links[:, ::-1])
    field_bits = np.bincount(links[:, 0], problem.bits[links[:, 1]]).max(initial=0)
    if field_bits > HOPELESS_BITS:
        return hopeless(int(np.bincount(links[:, 0]).max()), field_bits)
    edges = (np.cumsum(problem.is_free & ~problem.is_gaussian) - 1)[_discrete_edges(problem, links)]
    limit = _SEARCH_SHARE * budget.seconds
    order = find_order(edges, problem.bits[discrete], machine, stake, limit)
    if order.units is None:
        return hopeless(order.width, order.bits)
    cost = Cost(ELIMINATION, order.width, seconds(order.work), 8 * 2**order.bits)
    if cost.seconds > min(rival, budget.seconds):
        return ExactPlan(cost, _NONE)
    return _sliced_to_fit(problem, discrete[order.units], budget, machine, task)


def _discrete_edges(problem: Problem, links: Array) -> Array:
    """The graph once the Gaussians are integrated, given its (Gaussian, neighbour) links."""
    from scipy.sparse import csr_array, triu

    if len(links) == 0:
        return problem.edges
    incidence = csr_array((np.ones(len(links)), links.T), shape=(problem.model.n_units,) * 2)
    joined = np.column_stack(triu(incidence.T @ incidence, k=1).nonzero())
    direct = problem.edges[~problem.is_gaussian[problem.edges].any(axis=1)]
    return distinct_rows(np.concatenate([direct, joined]))[0]


def _sliced_to_fit(
    problem: Problem, order: Array, budget: Budget, machine: Machine, task: Task
) -> ExactPlan:
    """Keep slicing the unit that is in the most table entries, until the rest fits in memory."""
    sliced = _NONE
    while True:
        found = eliminated(problem, order, sliced, budget, machine, task)
        if found.cost.fits(budget) or found.cost.seconds > budget.seconds or len(order) <= 1:
            return found
        assert found.fold is not None
        assert isinstance(found.structure, Buckets)
        steps = found.structure.schedule
        entries = np.repeat(steps.sizes.astype(float), np.diff(steps.scope_starts))
        unit = found.fold.free[np.bincount(steps.scopes, entries).argmax()]
        sliced, order = np.append(sliced, unit), order[order != unit]


def eliminated(
    problem: Problem, order: Array, sliced: Array, budget: Budget, machine: Machine, task: Task
) -> ExactPlan:
    """The plan that sums out the units of `order` in turn, in each state of the sliced ones."""
    folded = problem.fold(sliced)
    tables = tabulate(folded.reduced)
    n_states, rest = folded.reduced.units.n_states, np.searchsorted(folded.free, order)
    steps = schedule(rest, n_states, tables.starts, tables.scopes, machine)
    slices = problem.count(sliced)
    overhead, terms = len(steps.summed) * machine.step, tables.n_terms
    scratch = machine.scratch * steps.work.max(initial=0)
    room = Room(64.0 * terms, 8.0 * steps.kept[-1], 8.0 * steps.reused[-1], scratch)
    batch = min(_BATCH, room.batch(task, budget))
    start = overhead * (1 - 1 / batch) + 10 * terms * ELEMENT_SECONDS
    each = steps.work.sum() * machine.entry + terms * ELEMENT_SECONDS + overhead / batch
    width = int(np.diff(steps.scope_starts)[steps.n_given :][steps.summed >= 0].max(initial=0))
    seconds = start + each * problem.n_rows * slices
    cost = Cost(ELIMINATION, width, seconds, room.least(task), slices)
    return ExactPlan(cost, sliced, start, room, folded, Buckets(tables, steps))


# Slicing a long sum further than memory demands, so that several workers can share it.
#
# The slices follow from structure alone and are made on one machine too, so that a result is the
# same to the last bit wherever it is computed. They must therefore add little work.

#: Slicing for workers may multiply the time of a sum by this much.
MAX_OVERHEAD = 1.1
#: A sum of one second is cut in this many pieces, and one of a hundred in ten times as many.
_PIECES_OF_A_SECOND = 8


def count_pieces(plan: ExactPlan, seconds: float, batches: int = 1) -> int:
    """How many pieces to cut a run of `seconds` into, if memory already cuts it into `batches`.

    A cut between batches is free. Any other repeats the plan's set-up, so a piece must take far
    longer than that.
    """
    wanted = _PIECES_OF_A_SECOND * math.sqrt(seconds)
    repaid = seconds / max(10 * plan.start_seconds, 1e-9)
    return int(max(min(batches, max(wanted, _PIECES_OF_A_SECOND)), min(wanted, repaid), 1))


def sliced_to_share(
    problem: Problem, plan: ExactPlan, budget: Budget, machine: Machine, task: Task
) -> ExactPlan:
    """The same sum in more slices, if it has too few to share out and more add little work."""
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
            and finer.cost.seconds <= MAX_OVERHEAD * plan.cost.seconds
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
    limit = MAX_OVERHEAD * work.sum()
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


# Units that hard zeros leave with a single state.

# Each round follows every chain of implications one step; stopping early only fixes fewer units.
_MAX_ROUNDS = 32


def forced_states(model: Model) -> Array:
    """Each unit's only possible state number by arc consistency, or -1."""
    n_states = model.units.n_states
    first = np.cumsum(n_states) - n_states
    is_possible = np.ones(n_states.sum(), bool)
    groups = [(group.index, group.weights > -np.inf) for group in model.table_groups]
    groups = [(index, allowed) for index, allowed in groups if not allowed.all()]
    for _ in range(_MAX_ROUNDS):
        before = np.count_nonzero(is_possible)
        for index, allowed in groups:
            _strike_unsupported(is_possible, first[index], allowed)
        if np.count_nonzero(is_possible) == before:
            break
    states = np.flatnonzero(is_possible)
    owner = np.repeat(np.arange(len(n_states)), n_states)[states]
    forced = np.full(len(n_states), -1)
    forced[owner] = states - first[owner]
    return np.where(np.bincount(owner, minlength=len(n_states)) == 1, forced, -1)


def _strike_unsupported(is_possible: Array, firsts: Array, allowed: Array) -> None:
    """Rule out the states that appear in no allowed entry of some table."""
    n, *shape = allowed.shape
    states = [firsts[:, axis, None] + np.arange(size) for axis, size in enumerate(shape)]
    others = [tuple(j + 1 for j in range(len(shape)) if j != axis) for axis in range(len(shape))]
    for state, rest in zip(states, others, strict=True):
        allowed &= np.expand_dims(is_possible[state], rest)
    for state, rest in zip(states, others, strict=True):
        is_possible[state[~allowed.any(axis=rest).reshape(n, -1)]] = False
