"""Linear constraints and named states: their energies, and that nothing loses them."""

import inspect
import pickle

import numpy as np
import pytest
from hypothesis import given, settings

import pgmbm
from pgmbm import BudgetError, Constraint, Model, PgmbmError, State, Unit, sequences
from pgmbm.infer import registry
from pgmbm.infer.method import Question
from pgmbm.interop.dimod import to_bqm, to_polynomial
from pgmbm.io.models.formats import FORMATS
from pgmbm.ir import reference
from pgmbm.ir.condition import at_temperature, condition
from pgmbm.ir.model import tabulated
from pgmbm.train import METHODS
from tests.strategies import all_states, constrained_models

#: The weights favour the one state that is forbidden.
RULED = Model.from_terms(
    {"a": 1.0, "b": 2.0, ("a", "h"): 0.5},
    units={"a": Unit(), "b": Unit(), "h": Unit(role="hidden")},
    constraints={"rule": Constraint(["a", "b"], at_most=1)},
)
AS_TABLE = Model.from_terms(
    RULED.terms(), units=RULED.units, tables={("a", "b"): [[0, 0], [0, -np.inf]]}
)
ROWS = [[0, 1], [1, 0]]


@settings(max_examples=30)
@given(constrained_models(whole=False, hard_zeros=True))
def test_energies_survive_tables_temperature_and_evidence(model):
    states = all_states(model)
    expected = reference.energy(model, states)
    np.testing.assert_allclose(model.energy(states), expected, atol=1e-9)
    np.testing.assert_allclose(tabulated(model).energy(states), expected, atol=1e-9)
    np.testing.assert_allclose(at_temperature(model, 2).energy(states), expected / 2, atol=1e-9)
    if model.n_units > 1:
        value = states[expected.argmin(), :1]
        agrees = states[:, 0] == value
        found = condition(model, np.array([0]), value).energy(states[agrees, 1:])
        np.testing.assert_allclose(found, expected[agrees], atol=1e-9)


@settings(max_examples=20)
@given(model=constrained_models())
def test_a_model_reads_back_whole(model, tmp_path_factory):
    parts = {"units": model.units, "tables": model.tables, "constraints": model.constraints}
    assert Model.from_terms(model.terms(), **parts) == model != model.with_constraints({})
    model.save(path := tmp_path_factory.mktemp("model") / "model.npz")
    assert pgmbm.load(path) == model == pickle.loads(pickle.dumps(model))
    assert "c0: " in str(model)


def test_sums_of_decimals_meet_their_limit_and_large_whole_ones_do_not_pass_it():
    decimals = Constraint({"a": 0.1, "b": 0.2}, equals=0.3)
    large = Constraint({"a": 1e14, "b": 1}, at_most=1e14)
    assert Model.from_terms({}, constraints={0: decimals}).energy([1, 1]) == 0
    assert Model.from_terms({}, constraints={0: large}).energy([1, 1]) == np.inf


def test_states_have_names_wherever_they_have_numbers(tmp_path):
    units = {"light": Unit("categorical", names=["red", "amber", "green"])}
    rule = Constraint({"go": 1, State("light", "green"): -1}, at_most=0)
    model = Model.from_terms(
        {"go": 2, State("light", "amber"): 1}, units=units, constraints={"rule": rule}
    )
    program = pgmbm.compile(model, backend="scipy")
    assert model.named(program.map().state) == {"light": "green", "go": 1}
    assert program.anneal({"light": "red"}, sweeps=2).by_label == {"light": "red", "go": 0}
    assert model.energy({"light": "amber", "go": 0}) == -1
    assert model.constraints == {"rule": rule}
    model.save(tmp_path / "model.npz")
    plain = model.with_constraints({})
    for again in (pgmbm.load(tmp_path / "model.npz"), Model.from_graph(plain.to_networkx())):
        assert again.units["light"] == units["light"]
    with pytest.raises(PgmbmError, match="'green'"):
        program.map({"light": "gren"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constraint("ab", equals=1), "a list of labels"),
        (lambda: Constraint({"a": np.nan}, equals=1), "coefficient of 'a'"),
        (lambda: Constraint(["a"]), "at_least, at_most or both"),
        (lambda: Constraint(["a"], equals=1, at_most=1), "or else equals"),
        (lambda: Constraint(["a"], at_least=2, at_most=1), "no sum"),
        (lambda: Constraint(["a"], equals=1, power=2), "give a penalty"),
        (lambda: Constraint(["a"], equals=1, penalty=0), "penalty"),
        (lambda: RULED.with_constraints({"c": Constraint(["z"], equals=1)}), "'c'.*'z'"),
        (lambda: RULED.with_constraints({"c": Constraint(["a"], equals=2)}), "'c' cannot hold"),
        (lambda: RULED.with_constraints({"c": ["a"]}), "must be a Constraint"),
        (lambda: RULED.with_constraints([Constraint(["a"], equals=1)]), "constraints must"),
        (lambda: pgmbm.compile(RULED).anneal({"a": 1, "b": 1}), "impossible.*'rule'"),
        (lambda: Unit("categorical", names=["x", "x"]), "two states are named 'x'"),
        (lambda: Unit("categorical", states=3, names=["x"]), "3 states were given 1"),
        (lambda: Unit("categorical", states=["x", "y"]), "write names="),
        (lambda: Unit(names=["x", "y"]), "only categorical"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(PgmbmError, match=message):
        make()


def test_a_gaussian_unit_cannot_be_constrained():
    with pytest.raises(PgmbmError, match="'c' holds the Gaussian unit 'x'"):
        Model.from_terms({}, unit_type="gaussian", constraints={"c": Constraint(["x"], equals=1)})


#: The arguments of each of `Program`'s methods, or None for one that refuses any constraint.
QUERIES = {
    **dict.fromkeys(["fit", "moments", "interactions"]),
    **dict.fromkeys(["log_partition", "marginals", "map", "cost", "anneal"], ()),
    **dict.fromkeys(["log_prob", "free_energy", "log_likelihood"], (ROWS,)),
    **dict.fromkeys(["transform", "reconstruct"], (ROWS,)),
    **dict.fromkeys(["predict", "predict_proba"], ([[0], [1]],)),
    **dict.fromkeys(["sample", "trace"], (20,)),
    "impute": ([[1, np.nan]],),
    "decide": ([[1, np.nan]], "b", "zero_one"),
    "thermodynamics": ([1, 2],),
}


def _answer(model, name, **options):
    if name.startswith("predict"):
        units = dict(model.units) | {"a": Unit(role="input")}
        parts = {"tables": model.tables, "constraints": model.constraints}
        model = Model.from_terms(model.terms(), units=units, **parts)
    method = getattr(pgmbm.compile(model, backend="scipy"), name)
    options |= {"rng": 0} if "rng" in inspect.signature(method).parameters else {}
    found = method(*QUERIES[name], **options | ({"sweeps": 5} if name == "anneal" else {}))
    for part in ("best_energy", "states", "entropy", "value"):
        found = getattr(found, part, found)
    return found


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.parametrize("name", [n for n in dir(pgmbm.Program) if n[0] != "_" and n != "model"])
def test_every_query_honours_a_constraint_or_names_it(name):
    if QUERIES[name] is None:
        with pytest.raises(PgmbmError, match="constraint 'rule'"):
            getattr(pgmbm.compile(RULED), name)(*[ROWS] * (name == "fit"))
    else:
        np.testing.assert_equal(_answer(RULED, name), _answer(AS_TABLE, name))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.parametrize("method", registry.METHODS)
def test_every_inference_method_honours_a_constraint(method):
    is_sum, is_mean = (
        q in registry.METHODS[method].answers for q in (Question.LOG_Z, Question.MEANS)
    )
    name = "log_partition" if is_sum else "marginals" if is_mean else "log_prob"
    options = {"method": method} | (
        {"sweeps": 30} if method not in ("exact", "bp", "importance") else {}
    )
    np.testing.assert_equal(*(_answer(each, name, **options) for each in (RULED, AS_TABLE)))


def test_a_constraint_too_wide_for_a_table_is_named():
    model = Model.from_terms({}, constraints={"wide": Constraint(range(40), at_most=3)})
    program = pgmbm.compile(model, backend="scipy")
    for ask in (program.log_partition, program.map, program.anneal, lambda: program.sample(1)):
        with pytest.raises(BudgetError, match=r"'wide' would take 2\^40 entries.*anneal needs"):
            ask()


@pytest.mark.parametrize("method", METHODS)
def test_every_training_method_names_the_constraint(method):
    with pytest.raises(PgmbmError, match="constraint 'rule'"):
        pgmbm.compile(RULED).fit(ROWS, method=method)


@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if each.write])
def test_every_writer_keeps_a_constraint_or_names_it(name, tmp_path):
    if name not in ("npz", "uai"):
        with pytest.raises(PgmbmError, match=r"constraint 'rule'.*ToQubo"):
            RULED.save(tmp_path / "model", name)
        return
    RULED.save(tmp_path / "model", name)
    states = all_states(RULED)
    np.testing.assert_allclose(pgmbm.load(tmp_path / "model").energy(states), RULED.energy(states))


@pytest.mark.parametrize(
    "use",
    [
        Model.to_networkx,
        Model.to_igraph,
        to_bqm,
        to_polynomial,
        sequences.contacts,
        lambda model: pgmbm.fit_mean_field(model, ROWS),
        lambda model: pgmbm.passes.Stack(model).apply(pgmbm.rbm(3, 2)),
    ],
)
def test_what_cannot_keep_a_constraint_names_it(use):
    with pytest.raises(PgmbmError, match="constraint 'rule'"):
        use(RULED)
