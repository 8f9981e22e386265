"""The bound on the least energy, against brute force."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgmbm
from pgmbm import BudgetError, Constraint, Model, PgmbmWarning
from pgmbm.infer import minibucket, optimality
from pgmbm.infer.minimisation import anneal, pose
from pgmbm.ir import reference
from tests.infer.test_annealing import SCIPY, all_different, glass
from tests.strategies import all_states, constrained_models


def refuse(*_):
    raise BudgetError


@pytest.mark.parametrize("way", ["exact", "mini-buckets", "multipliers"])
@settings(max_examples=20)
@given(model=constrained_models(hard_zeros=True, whole=False), maximize=st.booleans())
def test_no_state_passes_the_bound(way, model, maximize):
    energies = reference.energy(model, all_states(model))
    allowed = energies[energies < np.inf] * (-1 if maximize else 1)
    with pytest.MonkeyPatch.context() as patch:
        if way == "mini-buckets":
            patch.setattr(optimality.exact, "most_probable", refuse)
            patch.setattr(minibucket, "_FIRST_LIMIT", 4)
            patch.setattr(
                optimality, "splits", lambda *a: itertools.islice(minibucket.splits(*a), 1)
            )
        elif way == "multipliers":
            patch.setattr(optimality, "_TABLE", np.inf)
        proof = pose(model, maximize=maximize).proof.tightened(SCIPY, 1.0)
    assert all(proof.least(energy) <= allowed.min() + 1e-11 for energy in allowed)
    if way == "exact":
        assert proof.least(allowed.min()) == allowed.min()


@settings(max_examples=20)
@given(constrained_models(hard_zeros=True), st.booleans())
def test_map_is_exact_in_either_direction(model, maximize):
    energies = reference.energy(model, all_states(model))
    state, energy = pgmbm.compile(model).map(maximize=maximize)
    assert energy == pytest.approx((max if maximize else min)(energies[energies < np.inf]))
    assert model.energy(state) == pytest.approx(energy)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_only_the_optimum_is_called_optimal(maximize, scale):
    model = glass(8, scale=scale)
    states = all_states(model)
    states = states[np.argsort(model.energy(states) * (-1 if maximize else 1))]
    plain = {"sweeps": 0, "descend": False, "reads": 1, "maximize": maximize}
    best, second = (anneal(model, SCIPY, initial=states[at], **plain) for at in (0, 2))
    assert (best.optimal, best.gap, best.bound) == (True, 0, best.best_energy)
    assert not pickle.loads(pickle.dumps(second)).optimal
    assert second.gap == pytest.approx(
        abs(second.best_energy - best.best_energy), abs=1e-9 + 1e-9 * scale
    )


def test_small_weights_count_beside_a_huge_one():
    model = Model.from_terms({"a": 1e13, "b": 1.5, "c": 0.5})
    assert not anneal(model, SCIPY, initial=[1, 1, 0], sweeps=0, descend=False).optimal


def test_a_wide_knapsack_has_the_bound_of_its_fractions_rounded_down():
    load = Constraint(dict.fromkeys(range(40), 2), at_most=9)
    model = Model.from_terms(dict.fromkeys(range(40), 1) | {0: 2}, constraints={"load": load})
    proof = pose(model).proof.tightened(SCIPY, 1.0)
    assert proof.bound.energy == pytest.approx(-5.5)
    assert proof.least(-5.0) == proof.least(-3.0) == -5


def test_a_timed_search_stops_once_it_has_a_proof():
    found = anneal(glass(12), SCIPY, seconds=60, rng=0)
    assert found.optimal
    assert found.sweeps < 100
    with pytest.warns(PgmbmWarning, match="breaks a hard constraint"):
        found = anneal(all_different(5), SCIPY, seconds=60, rng=0)
    assert (found.bound, found.gap, found.optimal, found.sweeps < 100) == (
        np.inf,
        np.inf,
        False,
        True,
    )


def test_map_s_refusal_points_to_anneal():
    with pytest.raises(BudgetError, match="anneal"):
        pgmbm.compile(glass(70), backend="scipy").map()
