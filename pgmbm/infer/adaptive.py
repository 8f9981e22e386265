"""What "auto" samples with: Gibbs chains from every mode, weighed by AIS if they do not mix.

Chains that start in different modes and come to agree can be trusted. If they do not agree, no
length of run is likely to help, so `population.py` takes over, unless options fix the effort.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from pgmbm.infer import constrained, row_modes
from pgmbm.infer.ais_methods import AIS, DEFAULT_ERROR, default_work
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.gibbs import Gibbs
from pgmbm.infer.mcmc import (
    NOT_MIXED,
    SWEEPS,
    Average,
    Draws,
    Job,
    markov_chain,
    means_of_draws,
    sampler_for,
)
from pgmbm.infer.method import Question, effort_of
from pgmbm.infer.modes import search, states_near
from pgmbm.infer.population import Population, jackknife
from pgmbm.infer.query import NO_UNITS, Query, given_row
from pgmbm.infer.sampler import Sampler
from pgmbm.infer.strata import Strata
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.rows import Rows, has_missing, take

#: The first runs of AIS. Averages gain more from many chains than from long ones.
_CHAINS, _STEPS, _ROW_CHAINS, _ROW_STEPS = 256, 2000, 128, 500
#: The error that probabilities are refined toward, in at most so many rounds.
_ERROR, _ROUNDS = 0.006, 4
#: The most that a probability varies within a stratum.
_SPREAD = 0.5
#: If chains do not mix on so few rows, and a quarter of `MOST_ALONE` differ, each is taken alone.
_FEW_ROWS = 4096
#: Chains start in so many modes. Chi-square on as many degrees passes this once in two million.
_SEEDS, _REMEMBERED = 8, 45
#: Chains with an R-hat under this are only slow, and first get a run so many times as long.
_NEARLY_MIXED, _LONGER = 1.25, 3
_WEIGHED = "ais+gibbs"
_UNWEIGHED = "a row has several modes, and the hard constraints kept annealing from weighing them"


@dataclass(frozen=True)
class _FromModes(Gibbs):
    #: For many rows, the model's `metastable_modes`. Without them, there is one row to search.
    starts: Array | None = field(default=None, compare=False)

    def restart(self, sampler: Sampler, job: Job, chains: Any) -> Any:
        units, rows, each = sampler.units, job.rows, job.each
        if self.starts is None:
            modes = search(sampler, rows, job.burn_in // 8)
            # Far lighter modes would only trap chains. Mean field's error grows with the model.
            is_near = modes.bounds > modes.bounds.max(initial=-np.inf) - 20 - len(units) / 50
            if not is_near.any():
                return chains
            seeds = states_near(units, _far_apart(modes.means[is_near]))
            states = sampler.states(chains)
            states[: each // 2] = seeds[np.arange(each // 2) % _SEEDS]
        elif len(self.starts):
            means, bounds = row_modes.modes_given(sampler, rows, self.starts)
            total = softmax(np.maximum(bounds, -1e300), axis=1).cumsum(axis=1)
            marks = (np.arange(each) + sampler.query.rng.random((len(rows), 1))) / each
            pick = (marks[..., None] > total[:, None, :-1]).sum(axis=2)
            states = states_near(units, np.concatenate(means[np.arange(len(rows))[:, None], pick]))
        else:
            return chains
        return sampler.chains_at(rows.repeat(each, axis=0), states)


@dataclass(frozen=True)
class Adaptive(Gibbs):
    """Its options are those of `MarkovChain`, and go to the Gibbs chains."""

    name = "adaptive"
    answers = (Question.MEANS, Question.AVERAGES, Question.SAMPLES)

    @property
    def _is_free(self) -> bool:
        """Whether the effort is its own to choose."""
        return effort_of(self).keys() <= {"target_error"}

    def _seeded(self, query: Query, starts: Array | None = None, **options: Any) -> Query:
        return replace(query, method=_FromModes(**effort_of(self) | options, starts=starts))

    def average(
        self,
        query: Query,
        clamped: Array,
        rows: Rows,
        what: Average,
        drawn: Callable[[], Estimate[Array] | None] = lambda: None,
    ) -> Estimate[Array]:
        """`drawn` may have a better answer for one row, if its chains are in doubt."""

        def together(seeded: Query, some: Rows) -> Estimate[Array]:
            return markov_chain(seeded).average(seeded, clamped, some, what)

        alone = partial(_weighted_average, query, clamped, what, self.target_error)
        if len(rows) > 1 or has_missing(rows):
            return self._by_rows(query, clamped, rows, together, alone, is_sum=what.pools_rows)
        # A target would have chains that do not mix run on for a million sweeps.
        found = together(self._seeded(query, target_error=None), rows)
        if found.warnings and (better := drawn()):
            return better
        if self._is_free and _is_slow(found.warnings, found.diagnostics):
            found = together(self._seeded(query, target_error=None, sweeps=_LONGER * SWEEPS), rows)
        if self._is_free and _is_stuck(found.warnings):
            return _unless_forbidden(partial(alone, rows[:1], 1), found)
        is_met = found.stderr.max(initial=0) <= (self.target_error or np.inf) and not found.warnings
        return found if is_met or not self.target_error else together(self._seeded(query), rows)

    def means(self, query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
        if not has_missing(rows):
            what = means_of_draws(query.model.units, clamped, wanted)
            # Constraints may cut chains off from each other, where mini-buckets beat annealing.
            drawn = partial(constrained.drawn_means, query, clamped, rows, wanted)
            return self.average(query, clamped, rows, what, drawn)

        def together(seeded: Query, some: Rows) -> Estimate[Array]:
            return seeded.method.means(seeded, clamped, some, wanted)

        def alone(row: Array, n_alone: int) -> Estimate[Array]:
            given, row = clamped[~np.isnan(row[0])], row[:, ~np.isnan(row[0])]
            what = means_of_draws(query.model.units, given, wanted)
            return _weighted_average(query, given, what, self.target_error, row, n_alone)

        return self._by_rows(query, clamped, rows, together, alone)

    def sample(self, query: Query, clamped: Array, row: Array, count: int) -> Draws:
        seeded = self._seeded(query)
        found = markov_chain(seeded).sample(seeded, clamped, row, count)
        if not (self._is_free and _is_stuck(found.warnings)):
            return found
        # Slow chains repeat themselves, but each has the right distribution once it has forgotten
        # its start. That is no reason for annealing, which takes many times as long.
        if count < self.most_chains:
            found = markov_chain(seeded).sample(seeded, clamped, row, self.most_chains)
        if not _remembers_start(found.slots[-self.most_chains :]):
            return replace(found, slots=found.slots[-count:])
        weighed = partial(_weighted_draws, query, clamped, row, count, 1)
        return _unless_forbidden(weighed, replace(found, slots=found.slots[-count:]))

    def sample_each(self, query: Query, clamped: Array, rows: Array) -> Draws:
        starts, sets = self._torn(query, clamped, rows)
        seeded = self._seeded(query, starts)
        found = markov_chain(seeded).sample_each(seeded, clamped, rows)
        warnings = [*found.warnings, *row_modes.unsettled(sets)]
        for numbers in sets[: row_modes.MOST_ALONE]:
            weighed = partial(
                _weighted_draws, query, clamped, rows[numbers[:1]], len(numbers), len(sets)
            )
            own = _unless_forbidden(
                weighed, replace(found, slots=found.slots[numbers], warnings=(_UNWEIGHED,))
            )
            found.slots[numbers] = own.slots
            warnings += own.warnings
        return replace(found, warnings=tuple(warnings[:1]))

    def _torn(self, query: Query, clamped: Array, rows: Rows) -> tuple[Array, list[Array]]:
        """The modes that rows start from, and the sets of equal rows to be taken alone."""
        sampler = sampler_for(query, clamped, 8 * len(rows), 200, rows)
        starts = row_modes.metastable_modes(sampler, rows)
        if not (len(starts) and self._is_free):
            return starts, []
        torn = row_modes.torn_rows(row_modes.bounds_given(sampler, rows, starts))
        return starts, row_modes.alike(rows, torn)

    def _by_rows(
        self,
        query: Query,
        clamped: Array,
        rows: Rows,
        together: Callable[[Query, Rows], Estimate[Array]],
        alone: Callable[[Array, int], Estimate[Array]],
        *,
        is_sum: bool = False,
    ) -> Estimate[Array]:
        """Torn rows each alone, and the others together. The result is by row, or their sum."""
        starts, torn = self._torn(query, clamped, rows)
        sets = torn[: row_modes.MOST_ALONE]
        rest = np.setdiff1d(np.arange(len(rows)), np.concatenate([[-1], *sets]))
        parts = (
            [(rest, together(self._seeded(query, starts), take(rows, rest)))] if len(rest) else []
        )
        if parts and self._is_free and _is_stuck(parts[0][1].warnings) and len(rest) <= _FEW_ROWS:
            others = row_modes.alike(rows, rest)
            if len(sets) + len(others) <= row_modes.MOST_ALONE // 4:
                sets, parts = sets + others, []
        if not sets:
            return parts[0][1]
        for numbers in sets:
            row, times = rows[numbers[:1]], len(numbers) if is_sum else 1
            if (own := _unless_forbidden(partial(alone, row, len(sets)), None)) is None:
                own = together(self._seeded(query, starts), row)
                own = replace(own, warnings=(_UNWEIGHED,))
            parts.append(
                (numbers, replace(own, value=times * own.value, stderr=times * own.stderr))
            )
        if is_sum:
            value = np.sum([part.value for _, part in parts], axis=0)
            stderr = np.linalg.norm([part.stderr for _, part in parts], axis=0)
        else:
            value, stderr = np.zeros((2, len(rows), own.value.shape[1]))
            for numbers, part in parts:
                value[numbers], stderr[numbers] = part.value, part.stderr
        warnings = [*row_modes.unsettled(torn), *(w for _, part in parts for w in part.warnings)]
        return estimate(value, stderr, _WEIGHED, {"rows_alone": len(sets)}, warnings[:1])


def _far_apart(means: Array) -> Array:
    """`_SEEDS` of the modes: the first, and then each time the furthest from those taken."""
    taken, distance = [0], np.full(len(means), np.inf)
    while len(taken) < min(_SEEDS, len(means)):
        distance = np.minimum(distance, ((means - means[taken[-1]]) ** 2).sum(axis=1))
        taken.append(int(distance.argmax()))
    return means[np.resize(taken, _SEEDS)]


def _remembers_start(slots: Array) -> bool:
    """Whether any of the (chains, slots) values depends on the chain's start, by ANOVA."""
    half = len(slots) // 2
    groups = [*(slots[seed:half:_SEEDS] for seed in range(_SEEDS)), slots[half:]]
    mean, variance = slots.mean(axis=0, dtype=float), slots.var(axis=0, dtype=float)
    between = sum(len(group) * (group.mean(axis=0, dtype=float) - mean) ** 2 for group in groups)
    # The added variance keeps a few draws of a rare state from passing for a difference.
    return bool((between > _REMEMBERED * (variance + 0.02 * np.minimum(1, 50 * variance))).any())


def _is_stuck(warnings: tuple[str, ...]) -> bool:
    return any(warning.startswith(NOT_MIXED) for warning in warnings)


def _is_slow(warnings: tuple[str, ...], diagnostics: Mapping[str, float]) -> bool:
    return _is_stuck(warnings) and diagnostics["r_hat"] < _NEARLY_MIXED


def _unless_forbidden(weighed: Callable[[], Any], unweighed: Any) -> Any:
    """Annealing may end in no allowed state. Then the chains' answer stands, with its warning."""
    try:
        return weighed()
    except ImpossibleEvidenceError:
        return unweighed


class _Weighed:
    """Strata for one row, of `n_alone` that share the time."""

    def __init__(self, query: Query, clamped: Array, row: Array, n_alone: int) -> None:
        units = query.model.units
        own, is_free = given_row(query, clamped, row[0])
        chains, steps = (_CHAINS, _STEPS) if n_alone == 1 else (_ROW_CHAINS, _ROW_STEPS)
        sampler = Sampler(own, NO_UNITS, n_alone * chains, steps)
        self.strata, self.work = Strata(sampler, chains, steps), default_work(sampler) / n_alone
        if n_alone == 1:
            self.strata.list_heavy_states()
        self.strata.refine(DEFAULT_ERROR, self.work)
        state = np.zeros((1, len(units)))
        state[:, clamped] = np.nan_to_num(row)
        self._given, self._free = units.slot_values(state)[0], units.slots(np.flatnonzero(is_free))

    def whole(self, slots: Array) -> Array:
        """(..., free slots) -> (..., all slots)"""
        if len(self._free) == len(self._given):
            return slots
        found = np.tile(self._given, (*slots.shape[:-1], 1))
        found[..., self._free] = slots
        return found

    def summary(self) -> Estimate[Array]:
        return AIS().summary(self.strata, 0, "the modes' weights")


def _weighted_average(
    query: Query, clamped: Array, what: Average, target: float | None, row: Array, n_alone: int
) -> Estimate[Array]:
    weighed = _Weighed(query, clamped, row, n_alone)
    strata, scale = weighed.strata, np.where(what.resolution, what.resolution, np.inf)
    # Errors of many rows average out, or matter only in their own row.
    allowed = target or _ERROR * min(3, n_alone) * scale
    for is_last in np.arange(_ROUNDS) == _ROUNDS - 1:
        population = Population(strata, least=max(128, 512 // n_alone))
        count = population.affordable_draws if n_alone == 1 else 12
        draws = (weighed.whole(slots)[:, :, None] for slots in population.draws(count))
        means = sum(np.array([what.statistic(group) for group in slots]) for slots in draws)
        value, stderr = jackknife(np.divide(means, count), what.finish, population.weights)
        stderr = np.maximum(stderr, what.resolution / (population.size * count))
        # The largest of many estimated errors is itself too large by chance.
        excess = np.quantile(np.minimum(stderr / allowed, 100), 1 if target else 0.98)
        work = strata.work
        if excess > 1 and not is_last:
            now = np.linalg.norm(strata.errors(_SPREAD)[1])
            strata.refine(float(now / excess / 1.15), weighed.work, _SPREAD)
        if strata.work == work:
            break
    summary, error = weighed.summary(), stderr.max(initial=0)
    missed = f"the error is still {error:.2g}" if target and error > target else None
    return estimate(value, stderr, _WEIGHED, summary.diagnostics, [*summary.warnings, missed])


def _weighted_draws(query: Query, clamped: Array, row: Array, count: int, n_alone: int) -> Draws:
    """Annealing goes on until it has about as many effective chains as there are draws."""
    weighed, rng = _Weighed(query, clamped, row, n_alone), query.rng
    weighed.strata.refine(max(_ERROR, _SPREAD / count**0.5), weighed.work, _SPREAD)
    population = Population(weighed.strata, least=min(count, 4096), groups=1)
    draws = [slots[0] for slots in population.draws(-(-count // population.size), 10, 100)]
    slots = np.concatenate([some[rng.permutation(len(some))] for some in draws])[:count]
    summary = weighed.summary()
    return Draws(weighed.whole(slots), _WEIGHED, dict(summary.diagnostics), summary.warnings)
