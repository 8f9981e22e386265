"""Setting isolated units apart changes no answer."""

import numpy as np
import pytest
from scipy import sparse, special

import pgmbm
from pgmbm.ir import isolated as module
from pgmbm.ir.factors import Factors
from pgmbm.ir.isolated import isolated
from pgmbm.ir.model import assemble
from pgmbm.ir.units import Group, Unit, Units

CORE = pgmbm.Model.from_terms(
    {("a", "h"): 1.5, ("g", "h"): -0.5, "a": 0.3, "h": -1.0, (): 0.7},
    tables={("a", "c"): [[0, 1, -1], [2, 0, 0]]},
    units={
        "a": Unit(),
        "c": Unit("categorical", states=3),
        "g": Unit("gaussian", sigma=2),
        "h": Unit(role="hidden"),
    },
)


def with_isolated(model, count):
    """They come first, so that every other unit and slot moves."""
    units = Units.concatenate([Units.uniform(Group("w"), Unit(), count), model.units])
    biases = Factors.of(np.arange(count)[:, None], np.random.default_rng(0).normal(-1, 1, count))
    products, tables = (
        [group.with_index(group.index + count) for group in groups]
        for groups in (model.products.values(), model.table_groups)
    )
    return assemble(units, [biases, *products], tables, model.offset)


MODEL = with_isolated(CORE, 6)


def rows_of(count):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random((count, 8)) < 0.3, rng.normal(size=count)])
    return np.where(rng.random(rows.shape) < 0.1, np.nan, rows)


@pytest.fixture
def few_suffice(monkeypatch):
    monkeypatch.setattr(module, "FEWEST", 2)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    "ask",
    [
        lambda program, rows: program.log_prob(rows, temperature=2),
        lambda program, rows: program.log_prob(rows).lower,
        lambda program, rows: program.log_prob(rows).diagnostics["log_z"],
        lambda program, rows: program.free_energy(rows),
        lambda program, rows: program.transform(rows),
        lambda program, rows: program.log_partition({"w[1]": 1, "w[4]": 0, "c": 2}),
    ],
)
def test_answers_are_those_of_the_whole_model(ask, container, request):
    program, rows = pgmbm.compile(MODEL, backend="scipy"), container(rows_of(12))
    assert isolated(MODEL) is None
    expected = np.asarray(ask(program, rows))
    request.getfixturevalue("few_suffice")
    assert isolated(MODEL).core == CORE
    assert np.asarray(ask(program, rows)) == pytest.approx(expected)


@pytest.mark.usefixtures("few_suffice")
def test_draws_keep_the_evidence_and_have_the_right_means():
    program, given = pgmbm.compile(MODEL, backend="scipy"), {"w[1]": 1, "c": 2}
    drawn = program.sample(4000, given, hidden=True, rng=0)
    rates = special.expit(MODEL.factors(1)[1][:6])
    rates[1] = 1
    assert (drawn[:, 7] == 2).all()
    assert drawn[:, :6].mean(axis=0) == pytest.approx(rates, abs=0.04)
    assert drawn[:, 9].mean() == pytest.approx(program.marginals(given).value["h"][1], abs=0.04)


@pytest.mark.usefixtures("few_suffice")
def test_the_core_and_the_rest_make_the_model_again():
    assert (alone := isolated(MODEL)).joined(alone.core) == MODEL
    assert isolated(MODEL.with_factors([[0, 1]], [0.5])) is None


@pytest.mark.usefixtures("few_suffice")
def test_fitted_rates_keep_the_number_of_ones_and_rule_nothing_out():
    model = with_isolated(CORE, 500)
    rows = np.random.default_rng(0).random((50, 503)) < 0.01
    rows[:, 0] = True
    rates = special.expit(isolated(model).fitted(rows, np.ones(50)).biases)
    assert rates.sum() == pytest.approx(rows[:, :500].sum() / 50, rel=0.01)
    assert 0 < rates.min() < rates.max() == rates[0] < 1
