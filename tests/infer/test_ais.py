"""AIS and RAISE against exact sums."""

from dataclasses import replace

import numpy as np
import pytest

import pgmbm
from pgmbm import Budget, Model, PgmbmError, PgmbmWarning, Unit
from pgmbm.backends import BACKENDS
from pgmbm.infer import ais
from pgmbm.infer.ais_methods import default_work
from pgmbm.infer.query import NO_UNITS, Query
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.sampler import Sampler
from pgmbm.ir import reference
from tests.machines import mixed, prototypes, torus

pytestmark = pytest.mark.usefixtures("loose_bounds")

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
SIGMAS = 5.5
NO_EXACT = Budget(seconds=1e-9)


def assert_close(found, truth, largest_error):
    assert not found.exact
    assert (np.abs(found.value - truth) < SIGMAS * found.stderr).all()
    assert np.max(found.stderr) < largest_error


@on_each_backend
def test_three_temperatures_are_unbiased(backend):
    model = Model.from_terms({("v", "h"): 3.0, ("v",): -1.0})
    program = pgmbm.compile(model, backend=backend)
    found = program.log_partition(method="ais", sweeps=2, chains=400_000, rng=0)
    assert found.diagnostics["sweeps"] == 2
    assert_close(found, np.log(9.756936), 0.002)


@on_each_backend
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(("evidence", "temperature"), [(None, 1), ({"x": 0.5, "c": 1}, 0.6)])
def test_a_mixed_high_order_model(backend, hard, evidence, temperature):
    model = mixed(hard=hard)
    found = pgmbm.compile(model, backend=backend).log_partition(
        evidence, method="ais", temperature=temperature, sweeps=100, chains=2000, rng=0
    )
    assert_close(
        found, reference.enumerate_states(model, evidence, temperature).log_partition, 0.02
    )


@pytest.mark.parametrize("summed", [Unit("gaussian", "hidden"), Unit("categorical", "hidden", 4)])
def test_every_type_can_be_summed_out(summed):
    h = pgmbm.State("h", 1) if summed.states else "h"
    model = Model.from_terms({("a", h): 1.5, ("b", h): -1.0, ("a",): 0.3}, units={"h": summed})
    found = pgmbm.compile(model, backend="numba").log_partition(method="ais", sweeps=300, rng=0)
    assert_close(found, reference.enumerate_states(model).log_partition, 0.02)


def test_a_trained_gxbm_agrees_with_enumeration():
    rng = np.random.default_rng(0)
    rows = 2 * prototypes(rng, width=12) + rng.normal(scale=0.5, size=(400, 12))
    program = pgmbm.compile(pgmbm.gxbm(12, 8, data=rows, rng=0))
    program.fit(rows, method="cd", epochs=100, learning_rate=0.02, sigma="learn", rng=0)
    truth = reference.enumerate_states(program.model).log_partition
    assert program.log_partition().value == pytest.approx(truth)
    assert_close(program.log_partition(method="ais", rng=0), truth, 0.02)


@pytest.mark.slow
def test_a_trained_mnist_rbm_with_20_hidden_units(data_folder):
    rows = pgmbm.load_dataset("mnist_binarized")[:20_000]
    program = pgmbm.compile(pgmbm.rbm(784, 20, rng=0))
    program.fit(rows, method="pcd", epochs=5, rng=0)
    truth = program.log_partition()
    assert truth.exact
    assert program.log_partition(method="ais", rng=0).value == pytest.approx(truth.value, abs=0.1)


def test_the_critical_ising_torus():
    """Kaufman's closed form for a finite torus."""
    side, k = 16, np.log(1 + np.sqrt(2)) / 2
    waves = np.cos(np.pi * np.arange(2 * side) / side)
    gamma = np.arccosh(np.maximum(1, np.cosh(2 * k) / np.tanh(2 * k) - waves)) * side / 2
    parts = [np.prod(2 * f(gamma[first::2])) for first in (0, 1) for f in (np.cosh, np.sinh)]
    truth = side**2 / 2 * np.log(2 * np.sinh(2 * k)) + np.log(sum(parts) / 2)
    found = pgmbm.compile(torus(side)).log_partition(method="ais", temperature=1 / k, rng=0)
    assert found.value == pytest.approx(truth, abs=0.1)
    assert_close(found, truth, 0.03)


def test_a_hasty_run_warns_and_a_target_error_makes_it_grow():
    program = pgmbm.compile(torus(10, 0.4))
    with pytest.warns(PgmbmWarning, match="not to be trusted"):
        hasty = program.log_partition(method="ais", sweeps=3, rng=0)
    assert hasty.warnings
    grown = program.log_partition(method="ais", sweeps=3, target_error=0.02, rng=0)
    assert_close(grown, program.log_partition().value, 0.02)


@on_each_backend
def test_the_default_effort_leaves_room_to_grow_past_the_first_run(backend):
    query = Query(pgmbm.xbm(20, 10, rng=0), Runtime(backend), np.random.default_rng(0))
    sampler = Sampler(query, NO_UNITS, 128, ais.STEPS)
    assert default_work(sampler) > 4 * sampler.work(128, ais.STEPS)


def test_auto_says_when_it_was_not_exact():
    found = pgmbm.compile(torus(4), budget=NO_EXACT).log_partition(sweeps=100, rng=0)
    assert (found.exact, found.method) == (False, "ais")
    with pytest.raises(pgmbm.BudgetError, match="ais"):
        pgmbm.compile(torus(4), budget=NO_EXACT).log_partition(method="exact")


ROWS = np.array([[1, 0, 2, 0.3], [-1, 1, np.nan, -1], [1, 1, 0, 2], [-1, 0, 0, 0]])


@on_each_backend
@pytest.mark.parametrize("method", ["ais", "raise"])
@pytest.mark.slow
def test_likelihoods_of_a_deep_and_lateral_model(backend, method):
    # AIS takes thousands of sweeps over a row with a gap; test_missing.py does so on scipy.
    rows = ROWS[[0, 2, 3]] if (backend, method) == ("scipy", "ais") else ROWS
    truth = pgmbm.compile(mixed()).log_prob(rows)
    program = pgmbm.compile(mixed(), backend=backend, budget=NO_EXACT)
    found = program.log_prob(rows, method=method, sweeps=200, rng=0)
    assert found.method == method
    assert_close(found, truth.value, 0.15)


@pytest.mark.parametrize("method", ["ais", "raise"])
def test_likelihoods_given_inputs(method):
    model = mixed()
    units = {**model.units, "b": Unit(role="input")}
    program = pgmbm.compile(Model.from_terms(model.terms(), units=units, tables=model.tables))
    found = program.log_likelihood(ROWS, method=method, sweeps=200, rng=0)
    assert_close(found, program.log_likelihood(ROWS).value, 0.1)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_short_runs_err_as_they_should():
    """With too few steps, RAISE is conservative, and AIS owns up to a large error."""
    program = pgmbm.compile(torus(10, 0.4))
    rows = program.sample(100, rng=0)
    high = program.log_likelihood(rows, method="ais", sweeps=2, chains=8, rng=0)
    low = program.log_likelihood(rows, method="raise", sweeps=2, chains=4, rng=0)
    truth = program.log_likelihood(rows).value
    assert low.value < truth
    assert abs(high.value - truth) < 3 * high.stderr


def test_a_hasty_reverse_run_warns():
    program = pgmbm.compile(torus(10, 0.5))
    with pytest.warns(PgmbmWarning) as raised:
        program.log_prob(program.sample(100, rng=0), method="raise", sweeps=2, chains=4, rng=0)
    assert "by RAISE is not to be trusted" in str(raised[0].message)


def test_constraints_that_cannot_hold_are_an_error():
    differ = [[-np.inf, 0], [0, -np.inf]]
    model = Model.from_terms({}, tables=dict.fromkeys([(0, 1), (1, 2), (0, 2)], differ))
    with pytest.raises(PgmbmError, match="hard constraints"):
        pgmbm.compile(model).log_partition(method="ais", sweeps=50)


def test_a_gaussian_mode_far_from_the_start_is_found():
    model = Model.from_terms({("x", "h"): 10, ("h",): -49}, units={"x": Unit("gaussian")})
    found = pgmbm.compile(model, backend="numba").log_partition(method="ais", rng=0)
    assert_close(found, reference.enumerate_states(model).log_partition, 0.1)


@pytest.mark.slow
def test_rounding_of_large_energies_is_in_the_error_of_raise():
    program = pgmbm.compile(Model.from_terms({("x",): 1e4}, unit_type="gaussian"))
    found = program.log_prob([[1e4 + 1]], method="raise", rng=0)
    assert_close(found, program.log_prob([[1e4 + 1]]).value, 100)


def test_no_rows_have_no_scores():
    model = Model.from_terms({("x", "y"): 1.0}, units={"x": Unit(role="input")})
    assert pgmbm.compile(model).log_prob(np.empty((0, 2)), method="ais").value.shape == (0,)


def test_a_column_that_no_row_gives_is_summed_out_beside_other_gaps():
    terms = {(0, 1): 1.0, (1, 2): -0.5, (2, 3): 0.7, (0, 3): 0.4, (3,): 0.5}
    model, rows = pgmbm.Model.from_terms(terms), np.full((2, 4), np.nan)
    rows[:, 0], rows[1, 1] = (1, 0), 1
    program = pgmbm.compile(model, budget=pgmbm.Budget(seconds=1e-9), backend="scipy")
    np.testing.assert_allclose(
        program.log_prob(rows, sweeps=100, rng=0).value,
        pgmbm.compile(model).log_prob(rows).value,
        atol=0.05,
    )


@pytest.mark.parametrize("backend", ["scipy", "numba"])
def test_rounding_does_not_add_up_over_thousands_of_like_units(backend):
    """Pairs of spins in a field, from a start that leans their way."""
    pairs = np.arange(8192).reshape(-1, 2)
    spins = dict.fromkeys(range(8192), Unit("spin"))
    model = Model.from_terms({(i,): 1.95 for i in spins}, units=spins).with_factors(pairs, 0.01)
    one = pgmbm.compile(Model.from_terms({(0,): 1.95, (1,): 1.95, (0, 1): 0.01}, unit_type="spin"))
    rates = np.tile([0.98, 0.0], (8192, 1))
    model = replace(model, notes=replace(model.notes, base_rates=rates))
    program = pgmbm.compile(model, backend=backend)
    found = program.log_partition(method="ais", chains=256, sweeps=20, rng=0)
    assert found.value == pytest.approx(4096 * one.log_partition().value, abs=0.03)
