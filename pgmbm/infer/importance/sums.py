"""Annealed importance sampling (Neal 2001), and its reverse, RAISE (Burda et al. 2015)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends import BACKENDS
from pgmbm.backends.interface import Start
from pgmbm.infer.importance.path import STEPS, Path
from pgmbm.infer.importance.start import fitted_path
from pgmbm.infer.query import Effort, Query
from pgmbm.infer.sampler import Piece, Sampler, no_allowed_state
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, columns_of

#: With no effort given, one sum grows toward this error while its work, in units of `Plan.cost`,
#: stays under about a minute on two cores, if its backend is a compiled one.
_DEFAULT_ERROR, _DEFAULT_WORK = 0.03, 5e11
#: A requested error is given up at this many times the first run's work.
_MAX_GROWTH = 1000
#: The share of a log-weight that sums in float32 may be off by.
_ROUNDING = 1e-6


class Sums(NamedTuple):
    """One estimate a row, of the log of a sum."""

    value: Array
    stderr: Array
    ess: Array
    chains: int
    steps: int
    #: (rows, chains)
    log_weights: Array

    def complaint(self, what: str, target_error: float | None = None) -> str | None:
        ess, error = np.median(self.ess), self.stderr.max()
        # With fewer effective chains than this, the standard error is itself unreliable.
        if ess < max(min(100, self.chains / 4), min(8, self.chains / 2), 1.01):
            return (
                f"the estimate of {what} is not to be trusted, nor is its error: the effective "
                f"sample size is {ess:.1f} of {self.chains} chains; try over {self.steps} sweeps"
            )
        if target_error is not None and error > target_error:
            return f"the error of {what} is still {error:.2g} after {self.steps} sweeps"
        return None


def forward(query: Query, clamped: Array, rows: Rows) -> Sums:
    """The log of the total weight of the states that agree with each row. NaN is summed out.

    The weight itself is estimated without bias, so its log errs low.
    """
    effort, is_single = query.effort, len(rows) == 1
    each = _chains(query, len(rows))
    steps = effort.sweeps or (STEPS if is_single else 500)
    target, limit = effort.target_error, _MAX_GROWTH * each * max(steps, STEPS // len(rows))
    sampler = Sampler(
        query, clamped, each * len(rows), limit / each if target else steps, rows=rows
    )
    if effort == Effort() and is_single and BACKENDS[sampler.kernels.name].is_compiled:
        target, limit = _DEFAULT_ERROR, int(_DEFAULT_WORK / sampler.plan.cost)
    path = fitted_path(sampler, rows, steps)
    while True:
        betas = path.betas(steps)
        items = ((path.start, piece, betas) for piece in _pieces(sampler, rows, each))
        sums = _summarise(sampler.run(_forward, items), each, len(betas) - 1, sampler)
        room = limit / (each * steps)
        if target is None or room < 2 or not sums.complaint("", target):
            return sums
        growth = min(room, float(np.clip(1.3 * (sums.stderr.max() / target) ** 2, 2, 300)))
        # Uneven weights call for longer runs; even ones only for more.
        longer = growth**0.5 if np.median(sums.ess) < each / 2 else 1
        each, steps = int(each * growth / longer), int(np.ceil(steps * longer))


def reverse(query: Query, clamped: Array, rows: Rows) -> Sums:
    """The log-probability of each row under the annealing process, run backward from that row.

    This errs low where the forward estimate of log Z makes a likelihood err high.
    """
    inputs = query.model.units.inputs
    each, steps = _chains(query, len(rows)), query.effort.sweeps or STEPS
    free = Sampler(query, inputs, each * len(rows), steps)
    query = replace(query, runtime=replace(query.runtime, backend=free.kernels.name))
    up_steps = max(1, steps // 10)
    up = fitted_path(Sampler(query, clamped, 0, 0, free.plan.layout), rows, up_steps)
    given = columns_of(rows if len(inputs) else rows[:1], np.isin(clamped, inputs))
    down = fitted_path(free, given, steps)
    up_betas = up.betas(up_steps)
    items = (
        (up.start, down.start, piece, up_betas, down.betas(steps)[::-1])
        for piece in _pieces(free, rows, each)
    )
    log_weights, sizes = free.run(_reverse, items, up.sampler).T.copy()
    sums = _summarise(log_weights, each, steps, free)
    # A log-probability is the difference of two sums, and is rounded as they are.
    rounding = _ROUNDING * sizes.reshape(-1, each).min(axis=1)
    return sums._replace(stderr=np.hypot(sums.stderr, rounding))


def _chains(query: Query, n_rows: int) -> int:
    if query.effort.chains == 1:
        raise InvalidValueError("importance sampling needs at least 2 chains to tell its error")
    return query.effort.chains or int(np.clip(1024 // n_rows, 4, 128))


def _pieces(sampler: Sampler, rows: Rows, each: int) -> Iterator[Piece]:
    """Every row `each` times, in sets whose chains fit in memory."""
    pick = np.arange(len(rows)).repeat(each)
    for group in sampler.row_groups(len(pick), 1):
        yield from sampler.pieces(rows[pick[group]])


def _forward(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> Array:
    return _climb(sampler, start, piece, betas)[1]


def _reverse(
    free: Sampler,
    clamped: Sampler,
    up_start: Start,
    down_start: Start,
    piece: Piece,
    up_betas: Array,
    down_betas: Array,
) -> Array:
    """Each chain's log weight, and the size of the sum that was cancelled in it."""
    chains, climbed = _climb(clamped, up_start, piece, up_betas)
    down = Path(free, piece.rows, down_start)
    log_weights = climbed + down.anneal(chains, piece, down_betas) - down.log_start
    return np.column_stack([log_weights, np.abs(climbed - free.model.offset)])


def _climb(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> tuple[Any, Array]:
    """A last step makes the constraints hard."""
    chains, log_weights = Path(sampler, piece.rows, start).climb(piece, betas)
    return chains, np.where(sampler.are_allowed(chains, len(log_weights)), log_weights, -np.inf)


def _summarise(log_weights: Array, each: int, steps: int, sampler: Sampler) -> Sums:
    log_weights = log_weights.reshape(-1, each)
    top = log_weights.max(axis=1)
    if (top == -np.inf).any():
        raise no_allowed_state()
    weights = np.exp(log_weights - top[:, None])
    mean = weights.mean(axis=1)
    value = top + np.log(mean)
    spread = weights.std(axis=1, ddof=1) / mean / np.sqrt(each)
    rounding = _ROUNDING * (len(sampler.units) + np.abs(value - sampler.model.offset))
    ess = weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)
    return Sums(value, np.hypot(spread, rounding), ess, each, steps, log_weights)
