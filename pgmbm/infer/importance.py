"""Annealed importance sampling (Neal 2001), and its reverse, RAISE (Burda et al. 2015)."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgmbm.infer.path import STEPS, Path
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler, no_allowed_state
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError

_MAX_STEPS = 2**21
# With fewer effective chains than this, the standard error is itself unreliable.
_MIN_ESS_SHARE, _MIN_ESS = 0.25, 8


class Sums(NamedTuple):
    """One estimate a row, of the log of a sum."""

    value: Array
    stderr: Array
    ess: Array
    chains: int
    steps: int

    def complaint(self, what: str, target_error: float | None = None) -> str | None:
        ess, error = np.median(self.ess), self.stderr.max()
        if ess < max(_MIN_ESS_SHARE * self.chains, min(_MIN_ESS, self.chains / 2), 1.01):
            return (
                f"the estimate of {what} is not to be trusted, nor is its error: the effective "
                f"sample size is {ess:.1f} of {self.chains} chains; try over {self.steps} sweeps"
            )
        if target_error is not None and error > target_error:
            return f"the error of {what} is still {error:.2g} after {self.steps} sweeps"
        return None


def forward(query: Query, clamped: Array, rows: Array) -> Sums:
    """The log of the total weight of the states that agree with each row.

    The weight itself is estimated without bias, so its log errs low. With a `target_error`, the
    run is repeated with more steps until that is met.
    """
    effort, is_single = query.effort, len(rows) == 1
    each = _chains(query, 128 if is_single else _chains_per_row(len(rows)))
    steps = effort.sweeps or (STEPS if is_single else 500)
    job = steps if effort.target_error is None else _MAX_STEPS
    path = Path(Sampler(query, clamped, each * len(rows), job), rows)
    while True:
        betas, parts = path.betas(steps), []
        for group in path.sampler.row_groups(len(rows), each):
            parts.append(_climb(path, rows[group], each, betas)[1])
        sums = _summarise(np.concatenate(parts), each, len(betas) - 1, path)
        if effort.target_error is None or not sums.complaint("", effort.target_error):
            return sums
        if steps >= _MAX_STEPS or path.sampler.plan.is_closed_form:
            return sums
        shortfall = (sums.stderr.max() / effort.target_error) ** 2
        steps = min(_MAX_STEPS, int(steps * np.clip(1.3 * shortfall, 2, 8)))


def reverse(query: Query, clamped: Array, rows: Array) -> Sums:
    """The log-probability of each row under the annealing process, run backward from that row.

    This errs low where the forward estimate of log Z makes a likelihood err high.
    """
    units = query.model.units
    each, steps = _chains(query, _chains_per_row(len(rows))), query.effort.sweeps or STEPS
    free = Sampler(query, units.inputs, each * len(rows), steps)
    query = replace(query, runtime=replace(query.runtime, backend=free.kernels.name))
    up = Path(Sampler(query, clamped, 0, 0, free.plan.layout), rows)
    down = Path(free, rows[:, np.isin(clamped, units.inputs)])
    up_betas, down_betas = up.betas(max(1, steps // 10)), down.betas(steps)[::-1]
    parts = []
    for group in free.row_groups(len(rows), each):
        chains, log_weights = _climb(up, rows[group], each, up_betas)
        log_weights += down.anneal(chains, len(log_weights), down_betas)
        parts.append(log_weights - down.log_start - query.model.offset)
    return _summarise(np.concatenate(parts), each, steps, down)


def _chains(query: Query, default: int) -> int:
    if query.effort.chains == 1:
        raise InvalidValueError("importance sampling needs at least 2 chains to tell its error")
    return query.effort.chains or default


def _chains_per_row(n_rows: int) -> int:
    return int(np.clip(1024 // n_rows, 4, 128))


def _climb(path: Path, rows: Array, each: int, betas: Array) -> tuple[Any, Array]:
    sampler, count = path.sampler, len(rows) * each
    chains = sampler.chains_from(path.start, rows, each)
    log_weights = path.log_start + sampler.query.model.offset + path.anneal(chains, count, betas)
    # The last step makes soft constraints hard.
    return chains, np.where(sampler.are_allowed(chains, count), log_weights, -np.inf)


def _summarise(log_weights: Array, each: int, steps: int, path: Path) -> Sums:
    log_weights = log_weights.reshape(-1, each)
    top = log_weights.max(axis=1)
    if (top == -np.inf).any():
        raise no_allowed_state()
    weights = np.exp(log_weights - top[:, None])
    mean = weights.mean(axis=1)
    value = top + np.log(mean)
    spread = weights.std(axis=1, ddof=1) / mean / np.sqrt(each)
    rounding = 1e-6 * (len(path.sampler.units) + np.abs(value - path.sampler.query.model.offset))
    ess = weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)
    return Sums(value, np.hypot(spread, rounding), ess, each, steps)
