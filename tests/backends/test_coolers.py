"""The kernels' `cooler`: in floating point on every backend, and in integers on numba."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

from pgmbm import Model, backends
from pgmbm.backends.interface import kernel_weights
from pgmbm.backends.numba.annealing import round_off
from pgmbm.backends.numba.wiring import wire
from pgmbm.ir import reference
from pgmbm.ir.parameters import parameters
from pgmbm.lower.plan import lower
from tests.strategies import models, random_states

BACKENDS = pytest.mark.parametrize("backend", backends.BACKENDS)


def rounded(model, hot=2.0, cold=1.0):
    plan = lower(model)
    return round_off(plan, wire(plan), kernel_weights(parameters(model)), hot, cold)


def cooled(backend, model, states, runs, hot=2.0, cold=1.0):
    rng = np.random.default_rng(0)
    kernels = backends.build(backend, lower(model))
    chains = kernels.chains(len(states), rng)
    kernels.write(chains, np.arange(model.n_units), states, np.arange(len(states)))
    kernels.cooler(kernel_weights(parameters(model)), hot, cold)(chains, runs, rng)
    return model.units.values_from_slots(kernels.read(chains))


def clique(size, weights, unit_type="spin"):
    rng = np.random.default_rng(0)
    scopes = [*itertools.combinations(range(size), 2), *range(size)]
    return Model.from_terms({s: rng.choice(weights) for s in scopes}, unit_type=unit_type)


@BACKENDS
@settings(max_examples=15)
@given(models(("binary", "spin"), min_units=3))
def test_a_warm_chain_keeps_the_best_state_that_it_met(backend, model):
    assert rounded(model) is not None
    states = random_states(model, np.random.default_rng(0), 40)
    found = reference.energy(model, cooled(backend, model, states, [np.ones(50)] * 8))
    lowest = -reference.enumerate_states(model).log_weights.max()
    assert (found <= reference.energy(model, states) + 0.02).all()
    assert np.median(found) == pytest.approx(lowest, abs=0.02)


@pytest.mark.parametrize("unit_type", ["spin", "binary"])
@pytest.mark.parametrize(
    ("size", "weights", "bundle"), [(9, range(-90, 90), 1), (4, [-1], 4), (48, [-1], 8)]
)
def test_a_frozen_sweep_is_a_plain_greedy_one(unit_type, size, weights, bundle):
    model = clique(size, weights, unit_type)
    links, _, sites, _ = rounded(model)
    assert links.bundles["rows"].shape[1] == bundle
    states = random_states(model, np.random.default_rng(1), 40)
    expected = states.copy()
    for unit in sites[1::3]:
        flipped = expected.copy()
        flipped[:, unit] = (unit_type == "binary") - flipped[:, unit]
        flips = model.energy(flipped) <= model.energy(expected)
        expected[flips] = flipped[flips]
    is_better = model.energy(expected) < model.energy(states)
    found = cooled("numba", model, states, [np.full(1, 1e9)])
    assert is_better.any()
    assert np.array_equal(found, np.where(is_better[:, None], expected, states))


@BACKENDS
@pytest.mark.parametrize("beta", [0.5, 1.0, 3.0])
def test_an_uphill_move_is_taken_at_the_metropolis_rate(backend, beta):
    """From 00, whichever bit moves first pays 1, after which the other falls to 11."""
    model = Model.from_terms({"x": -1, "y": -1, ("x", "y"): 20})
    found = cooled(backend, model, np.zeros((64_000, 2)), [np.full(1, beta)], cold=0.3)
    rate = np.exp(-beta)
    # Six standard errors, and the 6% by which the float kernel's thresholds may be off.
    assert found.all(axis=1).mean() == pytest.approx(rate, abs=0.012 + 0.06 * rate)


def test_whole_weights_stay_exact():
    model = clique(30, range(-500, 500), "binary")
    found = rounded(model, hot=500, cold=1e-3)
    assert np.array_equal(found.links.weights, parameters(model) * found.scale)


@pytest.mark.parametrize(
    "model",
    [
        Model.from_terms({("a", "b"): 1e8, "a": 1.0}),
        Model.from_terms({("a", "b"): 0.1}, unit_type="gaussian"),
    ],
)
def test_what_sixteen_bits_cannot_hold_is_not_rounded(model):
    assert rounded(model) is None
