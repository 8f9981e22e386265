"""The list of heavy states is summed and drawn from exactly, and AIS adds only what it lacks."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from scipy.special import logsumexp

import pgmbm
from benchmarks import multimodal
from pgmbm import Budget
from pgmbm.infer import heavy_states
from pgmbm.infer.query import NO_UNITS, Query
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.sampler import Sampler
from pgmbm.ir import reference
from tests.strategies import models, seeds


def sampled(model):
    return pgmbm.compile(model, backend="numba", budget=Budget(seconds=1e-9))


@settings(max_examples=40)
@given(models(types=("binary", "spin", "categorical"), min_units=3, hard_zeros=True), seeds)
def test_a_list_has_the_weight_and_the_draws_of_its_states(model, seed):
    rng, truth = np.random.default_rng(seed), reference.enumerate_states(model)
    sampler = Sampler(Query(model, Runtime("numba", 1, Budget(), None), rng), NO_UNITS, 0, 0)
    assume(not sampler.plan.is_closed_form)
    slots, heavy = model.units.slot_values(truth.states), heavy_states.HeavyStates(sampler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heavy_states, "_UNTRIED", 2 * (seed % 2) + 1e-6)  # 2 lists only the seeds
        heavy.grow(slots[[0, *rng.integers(len(slots), size=2)]])

    is_listed = heavy.claim(slots) > 0
    assert heavy.log_weight == pytest.approx(logsumexp(truth.log_weights[is_listed]), abs=1e-5)
    drawn, chances = heavy.draw(4000), np.exp(truth.log_weights[is_listed] - heavy.log_weight)
    assert (heavy.claim(drawn) > 0).all()
    assert np.isfinite(model.energy(model.units.values_from_slots(drawn))).all()
    assert drawn.mean(axis=0) == pytest.approx(chances @ slots[is_listed], abs=0.07)


def frozen_rbm():
    """Each of 10 hidden bits is held by 20 visible ones, so their 1,024 states are all modes."""
    weights = 6 * np.eye(10).repeat(20, axis=0) + np.random.default_rng(0).normal(0, 0.1, (200, 10))
    biases = -weights.sum(axis=1) / 2, -weights.sum(axis=0) / 2
    return multimodal.solved(multimodal.dense_rbm(weights, *biases))


@pytest.mark.slow
def test_a_frozen_rbm_gets_its_sum_and_a_lower_bound_as_close(loose_bounds):
    case = frozen_rbm()
    found = sampled(case.model).log_partition(rng=0)
    assert not found.exact
    assert case.log_z - 1e-3 < found.lower <= case.log_z
    assert found.value == pytest.approx(case.log_z, abs=0.01)
    value, *_ = multimodal.last_states(sampled(case.model), rng=0)
    assert value == pytest.approx(case.marginals, abs=0.02)


@pytest.mark.slow
def test_annealing_makes_up_for_a_short_list(monkeypatch, loose_bounds):
    case = multimodal.uniform_rbm(40, 5, 0.1, 0.0, -2.0)

    def grow(self, seeds, grow=heavy_states.HeavyStates.grow):
        grow(self, seeds[:8])
        listed.append(self.log_weight)

    listed = []
    monkeypatch.setattr(heavy_states, "_UNTRIED", 2)
    monkeypatch.setattr("pgmbm.infer.strata._MANY_MODES", 0)
    monkeypatch.setattr(heavy_states.HeavyStates, "grow", grow)
    found = sampled(case.model).log_partition(rng=0)
    assert listed[0] < case.log_z - 0.3
    assert found.value == pytest.approx(case.log_z, abs=3 * found.stderr)
    assert found.stderr < 0.03
