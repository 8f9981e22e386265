"""Annealing under linear constraints, against brute force and dynamic programming."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.stated import best_load, knapsack, tour
from pgmbm import Constraint, Model, PgmbmWarning, Unit
from pgmbm.infer.minimisation import anneal
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import reference
from pgmbm.passes.constraints import merge_one_hots
from tests.infer.test_annealing import neighbours
from tests.strategies import all_states, constrained_models

pytestmark = pytest.mark.slow
AUTO = Runtime()


@given(constrained_models(whole=False, hard_zeros=True, max_units=7), st.booleans())
def test_finds_the_optimum_of_any_small_model(model, maximize):
    found = anneal(model, AUTO, sweeps=100, reads=16, maximize=maximize, rng=0)
    energies = reference.energy(model, all_states(model))
    best = (max if maximize else min)(energies[energies < np.inf])
    assert found.best_energy == pytest.approx(best)
    assert found.optimal
    np.testing.assert_allclose(found.energies, reference.energy(model, found.states), atol=1e-9)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@given(constrained_models(min_units=3, max_units=7))
def test_every_feasible_read_is_a_local_minimum(model):
    found = anneal(model, AUTO, reads=4, sweeps=1, temperatures=[1e3], rng=0)
    for state, energy in zip(found.states, found.energies, strict=True):
        assert (
            energy == np.inf or model.energy(list(neighbours(model, state))).min() >= energy - 1e-9
        )


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_knapsack_needs_no_penalty_at_any_scale(scale):
    values, weights = np.random.default_rng(0).integers(1, 100, (2, 40))
    found = anneal(knapsack(scale * values, weights, 700), AUTO, rng=0)
    assert found.best_energy == pytest.approx(-scale * best_load(values, weights, 700))
    assert found.feasible.all()
    assert found.gap < 0.02 * abs(found.best_energy)


def test_a_tour_of_one_hot_bits_follows_a_circle():
    angles = np.random.default_rng(0).permutation(10) * 2 * np.pi / 10
    model = tour(np.column_stack([np.cos(angles), np.sin(angles)]))
    assert merge_one_hots(model).model.n_units == 10
    found = anneal(model, AUTO, sweeps=300, reads=16, rng=0)
    assert found.best_energy == pytest.approx(20 * np.sin(np.pi / 10))
    again = anneal(model, AUTO, initial=found.best_state, sweeps=0, descend=False, reads=1)
    assert np.array_equal(again.best_state, found.best_state)


def test_one_seed_gives_one_result_on_any_threads_and_workers():
    model = knapsack(*np.random.default_rng(0).random((2, 60)), 10)
    with ThreadPoolExecutor(3) as pool:
        one, two, pooled = (
            anneal(model, runtime, sweeps=10, rng=0).states
            for runtime in (Runtime(threads=1), Runtime(threads=2), Runtime(executor=pool))
        )
    assert np.array_equal(one, two)
    assert np.array_equal(one, pooled)
    assert len(np.unique(one, axis=0)) > 1


def test_a_long_product_needs_no_table():
    rule = Constraint(range(41), at_most=40)
    terms = dict.fromkeys(range(41), 1.0) | {tuple(range(40)): 5.0}
    assert (
        anneal(Model.from_terms(terms, constraints={"rule": rule}), AUTO, rng=0).best_energy == -45
    )


def test_evidence_may_leave_a_constraint_no_units():
    rules = {"hard": Constraint(["a"], equals=1), "soft": Constraint(["b"], equals=1, penalty=2)}
    found = anneal(Model.from_terms({}, constraints=rules), AUTO, evidence={"a": 1, "b": 0})
    assert (found.best_energy, found.optimal) == (2, True)


def test_constraints_that_cannot_hold_together_are_reported():
    rules = {"few": Constraint(range(30), at_most=3), "many": Constraint(range(30), at_least=4)}
    with pytest.warns(PgmbmWarning, match="breaks a hard constraint"):
        found = anneal(Model.from_terms({0: 1.0}, constraints=rules), AUTO, sweeps=300, rng=0)
    assert not found.feasible.any()
    assert not found.optimal


def test_gaussian_units_may_stand_beside_a_narrow_constraint():
    terms = {("x", "a"): 1.0, ("x", "b"): 2.0, ("x", "y"): 0.1}
    units = dict.fromkeys("xy", Unit("gaussian"))
    model = Model.from_terms(terms, units=units, constraints={0: Constraint(["a", "b"], at_most=1)})
    found = anneal(model, AUTO, sweeps=20, rng=0)
    assert found.best_energy == pytest.approx(-2 / 0.99)
