"""Values as people hand them over: each is read as meant, or refused with its cause."""

import copy
import gzip
import pickle
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy
from typer.testing import CliRunner

import pgmbm
from pgmbm import Model, PgmbmError, Unit
from pgmbm.cli import app
from pgmbm.tables.cells import Cells
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.files.table_writer import write_cells

BITS = Model.from_terms({("x", "y"): np.log(3), "x": 0.0})
TILTED = Model.from_terms({"a": 1.0, "b": 10.0})
SYMBOLIC = Model.from_terms({"a": sympy.Symbol("J")})
PAIR = {"model": {"unit_type": "spin", "terms": [{"units": ["a", "b"], "weight": 1}]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_series_is_matched_by_name():
    assert TILTED.energy(pd.Series({"b": 0, "a": 1})) == -1
    assert TILTED.energy(pd.Series([0, 1])) == -10
    found = pgmbm.compile(BITS).log_partition(pd.Series({"x": 1}))
    assert found.value == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    "rows",
    [
        np.ma.masked_array([[1, 0]], [[False, True]]),
        pd.DataFrame({"y": [None], "x": [1]}, dtype="Int64"),
        pd.DataFrame([[True, None]], dtype="boolean"),
    ],
)
def test_masked_and_nullable_entries_are_missing(rows):
    assert pgmbm.compile(BITS).log_prob(rows).value == pytest.approx([-0.405465], abs=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_equal_and_immutable(clone):
    model = clone(pgmbm.compile(BITS)).model
    assert model == BITS
    assert not model.factors(2)[1].flags.writeable
    assert not model.units.sigma.flags.writeable


def test_a_role_is_selected_without_spelling_labels_unless_one_hides_it():
    units = pgmbm.rbm(2, 2).units
    assert units.select("hidden").tolist() == [2, 3]
    assert "labels" not in vars(units)
    assert units.select(["h[1]", "v", "v[0]"]).tolist() == [3, 0, 1]
    model = Model.from_terms({("hidden", "h"): 1}, units={"h": Unit(role="hidden")})
    assert model.units.select("hidden").tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Model.from_terms({}, tables=np.zeros((2, 2))), "tables must be a mapping"),
        (lambda: Model.from_terms({"a": 1}, frozen=True), "frozen must be a list"),
        (lambda: SYMBOLIC.substitute([("J", 1)]), "must be a mapping"),
        (lambda: SYMBOLIC.substitute({"J": [1, 2]}), "takes one value"),
        (lambda: BITS.factors("2"), "order must be a whole number"),
        (lambda: BITS.energy({"x": 10**400, "y": 0}), "must be a number"),
        (lambda: BITS.energy("rows.csv"), "not the name 'rows.csv'"),
        (lambda: BITS.save(None), "the path of a file"),
        (lambda: pgmbm.load(3), "the path of a file"),
        (lambda: pgmbm.run(None), "the path of a file"),
        (lambda: pgmbm.run(PAIR, out=3), "the path of a file"),
        (lambda: pgmbm.load("n" * 300), "too long"),
        (lambda: pgmbm.run(PAIR, out="new/" + "n" * 300), "too long"),
        (lambda: pgmbm.run(PAIR, overrides={"data.test.path": "n" * 300}), "too long"),
        (lambda: Unit(np.array([1, 2])), "unknown unit type"),
        (lambda: pgmbm.report.plot_degrees(pgmbm.compile(BITS)), "Model, not Program"),
        (lambda: pgmbm.report.plot_learning_curve(BITS), "History, not Model"),
        (lambda: pgmbm.run(PAIR, overrides=["seed=1"]), "overrides must be a mapping"),
    ],
)
def test_arguments_of_the_wrong_kind(call, message):
    with pytest.raises(PgmbmError, match=message):
        call()


@pytest.mark.parametrize(("name", "format"), [("model.bin", "npz"), ("model.uai", "npz")])
def test_a_saved_model_loads_under_any_extension(name, format):
    BITS.save(name, format)
    assert pgmbm.load(name) == BITS


@pytest.mark.parametrize(
    ("name", "start"),
    [("t.npz", b"PK"), ("t.tsv", b"a\tb"), ("t.csv.gz", b"a,b"), ("t.tsv.gz", b"a\tb")],
)
def test_a_table_is_written_as_its_name_says(name, start, folder):
    write_cells(name, Cells(["a", "b"], matrix=np.array([[1, 2]])))
    content = (folder / name).read_bytes()
    assert (gzip.decompress(content) if name.endswith(".gz") else content).startswith(start)
    assert read_table(name).values.tolist() == [[1, 2]]


def test_a_vector_is_one_column_and_a_unit_that_terms_name_is_no_group():
    np.save("rows.npy", [1, 0, 1, 1])
    spec = {
        "data": {"test": {"path": "rows.npy"}},
        "model": {"units": {"a": {}}, "terms": [{"units": ["a"], "weight": np.log(3)}]},
        "evaluate": ["log_likelihood"],
    }
    expected = 0.75 * np.log(0.75) + 0.25 * np.log(0.25)
    assert pgmbm.run(spec).metrics["test_log_likelihood"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": True}, "override: seed: true and false"),
        ({"train.epochs": True}, "train.epochs: true and false"),
        ({"model.terms.0.units": ["a", True]}, "model.terms.0.units: true and false"),
        ({"passes": [{"xbm": {"phi": False}}]}, "xbm.phi: true and false"),
        ({"trian.epochs": 1}, "override: trian: unknown key"),
        ({"data.test": {"path": "x.npz", "split": "test"}}, "go with dataset"),
        ({"data.test": {"dataset": "digits", "key": "test"}}, "key goes with path"),
        ({"data.test": {"dataset": "digits", "options": {"name": 1}}}, "name is no option"),
        ({"data.test.path": "~nobody-at-all/x"}, "No such file"),
        ({"model.units.a.type": "categorical"}, "model.units.a: .* states: 3"),
        ({"model.units.a": {}, "model.unit_type": None}, "unknown unit 'b'.*unit_type"),
        ({"evaluate": ["log_z", {"log_z": {"temperature": 2}}]}, "evaluate.1: .* a name"),
        ({"model.terms.0.weight": "J", "evaluate": ["log_z"]}, "model: .*under parameters"),
        ({"evaluate": ["accuracy"], "train": {}}, "evaluate.0: accuracy needs"),
    ],
)
def test_spec_faults(overrides, message):
    with pytest.raises(PgmbmError, match=message):
        pgmbm.run(PAIR, overrides=overrides)


def test_training_unjoined_hidden_units_is_refused():
    np.save("rows.npy", np.eye(2))
    model = {"units": {"v": {}, "h": {"role": "hidden", "size": 2}}}
    spec = {"data": {"train": {"path": "rows.npy"}}, "model": model, "train": {"epochs": 1}}
    with pytest.raises(pgmbm.PgmbmError, match=r"'h\[0\]' and the rest of its group are joined"):
        pgmbm.run(spec)
    model["units"]["g"] = {"role": "hidden", "size": 2}
    for between, idle in ((["v", "h"], "g"), (["h", "g"], "h"), (["v", "v"], "h")):
        with pytest.raises(pgmbm.PgmbmError, match=rf"'{idle}\[0\]' and the rest"):
            pgmbm.run(spec | {"passes": [{"dense": {"between": between}}]})
    deep = [{"dense": {"between": between}} for between in (["h", "g"], ["v", "h"])]
    assert pgmbm.run(spec | {"passes": deep}).metrics["epochs"] == 1
    with pytest.raises(pgmbm.PgmbmError, match="cannot learn"):
        pgmbm.compile(pgmbm.from_columns(np.eye(3), n_hidden=8)).fit(np.eye(3))


def test_score_counts_the_values_that_it_sums_out(folder):
    BITS.save("m.npz")
    (folder / "rows.csv").write_text("x,y\n1,\n1,1\n")
    assert "summed out: 1" in CliRunner().invoke(app, "score m.npz rows.csv").stdout


@pytest.mark.parametrize(
    "line", ["logz {}", "run {}", "init {}", "fit {}", "score m.npz {}", "sample m.npz --out {}"]
)
def test_an_overlong_name_is_a_mistake_like_any_other(line):
    BITS.save("m.npz")
    result = CliRunner().invoke(app, line.format("n" * 300), catch_exceptions=False)
    assert (result.exit_code, "too long" in result.stderr) == (2, True)


def test_score_converts_rows_as_a_spec_does():
    Model.from_terms({"a": 1.0}, unit_type="spin").save("m.npz")
    np.savez("rows.npz", test=[[0], [0]])
    scored = CliRunner().invoke(app, "score m.npz rows.npz --key test --spins").stdout
    assert f"{-1 - np.log(2 * np.cosh(1)):.6f}" in scored
    assert "--key" in CliRunner().invoke(app, "score m.npz rows.npz --split test").stderr


def test_budgets_can_be_set_in_a_spec_and_for_decimate():
    ring = [{"units": [i, (i + 1) % 5], "weight": 1} for i in range(5)]
    spec = {"model": {"terms": ring}, "evaluate": [{"log_z": {"method": "exact"}}]}
    pgmbm.run(spec | {"budget": {"seconds": 5}}, out="out")
    with pytest.raises(pgmbm.BudgetError):
        pgmbm.run("out/spec.yaml", overrides={"budget.seconds": 1e-9})
    refused = CliRunner().invoke(app, "decimate out/model.npz --units 0 --max-entries 2")
    assert (refused.exit_code, "max_entries" in refused.stderr) == (2, True)


def test_the_extension_chooses_the_format_and_evidence_comes_from_either_kind_of_file(folder):
    BITS.save("m.uai")
    assert (folder / "m.uai").read_text().startswith("MARKOV")
    for name, text in (("e.evid", "1 1 1"), ("e.json", '{"y": 1}')):
        (folder / name).write_text(text)
        assert pgmbm.load_evidence(name, BITS) == {"y": 1}


def test_empty_headings_are_empty_sections():
    assert pgmbm.run(PAIR | dict.fromkeys(["data", "passes", "evaluate"])).model.n_weights == 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_likelihood_does_not_replace_the_log_z_that_was_asked_for(order):
    np.save("rows.npy", [[1, 1]])
    entries = [{"log_z": {"temperature": 2}}, "log_likelihood"][::order]
    found = pgmbm.run(PAIR, overrides={"data.test.path": "rows.npy", "evaluate": entries})
    assert found.metrics["log_z"] == pytest.approx(np.log(4 * np.cosh(0.5)))


def test_the_resolved_spec_keeps_integer_labels():
    model = {"units": {0: {"type": "spin"}}, "unit_type": "binary", "terms": [{"units": [0, 1]}]}
    assert pgmbm.run({"model": model}, out="out").model == pgmbm.run("out/spec.yaml").model


def test_standardize_matches_columns_by_name(folder):
    (folder / "train.csv").write_text("x,y\n0,10\n2,30\n")
    (folder / "test.csv").write_text("y,x\n20,1\n")
    spec = {
        "data": {"train": {"path": "train.csv"}, "test": {"path": "test.csv"}},
        "train": {"epochs": 0, "standardize": True},
        "model": {"units": {"v": {"type": "gaussian"}}},
        "evaluate": ["log_likelihood"],
    }
    assert pgmbm.run(spec).metrics["test_log_likelihood"] == pytest.approx(-np.log(20 * np.pi))


@pytest.mark.parametrize(
    ("line", "evidence", "message"),
    [
        ("logz m.npz --given x=1 --given x=0", "", "'x' is given as 1.0 and as 0.0"),
        ("logz m.npz --evidence e.json --given x=0", '{"x": 1}', "'x' is given as 1 and as 0.0"),
        ("logz m.npz --evidence e.json", '{"x": 1, "x": 0}', "e.json: the key 'x' appears twice"),
        ("logz m.npz --evidence e.json", "[1, 0]", "e.json: expected labels"),
        ("logz m.npz --evidence e.json", '{"x": "1"}', "e.json: the value for 'x'"),
        ("logz m.npz --format yaml", "", "'spec'"),
        ("run e.json", "", "e.json is empty"),
        ("run m.npz", "", "a spec is YAML"),
        ("run e.json --set seed=2020-13-45", "{}", "not valid YAML"),
        ("decimate m.npz --units ,", "", "names no unit"),
        ("thermo m.npz --temperatures 1:inf:3", "", "not inf"),
    ],
)
def test_command_line_faults(line, evidence, message, folder):
    BITS.save("m.npz")
    (folder / "e.json").write_text(evidence)
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_typer_is_new_enough_to_notice_a_missing_argument():
    """Before 0.18, typer passes None for it under today's click."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    bound = next(need for need in project["dependencies"] if need.startswith("typer>=0."))
    assert int(bound.split(".")[1]) >= 18
    assert "Missing argument" in CliRunner().invoke(app, ["fit"]).stderr
