"""The methods "ais" and "raise": how much annealing each sum gets, and how far to trust it."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import logsumexp

from pgmbm.backends import BACKENDS
from pgmbm.infer import ais, row_modes
from pgmbm.infer.bounds import SLACK
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.intervals import slack
from pgmbm.infer.method import Method, Question, effort_of
from pgmbm.infer.missing import by_missing_pattern, ever_given
from pgmbm.infer.modes import states_near
from pgmbm.infer.query import NO_UNITS, Query, given_row
from pgmbm.infer.sampler import Sampler, no_allowed_state
from pgmbm.infer.strata import ROUNDING, Strata
from pgmbm.ir.adjacency import component_numbers
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows, columns_of, has_missing, take

#: With no effort given, a sum grows toward this error for at most so many seconds at its backend's
#: pace. A backend that is not compiled gets half as long.
DEFAULT_ERROR, _DEFAULT_SECONDS = 0.025, 50
#: A requested error is given up at this many times the first run's work.
_MAX_GROWTH = 1000
_CHAINS, _ROW_STEPS, _MOST_PARTS = 128, 500, 64
#: For each of many rows with missing cells, which are few beside those that it gives.
_FEWEST_ROW_STEPS = 100


def default_work(sampler: Sampler) -> float:
    """In units of `Plan.cost`."""
    backend = BACKENDS[sampler.kernels.name]
    return _DEFAULT_SECONDS / backend.pace[0] / (1 if backend.is_compiled else 2)


@dataclass(frozen=True)
class AIS(Method):
    name = "ais"
    answers: ClassVar[tuple[Question, ...]] = (Question.LOG_Z, Question.LOG_PROB)

    chains: int | None = None
    #: The steps along the path, each of which is one sweep.
    sweeps: int | None = None
    target_error: float | None = None

    def log_sums(self, query: Query, clamped: Array, rows: Rows, what: str) -> Estimate[Array]:
        if len(rows) == 1:
            return self._log_z(given_row(query, clamped, rows[:1][0])[0], what)
        return _sums_of_rows(self, query, clamped, rows, what)

    def for_rows(self, rows: Rows) -> "AIS":
        """Rows with missing values take `chains` and `sweeps` as a ceiling; others ignore them."""
        chains = sweeps = None
        if has_missing(rows):
            sweeps = int(np.clip(50_000 // len(rows), _FEWEST_ROW_STEPS, 2000))
            sweeps = min(sweeps, max(self.sweeps or sweeps, _FEWEST_ROW_STEPS))
            if self.chains and self.chains < 512:
                chains = int(np.clip(2 * self.chains // len(rows), 4, _CHAINS))
        return replace(self, chains=chains, sweeps=sweeps)

    def _log_z(self, query: Query, what: str) -> Estimate[Array]:
        strata = self.first_runs(query)
        # Modes without a run of their own show as unseen weight, or as a lucky chain's error.
        tally = strata.tally()
        doubt = tally.stderr if len(strata.modes) > 1 else tally.unseen
        parts = _components(query.model) if doubt > DEFAULT_ERROR else []
        if len(parts) < 2:
            return self.summary(self.refined(strata), 0, what)
        # The modes of independent parts multiply. So each is summed with the others in one state.
        state, sums = states_near(query.model.units, strata.modes.means[:1])[0], []
        for is_own in parts:
            own = given_row(query, np.flatnonzero(~is_own), state[~is_own])[0]
            sums.append(self.summary(self.refined(self.first_runs(own), len(parts)), 0, what))
        others = (len(parts) - 1) * query.model.energy(state)
        value, lower = (
            np.sum([getattr(s, n) for s in sums], axis=0) + others for n in ("value", "lower")
        )
        stderr, worst = (
            np.linalg.norm([s.stderr for s in sums], axis=0),
            max(sums, key=lambda s: s.stderr[0]),
        )
        diagnostics = {**worst.diagnostics, "components": len(parts)}
        found = estimate(
            value, stderr, self.name, diagnostics, [w for s in sums for w in s.warnings][:1]
        )
        return found.within(lower - len(parts) * slack(query.model), None)

    def first_runs(self, query: Query, stops: Array = ais.ONE_STOP) -> Strata:
        """On a model with no evidence."""
        chains, steps = self.chains_for(1), self.sweeps or ais.STEPS
        most_steps = _MAX_GROWTH * max(steps, ais.STEPS)
        sampler = Sampler(query, NO_UNITS, chains, most_steps if self.target_error else steps)
        strata = Strata(sampler, chains, steps, stops)
        if not (self.chains or self.sweeps):
            strata.list_heavy_states()
        return strata

    def refined(self, strata: Strata, n_parts: int = 1) -> Strata:
        """With the effort that the options ask for, as one of so many parts of a sum."""
        sampler, plain = strata.sampler, strata.runs[0]
        if self.target_error:
            work = sampler.work(plain.chains, _MAX_GROWTH * max(plain.steps, ais.STEPS))
            strata.refine(self.target_error / n_parts**0.5, work / n_parts)
        elif effort_of(self):
            strata.lengthen_strata()
        else:
            strata.refine(DEFAULT_ERROR / n_parts**0.5, default_work(sampler) / n_parts)
        return strata

    def summary(self, strata: Strata, stop: int, what: str) -> Estimate[Array]:
        tally = strata.tally(stop)
        runs = [(run, own) for run, own in zip(strata.runs, tally.shares, strict=True) if own.any()]
        shares = np.concatenate([own for _, own in runs])
        with np.errstate(divide="ignore"):
            log_weights = tally.log_z + np.log(shares * len(shares))
        heaviest = max(runs, key=lambda pair: pair[1].sum())[0]
        steps = 1 if strata.sampler.plan.is_closed_form else heaviest.steps
        found = _Sums(
            np.array([tally.log_z]),
            np.array([tally.stderr]),
            heaviest.ess(stop),
            heaviest.chains,
            steps,
        )
        warning = found.warning(what, self.target_error)
        if tally.unseen > 0.1 and not warning:
            warning = f"the estimate of {what} may be low: the search kept finding new modes"
        diagnostics = found.diagnostics | {"modes": len(runs) - bool(tally.shares[0].any())}
        summed = estimate(*found[:2], self.name, diagnostics, [warning], log_weights[None])
        return replace(summed, lower=np.array([strata.modes.lower]))

    def chains_for(self, n_rows: int) -> int:
        if self.chains == 1:
            raise InvalidValueError("importance sampling needs at least 2 chains to tell its error")
        return self.chains or int(np.clip(1024 // n_rows, 4, _CHAINS))


@dataclass(frozen=True)
class RAISE(AIS):
    name = "raise"
    answers = (Question.LOG_PROB,)

    def log_prob(self, query: Query, rows: Rows) -> Estimate[Array]:
        """It errs low where the forward estimate of log Z makes a likelihood err high."""
        value, error = np.zeros((2, len(rows)))
        (complete, patterns), warnings = by_missing_pattern(rows), []
        for numbers in filter(len, [complete, *patterns]):
            sums = self._reverse(
                query, *ever_given(query.model.units.observed, take(rows, numbers))
            )
            value[numbers], error[numbers] = sums.value, sums.stderr
            warnings.append(sums.warning("the rows by RAISE", self.target_error))
        return estimate(value, error, self.name, {}, list(filter(None, warnings))[:1])

    def _reverse(self, query: Query, clamped: Array, rows: Rows) -> "_Sums":
        units, each, steps = query.model.units, self.chains_for(len(rows)), self.sweeps or ais.STEPS
        free = Sampler(query, units.inputs, each * len(rows), steps)
        held = Sampler(query, clamped, 0, 0, like=free)
        start = ais.start_at(units, query.model.notes.base_rates)
        given = columns_of(rows if len(units.inputs) else rows[:1], np.isin(clamped, units.inputs))
        paths = ais.paced(held, rows, start, steps // 10), ais.paced(free, given, start, steps)
        log_weights, sizes = ais.reverse(free, held, *paths, rows, each, steps)
        sums = _summarise(log_weights.reshape(-1, each), steps, free)
        # A log-probability is the difference of two sums, and is rounded as they are.
        rounding = ROUNDING * sizes.reshape(-1, each).min(axis=1)
        return sums._replace(stderr=np.hypot(sums.stderr, rounding))


def _components(model: Model) -> list[Array]:
    """Masks of the largest connected components; the last also has all the others."""
    component = component_numbers(model)
    sizes = np.bincount(component)
    largest = np.argsort(-sizes, kind="stable")[: min(_MOST_PARTS, np.count_nonzero(sizes > 1))]
    return [*(component == k for k in largest[:-1]), ~np.isin(component, largest[:-1])]


class _Sums(NamedTuple):
    """One estimate a row, of the log of a sum. The effective sample size is a typical row's."""

    value: Array
    stderr: Array
    ess: float
    chains: int
    steps: int

    @property
    def diagnostics(self) -> dict[str, float]:
        return {"ess": self.ess, "chains": self.chains, "sweeps": self.steps}

    def warning(self, what: str, target_error: float | None) -> str | None:
        # With fewer effective chains than this, the standard error is itself unreliable.
        if self.ess < max(min(100, self.chains / 4), min(8, self.chains / 2), 1.01):
            return (
                f"the estimate of {what} is not to be trusted, nor is its error: the effective "
                f"sample size is {self.ess:.1f} of {self.chains} chains, after {self.steps} sweeps"
            )
        if target_error is not None and (error := self.stderr.max()) > target_error:
            return f"the error of {what} is still {error:.2g} after {self.steps} sweeps"
        return None


def _summarise(log_weights: Array, steps: int, sampler: Sampler) -> _Sums:
    """Of (rows, chains) log weights."""
    each = log_weights.shape[1]
    if (log_weights.max(axis=1) == -np.inf).any():
        raise no_allowed_state()
    value = logsumexp(log_weights, axis=1, b=1 / each)
    weights = np.exp(log_weights - value[:, None])
    rounding = ROUNDING * (len(sampler.units) + np.abs(value - sampler.model.offset))
    stderr = np.hypot(weights.std(axis=1, ddof=1) / np.sqrt(each), rounding)
    return _Sums(value, stderr, float(np.median(each**2 / (weights**2).sum(axis=1))), each, steps)


def _sums_of_rows(
    method: AIS, query: Query, clamped: Array, rows: Rows, what: str
) -> Estimate[Array]:
    """Plain runs for all rows together. Then strata for each row that those may have got wrong."""
    each, steps = method.chains_for(len(rows)), method.sweeps or _ROW_STEPS
    target, limit = method.target_error, _MAX_GROWTH * each * max(steps, ais.STEPS // len(rows))
    sampler = Sampler(query, clamped, each * len(rows), limit / each if target else steps, rows)
    path = ais.paced(
        sampler, rows, ais.start_at(sampler.units, query.model.notes.base_rates), steps
    )
    while True:
        log_weights = ais.forward(sampler, path, rows, each, steps)[0].reshape(-1, each)
        sums = _summarise(log_weights, steps, sampler)
        room = limit / (each * steps)
        if target is None or room < 2 or not sums.warning("", target):
            break
        growth = min(room, float(np.clip(1.3 * (sums.stderr.max() / target) ** 2, 2, 300)))
        # Uneven weights call for longer runs; even ones only for more.
        longer = growth**0.5 if sums.ess < each / 2 else 1
        each, steps = int(each * growth / longer), int(np.ceil(steps * longer))

    bounds = row_modes.bounds_given(sampler, rows, row_modes.metastable_modes(sampler, rows))
    lower = bounds[:, 0]
    too_low = np.flatnonzero(sums.value + 3 * sums.stderr + SLACK < lower)
    doubtful = np.append(too_low, np.setdiff1d(row_modes.torn_rows(bounds), too_low, True))
    sets = [] if sampler.plan.is_closed_form else row_modes.alike(rows, doubtful)
    for numbers in sets[: row_modes.MOST_ALONE]:
        own = given_row(query, clamped, rows[numbers[:1]][0])[0]
        chains = method.chains or _CHAINS
        strata = Strata(Sampler(own, NO_UNITS, len(sets) * chains, steps), chains, steps)
        if target or not method.chains:
            strata.refine(target or DEFAULT_ERROR, default_work(sampler) / len(sets))
        tally = strata.tally()
        sums.value[numbers], sums.stderr[numbers] = tally.log_z, tally.stderr
        lower[numbers] = np.maximum(lower[numbers], strata.modes.lower)
    warnings = [sums.warning(what, target), *row_modes.unsettled(sets)]
    return replace(estimate(*sums[:2], method.name, sums.diagnostics, warnings), lower=lower)
