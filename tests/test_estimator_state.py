"""Saving and restoring the estimators that run chains."""

import numpy as np
import pytest

from pgmbm import Model
from pgmbm.backends import BACKENDS
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.parameters import parameters
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.free_phases import Annealed, ContrastiveDivergence, Persistent, Tempered
from pgmbm.train.options import Training
from tests.machines import mixed

ROWS = np.array([[1, 0, 2, 0.3], [-1, 1, 1, -1], [1, 1, 0, 2]]).repeat(4, axis=0)
BATCH = Batch(np.arange(1, 8), np.full(7, 1 / 8))
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def built(kind, model, backend, seed, rows=ROWS):
    options = Training(method="tempering", batch_size=8, chains=6, temperatures=3, clamped_sweeps=1)
    return kind(Job(model, rows, options, Runtime(backend, 1), np.random.default_rng(seed)))


@on_each_backend
@pytest.mark.parametrize("kind", [ContrastiveDivergence, Persistent, Tempered, Annealed])
@pytest.mark.parametrize("rows", [ROWS, np.where(np.eye(12, 4, -2), np.nan, ROWS)])
def test_a_restored_estimator_goes_on_bit_for_bit(backend, kind, rows, monkeypatch):
    monkeypatch.setattr(Tempered, "_STEPS_PER_TUNING", 3)
    model = mixed()
    first, second = (built(kind, model, backend, seed, rows) for seed in (0, 1))

    def steps(estimator):
        return [estimator.slope(parameters(model), BATCH, 1).gradient.tolist() for _ in range(4)]

    steps(first)
    state, second.job.rng.bit_generator.state = first.state(), first.job.rng.bit_generator.state
    expected = steps(first)
    second.restore(state)
    assert steps(second) == expected


@on_each_backend
def test_chains_survive_a_change_of_factors_and_backend(backend):
    model = mixed()
    other = Model.from_terms({("a", "h"): 1}, units=model.units, tables={("b", "s"): np.eye(2)})
    first, second = built(Persistent, model, "scipy", 0), built(Persistent, other, backend, 1)
    first.slope(parameters(model), BATCH, 1)
    second.restore(first.state())
    slots = first.free.read(first.lasting["negative"])
    assert (second.free.read(second.lasting["negative"]) == slots).all()
    b, s = slots[:, 1], (slots[:, 6] + 1) / 2
    expected = slots[:, 0] * slots[:, 5] + b * s + (1 - b) * (1 - s)
    weights = np.append(parameters(other)[:-2], [0, 0]).astype(np.float32)
    assert second.free.score(second.lasting["negative"], weights) == pytest.approx(expected, 1e-5)


def test_clamped_means_are_those_of_the_last_batch():
    estimator = built(ContrastiveDivergence, mixed(), "scipy", 0)
    estimator.slope(parameters(mixed()), Batch(np.array([0, 4]), np.array([0.3, 0.1])), 1)
    assert estimator.clamped_means()[:5] == pytest.approx([0.5, 0.25, 0, 0.25, 0.75])
