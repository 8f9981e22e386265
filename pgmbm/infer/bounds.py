"""Guaranteed bounds on sampled sums: mean field below, and weighted mini-buckets on both sides."""

from dataclasses import replace

import numpy as np

from pgmbm.backends import BACKENDS, COMPILED
from pgmbm.infer import minibucket, row_modes
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.modes import search
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query, given_row
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.rows import Rows

#: Mini-buckets' work for each second of the budget: a share of the sampler's, plus a constant.
_SHARE, _LEAST_WORK = 0.005, 2e7
_SEARCH_SWEEPS = 200
#: A row's few chains often understate their error. Up to this many nats, clipping mends that.
SLACK = 0.3


def bounded(
    query: Query, clamped: Array, rows: Rows, sums: Estimate[Array], what: str
) -> Estimate[Array]:
    """A method's sums for these rows, with bounds and inside them."""
    if sums.exact:
        return sums.within(sums.value, sums.value)
    # A sum is -inf only where a search has proved the row impossible.
    lower, upper = np.where(sums.value == -np.inf, -np.inf, bracket(query, clamped, rows, sums))
    return clipped(query, sums, lower, upper, what)


def bracket(
    query: Query, clamped: Array, rows: Rows, sums: Estimate[Array] | None = None
) -> tuple[Array, Array]:
    """Bounds on the log of each row's total weight, which those of `sums` tighten."""
    model, effort = query.model, {} if sums is None else sums.diagnostics
    sweeps = effort.get("chains", 0) * effort.get("sweeps", 0) * len(rows)
    # Mini-buckets run on the host, where a share of a card's work would outlast the sampling.
    pace = BACKENDS.get(query.runtime.backend, BACKENDS[COMPILED]).pace[0]
    share = _SHARE * min(1, pace / minibucket.WORK_SECONDS)
    work = _LEAST_WORK + share * sweeps * (2 * model.n_parameters + 8 * model.n_units)
    lower, upper = minibucket.bracket(query, clamped, rows, work * query.runtime.budget.seconds)
    if sums is not None and sums.upper is not None:
        upper = np.minimum(upper, sums.upper)
    if sums is not None and sums.lower is not None:
        lower = np.maximum(lower, sums.lower)
    # AIS has searched for modes already, and its own bound is theirs.
    has_searched = sums is not None and sums.method == "ais" and sums.lower is not None
    if not has_searched and (lower < upper - 1e-6).any():
        lower = np.maximum(lower, _mean_field(query, clamped, rows))
    return lower, upper


def _mean_field(query: Query, clamped: Array, rows: Rows) -> Array:
    if len(rows) > 1:
        sampler = Sampler(query, clamped, len(rows), _SEARCH_SWEEPS, rows)
        return row_modes.bounds_given(sampler, rows, row_modes.metastable_modes(sampler, rows))[
            :, 0
        ]
    try:
        own = given_row(query, clamped, rows[:1][0])[0]
    except ImpossibleEvidenceError:
        return np.array([-np.inf])
    sampler = Sampler(own, NO_UNITS, 128, _SEARCH_SWEEPS)
    return np.array([search(sampler, NO_VALUES, _SEARCH_SWEEPS).lower])


def clipped(
    query: Query, found: Estimate[Array], lower: Array, upper: Array, what: str
) -> Estimate[Array]:
    """The estimate inside its bounds. One that was far outside has an error to match."""
    value = np.clip(found.value, lower, upper)
    with np.errstate(invalid="ignore"):  # an impossible row has -inf for all three
        moved, width = np.nan_to_num(np.abs(value - found.value)), upper - lower
    is_refuted, warnings = moved > 3 * found.stderr, found.warnings
    if ((moved > 3 * found.stderr + SLACK) & (width > SLACK)).any():
        warnings += (
            f"the estimate of {what} was {moved.max():.2g} outside its guaranteed bounds, so the "
            f"nearer bound stands in for it; try more sweeps",
        )
    stderr = np.where(is_refuted, moved, found.stderr)
    found = replace(found, value=value, stderr=stderr, warnings=warnings)
    if len(query.model.units.gaussians):
        return found.within(None, None)
    return found.within(lower, upper)
