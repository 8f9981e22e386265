"""No command replaces its input or another run, and no file is written under a wrong name."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import pgmbm
from pgmbm.cli import app

SPEC = """\
backend: scipy
data: {train: {path: rows.csv}}
model: {units: {v: {}, h: {role: hidden, size: 2}}}
passes: [dense]
train: {epochs: 1}
"""
REFUSED = [
    *(f"{name} m.npz --out m.npz" for name in ("logz", "marginals", "map", "sample")),
    *(f"{name} m.npz --evidence e.csv --out e.csv" for name in ("logz", "marginals", "map")),
    "sample m.npz --evidence e.csv --out e.csv",
    "logz m.npz --out link.npz",
    "logz m.npz --out old/../hard.npz",
    "logz my.yaml --out rows.csv",
    "sample my.yaml --out rows.csv",
    "decimate m.npz --units h --out m.npz",
    "convert m.npz m.npz",
    "contacts m.npz --out m.npz",
    "mutations m.npz --wild-type e.csv --out e.csv",
    "convert onward.yaml old/model.npz",
    "score m.npz rows.csv --out rows.csv",
    "score m.npz nltcs --out nltcs.npz",
    "impute m.npz rows.csv --out rows.csv",
    "predict m.npz rows.csv --column a --out rows.csv",
    "impute m.npz rows.csv --out m.npz --overwrite",
    "run onward.yaml --out old",
    "run onward.yaml --out old --overwrite",
    "run spec.yaml --out .",
    "fit old/checkpoint.npz --out old",
    "sweep grid.yaml --out old",
]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGMBM_DATA", str(tmp_path))
    monkeypatch.setattr("pgmbm.spec.run.write_report", lambda *a, **k: None)
    Path("old").mkdir()
    for name in ("m.npz", "old/model.npz"):
        pgmbm.rbm(2, 2, rng=0).save(name)
    Path("link.npz").symlink_to("m.npz")
    Path("hard.npz").hardlink_to("m.npz")
    for name in ("old/checkpoint.npz", "nltcs.npz"):
        np.savez(name, np.tile(np.eye(2), (20, 1)))
    texts = {
        "rows.csv": "0,1\n1,1\n1,0\n",
        "old/table.csv": "0,1\n1,1\n",
        "e.csv": '{"v[0]": 1}',
        "my.yaml": SPEC,
        "spec.yaml": SPEC,
        "onward.yaml": "model: {path: old/model.npz}",
        "grid.yaml": SPEC.replace("rows", "old/table") + "sweep: {seeds: [0]}",
    }
    for name, text in texts.items():
        Path(name).write_text(text)


def call(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(line):
    """The message, having checked that no file was touched."""
    before, message = contents(), call(line, status=2).stderr
    assert contents() == before
    return message


@pytest.mark.parametrize("line", REFUSED)
def test_an_output_that_is_an_input_is_refused(line):
    assert "would overwrite the input" in refusal(line)


def test_every_command_with_an_output_is_among_those_tried():
    commands = get_command(app).commands.items()
    writers = {n for n, c in commands if {"out", "target"} & {p.name for p in c.params}}
    assert writers == {line.split()[0] for line in REFUSED}


@pytest.mark.parametrize(
    ("out", "cause"), [("no/z.PR", "there is no folder no"), ("old", "it is a folder")]
)
def test_an_output_without_a_place_is_refused_before_the_work(out, cause):
    assert cause in refusal(f"logz absent.uai --out {out}")


def test_tables_whose_names_differ_after_a_dot_get_a_folder_each():
    for year in (2023, 2024):
        np.savetxt(f"sales.{year}.csv", np.random.default_rng(year).integers(2, size=(150, 2)))
        answer = json.loads(call(f"fit sales.{year}.csv --seconds 9 --json").stdout)
        assert Path(answer["out"]) == Path(f"runs/sales.{year}")
    call("fit sales.2023.csv --seconds 9")
    assert "holds the results of another run" in refusal("fit sales.2023.csv --out runs/sales.2024")


def test_a_run_replaces_itself_and_no_other():
    call("run my.yaml")
    call("run my.yaml --threads 1")
    call("run runs/my/spec.yaml --out runs/my")
    assert "train.epochs was 1 and is now 2" in refusal("run my.yaml --set train.epochs=2")
    call("run runs/my/spec.yaml --out runs/my --set train.epochs=2 --resume")
    Path("rows.csv").write_text("0,0\n1,1\n1,0\n")
    assert "the train data changed" in refusal("run my.yaml --set train.epochs=2")
    assert "cannot resume" in refusal("run my.yaml --set train.epochs=2 --resume")
    Path("runs/my/checkpoint.npz").unlink()
    assert "another run" in refusal("run my.yaml --resume")
    before = pgmbm.load("runs/my/model.npz")
    call("run my.yaml --overwrite")
    assert pgmbm.load("runs/my/model.npz") != before


def test_a_runs_spec_is_an_input_once_it_has_been_worked_on():
    call("run my.yaml")
    with Path("runs/my/spec.yaml").open("a") as file:
        file.write("# my notes\n")
    assert "overwrite the input" in refusal("run runs/my/spec.yaml --out runs/my --overwrite")


def test_a_users_files_with_the_names_of_outputs_are_copied_first():
    assert "kept as spec.kept.yaml" in call("run my.yaml --out .").stderr
    assert "kept" not in call("run my.yaml --out .").stderr
    assert Path("spec.kept.yaml").read_text() == SPEC
    call("sweep my.yaml --set sweep.seeds=[0] --out old")
    assert Path("old/table.kept.csv").read_text() == "0,1\n1,1\n"


@pytest.mark.parametrize("name", ["m.lp", "m.mps", "m.json", "m.txt", "m.npz.gz", "m.gz"])
def test_a_model_is_not_saved_under_the_name_of_another_format(name):
    model = pgmbm.load("m.npz")
    with pytest.raises(pgmbm.PgmbmError, match="its extension names no format"):
        model.save(name)
    assert "its extension names no format" in refusal(f"decimate m.npz --units h --out {name}")
    assert not Path(name).exists()
    model.save(name, format="npz")
    model.save("bare")
    assert pgmbm.load(name) == pgmbm.load("bare") == model
