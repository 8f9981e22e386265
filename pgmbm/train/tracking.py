"""log Z along a run, and with it the likelihood of a sample of the training rows.

A population of weighted chains follows the weights from one check to the next, by annealed
importance sampling along the line between them (Desjardins et al. 2011). That is cheap, but its
error adds up, and it cannot enter a mode that rises behind a barrier. So it can also be *anchored*:
drawn afresh, exactly where that is quick, and else by annealing from each cluster of the rows.

These chains are not those of training, whose steps push down the very states that they are in.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax

from pgmbm import backends
from pgmbm.backends.interface import PACK, Kernels, kernel_weights
from pgmbm.infer import ais, exact
from pgmbm.infer.modes import search
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query
from pgmbm.infer.sampler import Sampler, hold_given, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.parameters import with_parameters
from pgmbm.ir.rows import count_missing
from pgmbm.ir.units import Role
from pgmbm.train.clusters import k_means, nearest
from pgmbm.train.hubs import Hubs
from pgmbm.train.monte_carlo import MonteCarlo
from pgmbm.train.objective import Job, Objective

_FOLLOWERS = 64
#: The fewest and the most exact samples. Each costs about this many sweeps, with its use.
_EXACT_SAMPLES, _SWEEPS_PER_SAMPLE, _MOST_CELLS = (2048, 8192), 50, 2**24
_FEWEST_STEPS, _MOST_STEPS, _STEPS_FOR_ROWS = 8, 4000, 30
#: An exact sum is not even planned with more units than this outside the largest colour.
_MOST_ENUMERATED = 24
#: The seconds of an exact sum that count as a unit of `Plan.cost`, and those that count as none.
_PACE, _INSTANT = 1e-10, 0.01
_MOST_SECONDS = 5.0
#: A run leads into another basin if this share of its chains end there.
_CROSSING = 0.1
#: The sweeps of a search for modes, and the steps of AIS from one that it finds.
_SEARCH_SWEEPS, _STRAY_STEPS = 32, 200


class Population(NamedTuple):
    """Chains whose mean weight is Z. `variance` is that of log Z before their own weights'."""

    chains: Any
    log_weights: Array
    variance: float = 0.0
    is_exact: bool = False

    @property
    def log_z(self) -> float:
        return float(logsumexp(self.log_weights) - np.log(len(self.log_weights)))

    @property
    def ess(self) -> float:
        """The effective sample size."""
        return float(1 / (softmax(self.log_weights) ** 2).sum())

    @property
    def stderr(self) -> float:
        """Where few chains count, the spread of the log weights tells more than their number."""
        if self.is_exact:
            return 0.0
        spread = np.diff(np.quantile(self.log_weights, [0.5, 0.84]))[0]
        own = max(0.0, 1 / self.ess - 1 / len(self.log_weights)) + (spread / self.ess) ** 2
        return float(np.sqrt(self.variance + own + 1e-8))


class Tracker:
    """Measures one structure at any parameters. `work` is always in units of `Plan.cost`."""

    def __init__(
        self, job: Job, objective: Objective, rows: Array, weights: Array, n_clusters: int
    ) -> None:
        """`rows` is the sample, and its `weights` add up to 1."""
        self.model, self.rows, self.weights = job.model, rows, weights
        self.rng = np.random.default_rng(0)
        self.units = units = job.model.units
        if not isinstance(objective, MonteCarlo):  # then it has no kernels to lend
            runtime = replace(job.runtime, backend=objective.backend)
            objective = MonteCarlo(clamped_sweeps=1)
            objective.start(replace(job, rows=rows, runtime=runtime, rng=self.rng))
        self.kernels, self._clamped = objective.free, objective.clamped
        self._hubs = Hubs(job.model, self.kernels)
        self._clamped_betas, self._runtime = objective.clamped_betas, job.runtime
        self._start, self._n_clusters = neutral_start(units), n_clusters
        self._has_missing = bool(len(objective.incomplete) or count_missing(rows).any())
        self._centres: Array | None = None
        #: Each cluster's basin. Clusters share one once annealed chains are seen to mix them.
        self.basins = np.arange(n_clusters)
        #: The most that a basin's share of the rows would err, if the last annealing set it.
        self.share_error = 0.0
        self._engines: dict[str, exact.Engine | None] = {}

    def begin(self, rng: np.random.Generator) -> None:
        """Begin a check that owes nothing to earlier ones."""
        self.rng, self._centres = rng, None
        self.basins, self.share_error = np.arange(self._n_clusters), 0.0

    def clamped(self, parameters: Array, count: int | None = None) -> Any:
        """A chain for each of the first rows, with its hidden units at their means."""
        return self._clamped_to(self.rows[:count], parameters)

    def _clamped_to(self, rows: Array, parameters: Array) -> Any:
        chains = self._chains_at(self._clamped, rows)
        betas = self._clamped_betas.repeat(1 if self._clamped.plan.is_closed_form else 2)
        self._clamped.sweep(chains, _finite(parameters), betas, keep_means=True)
        return chains

    def mean_log_weight(self, parameters: Array) -> tuple[float, float]:
        """Of the rows, and its error. With inputs each is less its own log Z."""
        logs, variance = self._row_sums(self._clamped, parameters)
        if len(self.units.inputs):
            totals, more = self._row_sums(self.kernels, parameters)
            logs, variance = logs - totals, variance + more
        # The log of an unbiased estimate is low by half its variance, which does not average out.
        return float(self.weights @ logs), float(np.sqrt(variance / len(logs) + variance**2 / 4))

    def _row_sums(self, kernels: Kernels[Any], parameters: Array) -> tuple[Array, float]:
        """The log of each row's sum over the units that `kernels` move, and its variance."""
        units, start, weights = self.units, self._start, _finite(parameters)
        is_closed = kernels.plan.is_closed_form
        betas = np.linspace(0, 1, 2 if is_closed else _STEPS_FOR_ROWS)
        base = self.model.offset + ais.log_normaliser(units, start, kernels.plan.free)
        if kernels is self._clamped and self._has_missing:  # a held unit is not summed over
            is_moving = np.isin(units.observed, kernels.plan.free)
            moving, cells = units.observed[is_moving], self.rows[:, is_moving]
            sigma, n_states = units.sigma[moving], units.n_states[moving]
            real = (cells / sigma) ** 2 / 2 + np.log(2 * np.pi * sigma**2) / 2
            held = np.where(units.is_real[moving], real, np.log(n_states.clip(1)))
            base = base - np.where(np.isnan(cells), 0, held).sum(axis=1)
        runs = []
        for _ in range(1 if is_closed else 2):
            chains = self._chains_at(kernels, self.rows)
            kernels.sweep(chains, weights, np.zeros(1), start=start)
            runs.append(base + kernels.importance(chains, weights, betas, start))
        variance = float(np.mean((runs[0] - runs[-1]) ** 2) / 4)
        return logsumexp(runs, axis=0) - np.log(len(runs)), variance

    def _chains_at(self, kernels: Kernels[Any], rows: Array) -> Any:
        chains, observed = kernels.chains(len(rows), self.rng), self.units.observed
        if self._has_missing and kernels is self._clamped:
            rows = hold_given(kernels, chains, observed, rows)
        kernels.write(chains, observed, np.nan_to_num(rows), np.arange(len(rows)))
        return chains

    def clusters(self, slots: Array) -> Array:
        """The cluster of each of (states, slots), by k-means on the first that a check gives."""
        points = slots[:, self.units.role[self.units.slot_unit] == Role.VISIBLE]
        if self._centres is None:
            self._centres = k_means(points, self._n_clusters)
        return nearest(points, self._centres)

    def basin_shares(self, parameters: Array, samples: Iterable[tuple[Array, Array]]) -> Array:
        """Among further samples of rows, each with its weights."""
        total = np.zeros(self._n_clusters)
        for rows, weights in samples:
            slots = self.kernels.read(self._clamped_to(rows, parameters))
            np.add.at(total, self.basins[self.clusters(slots)], weights)
        return total / total.sum()

    def exactly(self, parameters: Array, work: float, *, sampled: bool) -> Population | None:
        """None if that is more work. Unless it is to be `sampled`, it has log Z and no chains."""
        seconds = _INSTANT + work * _PACE / (3 if sampled else 1)
        # A short sum is not worth compiling kernels for.
        backend = backends.REFERENCE if seconds < 10 * _INSTANT else self.kernels.name
        if backend not in self._engines:
            self._engines[backend] = self._engine(backend)
        if (engine := self._engines[backend]) is None or engine.cost.seconds > seconds:
            return None
        log_z = exact.log_partition(engine, parameters, NO_VALUES)
        if not sampled:
            return Population(None, log_z, is_exact=True)
        affordable = work / (_SWEEPS_PER_SAMPLE * self.kernels.plan.cost)
        count = int(np.clip(min(affordable, _MOST_CELLS / self.units.n_slots), *_EXACT_SAMPLES))
        states = exact.sample(engine, parameters, NO_VALUES, count, self.rng)[0]
        return Population(self._chains_in(states), log_z.repeat(len(states)), is_exact=True)

    def _engine(self, backend: str) -> exact.Engine | None:
        plan, budget = self.kernels.plan, self._runtime.budget
        if len(plan.free) - max(map(len, plan.colours)) > _MOST_ENUMERATED:
            return None
        budget = replace(budget, seconds=min(_MOST_SECONDS, budget.seconds))
        runtime = replace(self._runtime, backend=backend, budget=budget, executor=None)
        try:
            return runtime.engine(self.model, self.units.inputs, 1)
        except BudgetError:
            return None

    def annealed(self, parameters: Array, work: float) -> Population:
        """By AIS from each basin's own independent units, and from those of all the rows.

        Runs from parts of one basin each cover it in part, and together they err low. So basins
        that lead into each other are joined, for the rest of the check.
        """
        kernels, units, weights = self.kernels, self.units, _finite(parameters)
        slots = kernels.read(self.clamped(parameters, 16 * PACK))
        own = self.basins[self.clusters(slots)]
        groups = [slots, *(slots[own == basin] for basin in np.unique(own))]
        sweeps = work / (self._hubs.step_cost * len(groups))
        # Two packs of chains take hardly longer than one, but a run that short needs its steps.
        each = PACK * int(np.clip(sweeps / (PACK * 2500), 1 + (sweeps > 2 * PACK * 200), 16))
        steps = int(np.clip(sweeps / each, _FEWEST_STEPS, _MOST_STEPS))
        # A cluster breaks up into its finer modes near beta = 1, so the steps shorten there.
        betas = 1 - np.linspace(1, 0, 2 if kernels.plan.is_closed_form else steps + 1) ** 2
        logs, ends = [], []
        for group in groups:
            rates = np.column_stack([group.mean(axis=0), group.var(axis=0)]).astype(float)
            own_logs, own_ends = self._run(rates, weights, betas, each)
            logs.append(own_logs)
            ends.append(own_ends)
        slots, run = np.concatenate(ends), np.arange(len(groups)).repeat(each)
        # Every run estimates the weight of every basin, and counts as far as its chains end
        # there. A chain is left out of its own count, so that the sum has no bias.
        cell = self.basins[self.clusters(slots)]
        counts = np.zeros((len(groups), self._n_clusters))
        np.add.at(counts, (run, cell), 1)
        credit = (len(groups) * (counts[run, cell] - 1) + 1) / counts.sum(axis=0)[cell]
        leads = np.zeros((self._n_clusters,) * 2, bool)
        leads[np.unique(own)] = counts[1:] >= _CROSSING * each
        joined = connected_components(leads, connection="strong")[1]
        self.basins, log_weights = joined[self.basins], np.concatenate(logs) + np.log(credit)
        self.share_error = _share_error(log_weights, joined[cell], joined[own])
        return Population(self._chains_in(units.values_from_slots(slots)), log_weights)

    def _run(self, rates: Array, weights: Array, betas: Array, count: int) -> tuple[Array, Array]:
        """AIS from independent units with these means and variances: log weights, and slots."""
        kernels, start = self.kernels, ais.start_at(self.units, rates)
        chains = kernels.chains(count, self.rng)
        kernels.sweep(chains, weights, np.zeros(1), start=start)
        base = self.model.offset + ais.log_normaliser(self.units, start, kernels.plan.free)
        logs = self._hubs.importance(chains, weights, betas, start, self.rng)
        return base + logs, kernels.read(chains)

    def with_stray_mode(self, population: Population, parameters: Array) -> Population:
        """With chains in a mode whose mean-field bound proves that the population has missed it.

        A mode can rise far from every row, where no cluster's chains go and so none push it down.
        """
        if self.units.is_real.any() or self.kernels.plan.is_closed_form:
            return population
        runtime = replace(self._runtime, backend=self.kernels.name, executor=None)
        query = Query(with_parameters(self.model, parameters), runtime, np.random.default_rng(0))
        modes = search(Sampler(query, NO_UNITS, PACK, _SEARCH_SWEEPS), NO_VALUES, _SEARCH_SWEEPS)
        if not len(modes) or modes.bounds[0] < population.log_z + 1:
            return population
        rates = np.column_stack([modes.means[0], np.zeros(self.units.n_slots)])
        betas = np.linspace(0, 1, _STRAY_STEPS)
        logs, slots = self._run(rates, _finite(parameters), betas, 2 * PACK)
        slots = np.vstack([self.kernels.read(population.chains), slots])
        parts = [each + np.log(len(slots) / len(each)) for each in (population.log_weights, logs)]
        chains = self._chains_in(self.units.values_from_slots(slots))
        return Population(chains, np.concatenate(parts))

    def followed(self, population: Population, old: Array, new: Array, work: float) -> Population:
        """From parameters `old` to `new`."""
        kernels, first = self.kernels, _finite(old)
        if len(population.log_weights) != _FOLLOWERS or population.ess < _FOLLOWERS / 2:
            population = self.resampled(population, _FOLLOWERS)
        steps = int(np.clip(work / (2 * _FOLLOWERS * kernels.plan.cost), 2, _MOST_STEPS))
        change, logs = (_finite(new) - first) / np.float32(steps), population.log_weights.copy()
        for _ in range(steps):
            logs += kernels.score(population.chains, change)
            first += change
            kernels.sweep(population.chains, first)
        return population._replace(log_weights=logs, is_exact=False)

    def resampled(self, population: Population, count: int) -> Population:
        """With equal weights."""
        chains = self._chains_in(self.draws(population, count))
        return Population(chains, np.full(count, population.log_z), population.stderr**2)

    def draws(self, population: Population, count: int) -> Array:
        """(count, units) states."""
        pick = evenly_drawn(softmax(population.log_weights), count, self.rng)
        return self.units.values_from_slots(self.kernels.read(population.chains)[pick])

    def samples(self, population: Population, parameters: Array, count: int) -> Array:
        """(count, slots). A few sweeps part the chains that were drawn more than once."""
        chains = self.resampled(population, count).chains
        self.kernels.sweep(chains, _finite(parameters), np.ones(_FEWEST_STEPS))
        return self.kernels.read(chains)

    def state(self, population: Population) -> dict[str, Array]:
        states = self.units.values_from_slots(self.kernels.read(population.chains))
        own = {"log_weights": population.log_weights, "variance": np.array(population.variance)}
        return own | {"states": states.astype(np.float32)}

    def restored(self, state: dict[str, Array]) -> Population:
        chains = self._chains_in(state["states"])
        return Population(chains, state["log_weights"], float(state["variance"]))

    def _chains_in(self, states: Array) -> Any:
        chains, every = self.kernels.chains(len(states), self.rng), np.arange(len(self.units))
        states = np.ascontiguousarray(states, np.float32)
        self.kernels.write(chains, every, states, np.arange(len(states)))
        return chains


def evenly_drawn(chances: Array, count: int, rng: np.random.Generator) -> Array:
    """Systematic resampling: each index comes as often as it should, to within one. Shuffled."""
    marks = (rng.random() + rng.permutation(count)) / count * chances.sum()
    return np.searchsorted(chances.cumsum(), marks).clip(max=len(chances) - 1)


def _share_error(log_weights: Array, of_chains: Array, of_rows: Array) -> float:
    """The largest standard error of a share, by the delta method. Both `of_` hold basins."""
    basins, counts = np.unique(of_rows, return_counts=True)
    shares, variances = counts / len(of_rows), np.ones(len(basins))
    for place, basin in enumerate(basins):
        if len(own := log_weights[of_chains == basin]):
            variances[place] = (softmax(own) ** 2).sum()
    slopes = shares[:, None] * (np.eye(len(shares)) - shares)
    return float(np.sqrt(slopes**2 @ variances).max())


def _finite(parameters: Array) -> Array:
    """With hard constraints as penalties, which annealed chains can cross while they are warm."""
    largest = np.abs(parameters).max(initial=0, where=parameters > -np.inf)
    return kernel_weights(parameters, 20 + 4 * largest).astype(np.float32, copy=False)
