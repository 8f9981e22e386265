"""Importance sampling from mini-buckets (Liu, Fisher and Ihler 2015).

Units are drawn in reverse order, each from the product of its bucket's parts. A draw's weight is
then at most the mini-buckets' upper bound U, and its mean is Z. So the empirical Bernstein
inequality gives an interval that holds with a stated probability, and keeping each draw with
probability weight / U gives exact samples.

Where Z is a tiny share of U, the draws of a run are resampled whenever their weights grow uneven.
That is sequential Monte Carlo, and a run's estimate is still unbiased and at most U.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pgmbm.backends.scipy.exact.solver import finite, normalise
from pgmbm.infer.constraints import Search
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.intervals import slack
from pgmbm.infer.method import Method, Question
from pgmbm.infer.minibucket import (
    Meter,
    MiniBuckets,
    network_of,
    pinned,
    splits,
)
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query, given_row
from pgmbm.infer.simplification import Simplified, simplified
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.rows import Rows, chunks

#: The counted seconds for each of simplifying, building and drawing. Rows share them, down to
#: the least. Like AIS's effort they are the method's own: the budget is for exact sums.
SECONDS, _LEAST_SECONDS, MEMORY = 6.0, 0.5, 5e8
#: Seconds for a draw in each bucket and part, and for a run's numpy calls, as so many more draws.
_DRAW, _OVERHEAD = 7e-8, 600
_DRAWS, _PILOT_DRAWS, _FEWEST_RUNS, _MAX_GROWTH = 8192, 2048, 8, 100
_DEFAULT_ERROR = 0.005
#: Of log U - log Z: close enough to build no further, the most for independent draws, and hopeless.
_CLOSE, _INDEPENDENT, _HOPELESS = 1.5, 6.0, 50.0
#: The chance that the Bernstein interval misses.
_RISK = 0.01


class Run(NamedTuple):
    #: (units in their order, draws) state numbers.
    states: Array
    #: Their mean is an estimate of Z / U.
    log_weights: Array

    @property
    def log_mean(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights) - np.log(len(self.log_weights)))


@dataclass(frozen=True)
class Proposal:
    """Mini-buckets of a simplified model, to draw from."""

    smaller: Simplified
    buckets: MiniBuckets
    #: log U, as computed.
    bound: float
    rng: np.random.Generator
    #: A pilot's log U - log Z, and a state that it found.
    gap: float = math.inf
    best: Array | None = None

    @property
    def is_independent(self) -> bool:
        return self.gap <= _INDEPENDENT

    def seconds(self, draws: float) -> float:
        split = self.buckets.split
        return (draws + _OVERHEAD) * _DRAW * (1 + len(split.parts) + len(split.buckets))

    def run(self, draws: int) -> Run:
        n_states, log_weights = self.buckets.split.network.n_states, np.zeros(draws)
        states = np.zeros((len(n_states), draws), np.min_scalar_type(max(n_states, default=0)))
        for unit in reversed(range(len(states))):
            scores, sent = self.buckets.scores(unit, states)
            total, shares = normalise(scores)
            log_weights += total - finite(sent)
            if (top := log_weights.max()) == -np.inf:
                break
            weights = np.exp(log_weights - top)
            if not self.is_independent and weights.sum() ** 2 < draws * (weights**2).sum() / 2:
                marks = (self.rng.random() + np.arange(draws)) * weights.mean()
                heirs = np.searchsorted(weights.cumsum()[:-1], marks, side="right")
                states[unit:], shares = states[unit:].take(heirs, axis=1), shares[:, heirs]
                log_weights[:] = top + np.log(weights.mean())
            states[unit] = (shares[:-1].cumsum(axis=0) <= self.rng.random(draws)).sum(axis=0)
        return Run(states, log_weights)

    def lifted(self, states: Array) -> Array:
        """A run's states, as (the original's units, draws) state numbers."""
        numbers = np.zeros((self.smaller.model.n_units, states.shape[1]), states.dtype)
        numbers[self.buckets.split.network.units] = states
        return self.smaller.lifted(numbers, self.rng)

    def bounds(self) -> tuple[float, float]:
        """Below, the sum around an allowed state, which is searched for if no draw was one."""
        model, split, best = self.smaller.model, self.buckets.split, self.best
        if best is None:
            best = Search(model, self.rng).allowed_state()[split.network.units]
        margin = self.smaller.margin + slack(model)
        lower = max(pinned(split, each)[0] for each in (best[:, None], self.buckets.best_states()))
        return float(lower - margin), float(self.bound + margin + self.buckets.margin)

    def exact_states(self, count: int) -> Array | None:
        """(count, units) state numbers by rejection, or None if that would take too long."""
        if not self.is_independent or self.seconds(count * np.exp(self.gap)) > 5 * SECONDS:
            return None
        kept: list[Array] = []
        draws = int(min(_DRAWS, 64 + 2 * count * np.exp(self.gap)))
        while sum(each.shape[1] for each in kept) < count:
            states, log_weights = self.run(draws)
            kept.append(self.lifted(states[:, self.rng.random(draws) < np.exp(log_weights)]))
        return np.hstack(kept).T[:count]


def proposal_for(
    query: Query, seconds: float = SECONDS, smaller: Simplified | None = None
) -> Proposal | None:
    """Ever larger mini-buckets, until a pilot finds them close. None if the model is too large."""
    if (smaller := smaller or simplified(query, Meter(seconds, MEMORY))) is None:
        return None
    query, meter, found = replace(query, model=smaller.model), Meter(seconds, MEMORY), None
    for split in splits(network_of(query, NO_UNITS, NO_VALUES, meter), meter):
        buckets = MiniBuckets(split, split.even_weights)
        if not (bounds := list(buckets.tightened(meter))):
            break
        if found is not None and found.bound <= bounds[-1][0]:
            continue
        found = Proposal(smaller, buckets, float(bounds[-1][0]), query.rng)
        pilot = found.run(1 if split.is_whole else _PILOT_DRAWS)
        meter.affords(found.seconds(_PILOT_DRAWS))
        if pilot.log_mean > -np.inf:
            best = pilot.states[:, pilot.log_weights.argmax()]
            found = replace(found, gap=-pilot.log_mean, best=best)
        if found.gap <= _CLOSE or _HOPELESS < found.gap < math.inf:
            break
    return found


def require_discrete(query: Query, is_free: Array) -> None:
    units = query.model.units
    if len(real := np.flatnonzero(units.is_real & is_free)):
        raise InvalidValueError(
            f"method {query.method.name!r} sums only discrete units, but {units.label(real[0])!r} "
            f"is a free Gaussian; give it as evidence, or use another method"
        )


@dataclass(frozen=True)
class Importance(Method):
    name = "importance"
    answers = (Question.LOG_Z, Question.LOG_PROB, Question.MEANS)

    #: The draws of each run.
    chains: int | None = None
    target_error: float | None = None

    def log_sums(self, query: Query, clamped: Array, rows: Rows, what: str) -> Estimate[Array]:
        parts, seconds = [], max(_LEAST_SECONDS, SECONDS / len(rows))
        for row in (row for chunk in chunks(rows) for row in chunk):
            try:
                parts.append(self.log_sum(_required(query, clamped, row, seconds), seconds, what))
            except ImpossibleEvidenceError:
                nothing = np.array([-np.inf])
                parts.append(estimate(nothing, np.zeros(1), self.name).within(nothing, nothing))
        return _stacked(parts)

    def means(self, query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
        parts, seconds = [], max(_LEAST_SECONDS, SECONDS / len(rows))
        for row in (row for chunk in chunks(rows) for row in chunk):
            proposal = _required(query, clamped, row, seconds)
            parts.append(self.row_means(proposal, seconds, query, clamped, row, wanted))
        return _stacked(parts)

    def _effort(self, proposal: Proposal, seconds: float) -> tuple[int, int]:
        """Runs, and draws in each. They are fixed beforehand, as the Bernstein interval needs."""
        draws = self.chains or int(np.clip(_DRAWS * seconds / SECONDS, 256, _DRAWS))
        # A weight's relative variance is at most U / Z.
        needed = np.exp(min(proposal.gap, _HOPELESS)) / (self.target_error or _DEFAULT_ERROR) ** 2
        most = seconds * (_MAX_GROWTH if self.target_error else 1) / proposal.seconds(draws)
        return max(_FEWEST_RUNS, math.ceil(min(needed / draws, most))), draws

    def log_sum(self, proposal: Proposal, seconds: float, what: str) -> Estimate[Array]:
        """For one row, with bounds."""
        runs, draws = self._effort(proposal, seconds)
        if proposal.buckets.split.is_whole:
            runs = 2  # every weight is the same
        # Draws that were resampled are not independent, but their runs are.
        logs = np.hstack(
            [
                run.log_weights if proposal.is_independent else run.log_mean
                for run in map(proposal.run, [draws] * runs)
            ]
        )
        lower, upper = np.array(proposal.bounds())[:, None]
        if (top := logs.max()) == -np.inf:
            return from_bounds(lower, upper, what)
        weights = np.exp(logs - top)
        log_mean = top + np.log(weights.mean())
        spread = weights.std(ddof=1) / weights.mean() / np.sqrt(len(weights))
        least, most = proposal.bound + _bernstein(log_mean, spread, len(weights))
        diagnostics = {
            "ess": float(weights.sum() ** 2 / (weights**2).sum()),
            "chains": len(weights),
            "bernstein_lower": float(np.clip(least, lower, upper)[0]),
            "bernstein_upper": float(np.clip(most, lower, upper)[0]),
        }
        value = np.clip(proposal.bound + log_mean, lower, upper)
        error = np.hypot([spread], proposal.smaller.margin)
        warning = self._complaint(what, -log_mean, runs * draws, error[0])
        return estimate(value, error, self.name, diagnostics, [warning]).within(lower, upper)

    def row_means(
        self,
        proposal: Proposal,
        seconds: float,
        query: Query,
        clamped: Array,
        row: Array,
        wanted: Array,
    ) -> Estimate[Array]:
        """As `means`, for the row that the proposal was made for."""
        units, state = query.model.units, np.full(query.model.n_units, np.nan)
        state[clamped] = row
        is_free, (runs, draws) = np.isnan(state), self._effort(proposal, seconds)
        # More runs, and shorter, tell each of many errors well enough.
        runs, draws, free = 4 * runs, -(-draws // 4), units.take(is_free)
        found = (_shares(proposal, free.n_states, draws) for _ in range(runs))
        logs, squares, shares = map(np.array, zip(*found, strict=True))
        total, weights = (each[..., 0] for each in normalise(logs[:, None]))
        if total == -np.inf:
            raise BudgetError("no draw kept the hard constraints; use 'gibbs' or 'tempering'")
        means, is_drawn = free.slot_means(shares.T), is_free[units.slot_unit]
        value, stderr = units.slot_values(np.nan_to_num(state)[None]), np.zeros((1, units.n_slots))
        value[0, is_drawn] = mean = means @ weights
        variance = (means - mean[:, None]) ** 2 @ weights**2 * runs / (runs - 1)
        # A state that was never drawn shows no spread, so no error is below one draw's share.
        stderr[0, is_drawn] = np.maximum(np.sqrt(variance), 2 * squares @ weights**2)
        gap, variances = np.log(runs) - total, ((0, 0), (0, len(units.take(wanted).gaussians)))
        value, stderr = (np.pad(x[:, units.slots(wanted)], variances) for x in (value, stderr))
        warning = self._complaint("the means", gap, runs * draws, stderr.max(initial=0))
        return estimate(value, stderr, self.name, {"draws": runs * draws}, [warning])

    def _complaint(self, what: str, gap: float, draws: int, error: float) -> str | None:
        if gap > np.log(draws):
            return (
                f"the error of {what} may be too small: the upper bound is {gap:.1f} nats above "
                f"the estimated sum, so {draws:,} draws could have missed most of its weight"
            )
        if error > (self.target_error or np.inf):
            return f"the error of {what} is still {error:.2g} after {draws:,} draws"
        return None


def _required(query: Query, clamped: Array, row: Array, seconds: float) -> Proposal:
    own, is_free = given_row(query, clamped, row)
    require_discrete(query, is_free)
    if (proposal := proposal_for(own, seconds)) is None:
        raise BudgetError(
            f"a model of {own.model.n_parameters:,} parameters over {own.model.n_units:,} free "
            f"units is too large for mini-buckets; use 'ais' for sums and 'gibbs' for means"
        )
    return proposal


def _shares(proposal: Proposal, n_states: Array, draws: int) -> tuple[float, float, Array]:
    """Of one run: its `log_mean`, its squared shares' sum, and the share of every unit's states."""
    run, first = proposal.run(draws), np.cumsum(n_states) - n_states
    weights, shares = normalise(run.log_weights[:, None])[1][:, 0], np.zeros(n_states.sum())
    states = proposal.lifted(run.states)
    for state in range(n_states.max(initial=0)):
        has_it = n_states > state
        shares[first[has_it] + state] = np.einsum("ud,d", states[has_it] == state, weights)
    return run.log_mean, (weights**2).sum(), shares


def _bernstein(log_mean: float, spread: float, count: int) -> Array:
    """The logs of the interval's ends, for independent terms from 0 to 1 whose mean has this
    relative standard error (Maurer and Pontil's empirical Bernstein bound, on each side)."""
    mean, risk = np.exp(log_mean), np.log(4 / _RISK)
    width = mean * spread * np.sqrt(2 * risk) + 7 * risk / (3 * (count - 1))
    with np.errstate(divide="ignore"):
        return np.log([max(mean - width, 0), mean + width])


def from_bounds(lower: Array, upper: Array, what: str) -> Estimate[Array]:
    warning = (
        f"no draw kept the hard constraints, so {what} is given as its lower bound, and its error "
        f"is the width of the bounds"
    )
    return estimate(lower, upper - lower, Importance.name, {}, [warning]).within(lower, upper)


def _stacked(parts: list[Estimate[Array]]) -> Estimate[Array]:
    """Rows end to end. Diagnostics are kept for a single row."""
    if len(parts) == 1:
        return parts[0]
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("value", "stderr", "lower", "upper")
        if getattr(parts[0], name) is not None
    }
    warnings = tuple(message for part in parts for message in part.warnings)
    return replace(parts[0], diagnostics={}, warnings=warnings[:1], **columns)  # type: ignore[arg-type]
