"""A user's own table, through specs, programs and the command line, and back."""

import csv
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning, passes
from pgmbm.cli import app
from pgmbm.spec.data import load_data
from pgmbm.spec.parse import parse, parse_yaml
from tests.surveys import LEFT_OUT, survey
from tests.test_docs import ROOT, blocks

TABLE = survey()
MODELLED = [name for name in TABLE if name not in LEFT_OUT]
UNITS = {"v": {"type": "columns"}, "h": {"role": "hidden", "size": 3}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    TABLE.to_csv(folder / "train.csv", index=False)
    TABLE[:50].iloc[:, ::-1].to_csv(folder / "test.csv", index=False, sep=";", decimal=",")
    data = {split: {"path": folder / f"{split}.csv"} for split in ("train", "test")}
    data["train"]["na"] = ["-999"]
    spec = {
        "backend": "scipy",
        "data": data | {"validation": {"share": 0.2}},
        "model": {"units": UNITS},
        "passes": ["dense"],
        "train": {"epochs": 40, "optimizer": "adam", "learning_rate": 0.05, "validate_every": 40},
        "evaluate": ["log_likelihood", {"log_likelihood": {"on": "valid"}}],
    }
    with pytest.warns(PgmbmWarning, match="left out 'id' .an identifier.*'unused' .empty"):
        return pgmbm.run(spec)


@pytest.fixture
def program(result):
    result.model.save("m.npz")
    return pgmbm.compile(pgmbm.load("m.npz"), backend="scipy")


def call(*words, status=0):
    found = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert found.exit_code == status, found.stderr
    return found


def with_gaps(table, share=0.2):
    is_blank = np.random.default_rng(1).random((len(table), len(MODELLED))) < share
    gaps = table.astype({"owner": object})
    gaps[MODELLED] = gaps[MODELLED].mask(is_blank)
    return gaps


def test_every_likelihood_of_a_run_is_in_the_table_s_scale(result, program):
    assert program.model.observed_labels == tuple(MODELLED)
    found = program.log_likelihood(TABLE[:50])
    assert result.metrics["test_log_likelihood"] == pytest.approx(found.value)
    valid = result.history[-1].valid_log_likelihood
    assert result.metrics["valid_log_likelihood"] == pytest.approx(valid)


def test_a_row_means_the_same_in_any_container(program):
    rows = TABLE[:3]
    expected = program.log_prob(rows).value
    shouted = rows[MODELLED[::-1]].rename(columns=lambda name: f" {name.upper()}").assign(extra=1)
    for same in (
        shouted,
        rows.to_numpy(),
        rows[MODELLED].to_numpy().tolist(),
        rows.to_dict("list"),
    ):
        assert program.log_prob(same).value == pytest.approx(expected)
    for same in (rows.iloc[1], rows.iloc[1].to_dict(), rows.iloc[1].tolist()):
        assert program.log_prob(same).value == pytest.approx(expected[1:2])
    np.testing.assert_array_equal(program.transform(shouted), program.transform(rows))
    evidence = rows[MODELLED].iloc[0].to_dict()
    joint = program.log_partition(evidence).value - program.log_partition().value
    assert joint == pytest.approx(expected[0])
    assert pickle.loads(pickle.dumps(program)).log_prob(rows).value == pytest.approx(expected)
    with pytest.raises(PgmbmError, match=r"row 0, column 'height'.*standard deviations"):
        program.log_prob(rows.assign(height=1e30))
    with pytest.raises(PgmbmError, match="no column named 'vote'"):
        program.log_prob(rows.drop(columns="vote"))
    with pytest.raises(PgmbmError, match="has 2 columns, but the model has 11, of the 15"):
        program.log_prob(np.zeros((1, 2)))


def test_the_probabilities_of_labels_and_counts_sum_to_1(program):
    rows = pd.DataFrame(
        itertools.product(["yes", "no"], ["00123", "04567", "89000"], range(400)),
        columns=["smoker", "zip", "visits"],
    )
    found = program.log_prob(rows.reindex(columns=MODELLED))
    assert np.exp(found.value).sum() == pytest.approx(1)


def test_samples_are_in_the_table_s_terms_and_follow_the_evidence(program):
    drawn = program.sample(2000, rng=0)
    assert list(drawn) == MODELLED
    assert drawn.dtypes.tolist() == TABLE[MODELLED].dtypes.tolist()
    for name in ("smoker", "owner", "vote", "town", "zip", "agree", "country"):
        assert set(drawn[name]) == set(TABLE[name])
    assert (drawn.visits.min(), drawn.bonus.min(), drawn.income.min() > 0) == (0, 0, True)
    assert (drawn.height == drawn.height.round(1)).all()
    given = program.sample(500, {"Smoker": "NO", "visits": 1, "height": 180.25}, hidden=True, rng=0)
    assert set(zip(given.smoker, given.visits, given.height, strict=True)) == {("no", 1, 180.25)}
    assert given.owner.mean() > 0.8
    assert list(given)[-1] == "h[2]"


def test_marginals_are_indexed_by_label_and_agree_with_samples(program):
    found, drawn = (
        program.marginals({"owner": True}).value,
        program.sample(4000, {"owner": 1}, rng=0),
    )
    assert found["town"]["Zürich"] == pytest.approx((drawn.town == "Zürich").mean(), abs=0.04)
    assert found["bonus"]["0"] == pytest.approx((drawn.bonus == 0).mean(), abs=0.04)
    assert found["height"].tolist() == pytest.approx(
        [drawn.height.mean(), drawn.height.var()], 0.12
    )
    assert found["income"]["log_mean"] == pytest.approx(np.log(drawn.income).mean(), abs=0.08)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"town": "Bernn"}, "did you mean 'Bern'"),
        ({"twon": "Bern"}, "did you mean 'town'"),
        ({"id": "00001"}, "leaves out 'id'"),
        ({"income": -5}, "cannot be -5"),
        ({"visits": 1.5}, "cannot be 1.5"),
        ({"height": "tall"}, "takes a number"),
        ({"height": None}, "has no value"),
        ({"vote": 1, "VOTE": -1}, "twice"),
    ],
)
def test_evidence_faults(program, evidence, message):
    with pytest.raises(PgmbmError, match=message):
        program.sample(1, evidence)


def test_passes_and_further_training_keep_the_encoding(program):
    rows, model = TABLE[:20], program.model
    expected = program.log_prob(rows).value
    for step in (passes.ToSpin(), passes.ToBinary()):
        changed = pgmbm.compile(model, [step], backend="scipy")
        assert changed.log_prob(rows).value == pytest.approx(expected)
        assert set(changed.sample(20, {"smoker": "no", "vote": -1}, rng=0).vote) == {-1}
    smaller = pgmbm.compile(model, [passes.Decimate(["smoker"])], backend="scipy")
    summed_out = program.log_prob(rows.assign(smoker=None)).value
    assert smaller.log_prob(rows).value == pytest.approx(summed_out)
    assert (program.reconstruct(rows[5:]).smoker == rows.smoker[5:]).mean() > 0.7
    rows.to_csv("more.csv", index=False)
    data = {"train": {"path": "more.csv"}}
    further = pgmbm.run({"data": data, "model": {"path": "m.npz"}, "train": {"epochs": 1}}).model
    assert (further.encoding, further == model) == (model.encoding, False)


def test_a_model_of_columns_is_built_and_fitted_in_python():
    table = pd.DataFrame({"pet": ["cat", "dog", "cat", "fish"], "n": [1, 2, 2, 2]})
    model = pgmbm.from_columns(table, 2, types={"n": "binary"})
    program = pgmbm.compile(model, [passes.Dense()], data=table, rng=0, backend="scipy")
    program.fit(table, sample_weight=[3, 1, 3, 1], method="exact", optimizer="lbfgs", epochs=50)
    assert program.marginals().value["pet"]["cat"] == pytest.approx(0.75, abs=0.01)
    bare = pgmbm.compile(program.model.without_encoding())
    assert bare.log_prob([[1, 0]]).value == pytest.approx(program.log_prob([["dog", 1]]).value)


def loaded(table, model=None, **data):
    table.to_csv("rows.csv", index=False)
    spec = {"data": {"train": {"path": "rows.csv"}, **data}, "model": {"units": model or UNITS}}
    return load_data(parse(spec))


@pytest.mark.parametrize("units", [UNITS, {"v": {"type": "gaussian"}}])
def test_groups_never_leak_and_weights_follow_their_rows(units):
    subject = np.random.default_rng(0).integers(0, 30, 300)
    names = [f"S{s}" if i % 2 else f"s{s} " for i, s in enumerate(subject)]
    table = pd.DataFrame({"who": names, "w": subject, "x": subject + 0.5})
    data = loaded(table, units, weight="W", validation={"share": 0.2, "group": "who"})
    train, valid = data["train"], data["valid"]
    assert set(train.weights).isdisjoint(valid.weights)
    assert len(train.table) + len(valid.table) == np.count_nonzero(subject)
    assert len(valid.table) == pytest.approx(60, abs=10)
    assert train.table.values.shape[1] == 1
    assert np.corrcoef(train.table.values[:, 0], train.weights)[0, 1] == pytest.approx(1)


def test_blocks_are_contiguous_and_a_split_follows_its_seed():
    def held(**plan):
        data = loaded(pd.DataFrame({"t": range(100)}), {"v": {}}, validation=plan)
        return data["valid"].table.values.ravel().tolist()

    rows = np.reshape(held(share=0.2, blocks=10), (2, 10))
    assert (rows % 10 == np.arange(10)).all()
    assert held() == held() != held(seed=1)
    assert (len(held()), len(held(share=0.001)), len(held(share=0.999))) == (10, 1, 99)


def test_a_test_fold_does_not_shape_the_encoding():
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=40)})
    data = loaded(table, cross_validation={"folds": 2})
    assert data["train"].table.values.mean() == pytest.approx(0)


def test_weights_and_a_rare_label_in_a_run():
    pd.DataFrame({"a": ["x", "y"], "w": [3, 1]}).to_csv("train.csv", index=False)
    pd.DataFrame({"a": ["x", "z"]}).to_csv("test.csv", index=False)
    spec = {
        "data": {s: {"path": f"{s}.csv", "header": True} for s in ("train", "test")}
        | {"weight": "w"},
        "model": {"units": {"v": {"type": "columns"}}},
        "train": {"method": "exact", "optimizer": "lbfgs", "weight_decay": 0, "epochs": 50},
        "evaluate": ["log_likelihood"],
    }
    with pytest.warns(PgmbmWarning, match="'z' at .*test.csv, line 3"):
        found = pgmbm.run(spec).metrics["test_log_likelihood"]
    assert found == pytest.approx(np.log([3 / 4, 1 / 3]).mean(), abs=1e-4)


def test_the_spec_in_the_manual_runs():
    (text,) = blocks(ROOT / "docs/columns.md", "yaml")
    table = TABLE[["id", "smoker", "height"]].assign(region=TABLE.zip, design_weight=2)[:60]
    table.assign(household=np.arange(60) // 3).to_csv("survey.csv", index=False)
    table.to_excel("later.xlsx", sheet_name="Answers", index=False)
    found = pgmbm.run(parse_yaml(text), overrides={"train.epochs": 2})
    assert found.model.observed_labels == ("smoker", "height", "region")


def test_an_array_of_bits_needs_no_encoding_and_stays_sparse():
    sparse.save_npz("bits.npz", sparse.csr_array(np.eye(10)))
    data = {"train": {"path": "bits.npz", "binarize": "threshold"}, "validation": {}}
    rows = load_data(parse({"data": data, "model": {"units": UNITS}}))["train"]
    assert (rows.encoding, rows.table.values.nnz) == (None, 9)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.types": {"c": "count"}}, "data.types: unknown column 'c'"),
        ({"data.types": {"a": "ignore", "b": "ignore"}}, "no column is left"),
        ({"data.types": {"a": "code"}, "model.units.v.type": "binary"}, "type: columns"),
        ({"data.weight": "b"}, "line 3, column 'b': a weight"),
        ({"data.validation": {"group": "a", "blocks": 2}}, "not both"),
        ({"data.validation": {"group": "a"}}, "two or more groups"),
        ({"data.validation": {}, "data.valid.path": "rows.csv"}, "valid is given"),
        ({"data.train.delimiter": "ab"}, "one character"),
        ({"data": {}}, "need data"),
        ({"model.units.w": {}}, "only one of"),
        ({"model.units.v.size": 2}, "their own size"),
        ({"model.units.a.role": "hidden"}, "both a column and a hidden unit"),
        ({"passes": ["to_spin"], "train": {}}, "passes.0: this changes the units"),
    ],
)
def test_spec_faults(overrides, message, folder):
    (folder / "rows.csv").write_text("a,b\n0,1\n0,-1\n")
    spec = {"data": {"train": {"path": "rows.csv"}}, "model": {"units": UNITS}}
    with pytest.raises(PgmbmError, match=message):
        pgmbm.run(spec, overrides=overrides)


def test_scores_stand_beside_identifiers_and_find_the_outlier(program):
    rows = TABLE[:30].copy()
    rows.loc[7, "height"], rows.loc[8, "height"], rows.loc[9, "town"] = 17.5, -999, "Chur"
    rows.to_csv("rows.csv", index=False)
    found = call("score", "m.npz", "rows.csv", "--out", "each.csv", "--json")
    counts = json.loads(found.stdout)
    assert (counts["n_missing"], counts["n_unseen"], "'Chur'" in found.stderr) == (1, 1, True)
    each = pd.read_csv("each.csv", dtype={"id": str})
    assert list(each) == [*LEFT_OUT, "log_prob", "stderr", "n_missing", "n_unseen"]
    assert each.id[each.log_prob.idxmin()] == rows.id[7]
    assert each.log_prob.mean() == pytest.approx(counts["log_likelihood"])
    assert "overwrite" in call("score", "m.npz", "rows.csv", "--out", "rows.csv", status=2).stderr


def test_a_given_cell_like_a_formula_is_marked_aloud_and_never_lost(program):
    rows = with_gaps(TABLE[:3]).assign(id=["=x", "@ann", "-1"])
    rows.to_csv("rows.csv", index=False)
    assert "'=x' is written after" in call("impute", "m.npz", "rows.csv", "--out", "1.csv").stderr
    assert pd.read_csv("1.csv").id.tolist() == ["'=x", "'@ann", "-1"]
    for name, read in (("2.xlsx", pd.read_excel), ("2.parquet", pd.read_parquet)):
        assert "apostrophe" not in call("impute", "m.npz", "1.csv", "--out", name).stderr
        assert read(name).id.tolist() == rows.id.tolist()
    assert "apostrophe" not in call("impute", "m.npz", "rows.csv", "--json").stderr


def test_a_model_of_columns_is_printed_in_their_labels(program):
    shown = call("inspect", "m.npz").stdout
    assert "town=Zürich" in shown
    assert "smoker=yes" in shown


def test_sampled_files_hold_labels_as_text_and_can_be_scored(program):
    given = ("--given", "town==Basel", "--given", "zip=04567", "--seed", 0)
    rows = list(csv.DictReader(call("sample", "m.npz", *given).stdout.splitlines()))
    assert {(row["town"], row["zip"]) for row in rows} == {("'=Basel", "04567")}
    assert all(row["visits"].isdigit() for row in rows)
    assert "'smoker' has labels" in call("sample", "m.npz", "--out", "s.npy", status=2).stderr
    call("sample", "m.npz", "-n", 200, "--seed", 0, "--out", "drawn.csv")
    assert json.loads(call("score", "m.npz", "drawn.csv", "--json").stdout)["n_unseen"] == 0
    assert "Zürich: 0." in call("marginals", "m.npz", "--given", "owner=yes").stdout
    for search in ("map", "anneal"):
        assert json.loads(call(search, "m.npz", *given, "--json").stdout)["row"]["zip"] == "04567"


@pytest.mark.parametrize("how", ["mode", "mean", "draw"])
def test_a_frame_comes_back_with_only_its_gaps_filled(program, how):
    truth = survey(100, seed=1).set_axis(range(200, 100, -1))
    gaps = with_gaps(truth)
    before = gaps.copy()
    filled = program.impute(gaps, how, rng=0)
    pd.testing.assert_frame_equal(gaps, before)
    pd.testing.assert_frame_equal(filled.mask(gaps.isna()), gaps.mask(gaps.isna()))
    assert filled[MODELLED].notna().all(axis=None)
    for name in ("smoker", "owner", "zip"):
        assert set(filled[name]) == set(truth[name])
    assert (filled.visits % 1 == 0).all() == (how != "mean")
    assert (filled.income.min() > 0, filled.bonus.min()) == (True, 0)
    assert (filled.smoker == truth.smoker)[gaps.smoker.isna()].mean() > 0.7
    error = (filled.height - truth.height)[gaps.height.isna()].abs().mean()
    assert how == "draw" or error < (truth.height - truth.height.mean()).abs().mean()


def test_fills_and_their_certainty_are_those_of_the_marginals(program):
    row = {name: TABLE[name][0] for name in MODELLED if name not in ("town", "height", "visits")}
    expected = program.marginals(row).value
    gaps = pd.DataFrame([row]).reindex(columns=MODELLED)
    found = program.impute(gaps, probabilities=True).iloc[0]
    assert found.town == expected["town"].idxmax()
    assert found.town_probability == pytest.approx(expected["town"].max(), abs=1e-6)
    mean, reach = expected["height"]["mean"], 1.645 * expected["height"]["variance"] ** 0.5
    heights = [found.height_low, found.height, found.height_high]
    assert heights == pytest.approx([mean - reach, mean, mean + reach], abs=0.06)
    visits = program.sample(4000, row, rng=0).visits
    assert (visits < found.visits).mean() < 0.55
    assert (visits > found.visits).mean() < 0.55
    assert visits.between(found.visits_low, found.visits_high).mean() > 0.87
    assert program.impute(gaps, "mean").visits[0] == pytest.approx(visits.mean(), abs=0.6)
    assert program.impute(gaps.assign(zip=np.nan)).zip[0] in {"00123", "04567", "89000"}
    assert program.impute(gaps.to_numpy())[0, MODELLED.index("town")] == found.town


def test_a_model_without_an_encoding_fills_arrays_frames_and_files(folder):
    model = pgmbm.Model.from_terms({("x", "y"): np.log(3)})
    program = pgmbm.compile(model)
    assert program.impute([[1, np.nan]], "mean")[0] == pytest.approx([1, 0.75])
    frame = pd.DataFrame({"y": [np.nan], "who": ["me"], "x": [1]})
    assert program.impute(frame).to_numpy().tolist() == [[1, "me", 1]]
    model.save("bits.npz")
    (folder / "rows.csv").write_text("who,x,y\n007,1,\n008,0,0\n")
    found = call("impute", "bits.npz", "rows.csv", "--probabilities").stdout
    assert found == "who,x,y,y_probability\n007,1,1,0.75\n008,0,0,\n"
    call("score", "bits.npz", "rows.csv", "--out", "each.csv")
    assert (folder / "each.csv").read_text().splitlines()[1].startswith("007,-0.405465")


def test_a_file_comes_back_as_it_was_written_with_its_gaps_filled(program, folder):
    gaps = with_gaps(TABLE[:40]).iloc[:, ::-1].replace({"yes": "YES", "=Basel": "Bern"})
    gaps.loc[3, "height"] = -999
    layout = {"index": False, "sep": ";", "decimal": ",", "float_format": "%.2f"}
    gaps.to_csv("rows.csv", encoding="cp1252", lineterminator="\r\n", **layout)
    before = (folder / "rows.csv").read_bytes()
    assert (
        "--overwrite" in call("impute", "m.npz", "rows.csv", "--out", "./rows.csv", status=2).stderr
    )
    assert (folder / "rows.csv").read_bytes() == before
    shown = json.loads(call("impute", "m.npz", "rows.csv", "--json").stdout)
    assert shown["n_filled"] == gaps[MODELLED].isna().sum(axis=None) + 1
    call("impute", "m.npz", "rows.csv", "--out", "rows.csv", "--overwrite")
    old, new = (
        np.array([line.split(";") for line in text.decode("cp1252").split("\r\n")[:-1]])
        for text in (before, (folder / "rows.csv").read_bytes())
    )
    is_gap = np.isin(old, ["", "-999,00"]) & np.isin(old[0], MODELLED)
    assert (old == new)[~is_gap].all()
    assert (old != new)[is_gap].all()
    assert not any("." in cell for cell in new[is_gap])
    assert set(new[1:, old[0] == "smoker"].ravel()) == {"YES", "no"}
