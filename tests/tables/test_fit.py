import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import pgmbm
from pgmbm.cli import app
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.spec import planning
from pgmbm.spec.parse import parse, read
from pgmbm.tables import recipes
from pgmbm.tables.encoding.rows import unit_rows
from pgmbm.tables.recipes import Shape, exact_recipe, sampled_recipe
from tests.surveys import LEFT_OUT, survey

ROOT = Path(__file__).parents[2]
BASELINE = [{"independent_log_likelihood": {"on": "test"}}]


def plan_for(monkeypatch, seconds):
    """Shorter recipes. Unlike --seconds, this sets no clock, so a busy machine changes nothing."""
    monkeypatch.setattr(recipes, "exact_recipe", lambda shape, _: exact_recipe(shape, seconds))
    monkeypatch.setattr(
        recipes, "sampled_recipe", lambda shape, _, backend: sampled_recipe(shape, seconds, backend)
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgmbm.spec.run.write_report", lambda *a, **k: None)
    plan_for(monkeypatch, 1.0)
    return tmp_path


@pytest.fixture
def without_regressions(monkeypatch):
    """As for a table that is too wide for them."""
    monkeypatch.setattr(recipes, "_MOST_REGRESSIONS", 0)


def call(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def fit(line):
    result = call(f"fit {line} --backend scipy --out out --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def gain(metrics, split="valid"):
    return metrics[f"{split}_log_likelihood"] - metrics[f"{split}_independent_log_likelihood"]


def noisy_copies(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return ((rng.random((n_rows, 1)) < 0.5) ^ (rng.random((n_rows, 5)) < 0.1)).astype(int)


@pytest.mark.slow
def test_a_survey_with_gaps_is_described_learnt_and_run_again_from_its_spec(folder, monkeypatch):
    plan_for(monkeypatch, 2.5)
    table = survey(200)
    table.mask(np.random.default_rng(0).random(table.shape) < 0.2).to_csv("s.csv", index=False)
    metrics, told = fit("s.csv --type agree=gaussian")
    lines = {line.split()[0]: line for line in told.splitlines() if line}
    assert all("left out" in lines[name] for name in LEFT_OUT)
    assert "gaussian" in lines["agree"]
    assert "warning: left out" not in told
    assert gain(metrics) > 1
    assert metrics == json.loads(Path("out/metrics.json").read_text()) | {"out": "out"}

    monkeypatch.chdir(folder / "out")
    again = call("run spec.yaml --out again --json")
    assert "left out" not in again.stderr
    assert json.loads(again.stdout).keys() == metrics.keys()
    assert pgmbm.load("again/model.npz").terms() == pgmbm.load("model.npz").terms()


def test_python_the_command_and_its_spec_give_one_model_of_a_mixed_table():
    table = survey(80)[["id", "town", "visited", "height", "agree"]]
    table.to_csv("s.csv", index=False)
    metrics, _ = fit("s.csv")
    with pytest.warns(pgmbm.PgmbmWarning, match="left out 'id'"):
        fitted = pgmbm.fit(table)
    types = fitted.model.encoding.types
    assert (types["visited"], types["height"]) == ("date", "ordered")
    assert fitted.metrics | {"out": "out"} == metrics
    assert f"{gain(metrics):+.3f} +/- " in str(fitted)
    for model in (pgmbm.load("out/model.npz"), pgmbm.run("out/spec.yaml").model):
        assert model.encoding.codecs == fitted.model.encoding.codecs
        np.testing.assert_equal(model.tables, fitted.model.tables)


def test_only_fit_gives_columns_an_order_so_that_older_specs_keep_their_meaning():
    table = survey(40)[["visited", "height", "income"]]
    table["size"] = pd.Categorical(["S", "M", "L", "L"] * 10, ["S", "M", "L"], ordered=True)
    with pytest.warns(pgmbm.PgmbmWarning, match="the type date models"):
        plain = pgmbm.from_columns(table).encoding.types
    assert list(plain.values()) == ["ignore", "gaussian", "positive", "categorical"]
    found = pgmbm.fit(table, types={"Income": "binned"}).model.encoding.types
    assert list(found.values()) == ["date", "ordered", "binned", "scale"]
    dates = {"came": table.visited, "left": table.visited.str.replace("-03-", "-04-")}
    assert pgmbm.fit(dates).model.encoding.types == dict.fromkeys(dates, "date")


def test_a_frame_does_not_replace_the_run_of_another():
    table = survey(40)[["height", "town"]]
    pgmbm.fit(table, out="out")
    with pytest.raises(pgmbm.PgmbmError, match="another run"):
        pgmbm.fit(table[1:], out="out")
    assert pgmbm.fit(table[1:], out="out", overwrite=True).model == pgmbm.load("out/model.npz")


def test_the_gain_s_error_is_that_of_the_rows_differences():
    table = survey(120)[["height", "town"]]
    fitted, test = pgmbm.fit(table[:60], valid=table[60:]), table[60:]
    alone = 0.0
    for name in table:
        states = unit_rows(fitted.model, table).values[:, list(table).index(name)].astype(int)
        size = fitted.model.units[name].states
        alone += np.log((np.bincount(states[:60], minlength=size) + 1 / size) / 61)[states[60:]]
    gains = fitted.log_prob(test).value - unit_rows(fitted.model, test).log_factor - alone
    assert fitted.metrics["valid_log_likelihood_gain"] == pytest.approx(gains.mean())
    assert fitted.metrics["valid_log_likelihood_gain_stderr"] == pytest.approx(stats.sem(gains))


def test_bits_are_learnt_exactly_and_come_near_the_truth(monkeypatch):
    monkeypatch.setattr("pgmbm.spec.run.write_report", pgmbm.report.write_report)
    test = noisy_copies(2000, seed=1)
    np.savetxt("train.csv", noisy_copies(500), "%d", ",")
    np.save("test.npy", test)
    result = call("fit train.csv --test test.npy")
    metrics = json.loads(Path("runs/train/metrics.json").read_text())
    ones = test.sum(axis=1)
    truth = np.log((0.9**ones * 0.1 ** (5 - ones) + 0.1**ones * 0.9 ** (5 - ones)) / 2).mean()
    assert metrics["test_log_likelihood"] == pytest.approx(truth, abs=0.06)
    score, error = metrics["test_log_likelihood"], metrics["test_log_likelihood_row_stderr"]
    assert f"{score:.3f} +/- {error:.2g} (exact sums)" in result.stdout
    assert f"{metrics['test_independent_log_likelihood']:.3f}" in result.stdout
    assert "chose when to stop" in result.stdout
    assert "warning" not in result.stderr
    assert "test independent log likelihood" in Path("runs/train/report.html").read_text()


@pytest.mark.usefixtures("without_regressions")
def test_strongly_correlated_measurements_stay_normalisable(monkeypatch):
    def shortened(shape, seconds, backend):
        recipe = sampled_recipe(shape, seconds, backend)  # the usual one, which joins Gaussians
        recipe["train"] |= {"epochs": 50, "learning_rate": {"start": 0.04, "end": 0}}
        return recipe

    monkeypatch.setattr(recipes, "sampled_recipe", shortened)
    rng = np.random.default_rng(0)
    np.save("real.npy", 50 + 10 * (rng.normal(size=(400, 1)) + 0.1 * rng.normal(size=(400, 4))))
    assert gain(fit("real.npy")[0]) > 3


@pytest.mark.parametrize(
    "text",
    [
        "a\n" + "yes\nno\nno\n" * 4,
        "a\n" + "".join(f"{x:.3f}\n" for x in np.sin(np.arange(20))),
        "a,b,c\n" + "1,CH,2.5\n" * 12,
        "a,b\nx,1\ny,0\n",
        "".join(f"{(-1) ** i} {1 + i % 7}:1 40:{i % 2}\n" for i in range(30)),
    ],
    ids=["one column", "one real column", "constants", "two rows", "libsvm"],
)
def test_a_degenerate_table_gives_a_model_and_no_silent_loss(text):
    Path("rows.txt").write_text(text)
    metrics, told = fit("rows.txt")
    assert np.isfinite(gain(metrics))
    assert (gain(metrics) < -5e-4) == ("worse than independent columns" in told)


def test_grey_images_become_bits_unless_that_is_refused():
    rng = np.random.default_rng(0)
    images = (rng.random((80, 14, 14)) < 0.4) * rng.integers(1, 256, (80, 14, 14))
    np.save("images.npy", images.astype(np.uint8))
    assert "taken for pixels" in fit("images.npy")[1]
    scored = call("score out/model.npz images.npy --binarize threshold --gray-levels 255 "
                  "--backend scipy --sweeps 20 --json")  # fmt: skip
    assert -196 < json.loads(scored.stdout)["log_likelihood"] < 0
    kept = planning.plan({"train": {"path": "images.npy"}, "validation": {}}, {}, None, "never")
    assert kept.data["train"].encoding["v[0]"].type == "count"


def test_groups_and_weights_are_no_units_and_resume_refuses_other_data():
    table = pd.DataFrame(noisy_copies(60), columns=list("abcde"))
    table = table.assign(subject=np.arange(60) // 6, w=1 + np.arange(60) % 3)
    table.to_csv("rows.csv", index=False)
    line = "rows.csv --group subject --weight w"
    first, told = fit(line)
    assert "54 train, 6 valid" in told
    assert pgmbm.load("out/model.npz").observed_labels == tuple("abcde")
    assert fit(f"{line} --resume")[0]["valid_log_likelihood"] == first["valid_log_likelihood"]
    table[1:].to_csv("rows.csv", index=False)
    assert "data changed" in call(f"fit {line} --out out --resume").stderr


@pytest.mark.usefixtures("without_regressions")
def test_a_time_limit_that_cuts_training_says_so():
    survey(60).to_csv("s.csv", index=False)
    result = call("fit s.csv --seconds 0.01")
    assert "--seconds cut the training short" in result.stdout
    assert read(Path("runs/s/spec.yaml")).content["backend"] == "scipy"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--valid rows.csv --blocks 4", "only one of --valid, --blocks and --group"),
        ("--type a=gausian", "did you mean 'gaussian'"),
        ("--type z=binary", "error: unknown column 'z'"),
        ("--seconds 0", "--seconds must be"),
        ("--test absent.csv", "absent.csv"),
        ("--binarize sample --type a=binary", "--type cannot go with it"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(options, message):
    Path("rows.csv").write_text("a,b\n" + "0,1\n1,1\n" * 5)
    result = call(f"fit rows.csv {options}")
    assert (result.exit_code, Path("runs").exists()) == (2, False)
    assert message in result.stderr
    assert "spec" not in result.stderr


@pytest.mark.parametrize("n_rows", [20, 5000, 10**6])
@pytest.mark.parametrize(
    "groups",
    [
        [(Unit(), 50_000)],
        [(Unit("gaussian"), 100), (Unit("categorical", states=200), 5)],
        [(Unit("gaussian"), 1000), (Unit(), 3)],
        [(Unit("categorical", states=200), 40)],
    ],
)
def test_every_shape_gets_a_valid_recipe(groups, n_rows):
    parts = [Units.uniform(Group(f"g{i}"), *group) for i, group in enumerate(groups)]
    counts = {"train": n_rows, "valid": min(2000, n_rows // 10)}
    recipe = recipes.sampled_recipe(Shape(Units.concatenate(parts), counts, counts), 20, "numba")
    sections = {key: recipe[key] for key in ("passes", "train")}
    spec = parse({"model": {"units": recipe["hidden"]}, **sections}).spec
    assert 2 <= spec.model.units["h"].size <= 400
    assert spec.train.epochs >= 1


@pytest.mark.usefixtures("without_regressions")
def test_only_related_columns_of_many_labels_get_a_table(monkeypatch):
    plan_for(monkeypatch, 20)
    town, other = np.random.default_rng(0).integers(100, size=(2, 1000))
    table = pd.DataFrame({"town": town, "other": other, "county": town // 10, "land": town // 50})
    table.map("n{}".format).to_csv("rows.csv", index=False)
    spec = planning.plan({"train": {"path": "rows.csv"}, "validation": {}}, {}, 60, None).spec
    tables = [step["dense"]["between"] for step in spec["passes"][1:] if "dense" in step]
    assert tables == [[["town"], ["county"]], [["town"], ["land"]]]


def test_the_baseline_is_each_column_alone_in_the_table_s_own_scale():
    Path("train.csv").write_text("c,x,w\na,10.5,1\na,20.25,1\nb,60.5,2\nc,,2\n")
    Path("test.csv").write_text("c,x\na,25\n,40\nb,\n")
    data = {"train": {"path": "train.csv"}, "test": {"path": "test.csv"}, "weight": "w"}
    data["types"] = {"x": "gaussian"}
    spec = {"data": data, "model": {"units": {"v": {"type": "columns"}}}, "evaluate": BASELINE}
    x = [10.5, 20.25, 60.5, 60.5]
    expected = 2 * np.log(1 / 3) + stats.norm.logpdf([25, 40], np.mean(x), np.std(x)).sum()
    assert pgmbm.run(spec).metrics["test_independent_log_likelihood"] == pytest.approx(expected / 3)


def test_a_model_below_the_baseline_is_warned_of():
    np.save("rows.npy", np.ones((9, 2)))
    spec = {
        "data": dict.fromkeys(["train", "test"], {"path": "rows.npy"}),  # noqa: RUF024
        "model": {"units": {"v": {"type": "spin"}}},
        "evaluate": ["log_likelihood", *BASELINE],
    }
    with pytest.warns(pgmbm.PgmbmWarning, match="1.284 nats worse than independent"):
        metrics = pgmbm.run(spec).metrics
    assert metrics["test_independent_log_likelihood"] == pytest.approx(2 * np.log(0.95))


def test_max_rows_caps_the_validation_share():
    np.save("rows.npy", noisy_copies(300))
    data = {"train": {"path": "rows.npy"}, "validation": {"share": 0.5, "max_rows": 20}}
    assert len(planning.plan(data, {}, None, None).data["valid"].table) == 20


def test_init_writes_the_digits_spec_and_overwrites_only_when_asked():
    assert call("init").exit_code == call("init new/folder").exit_code == 0
    starter = read(Path("new/folder/spec.yaml")).content
    assert starter | {"train": None} == read(ROOT / "specs/xbm_digits.yaml").content | {
        "train": None
    }
    Path("spec.yaml").write_text("mine")
    assert "--overwrite" in call("init").stderr
    assert Path("spec.yaml").read_text() == "mine"
    assert call("init --overwrite").exit_code == 0
    assert read(Path("spec.yaml")).content == starter
    assert call("init spec.toml").exit_code == 2


@pytest.mark.usefixtures("without_regressions")
def test_a_time_limit_bounds_the_scoring_too():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 40)).round(2)).add_prefix("c")
    table.to_csv("wide.csv", index=False)
    spec = planning.plan({"train": {"path": "wide.csv"}, "validation": {}}, {}, 10, None).spec
    assert spec["budget"] == {"seconds": 1}
    assert spec["evaluate"][0]["log_likelihood"]["sweeps"] < 2000


def test_rows_with_gaps_take_no_more_effort_than_log_z():
    rng = np.random.default_rng(0)
    terms = {(i, j): rng.normal() for i in range(8) for j in range(i)}
    model = pgmbm.Model.from_terms(terms)
    program = pgmbm.compile(model, backend="scipy", budget=pgmbm.Budget(seconds=1e-9))
    rows = np.where(rng.random((30, 8)) < 0.6, np.nan, rng.integers(2, size=(30, 8)))
    exact = pgmbm.compile(model, backend="scipy").log_prob(rows).value
    with warnings.catch_warnings(action="ignore"):
        few, many = (
            program.log_prob(rows, method="ais", chains=chains, sweeps=100, rng=0).value - exact
            for chains in (16, 500)
        )
    # The spread leaves out the error of log Z, which all rows share.
    assert few.std() > 1.7 * many.std() > 1e-6
