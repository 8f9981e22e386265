import json
import re
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm.cli import app

CHAIN = """\
model:
  unit_type: spin
  terms:
    - {units: [a, b], weight: J}
    - {units: [b, c], weight: J}
"""
TRAINING = """\
data: {train: {path: rows.csv}, test: {path: rows.csv}}
model: {units: {v: {type: gaussian}, h: {role: hidden, size: 2}}}
passes: [dense]
train: {epochs: 2}
evaluate: [log_likelihood]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "chain.yaml": CHAIN,
        "training.yaml": TRAINING,
        "rows.csv": "x,y\n0.5,1\n-1,2\n0,0\n",
        "table.uai": "MARKOV 2 2 3 1 2 0 1 6 1 2 3 4 5 6",
        "table.evid": "1 0 1",
        "square.gset": "4 4\n1 2 1\n2 3 1\n3 4 1\n1 4 1\n",
        "small.qubo": "p qubo 0 2 2 1\n0 0 3\n1 1 -2\n0 1 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def call(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def answer(line):
    """The command's JSON, having checked that its text form works too."""
    plain, as_json = call(line), call(line + " --json")
    assert (plain.exit_code, as_json.exit_code) == (0, 0), plain.stderr
    return json.loads(as_json.stdout, parse_constant=pytest.fail)


def test_version():
    assert re.fullmatch(r"pgmbm \d+\.\d+\S*\n", call("--version").stdout)


@pytest.mark.slow
def test_run_score_sample_and_inspect(folder):
    ran = answer("run training.yaml --set train.epochs=3 --seed 4 --out out")
    assert (ran["n_weights"], ran["epochs"], ran["log_z_stderr"]) == (4, 3, 0)
    assert ran["train_seconds"] > 0
    (folder / "shuffled.csv").write_text("y;x\r\n1;0,5\r\n2;-1\r\n0;0\r\n")
    scored = answer("score out/model.npz shuffled.csv --out each.csv")
    assert scored["log_likelihood"] == pytest.approx(ran["test_log_likelihood"])
    assert (scored["exact"], scored["stderr"], scored["n_rows"]) == (True, 0, 3)
    each = np.loadtxt(
        (folder / "each.csv").read_text().replace(",", ".").split()[1:], delimiter=";"
    )
    assert each[:, 0].mean() == pytest.approx(scored["log_likelihood"])
    lines = call("sample out/model.npz -n 4 --given y=7 --seed 0").stdout.splitlines()
    assert (lines[0], len(lines), lines[1].split(",")[1]) == ("x,y", 5, "7.0")
    assert answer("sample out/model.npz --hidden")["labels"] == ["x", "y", "h[0]", "h[1]"]
    assert answer("inspect out/model.npz")["n_parameters"] == 8


def test_sums_over_a_uai_model(folder):
    assert answer("logz table.uai --out PR")["log_z"] == pytest.approx(np.log(21))
    assert float((folder / "PR").read_text().split()[1]) == pytest.approx(np.log10(21))
    assert answer("logz table.uai --evidence table.evid")["log_z"] == pytest.approx(np.log(15))
    estimated = answer("logz table.uai --method ais --sweeps 50 --seed 0")
    assert (estimated["exact"], estimated["log_z"]) == (False, pytest.approx(np.log(21), abs=0.05))
    assert "+/-" in call("logz table.uai --method ais --sweeps 50").stdout
    found = answer("marginals table.uai --out MAR")
    assert (found["marginals"][0], found["exact"]) == (pytest.approx([6 / 21, 15 / 21]), True)
    (folder / "given.json").write_text('{"1": 0}')
    best = answer("map table.uai --evidence given.json --out MAP")
    assert (best["state"], best["energy"]) == ([1, 0], pytest.approx(-np.log(4)))
    assert (folder / "MAP").read_text().split() == ["MAP", "2", "1", "0"]


def test_a_spec_is_a_model_with_parameters():
    assert answer("logz chain.yaml --param J=1 --temperature 2")["log_z"] == pytest.approx(2.319671)
    curves = answer("thermo chain.yaml --param J=1 --temperatures 1:2:2")
    assert curves["energy"] == pytest.approx(-2 * np.tanh([1, 0.5]))
    assert answer("inspect chain.yaml")["symbols"] == ["J"]


def test_decimate_in_numbers_and_in_symbols():
    numeric = answer("decimate chain.yaml --param J=0.5 --units b")["terms"]
    assert numeric[1] == {"units": ["a", "c"], "weight": pytest.approx(np.log(np.cosh(1)) / 2)}
    symbolic = answer('decimate chain.yaml --symbolic --units ["b"] --temperature T --out d.npz')
    assert symbolic["terms"][1]["weight"] == "T*log(cosh(2*J/T))/2"
    found = answer("logz d.npz --param J=1 --param T=2 --temperature 2")
    assert (found["log_z"], found["warnings"]) == (pytest.approx(2.319671), [])
    assert r"\cosh" in call("decimate chain.yaml --units b --latex").stdout
    assert "J_a_b" in call("decimate chain.yaml --param J=1 --units b --symbolic").stdout
    assert len(answer("decimate table.uai --units 0 --tables")["tables"][0]["values"]) == 3


def test_anneal_reports_the_problem_s_own_objective():
    assert answer("anneal square.gset --seed 0")["objective"] == 4
    assert answer("anneal small.qubo --seed 0")["objective"] == -2
    found = answer("anneal small.qubo --maximize --reads 4 --sweeps 10")
    assert (found["objective"], found["best_state"]) == (3, [1, 0])


@pytest.mark.parametrize("command", ["map", "anneal --sweeps 5 --backend scipy"])
def test_a_best_state_is_printed_by_label_with_its_objective(command):
    units = {"light": pgmbm.Unit("categorical", names=["red", "green"])}
    rule = {"rule": pgmbm.Constraint({"go": 1, pgmbm.State("light", "green"): -1}, at_most=0)}
    pgmbm.Model.from_terms({"go": 2}, units=units, constraints=rule).save("light.npz")
    assert re.match(r"light +green\ngo +1\n\nenergy +-2 ", call(f"{command} light.npz").stdout)
    assert answer(f"{command} light.npz --given light=red")["values"] == ["red", 0]
    assert re.search(r"cut +4 \((exact|proven optimal)\)", call(f"{command} square.gset").stdout)
    assert answer(f"{command} small.qubo --maximize")["objective"] == 3
    assert answer("marginals light.npz")["states"] == [["red", "green"], None]
    answer("convert light.npz light.qubo --lower")
    assert answer(f"{command} light.qubo")["labels"][:2] == [["light", "red"], ["light", "green"]]


def test_convert_and_schema():
    answer("convert table.uai table.npz")
    assert pgmbm.load("table.npz") == pgmbm.load("table.uai")
    assert "train" in answer("schema")["properties"]


def test_warnings_go_to_stderr():
    call("decimate chain.yaml --param J=1 --units b --out d.npz")
    result = call("logz d.npz --temperature 2 --json")
    assert result.stderr.startswith("warning: this model was decimated")
    assert json.loads(result.stdout)["exact"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("logz missing.npz", "missing.npz"),
        ("logz chain.yaml", "--param J=1"),
        ("logz chain.yaml --param K=1", "unknown symbol 'K'"),
        ("logz chain.yaml --param J", "NAME=VALUE"),
        ("logz table.uai --given 0=5", "a binary unit is 0 or 1"),
        ("logz table.uai --method gibbs", "unknown method"),
        ("logz table.uai --backend gpu", "unknown backend"),
        ("logz table.uai --out table.uai/PR", "cannot write"),
        ("score table.uai rows.csv", "rows.csv"),
        ("decimate table.uai --units 7", "unknown unit"),
        ("thermo table.uai --temperatures 1,cold", "needs a number"),
        ("run training.yaml --set train.epochs=many", "train.epochs"),
        ("run training.yaml --out rows.csv", "cannot write"),
    ],
)
def test_a_mistake_exits_2_with_one_line(line, message):
    result = call(line + " --json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.slow
def test_divergence_and_truncation_spare_a_good_result(folder):
    answer("run training.yaml --out out")
    results = [folder / "out" / name for name in ("model.npz", "metrics.json", "spec.yaml")]
    before = {path: path.read_bytes() for path in results}
    diverging = "--set train.learning_rate=50 --set train.epochs=99"
    result = call(f"run training.yaml --out out --overwrite {diverging}")
    assert (result.exit_code, "diverged" in result.stderr) == (2, True)
    assert {path: path.read_bytes() for path in results} == before
    (folder / "cut.npz").write_bytes(before[folder / "out/model.npz"][:-40])
    result = subprocess.run(
        [sys.executable, "-m", "pgmbm", "logz", "cut.npz"], capture_output=True, text=True
    )
    assert (result.returncode, "truncated" in result.stderr) == (2, True)
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_any_label_can_be_printed_to_any_pipe(folder, monkeypatch):
    pgmbm.Model.from_terms({"ж": 1.0}).save("m.npz")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    shown = subprocess.check_output([sys.executable, "-m", "pgmbm", "sample", "m.npz"])
    assert shown.decode().splitlines()[0] == "ж"
