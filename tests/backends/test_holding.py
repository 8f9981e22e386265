"""Sweeps in which each chain holds units of its own."""

import numpy as np
import pytest

from pgmbm.backends.interface import Update
from pgmbm.ir import reference
from pgmbm.lower.plan import lower, lower_for_holding
from tests.backends.test_kernels import layered, loaded, on_each_backend, weights_of
from tests.machines import mixed
from tests.strategies import random_states


@on_each_backend
def test_chains_hold_their_own_units_and_draw_the_others_given_those(backend):
    model, each = mixed(), 3000
    state = random_states(model, np.random.default_rng(1))[0]
    evidence = [("a", "c"), ("b", "x"), ()]
    is_held = np.array([[label in some for label in model.labels] for some in evidence])
    plan = lower_for_holding(model, model.units.observed)
    kernels, chains = loaded(backend, plan, np.tile(state, (3 * each, 1)))
    kernels.hold(chains, is_held[:2].repeat(each, axis=0))
    kernels.sweep(chains, weights_of(model), np.ones(20))
    means = np.empty((model.units.n_slots, 3 * each))
    for colour, units in enumerate(plan.colours):
        means[model.units.slots(units)] = kernels.draw_colour(chains, weights_of(model), colour)
    slots = kernels.read(chains).reshape(3, each, -1)
    for held, drawn, about in zip(is_held, slots, means.T.reshape(3, each, -1), strict=True):
        assert (model.units.values_from_slots(drawn)[:, held] == np.float32(state[held])).all()
        given = {label: state[i] for i, label in enumerate(model.labels) if held[i]}
        exact = reference.enumerate_states(model, given)
        expected = exact.probabilities @ model.units.slot_values(exact.states)
        assert drawn.mean(axis=0) == pytest.approx(expected, abs=0.13)
        assert about.mean(axis=0) == pytest.approx(expected, abs=0.1)


@on_each_backend
def test_holding_beside_dense_blocks_is_clamping(backend):
    rng = np.random.default_rng(0)
    model = layered(rng)
    states, held = random_states(model, rng).repeat(2, axis=0), np.arange(0, 100, 3)
    plan = lower_for_holding(model, model.units.observed)
    kernels, chains = loaded(backend, plan, states)
    kernels.hold(chains, np.tile(np.isin(np.arange(model.n_units), held), (len(states), 1)))
    means = kernels.draw_colour(chains, weights_of(model), 0)
    visible_only = lower(model, np.union1d(held, model.units.hidden))
    clamped, others = loaded(backend, visible_only, states)
    clamped.sweep(others, weights_of(model), update=Update.MEAN)
    assert pytest.approx(clamped.read(others)[:, :100], abs=1e-5) == means.T
