"""Queries as users make them, against brute force and known values."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sympy
from hypothesis import given

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, State, Unit, passes
from pgmbm.ir import reference
from tests.machines import clique, mixed
from tests.strategies import models, random_states, seeds


def spins(terms, **more):
    return pgmbm.compile(Model.from_terms(terms, unit_type="spin", **more))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({("a", "b"): 0.5, ("a", "c"): 0.5}, 2.319671),
        ({("a", "b"): 1, ("c", "d"): 0.5, ("e",): 0}, 4.019631),
        ({(): 1.5}, 1.5),
        ({("a", "b"): 800}, 800.693147),
        ({(i, i + 1): 1 for i in range(199)}, 224.951821),
        ({("hub", i): 0.1 for i in range(100)}, 70.507034),
        ({("a", "b", "c"): 1}, 2.513222),
    ],
)
def test_known_partition_functions(terms, expected):
    found = spins(terms).log_partition()
    assert (found.value, found.stderr, found.exact) == (pytest.approx(expected), 0, True)
    assert float(found) == found.value


@pytest.mark.parametrize("method", ["exact", "gibbs", "tempering"])
def test_an_empty_model_has_empty_samples(method):
    assert spins({(): 1.5}).sample(3, method=method).shape == (3, 0)


def test_a_model_too_wide_to_sum_is_refused_with_its_cost():
    with pytest.raises(pgmbm.BudgetError, match=r"width \d+.*memory"):
        pgmbm.compile(clique(60, 0.01)).log_partition(method="exact")


def test_a_hard_constraint():
    program = pgmbm.compile(Model.from_terms({}, tables={("x", "y"): [[-np.inf, 0], [0, 0]]}))
    assert program.log_partition().value == pytest.approx(np.log(3))
    assert program.marginals().value["x"] == pytest.approx([1 / 3, 2 / 3])
    assert program.log_prob([[0, 0], [1, 0]]).value == pytest.approx([-np.inf, -np.log(3)])
    for query in (program.log_partition, program.marginals, program.map):
        with pytest.raises(PgmbmError, match="impossible"):
            query({"x": 0, "y": 0})


@given(models(roles=("visible", "hidden", "input")), seeds)
def test_queries_equal_brute_force(model, seed):
    rng, program, units = np.random.default_rng(seed), pgmbm.compile(model), model.units
    state = random_states(model, rng)[0]
    inputs = {model.labels[i]: state[i] for i in units.inputs}
    truth = reference.enumerate_states(model, inputs, 1.7)
    assert program.log_partition(inputs, temperature=1.7).value == pytest.approx(
        truth.log_partition
    )
    found = program.marginals(inputs, temperature=1.7).value
    for label, expected in truth.marginals().items():
        assert found[label] == pytest.approx(expected, abs=1e-9)

    state[(rng.random(len(state)) < 0.3) & (units.role == 0)] = np.nan
    seen = {model.labels[i]: state[i] for i in units.observed if not np.isnan(state[i])}
    clamped, row = reference.enumerate_states(model, seen, 1.7), state[None, units.observed]
    expected = clamped.log_partition - truth.log_partition
    assert program.log_prob(row, temperature=1.7).value == pytest.approx([expected], abs=1e-9)
    found = program.moments(row, temperature=1.7).value
    if not model.table_groups:
        assert list(found.values()) == pytest.approx(clamped.moments(), abs=1e-9)
    slots = clamped.probabilities @ units.slot_values(clamped.states)
    features = program.transform(row, temperature=1.7)
    assert features[0] == pytest.approx(slots[units.slots(units.hidden)], abs=1e-9)


def test_moments_are_keyed_by_terms_entries_and_squares():
    model = mixed()
    found, truth = pgmbm.compile(model).moments().value, reference.enumerate_states(model)
    assert list(found.values()) == pytest.approx(truth.moments())
    assert found[State("s", 1),] == pytest.approx(truth.marginals()["s"][1])
    mean, variance = truth.marginals()["x"]
    assert found["x", "x"] == pytest.approx(mean**2 + variance)


def test_a_table_entry_that_is_also_a_term_keeps_one_key():
    units = {"c": Unit("categorical", states=2)}
    model = Model.from_terms({(State("c", 1),): 1.0}, units=units, tables={("c",): [0.0, 0.5]})
    found = pgmbm.compile(model).moments().value
    assert found[State("c", 1),] == pytest.approx(1 / (1 + np.exp(-1.5)))


def test_thermodynamics_are_the_derivatives_of_log_z():
    model, step = mixed(), 1e-3
    found = pgmbm.compile(model).thermodynamics([0.7, 2.0])
    for i, temperature in enumerate(found.temperatures):
        below, free, above = (
            -t * reference.enumerate_states(model, None, t).log_partition
            for t in temperature + step * np.array([-1, 0, 1])
        )
        entropy = (below - above) / (2 * step)
        capacity = -temperature * (below - 2 * free + above) / step**2
        expected = [free, free + temperature * entropy, entropy, capacity]
        curves = (found.free_energy, found.energy, found.entropy, found.heat_capacity)
        assert [curve.value[i] for curve in curves] == pytest.approx(expected, abs=1e-4)
    assert found.entropy.exact


def test_map_is_the_lowest_state():
    model = mixed(hard=True)
    state, energy = pgmbm.compile(model).map({"b": 1})
    candidates = reference.enumerate_states(model, {"b": 1}).states
    assert state == pytest.approx(candidates[model.energy(candidates).argmin()])
    assert energy == pytest.approx(model.energy(candidates).min())


def test_missing_values_are_summed_out():
    program = pgmbm.compile(Model.from_terms({("x", "y"): np.log(3)}))
    assert program.log_prob([[1, np.nan]]).value == pytest.approx([-0.405465])
    assert program.marginals({"x": 1}).value["y"][1] == pytest.approx(0.75)


def test_a_score_does_not_depend_on_its_batch_or_container():
    program = pgmbm.compile(Model.from_terms({(i,): 0.0 for i in range(3)}))
    rows = np.array(list(itertools.product([0, 1], repeat=3)))
    assert program.log_prob(rows).value == pytest.approx([-2.079442] * 8)
    assert program.log_prob(rows[5]).value == pytest.approx([-2.079442])
    program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0, scale=1))
    stored_zero = scipy.sparse.coo_array(([1, 0, 1], ([0, 0, 1], [0, 1, 2])), shape=(2, 3))
    expected = program.log_prob([[1, 0, 0], [0, 0, 1]]).value
    for container in (stored_zero, stored_zero.tocsr(), scipy.sparse.csr_matrix(stored_zero)):
        assert program.log_prob(container).value == pytest.approx(expected)


def test_labels_keep_their_order_and_frames_are_matched_by_name():
    program = pgmbm.compile(Model.from_terms({("x10",): 20, ("x2",): -20, ("x1",): -20}))
    assert program.sample(1, rng=0).tolist() == [[1, 0, 0]]
    frame = pd.DataFrame({"x1": [0], "x10": [1], "x2": [0]})
    assert program.log_likelihood(frame).value == pytest.approx(0, abs=1e-6)


def test_narrow_integers_do_not_overflow():
    program = pgmbm.compile(Model.from_terms({("x", "y"): 0.0}))
    assert program.moments(np.ones((300, 2), np.uint8)).value["x", "y"] == pytest.approx(1)


def test_a_density_falls_with_the_scale_of_its_data():
    rows = np.random.default_rng(0).normal(size=(50, 3))
    small, large = (
        pgmbm.compile(pgmbm.grbm(3, 2, sigma="data", data=rows * scale, rng=0))
        .log_likelihood(rows * scale)
        .value
        for scale in (1, 10)
    )
    assert small - large == pytest.approx(3 * np.log(10))


def test_reconstruction_is_the_mean_given_the_hidden_means():
    model, rows = pgmbm.grbm(3, 2, sigma=2.0, rng=0, scale=1), np.array([[0.5, -1, 2]])
    weights = model.factors(2)[1].reshape(3, 2)
    expected = 4 * (1 / (1 + np.exp(-rows @ weights))) @ weights.T
    assert pgmbm.compile(model).reconstruct(rows) == pytest.approx(expected, abs=1e-5)


def test_sampled_features_say_that_they_are_sampled():
    program, row = pgmbm.compile(mixed(), budget=pgmbm.Budget(seconds=1e-9)), [[1, 0, 2, 0.3]]
    with pytest.warns(PgmbmWarning, match="sampled"):
        found = program.transform(row, rng=0)
    assert found == pytest.approx(pgmbm.compile(mixed()).transform(row), abs=0.04)


def test_a_decimated_model_warns_at_another_temperature():
    model = Model.from_terms({("a", "b"): 1, ("b", "c"): 1}, unit_type="spin")
    right, wrong = (pgmbm.compile(model, [passes.Decimate(["b"], temperature=t)]) for t in (2, 1))
    assert right.log_partition(temperature=2).value == pytest.approx(2.319671)
    with pytest.warns(PgmbmWarning, match="decimated at temperature 1"):
        assert wrong.log_partition(temperature=2).value == pytest.approx(2.118007)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.log_prob([[0, 1]]), "spin is -1 or"),
        (lambda p: p.log_prob([[0.5, 1]]), "found 0.5"),
        (lambda p: p.log_prob(pd.DataFrame({"a": [1], "c": [1]})), "no column named 'b'"),
        (lambda p: p.marginals({"c": 1}), "unknown unit 'c'"),
        (lambda p: p.marginals(method="ais"), "unknown method"),
        (lambda p: p.marginals(chain=3), "did you mean 'chains'"),
        (lambda p: p.log_partition(temperature=0), "temperature must"),
        (lambda p: p.sample(-1), "number of samples"),
        (lambda p: p.sample(1, rng="x"), "seed"),
        (lambda p: p.anneal(read=1), "did you mean 'reads'"),
        (lambda p: pgmbm.compile(p.model, backend="fortran"), "unknown backend"),
        (lambda p: spins({("a",): sympy.Symbol("J")}).log_partition(), "unbound symbols"),
    ],
)
def test_mistakes_name_their_cause(call, message):
    with pytest.raises(PgmbmError, match=message):
        call(spins({("a", "b"): 1.0}))


def test_every_public_name_resolves_and_importing_loads_nothing_heavy():
    assert all(getattr(pgmbm, name) for name in pgmbm.__all__)
    script = (
        "import sys, pgmbm.cli; before = set(sys.modules); import pgmbm;"
        "pgmbm.compile(pgmbm.Model.from_terms({('a', 'b'): 1.0})).log_partition();"
        "print('numpy' in before, {'numba', 'sympy', 'sklearn', 'igraph'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False set()\n"


def test_a_symbolic_temperature_is_bound_with_the_weights():
    model = Model.from_terms({("a", "b"): 1, ("b", "c"): -1, ("a", "c"): 1}, unit_type="spin")
    smaller = passes.Decimate(["b"], temperature="1/(3*beta)").apply(model)
    for beta in (0.7, 700):
        at = {"temperature": 1 / (3 * beta)}
        found = pgmbm.compile(smaller.substitute({"beta": beta})).log_partition(**at)
        assert found.value == pytest.approx(pgmbm.compile(model).log_partition(**at).value)
    with pytest.raises(PgmbmError, match="temperature"):
        smaller.substitute({"beta": -1})
