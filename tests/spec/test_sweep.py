import csv
import json
import multiprocessing
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning
from pgmbm.cli import app
from pgmbm.spec.data import load_data
from pgmbm.spec.parse import parse
from pgmbm.spec.sweeps import cells
from pgmbm.spec.sweeps import run as sweeping
from pgmbm.train.checkpoints import Checkpoint
from pgmbm.train.loop import Loop
from tests.machines import prototypes

SPEC = """\
backend: scipy
data: {train: {path: rows.csv}, test: {path: rows.csv}}
model: {units: {v: {type: binary}, h: {role: hidden, size: 2}}}
passes: [dense]
train: {epochs: 2}
evaluate: [log_likelihood]
sweep:
  seeds: [0, 1]
  grid:
    model.units.h.size: [1, 3]
    speed:
      slow: {train.learning_rate: 0.01}
      fast: {train.learning_rate: 0.5, train.momentum: 0}
"""


@pytest.fixture
def spec(tmp_path):
    np.savetxt(tmp_path / "rows.csv", prototypes(np.random.default_rng(0), 40), "%d", ",")
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Recorder(Executor):
    """Runs each cell at once."""

    def __init__(self):
        self.labels = []

    def submit(self, function, message):
        def recorded(cell, overrides, *rest, run=cells._run):
            self.labels.append(overrides)
            return run(cell, overrides, *rest)

        future = Future()
        with mock.patch.object(cells, "_run", recorded):
            future.set_result(function(message))
        return future


def scores(records):
    return [record.get("test_log_likelihood") for record in records]


def test_a_row_is_the_mean_of_plain_runs(spec, out):
    result = pgmbm.sweep(spec, out=out)
    points = [(row["model.units.h.size"], row["speed"], row["runs"]) for row in result.rows]
    assert points == [(1, "slow", 2), (1, "fast", 2), (3, "slow", 2), (3, "fast", 2)]
    settings = {"model.units.h.size": 3, "train.learning_rate": 0.5, "train.momentum": 0}
    plain = [pgmbm.run(spec, overrides=settings | {"seed": s, "sweep": None}) for s in (0, 1)]
    expected = scores(run.metrics for run in plain)
    last = list(csv.DictReader((out / "table.csv").read_text().splitlines()))[-1]
    assert float(last["test_log_likelihood"]) == pytest.approx(np.mean(expected))
    assert float(last["test_log_likelihood_sd"]) == pytest.approx(np.std(expected, ddof=1))
    assert f"{np.mean(expected):.4g} (sd " in (out / "table.md").read_text()
    folder = out / result.cells[-1]["folder"]
    assert pgmbm.load(folder / "model.npz") == plain[1].model
    assert pgmbm.run(folder / "spec.yaml").model == plain[1].model


def test_other_processes_give_the_same_table(spec):
    only = {"speed": "fast", "seed": 1}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pooled = pgmbm.sweep(spec, only=only, executor=pool)
    assert scores(pooled.cells) == scores(pgmbm.sweep(spec, only=only).cells)
    assert [row["status"] for row in pooled.rows] == ["not run", "done: 1, not run: 1"] * 2


def test_an_interrupted_sweep_goes_on_and_so_does_a_larger_one(spec, out, monkeypatch):
    def interrupted(cell, *rest, run_cell=sweeping.run_cell):
        if cell.point["model.units.h.size"] == 3:
            raise KeyboardInterrupt
        return run_cell(cell, *rest)

    monkeypatch.setattr(sweeping, "run_cell", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pgmbm.sweep(spec, out=out)
    monkeypatch.undo()
    assert (out / "table.md").read_text().count("not run") == 2
    rest = Recorder()
    resumed = pgmbm.sweep(spec, out=out, executor=rest, overrides={"threads": 1})
    assert [labels["model.units.h.size"] for labels in rest.labels] == [3] * 4
    assert scores(resumed.rows) == scores(pgmbm.sweep(spec).rows)
    more = Recorder()
    grown = {"sweep.grid.model.units.h.size": [3, 2, 1], "sweep.grid.speed.usual": {}, "seed": 0}
    pgmbm.sweep(spec, out=out, executor=more, overrides=grown)
    assert len(more.labels) == 9 - 4


ONE_CELL = {"sweep.grid": {}, "seed": 0, "train.epochs": 4}


def epochs_run(spec, out, settings, stop_after=None, **keywords):
    """How many epochs a sweep of one cell trains for, and its result unless it is stopped."""
    count, epoch = 0, Loop.epoch

    def counted(loop, report):
        nonlocal count
        if count == stop_after:
            raise KeyboardInterrupt
        count += 1
        epoch(loop, report)

    with mock.patch.object(Loop, "epoch", counted), mock.patch.object(Checkpoint, "is_due"):
        try:
            result = pgmbm.sweep(spec, out=out, overrides=ONE_CELL | settings, **keywords)
        except KeyboardInterrupt as stop:
            return count, stop.__notes__
    return count, result


@pytest.mark.parametrize(
    ("settings", "executor"),
    [
        ({"train.method": "pcd"}, None),
        ({"train.prune": {"n_weights": 6, "fraction": 0.5}}, Recorder()),
    ],
)
def test_a_cell_that_was_cut_short_ends_as_an_unbroken_one(spec, out, settings, executor):
    total, unbroken = epochs_run(spec, out.with_name("unbroken"), settings)
    _, notes = epochs_run(spec, out, settings, total - 1)
    assert f"up to epoch {total - 1}; the same sweep goes on" in notes[0]
    count, resumed = epochs_run(spec, out, settings, executor=executor)
    assert (count, scores(resumed.cells)) == (1, scores(unbroken.cells))
    models = [pgmbm.load(next(f.glob("cells/*/model.npz"))) for f in out.parent.glob("[ou]*")]
    assert models[0].terms() == models[1].terms()
    assert not list(out.rglob("checkpoint*"))


def test_a_stale_checkpoint_is_not_used_and_waits_for_its_settings(spec, out):
    epochs_run(spec, out, {}, 3)
    rows = spec.with_name("rows.csv")
    original = rows.read_text()
    rows.write_text(original.replace("0", "1", 1))
    assert epochs_run(spec, out, {}, 2)[0] == 2
    rows.write_text(original)
    for change in ({"train.epochs": 5}, {"passes": ["dense", "dense"]}, {"train.momentum": 0}):
        assert "up to epoch 2;" in epochs_run(spec, out, change, 2)[1][0]
    assert epochs_run(spec, out, {"evaluate": ["log_z"]})[0] == 1
    assert not list(out.rglob("checkpoint*"))


def test_a_damaged_checkpoint_fails_its_cell_by_name(spec, out):
    epochs_run(spec, out, {}, 2)
    next(out.rglob("checkpoint*")).write_bytes(b"PK")
    with pytest.warns(PgmbmWarning, match=r"checkpoint-\w+\.npz is damaged.*move it away"):
        assert epochs_run(spec, out, {})[1].n_failed == 1


def test_a_worker_without_the_folder_writes_nothing(spec, out):
    (cell,) = cells.plan(spec, ONE_CELL).cells
    assert cells.run_on_worker(cell, out / "cells/0/checkpoint.npz").result.metrics["epochs"] == 4
    assert not out.exists()


def test_a_failed_cell_is_shown_and_tried_again(spec, out):
    grid = {"sweep.grid": {"data.train.path": ["late.csv", "rows.csv"]}, "seed": 0}
    with pytest.warns(PgmbmWarning, match=r"1 of 2 cells failed.*late\.csv"):
        result = pgmbm.sweep(spec, out=out, overrides=grid)
    assert [row["status"] for row in result.rows] == ["failed", "done"]
    assert "failed: cannot read" in result.markdown
    spec.with_name("late.csv").write_text(spec.with_name("rows.csv").read_text())
    again = Recorder()
    result = pgmbm.sweep(spec, out=out, overrides=grid, executor=again)
    assert (len(again.labels), result.n_failed, len(set(scores(result.rows)))) == (1, 0, 1)


def test_stale_cells_are_refused_by_what_changed(spec, out):
    one = {"model.units.h.size": 1, "seed": 0}
    first = pgmbm.sweep(spec, out=out, overrides=one)
    with pytest.raises(PgmbmError, match=r"speed=slow.*train\.epochs was 2 and is now 10"):
        pgmbm.sweep(spec, out=out, overrides=one | {"train.epochs": 10})
    with pytest.raises(PgmbmError, match=r"speed=fast.*train\.tolerance was not set"):
        pgmbm.sweep(spec, out=out, overrides=one | {"sweep.grid.speed.fast.train.tolerance": 1})
    rows = spec.with_name("rows.csv")
    rows.write_text(rows.read_text().replace("0", "1", 1))
    with pytest.raises(PgmbmError, match="the train data changed"):
        pgmbm.sweep(spec, out=out, overrides=one)
    assert (out / "table.md").read_text() == first.markdown
    part = pgmbm.sweep(spec, out=out, overrides=one, only={"speed": "fast"}, replace_stale=True)
    assert [row["status"] for row in part.rows] == ["stale", "done"]
    assert scores(part.rows)[0] is None
    assert scores(part.rows)[1] not in (None, scores(first.rows)[1])


def test_a_file_that_a_pass_reads_counts_by_its_content(spec, out):
    def swept(name):
        passes = ["dense", {"stack": {"path": spec.with_name(name)}}]
        one = {"model.units.h.size": 1, "seed": 0, "passes": passes}
        return pgmbm.sweep(spec, out=out, overrides=one, only={"speed": "slow"})

    for name, seed in (("upper.npz", 0), ("moved.npz", 0), ("other.npz", 1)):
        pgmbm.rbm(1, 1, rng=seed).save(spec.with_name(name))
    assert swept("upper.npz").cells == swept("moved.npz").cells
    spec.with_name("other.npz").replace(spec.with_name("upper.npz"))
    with pytest.raises(PgmbmError, match=r"the file of passes\.1 changed"):
        swept("upper.npz")


def test_a_new_default_keeps_a_cell_and_a_damaged_record_does_not(spec, out):
    only = {"model.units.h.size": 1, "seed": 0, "speed": "slow"}
    path = out / pgmbm.sweep(spec, out=out, only=only).cells[0]["folder"] / "cell.json"
    record = json.loads(path.read_text())
    del record["origin"]["train"]["clamped_sweeps"]
    path.write_text(json.dumps(record))
    assert pgmbm.sweep(spec, out=out, only=only).rows[0]["runs"] == 1
    path.write_text(path.read_text()[:50])
    with pytest.raises(PgmbmError, match=r"cell\.json is damaged"):
        pgmbm.sweep(spec, out=out, only=only)


def test_an_infinite_score_is_kept_in_its_mean(spec, out):
    np.savetxt(spec.with_name("rows.csv"), [[0], [0], [0], [1]], "%d")
    forbidding = {
        "data": {"train": {"path": spec.with_name("rows.csv")}, "cross_validation": {"folds": 2}},
        "model": {"tables": [{"units": ["a"], "values": [0, -np.inf]}]},
        "evaluate": ["log_likelihood"],
        "sweep": {"grid": {"threads": np.arange(1, 2)}},
    }
    for _ in ("run", "read"):
        result = pgmbm.sweep(forbidding, out=out)
        assert (sorted(scores(result.cells)), scores(result.rows)) == ([-np.inf, 0], [-np.inf])


def test_variants_match_the_weights_of_another(spec, out):
    like = {"weights_of": "xbm"}
    machines = {
        "xbm": {"passes": [{"xbm": {"phi": 1}}]},
        "random": {"passes": [{"fixprob": {"n_weights": like}}]},
        "pruned": {"train.prune": {"n_weights": like, "fraction": 0.5}},
        "narrow": {"model.units.h.size": like | {"per": "v"}},
    }
    grid = {"sweep.grid": {"model.units.h.size": [30], "machine": machines}}
    cells = pgmbm.sweep(spec, out=out, overrides=grid).cells
    counts = np.reshape([cell["n_weights"] for cell in cells], (4, 2))
    assert counts[0, 0] != counts[0, 1]
    assert (counts[:3] == counts[0]).all()
    assert (abs(counts[3] - counts[0]) <= 4).all()
    machines["xbm"] = {"passes": [{"xbm": {"phi": 2}}]}
    with pytest.raises(PgmbmError, match=r"machine=random.*weights_of.*phi was 1 and is now 2"):
        pgmbm.sweep(spec, out=out, overrides=grid, only={"machine": "random"})


def test_each_fold_chooses_its_own_settings(spec, out):
    data = {"train": {"path": spec.with_name("rows.csv")}, "validation": {"share": 0.3}}
    choose = {"axes": ["speed"], "greatest": "valid_log_likelihood"}
    settings = {
        "data": data | {"cross_validation": {"folds": 2}},
        "evaluate": [{"log_likelihood": {"on": on}} for on in ("valid", "test")],
        "sweep.choose": choose,
        "model.units.h.size": 1,
        "seed": 0,
    }
    (row,) = pgmbm.sweep(spec, out=out, overrides=settings, only={"speed": "slow"}).rows
    assert (row["status"], row["runs"]) == ("not run", 0)
    for rule, best in (("greatest", max), ("least", min)):
        settings["sweep.choose"] = {"axes": ["speed"], rule: "valid_log_likelihood"}
        result = pgmbm.sweep(spec, out=out, overrides=settings)
        winners = [
            best(result.cells[fold::2], key=lambda cell: cell["valid_log_likelihood"])
            for fold in (0, 1)
        ]
        assert [cell["chosen"] for cell in result.cells] == [c in winners for c in result.cells]
        assert scores(result.rows) == [pytest.approx(np.mean(scores(winners)))]
        assert f"{winners[0]['speed']} (" in result.rows[0]["speed"]
    for change, message in [
        ({"greatest": "test_log_likelihood"}, "flatter"),
        ({"axes": ["sped"]}, "speed"),
        ({"least": "epochs"}, "either least or greatest"),
    ]:
        with pytest.raises(PgmbmError, match=message):
            pgmbm.sweep(spec, overrides=settings | {"sweep.choose": choose | change})
    settings["sweep.choose"] = choose | {"greatest": "valid_likelihood"}
    with pytest.warns(PgmbmWarning, match=r"4 of 4 cells failed.*choose.*valid_log_like"):
        assert pgmbm.sweep(spec, out=out, overrides=settings).rows[0]["status"] == "failed"


def test_folds_hold_out_each_row_once(spec):
    np.savetxt(spec.with_name("rows.csv"), np.arange(11)[:, None] / 7)
    folding = {"data.test": None, "data.cross_validation.folds": 3, "sweep.grid": {}, "seed": 0}
    folding |= {"model.units.v.type": "gaussian"}
    held = []
    for fold in range(3):
        data = load_data(parse(spec, folding | {"data.cross_validation.fold": fold}))
        train, test = (set(np.round(7 * data[s].table.values.ravel())) for s in ("train", "test"))
        assert train == set(range(11)) - test
        held += test
    assert sorted(held) == list(range(11)) != held
    result = pgmbm.sweep(spec, overrides=folding)
    assert [cell["fold"] for cell in result.cells] == [0, 1, 2]
    assert (result.rows[0]["runs"], len(set(scores(result.cells)))) == (3, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sweep": None}, "no sweep section"),
        ({"sweep.grid.train.epocs": [1]}, r"line 9: .*train\.epocs=1.*did you mean 'epochs'"),
        ({"sweep.grid.train.epochs": [1, -1]}, r"train\.epochs=-1: .*epochs must be"),
        ({"sweep.grid.train.epochs": [1, 1.0]}, "repeats a value"),
        ({"sweep.grid.train.epochs": []}, "is empty"),
        ({"sweep.grid.seed": [1]}, r"sweep\.seeds"),
        ({"sweep.seeds": [1, 1]}, "repeats a seed"),
        ({"sweep.seeds": list(range(30_000))}, "120,000 cells"),
        ({"sweep.grid.speed.slow.train.k": {"weights_of": "fst"}}, "did you mean 'fast'"),
        ({"sweep.grid.speed.slow.train.k": {"weights_of": "slow"}}, "leads back"),
        ({"sweep.figures.a": {"kind": "lines", "x": "speed"}}, "lines needs y"),
        ({"sweep.figures.a": {"kind": "degrees", "by": ["sped"]}}, "did you mean 'speed'"),
        ({"sweep.figures": {"a/b": {"kind": "degrees"}}}, "should match pattern"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cell_runs(spec, out, settings, message):
    with pytest.raises(PgmbmError, match=message):
        pgmbm.sweep(spec, out=out, overrides=settings)
    assert not out.exists()


def test_names_stay_text_in_tables_and_every_kind_of_figure(spec, out):
    names = ["=1+1", "a|b <i>\n*c*", r"_$\oops$", "../é"]
    figures = {
        "lines": {"kind": "lines", "x": "n_weights", "y": "log_z", "log": ["n_weights"]},
        "named": {"kind": "lines", "x": "name", "y": "log_z"},
        "heat": {"kind": "heatmap", "x": "name", "y": "train.k", "value": "log_z"},
        "degrees": {"kind": "degrees"},
        "weights": {"kind": "weights", "where": {"name": names[0]}},
        "curve": {"kind": "epochs", "y": "gradient"},
        "typo": {"kind": "lines", "x": "name", "y": "log_zz"},
    }
    section = {"grid": {"name": dict.fromkeys(names), "train.k": [1]}, "figures": figures}
    with pytest.warns(PgmbmWarning, match="figures.typo: .*did you mean 'log_z'"):
        result = pgmbm.sweep(spec, out=out, overrides={"sweep": section})
    assert [path.stem for path in result.figures] == list(figures)[:-1]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in result.figures)
    with (out / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        written = [row["name"] for row in csv.DictReader(file)]
    assert written == ["'=1+1", names[1], names[2], "'../é"]
    assert r"| a\|b \<i\> \*c\* |" in result.markdown
    assert len(list((out / "cells").iterdir())) == 4


def test_the_command_prints_its_table_and_tells_of_failures(spec, monkeypatch):
    monkeypatch.chdir(spec.parent)
    line = "sweep spec.yaml --only speed=fast --only model.units.h.size=[1,3] --seed 1 --json"
    found = CliRunner().invoke(app, line.split())
    assert found.exit_code == 0
    assert [row["runs"] for row in json.loads(found.stdout)["rows"]] == [0, 1, 0, 1]
    line = "sweep spec.yaml --only speed=slow --seed 1 --set sweep.grid.speed.slow.passes.0.dense."
    found = CliRunner().invoke(app, (line + "between=[v,nothing]").split())
    assert (found.exit_code, found.stdout) == (1, Path("runs/spec/table.md").read_text())
    assert found.stdout.count("| failed |") == found.stdout.count("| done |") == 2
    found = CliRunner().invoke(app, ["sweep", "spec.yaml", "--only", "speed=fats"])
    assert (found.exit_code, "did you mean 'fast'" in found.stderr) == (2, True)
