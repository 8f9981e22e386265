"""Stratified AIS: a path from each mode that the plain path fails to reach.

A run of AIS estimates the weight of any set of states without bias. So the states can be cut into
regions, each taken from the run that covers it best, and nothing is counted twice:

- The *plain* run starts from uniform units, or from the training data's base rates.
- A short run starts from each mode that `modes.search` found. Its *region* holds the states that
  look like its own chains' last ones.
- A region *belongs* to its own run where the plain run is shown to fall short in it, or to be far
  less efficient. All other states belong to the plain run.
- Where few states hold much of the weight, `heavy_states.py` lists them. They belong to a run of
  exact draws from that list, which has no error.

Then the run that adds most to the error is made larger, until the error is small enough. On an
easy model every state belongs to the plain run, and the short runs have only checked it.
The same chains serve to choose the regions and to weigh them, which leaves a slight bias.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import betaincinv, logsumexp

from pgmbm.backends.interface import BaseDistribution
from pgmbm.infer import ais
from pgmbm.infer.heavy_states import HeavyStates
from pgmbm.infer.modes import search, states_near
from pgmbm.infer.query import NO_VALUES
from pgmbm.infer.sampler import Sampler, no_allowed_state
from pgmbm.infer.symmetry import symmetry_of
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import require_room, row_chunks
from pgmbm.ir.units import Units

#: The share of a log weight that sums in float32 may be off by.
ROUNDING = 1e-6
_SHORT_CHAINS, _SHORT_STEPS = 64, 256
#: Chains that are added to a run have at least this share of its steps.
_MOST_SHORTENING = 0.2
#: Modes are tried, the heaviest first, until this many in a row have added nothing. Then as many
#: more may be, of those that lie in no region.
_PATIENCE = 5
#: A share of Z that is of no account.
_NEGLIGIBLE = 1e-3
#: The plain run can be judged in a region where this many of its chains should end.
_TELLING_CHAINS = 5
#: The plain run loses a region if it has this many times too few chains there, or steps.
_FAR_WORSE = 4
#: The chance that one of the bounds in `Run.at_least` fails.
_RISK = 1e-3
#: Fewer effective chains understate their error, since they have not met the tail of the weights.
_ENOUGH = 32
#: The most chains in a run, and the most values that their last states may hold.
_MOST_CHAINS, _MOST_VALUES = 2**15, 2**27
#: So many regions suggest that there are more, and that heavy states are worth listing.
_MANY_MODES = 5
#: The annealed chains that seed a list of heavy states, and the first draws from it.
_LIST_SEEDS, _LIST_DRAWS = 512, 1024


class Region(NamedTuple):
    """The states whose log-probability under a product distribution is `least` or more.

    Where regions overlap, a state is in the one that gives it most.
    """

    product: BaseDistribution
    log_normaliser: float
    least: float

    def log_prob(self, slots: Array) -> Array:
        found = np.empty(len(slots))
        for some in row_chunks(*slots.shape):
            values = slots[some].astype(float)
            found[some] = values @ self.product.field - self.log_normaliser
            if self.product.precision.any():
                found[some] -= values**2 @ self.product.precision / 2
        return found

    def claim(self, slots: Array) -> Array:
        """How near each state is, or -inf if it is outside."""
        scores = self.log_prob(slots)
        return np.where(scores >= self.least, scores, -np.inf)


Regions: TypeAlias = dict[int, Region | HeavyStates]


def _region_around(units: Units, slots: Array) -> Region:
    """Fitted to every other state. The rest show how far from that fit a state may lie."""
    fitted = slots[::2].astype(float)
    rates = np.column_stack([fitted.mean(axis=0), fitted.var(axis=0)])
    product = ais.start_at(units, rates, smoothing=2 / (len(fitted) + 2))
    region = Region(product, ais.log_normaliser(units, product, np.arange(len(units))), -np.inf)
    scores = region.log_prob(slots[1::2])
    return region._replace(least=float(scores.mean() - 6 * scores.std() - 12))


def _nearest(regions: Regions, slots: Array) -> Array:
    """The key of each state's region, or 0 if it is in none."""
    keys, best = np.zeros(len(slots), int), np.full(len(slots), -np.inf)
    for key, region in regions.items():
        is_nearer = (scores := region.claim(slots)) > best
        keys[is_nearer], best[is_nearer] = key, scores[is_nearer]
    return keys


@dataclass
class Run:
    path: ais.Path | HeavyStates
    steps: int
    #: (chains, stops) and (chains, stops, slots), with the stops in the plain run's order.
    log_weights: Array
    slots: Array
    #: By stop: the region of each chain.
    regions: dict[int, Array] = field(default_factory=dict)

    @property
    def chains(self) -> int:
        return len(self.log_weights)

    @property
    def is_exact(self) -> bool:
        return isinstance(self.path, HeavyStates)

    def ess(self, stop: int) -> float:
        """The effective sample size of all its chains."""
        logs = self.log_weights[:, stop]
        if logs.max() == -np.inf:
            return 0.0
        return float(np.exp(2 * logsumexp(logs) - logsumexp(2 * logs)))

    def shortfall(self, stop: int) -> float:
        """By what factor it lacks effective chains, or 1."""
        return max(1.0, min(_ENOUGH, self.chains / 2) / max(1.0, self.ess(stop)))

    def part(self, stop: int, is_counted: Array, log_unit: float) -> tuple[float, float]:
        """The weight of the states where these chains ended, and its error, in exp(log_unit)."""
        weights = np.exp(np.where(is_counted, self.log_weights[:, stop] - log_unit, -np.inf))
        error = weights.std(ddof=1) * np.sqrt(self.shortfall(stop) / self.chains)
        return float(weights.mean()), float(error)

    def at_least(self, stop: int, is_counted: Array, log_unit: float) -> float:
        """A lower bound on that weight which, unlike its error, no lucky chain can loosen.

        By Markov's inequality, a chain has c times the true weight with a chance under 1 / c.
        """
        weights = np.sort(np.exp(self.log_weights[is_counted, stop] - log_unit))[::-1]
        ranks = 2 ** np.arange(len(weights).bit_length())
        least_chances = betaincinv(ranks, self.chains - ranks + 1, _RISK)
        return float((weights[ranks - 1] * least_chances).max(initial=0))

    def steps_needed(self, stop: int, is_counted: Array) -> float:
        """The steps at which these chains' log weights would have a variance of 1.

        Only the upper half is measured: a few chains that fell far behind cost little.
        """
        logs = self.log_weights[is_counted, stop]
        if len(logs := logs[np.isfinite(logs)]) < _TELLING_CHAINS:
            return np.inf
        return float(np.diff(np.quantile(logs, [0.5, 0.84]))[0] ** 2 * self.steps)


class Tally(NamedTuple):
    """The runs' chains at one stop, put together."""

    log_z: float
    #: By run: each chain's share of Z, which is 0 unless it ended in a region of that run's.
    shares: list[Array]
    #: By run: what it adds to the error of log Z, in quadrature.
    errors: Array
    #: The plain run's error includes this share of Z, in states that no run may have covered.
    unseen: float
    #: What no more chains can lessen: rounding, and with strata, the modes too light to be tried.
    floor: float

    @property
    def stderr(self) -> float:
        share = float(np.linalg.norm(self.errors))
        return math.hypot(share if share < 1 else 1 + math.log(share), self.floor)

    @property
    def ess(self) -> float:
        return float(1 / sum((own**2).sum() for own in self.shares))


class Strata:
    """Runs on a model that has no clamped unit. `stops` are betas that rise to 1."""

    def __init__(
        self, sampler: Sampler, chains: int, steps: int, stops: Array = ais.ONE_STOP
    ) -> None:
        self.sampler, self.stops, self.work = sampler, stops, 0.0
        shape = chains, len(stops), sampler.units.n_slots
        require_room("annealing", shape, 8, "ask for fewer chains or temperatures")
        self.symmetry = symmetry_of(sampler.asked)
        self.modes = search(sampler, NO_VALUES, min(steps, ais.STEPS) // 32, self.symmetry)
        rates = sampler.model.notes.base_rates if len(stops) == 1 else None
        start = ais.start_at(sampler.units, rates)
        start = start._replace(precision=start.precision * stops[0])
        self.runs = [self._run(ais.paced(sampler, NO_VALUES, start, steps, stops), chains, steps)]
        #: By stop: the regions, keyed by their runs.
        self._regions: list[Regions] = [{} for _ in stops]
        self._short_steps = short = min(_SHORT_STEPS, max(8, steps // 4)) * min(2, len(stops))
        if not sampler.plan.is_closed_form:
            self._try_modes(int(np.clip(chains, 16, _SHORT_CHAINS)), short)

    def _run(self, path: ais.Path | HeavyStates, chains: int, steps: int) -> Run:
        self.work += self.sampler.work(chains, steps)
        if isinstance(path, HeavyStates):
            return Run(path, 1, np.full((chains, 1), path.log_weight), path.draw(chains)[:, None])
        weights, slots = ais.forward(self.sampler, path, NO_VALUES, chains, steps, keep_states=True)
        order = np.argsort(path.stops, kind="stable")
        return Run(path, steps, weights[:, order], slots[:, order])

    def _try_modes(self, chains: int, steps: int) -> None:
        """Modes are those of the coldest stop, so their paths go from there to the hottest."""
        sampler, idle = self.sampler, 0
        for means, bound in zip(self.modes.means, self.modes.bounds, strict=True):
            log_z = max(
                self.modes.lower,
                *(logsumexp(r.log_weights[:, -1], b=1 / r.chains) for r in self.runs),
            )
            # A mode's weight is above its bound. Allow it thrice the best mode's gap, and 20 nats.
            if idle == 2 * _PATIENCE or bound + 3 * (log_z - self.modes.bounds[0]) + 20 < log_z:
                break
            # One family's many modes must not use up the tries that another's need.
            if idle >= _PATIENCE and _nearest(self._regions[-1], means[None])[0]:
                continue
            start = ais.start_at(sampler.units, np.column_stack([means, np.zeros(len(means))]))
            path = ais.paced(sampler, NO_VALUES, start, steps, self.stops[::-1], chains)
            self.runs.append(self._run(path, chains, steps))
            has_region = [self._add_region(stop) for stop in range(len(self.stops))]
            is_heavy = self.runs[-1].log_weights[:, -1].max() > log_z + np.log(_NEGLIGIBLE)
            idle = 0 if has_region[-1] and is_heavy else idle + 1
            if not any(has_region):
                self.runs.pop()

    def _add_region(self, stop: int) -> bool:
        """Give the last run a region, unless its chains mingle with those in another region."""
        key, slots = len(self.runs) - 1, self.runs[-1].slots[:, stop]
        regions = self._regions[stop] | {key: _region_around(self.sampler.units, slots)}
        for other in regions:
            share = np.mean(_nearest(regions, self.runs[other].slots[1::2, stop]) == key)
            if share < 3 / 4 if other == key else share > 1 / 4:
                return False
        self._regions[stop] = regions
        return True

    def list_heavy_states(self) -> None:
        """For a run with one stop. Where modes are few, their own runs do as well, and sooner."""
        sampler, plain = self.sampler, self.runs[0]
        if len(self.stops) > 1 or len(self._regions[0]) < _MANY_MODES:
            return
        heavy = HeavyStates(sampler)
        if not any(heavy.is_promising(run.slots[:, 0]) for run in self.runs):
            return
        # Chains that seeded the list would all end on it, and tell nothing of what it lacks.
        annealed = self._run(plain.path, _LIST_SEEDS, max(1, plain.steps // 32)).slots[:, 0]
        hits = self.modes.hits[np.isfinite(self.modes.hits).all(axis=1)]
        guesses = sampler.units.slot_values(states_near(sampler.units, hits))
        heavy.grow(np.vstack([annealed, guesses]))
        if heavy.log_weight > -np.inf:
            self.modes = replace(self.modes, lower=max(self.modes.lower, heavy.log_weight))
            self._regions[0][len(self.runs)] = heavy
            self.runs.append(self._run(heavy, _LIST_DRAWS, 1))
            for run in self.runs:
                run.regions.clear()

    def tally(self, stop: int = 0) -> Tally:
        regions = self._regions[stop]
        top = max(self.runs[key].log_weights[:, stop].max() for key in (0, *regions))
        if top == -np.inf:
            raise no_allowed_state()
        for run in self.runs:
            if stop not in run.regions:
                run.regions[stop] = _nearest(regions, run.slots[:, stop])
        strata = self._strata(stop, top)
        unseen = self._unseen(stop, strata, top)
        owners = np.array([self._owner(stop, key, strata, top) for key in range(len(self.runs))])
        is_counted = [owners[run.regions[stop]] == key for key, run in enumerate(self.runs)]
        pairs = list(zip(self.runs, is_counted, strict=True))
        parts, errors = np.array([run.part(stop, own, top) for run, own in pairs]).T
        if not (total := parts.sum()):
            raise no_allowed_state()
        log_z = top + np.log(total)
        shares = [
            np.exp(np.where(own, run.log_weights[:, stop] - log_z, -np.inf)) / run.chains
            for run, own in pairs
        ]
        rounding = ROUNDING * (len(self.sampler.units) + abs(log_z - self.sampler.model.offset))
        errors[0] = math.hypot(errors[0], unseen)
        floor = rounding + 2 * _NEGLIGIBLE * bool(strata)
        return Tally(float(log_z), shares, errors / total, unseen / total, floor)

    def _own_weight(self, stop: int, keys: list[int], top: float) -> tuple[float, float]:
        """The weight that these runs find in their own regions, and its error."""
        parts = [self.runs[k].part(stop, self.runs[k].regions[stop] == k, top) for k in keys]
        return sum(weight for weight, _ in parts), math.hypot(*(error for _, error in parts))

    def _strata(self, stop: int, top: float) -> list[int]:
        """The runs whose regions belong to them."""
        plain, keys = self.runs[0], list(self._regions[stop])
        own = {k: self._own_weight(stop, [k], top) for k in keys}
        seen = {k: plain.part(stop, plain.regions[stop] == k, top)[0] for k in (0, *keys)}
        total = seen[0] + sum(max(own[k][0], seen[k]) for k in keys)
        # Small regions are judged together. One by one, those that the plain run happened to miss
        # would be replaced and those that it happened to hit kept, which would count too much.
        exact = [k for k in keys if self.runs[k].is_exact]
        keys = [k for k in keys if k not in exact]
        small = [k for k in keys if sum(own[k]) / total < _TELLING_CHAINS / plain.chains]
        groups = [[k] for k in keys if k not in small] + [small] * bool(small)
        short = [group for group in groups if self._falls_short(stop, group, top, total)]
        return [*exact, *(k for group in short for k in group)]

    def _owner(self, stop: int, region: int, strata: list[int], top: float) -> int:
        """The run that counts a region.

        Mean field finds false modes on the slopes of a true one. The heavier mode's chains then
        meet more weight there than the false mode's own short run does.
        """
        if region not in strata:
            return 0
        if self.runs[region].is_exact:
            return region
        own = self._own_weight(stop, [region], top)[0]
        rivals = [k for k in strata if k == region or self._own_weight(stop, [k], top)[0] > 4 * own]
        met = [
            self.runs[k].part(stop, self.runs[k].regions[stop] == region, top)[0] for k in rivals
        ]
        return rivals[int(np.argmax(met))]

    def _falls_short(self, stop: int, keys: list[int], top: float, total: float) -> bool:
        """Whether the plain run covers these regions worse than their own runs do."""
        plain = self.runs[0]
        is_inside = np.isin(plain.regions[stop], keys)
        own, own_error = self._own_weight(stop, keys, top)
        seen, seen_error = plain.part(stop, is_inside, top)
        # AIS errs low, so where two runs clearly disagree, the lower one has missed something.
        if not seen or abs(own - seen) > 3 * math.hypot(own_error, seen_error):
            return own > seen
        if plain.at_least(stop, is_inside, top) > own:
            return False
        if _FAR_WORSE * is_inside.mean() < own / total:
            return True
        # A short run's weights can agree with each other because all its chains miss the same part.
        if plain.shortfall(stop) == 1 or seen - seen_error > own + own_error:
            return False
        needed = max(self.runs[k].steps_needed(stop, self.runs[k].regions[stop] == k) for k in keys)
        return _FAR_WORSE * needed < plain.steps_needed(stop, is_inside)

    def _unseen(self, stop: int, strata: list[int], top: float) -> float:
        """A guess at the weight that every run has missed."""
        if not strata:
            return 0.0
        # Good and Turing: modes that were found only once tell how much was not found at all.
        searched = {k: own for k, own in self._regions[-1].items() if not self.runs[k].is_exact}
        hits = np.bincount(_nearest(searched, self.modes.hits), minlength=len(self.runs))
        singletons = [k for k in strata if k in searched and hits[k] < 2]
        once, whole = (self._own_weight(stop, keys, top)[0] for keys in (singletons, strata))
        unfound = once and once / 2 / (1 - once / whole + 1 / len(strata))
        # Weight that a mode's chains met outside all strata is the plain run's to find too.
        (seen, seen_error), *met = (
            run.part(stop, ~np.isin(run.regions[stop], strata), top)
            for run in (self.runs[k] for k in (0, *strata))
        )
        return unfound + max(0, max(weight - error for weight, error in met) - seen - seen_error)

    def errors(self, spread: float = 0.0) -> tuple[int, Array]:
        """The stop with the largest error, and each run's part of it.

        With a `spread`, it is the error of the mean of something that varies so much in a region.
        """
        found = [
            np.hypot(tally.errors, [spread * np.linalg.norm(own) for own in tally.shares])
            for tally in map(self.tally, range(len(self.stops)))
        ]
        worst = int(np.linalg.norm(found, axis=1).argmax())
        return worst, found[worst]

    def refine(self, target: float, most_work: float, spread: float = 0.0) -> None:
        """Enlarge runs until `errors` meet the target, or the work done would pass `most_work`."""
        width = len(self.stops) * max(1, self.sampler.units.n_slots)
        most_chains = min(_MOST_CHAINS, _MOST_VALUES // width)
        while True:
            stop, errors = self.errors(spread)
            if np.linalg.norm(errors) <= target:
                return
            run = self.runs[key := int(errors.argmax())]
            room = (most_work - self.work) / self.sampler.work(run.chains, run.steps)
            if room < 1.5:
                return
            # An error that comes from few effective chains is too rough to plan a long run by.
            is_rough = run.shortfall(stop) > 1 or (not key and self.tally(stop).unseen > target)
            growth = np.clip(1.3 * (errors**2).sum() / target**2, 2, 8 if is_rough else 300)
            growth = min(growth, max(1.5, room * (errors[key] / errors.sum())))
            # Log weights' variance falls as the steps rise, though in a glass only slowly. Work is
            # best spent where it is between 1/3 and 1.
            variance = np.log(run.chains / max(1.0, run.ess(stop)))
            longer = variance / np.clip(variance, 1 / 3, 1)
            longer = growth if is_rough else np.clip(longer, _MOST_SHORTENING, growth)
            chains = min(int(run.chains * growth / max(1, longer)), max(run.chains, most_chains))
            if chains > run.chains and longer <= 1:
                steps = max(int(run.steps * longer), min(run.steps, self._short_steps))
                self._extend(key, chains - run.chains, steps)
            elif chains > run.chains or is_rough or variance > 0.1:
                steps = int(run.steps * (longer if chains > run.chains else growth))
                self.runs[key] = self._run(run.path, chains, steps)
            else:
                return

    def _extend(self, key: int, chains: int, steps: int) -> None:
        """Every chain's weight is unbiased, so those of different lengths can be pooled."""
        old = self.runs[key]
        new = self._run(old.path, max(2, chains), steps)
        log_weights = np.concatenate([old.log_weights, new.log_weights])
        self.runs[key] = Run(old.path, steps, log_weights, np.concatenate([old.slots, new.slots]))

    def lengthen_strata(self) -> None:
        """Give each run whose region matters the plain run's effort."""
        errors = np.max([self.tally(stop).errors for stop in range(len(self.stops))], axis=0)
        plain = self.runs[0]
        for key in np.flatnonzero(errors > _NEGLIGIBLE).tolist():
            if self.runs[key].steps < plain.steps:
                self.runs[key] = self._run(self.runs[key].path, plain.chains, plain.steps)
