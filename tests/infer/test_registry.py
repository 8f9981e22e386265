"""A method is one class and one line, and its options are obeyed or refused everywhere."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp
from typer.testing import CliRunner

import pgmbm
from pgmbm import Budget, PgmbmError, PgmbmWarning
from pgmbm.cli import app
from pgmbm.infer.ais_methods import AIS
from pgmbm.infer.estimate import estimate
from pgmbm.infer.method import Method, Question
from pgmbm.infer.registry import METHODS
from pgmbm.ir.arguments import whole
from pgmbm.ir.errors import InvalidValueError
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.usefixtures("loose_bounds")

SECTION = {"terms": [{"units": ["a", "b"], "weight": 1.0}]}
MODEL, LOG_Z = pgmbm.Model.from_terms({("a", "b"): 1.0}), np.log(3 + np.e)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("model.npz")


@pytest.fixture
def uniform(monkeypatch):
    """The manual's own example, registered as the manual says."""
    page = ROOT / "docs/architecture.md"
    (source,) = (text for text in blocks(page, "py") if "(Method)" in text)
    imported = (dataclass, logsumexp, estimate, whole, Method, Question, InvalidValueError)
    names = {each.__name__: each for each in imported} | {"np": np, "__name__": __name__}
    exec(source, names)
    monkeypatch.setitem(METHODS, "uniform", names["Uniform"])
    return names["Uniform"]


def from_python(method, **options):
    return pgmbm.compile(MODEL, backend="scipy").log_partition(method=method, rng=0, **options)


def from_spec(method, **options):
    entry = {"log_z": {"method": method, **options}}
    metrics = pgmbm.run({"model": SECTION, "backend": "scipy", "evaluate": [entry]}).metrics
    return estimate(metrics["log_z"], metrics["log_z_stderr"], "")


def from_command_line(method, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    text = method if isinstance(method, str) else json.dumps(method)
    line = ["logz", "model.npz", "--method", text, "--seed=0", "--backend=scipy", "--json", *flags]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    if result.exit_code:
        raise PgmbmError(result.stderr)
    found = json.loads(result.stdout)
    return estimate(found["log_z"], found["stderr"], found["method"])


every_way = pytest.mark.parametrize("ask", [from_python, from_spec, from_command_line])


@every_way
def test_a_new_method_is_reached_with_its_own_options(uniform, ask):
    usual, longer = ask("uniform"), ask({"uniform": {"draws": 100 * uniform.draws}})
    assert usual.stderr / longer.stderr == pytest.approx(10, rel=0.2)
    assert abs(longer.value - LOG_Z) < 5 * longer.stderr
    with pytest.raises(PgmbmError, match="sweeps has no effect with method 'uniform'; give draws"):
        ask("uniform", sweeps=5)
    with pytest.raises(PgmbmError, match="draws must be"):
        ask({"uniform": {"draws": 1}})


def test_a_new_method_serves_the_queries_that_it_can_answer_and_no_other(uniform):
    program = pgmbm.compile(MODEL)
    found = program.log_prob([[1, 1], [0, np.nan]], method=uniform(draws=10**4), rng=0)
    assert found.method == "uniform"
    assert (np.abs(found.value - np.log([np.e, 2]) + LOG_Z) < 5 * found.stderr).all()
    with pytest.raises(PgmbmError, match="method 'uniform'"):
        program.marginals(method="uniform")


def test_auto_takes_the_first_method_that_answers(uniform, monkeypatch):
    monkeypatch.setattr("pgmbm.infer.registry.METHODS", {"uniform": uniform} | METHODS)
    clique = pgmbm.Model.from_terms({(i, j): 0.01 for i in range(30) for j in range(i)})
    program = pgmbm.compile(clique, backend="scipy", budget=Budget(seconds=1e-6))
    assert program.log_partition(rng=0).method == "uniform"


def test_an_unregistered_class_is_not_swapped_for_the_one_of_its_name():
    class Longer(AIS):
        pass

    with pytest.raises(PgmbmError, match="Longer is not registered"):
        from_python(Longer())


@every_way
@pytest.mark.parametrize("option", ["chains", "sweeps", "target_error"])
def test_an_exact_answer_refuses_the_options_of_sampling(ask, option):
    with pytest.raises(PgmbmError, match=f"{option} has no effect with method 'exact'"):
        ask("exact", **{option: 5})
    assert ask("auto", **{option: 5}).value == pytest.approx(LOG_Z)


@every_way
def test_an_option_may_stand_beside_the_name_or_under_it_but_not_disagree(ask):
    beside = ask("ais", sweeps=20, chains=64)
    assert ask({"ais": {"sweeps": 20}}, chains=64).value == beside.value
    with pytest.raises(PgmbmError, match="sweeps is given as 20 and as 30"):
        ask({"ais": {"sweeps": 20}}, sweeps=30)


def test_a_stored_sweep_that_gave_an_exact_method_chains_keeps_its_cells(monkeypatch):
    spec = {"model": SECTION, "evaluate": [{"log_z": {"method": "exact"}}], "sweep": {"seeds": [0]}}
    first = pgmbm.sweep(spec, out="sweep")
    (record,) = Path("sweep").rglob("cell.json")
    stored = json.loads(record.read_text())
    stored["origin"]["version"] = 1
    stored["origin"]["evaluate"][0]["log_z"]["chains"] = 8
    record.write_text(json.dumps(stored))

    old = spec | {"evaluate": [{"log_z": {"method": "exact", "chains": 8}}]}
    Path("old.json").write_text(json.dumps(old))  # with no version, a file is of the first
    monkeypatch.delattr("pgmbm.spec.sweeps.run.run_cell")
    with pytest.warns(PgmbmWarning, match="no effect with method 'exact'"):
        assert pgmbm.sweep("old.json", out="sweep").cells == first.cells
