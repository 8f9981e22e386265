"""Tables as their owners keep them: no given cell is changed, and no guess goes untold."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError
from pgmbm.cli import app

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.output
    return result


def uniform(columns, **options):
    """Each state is as likely as the next, and a Gaussian has its column's mean."""
    return pgmbm.compile(pgmbm.from_columns(columns, **options), backend="scipy")


def encoding(cells, **options):
    return pgmbm.from_columns({"x": cells * 6}, **options).encoding


@pytest.mark.parametrize(
    ("known", "later"),
    [
        (["none", "1", "2", "3+"] * 3, ["none", "1"]),
        (["-", "0", "+"] * 4, ["-", "0"]),
        (["yes", "-"] * 4, ["-", "-"]),
        (pd.Categorical(["NA", "DE", "FR"] * 4), ["NA", "DE"]),
    ],
)
def test_a_label_of_the_model_is_never_a_gap(known, later):
    program, later = uniform({"x": known}), pd.DataFrame({"x": later})
    assert program.log_prob(later).value == pytest.approx([-np.log(len(set(known)))] * 2)
    assert program.impute(later, "draw", rng=1).equals(later)
    assert list(program.impute(later, probabilities=True)) == ["x"]


def test_the_model_tells_a_header_from_a_first_row():
    uniform([["red", "cat"], ["blue", "dog"]] * 3).model.save("words.npz")
    Path("words.csv").write_text("red,cat\nblue,dog\n")
    assert "over 2 rows" in cli("score words.npz words.csv").stdout
    Path("named.csv").write_text("colour,pet\nblue,dog\n")
    assert "over 1 rows" in cli("score words.npz named.csv").stdout

    Path("train.csv").write_text("400,410\n391,402\n407,433\n415,399\n")
    Path("later.csv").write_text("410,400\n402,391\n433,407\n399,415\n")
    spec = {
        "data": {"train": {"path": "train.csv", "header": True}, "test": {"path": "later.csv"}},
        "model": {"units": {"v": {"type": "columns"}}},
        "evaluate": [{"log_likelihood": {"on": split}} for split in ("train", "test")],
    }
    result = pgmbm.run(spec)
    assert result.metrics["test_log_likelihood"] == result.metrics["train_log_likelihood"]
    result.model.save("numbers.npz")
    assert "in 3 rows" in cli("impute numbers.npz later.csv").stderr
    assert "in 4 rows" in cli("impute numbers.npz later.csv --no-header").stderr


def test_a_dash_among_numbers_is_a_gap_even_with_no_number_beside_it():
    uniform({"x": [1.5, 2.5, 4.25, 3.75], "y": ["yes", "no"] * 2}).model.save("model.npz")
    Path("one.csv").write_text("id,x,y\n7,-,.\n")
    result = cli("impute model.npz one.csv")
    assert result.stdout == "id,x,y\n7,3,no\n"
    assert "filled 2 cells" in result.stderr


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["AA", "aa"], ("AA", "aa")),
        (["AA", "aa", "failed"], ("AA", "aa", "failed")),
        (["AA", "Aa", "aa", "--"], ("--", "AA", "Aa", "aa")),
        (["AA", "Aa", "aa", *["unknown"] * 6, "Unknown"], ("AA", "Aa", "aa", "unknown")),
        (["A", "a", "0"], ("0", "A", "a")),
        (["0/0", "0/1", "1/1", "./."], ("0/0", "0/1", "1/1")),
        (["I", *["II"] * 6, "ii", "III"], ("I", "II", "III")),
        ([*["F"] * 6, "f", "male"], ("F", "male")),
    ],
)
def test_genotypes_stay_apart_beside_other_words(cells, labels):
    assert encoding(cells)["x"].labels == labels


def test_naming_a_missing_number_keeps_the_usual_spellings():
    assert encoding(["red", "blue", "NA", "-999"], na=[-999])["x"].labels == ("blue", "red")
    assert encoding(["DE", "NA", "none"], na=["none"])["x"].labels == ("DE", "NA")


@pytest.mark.parametrize(
    ("cells", "remark"),
    [
        (["x", None], "every gap would be filled with 'x'"),
        ([1, None], "every gap would be filled with '1'"),
        (["AG", "GG", "--"], "kept '--' as a value"),
        ([1, 2, 3, 98, 99], "kept 98, 99 as a value"),
        ([-1, *range(18, 60)], "kept -1 as a value"),
        ([-9, -8, 0, 1, 2], "kept -9, -8 as a value"),
        ([-2, -1, 0, 1, 2], ""),
        ([-1, 0, 1], ""),
        ([*range(80, 100)], ""),
        (["none", "some", "many"], ""),
    ],
)
def test_what_may_mean_missing_is_remarked_on(cells, remark):
    found = encoding(cells).remarks.get("x", "")
    assert found.startswith(remark) if remark else not found


def test_words_that_nothing_fills_survive_a_change_of_format():
    uniform({"x": [0, 1]}).model.save("model.npz")
    Path("rows.csv").write_text("initials,x\nNA,1\nJB,\n,0\n")
    cli("impute model.npz rows.csv --out rows.xlsx")
    found = pd.read_excel("rows.xlsx", keep_default_na=False)
    assert found.to_dict("list") == {"initials": ["NA", "JB", ""], "x": [1, 0, 0]}


def test_a_filled_label_that_looks_like_a_gap_is_written():
    uniform({"x": ["-", "0", "1", "2+"] * 3}).model.save("model.npz")
    Path("rows.csv").write_text("id,x\n1,0\n2,\n")
    cli("impute model.npz rows.csv --out rows.xlsx")
    assert pd.read_excel("rows.xlsx").x.tolist() == ["0", "-"]


def test_scores_are_written_as_the_table_was():
    uniform({"x": [0, 1]}).model.save("model.npz")
    Path("rows.csv").write_text("note;x\n1,5;1\n2,5;0\n")
    cli("score model.npz rows.csv --out scores.csv")
    assert Path("scores.csv").read_text().startswith("note;log_prob;stderr\n1,5;-0,693147")


def test_filling_a_row_of_bare_separators_is_announced():
    uniform({"x": [0, 1], "y": [1, 0]}).model.save("model.npz")
    Path("rows.csv").write_text("id,x,y\n1,1,0\n2,,\n,,\n,,\n")
    assert "no value at all: 2, the first on line 4" in cli("impute model.npz rows.csv").stderr


def test_the_wrong_file_of_a_run_is_named():
    Path("run").mkdir()
    uniform({"x": [0, 1]}).model.save("run/model.npz")
    Path("rows.csv").write_text("x\n1\n0\n")
    spec = "data: {train: {path: ../rows.csv}}\nmodel: {units: {v: {type: columns}}}\n"
    Path("run/spec.yaml").write_text(spec)
    assert not cli("score run/spec.yaml rows.csv").stderr
    Path("run/spec.yaml").write_text(spec + "train: {epochs: 1}\n")
    assert "before training" in cli("score run/spec.yaml rows.csv").stderr
    assert "its model is run" in cli("score run rows.csv", 2).stderr
    assert ".json files are not written" in cli("sample run/model.npz --out x.json", 2).stderr


def test_records_are_matched_by_name():
    table = pd.DataFrame({"town": ["a", "b", "c"] * 2, "owner": [0, 1] * 3})
    program = uniform(table.to_dict("records"))
    for rows in (table[["owner", "town"]].to_records(index=False), table.to_dict("records")):
        assert program.log_prob(rows).value == pytest.approx([-np.log(6)] * 6)
    assert program.impute([{"owner": 1, "town": None}]).to_dict("list")["town"] == ["a"]


def test_evidence_is_any_cell_of_the_table():
    table = pd.DataFrame({"band": pd.cut([1, 5, 9] * 2, [0, 3, 6, 9]), "kids": [0, 1, 2] * 2})
    program = uniform(table)
    assert program.sample(1, {"band": table.band[1]}, rng=0).band[0] == "(3, 6]"
    with pytest.raises(PgmbmError, match="cannot be 12; it is one of 0, 1, 2"):
        program.sample(1, {"kids": 12})


def test_a_mean_among_nullable_integers_is_a_nullable_float():
    table = pd.DataFrame({"x": [0, 1, None]}, dtype="Int64")
    assert uniform(table).impute(table, "mean").x.equals(pd.Series([0, 1, 0.5], dtype="Float64"))


def test_float32_readings_far_from_zero_keep_their_ranks():
    from pgmbm.interop.sklearn import BoltzmannMachine

    readings = np.random.default_rng(0).normal(20_000, 1, (40, 2)).astype(np.float32)
    machine = BoltzmannMachine(1, n_iter=1, backend="scipy", random_state=0).fit(readings)
    exact = pgmbm.compile(machine.model_, backend="scipy").log_prob(readings.astype(float)).value
    assert np.diff(machine.score_samples(readings)) == pytest.approx(np.diff(exact), abs=0.02)


def test_a_column_may_be_called_path():
    Path("rows.csv").write_text("path,log.path,x\na,c,0\nb,d,1\n")
    data = {"train": {"path": "rows.csv"}, "types": {"log.path": "ignore"}}
    spec = {"data": data, "model": {"units": {"v": {"type": "columns"}}}}
    assert pgmbm.run(spec, overrides={"data.types.path": "ignore"}).model.labels == ("x",)


@pytest.mark.parametrize("stray", ["small.", "\uff53\uff4d\uff41\uff4c\uff4c"])
def test_a_full_stop_or_wide_letters_make_no_new_label(stray):
    program = uniform({"x": ["small", "large"] * 10 + [stray]})
    assert program.model.encoding["x"].labels == ("large", "small")
    assert program.log_prob({"x": [stray]}).value == pytest.approx([np.log(0.5)])


@pytest.mark.parametrize("cells", [["120E3", "12E4", "7"], ["Inc", "Inc.", "Ltd"]])
def test_spellings_that_are_both_in_use_stay_apart(cells):
    assert sorted(encoding(cells)["x"].labels) == cells


def test_na_may_be_the_continent_that_is_lacking():
    with pytest.raises(PgmbmError, match="among codes or regions"):
        encoding(["NA", "Europe", "Asia", "South America"])
    assert "NA" not in encoding(["NA", "Europe", "Americas"])["x"].labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": "a",}', "line 1: not valid JSON .* trailing commas"),
        ('// known\n{"x": "a"}', "line 1: not valid JSON at '// known"),
        ("{\n'x': 'a'}", "line 2: not valid JSON at .'x'"),
        ('{"x": null}', "'x' has no value"),
        ("\n", "is empty"),
    ],
)
def test_bad_evidence_names_its_cause(text, message):
    Path("e.json").write_text(text)
    with pytest.raises(PgmbmError, match=message):
        pgmbm.load_evidence("e.json", pgmbm.from_columns({"x": ["a", "b", "a"]}))
