"""Samplers against enumeration. Every threshold has a false-alarm rate near 1e-6."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.signal
import scipy.stats

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, Unit
from pgmbm.backends import BACKENDS
from pgmbm.infer.mcmc import mixing
from pgmbm.ir import reference
from tests.machines import clique, mixed, torus

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
by_each_method = pytest.mark.parametrize("method", ["gibbs", "tempering"])
# Student's t with 31 degrees of freedom, at 1e-6 shared among some tens of figures.
SIGMAS = 7.5


def exact_draws(model, count, rng, **conditions):
    truth = reference.enumerate_states(model, **conditions)
    which = rng.choice(len(truth.states), count, p=truth.probabilities)
    states, noise = truth.states[which], rng.normal(size=(count, len(truth.gaussians), 1))
    columns = [model.labels.index(label) for label in truth.gaussians]
    states[:, columns] += (np.linalg.cholesky(truth.covariances)[which] @ noise)[..., 0]
    return states


def p_value(model, states, **conditions):
    """Of a chi-square test on the discrete units, and of the Gaussians' law in each of those."""
    truth = reference.enumerate_states(model, **conditions)
    is_discrete = model.units.n_states > 0
    matches = (states[:, None, is_discrete] == truth.states[None, :, is_discrete]).all(axis=2)
    which, is_possible = matches.argmax(axis=1), truth.probabilities > 0
    if not (matches.any(axis=1) & is_possible[which]).all():
        return 0.0
    counts = np.bincount(which, minlength=len(is_possible))[is_possible]
    found = [scipy.stats.chisquare(counts, len(states) * truth.probabilities[is_possible]).pvalue]
    columns = [model.labels.index(label) for label in truth.gaussians]
    residuals = (states - truth.states[which])[:, columns, None]
    whitened = np.linalg.solve(np.linalg.cholesky(truth.covariances)[which], residuals)
    found += [scipy.stats.kstest(values, "norm").pvalue for values in whitened[..., 0].T]
    return min(found)


@on_each_backend
@pytest.mark.parametrize("hard", [False, True])
def test_gibbs_stays_in_the_distribution(backend, hard):
    model, rng = mixed(hard=hard), np.random.default_rng(0)
    program = pgmbm.compile(model, backend=backend)
    trace = program.trace(3, initial=exact_draws(model, 30_000, rng), burn_in=0, rng=rng)
    assert min(p_value(model, states) for states in trace.states) > 1e-7


@on_each_backend
def test_tempering_stays_in_the_distribution(backend):
    from pgmbm.backends import build
    from pgmbm.infer.tempering import Tempering
    from pgmbm.ir.parameters import parameters
    from pgmbm.lower.plan import lower

    model, rng, betas = mixed(), np.random.default_rng(1), np.array([0.3, 0.6, 1])
    rungs = [exact_draws(model, 10_000, rng, temperature=1 / beta) for beta in betas]
    kernels = build(backend, lower(model))
    chains = kernels.chains(30_000, rng)
    states = np.stack(rungs, axis=1).reshape(30_000, -1)
    kernels.write(chains, np.arange(model.n_units), states, np.arange(30_000))
    tempering = Tempering(kernels, chains, betas, 10_000, rng)
    tempering.advance(parameters(model).astype(np.float32), 4)
    assert (tempering.coldest % 3 != 2).mean() > 0.2
    states = model.units.values_from_slots(kernels.read(chains))
    for beta, lanes in zip(betas, tempering.lanes.T, strict=True):
        assert p_value(model, states[lanes], temperature=1 / beta) > 1e-7


@on_each_backend
@by_each_method
@pytest.mark.parametrize("hard", [False, True])
def test_chains_converge_from_a_fixed_start(backend, method, hard):
    model, conditions = mixed(hard=hard), {"evidence": {"b": 1}, "temperature": 1.3}
    trace = pgmbm.compile(model, backend=backend).trace(
        1,
        initial=[1, 1, 0, 1, 1, 3, -3],
        chains=3000,
        burn_in=40,
        method=method,
        rng=2,
        **conditions,
    )
    assert p_value(model, trace.states[0], **conditions) > 1e-7


def test_a_biased_sampler_fails_the_same_test():
    model, rng = mixed(), np.random.default_rng(0)
    initial = exact_draws(model, 30_000, rng)
    trace = pgmbm.compile(model).trace(3, initial=initial, burn_in=0, temperature=1.1, rng=rng)
    assert p_value(model, trace.states[-1]) < 1e-7


@pytest.mark.parametrize("chains", [1, 3])
def test_a_few_long_chains_follow_the_distribution(chains):
    model = mixed()
    trace = pgmbm.compile(model, backend="numba").trace(20_000, chains=chains, thin=20, rng=3)
    assert p_value(model, np.concatenate(trace.states)) > 1e-7
    assert trace.r_hat < 1.01
    assert trace.ess > 10_000 * chains


@on_each_backend
def test_a_free_spin_forgets_its_start(backend):
    program = pgmbm.compile(Model.from_terms({("a",): 0.0}, unit_type="spin"), backend=backend)
    trace = program.trace(2, initial=[1], chains=10_000, burn_in=0, rng=0)
    assert abs(trace.states[-1].mean()) < 0.04


@on_each_backend
@pytest.mark.parametrize("order", [("s", "c"), ("c", "s")])
def test_a_spin_beside_a_category(backend, order):
    units = {"s": Unit("spin"), "c": Unit("categorical", states=3)}
    model = Model.from_terms({}, units={label: units[label] for label in order})
    rows = pgmbm.compile(model, backend=backend).sample(20_000, method="gibbs", burn_in=2, rng=0)
    assert rows[:, order.index("c")].mean() == pytest.approx(1, abs=0.03)
    assert set(rows[:, order.index("s")]) == {-1, 1}


def test_chains_differ_and_a_seed_gives_one_result_in_any_process(capsys):
    on_host = [name for name, backend in BACKENDS.items() if backend.device is None]
    script = f"""
import hashlib, pgmbm
m = pgmbm.Model.from_terms({{(f"s{{i}}",): 0.0 for i in range(64)}}, unit_type="spin")
for backend in {on_host}:
    x = pgmbm.compile(m, backend=backend).trace(1, chains=100, burn_in=1, rng=5).states
    print(len({{row.tobytes() for row in x[0]}}), hashlib.sha256(x.tobytes()).hexdigest())
"""
    exec(script, {})
    own, env = capsys.readouterr().out, {**os.environ, "PYTHONHASHSEED": "random"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == own
    assert [line.split()[0] for line in own.splitlines()] == ["100"] * len(on_host)


@on_each_backend
@by_each_method
def test_sampled_marginals_are_within_their_errors(backend, method):
    model = mixed(hard=True)
    program = pgmbm.compile(model, backend=backend)
    found = program.marginals({"b": 0}, method=method, sweeps=300, burn_in=200, rng=0)
    assert (found.exact, found.method) == (False, method)
    for label, truth in reference.enumerate_states(model, {"b": 0}).marginals().items():
        assert (np.abs(found.value[label] - truth) <= SIGMAS * found.stderr[label] + 1e-9).all()
        assert found.stderr[label].max() < 0.05


def test_sampled_moments_are_within_their_errors():
    program, rows = pgmbm.compile(mixed()), [[1, 0, 2, 0.3], [-1, 1, np.nan, -1], [1, 1, 0, 2]]
    for data in (None, rows):
        truth = program.moments(data).value
        found = program.moments(data, method="gibbs", chains=32, sweeps=400, rng=0)
        for scope, value in truth.items():
            assert abs(found.value[scope] - value) <= SIGMAS * found.stderr[scope] + 1e-6
        assert max(found.stderr.values()) < 0.05


def test_effort_grows_until_the_error_is_met():
    found = pgmbm.compile(mixed()).marginals(method="gibbs", sweeps=100, target_error=0.005, rng=0)
    assert max(error.max() for error in found.stderr.values()) <= 0.005
    assert found.diagnostics["sweeps"] > 100


def test_sampled_thermodynamics_is_within_its_errors():
    program, temperatures = pgmbm.compile(torus(4), backend="numba"), [1.5, 2.3, 4.0]
    truth = program.thermodynamics(temperatures)
    found = program.thermodynamics(temperatures, method="tempering", sweeps=500, rng=0)
    for name in ("free_energy", "energy", "entropy", "heat_capacity"):
        curve = getattr(found, name)
        assert not curve.exact
        assert (np.abs(curve.value - getattr(truth, name).value) < SIGMAS * curve.stderr).all()
        assert curve.stderr.max() < 0.6


def test_stuck_chains_warn_and_tempering_frees_them():
    model = Model.from_terms(clique(12, 0.6).terms() | {(0,): 0.5}, unit_type="spin")
    program = pgmbm.compile(model)
    with pytest.warns(PgmbmWarning, match="have not mixed"):
        assert program.marginals(method="gibbs", rng=0).warnings
    found = program.marginals(method="tempering", sweeps=1000, rng=0)
    truth = program.marginals().value[5]
    assert np.abs(found.value[5] - truth).max() < SIGMAS * found.stderr[5].max() < 0.06
    assert found.diagnostics["swap_rate"] > 0.3


@by_each_method
def test_impossible_evidence_is_an_error(method):
    model = Model.from_terms({}, tables={("x", "y"): [[-np.inf, 0], [0, 0]]})
    with pytest.raises(PgmbmError, match="impossible"):
        pgmbm.compile(model).sample(5, {"x": 0, "y": 0}, method=method, burn_in=10)


@pytest.mark.parametrize("memory", [0.0, 0.5, 0.9])
def test_effective_sample_size_of_an_autoregression(memory):
    noise = np.random.default_rng(0).normal(size=(20_000, 8, 1))
    draws = scipy.signal.lfilter([1], [1, -memory], noise, axis=0)
    r_hat, ess, warning = mixing(draws, np.array([False]))
    assert ess == pytest.approx(draws.size * (1 - memory) / (1 + memory), rel=0.2)
    assert (r_hat < 1.01, warning) == (True, None)
    draws[:, 0] += 4 * draws.std()
    assert mixing(draws, np.array([False])).warning


@pytest.mark.parametrize(("draws", "chains"), [(20, 1), (20, 16), (20, 256), (200, 4)])
def test_independent_draws_of_rare_states_raise_no_alarm(draws, chains):
    rates = np.geomspace(1e-4, 0.5, 2000)
    values = np.random.default_rng(0).random((draws, chains, len(rates))) < rates
    assert mixing(values.astype(np.float32), np.ones(len(rates), bool)).warning is None


def test_a_short_run_grows_to_its_target_error():
    program = pgmbm.compile(Model.from_terms({"a": 0.0, "b": 0.0}), backend="scipy")
    found = program.marginals(method="gibbs", chains=1, sweeps=5, target_error=0.04, rng=0)
    assert found.stderr["a"][1] <= 0.04
    assert abs(found.value["a"][1] - 0.5) < SIGMAS * 0.04


def test_a_state_that_was_never_drawn_still_has_an_error():
    program = pgmbm.compile(Model.from_terms({"a": -30.0, "b": 1.0}), backend="scipy")
    how = {"method": "gibbs", "chains": 10, "sweeps": 100, "burn_in": 4, "rng": 0}
    marginals, moments = program.marginals({"b": 1}, **how), program.moments(**how)
    assert marginals.value["a"][1] == moments.value["a",] == 0
    assert marginals.stderr["a"][1] == moments.stderr["a",] == pytest.approx(1e-3)
    assert marginals.stderr["b"][1] == 0


def test_one_frozen_chain_warns():
    program = pgmbm.compile(clique(2, 800.0), backend="scipy")
    with pytest.warns(PgmbmWarning, match="no unit ever changed"):
        program.marginals(method="gibbs", chains=1, sweeps=1000, burn_in=4, rng=0)


def test_gaussian_evidence_keeps_its_digits():
    model = Model.from_terms({("x", "b"): 1e-9}, units={"x": Unit("gaussian", sigma=1e9)})
    program, how = pgmbm.compile(model), {"method": "gibbs", "sweeps": 20, "burn_in": 4, "rng": 0}
    mean, variance = program.marginals({"x": 1234567891.0}, **how).value["x"]
    assert mean == pytest.approx(1234567891.0, abs=1e-3)
    assert variance == 0


def test_a_gaussian_that_float32_cannot_resolve_warns():
    program = pgmbm.compile(Model.from_terms({"x": 1e9}, unit_type="gaussian"))
    with pytest.warns(PgmbmWarning, match="'x' is near 1e\\+09"):
        program.marginals(method="gibbs", sweeps=20, burn_in=8, rng=0)


@on_each_backend
def test_cooling_does_not_hide_a_mode_far_from_zero(backend):
    """x is near 10 with probability 0.73, and otherwise near 0."""
    model = Model.from_terms({("x", "h"): 10.0, "h": -49.0}, units={"x": Unit("gaussian")})
    with pytest.warns(PgmbmWarning, match="not mixed"):
        found = pgmbm.compile(model, backend=backend).marginals(method="gibbs", sweeps=100, rng=0)
    assert 0.2 < found.value["h"][1] < 0.95


@by_each_method
def test_chains_that_miss_the_allowed_states_are_replaced_with_a_warning(method):
    table = np.full((2,) * 9, -np.inf)
    table[(1,) * 9] = 0
    program = pgmbm.compile(Model.from_terms({}, tables={tuple(range(9)): table}), backend="scipy")
    with pytest.warns(PgmbmWarning) as caught:
        trace = program.trace(2, method=method, chains=256, burn_in=4 * (method == "gibbs"), rng=0)
    assert (trace.states == 1).all()
    assert any("copies" in str(warning.message) for warning in caught)


@by_each_method
@pytest.mark.parametrize(
    ("unit_type", "temperature"), [("binary", 1e-45), ("binary", 1e-310), ("gaussian", 1e45)]
)
def test_temperatures_beyond_the_chains_are_refused(method, unit_type, temperature):
    program = pgmbm.compile(Model.from_terms({"x": 1.0}, unit_type=unit_type))
    with pytest.raises(PgmbmError, match="temperature"):
        program.marginals(method=method, temperature=temperature)


def test_arguments_are_neither_ignored_nor_left_to_numpy():
    program = pgmbm.compile(clique(2, 0.1))
    with pytest.raises(PgmbmError, match="sweeps has no effect"):
        program.trace(1, sweeps=5, burn_in=0)
    with pytest.raises(PgmbmError, match="did you mean 'temperatures'"):
        program.thermodynamics([1], temperature=2)
    with pytest.raises(PgmbmError, match="a temperature must be"):
        program.thermodynamics([[1], [1, 2]])
    with pytest.raises(PgmbmError):
        program.trace(1, initial=[[1], [1, 1]])
