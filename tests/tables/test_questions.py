"""Ranges and sets as evidence, predictions of a column, and results as data frames."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm.cli import app
from tests.surveys import survey


@pytest.fixture(scope="module")
def table():
    table = survey(200)[["id", "town", "owner", "agree", "height", "visited"]]
    table["pay"] = np.where(table.height > 170, ">50K", "<=50K")
    table["real"] = np.sin(np.arange(200))
    return table.set_axis(range(1000, 1200))


@pytest.fixture(scope="module")
def program(table):
    model = pgmbm.fit(table, types={"id": "ignore"}, seconds=6).model
    return pgmbm.compile(model, backend="scipy")


@pytest.fixture(scope="module")
def drawn(program):
    return program.sample(40_000, rng=0)


@pytest.fixture
def call(program, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program.model.save("m.npz")
    table.drop(columns="town").to_csv("rows.csv", index=False)
    return lambda line: CliRunner().invoke(app, f"{line} --backend scipy", catch_exceptions=False)


@pytest.mark.parametrize(
    ("evidence", "query"),
    [
        ({"height": ">175.2"}, "height > 175.2"),
        ({"height": "165..166.5"}, "165 <= height <= 166.5"),
        ({"height": ">=160 & <170 & !=165"}, "160 <= height < 170 and height != 165"),
        ({"height": "<170", "owner": False}, "height < 170 and not owner"),
        ({"height": [170, 171.5, 164]}, "height in [170, 171.5, 164]"),
        ({"height": np.array([170, 164])}, "height in [170, 164]"),
        ({"real": "<-0.3"}, "real < -0.3"),
        ({"agree": ">2.5", "town": "!=Zürich"}, "agree > 2.5 and town != 'Zürich'"),
        ({"agree": range(2, 4), "town": "Bern|Zürich"}, "agree in [2, 3] and town != '=Basel'"),
        ({"visited": "<2021-03-10"}, "visited < '2021-03-10'"),
        ({"pay": ">50K"}, "pay == '>50K'"),
        ({"pay": ">50K|<=50K"}, "pay == pay"),
    ],
)
def test_a_condition_gives_what_rejecting_free_draws_gives(program, drawn, evidence, query):
    kept, given = drawn.query(query), program.sample(2000, evidence, rng=1)
    assert len(given.query(query)) == 2000
    share = np.exp(program.log_partition(evidence).value)
    assert len(kept) == pytest.approx(share * len(drawn), abs=5 * len(kept) ** 0.5)
    error = 5 * (1 / len(kept) + 1 / 2000) ** 0.5
    assert given.height.mean() == pytest.approx(kept.height.mean(), abs=error * kept.height.std())
    found = program.marginals(evidence).value["owner"].iloc[1]
    assert found == pytest.approx(kept.owner.mean(), abs=error / 2)


def test_chains_keep_to_a_set():
    model = pgmbm.from_columns({"a": list("xyz") * 4, "b": list("uv") * 6}, n_hidden=2)
    program = pgmbm.compile(model, [pgmbm.passes.Dense(scale=1)], rng=0, backend="scipy")
    found = program.marginals({"a": {"x", "z"}}, method="gibbs", sweeps=200, rng=0).value["a"]
    np.testing.assert_allclose(found, program.marginals({"a": "!=y"}).value["a"], atol=0.03)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"height": ">500"}, "is never '>500'"),
        ({"height": []}, "is never"),
        ({"height": ">tall"}, "cannot be 'tall'"),
        ({"height": (160, 170)}, "a range or a set"),
        ({"town": ">Bern"}, "have no order"),
        ({"town": ["Bern", "Zurich"]}, "did you mean 'Zürich'"),
        ({"visited": ">soon"}, "cannot be 'soon'"),
    ],
)
def test_a_faulty_condition_is_named(program, evidence, message):
    with pytest.raises(pgmbm.PgmbmError, match=message):
        program.sample(1, evidence)


def test_what_cannot_take_a_range_refuses_it(program, table):
    with pytest.raises(pgmbm.PgmbmError, match="needs one value"):
        program.map({"height": ">170"})
    with pytest.raises(pgmbm.PgmbmError, match="needs the type ordered"):
        pgmbm.compile(pgmbm.from_columns(table[["height"]])).sample(1, {"height": ">170"})


def test_the_command_line_joins_bounds_and_tells_labels_from_them(call):
    line = "sample m.npz -n 50 --json --given height>171 --given height<=175 --given pay>50K"
    found = json.loads(call(line).stdout)
    rows = pd.DataFrame(found["samples"], columns=found["labels"])
    assert rows.height.between(171.1, 175).all()
    assert set(rows.pay) == {">50K"}


@pytest.mark.parametrize(
    ("given", "name", "values"),
    [("age>2=no", "age>2", {"no"}), ("age>2", "age", {3}), ("<b>=x", "<b>", {"x"})],
)
def test_a_column_s_name_may_hold_a_sign(call, given, name, values):
    table = {"age": [1, 2, 3] * 4, "age>2": ["no", "no", "yes"] * 4, "<b>": ["x", "y"] * 6}
    pgmbm.from_columns(table).save("signs.npz")
    found = json.loads(call(f"sample signs.npz -n 30 --json --given {given}").stdout)
    assert set(pd.DataFrame(found["samples"], columns=found["labels"])[name]) == values


def test_a_column_without_a_name_is_known_by_its_position():
    rows = np.array([[1, 10], [2, 20], [3, 30]] * 20)
    fitted = pgmbm.fit(rows, types={1: "ordered"})
    assert fitted.predict(rows[:3], 0).tolist() == [1, 2, 3]
    assert fitted.marginals({0: 3}).value["v[1]"].idxmax() == "30"


def test_traces_and_reads_are_frames_with_a_column_for_each_unit():
    model = pgmbm.Model.from_terms({("a", "energy"): 0.5, "a": -0.2})
    program = pgmbm.compile(model, backend="scipy")
    trace, found = program.trace(50, chains=8, rng=0), program.anneal(reads=3, sweeps=5, rng=0)
    assert trace.to_frame().loc[7, "energy"].tolist() == trace.states[7, :, 1].tolist()
    reads = found.to_frame()
    assert list(reads) == ["a", "energy"]
    assert model.energy(reads.to_numpy()).tolist() == list(reads.index.get_level_values("energy"))


def test_probabilities_are_the_marginals_given_the_rest_of_each_row(program, table):
    rows = table[:4].assign(height=[np.nan, 160, 170, 180])
    found = program.predict_proba(rows, "Town")
    for number, row in rows.drop(columns=["id", "town"]).iterrows():
        expected = program.marginals(row.dropna()).value["town"]
        np.testing.assert_allclose(found.loc[number, expected.index], expected, atol=1e-6)
    for same in (rows.drop(columns="town"), rows.assign(town="never seen")):
        assert program.predict_proba(same, "town").equals(found)
    assert program.predict(rows, "town").tolist() == found.idxmax(axis=1).tolist()


def test_a_prediction_has_its_column_s_type(program, table):
    means = program.impute(table.assign(height=np.nan), "mean").height
    pd.testing.assert_series_equal(program.predict(table, "height"), means)
    assert (program.predict(table, "owner") == table.owner).mean() > 0.85
    assert program.predict_proba(table, "owner").columns.tolist() == [False, True]
    with pytest.raises(pgmbm.PgmbmError, match="leaves out 'id'"):
        program.predict(table, "id")


def test_the_command_writes_predictions_beside_identifiers(program, table, call):
    assert call("predict m.npz rows.csv --column town --out town.csv").exit_code == 0
    found = pd.read_csv("town.csv", dtype={"id": str})
    assert found.id.tolist() == table.id.tolist()
    np.testing.assert_allclose(found["p(town=Bern)"], program.predict_proba(table, "town").Bern)
    table.to_csv("rows.csv", index=False)
    found = json.loads(call("predict m.npz rows.csv --column height --json").stdout)
    found = pd.DataFrame(found["rows"], table.index, found["columns"])
    assert table.height.between(found.height_low, found.height_high).mean() > 0.8


def test_results_are_frames_whose_text_stays_text_in_a_notebook():
    table = {"<b>": ["$x", "y", "y"] * 4, "c": [0, 1, 1, 0] * 3}
    model = pgmbm.from_columns(table)
    program = pgmbm.compile(model, [pgmbm.passes.AllFactors(order=2)], rng=0, backend="scipy")
    history, marginals = program.fit(table, method="exact", epochs=3), program.marginals()
    frame = marginals.to_frame().set_index(["unit", "state"])
    assert frame.value["<b>", "$x"] == marginals.value["<b>"]["$x"]
    assert program.log_partition().to_frame().value.item() == program.log_partition().value
    assert program.log_prob(table).to_frame().value.tolist() == list(program.log_prob(table).value)
    assert len(program.moments().to_frame()) == len(program.moments().value)
    assert history.to_frame().number.tolist() == [1, 2, 3]
    assert program.thermodynamics([1, 2]).to_frame().temperature.tolist() == [1, 2]
    assert program.interactions().to_frame().labels[0] == ("<b>", "c")
    for result in (marginals, program.interactions(), model.encoding):
        assert "&lt;b&gt;" in result._repr_html_()
        assert "<b>" not in result._repr_html_()
