"""Hard constraints, put to a SAT solver: states that keep them, and facts that they imply."""

import numpy as np

from pgmbm.infer.minibucket import Meter
from pgmbm.infer.query import NO_UNITS, NO_VALUES
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model

#: The solver's conflicts in the search for one allowed state, and in trying to prove one fact.
_MAX_CONFLICTS, _PROOF_CONFLICTS = 2_000_000, 1000
#: Seconds for a conflict, and for each variable in a call of the solver.
_CONFLICT, _VARIABLE = 3e-5, 1e-6


def has_hard_zeros(model: Model) -> bool:
    return any(group.weights.min() == -np.inf for group in model.table_groups)


class Search:
    """A model's hard zeros as clauses, one for each.

    A unit of two states is one variable. Any other has a variable for each state, of which at
    least one holds. Several may, since no other clause asks for a state: any of them is allowed.
    """

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        from pysat.solvers import Solver

        self.rng, self.units, n_states = rng, model.units, model.units.n_states
        self.first, self.owner = (
            np.cumsum(n_states) - n_states,
            np.arange(len(n_states)).repeat(n_states),
        )
        #: For each state of each unit.
        self.literals = np.arange(1, len(self.owner) + 1)
        pairs = self.first[n_states == 2]
        self.literals[pairs] = -self.literals[pairs + 1]
        self.solver, self.is_bound = Solver("minisat22"), np.zeros(len(n_states), bool)
        for group in model.table_groups:
            table, *states = np.nonzero(group.weights == -np.inf)
            self.is_bound[group.index[table]] = True
            forbidden = self.first[group.index[table]] + np.column_stack(states)
            self.solver.append_formula((-self.literals[forbidden]).tolist())
        for size in np.unique(n_states[self.is_bound & (n_states != 2)]).tolist():
            firsts = self.first[self.is_bound & (n_states == size)]
            self.solver.append_formula(self.literals[firsts[:, None] + np.arange(size)].tolist())
        self.variables = np.unique(np.abs(self.literals[self.is_bound[self.owner]]))

    def solve(self, assumed: list[int], conflicts: int) -> bool | None:
        """Whether these literals can hold, or None if that is not settled. It starts at random."""
        self.solver.set_phases(
            (self.variables * self.rng.choice([-1, 1], len(self.variables))).tolist()
        )
        self.solver.conf_budget(conflicts)
        return self.solver.solve_limited(assumed)

    def last_state(self) -> Array:
        """The state numbers of the last solution. Where it leaves a choice, that is random."""
        values, found = np.zeros(len(self.literals) + 1, np.int64), self.solver.get_model() or []
        values[1 : len(found) + 1] = found
        holds = (values[np.abs(self.literals)] == self.literals) | ~self.is_bound[self.owner]
        best_last = np.lexsort((self.rng.random(len(holds)) + holds, self.owner))
        numbers, is_last = np.zeros(len(self.first), np.int64), np.diff(self.owner, append=-1) != 0
        numbers[self.owner[is_last]] = best_last[is_last] - self.first[self.owner[is_last]]
        return numbers

    def is_possible(self, clamped: Array = NO_UNITS, row: Array = NO_VALUES[0]) -> bool:
        """Whether some allowed state agrees with these values, of which NaN is any."""
        is_given = ~np.isnan(row) & self.is_bound[clamped]
        states = self.first[clamped[is_given]] + np.maximum(row[is_given], 0).astype(np.int64)
        if (verdict := self.solve(self.literals[states].tolist(), _MAX_CONFLICTS)) is None:
            raise BudgetError(
                f"a search of {_MAX_CONFLICTS:,} conflicts neither found a state that the hard "
                f"constraints allow nor showed that there is none; give more evidence"
            )
        return verdict

    def allowed_state(self, clamped: Array = NO_UNITS, row: Array = NO_VALUES[0]) -> Array:
        if not self.is_possible(clamped, row):
            raise ImpossibleEvidenceError(
                "hard constraints forbid every state: the evidence is impossible, or Z is 0"
            )
        return self.last_state()

    def allowed_values(self, clamped: Array = NO_UNITS, row: Array = NO_VALUES[0]) -> Array:
        values = self.units.values_from_numbers(self.allowed_state(clamped, row)).astype(float)
        values[clamped] = np.where(np.isnan(row), values[clamped], row)
        return values

    def facts(self, units: Array, meter: Meter) -> tuple[Array, list[tuple[int, int, bool]]]:
        """What can be proved of these units within the meter.

        Gives a mask of the states that are impossible, and (unit, other, whether they agree) for
        pairs of two-state units. Only what holds in every solution so far is put to the solver.
        """
        seen = [self.allowed_state()]

        def is_impossible(*states: int) -> bool:
            before = self.solver.accum_stats()["conflicts"]
            verdict = self.solve(self.literals[list(states)].tolist(), _PROOF_CONFLICTS)
            conflicts = self.solver.accum_stats()["conflicts"] - before
            meter.affords(conflicts * _CONFLICT + len(self.literals) * _VARIABLE)
            if verdict:
                seen.append(self.last_state())
            return verdict is False

        units = units[self.is_bound[units]]
        is_out, is_seen = np.zeros((2, len(self.owner)), bool)
        for state in np.flatnonzero(np.isin(self.owner, units)).tolist():
            is_seen[self.first + seen[-1]] = True
            is_out[state] = meter.seconds > 0 and not is_seen[state] and is_impossible(state)

        units = units[np.bincount(self.owner)[units] == 2]
        units = units[~(is_out[self.first[units]] | is_out[self.first[units] + 1])]
        changes, pairs = np.array(seen)[:, units] != seen[0][units], []
        # Units of one kind have changed together in all solutions. A new solution splits kinds.
        kinds = np.unique(changes, axis=1, return_inverse=True)[1].ravel()
        for place, unit in enumerate(units.tolist()):
            while meter.seconds > 0 and (other := units[(kinds == kinds[place]).argmax()]) != unit:
                agree, count = seen[0][unit] == seen[0][other], len(seen)
                mine, theirs = self.first[unit], self.first[other]
                if all(is_impossible(mine + x, theirs + (x ^ agree)) for x in (0, 1)):
                    pairs.append((unit, int(other), bool(agree)))
                if len(seen) == count:
                    break
                kinds = np.unique(2 * kinds + (seen[-1] != seen[0])[units], return_inverse=True)[1]
        return is_out, pairs


def allowed_states(model: Model, count: int, rng: np.random.Generator) -> Array:
    """Find states that keep every hard constraint. They vary, but are no fair sample.

    Returns
    -------
    (count, units) array
        The units' values. Gaussians are 0, and other unconstrained units are uniform.

    Raises
    ------
    ImpossibleEvidenceError
        If there is no such state.
    BudgetError
        If a long search settles neither.

    Examples
    --------
    >>> model = Model.from_terms({}, tables={("a", "b"): [[-np.inf, 0], [-np.inf, -np.inf]]})
    >>> allowed_states(model, 2, np.random.default_rng(0))
    array([[0., 1.],
           [0., 1.]])
    """
    search = Search(model, rng)
    return np.array([search.allowed_values() for _ in range(count)]).reshape(count, model.n_units)
