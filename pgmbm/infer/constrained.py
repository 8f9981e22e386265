"""What queries do about hard constraints, which chains may neither find nor cross.

"auto" simplifies such a model, and draws from its mini-buckets if they are close. Where chains find
no allowed state, a search gives them one or shows that there is none.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.constraints import Search, has_hard_zeros
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.importance import (
    MEMORY,
    SECONDS,
    Importance,
    Proposal,
    from_bounds,
    proposal_for,
)
from pgmbm.infer.intervals import slack
from pgmbm.infer.method import effort_of
from pgmbm.infer.minibucket import WORK_SECONDS, Meter, bracket
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query, given_row
from pgmbm.infer.simplification import simplified
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.rows import Rows, chunks, take


def _is_hard_and_discrete(query: Query) -> bool:
    return has_hard_zeros(query.model) and not query.model.units.is_real.any()


def _may_switch(query: Query) -> bool:
    """Options that were given are the method's, so then it must be the one that runs."""
    return query.is_auto and not effort_of(query.method)


def log_z(query: Query) -> Estimate[Array]:
    """`log_sums` with nothing clamped, for a model that the exact engine has not summed."""
    smaller = None
    if query.is_auto and _is_hard_and_discrete(query):
        smaller = simplified(query, Meter(SECONDS, MEMORY))
    if smaller is None:
        return log_sums(query, NO_UNITS, NO_VALUES, "log Z")
    query = replace(query, model=smaller.model)
    if (found := query.exactly(exact.log_partition, NO_UNITS, NO_VALUES)) is not None:
        return estimate(found, np.zeros(1), "exact").within(found, found)
    if (proposal := proposal_for(query, smaller=smaller)) is None:
        return log_sums(query, NO_UNITS, NO_VALUES, "log Z")
    if proposal.is_independent and _may_switch(query):
        return Importance().log_sum(proposal, SECONDS, "log Z")
    try:
        chained = query.method.log_sums(query, NO_UNITS, NO_VALUES, "log Z")
    except ImpossibleEvidenceError:
        return _in_place_of_chains(query, Importance().log_sum(proposal, SECONDS, "log Z"))
    if proposal.gap < np.inf and _may_switch(query):
        drawn = Importance().log_sum(proposal, SECONDS, "log Z")
        # Both err low, so one that is clearly the higher has found weight that the other missed.
        lead = (drawn.value - chained.value) / np.hypot(drawn.stderr, chained.stderr)
        if lead > 3 or (lead > -3 and chained.warnings and drawn.stderr < chained.stderr):
            return drawn
    lower, upper = np.array(proposal.bounds())[:, None]
    return chained.within(
        lower if chained.lower is None else np.maximum(lower, chained.lower), upper
    )


def log_sums(query: Query, clamped: Array, rows: Rows, what: str) -> Estimate[Array]:
    """By the query's method, if its chains find an allowed state. An impossible row gets -inf."""
    with suppress(ImpossibleEvidenceError):
        return query.method.log_sums(query, clamped, rows, what)
    search = Search(query.model, query.rng)
    is_possible = np.array([search.is_possible(clamped, row) for c in chunks(rows) for row in c])
    if is_possible.all():
        return _in_place_of_chains(query, _searched_sums(query, clamped, rows, what, search))
    value, stderr = np.full(len(rows), -np.inf), np.zeros(len(rows))
    if not is_possible.any():
        return estimate(value, stderr, query.method.name)
    found = log_sums(query, clamped, take(rows, np.flatnonzero(is_possible)), what)
    value[is_possible], stderr[is_possible] = found.value, found.stderr
    return estimate(value, stderr, found.method, found.diagnostics, found.warnings)


def _searched_sums(
    query: Query, clamped: Array, rows: Rows, what: str, search: Search
) -> Estimate[Array]:
    """By importance sampling, or where the model is too large, from one state of each row."""
    if np.setdiff1d(query.model.units.gaussians, clamped).size:
        raise BudgetError(
            f"the hard constraints allow some states, but no chain of {query.method.name!r} found "
            f"one, and no other method sums Gaussian units; give more sweeps or a larger budget"
        )
    with suppress(BudgetError):
        return Importance().log_sums(query, clamped, rows, what)
    states = np.array([search.allowed_values(clamped, row) for c in chunks(rows) for row in c])
    lower = -query.model.energy(states) - slack(query.model, max(1, np.abs(states).max()))
    return from_bounds(lower, bracket(query, clamped, rows, SECONDS / WORK_SECONDS)[1], what)


def _in_place_of_chains(query: Query, found: Estimate[Array]) -> Estimate[Array]:
    if _may_switch(query):
        return found
    notice = (
        f"no chain of {query.method.name!r} found a state that the hard constraints allow, so "
        f"method {found.method!r} took its place"
    )
    return replace(found, warnings=(notice, *found.warnings))


def _close_proposal(query: Query, clamped: Array, row: Array) -> tuple[Proposal | None, Array]:
    """One whose draws are independent, if there is one, and the mask of the free units."""
    own, is_free = given_row(query, clamped, row)
    found = proposal_for(own) if _is_hard_and_discrete(own) else None
    return found if found and found.is_independent else None, is_free


def drawn_means(query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array] | None:
    """One row's means by importance sampling, if "auto" should take them in place of chains'."""
    if len(rows) > 1 or not (_may_switch(query) and has_hard_zeros(query.model)):
        return None
    row = np.asarray(rows[:1][0], float)
    if (proposal := _close_proposal(query, clamped, row)[0]) is None:
        return None
    return Importance().row_means(proposal, SECONDS, query, clamped, row, wanted)


def drawn_states(query: Query, clamped: Array, row: Array, count: int) -> Array | None:
    """(count, units) exact and independent samples, if rejection can give them."""
    proposal, is_free = _close_proposal(query, clamped, row)
    if proposal is None or (numbers := proposal.exact_states(count)) is None:
        return None
    states = np.empty((count, len(is_free)))
    states[:, clamped] = row
    states[:, is_free] = query.model.units.take(is_free).values_from_numbers(numbers)
    return states


def samples(query: Query, clamped: Array, row: Array, count: int) -> Array | None:
    """`drawn_states`, if "auto" should take them in place of chains'."""
    is_ours = _may_switch(query) and has_hard_zeros(query.model)
    return drawn_states(query, clamped, row, count) if is_ours else None


def starts(query: Query, clamped: Array, rows: Array, each: int) -> tuple[Array, bool]:
    """(rows x each, units) allowed states, and whether they are samples of the model."""
    if len(rows) == 1 and (found := drawn_states(query, clamped, rows[0], each)) is not None:
        return found, True
    search = Search(query.model, query.rng)
    return np.array([search.allowed_values(clamped, row) for row in rows.repeat(each, 0)]), False
