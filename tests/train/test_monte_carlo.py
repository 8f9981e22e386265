"""Saving and restoring the objectives that run chains."""

import numpy as np
import pytest

from pgmbm import Model
from pgmbm.backends import BACKENDS
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.parameters import parameters
from pgmbm.train import METHODS
from pgmbm.train.objective import Batch, Job
from pgmbm.train.options import Training
from tests.machines import WITHOUT_HIDDEN, mixed

ROWS = np.array([[1, 0, 2, 0.3], [-1, 1, 1, -1], [1, 1, 0, 2]]).repeat(4, axis=0)
BATCH = Batch(np.arange(1, 8), np.full(7, 1 / 8))
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def built(method, model, backend, seed, rows=ROWS):
    sizes = {"chains": 6, "temperatures": 3, "clamped_sweeps": 1}
    own = {name: size for name, size in sizes.items() if name in METHODS[method].options()}
    options = Training(method=method, batch_size=8, epochs=10, **own)
    objective = options.objective()
    objective.start(Job(model, rows, options, Runtime(backend, 1), np.random.default_rng(seed)))
    return objective


@on_each_backend
@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in ("exact", *WITHOUT_HIDDEN)]
)
@pytest.mark.parametrize("rows", [ROWS, np.where(np.eye(12, 4, -2), np.nan, ROWS)])
def test_a_restored_objective_goes_on_bit_for_bit(backend, method, rows, monkeypatch):
    monkeypatch.setattr(METHODS["tempering"], "STEPS_PER_TUNING", 3)
    model = mixed()
    first, second = (built(method, model, backend, seed, rows) for seed in (0, 1))

    def steps(objective):
        return [objective.gradient(parameters(model), BATCH, 1).vector.tolist() for _ in range(4)]

    steps(first)
    state, second.job.rng.bit_generator.state = first.state(), first.job.rng.bit_generator.state
    expected = steps(first)
    second.restore(state)
    assert steps(second) == expected


@on_each_backend
def test_chains_survive_a_change_of_factors_and_backend(backend):
    model = mixed()
    other = Model.from_terms({("a", "h"): 1}, units=model.units, tables={("b", "s"): np.eye(2)})
    first, second = built("pcd", model, "scipy", 0), built("pcd", other, backend, 1)
    first.gradient(parameters(model), BATCH, 1)
    second.restore(first.state())
    slots = first.free.read(first.chains_by_name["negative"])
    assert (second.free.read(second.chains_by_name["negative"]) == slots).all()
    b, s = slots[:, 1], (slots[:, 6] + 1) / 2
    expected = slots[:, 0] * slots[:, 5] + b * s + (1 - b) * (1 - s)
    weights = np.append(parameters(other)[:-2], [0, 0]).astype(np.float32)
    assert second.free.score(second.chains_by_name["negative"], weights) == pytest.approx(
        expected, 1e-5
    )


def test_clamped_means_are_those_of_the_last_batch():
    objective = built("cd", mixed(), "scipy", 0)
    objective.gradient(parameters(mixed()), Batch(np.array([0, 4]), np.array([0.3, 0.1])), 1)
    assert objective.clamped_means()[:5] == pytest.approx([0.5, 0.25, 0, 0.25, 0.75])
