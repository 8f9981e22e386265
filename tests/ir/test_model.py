import math

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import sympy
from hypothesis import given

from pgmbm import Model, PgmbmError, State, Unit
from pgmbm.ir import reference
from pgmbm.ir.condition import at_temperature, condition
from pgmbm.ir.factors import is_ordered
from pgmbm.ir.parameters import mean_statistics, parameters, with_parameters
from pgmbm.ir.verify import verify
from tests.strategies import models, random_states, seeds

ALL_ROLES = ("visible", "hidden", "input")


def log_z(model):
    return reference.enumerate_states(model).log_partition


@given(models(roles=ALL_ROLES, hard_zeros=True), seeds)
def test_energy_equals_the_term_by_term_sum(model, seed):
    states = random_states(model, np.random.default_rng(seed))
    assert model.energy(states) == pytest.approx(reference.energy(model, states))


@given(models(hard_zeros=True))
def test_terms_units_and_tables_rebuild_the_model(model):
    assert Model.from_terms(model.terms(), units=model.units, tables=model.tables) == model
    assert Model.from_terms(model.terms(), units=dict(model.units), tables=model.tables) == model


@given(models(), seeds)
def test_energy_ignores_labels_and_the_order_of_units_terms_and_scopes(model, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(model.n_units)
    names = {label: (i, "x") for i, label in enumerate(model.labels)}

    def rename(scope):
        return tuple(
            State(names[m.unit], m.state) if isinstance(m, State) else names[m] for m in scope[::-1]
        )

    shuffled = Model.from_terms(
        {rename(scope): weight for scope, weight in reversed(model.terms().items())},
        units={names[model.labels[i]]: model.units[model.labels[i]] for i in order},
        tables={rename(scope): table.T for scope, table in model.tables.items()},
    )
    states = random_states(model, rng)
    assert shuffled.energy(states[:, order]) == pytest.approx(model.energy(states))


@given(models(), seeds)
def test_a_gauge_flip_keeps_energies_and_log_z(model, seed):
    rng = np.random.default_rng(seed)
    flipped = {
        label
        for label, unit in model.units.items()
        if unit.type in ("spin", "gaussian") and rng.random() < 0.6
    }
    gauged = Model.from_terms(
        {s: w * (-1) ** len(flipped & set(s)) for s, w in model.terms().items()},
        units=model.units,
        tables={
            scope: np.flip(table, [axis for axis, label in enumerate(scope) if label in flipped])
            for scope, table in model.tables.items()
        },
    )
    signs = np.array([-1 if label in flipped else 1 for label in model.labels])
    states = random_states(model, rng)
    assert gauged.energy(states * signs) == pytest.approx(model.energy(states))
    assert log_z(gauged) == pytest.approx(log_z(model))


@given(models(), seeds)
def test_conditioning_keeps_the_energy(model, seed):
    rng = np.random.default_rng(seed)
    states = random_states(model, rng)
    is_fixed = rng.random(model.n_units) < 0.5
    states[:, is_fixed] = states[0, is_fixed]
    reduced = condition(model, np.flatnonzero(is_fixed), states[0, is_fixed])
    assert reduced.energy(states[:, ~is_fixed]) == pytest.approx(model.energy(states))


@given(models(), seeds)
def test_temperature_divides_the_energy(model, seed):
    states = random_states(model, np.random.default_rng(seed))
    assert at_temperature(model, 2.5).energy(states) == pytest.approx(model.energy(states) / 2.5)


@given(models(), seeds)
def test_energy_is_linear_in_the_parameters(model, seed):
    states = random_states(model, np.random.default_rng(seed))
    score = model.offset + parameters(model) @ mean_statistics(model, states)
    assert -score == pytest.approx(model.energy(states).mean())
    assert with_parameters(model, parameters(model)) == model


@given(models(max_units=4))
def test_reference_moments_are_the_gradient_of_its_log_z(model):
    theta = parameters(model)
    gradient = [
        (log_z(with_parameters(model, theta + d)) - log_z(with_parameters(model, theta - d))) / 2e-6
        for d in np.eye(len(theta)) * 1e-6
    ]
    assert reference.enumerate_states(model).moments() == pytest.approx(gradient, abs=1e-5)


def test_reference_integrates_gaussians_as_quadrature_does():
    model = Model.from_terms(
        {("x", "y", "s"): 0.4, ("x",): 0.3, ("y", "s"): -0.5},
        units={"x": Unit("gaussian", sigma=0.8), "y": Unit("gaussian"), "s": Unit("spin")},
    )
    axis = np.linspace(-14, 14, 281)
    grid = np.stack(np.meshgrid(axis, axis, [-1, 1]), axis=-1)
    density = np.exp(-model.energy(grid.reshape(-1, 3)) / 1.5).reshape(grid.shape[:-1]).sum(axis=2)
    z = scipy.integrate.trapezoid(scipy.integrate.trapezoid(density, axis), axis)
    found = reference.enumerate_states(model, temperature=1.5).log_partition
    assert found == pytest.approx(math.log(z))


@pytest.mark.parametrize(("unit_type", "expected"), [("spin", 1.820075), ("binary", 1.743668)])
def test_a_repeated_unit_simplifies(unit_type, expected):
    model = Model.from_terms({("a", "a", "b"): 1.0}, unit_type=unit_type)
    assert log_z(model) == pytest.approx(expected)


def test_reordered_scopes_add_up():
    model = Model.from_terms({("a", "b"): 0.5, ("b", "a"): 0.25}, unit_type="spin")
    assert model.terms() == {("a", "b"): 0.75}
    assert reference.enumerate_states(model).moments() == pytest.approx([0.635149])


def test_powers_of_spins_and_clashing_states_simplify():
    model = Model.from_terms(
        {("s",) * 4: 2.0, ("s",) * 3: 1.0, (State("c", 0), State("c", 1)): 5.0},
        units={"s": Unit("spin"), "c": Unit("categorical", states=2)},
    )
    assert model.terms() == {(): 2.0, ("s",): 1.0}


def test_counts_and_label_order():
    model = Model.from_terms(
        {("x10", "h"): 0.0, ("x2",): 1.0},
        units={"h": Unit(role="hidden")},
        tables={("x2", "x10"): [[0, 1], [2, 3]]},
    )
    assert model.labels == ("h", "x10", "x2")
    assert (model.observed_labels, model.hidden_labels) == (("x10", "x2"), ("h",))
    assert (model.n_units, model.n_weights, model.n_parameters) == (3, 5, 6)
    assert model.tables["x10", "x2"].tolist() == [[0, 2], [1, 3]]


def test_with_factors_replaces_one_order_and_keeps_what_was_frozen():
    terms = {("a",): 1.0, ("a", "b"): 2.0, ("b", "c"): 3.0}
    model = Model.from_terms(terms, frozen=[("b", "a")])
    changed = model.with_factors([[1, 0], [0, 2]], [5.0, 6.0])
    assert changed.terms() == {("a",): 1.0, ("a", "b"): 5.0, ("a", "c"): 6.0}
    assert changed.frozen == [("a", "b")]
    assert model.terms() == terms


def test_a_model_shares_no_writable_array():
    weights = np.array([1.0])
    model = Model.from_terms({("a", "b"): 0.0}).with_factors([[0, 1]], weights)
    weights[0] = 9
    assert model.terms() == {("a", "b"): 1.0}
    with pytest.raises(ValueError, match="read-only"):
        model.factors(2)[1][0] = 9


def test_states_are_matched_by_name():
    model = Model.from_terms({("a",): 1.0, ("b",): 10.0})
    assert model.energy(pd.DataFrame({"b": [1], "a": [0]})).tolist() == [-10]
    assert model.energy({"b": 0, "a": 1}) == -1


def test_symbols_are_bound_by_name():
    model = Model.from_terms({("a", "b"): 2 * sympy.Symbol("E"), (): sympy.Symbol("I")})
    assert model.symbols == ["E", "I"]
    with pytest.raises(PgmbmError, match="unbound symbols"):
        model.energy([1, 1])
    assert model.substitute({"E": 1.5, "I": 1}).energy([1, 1]) == -4


def gaussian_pairs(weight):
    return Model.from_terms({("a", "c"): weight, ("b", "d"): weight}, unit_type="gaussian")


def test_gaussians_must_be_normalisable():
    assert log_z(gaussian_pairs(0.5)) == pytest.approx(3.963436)
    with pytest.raises(PgmbmError, match="not positive definite"):
        gaussian_pairs(1.5)
    with pytest.raises(PgmbmError, match="more than two Gaussian"):
        Model.from_terms({("a", "b", "c"): 0.0}, unit_type="gaussian")


def test_gated_couplings_are_checked_in_every_state():
    units = {"x": Unit("gaussian"), "y": Unit("gaussian"), "g": Unit("binary")}
    Model.from_terms({("x", "y"): 0.8, ("x", "y", "g"): -1.6}, units=units)
    with pytest.raises(PgmbmError, match="not positive definite"):
        Model.from_terms({("x", "y"): 0.8, ("x", "y", "g"): 0.3}, units=units)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"terms": {("a",): math.nan}}, "weight of"),
        ({"terms": {("a",): "big"}}, "real number"),
        ({"terms": {(1.5,): 1.0}}, "a label is"),
        ({"terms": {}, "unit_type": "spn"}, "did you mean 'spin'"),
        ({"terms": {("x", "x"): 1.0}, "unit_type": "gaussian"}, "appears twice"),
        ({"terms": {("c",): 1.0}, "units": {"c": Unit("categorical", states=3)}}, "State"),
        ({"terms": {(State("a", 1),): 1.0}}, "not categorical"),
        ({"terms": {}, "tables": {("a", "b"): [1, 2]}}, r"expected \(2, 2\)"),
        ({"terms": {}, "tables": {("a",): [-math.inf] * 2}}, "forbids every state"),
        ({"terms": {}, "tables": {("a",): [0, 1]}, "unit_type": "gaussian"}, "Gaussian"),
        ({"terms": {}, "frozen": [("a",)]}, "no term or table"),
    ],
)
def test_bad_models_are_refused_with_the_cause(arguments, message):
    with pytest.raises(PgmbmError, match=message) as error:
        Model.from_terms(**arguments)
    assert isinstance(error.value, ValueError)


def test_the_verifier_catches_a_hand_made_fault():
    model = Model.from_terms({("a", "b"): 1.0, ("b", "c"): 1.0})
    unsorted = model.products[2].take(np.array([1, 0]))
    with pytest.raises(PgmbmError, match="not sorted"):
        verify(Model(model.units, 0.0, {2: unsorted}, ()))


def test_the_printer_shows_units_and_factors():
    model = Model.from_terms(
        {(State("c", 2), "h"): -0.5},
        units={"c": Unit("categorical", states=3), "h": Unit(role="hidden")},
        frozen=[(State("c", 2), "h")],
    )
    assert str(model).splitlines() == [
        "model: 2 units, 1 weights",
        "  1 visible categorical(3): c",
        "  1 hidden binary: h",
        "  offset 0",
        "  products of order 2: 1",
        "    c=2 h: -0.5 (frozen)",
    ]


@pytest.mark.parametrize("place", [0, 2**15 - 1, 2**15, 69_998])
def test_disorder_is_seen_anywhere_in_a_long_index(place):
    index = np.column_stack(np.divmod(np.arange(70_000), 300))
    assert is_ordered(index)
    index[place] = index[place + 1]
    assert not is_ordered(index)
