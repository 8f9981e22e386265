"""Runs on packed bits, against brute force and the reference backend."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from pgmbm import Model, Unit
from pgmbm.backends.interface import BaseDistribution
from pgmbm.backends.numba import bit_sweeps, fields
from pgmbm.ir import reference
from pgmbm.lower.plan import lower
from tests.backends.test_kernels import loaded, weights_of
from tests.strategies import random_states

pytestmark = pytest.mark.skipif(not fields.CAN_LOOK_UP, reason="needs AVX2")


def pairwise(n_visible, n_hidden, *, lateral=False):
    """Bits and spins, with degrees from 0 up."""
    rng, size = np.random.default_rng(0), n_visible + n_hidden
    roles = ["visible"] * n_visible + ["hidden"] * n_hidden
    units = {i: Unit(("binary", "spin")[i % 3 == 0], roles[i]) for i in range(size)}
    terms = {(i,): rng.normal() for i in range(1, size)}
    for j in range(n_hidden):
        for i in rng.choice(n_visible, n_visible * j // (n_hidden - 1), replace=False).tolist():
            terms[i, n_visible + j] = rng.normal(scale=0.5)
    return Model.from_terms(terms | ({(1, 2): 0.9} if lateral else {}), units=units)


def every_state(model):
    return np.array(list(itertools.product(*((low, 1.0) for low in model.units.low))))


def start_for(model):
    field = np.random.default_rng(1).normal(size=model.n_units)
    return BaseDistribution(field, 0 * field)


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    found, run = [], bit_sweeps.BitSweeps.run

    def watched(*arguments, **keywords):
        found.append(run(*arguments, **keywords))
        return found[-1]

    monkeypatch.setattr(bit_sweeps.BitSweeps, "run", watched)
    return found


@pytest.mark.parametrize("count", [3, 90])
@pytest.mark.parametrize("clamped", [[], [0, 4]])
def test_traced_states_have_the_exact_moments(count, clamped, taken):
    model, clamped = pairwise(6, 4, lateral=True), np.array(clamped, int)
    first = random_states(model, np.random.default_rng(0), 1).repeat(count, 0)
    states = every_state(model)
    states = states[(states[:, clamped] == first[0, clamped]).all(axis=1)]
    expected = states.T * softmax(-reference.energy(model, states)) @ states
    kernels, chains = loaded("numba", lower(model, clamped), first)
    drawn = kernels.trace(chains, weights_of(model), 90_000 // count, 3)
    assert np.array_equal(drawn[-1], kernels.read(chains))
    drawn = drawn.reshape(-1, model.n_units)
    assert drawn.T @ drawn / len(drawn) == pytest.approx(expected, abs=0.02)
    assert taken == [True]


@pytest.mark.parametrize("count", [4, 4000])
def test_a_warm_sweep_mixes_the_model_with_its_start(count, taken):
    model, rng = pairwise(6, 4), np.random.default_rng(0)
    states, start, drawn = every_state(model), start_for(model), []
    expected = softmax(0.6 * states @ start.field - 0.4 * reference.energy(model, states)) @ states
    kernels, chains = loaded("numba", lower(model), random_states(model, rng, count))
    for _ in range(4000 // count):
        kernels.sweep(chains, weights_of(model), np.full(8, 0.4), start=start)
        drawn.append(kernels.read(chains))
    assert np.vstack(drawn).mean(axis=0) == pytest.approx(expected, abs=0.06)
    assert set(taken) == {True}


def test_a_step_of_ais_weighs_what_the_reference_does(taken):
    model, found = pairwise(70, 45), []
    states, betas = random_states(model, np.random.default_rng(0), 70), np.array([0.2] + [0.7] * 8)
    for backend in ("numba", "scipy"):
        kernels, chains = loaded(backend, lower(model), states)
        found.append(kernels.importance(chains, weights_of(model), betas, start_for(model)))
    assert found[0] == pytest.approx(found[1], abs=1e-4)
    assert taken == [True]


def test_ais_finds_log_z():
    model = pairwise(6, 4)
    states, start, weights = every_state(model), start_for(model), weights_of(model)
    kernels, chains = loaded("numba", lower(model), states.repeat(8, 0))
    kernels.sweep(chains, weights, np.zeros(1), start=start)
    found = logsumexp(kernels.importance(chains, weights, np.linspace(0, 1, 30), start), b=2**-13)
    ratio = logsumexp(-reference.energy(model, states)) - logsumexp(states @ start.field)
    assert found == pytest.approx(ratio, abs=0.04)


def test_chains_that_share_random_words_are_not_alike():
    model = Model.from_terms({(0, 1): 0.0}, unit_type="spin")
    kernels, chains = loaded("numba", lower(model), np.ones((64, 2)))
    drawn = kernels.trace(chains, weights_of(model), 10_000, 1)[..., 0]
    assert np.corrcoef(drawn.T) == pytest.approx(np.eye(64), abs=0.05)


@pytest.mark.parametrize("count", [2, 40])
def test_a_mean_is_not_taken_for_a_state_and_new_weights_are_seen(count, taken):
    model = pairwise(6, 4)
    states, weights = random_states(model, np.random.default_rng(0), count), weights_of(model)
    kernels, chains = loaded("numba", lower(model), states)
    kernels.sweep(chains, weights, keep_means=True)
    for _ in range(2):
        kernels.sweep(chains, weights, np.ones(8))
    assert taken == [False, True]
    weights[: model.n_units - 1] = -4000
    kernels.sweep(chains, weights, np.ones(8))
    assert (kernels.read(chains)[:, 1:] == model.units.low[1:]).all()
