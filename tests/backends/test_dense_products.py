"""Dense products that do without BLAS, against numpy's and against BLAS within the kernels."""

import numpy as np
import pytest

import pgmbm
from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.backends.numba import dense, state_products
from pgmbm.backends.numba.kernels import NumbaKernels
from pgmbm.backends.numba.threads import Script
from pgmbm.ir.parameters import parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.backends.test_kernels import layered, loaded, weights_of
from tests.strategies import random_states


def operands(shape, filled, order, bits=False):
    (rows, inner, columns), rng = shape, np.random.default_rng(0)
    left = rng.normal(size=(rows, inner)) * (rng.random((rows, inner)) < filled)
    left[0], left[1] = 0, 1
    left = left != 0 if bits else left
    matrices = left, rng.normal(size=(inner, columns)), rng.normal(size=(rows, columns))
    return [np.array(matrix, np.float32, order=order) for matrix in matrices]


@pytest.mark.parametrize("bits", [False, True])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(40, 64, 128), (37, 70, 129), (100, 300, 700)])
def test_the_product_is_numpy_s_on_any_number_of_threads(shape, order, adds, bits):
    found = []
    for threads in (1, 2):
        (left, right, out), way = (
            operands(shape, 0.5 if bits else 0.1, order, bits),
            np.zeros(1, np.uint8),
        )
        expected = left.astype(float) @ right + adds * out
        Script(threads, *dense.attempt(left, right, out, adds, way)).run()
        assert way[0] == (state_products.BY_TABLES if bits else state_products.BY_LISTS)
        np.testing.assert_allclose(out, expected, atol=1e-4)
        found.append(out)
    np.testing.assert_array_equal(*found)


def test_the_choice_is_made_anew_on_every_run():
    (left, right, out), way = operands((40, 64, 128), 0.1, "C"), np.zeros(1, np.uint8)
    script = Script(1, *dense.attempt(left, right, out, False, way))
    script.run()
    before = out.copy()
    left += 1
    script.run()
    assert not way[0]
    np.testing.assert_array_equal(out, before)


@pytest.mark.parametrize("column", [0, 69])
def test_a_fraction_in_a_row_that_is_not_judged_leaves_the_product_to_blas(column):
    (left, right, out), way = operands((40, 70, 128), 0.5, "C", True), np.zeros(1, np.uint8)
    left[0, column], before = 0.5, out.copy()
    Script(2, *dense.attempt(left, right, out, False, way)).run()
    assert way[0] == state_products.BY_BLAS
    np.testing.assert_array_equal(out, before)


@pytest.mark.parametrize("count", [5, 16, 27])
def test_a_few_chains_get_the_fields_that_the_reference_gives(count):
    model, found = layered(rng := np.random.default_rng(0)), []
    states = random_states(model, rng, count)
    for backend in ("numba", "scipy"):
        kernels, chains = loaded(backend, lower(model), states)
        kernels.sweep(chains, weights_of(model), update=Update.MEAN)
        found.append(kernels.read(chains))
    np.testing.assert_allclose(*found, atol=1e-5)


def test_the_centred_step_in_one_pass_is_the_plain_one(monkeypatch):
    rng, found = np.random.default_rng(0), []
    model = layered(rng, sizes=(400, 90, 95), types=["binary"] * 3, lateral=False)
    rows, options = rng.random((60, 400)) < 0.3, {"center": True, "weight_decay": 0.1, "checks": 0}
    for in_kernels in (True, False):
        monkeypatch.setattr(NumbaKernels, "takes_centres", in_kernels)
        program = pgmbm.compile(model, backend="numba")
        program.fit(rows, method="cd", epochs=1, batch_size=20, rng=0, **options)
        found.append(parameters(program.model))
    assert 0 < np.abs(found[0] - found[1]).max() < 1e-6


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
        dense.attempt(*operands((40, 64, 128), 0.1, order), False, np.zeros(1, np.uint8))
    assert len(state_products._multiply._entry.signatures) == 1
