import itertools
import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmbm import Model, State, Unit
from pgmbm.ir.errors import BudgetError, InvalidValueError, PgmbmWarning
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import assemble
from pgmbm.ir.reference import enumerate_states
from pgmbm.ir.units import Group, Units
from pgmbm.passes.base import Preserves
from pgmbm.passes.decimation import Decimate, is_decimatable, maximise_low_degree
from pgmbm.passes.decimation.order import plan_rounds
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction
from tests.strategies import DISCRETE, models, random_states, seeds

discrete_models = models(types=DISCRETE, hard_zeros=True, max_units=7)
temperatures = st.sampled_from([1.0, 0.4, 2.5])


def some_labels(data, model):
    return data.draw(st.lists(st.sampled_from(model.labels), min_size=1, unique=True))


def spins(terms):
    return Model.from_terms(terms, unit_type="spin")


def star(weights, bias=None):
    return spins({("s", i): w for i, w in enumerate(weights)} | ({"s": bias} if bias else {}))


def on_graph(graph, bias=0.0, unit_type="spin"):
    graph = nx.convert_node_labels_to_integers(graph)
    weights = np.random.default_rng(0).uniform(-1, 1, graph.number_of_edges())
    terms = dict.fromkeys(graph, bias) | dict(zip(graph.edges, weights, strict=True))
    return Model.from_terms(terms, unit_type=unit_type)


def assert_same_marginal(model, reduced, temperature=1.0):
    for state in random_states(reduced, np.random.default_rng(0), 4):
        evidence = dict(zip(reduced.labels, state, strict=True))
        expected = enumerate_states(model, evidence, temperature).log_partition
        assert -reduced.energy(state) / temperature == pytest.approx(expected, abs=1e-9)
    expected = enumerate_states(model, temperature=temperature).log_partition
    found = enumerate_states(reduced, temperature=temperature).log_partition
    assert found == pytest.approx(expected, abs=1e-9)


def assert_same_minima(model, rewrite):
    states = random_states(rewrite.model, np.random.default_rng(0), 4)
    for state, lifted in zip(states, rewrite.lift(states), strict=True):
        evidence = dict(zip(rewrite.model.labels, state, strict=True))
        lowest = model.energy(enumerate_states(model, evidence).states).min()
        assert rewrite.model.energy(state) == pytest.approx(lowest, abs=1e-9)
        assert model.energy(lifted) == pytest.approx(lowest, abs=1e-9)


@given(discrete_models, st.data(), temperatures, st.booleans())
def test_log_z_and_the_remaining_marginal_are_kept(model, data, temperature, tables):
    removed = some_labels(data, model)
    reduced = Decimate(removed, temperature=temperature, tables=tables).apply(model)
    assert reduced.labels == tuple(label for label in model.labels if label not in removed)
    assert reduced.notes.decimated_at == temperature
    assert_same_marginal(model, reduced, temperature)


@given(discrete_models, st.data())
def test_the_order_does_not_matter(model, data):
    removed = some_labels(data, model)
    stepwise = model
    for label in removed:
        stepwise = Decimate([label]).apply(stepwise)
    at_once = Decimate(removed).apply(model)
    states = enumerate_states(at_once).states
    assert stepwise.energy(states) == pytest.approx(at_once.energy(states), abs=1e-9)


@given(
    models(types=("gaussian", "spin", "gaussian", "binary", "categorical")), st.data(), temperatures
)
def test_models_with_gaussians_are_reduced_exactly_or_refused(model, data, temperature):
    removed = some_labels(data, model)
    try:
        reduced = Decimate(removed, temperature=temperature).apply(model)
    except NotDecimatableError:
        assert any(model.units[u].type == "gaussian" for u in model.labels if u not in removed)
    else:
        assert_same_marginal(model, reduced, temperature)
        assert_same_minima(model, Decimate(removed, maximize=True).rewrite(model))


def test_inputs_and_one_state_units_may_be_neighbours():
    units = {"i": Unit(role="input"), "c": Unit("categorical", states=1), "x": Unit("gaussian")}
    terms = {("i", "b", State("c", 0)): 0.7, ("x", "i"): 0.4, ("x", State("c", 0)): -1.0}
    model = Model.from_terms(terms, units=units)
    for removed in (["x", "b"], ["x", "c"], ["x", "b", "c"]):
        assert_same_marginal(model, Decimate(removed).apply(model))


@given(discrete_models, st.data())
def test_maximising_keeps_minima_and_lifts_to_them(model, data):
    step = Decimate(some_labels(data, model), maximize=True)
    rewrite = step.rewrite(model)
    assert (step.preserves, rewrite.model.notes.decimated_at) == (Preserves.MINIMA, None)
    assert_same_minima(model, rewrite)


@given(models(hard_zeros=True, max_units=8, max_order=3))
def test_low_degree_units_go_without_changing_minima_or_raising_the_order(model):
    rewrite = maximise_low_degree(model)
    assert_same_minima(model, rewrite)
    orders = [[g.order for g in m.factor_groups] for m in (model, rewrite.model)]
    assert max(orders[1], default=1) <= max(orders[0], default=1)


def test_low_degree_takes_trees_and_stars_but_not_a_torus():
    tree = on_graph(nx.random_labeled_tree(2000, seed=0))
    rewrite = maximise_low_degree(tree)
    assert rewrite.model.n_units == 0
    lowest = -np.abs(tree.factors(2)[1]).sum()
    assert tree.energy(rewrite.lift(np.empty((3, 0)))) == pytest.approx([lowest] * 3)
    cubic = on_graph(nx.random_regular_graph(3, 200, seed=0))
    smaller = maximise_low_degree(cubic).model
    assert smaller.n_units < 150
    assert smaller.n_weights <= cubic.n_weights
    for model in (
        on_graph(nx.grid_2d_graph(5, 5, periodic=True)),
        on_graph(nx.petersen_graph(), bias=0.1),
    ):
        assert maximise_low_degree(model).model is model


@given(models(types=DISCRETE, hard_zeros=True, max_units=4), st.data(), seeds)
def test_lifting_draws_from_the_conditional(model, data, seed):
    rewrite = Decimate(some_labels(data, model), temperature=0.7).rewrite(model)
    small = enumerate_states(rewrite.model)
    given_state = small.states[small.log_weights.argmax()]
    exact = enumerate_states(model, dict(zip(rewrite.model.labels, given_state, strict=True)), 0.7)
    lifted = rewrite.lift(np.tile(given_state, (20_000, 1)), seed)
    found = (lifted[:, None] == exact.states).all(axis=2).mean(axis=0)
    assert found == pytest.approx(exact.probabilities, abs=0.025)  # seven standard errors
    assert not found[exact.probabilities == 0].any()


def test_lifting_a_maximised_unit_takes_each_of_its_best_states_and_no_other():
    units = {"c": Unit("categorical", states=4), "x": Unit()}
    table = [[0.1 + 0.2, 1], [0.3, 0], [0.3 - 1e-9, -np.inf], [0.3, 0]]
    model = Model.from_terms({}, units=units, tables={("c", "x"): table})
    lifted = Decimate("c", maximize=True).rewrite(model).lift([[0], [1]] * 100, rng=0)
    assert set(map(tuple, lifted.tolist())) == {(0, 0), (1, 0), (3, 0), (0, 1)}


@pytest.mark.parametrize("gated", [{}, {("x", "y", "s"): 0.3}])
def test_lifted_gaussians_have_the_conditional_mean_and_covariance(gated):
    units = {"x": Unit("gaussian", sigma=0.8), "y": Unit("gaussian"), "s": Unit("spin")}
    model = Model.from_terms({("x", "y"): 0.6, ("x", "s"): 0.5, "y": -0.3} | gated, units=units)
    exact = enumerate_states(model, {"s": -1}, temperature=0.5)
    lifted = Decimate(["x", "y"], temperature=0.5).rewrite(model).lift(np.full((100_000, 1), -1), 0)
    assert lifted.mean(axis=0) == pytest.approx(exact.states[0], abs=0.02)
    assert np.cov(lifted[:, :2].T) == pytest.approx(exact.covariances[0], abs=0.02)


def test_a_gaussian_neighbour_gets_a_wider_sigma():
    model = Model.from_terms({("x", "y"): 0.6}, unit_type="gaussian")
    assert Decimate("x").apply(model).units["y"].sigma == pytest.approx(1.25)


def test_star_triangle():
    expected = {(): 1.472023166, (0, 1): -0.088582494, (0, 2): 0.552051534, (1, 2): -0.295538873}
    found = Decimate("s", max_order=2).apply(star([0.7, -0.4, 1.3])).terms()
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_biased_star_needs_third_order():
    model = star([0.7, -0.4, 1.3], bias=0.3)
    terms = Decimate("s").apply(model).terms()
    assert (terms[0, 1, 2], terms[()]) == pytest.approx((0.037120229, 1.489577779), abs=1e-9)
    with pytest.raises(InvalidValueError, match=r"'s' within max_order=2.*order 3"):
        Decimate("s", max_order=2).apply(model)


def test_no_constant_is_lost_and_no_odd_term_appears():
    expected = {(): 1.769047, (0, 1, 2, 3): -0.249103}
    expected |= dict.fromkeys(itertools.combinations(range(4), 2), 0.413399)
    assert Decimate("s").apply(star([1] * 4)).terms() == pytest.approx(expected, abs=1e-6)
    grid = Decimate(list(range(8, 56))).apply(on_graph(nx.grid_2d_graph(16, 4)))
    assert all(len(scope) % 2 == 0 for scope, weight in grid.terms().items() if weight)
    assert set(Decimate("s").apply(spins({("s", "a", "b"): 1, ("s", "c"): 2})).terms()) == {
        (),
        ("a", "b", "c"),
    }


@pytest.mark.parametrize(
    ("model", "log_z"),
    [
        (spins({("a", "b"): 800}), 800.693147),
        (spins({(i, i + 1): 1 for i in range(199)}), 224.951821),
        (star([0.1] * 100), 70.507034),
        (Model.from_terms({}, tables={("x", "y"): [[-np.inf, 0], [0, 0]]}), math.log(3)),
    ],
)
def test_removing_everything_leaves_log_z(model, log_z):
    assert Decimate("visible").apply(model).offset == pytest.approx(log_z, abs=1e-6)


def test_a_long_chain_goes_in_few_rounds():
    n = 20_000
    links = Factors.of(np.column_stack([np.arange(n - 1), np.arange(1, n)]), 0.5)
    chain = assemble(Units.uniform(Group("s"), Unit("spin"), n), [links])
    assert Decimate("s").apply(chain).offset == pytest.approx(
        n * math.log(2) + (n - 1) * math.log(math.cosh(0.5))
    )
    assert len(list(plan_rounds(Reduction(chain), np.ones(n, bool), None, math.inf))) < 100


def test_another_temperature():
    model = spins({("a", "b"): 1, ("b", "c"): 1})
    for temperature, log_z in (("2", 2.319671), (1, 2.118007)):
        reduced = Decimate("b", temperature=temperature).apply(model)
        found = enumerate_states(reduced, temperature=2).log_partition
        assert found == pytest.approx(log_z, abs=1e-6)
    with pytest.warns(PgmbmWarning, match="decimated at temperature 1"):
        Decimate("a", temperature=2).apply(reduced)


@pytest.mark.parametrize("temperature", [0, -1, "-1", math.inf, "inf", None, "2 +", True])
def test_a_temperature_must_be_positive(temperature):
    with pytest.raises(InvalidValueError):
        Decimate("a", temperature=temperature)


def test_budgets():
    with pytest.raises(BudgetError, match=r"'s'.* 40 neighbours"):
        Decimate("s").apply(star([0.1] * 40))
    with pytest.raises(BudgetError, match="59 neighbours"):
        Decimate("visible").apply(on_graph(nx.complete_graph(60)))
    with pytest.raises(BudgetError, match="tables=True"):
        Decimate("s", max_entries=4000).apply(star([0.1] * 10))
    assert len(Decimate("s", max_entries=4000, tables=True).apply(star([0.1] * 10)).tables) == 1


def test_the_rest_of_the_model_is_left_alone():
    terms = {("a", "b"): 1.0, ("b", "c"): 1.0, ("c", "d"): 0.0, ("a", "d"): 2.0}
    model = Model.from_terms(
        terms, unit_type="spin", tables={("c", "d"): np.eye(2)}, frozen=[("a", "d"), ("a", "b")]
    )
    reduced = Decimate("b").apply(model)
    assert (reduced.terms()["c", "d"], reduced.frozen) == (0, [("a", "d")])
    assert np.array_equal(reduced.tables["c", "d"], np.eye(2))
    assert Decimate([]).apply(model) == model


def test_hard_zeros_stay_exact():
    equal = [[0, -np.inf], [-np.inf, 0]]
    model = Model.from_terms({}, tables={("a", "b"): equal, ("b", "c"): equal})
    rewrite = Decimate("b").rewrite(model)
    assert np.array_equal(rewrite.model.tables["a", "c"], equal)
    assert rewrite.lift([1, 1]).tolist() == [1, 1, 1]
    with pytest.raises(InvalidValueError, match="cannot lift row 1"):
        rewrite.lift([[0, 0], [0, 1]])
    clash = Model.from_terms({}, tables={("a", "b"): equal, "a": equal[0], "b": equal[1]})
    with pytest.raises(InvalidValueError, match="Z = 0"):
        Decimate("visible").apply(clash)


@pytest.mark.parametrize(
    ("terms", "removed", "reason"),
    [
        ({("i", "b"): 1}, "i", "an input is always given"),
        ({("x", "b"): 1}, "b", "Gaussian unit 'x'"),
        ({("x", "z"): 1}, "x", "square of the input 'z'"),
        ({("x", "y", "b"): 0.5}, "x", "variance of 'y'"),
        ({("x", "y", State("c", 1)): 0.5}, "x", "variance of 'y'"),
        ({("x", "y", "s"): 0.2, ("x", "y"): 0.2}, "x", "variance of 'y'"),
    ],
)
def test_what_leaves_the_ir_is_refused_with_the_reason(terms, removed, reason):
    units = {"i": Unit(role="input"), "z": Unit("gaussian", role="input"), "s": Unit("spin")}
    units |= {"x": Unit("gaussian"), "y": Unit("gaussian"), "c": Unit("categorical", states=3)}
    model = Model.from_terms(terms, units=units)
    with pytest.raises(InvalidValueError, match=reason):
        Decimate(removed).apply(model)
    assert not is_decimatable(model, removed)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (on_graph(nx.complete_graph(4)), True),
        (on_graph(nx.complete_graph(4), bias=0.2), False),
        (on_graph(nx.complete_graph(4), unit_type="binary"), False),
        (on_graph(nx.complete_graph(5)), False),
        (on_graph(nx.complete_bipartite_graph(3, 4)), True),
        (on_graph(nx.hypercube_graph(3)), True),
        (on_graph(nx.grid_2d_graph(3, 5)), True),
        (on_graph(nx.grid_2d_graph(4, 4)), False),
        (on_graph(nx.ladder_graph(6), bias=0.2), True),
        (spins({("a", "b", "c"): 1}), False),
    ],
)
def test_standard_decimation(model, expected):
    assert is_decimatable(model) == expected
    standard = Decimate("visible", max_order=2)
    if expected:
        assert standard.apply(model).offset == pytest.approx(enumerate_states(model).log_partition)
    else:
        with pytest.raises(NotDecimatableError):
            standard.apply(model)


@given(models(types=("spin",), max_order=2, tables=False, min_units=4), st.data(), st.booleans())
def test_the_standard_mode_leaves_nothing_above_pairs(model, data, tables):
    removed = some_labels(data, model)
    if is_decimatable(model, removed):
        reduced = Decimate(removed, max_order=2, tables=tables).apply(model)
        assert all(group.order <= 2 for group in reduced.factor_groups)
        assert_same_marginal(model, reduced)
