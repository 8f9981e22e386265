"""Free energy, energy, entropy and heat capacity against temperature, with k_B = 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.likelihood import log_partition
from pgmbm.infer.mcmc import average
from pgmbm.infer.method import Effort, Method, Question
from pgmbm.infer.query import Query, given, tempered
from pgmbm.infer.registry import MethodLike, choose, name_of
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed, generator, positive
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import energies


@dataclass(frozen=True)
class Thermodynamics:
    """Curves for the whole model. Each is an `Estimate` of shape (temperatures,).

    Attributes
    ----------
    free_energy, energy
        F = -T log Z, and U = <E>.
    entropy, heat_capacity
        S = (U - F) / T, and C = var(E) / T^2.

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


def thermodynamics(
    model: Model,
    runtime: Runtime,
    method: MethodLike,
    effort: Effort,
    rng: Seed,
    temperatures: Any,
    evidence: Mapping[Any, Any] | None,
) -> Thermodynamics:
    """Past the budget, one method finds log Z and another the energy. `method` may name either."""
    summing, averaging = choose(method, effort, Question.LOG_Z, Question.AVERAGES)
    listed = np.array([positive("a temperature", t) for t in np.array(temperatures, object).flat])
    if not len(listed):
        raise InvalidValueError("give at least one temperature")
    query = Query(model, runtime, generator(rng), averaging, name_of(method) == "auto")
    queries = [replace(query, model=tempered(model, temperature)) for temperature in listed]
    clamped, row = given(queries[0].model, evidence)

    def solve(engine: exact.Engine, _: Array, rows: Array) -> Array:
        # One plan serves every temperature; it carries the first one's offset.
        found = []
        for query in queries:
            log_z, mean, variance = exact.energy_moments(engine, query.parameters, rows, 1.0)
            shift = query.model.offset - queries[0].model.offset
            found.append([log_z[0] + shift, mean[0] - shift, variance[0]])
        return np.array(found)

    value = queries[0].exactly(solve, clamped, row)
    if value is None:
        points = [_sampled(query, summing, evidence) for query in queries]
        value, stderr = np.array([[p.value for p in points], [p.stderr for p in points]])
        name = points[0].method
        warnings = [
            f"at T = {temperature:g}, {warning}"
            for temperature, point in zip(listed, points, strict=True)
            for warning in point.warnings
        ]
    else:
        stderr, name, warnings = np.zeros_like(value), "exact", []

    (log_z, mean, variance), (log_z_error, mean_error, variance_error) = value.T, stderr.T
    curves = (
        (-listed * log_z, listed * log_z_error),
        (listed * mean, listed * mean_error),
        (mean + log_z, np.hypot(mean_error, log_z_error)),
        (variance, variance_error),
    )
    return Thermodynamics(listed, *(estimate(*curve, name, {}, warnings) for curve in curves))


def _sampled(query: Query, summing: Method, evidence: Mapping[Any, Any] | None) -> Estimate[Array]:
    """log Z, and the mean and variance of E / T."""
    model = query.model
    log_z = log_partition(replace(query, method=summing, is_auto=False), evidence)

    def powers(slots: Array) -> Array:
        # log Z is near -<E>, so the shift keeps the variance clear of a large mean's rounding.
        energy = energies(model, model.units.values_from_slots(slots[:, 0])) + log_z.value
        return np.array([[energy.mean(), (energy**2).mean()]])

    def cumulants(means: Array) -> Array:
        return np.array([means[0, 0] - log_z.value, max(0, means[0, 1] - means[0, 0] ** 2)])

    found = average(query, *given(model, evidence), powers, cumulants)
    value, stderr = np.append(log_z.value, found.value), np.append(log_z.stderr, found.stderr)
    return estimate(
        value, stderr, f"{log_z.method}+{found.method}", {}, log_z.warnings + found.warnings
    )
