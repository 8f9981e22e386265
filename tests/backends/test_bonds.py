"""Weights that are picked by state, against the reference backend and brute force."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import logsumexp
from scipy.stats import chisquare

import pgmbm
from pgmbm import Model, State, Unit, passes
from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.backends.numba.lanes import REGISTER
from pgmbm.ir import reference
from pgmbm.ir.parameters import parameters
from pgmbm.lower import bonds
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower, lower_for_holding
from tests.backends.test_kernels import check_contrast, check_score, loaded, weights_of
from tests.strategies import models, random_states, seeds


def potts(sizes, scale=0.3, hidden=(), **more):
    rng = np.random.default_rng(0)
    roles = ["hidden" if i in hidden else "visible" for i in range(len(sizes))]
    units = {i: Unit("categorical", roles[i], states=n) for i, n in enumerate(sizes)}
    pairs = itertools.combinations(range(len(sizes)), 2)
    tables = {(i, j): rng.normal(0, scale, (sizes[i], sizes[j])) for i, j in pairs}
    terms = {State(i, a): rng.normal() for i, n in enumerate(sizes) for a in range(n)}
    return Model.from_terms(
        terms | more.get("terms", {}), units=units | more.get("units", {}), tables=tables
    )


#: Every size of table, a product that repeats an entry, a triplet, and units of the other types.
MIXED = potts(
    [21, 5, 2, 16, 32, 40, 9, 25],
    hidden=[6],
    units={"g": Unit("gaussian"), "s": Unit("spin", "hidden")},
    terms={
        (State(0, 3), State(1, 2)): 0.8,
        (State(0, 1), State(2, 1), State(3, 4)): -0.7,
        (State(1, 1), "g"): 0.4,
        (State(4, 30), "s"): 0.9,
    },
)


def bonds_of(model):
    return bonds.split_bonds(lay_out(model, trainable=True))


def with_bonds(has):
    return mock.patch.object(bonds, "_MIN_WEIGHTS", 1 if has else np.inf)


def test_structure_decides():
    found, rest = bonds_of(MIXED)
    assert len(found.partners) == 8 * 7
    assert len(rest.terms[0].rows) == MIXED.units.n_slots - 2 + 4  # biases, and four others
    assert bonds_of(potts([3, 3, 3]))[0] is None
    units = dict.fromkeys(range(40), Unit("categorical", states=8))
    diagonal = {
        (State(i, a), State(j, a)): 1.0
        for i, j in itertools.combinations(units, 2)
        for a in range(8)
    }
    assert bonds_of(Model.from_terms(diagonal, units=units))[0] is None


def test_a_complete_graph_of_products_has_bonds_and_no_blocks():
    tables = potts([21] * 22)
    model = passes.PruneByEffect(n_weights=tables.n_weights).apply(tables, data=[[0] * 22])
    assert lay_out(model, trainable=True).blocks
    assert not bonds_of(model)[1].blocks
    check_score("numba", model, random_states(model, np.random.default_rng(0), 40))


def walked(model, backend, count, dtype=np.float32, threads=None, draws=False):
    """Every way in which rows are written, each followed by a sweep that reads them."""
    rng, weights = np.random.default_rng(1), parameters(model).astype(dtype)
    precision = 1.5 * np.isin(model.units.slot_unit, model.units.gaussians)
    start = BaseDistribution(rng.normal(size=model.units.n_slots), precision)
    states, ladder = random_states(model, rng, count), rng.uniform(0.2, 1, count)
    kernels, chains = loaded(backend, lower(model), states, threads=threads)
    found = [kernels.importance(chains, weights, np.linspace(0.2, 1, 4 if draws else 2), start)]
    if not draws:
        kernels, chains = loaded(backend, lower(model), states, threads=threads)
    rules = [{"update": Update.DESCEND}, {"update": Update.MEAN, "ladder": ladder, "start": start}]
    for rule in rules + [{}, {"keep_means": True}, {}] * draws:
        weights *= 0.9  # in place, as training does
        kernels.sweep(chains, weights, np.array([0.5, 1]), **rule)
        found += kernels.read(chains), kernels.score(chains, weights)
    found.append(kernels.draw_colour(chains, weights / 2, 0).T)
    return np.column_stack(found)


def check_agreement(count=70, dtype=np.float32):
    plain, fast = (walked(MIXED, backend, count, dtype) for backend in ("scipy", "numba"))
    np.testing.assert_allclose(fast, plain, atol=2e-4)


def test_sweeps_scores_and_weights_agree_with_the_reference_backend():
    check_agreement()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "dtype"), [(3, np.float32), (40, np.float64)])
def test_so_do_a_few_chains_and_wide_weights(count, dtype):
    check_agreement(count, dtype)


@pytest.mark.slow
@pytest.mark.skipif(REGISTER < 16, reason="this processor cannot stand in for the others")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "")])
def test_so_do_other_processors(name, features):
    own = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    script = "from tests.backends.test_bonds import *; assert REGISTER < 16; check_agreement()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | own, check=True, timeout=900)


@pytest.mark.slow
def test_chains_take_the_same_course_as_without_bonds_and_on_any_threads():
    found = walked(MIXED, "numba", 600, threads=1, draws=True)
    assert np.array_equal(found, walked(MIXED, "numba", 600, threads=2, draws=True))
    with with_bonds(False):
        plain = walked(MIXED, "numba", 600, draws=True)
    # Rounding may tip a draw now and then.
    assert np.isclose(found, plain, atol=2e-4).all(axis=1).mean() > 0.98


def test_scores_and_gradients_are_those_of_the_ir():
    rng = np.random.default_rng(0)
    check_score("numba", MIXED, random_states(MIXED, rng, 40))
    check_contrast("numba", MIXED, rng)


def test_the_gradient_takes_means_and_held_units_stay():
    rng, found = np.random.default_rng(0), []
    states, shares = random_states(MIXED, rng, 50), rng.random(50)
    is_held = np.zeros(states.shape, bool)
    is_held[:, :2] = rng.random((50, 2)) < 0.5
    for backend in ("scipy", "numba"):
        plan = lower_for_holding(MIXED, np.arange(2), lay_out(MIXED, trainable=True))
        kernels, chains = loaded(backend, plan, states)
        kernels.hold(chains, is_held)
        kernels.sweep(chains, weights_of(MIXED), update=Update.MEAN)
        found.append(kernels.contrast(chains, shares, chains, np.empty(0)).copy())
    np.testing.assert_allclose(found[1], found[0], atol=1e-4)


@settings(max_examples=25)
@given(models(types=("categorical",), roles=("visible", "hidden", "input")), seeds)
def test_any_model_agrees_with_the_ir(model, seed):
    with with_bonds(True):
        check_score("numba", model, random_states(model, rng := np.random.default_rng(seed), 40))
        check_contrast("numba", model, rng)


@pytest.mark.slow
def test_queries_agree_with_enumeration():
    model = potts([4, 5, 4], scale=0.6)
    exact, program = reference.enumerate_states(model), pgmbm.compile(model, backend="numba")
    with with_bonds(True):
        assert bonds_of(model)[0] is not None
        log_z = program.log_partition(method="ais", chains=256, sweeps=100, rng=0)
        drawn = program.sample(8000, method="gibbs", burn_in=20, rng=0)
    assert abs(log_z.value - logsumexp(exact.log_weights)) < 5 * log_z.stderr < 0.1
    counts = np.bincount(drawn @ [20, 4, 1], minlength=80)[(exact.states @ [20, 4, 1]).astype(int)]
    assert chisquare(counts, 8000 * exact.probabilities).pvalue > 1e-6


@pytest.mark.slow
def test_workers_change_no_draw():
    program, how = pgmbm.compile(MIXED, backend="numba"), {"chains": 200, "burn_in": 5, "rng": 0}
    here = program.trace(3, method="gibbs", **how).states
    with ThreadPoolExecutor(2) as pool:
        there = pgmbm.compile(MIXED, backend="numba", executor=pool).trace(3, method="gibbs", **how)
    assert np.array_equal(here, there.states)


@pytest.mark.slow
def test_training_takes_the_same_steps_as_without_bonds():
    model, found = potts([4, 5, 4, 6], hidden=[3]), []
    rows = random_states(model, np.random.default_rng(0), 100)[:, :3]
    for has in (True, False):
        with with_bonds(has):
            program = pgmbm.compile(model, backend="numba")
            program.fit(rows, method="pcd", epochs=3, batch_size=40, checks=0, rng=0)
        found.append(parameters(program.model))
    assert np.abs(found[0] - parameters(model)).max() > 0.01
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize("model", [MIXED, passes.ToProducts().apply(MIXED)])
def test_energies_that_are_picked_by_state_are_those_of_brute_force(model):
    states = random_states(model, np.random.default_rng(0), 9)
    np.testing.assert_allclose(model.energy(states), reference.energy(model, states))
