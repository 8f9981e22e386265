"""A training step that is split over units, against the plain sequence of calls."""

import numpy as np
import pytest

import pgmbm
from pgmbm.backends.interface import Kernels, Phases, Picked
from pgmbm.backends.numba import slices, tally
from pgmbm.backends.numba.kernels import NumbaKernels
from pgmbm.infer.sampler import hold_given
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import Plan, lower, lower_for_holding
from tests.backends.test_kernels import STEPPED, weights_of
from tests.strategies import random_states


def set_up(model, count, is_persistent=False, threads=None):
    layout, observed, rng = (
        lay_out(model, trainable=True),
        model.units.observed,
        np.random.default_rng(0),
    )
    free = NumbaKernels(lower(model, None, layout), threads)
    clamped = free.for_fewer(lower(model, observed, layout))
    data = random_states(model, rng, count)[:, observed].astype(np.float32)
    chains = free.chains(count, rng), free.chains(count, rng)
    free.write(chains[1], observed, data, np.arange(count))
    phases = Phases(clamped, observed, False, np.ones(2), *chains, is_persistent)
    return free, phases, Picked(data, np.arange(count)), (np.full(count, 1 / count),) * 2


@pytest.fixture(params=["mixed", "looked up", "tallied"])
def model(request, monkeypatch):
    monkeypatch.setattr(slices, "count_slices", lambda plan: 5)
    monkeypatch.setattr(tally, "_LEAST_HIDDEN", 0)
    return STEPPED[request.param]()


@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_gradient_is_that_of_the_chains_on_any_number_of_threads(model, is_persistent):
    found = []
    for threads in (1, 2):
        free, phases, batch, shares = set_up(model, 100, True, threads)
        phases, weights = phases._replace(is_persistent=is_persistent), weights_of(model)
        batch.data[70, 3] = 0.3
        found.append(free.divergence(phases, weights, batch, 2, shares).copy())
        if is_persistent:  # or else the free chains' means may not be kept
            plain = free.contrast(phases.positive, shares[0], phases.negative, shares[1])
            assert found[-1] == pytest.approx(plain, abs=1e-5)
    assert np.array_equal(*found)


@pytest.mark.parametrize(("k", "is_persistent"), [(1, False), (3, False), (1, True)])
def test_the_mean_gradient_is_the_plain_one(model, k, is_persistent):
    found, weights = [], weights_of(model)
    for step in (Kernels.divergence, NumbaKernels.divergence):
        free, phases, batch, shares = set_up(model, 128, is_persistent)
        batch.data[70:, 3] = 0.3
        found.append([step(free, phases, weights, batch, k, shares).copy() for _ in range(150)])
    plain, sliced = np.array(found)[:, 20:]
    error = np.sqrt((plain.var(axis=0) + sliced.var(axis=0)) / len(plain)) + 1e-3
    assert (np.abs(plain.mean(axis=0) - sliced.mean(axis=0)) < 6 * error).all()
    assert sliced.std(axis=0).sum() == pytest.approx(plain.std(axis=0).sum(), rel=0.1)


def test_a_held_fraction_is_not_taken_for_a_state(model):
    free, phases, batch, shares = set_up(model, 64)
    observed, weights = model.units.observed, weights_of(model)
    clamped = free.for_fewer(lower_for_holding(model, observed, free.plan.layout))
    batch.data[:, model.units.is_two_state[observed]] = 0.9
    hold_given(clamped, phases.positive, observed, batch.data)
    free.divergence(phases._replace(clamped=clamped), weights, batch, 1, shares)
    summed = model.units.slots(clamped.plan.summed)
    found = free.read(phases.positive)[:, summed]
    last_colour = Plan(free.plan.layout, clamped.plan.colours[-1:])
    NumbaKernels(last_colour).sweep(phases.positive, weights, keep_means=True)
    assert found == pytest.approx(free.read(phases.positive)[:, summed], abs=1e-5)


@pytest.mark.parametrize("machine", [pgmbm.xbm, pgmbm.gxbm])
def test_a_batch_of_100_on_a_large_model_has_work_for_16_cores(machine):
    model = machine(784, 30_000, rng=0)
    free, phases, batch, shares = set_up(model, 100)
    free.divergence(phases, weights_of(model), batch, 1, shares)
    _, _, *stages = free._step._diverging.last.stages  # two fork the random streams
    assert min(stage.n_items for stage in stages) >= 16
