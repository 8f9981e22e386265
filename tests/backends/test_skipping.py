"""Products that skip zeros, against numpy's and against BLAS within the kernels."""

import numpy as np
import pytest

from pgmbm.backends.interface import BaseDistribution
from pgmbm.backends.numba import dense
from pgmbm.backends.numba.threads import Script
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.backends.test_kernels import layered, loaded, weights_of


def operands(shape, filled, order):
    (rows, inner, columns), rng = shape, np.random.default_rng(0)
    left = rng.normal(size=(rows, inner)) * (rng.random((rows, inner)) < filled)
    left[0], left[1] = 0, 1
    matrices = left, rng.normal(size=(inner, columns)), rng.normal(size=(rows, columns))
    return [np.array(matrix, np.float32, order=order) for matrix in matrices]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(40, 64, 128), (37, 70, 129), (100, 300, 700)])
def test_the_product_is_numpy_s_on_any_number_of_threads(shape, order, adds):
    found = []
    for threads in (1, 2):
        (left, right, out), skips = operands(shape, 0.1, order), np.zeros(1, bool)
        expected = left.astype(float) @ right + adds * out
        Script(threads, *dense.attempt(left, right, out, adds, skips)).run()
        assert skips[0]
        np.testing.assert_allclose(out, expected, atol=1e-4)
        found.append(out)
    np.testing.assert_array_equal(*found)


def test_the_choice_is_made_anew_on_every_run():
    (left, right, out), skips = operands((40, 64, 128), 0.1, "C"), np.zeros(1, bool)
    script = Script(1, *dense.attempt(left, right, out, False, skips))
    script.run()
    before = out.copy()
    left += 1
    script.run()
    assert not skips[0]
    np.testing.assert_array_equal(out, before)


def test_a_deep_machine_gives_the_same_answers_either_way(monkeypatch):
    rng = np.random.default_rng(0)
    model = layered(rng, sizes=(130, 140, 150), types=["binary"] * 3, lateral=False)
    plan, weights = lower(model, layout=lay_out(model, trainable=True)), weights_of(model) - 0.1
    states, sample_weights = rng.random((50, model.n_units)) < 0.1, np.full(50, 0.02)
    start, choices = BaseDistribution(np.full(model.n_units, -3.0), np.zeros(model.n_units)), []

    def answers(attempt):
        monkeypatch.setattr(dense, "attempt", attempt)
        kernels, chains = loaded("numba", plan, states.astype(np.float32))
        log_weights = kernels.importance(chains, weights, np.linspace(0, 0.1, 4), start)
        kernels.sweep(chains, weights, keep_means=True)
        _, others = loaded("numba", plan, states.astype(np.float32))
        gradient = kernels.contrast(chains, sample_weights, others, sample_weights)
        return np.concatenate([log_weights, kernels.read(chains).ravel(), gradient])

    def watched(*arguments, attempt=dense.attempt):
        choices.append(arguments[-1])
        return attempt(*arguments)

    np.testing.assert_allclose(answers(watched), answers(lambda *_: []), atol=1e-4)
    assert np.count_nonzero(choices) >= 5


def test_one_compiled_version_serves_every_layout():
    for order in "CF":
        dense.attempt(*operands((40, 64, 128), 0.1, order), False, np.zeros(1, bool))
    assert len(dense._multiply._entry.signatures) == 1
