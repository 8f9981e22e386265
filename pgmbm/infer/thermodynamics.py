"""Free energy, energy, entropy and heat capacity against temperature, with k_B = 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.adaptive import Adaptive
from pgmbm.infer.ais_methods import AIS
from pgmbm.infer.bounds import bounded
from pgmbm.infer.constraints import Search
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.mcmc import Average, MarkovChain, markov_chain, require_within_float32
from pgmbm.infer.method import Effort, Exact, Question
from pgmbm.infer.population import Population, jackknife
from pgmbm.infer.query import Query, given, given_row, tempered
from pgmbm.infer.registry import MethodLike, choose, name_of
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.strata import Strata
from pgmbm.ir.arguments import Array, Seed, generator, positive
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import energies
from pgmbm.ir.views import Tabular

#: Pairs of exact draws at each temperature, and the most values that half of them may hold.
_EXACT_PAIRS, _MOST_DRAWN = 1024, 2**21


@dataclass(frozen=True)
class Thermodynamics(Tabular):
    """Curves for the whole model. Each is an `Estimate` of shape (temperatures,).

    Attributes
    ----------
    free_energy, energy
        F = -T log Z, and U = <E>.
    entropy, heat_capacity
        S = (U - F) / T, and C = var(E) / T^2.
    magnetisation, overlap
        <|m|> and <q^2>, where m is the mean of the free spins and q that of their products in two
        independent states. None without spins. They are estimates even where the rest is exact.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> program.thermodynamics([0.01, 100]).entropy.value.round(2)  # 0, and log 4
    array([0.  , 1.39])
    """

    temperatures: Array
    free_energy: Estimate[Array]
    energy: Estimate[Array]
    entropy: Estimate[Array]
    heat_capacity: Estimate[Array]
    magnetisation: Estimate[Array] | None = None
    overlap: Estimate[Array] | None = None

    def _records(self) -> Any:
        columns = {"temperature": self.temperatures}
        for name, curve in vars(self).items():
            if isinstance(curve, Estimate):
                columns |= {name: curve.value, f"{name}_stderr": curve.stderr}
        return columns

    def _caption(self) -> str:
        return self.energy._caption()


def thermodynamics(
    model: Model,
    runtime: Runtime,
    method: MethodLike,
    effort: Effort,
    rng: Seed,
    temperatures: Any,
    evidence: Mapping[Any, Any] | None,
) -> Thermodynamics:
    """Past the budget, one run of stratified AIS stops at every temperature.

    A Markov chain method, if one is named, finds the energy by itself at each.
    """
    summing, averaging = choose(method, effort, Question.LOG_Z, Question.AVERAGES)
    annealer = summing if isinstance(summing, AIS) else AIS()
    if not isinstance(summing, AIS | Exact):
        raise InvalidValueError(f"thermodynamics sums by 'ais' or 'exact', not {summing.name!r}")
    listed = np.array([positive("a temperature", t) for t in np.array(temperatures, object).flat])
    if not len(listed):
        raise InvalidValueError("give at least one temperature")
    hottest_first, place = np.unique(-listed, return_inverse=True)
    distinct = -hottest_first
    query = Query(model, runtime, generator(rng), averaging, name_of(method) == "auto")
    queries = [replace(query, model=tempered(model, temperature)) for temperature in distinct]
    clamped, row = given(queries[0].model, evidence)
    is_free_spin = model.units.is_spin & ~np.isin(np.arange(model.n_units), clamped)

    sums = queries[0].exactly(partial(_exact_sums, queries), clamped, row)
    order = None
    if sums is not None and is_free_spin.any():
        order = queries[0].exactly(partial(_exact_order, queries, is_free_spin), clamped, row)
    if sums is None or (order is None and is_free_spin.any()):
        annealed, order = _annealed(queries, distinct, annealer, clamped, row)
        sums = annealed if sums is None else replace(sums, warnings=order.warnings)

    def curve(found: Estimate[Array], column: int, scale: Array | float = 1.0) -> Estimate[Array]:
        value, stderr = (part[place, column] for part in (found.value, found.stderr))
        made = replace(found, value=scale * value, stderr=np.abs(scale) * stderr)
        if found is not sums or column or found.lower is None or found.upper is None:
            return made.within(None, None)
        return made.within(scale * found.upper[place, 0], scale * found.lower[place, 0])  # -T log Z

    spins = [curve(order, k) if order and is_free_spin.any() else None for k in (0, 1)]
    curves = curve(sums, 0, -listed), curve(sums, 1, listed), curve(sums, 2), curve(sums, 3)
    return Thermodynamics(listed, *curves, *spins)


def _exact_sums(
    queries: list[Query], engine: exact.Engine, _: Array, row: Array
) -> Estimate[Array]:
    """For each temperature: log Z, the mean of E / T, the entropy and the variance of E / T."""
    found = []
    for query in queries:
        (log_z,), (mean,), (variance,) = exact.energy_moments(engine, query.parameters, row, 1.0)
        # One plan serves every temperature; it carries the first one's offset.
        shift = query.model.offset - queries[0].model.offset
        found.append([log_z + shift, mean - shift, log_z + mean, variance])
    values = np.array(found)
    return estimate(values, np.zeros_like(values), "exact").within(values, values)


def _exact_order(
    queries: list[Query], is_spin: Array, engine: exact.Engine, _: Array, row: Array
) -> Estimate[Array]:
    """The magnetisation and overlap are no sums of factors, so they come from exact draws."""
    found, count = [], int(np.clip(_MOST_DRAWN // len(is_spin), 32, _EXACT_PAIRS))
    for query in queries:
        states = exact.sample(engine, query.parameters, row, 2 * count, query.rng)[0]
        each = _order(states[:, is_spin].reshape(2, count, -1))
        # A state that was never drawn shows no spread.
        error = np.maximum(each.std(axis=1, ddof=1) / np.sqrt(count), 1 / count)
        found.append([each.mean(axis=1), error])
    value, stderr = np.swapaxes(found, 0, 1)
    return estimate(value, stderr, "exact draws", {"draws": 2 * count})


def _order(spins: Array) -> Array:
    """Independent (2, ..., spins) replicas -> (2, ...) values of |m| and q^2."""
    magnetisation = np.abs(spins.mean(axis=-1, dtype=float)).mean(axis=0)
    return np.stack([magnetisation, (spins[0] * spins[1]).mean(axis=-1, dtype=float) ** 2])


def _annealed(
    queries: list[Query], temperatures: Array, annealer: AIS, clamped: Array, row: Array
) -> tuple[Estimate[Array], Estimate[Array]]:
    """What `_exact_sums` and `_exact_order` give. The first has bounds for its log Z."""
    chain, coldest = markov_chain(queries[0]), given_row(queries[-1], clamped, row[0])[0]
    require_within_float32(queries[-1], clamped)
    strata = _strata(annealer, coldest, temperatures[-1] / temperatures)
    sums, order, brackets, warnings = [], [], [], []
    for stop, query in enumerate(queries):
        log_z = annealer.summary(strata, stop, "log Z")
        if query is not queries[-1]:
            log_z = log_z.within(None, None)  # the modes' bound is for the coldest
        log_z = bounded(query, clamped, row, log_z, "log Z")
        shift = float(log_z.value[0])
        energy, spins = _measured(strata, stop, chain, shift)
        if not isinstance(chain, Adaptive):
            energy = chain.average(query, clamped, row, _energy_moments(query.model, shift))
        (entropy, variance), (error, variance_error) = energy.value, energy.stderr
        errors = log_z.stderr[0], error, np.hypot(error, log_z.stderr[0]), variance_error
        sums.append([[shift, entropy - shift, entropy, variance], errors])
        order.append(spins)
        brackets.append([log_z.lower, log_z.upper])
        own = [*log_z.warnings, *energy.warnings]
        if not own and error > (chain.target_error or np.inf):
            own.append(f"the error of E / T is still {error:.2g}; try more chains")
        warnings += [f"at T = {temperatures[stop]:g}, {warning}" for warning in own]
    (value, stderr), (spin_value, spin_error) = np.swapaxes(sums, 0, 1), np.swapaxes(order, 0, 1)
    found = estimate(value, stderr, f"{log_z.method}+{energy.method}", {}, warnings)
    if log_z.lower is not None:
        found = found.within(*np.swapaxes(np.array(brackets), 0, 1))
    return found, estimate(spin_value, spin_error, "ais+gibbs", {}, warnings)


def _strata(annealer: AIS, query: Query, stops: Array) -> Strata:
    try:
        strata = annealer.refined(annealer.first_runs(query, stops))
        strata.errors()
    except ImpossibleEvidenceError:
        Search(query.model, query.rng).allowed_state()  # it raises if there is none
        raise BudgetError(
            "the hard constraints allow some states, but annealing ended in none; give more sweeps "
            "or a larger budget, or ask log_partition for each temperature"
        ) from None
    return strata


def _cumulants(means: Array) -> Array:
    first, second = means.ravel()
    return np.array([first, max(0, second - first**2)])


def _energy_moments(model: Model, log_z: float) -> Average:
    """Of E / T + log Z, which is small enough for its variance to be clear of rounding."""

    def powers(slots: Array) -> Array:
        surprisal = energies(model, model.units.values_from_slots(slots[:, 0])) + log_z
        return np.array([[surprisal.mean(), (surprisal**2).mean()]])

    return Average(powers, _cumulants)


def _measured(
    strata: Strata, stop: int, chain: MarkovChain, log_z: float
) -> tuple[Estimate[Array], tuple[Array, Array]]:
    """The mean and variance of E / T + log Z; and the magnetisation and overlap, with errors."""
    population, units = Population(strata, stop, chain.chains or 512), strata.sampler.units
    thin, half = chain.thin or 4, len(population.weights) // 2
    count = max(1, chain.sweeps // thin) if chain.sweeps else population.affordable_draws
    powers, order = np.zeros((2, len(population.weights))), np.zeros((2, half))
    for slots in population.draws(count, thin, chain.burn_in or 0):
        surprisal = log_z - strata.stops[stop] * population.scores()
        powers += np.mean([surprisal, surprisal**2], axis=2) / count
        if units.is_spin.any() and half:
            spins = slots[: 2 * half, :, units.first_slot[units.is_spin]]
            order += _order(spins.reshape(2, half, *spins.shape[1:])).mean(axis=2) / count
    value, stderr = jackknife(powers.T, _cumulants, population.weights)
    # An excitation that is met once in so many draws has this energy, and may not have been met.
    draws = population.size * count
    floor = np.log(draws) ** np.array([1, 2]) / draws
    pairs = population.weights[: 2 * half].reshape(2, half).prod(axis=0)
    spins_value, spins_error = jackknife(order.T, np.array, pairs)
    spins_error = np.maximum(spins_error, 1 / draws)
    return estimate(value, np.hypot(stderr, floor), "gibbs"), (spins_value, spins_error)
