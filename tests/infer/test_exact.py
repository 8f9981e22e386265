"""Every exact method, on both backends, against brute force."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pgmbm import Budget
from pgmbm.backends import exact_kernels
from pgmbm.infer import exact
from pgmbm.ir import reference
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.parameters import parameters
from pgmbm.lower.elimination import layers, plan
from tests.strategies import DISCRETE, models, random_states, seeds

BACKENDS = ["scipy", "numba"]
METHODS = ["chosen", "elimination", "sliced", "enumeration", "cutset"]


def engine_for(model, clamped, method, backend):
    """An engine that uses this method, however slow; None where the method does not apply."""
    budget, clamped = Budget(), np.array(clamped, np.int64)
    if method == "chosen":
        return exact.prepare(model, clamped, backend=backend)
    problem, machine = plan.Problem(model, clamped, 1), exact_kernels(backend).machine
    if problem.is_gaussian[problem.edges].all(axis=1).any() or not problem.is_free.any():
        return None
    if method in ("elimination", "sliced"):
        found = plan._elimination(problem, budget, machine, np.inf, plan.LOG_Z)
        if method == "sliced":
            tight = Budget(memory=found.cost.memory * 0.6)
            found = plan._elimination(problem, tight, machine, np.inf, plan.LOG_Z)
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layers, "LOW_BITS", 2)
            plans = {p.cost.method: p for p in plan._enumerations(problem, machine)}
        found = plans.get(plan.ENUMERATION if method == "enumeration" else plan.CLOSED_FORM)
    return found and exact.Engine(problem, found, budget, backend, None)


def enumerate_row(model, clamped, row, temperature=1.0):
    evidence = {model.labels[unit]: value for unit, value in zip(clamped, row, strict=True)}
    return reference.enumerate_states(model, evidence, temperature)


def slot_marginals(truth):
    means, variances = [], []
    for unit, found in zip(truth.model.units.values(), truth.marginals().values(), strict=True):
        if unit.type == "gaussian":
            means.append(found[0])
            variances += [found[1]] * (unit.role != "input")
        else:
            is_categorical = unit.type == "categorical"
            means += list(found) if is_categorical else [found @ reference.values_of(unit)]
    return means, variances


def energy_spread(truth, temperature):
    """Each free Gaussian adds T / 2 to the mean energy and T^2 / 2 to its variance."""
    p, half = truth.probabilities, len(truth.gaussians) / 2
    energy = np.where(p > 0, reference.energy(truth.model, truth.states), 0)
    variance = p @ (energy - p @ energy) ** 2
    return truth.log_partition, p @ energy + half * temperature, variance + half * temperature**2


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def check_queries(engine, model, clamped, rows):
    theta = parameters(model)
    truths = [enumerate_row(model, clamped, row) for row in rows]
    log_z = np.array([truth.log_partition for truth in truths])
    close(exact.log_partition(engine, theta, rows), log_z)
    if np.isinf(log_z).any():
        for query, *more in [
            (exact.moments, np.ones(len(rows))),
            (exact.marginals,),
            (exact.most_probable,),
            (exact.sample, 2, 0),
            (exact.energy_moments, 1.0),
        ]:
            with pytest.raises(ImpossibleEvidenceError):
                query(engine, theta, rows, *more)
    possible = np.flatnonzero(np.isfinite(log_z))
    if len(possible) == 0:
        return
    rows, truths = rows[possible], [truths[i] for i in possible]

    weights = np.linspace(0.5, 2, len(rows))
    found, total = exact.moments(engine, theta, rows, weights)
    close(found, log_z[possible])
    close(total, weights @ np.array([truth.moments() for truth in truths]))
    means, variances = exact.marginals(engine, theta, rows)
    best = exact.most_probable(engine, theta, rows)
    drawn = exact.sample(engine, theta, rows, 5, 0)
    spreads = np.transpose(exact.energy_moments(engine, theta, rows, 1.7))
    for i, truth in enumerate(truths):
        close(np.append(means[i], variances[i]), np.append(*slot_marginals(truth)))
        close(model.energy(best[i]), reference.energy(model, truth.states).min())
        assert np.isfinite(model.energy(drawn[i])).all()
        assert (np.vstack([best[i], drawn[i]])[:, clamped] == rows[i]).all()
        close(spreads[i], energy_spread(enumerate_row(model, clamped, rows[i], 1.7), 1.7))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=50)
@given(data=st.data(), seed=seeds)
def test_queries_equal_brute_force(method, backend, data, seed):
    model = data.draw(
        models(
            roles=("visible", "visible", "hidden", "hidden", "input"),
            min_units=1 if method == "chosen" else 4,
            max_units=8,
            hard_zeros=method != "enumeration" and seed % 2 == 0,
            coupled_gaussians=method == "chosen",
        )
        | models(DISCRETE, min_units=5, max_units=7, tables=method != "cutset")
    )
    rng = np.random.default_rng(seed)
    clamped = np.union1d(model.units.inputs, np.flatnonzero(rng.random(model.n_units) < 0.2))
    engine = engine_for(model, clamped, method, backend)
    assume(engine)
    check_queries(engine, model, clamped, random_states(model, rng, 3)[:, clamped])
