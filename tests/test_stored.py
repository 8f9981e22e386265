"""What release 0.1.0 stored opens whole, and its checkpoints resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning
from pgmbm.cli import app
from tests import release_0_1 as release


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "fixtures" / "release_0.1.0", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setattr("pgmbm.spec.run.write_report", lambda *a, **k: None)


def told_of_chains():
    return pytest.warns(PgmbmWarning, match="train.chains has no effect with method 'cd'")


def test_a_model_has_the_score_that_was_stored_with_it():
    rows = pgmbm.load_dataset("digits")[:60] >= 8
    score = pgmbm.compile(pgmbm.load("run/model.npz"), backend="scipy").log_likelihood(rows)
    stored = json.loads(Path("run/metrics.json").read_text())
    assert score.value == pytest.approx(stored["train_log_likelihood"])


def test_a_resolved_spec_runs_and_its_checkpoint_goes_on():
    more = {"train.epochs": 4}
    with told_of_chains():
        unbroken = pgmbm.run("run/spec.yaml", overrides=more)
    with told_of_chains():
        resumed = pgmbm.run("run/spec.yaml", overrides=more, out="run", resume=True)
    assert resumed.model.terms() == pytest.approx(unbroken.model.terms(), abs=1e-5)
    assert pgmbm.run("run/spec.yaml").model == unbroken.model  # now of version 2, with no warning


def test_a_spec_file_without_a_version_is_of_the_first():
    spec = {key: value for key, value in release.RUN.items() if key != "version"}
    Path("bare.json").write_text(json.dumps(spec))
    with told_of_chains():
        model = pgmbm.run("bare.json").model
    assert model.terms() == pytest.approx(pgmbm.load("run/model.npz").terms(), abs=1e-5)


def test_a_run_that_does_not_say_what_it_came_from_is_kept():
    before = Path("run/model.npz").read_bytes()
    with told_of_chains(), pytest.raises(PgmbmError, match="--overwrite"):
        pgmbm.run(release.RUN, out="run")
    assert Path("run/model.npz").read_bytes() == before


def test_a_checkpoint_with_gaps_goes_on_and_then_holds_no_row():
    def holds_rows():
        with np.load("gaps.npz") as archive, np.errstate(invalid="ignore"):
            return np.isin(archive["estimator/positive_rows"], (0, 1)).any()

    assert holds_rows()
    program = release.program()
    program.fit(release.ROWS, epochs=4, checkpoint="gaps.npz", resume=True, **release.OPTIONS)
    expected = pgmbm.load("gaps_after_4_epochs.npz").terms()
    assert program.model.terms() == pytest.approx(expected, abs=1e-5)
    assert not holds_rows()


@pytest.mark.parametrize("name", release.STATES)
def test_every_kind_of_state_is_taken_up(name):
    backend, options = release.STATES[name]
    shutil.copy(f"{name}.npz", "copy.npz")
    kept, longer = release.program(backend), release.program(backend)
    done = kept.fit(release.ROWS, epochs=2, checkpoint="copy.npz", resume=True, **options)
    assert kept.model.terms() == pytest.approx(pgmbm.load(f"{name}_model.npz").terms())
    more = longer.fit(release.ROWS, epochs=3, checkpoint=f"{name}.npz", resume=True, **options)
    assert (len(more), more[0], more[1]) == (3, done[0], done[1])
    assert longer.model != kept.model


@pytest.mark.parametrize("line", [release.FIT, ["run", "fit/spec.yaml", "--out", "fit"]])
def test_a_tables_run_goes_on_to_the_stored_model_and_scores(line):
    model, stored = pgmbm.load("fit/model.npz"), json.loads(Path("fit/metrics.json").read_text())
    result = CliRunner().invoke(app, [*line, "--resume", "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert pgmbm.load("fit/model.npz").terms() == pytest.approx(model.terms())
    name = "valid_log_likelihood"
    assert json.loads(result.stdout)[name] == pytest.approx(stored[name])


def test_a_sweeps_cells_are_kept(monkeypatch):
    monkeypatch.delattr("pgmbm.spec.sweeps.run.run_cell")
    with told_of_chains():
        result = pgmbm.sweep(release.SWEEP, out="sweep")
    assert [cell["status"] for cell in result.cells] == ["done", "done"]
    grid = {"train.method": ["cd"]}
    newer = release.RUN | {"version": 2, "train": {"epochs": 2}, "sweep": {"grid": grid}}
    assert pgmbm.sweep(newer, out="sweep").cells == result.cells[:1]
