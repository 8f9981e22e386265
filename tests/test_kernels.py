"""Both backends against the IR, wherever the answer is deterministic."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

from pgmbm import Model, Unit
from pgmbm.backends import BACKENDS, build
from pgmbm.backends.interface import Kernels, Phases, Start, Update, kernel_weights
from pgmbm.backends.numba.kernels import NumbaKernels
from pgmbm.ir import reference
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.parameters import mean_statistics, parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.machines import mixed
from tests.strategies import models, random_states, seeds

ROLES = ("visible", "hidden", "input")
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def loaded(backend, plan, states, seed=0, threads=None, like=None):
    kernels = build(backend, plan, threads)
    chains = kernels.chains(len(states), np.random.default_rng(seed), like)
    kernels.write(chains, np.arange(states.shape[1]), states, np.arange(len(states)))
    return kernels, chains


def weights_of(model):
    return parameters(model).astype(np.float32)


def layered(rng, sizes=(100, 90, 95), types=("binary", "spin", "binary"), lateral=True):
    """Dense blocks, one of them inside a single colour's reach, beside sparse factors."""
    roles = ("visible", "hidden", "hidden")
    units = {
        (layer, i): Unit(types[layer], roles[layer])
        for layer, size in enumerate(sizes)
        for i in range(size)
    }
    terms = {(label,): rng.normal() for label in units}
    for layer in range(len(sizes) - 1):
        for i, j in itertools.product(range(sizes[layer]), range(sizes[layer + 1])):
            terms[(layer, i), (layer + 1, j)] = rng.normal(scale=0.05)
    if lateral:
        terms[(1, 0), (1, 5), (0, 3)] = 0.7
    return Model.from_terms(terms, units=units)


@given(models(roles=ROLES, max_units=8))
def test_colours_cover_the_free_units_and_share_no_factor(model):
    plan = lower(model)
    assert sorted(plan.free) == sorted(set(range(model.n_units)) - set(model.units.inputs))
    for units in plan.colours:
        assert not np.isin(primal_edges(model), units).all(axis=1).any()


def test_bipartite_models_get_two_colours_with_hidden_units_last():
    plan = lower(layered(np.random.default_rng(0), lateral=False))
    assert [len(units) for units in plan.colours] == [90, 195]
    ring = Model.from_terms(
        {(i, (i + 1) % 6): 1.0 for i in range(6)}, units={0: Unit(role="hidden")}
    )
    assert [units.tolist() for units in lower(ring).colours] == [[1, 3, 5], [0, 2, 4]]


def test_complete_blocks_are_found_and_sparse_graphs_have_none():
    model = layered(np.random.default_rng(0))
    layout = lay_out(model, trainable=True)
    assert [block.matrix(parameters(model)).shape for block in layout.blocks] == [
        (100, 90),
        (90, 95),
    ]
    index, weights = model.factors(2)
    assert not lay_out(model.with_factors(index[::2], weights[::2]), trainable=True).blocks


def check_score(backend, model, states):
    kernels, chains = loaded(backend, lower(model), states)
    found = kernels.score(chains, weights_of(model)) + model.offset
    assert found == pytest.approx(-model.energy(states), abs=1e-4)


@on_each_backend
@given(models(roles=ROLES), seeds)
def test_lowered_energy_equals_the_ir(backend, model, seed):
    check_score(backend, model, random_states(model, np.random.default_rng(seed), 40))


@on_each_backend
@given(models(), seeds)
def test_a_conditional_equals_the_energy_difference(backend, model, seed):
    rng = np.random.default_rng(seed)
    states, unit, beta = random_states(model, rng, 5), rng.integers(model.n_units), 0.7
    others = np.delete(np.arange(model.n_units), unit)
    kernels, chains = loaded(backend, lower(model, others), states)
    kernels.sweep(chains, weights_of(model), np.array([beta]), soften=True)
    found = kernels.read(chains)[:, model.units.slots(np.array([unit]))]
    for state, means in zip(states, found, strict=True):
        evidence = {model.labels[i]: state[i] for i in others}
        exact = reference.enumerate_states(model, evidence, 1 / beta)
        slots = model.units.slot_values(exact.states)[:, model.units.slot_unit == unit]
        assert means == pytest.approx(exact.probabilities @ slots, abs=1e-5)


def check_contrast(backend, model, rng):
    first, second = random_states(model, rng, 100), random_states(model, rng, 300)
    shares = rng.random(60) / 60, rng.random(300) / 300
    plan = lower(model, layout=lay_out(model, trainable=True))
    kernels, one = loaded(backend, plan, first)
    _, other = loaded(backend, plan, second, like=one)
    expected = mean_statistics(model, first[:60], shares[0])
    expected -= mean_statistics(model, second, shares[1])
    for _ in range(2):
        assert kernels.contrast(one, shares[0], other, shares[1]) == pytest.approx(
            expected, abs=1e-5
        )


@on_each_backend
@given(models(roles=ROLES), seeds)
def test_contrast_equals_the_difference_of_statistics(backend, model, seed):
    check_contrast(backend, model, np.random.default_rng(seed))


def check_backends_agree(model, rng, n_chains=40):
    states, plan, weights = random_states(model, rng, n_chains), lower(model), weights_of(model)
    is_gaussian = np.isin(model.units.slot_unit, model.units.gaussians)
    start = Start(rng.normal(size=model.units.n_slots), 1.5 * is_gaussian)
    ladder = rng.uniform(0.2, 1, n_chains)
    found = []
    for backend in BACKENDS:
        kernels, chains = loaded(backend, plan, states)
        log_weights = kernels.importance(chains, weights, np.array([0.25, 0.75]), start)
        kernels, chains = loaded(backend, plan, states)
        betas = np.array([0.5, 1])
        kernels.sweep(chains, weights, betas, update=Update.MEAN, ladder=ladder, start=start)
        means = kernels.read(chains)
        kernels, chains = loaded(backend, plan, states)
        kernels.sweep(chains, weights, update=Update.DESCEND)
        found.append(np.column_stack([log_weights, means, kernels.read(chains)]))
    assert found[0] == pytest.approx(found[1], abs=2e-4)


@settings(max_examples=100)
@given(models(roles=ROLES), seeds)
def test_the_backends_agree(model, seed):
    check_backends_agree(model, np.random.default_rng(seed))


@given(models(roles=ROLES), seeds)
def test_the_backends_agree_on_a_few_chains(model, seed):
    check_backends_agree(model, np.random.default_rng(seed), n_chains=2)


@pytest.mark.parametrize("lateral", [False, True])
def test_dense_blocks_give_the_same_answers(lateral):
    rng = np.random.default_rng(1)
    model = layered(rng, lateral=lateral)
    check_backends_agree(model, rng)
    for backend in BACKENDS:
        check_score(backend, model, random_states(model, rng, 40))
        check_contrast(backend, model, rng)
        states = random_states(model, rng, 40)
        plan = lower(model, np.flatnonzero([label != (1, 5) for label in model.labels]))
        kernels, chains = loaded(backend, plan, states)
        kernels.sweep(chains, weights_of(model), soften=True)
        up, down = states.copy(), states.copy()
        up[:, 105], down[:, 105] = 1, -1
        expected = np.tanh((model.energy(down) - model.energy(up)) / 2)
        assert kernels.read(chains)[:, 105] == pytest.approx(expected, abs=1e-5)


@on_each_backend
def test_small_weights_survive_beside_huge_ones(backend):
    model = Model.from_terms({("x",): 1.0, ("x", "y"): 1e8, ("x", "z"): -1e8})
    kernels, chains = loaded(backend, lower(model, np.array([1, 2])), np.ones((8, 3)))
    kernels.sweep(chains, kernel_weights(parameters(model)), soften=True)
    assert kernels.read(chains)[:, 0] == pytest.approx(1 / (1 + np.exp(-1)))


def test_the_thread_count_does_not_change_the_result():
    rng = np.random.default_rng(2)
    model = layered(rng, sizes=(20, 10, 10))
    plan, states = (
        lower(model, layout=lay_out(model, trainable=True)),
        random_states(model, rng, 400),
    )
    found = []
    for threads in (1, 2):
        kernels, chains = loaded("numba", plan, states, threads=threads)
        kernels.sweep(chains, weights_of(model), np.ones(5))
        found.append(kernels.contrast(chains, np.ones(400) / 3, chains, np.ones(100) / 7))
    assert np.array_equal(*found)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_fused_training_step_equals_its_parts(is_persistent):
    model = mixed()
    layout, observed = lay_out(model, trainable=True), model.units.observed
    data = random_states(model, np.random.default_rng(0), 400)[:, observed]
    shares, found = (np.full(310, 1 / 310), np.full(350, 1 / 350)), []
    for step in (Kernels.divergence, NumbaKernels.divergence):
        rng = np.random.default_rng(1)
        free, clamped = (NumbaKernels(lower(model, units, layout)) for units in (None, observed))
        chains = free.chains(350, rng), free.chains(350, rng)
        free.write(chains[1], observed, data, np.arange(350))
        phases = Phases(clamped, observed, data, False, np.array([0.5, 1]), *chains, is_persistent)
        found.append(
            [
                step(free, phases, weights_of(model), np.arange(310), k, shares).copy()
                for k in (1, 3)
            ]
        )
    assert np.abs(found[0]).max() > 0.1
    assert np.array(found[0]) == pytest.approx(np.array(found[1]), abs=1e-6)


@on_each_backend
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize(("count", "width"), [(3, 9), (37, 7), (37, 8), (100, 21)])
def test_picked_rows_are_written_as_they_are(backend, dtype, count, width):
    rng = np.random.default_rng(0)
    units = {i: Unit("categorical", states=3) if i % 4 == 1 else Unit() for i in range(width)}
    model = Model.from_terms({}, units=units)
    data, pick = random_states(model, rng, 50).astype(dtype), rng.integers(50, size=count)
    kernels = build(backend, lower(model, layout=lay_out(model, trainable=True)))
    chains = kernels.chains(count, rng)
    kernels.write(chains, np.arange(width), data, pick)
    assert np.array_equal(kernels.read(chains), model.units.slot_values(data[pick]))
