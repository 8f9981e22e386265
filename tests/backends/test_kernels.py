"""Every backend against the IR, wherever the answer is deterministic."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

from pgmbm import Model, Unit
from pgmbm.backends import BACKENDS, build
from pgmbm.backends.interface import (
    BaseDistribution,
    Kernels,
    Phases,
    Picked,
    Update,
    kernel_weights,
)
from pgmbm.backends.numba import tally
from pgmbm.backends.numba.kernels import NumbaKernels
from pgmbm.ir import reference
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.parameters import mean_statistics, parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.machines import crowded, mixed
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
    kernels.sweep(chains, weights_of(model), np.array([beta]), keep_means=True)
    found = kernels.read(chains)[:, model.units.slots(np.array([unit]))]
    for state, means in zip(states, found, strict=True):
        evidence = {model.labels[i]: state[i] for i in others}
        exact = reference.enumerate_states(model, evidence, 1 / beta)
        slots = model.units.slot_values(exact.states)[:, model.units.slot_unit == unit]
        assert means == pytest.approx(exact.probabilities @ slots, abs=1e-5)


def check_contrast(backend, model, rng):
    first, second = random_states(model, rng, 100), random_states(model, rng, 300)
    sample_weights = rng.random(60) / 60, rng.random(300) / 300
    plan = lower(model, layout=lay_out(model, trainable=True))
    kernels, one = loaded(backend, plan, first)
    _, other = loaded(backend, plan, second, like=one)
    expected = mean_statistics(model, first[:60], sample_weights[0])
    expected -= mean_statistics(model, second, sample_weights[1])
    for _ in range(2):
        found = kernels.arrays.get(
            kernels.contrast(one, sample_weights[0], other, sample_weights[1])
        )
        assert found == pytest.approx(expected, abs=1e-5)


@on_each_backend
@given(models(roles=ROLES), seeds)
def test_contrast_equals_the_difference_of_statistics(backend, model, seed):
    check_contrast(backend, model, np.random.default_rng(seed))


def check_backends_agree(model, rng, n_chains=40):
    states, plan, weights = random_states(model, rng, n_chains), lower(model), weights_of(model)
    is_gaussian = np.isin(model.units.slot_unit, model.units.gaussians)
    start = BaseDistribution(rng.normal(size=model.units.n_slots), 1.5 * is_gaussian)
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
    for other in found[1:]:
        assert other == pytest.approx(found[0], abs=2e-4)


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
        kernels.sweep(chains, weights_of(model), keep_means=True)
        up, down = states.copy(), states.copy()
        up[:, 105], down[:, 105] = 1, -1
        expected = np.tanh((model.energy(down) - model.energy(up)) / 2)
        assert kernels.read(chains)[:, 105] == pytest.approx(expected, abs=1e-5)


@on_each_backend
def test_small_weights_survive_beside_huge_ones(backend):
    model = Model.from_terms({("x",): 1.0, ("x", "y"): 1e8, ("x", "z"): -1e8})
    kernels, chains = loaded(backend, lower(model, np.array([1, 2])), np.ones((8, 3)))
    kernels.sweep(chains, kernel_weights(parameters(model)), keep_means=True)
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


STEPPED = {
    "mixed": mixed,
    "looked up": lambda: crowded(np.random.default_rng(0)),
    "tallied": lambda: crowded(np.random.default_rng(0), n_hidden=41, only_pairs=True),
    "dense": lambda: layered(np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize(
    ("n_rows", "n_free", "is_persistent"),
    [(100, 100, False), (600, 600, False), (90, 90, True), (350, 40, True), (40, 350, True)],
)
def test_the_fused_training_step_equals_its_parts(name, n_rows, n_free, is_persistent, monkeypatch):
    monkeypatch.setattr(tally, "_LEAST_HIDDEN", 0)
    model = STEPPED[name]()
    layout, observed = lay_out(model, trainable=True), model.units.observed
    data = random_states(model, np.random.default_rng(0), 700)[:, observed].astype(np.float32)
    other_data, found = data[::-1].copy(), []
    other_data[::50, 3] = 0.3
    for step in (Kernels.divergence, NumbaKernels.divergence):
        rng, weights = np.random.default_rng(1), weights_of(model)
        free = NumbaKernels(lower(model, None, layout))
        clamped = free.for_fewer(lower(model, observed, layout))
        chains = free.chains(n_rows, rng), free.chains(n_free, rng)
        free.write(chains[1], observed, data, np.arange(n_free))
        phases = Phases(clamped, observed, False, np.array([0.5, 1]), *chains, is_persistent)
        # Whatever changes between steps must reach kernels that were bound before.
        for rows, count, k in [(data, n_rows, 1)] * 2 + [(data, 33, 1), (other_data, 33, 3)]:
            batch = Picked(rows, rng.integers(len(rows), size=count))
            sample_weights = rng.random(count) / count, np.full(n_free, 1 / n_free)
            found.append(step(free, phases, weights, batch, k, sample_weights).copy())
            found.append(np.resize(free.total(chains[0], sample_weights[0]), len(weights)))
            weights *= 0.9
    plain, fused = np.split(np.array(found), 2)
    assert np.abs(plain).max() > 0.1
    assert fused == pytest.approx(plain, abs=1e-6)
    assert tally.should_tally(free.plan, clamped.plan) == (name == "tallied")


@on_each_backend
def test_the_total_of_chains_weighs_the_first_of_them(backend):
    model, rng = mixed(), np.random.default_rng(0)
    states, sample_weights = random_states(model, rng, 70), rng.random(50)
    kernels, chains = loaded(backend, lower(model), states)
    expected = sample_weights @ model.units.slot_values(states[:50])
    assert kernels.total(chains, sample_weights) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
def test_large_arrays_are_read_in_their_own_type(dtype):
    model = Model.from_terms({(i,): 0 for i in range(20)}, unit_type="spin")
    rng = np.random.default_rng(0)
    data, pick = rng.choice(np.array([-1, 1], dtype), (110_000, 20)), rng.integers(110_000, size=40)
    kernels = build("numba", lower(model))
    chains = kernels.chains(40, rng)
    kernels.write(chains, np.arange(20), data, pick)
    assert np.array_equal(kernels.read(chains), data[pick])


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
