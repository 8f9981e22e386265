import dataclasses
import itertools
import typing

import igraph
import networkx as nx
import numpy as np
import pydantic
import pytest
import sympy
from hypothesis import given, reject
from hypothesis import strategies as st

from pgmbm import Constraint, Model, PgmbmError, PgmbmWarning, State, Unit, compile, passes
from pgmbm.ir import reference
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.model import Notes
from pgmbm.ir.units import Role
from pgmbm.ir.verify import verify
from pgmbm.machines import rbm
from pgmbm.passes import Preserves, registry
from pgmbm.passes.registry import PASSES, run_passes
from tests.strategies import DISCRETE, all_states, models, random_states, seeds

ONLY_HIDDEN = Model.from_terms({"top": 1.0}, units={"top": Unit(role="hidden")})
#: For each built-in pass, its options given two disjoint lists of labels.
OPTIONS = {
    "dense": lambda a, b: {"between": (a, a + b)},
    "xbm": lambda a, b: {"between": (a, b), "min_degree": 6},
    "fixprob": lambda a, b: {"between": (a, b), "probability": 0.5},
    "neighborhoods": lambda a, b: {"between": (a, b), "n_links": 2},
    "receptive_fields": lambda a, b: {"between": (a, b), "shape": [len(a)], "link_radius": 1},
    "tie_translations": lambda a, b: {"shape": [len(a + b)]},
    "graph": lambda a, b: {"edges": list(zip(a, b, strict=False))},
    "all_factors": lambda a, b: {"order": 2},
    "tractable": lambda a, b: {"width": 3},
    "tie_ordered": lambda a, b: {"units": a, "knots": 2},
    "regressions": lambda a, b: {"rounds": 1},
    "codebook": lambda a, b: {"units": a},
    "stack": lambda a, b: {"upper": ONLY_HIDDEN, "on": []},
    "prune": lambda a, b: {"fraction": 0.5},
    "prune_by_effect": lambda a, b: {"n_weights": len(a)},
    "zero_sum": lambda a, b: {},
    "to_spin": lambda a, b: {},
    "to_binary": lambda a, b: {},
    "to_tables": lambda a, b: {},
    "to_products": lambda a, b: {},
    "decimate": lambda a, b: {"units": a},
    **dict.fromkeys(["to_one_hot", "to_pairs", "to_penalties", "to_qubo"], lambda a, b: {}),
}
#: These need the first list to be visible; the second is made hidden.
READ_DATA = {"neighborhoods", "tractable"}
BUILT_IN = [name for name, cls in PASSES.items() if cls.__module__.startswith("pgmbm.")]


def recoded(states, old, new):
    states = states.copy()
    for column, before, after in zip(states.T, old.units.values(), new.units.values(), strict=True):
        if before.type != after.type:
            column[:] = 2 * column - 1 if after.type == "spin" else (column + 1) / 2
    return states


def reduced(model, labels, combine):
    """The log-weight of each discrete state of these units, combined over all the others."""
    found = reference.enumerate_states(model)
    columns = [model.labels.index(u) for u in labels if model.units[u].type != "gaussian"]
    keys = [tuple(row) for row in found.states[:, columns]]
    return [combine(found.log_weights[[k == key for k in keys]]) for key in sorted(set(keys))]


@pytest.mark.parametrize("name", BUILT_IN)
@given(model=models(min_units=2), seed=seeds, data=st.data())
def test_every_pass_keeps_its_promise(name, model, seed, data):
    labels = data.draw(st.permutations(model.labels))
    cut = data.draw(st.integers(1, len(labels) - 1))
    if name in ("tractable", "regressions"):
        model = Model.from_terms(dict.fromkeys(model.labels, 1.0))
    if name == "tie_ordered":
        units = dict.fromkeys(labels, Unit("categorical", states=3))
        terms = {(State(labels[0], s), State(labels[-1], 0)): 1.0 for s in range(3)}
        model = Model.from_terms(terms, units=units)
    if name in ("prune_by_effect", "tie_translations"):
        model = Model.from_terms(dict.fromkeys(itertools.combinations(model.labels, 2), 1.0))
    if name == "codebook":
        model = Model.from_terms(dict.fromkeys(model.labels, 0.0), unit_type="gaussian")
    if name in READ_DATA:
        roles = np.where(np.isin(model.labels, labels[:cut]), Role.VISIBLE, Role.HIDDEN)
        model = dataclasses.replace(model, units=model.units.with_columns(role=roles))
    step = PASSES[name](**OPTIONS[name](labels[:cut], labels[cut:]))
    if step.preserves is Preserves.OPTIMA:
        model = data.draw(models(DISCRETE, max_units=3))
    rows = random_states(model, np.random.default_rng(seed))[:, model.units.observed]
    rows = rows if rows.size else None
    try:
        result = step.apply(model, data=rows, rng=seed)
    except PgmbmError:
        if name == "decimate" and len(model.units.gaussians):
            reject()
        raise
    verify(result)
    assert result == step.apply(model, data=rows, rng=seed)
    if step.preserves is Preserves.DISTRIBUTION:
        states = random_states(model, np.random.default_rng(seed), 64)
        found = reference.energy(result, recoded(states, model, result))
        np.testing.assert_allclose(found, reference.energy(model, states), atol=1e-9)
    elif step.preserves is Preserves.OPTIMA:  # test_hardware.py has the rest
        assert compile(result).map().energy == pytest.approx(compile(model).map().energy)
    elif step.preserves is Preserves.NOTHING:
        before, after = model.terms(), result.terms()
        assert result.units.take(np.arange(model.n_units)) == model.units
        assert all(before[scope] == after[scope] for scope in before.keys() & after.keys())
        removes = "prune" in name or name == "regressions"
        assert before.keys() >= after.keys() if removes else before.keys() <= after.keys()
    else:
        combine = np.logaddexp.reduce if step.preserves is Preserves.MARGINAL else np.max
        expected = reduced(model, result.labels, combine)
        np.testing.assert_allclose(reduced(result, result.labels, combine), expected, atol=1e-8)


# A codebook needs Gaussian units, whose states cannot be listed; test_codebook.py has that case.
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "codebook"])
@pytest.mark.parametrize("unit_type", ["binary", "spin"])
def test_every_pass_keeps_constraints_or_names_one(name, unit_type):
    is_learnt = name in ("tractable", "regressions")
    terms = dict.fromkeys("abcd" if is_learnt else itertools.combinations("abcd", 2), 1.0)
    if name == "tie_ordered":
        terms |= {(State("o", s), "a"): 1.0 for s in range(3)}
    ordered = {"o": Unit("categorical", states=3)} if name == "tie_ordered" else {}
    last = Unit(unit_type, "hidden" if name in READ_DATA else "visible")
    plain = Model.from_terms(terms, unit_type=unit_type, units={"d": last} | ordered)
    hard, soft = Constraint({"a": 2, "c": 1}, at_least=1), Constraint(["b"], equals=1, penalty=3)
    model = plain.with_constraints({"hard": hard, "soft": soft})
    step = PASSES[name](**OPTIONS[name](list(ordered or "abc"), ["d"]))
    rows = random_states(model, np.random.default_rng(0))[:, model.units.observed]
    if name == "decimate":
        with pytest.raises(PgmbmError, match="constraint 'hard'"):
            step.apply(model)
        step = passes.Decimate(["d"])
    result, without = (step.apply(each, data=rows, rng=0) for each in (model, plain))
    if step.preserves is Preserves.OPTIMA:
        assert compile(result).map().energy == pytest.approx(compile(model).map().energy)
        return
    states = all_states(result)
    a, b, c = (states[:, result.labels.index(label)] > 0 for label in "abc")
    cost = np.where(a | (c & (unit_type == "binary")), 0, np.inf) + 3 * ~b * (
        1 + (unit_type == "spin")
    )
    np.testing.assert_allclose(result.energy(states), without.energy(states) + cost)


def test_a_pass_of_one_s_own_cannot_lose_a_constraint():
    class Rebuild:
        def __init__(self, labels):
            self.labels = labels

        def apply(self, model, *, data=None, rng=None):
            return Model.from_terms(dict.fromkeys(self.labels, 1.0))

    model = Model.from_terms({}, constraints={"one": Constraint(["a", "b"], equals=1)})
    assert run_passes(model, [Rebuild("cba")]).energy([[1, 1, 0], [0, 1, 1]]).tolist() == [
        -2,
        np.inf,
    ]
    with pytest.raises(PgmbmError, match="Rebuild cannot keep the constraint 'one'"):
        run_passes(model, [Rebuild("a")])


@pytest.mark.parametrize("name", BUILT_IN)
def test_options_have_a_json_schema(name):
    hints = typing.get_type_hints(PASSES[name])
    for field in dataclasses.fields(PASSES[name]):
        assert isinstance(pydantic.TypeAdapter(hints[field.name]).json_schema(), dict)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (passes.Dense, {"between": "vh"}, "two selections"),
        (passes.Dense, {"scale": -1}, "scale"),
        (passes.XBM, {"gamma": 1}, "above 1"),
        (passes.XBM, {"importance": [1, np.nan]}, "finite"),
        (passes.XBM, {"relabel_last": "no"}, "true or false"),
        (passes.FixProb, {"probability": 1.5}, "at most 1"),
        (passes.FixProb, {"probability": 0.5, "n_weights": 3}, "not both"),
        (passes.Graph, {}, "either edges"),
        (passes.Graph, {"edges": "edges.txt"}, "as path"),
        (passes.Graph, {"edges": ["ab"]}, "edge 0"),
        (passes.AllFactors, {"order": 0}, "order"),
        (passes.Prune, {}, "exactly one"),
        (passes.Prune, {"keep": [0, 2]}, "true and false"),
        (passes.Prune, {"fraction": 0.5, "order": 1}, "from 2"),
    ],
)
def test_bad_options_are_refused_at_once(cls, options, message):
    with pytest.raises(InvalidValueError, match=message):
        cls(**options)


@dataclasses.dataclass(frozen=True)
class Returns:
    result: typing.Any

    def apply(self, model, *, data=None, rng=None):
        return self.result


def test_run_passes_checks_each_pass_and_result():
    model = rbm(2, 2, rng=0)
    for steps, message in [
        ([passes.Dense], r"instance: Dense\(\)"),
        (passes.Dense(), "must be a list"),
        (["dense"], "apply method"),
        ([Returns(None)], "returned NoneType"),
        ([Returns(dataclasses.replace(model, offset=np.nan))], "Returns made an invalid"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            run_passes(model, steps)


def test_passes_share_one_generator():
    steps = [passes.Dense(("a", "b")), passes.Dense(("c", "d"))]
    terms = run_passes(Model.from_terms(dict.fromkeys("abcd", 0)), steps, rng=0).terms()
    assert terms["a", "b"] != terms["c", "d"]


def test_register(monkeypatch):
    monkeypatch.setattr(registry, "PASSES", dict(PASSES))
    passes.register("mine", Returns)
    passes.register("mine", Returns)
    assert registry.PASSES["mine"] is Returns
    with pytest.raises(InvalidValueError, match="taken by Dense"):
        passes.register("dense", Returns)
    with pytest.raises(InvalidValueError, match="dataclass"):
        passes.register("other", Returns(None))


MIXED = {
    "i": Unit(role="input"),
    "j": Unit(role="input"),
    "c": Unit("categorical", states=3),
    "g": Unit("gaussian", sigma=100.0),
    "h": Unit(role="hidden"),
}


def scopes_of(model, order):
    return {scope for scope in model.terms() if len(scope) == order}


@given(*[st.lists(st.sampled_from(list(MIXED)), min_size=1)] * 2)
def test_dense_joins_every_slot_but_no_two_inputs(left, right):
    model = passes.Dense((left, right), scale=0).apply(Model.from_terms({}, units=MIXED))

    def members(label):
        return [State("c", k) for k in range(3)] if label == "c" else [label]

    expected = {
        frozenset(pair)
        for a, b in itertools.product(left, right)
        if a != b and {a, b} != {"i", "j"}
        for pair in itertools.product(members(a), members(b))
    }
    assert set(map(frozenset, scopes_of(model, 2))) == expected
    assert scopes_of(model, 1) == {(m,) for pair in expected for m in pair if m not in ("i", "j")}
    assert not any(model.terms().values())


def test_added_weights_are_scaled_and_old_ones_kept():
    start = Model.from_terms({("g", "h"): 3.0, "h": 2.0}, units=MIXED, frozen=[("g", "h")])
    model = passes.Dense((list(MIXED), list(MIXED)), scale=1).apply(start, rng=0)
    terms = model.terms()
    assert (terms["g", "h"], terms["h",], model.frozen) == (3, 2, [("g", "h")])
    assert 0 < abs(terms["i", "g"]) < 0.05 < np.abs(model.factors(2)[1]).mean()


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_all_factors(order):
    units = {label: Unit(role="input" if label in "bde" else "visible") for label in "abcde"}
    model = passes.AllFactors(order).apply(Model.from_terms({}, units=units), rng=0)
    expected = {s for s in itertools.combinations("abcde", order) if set(s) - set("bde")}
    assert scopes_of(model, order) == expected


def test_exponential_growth_is_refused_before_it_starts():
    wide = Model.from_terms({tuple(range(2000)): 1.0})
    for step in (passes.AllFactors(10), passes.ToSpin(), passes.ToTables()):
        with pytest.raises(BudgetError, match="about 10"):
            step.apply(wide)


@pytest.mark.parametrize(
    "edges",
    [
        [("a", "b", 0.5), ("b", "a", 0.25), ("b", "c"), ("c", "b")],
        nx.Graph([("a", "b", {"weight": 0.75}), ("b", "c")]),
        igraph.Graph(
            [(0, 1), (1, 2)],
            vertex_attrs={"name": ["a", "b", "c"]},
            edge_attrs={"weight": [0.75, None]},
        ),
    ],
)
def test_graph(edges):
    start = Model.from_terms({}, units=dict.fromkeys("cbad", Unit()))
    terms = passes.Graph(edges).apply(start, rng=0).terms()
    assert terms.pop(("b", "a")) == 0.75
    assert 0 < abs(terms.pop(("c", "b"))) < 0.06
    assert terms == {("a",): 0, ("b",): 0, ("c",): 0}


def test_graph_faults():
    start = Model.from_terms({}, units=MIXED)
    for edge, message in [("hh", "itself"), ("hx", "unknown unit"), (("c", "h", 1), "categorical")]:
        with pytest.raises(InvalidValueError, match=message):
            passes.Graph([tuple(edge)]).apply(start)
    with pytest.warns(PgmbmWarning, match="two inputs"):
        assert passes.Graph([("i", "j")]).apply(start).n_weights == 0


PRUNABLE = Model.from_terms(
    {"a": 1e-9, ("a", "b"): 0.01, ("a", "c"): -2, ("b", "c"): 0.5, ("a", "b", "c"): -0.1},
    frozen=[("a", "b")],
)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"threshold": 0.5}, "a ab ac bc"),
        ({"fraction": 2 / 3}, "a ab ac"),
        ({"fraction": 1}, "a ab"),
        ({"n_weights": 3}, "a ab ac bc"),
        ({"n_weights": 3, "order": 2}, "a ab ac abc"),
        ({"n_weights": 9}, "a ab ac bc abc"),
        ({"keep": [False, True, False]}, "a ac abc"),
        ({"keep": [0], "order": 3}, "a ab ac bc"),
    ],
)
def test_prune(options, kept):
    assert list(map("".join, passes.Prune(**options).apply(PRUNABLE).terms())) == kept.split()


def test_prune_by_matrix_whichever_layer_comes_first():
    units = {"h": Unit(role="hidden"), "a": Unit(), "b": Unit(), "k": Unit(role="hidden")}
    full = passes.AllFactors(2).apply(Model.from_terms({}, units=units), rng=0)
    pruned = passes.Prune(keep=[[1, 1], [0, 0]]).apply(full)
    assert scopes_of(full, 2) - scopes_of(pruned, 2) == {("h", "b"), ("b", "k")}


def test_prune_faults():
    for options, message in [
        ({"n_weights": 0}, "1 are frozen"),
        ({"keep": [True]}, "3 factors of order 2"),
        ({"keep": [[True]]}, "3 visible"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            passes.Prune(**options).apply(PRUNABLE)


def test_a_change_of_basis_keeps_log_z():
    spins = Model.from_terms({("a", "b", "c"): 1.0}, unit_type="spin")
    some = passes.ToBinary(["a", "c"]).apply(spins)
    assert [unit.type for unit in some.units.values()] == ["binary", "spin", "binary"]
    for model in (spins, some, passes.ToBinary().apply(spins)):
        assert reference.enumerate_states(model).log_partition == pytest.approx(2.513222, abs=1e-6)


def test_symbolic_weights_stay_exact():
    j = sympy.Symbol("J")
    model = Model.from_terms({("a", "b"): j})
    spins = passes.ToSpin().apply(model)
    assert spins.terms() == {(): j / 4, ("a",): j / 4, ("b",): j / 4, ("a", "b"): j / 4}
    expected = {("a",): 0, ("b",): 0, ("a", "b"): j}
    assert passes.ToBinary().apply(spins).terms() == expected
    assert run_passes(model, [passes.ToTables(), passes.ToProducts()]).terms() == expected


def test_a_frozen_coupling_does_not_freeze_a_free_bias():
    model = Model.from_terms({("a", "b"): 1.0, "a": 0.5}, frozen=[("a", "b")])
    for steps in ([passes.ToSpin()], [passes.ToTables(), passes.ToProducts()]):
        assert run_passes(model, steps).frozen == [("b",), ("a", "b")]


def test_base_rates_follow_the_basis():
    notes = Notes(base_rates=np.array([[0.25, 0.1875], [0.5, 0.25]]))
    model = dataclasses.replace(Model.from_terms({("a", "b"): 1.0}), notes=notes)
    spins = passes.ToSpin("a").apply(model)
    assert spins.notes.base_rates.tolist() == [[-0.5, 0.75], [0.5, 0.25]]
    assert passes.ToBinary().apply(spins).notes.base_rates.tolist() == notes.base_rates.tolist()


@given(models())
def test_conversions_leave_nothing_of_the_old_form(model):
    assert not passes.ToProducts().apply(model).tables
    for scope in filter(None, passes.ToTables().apply(model).terms()):
        assert any(m in model.labels and model.units[m].type == "gaussian" for m in scope)


def test_a_hard_constraint_has_no_products():
    model = Model.from_terms({}, tables={("x", "y"): [[-np.inf, 0], [0, 0]]})
    with pytest.raises(InvalidValueError, match=r"\('x', 'y'\) holds -inf"):
        passes.ToProducts().apply(model)
