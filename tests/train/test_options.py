"""A method is one class and one line, and an option is obeyed or refused everywhere."""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import numpy as np
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError
from pgmbm.cli import app
from pgmbm.interop.sklearn import BoltzmannClassifier
from pgmbm.ir.arguments import whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.parameters import mean_statistics, parameters, with_parameters
from pgmbm.spec.schema import json_schema
from pgmbm.train import METHODS
from pgmbm.train.objective import Gradient, Objective
from pgmbm.train.options import Training
from tests.machines import WITHOUT_HIDDEN
from tests.test_docs import ROOT, blocks

ROWS = np.random.default_rng(0).integers(2, size=(12, 3))
VISIBLE = pgmbm.Model.from_terms(dict.fromkeys([(0,), (1,), (2,), (0, 1), (1, 2)], 0.0))
OPTIONS = {"k": 3, "chains": 5, "temperatures": 5, "clamped_sweeps": 3}
OPTIONS |= {"learning_rate": 0.2, "momentum": 0.1}


def uniform_sampler(model, rng):
    return rng.integers(2, size=(4, model.n_units)), np.full(4, 0.25)


def trained(**options):
    """A deep model, so that the clamped phase is sampled too."""
    hidden = dict.fromkeys("gh", pgmbm.Unit("binary", role="hidden"))
    terms = {(0, "g"): 1, (1, "g"): -1, (2, "h"): 1, ("g", "h"): 1}
    program = pgmbm.compile(pgmbm.Model.from_terms(terms, units=hidden), backend="scipy")
    if options.get("method") in WITHOUT_HIDDEN:
        program = pgmbm.compile(VISIBLE)
    program.fit(ROWS, epochs=2, rng=0, **options)
    return program.model


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    "how",
    [
        *({"method": method} for method in (*METHODS, uniform_sampler)),
        {"method": "exact", "optimizer": "lbfgs"},
    ],
    ids=lambda how: "-".join(getattr(value, "__name__", value) for value in how.values()),
)
def test_a_training_option_is_refused_just_where_it_would_change_nothing(how, name, monkeypatch):
    changed = how | {name: OPTIONS[name]}
    with monkeypatch.context() as patch:
        patch.setattr("pgmbm.train.options.ignored", lambda _: {})
        has_effect = trained(**changed) != trained(**how)
    if has_effect:
        assert trained(**changed) != trained(**how)
    else:
        with pytest.raises(PgmbmError, match=f"{name} has no effect with"):
            trained(**changed)


def test_a_spec_refuses_it_too():
    spec = {"model": {"terms": [{"units": ["a"]}]}, "train": {"temperatures": 5}}
    with pytest.raises(PgmbmError, match="train: temperatures has no effect with method 'auto'"):
        pgmbm.run(spec)


def test_an_estimators_own_choices_are_not_held_against_the_user():
    options = {"optimizer": "lbfgs", "center": False, "batch_size": "all"}
    classifier = BoltzmannClassifier(2, backend="scipy", train_options=options, random_state=0)
    assert classifier.fit(ROWS, ROWS[:, 0]).score(ROWS, ROWS[:, 0]) == 1


@pytest.fixture
def importance(monkeypatch):
    """The manual's own example, registered as the manual says."""
    page = ROOT / "docs/architecture.md"
    (source,) = (text for text in blocks(page, "py") if "(Objective)" in text)
    imported = (dataclass, softmax, whole, mean_statistics, with_parameters)
    imported += (Gradient, Objective, InvalidValueError)
    names = {each.__name__: each for each in imported} | {"__name__": __name__}
    exec(source, names)
    monkeypatch.setitem(METHODS, "importance", names["Importance"])


def fitted(**options):
    program = pgmbm.compile(VISIBLE, backend="scipy")
    program.fit(ROWS, **{"epochs": 4, "rng": 0} | options)
    return program.model


@pytest.mark.usefixtures("importance")
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "center": True}, {"parts": 2}])
def test_a_new_method_finds_the_exact_optimum(options):
    best = parameters(fitted(method="exact", optimizer="lbfgs", epochs=100, weight_decay=0.05))
    options = options | {"epochs": 150, "learning_rate": {"start": 0.3, "end": 0}, "momentum": 0.9}
    found = parameters(fitted(method="importance", weight_decay=0.05, **options))
    assert np.abs(best).max() > 0.3
    assert found == pytest.approx(best, abs=0.05)


@pytest.mark.usefixtures("importance")
def test_a_new_method_has_checkpoints_and_workers(tmp_path):
    options = {"method": {"importance": {"draws": 9}}, "parts": 2, "batch_size": 4}
    kept = {"checkpoint": tmp_path / "run.npz"}
    fitted(epochs=2, **options, **kept)
    with ThreadPoolExecutor(2) as pool:
        assert fitted(resume=True, executor=pool, **options, **kept) == fitted(**options)
    with pytest.raises(PgmbmError, match="draws was 9 and is now 8"):
        fitted(resume=True, **options | {"method": {"importance": {"draws": 8}}}, **kept)


@pytest.mark.usefixtures("importance")
def test_specs_and_the_command_line_take_a_new_methods_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgmbm.spec.run.write_report", lambda *_, **__: None)
    np.save("rows.npy", ROWS)
    VISIBLE.save("start.npz")
    spec = {"version": 2, "data": {"train": {"path": "rows.npy"}}, "model": {"path": "start.npz"}}
    spec["train"] = {"method": {"importance": {"draws": 9}}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    change = "train.method.importance.draws"
    line = ["run", "spec.json", "--out", "out", "--set", f"{change}=5"]
    assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0
    expected = pgmbm.run("spec.json", overrides={change: 5}).model
    assert pgmbm.load("out/model.npz") == expected != pgmbm.run("spec.json").model
    assert pgmbm.run("out/spec.yaml").model == expected
    assert "importance" in json.dumps(json_schema()["$defs"]["Training"])
    with pytest.raises(PgmbmError, match="train: k has no effect with method 'importance'"):
        pgmbm.run("spec.json", overrides={"train.k": 2})


@pytest.mark.usefixtures("importance")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "importance", "chains": 2}, "chains has no effect with method 'importance'"),
        ({"method": {"importance": {"draws": 0}}}, "draws must be"),
        ({"method": {"importance": {"draw": 5}}}, "option of importance: 'draw'.*draws"),
        ({"method": {"cd": {"draws": 5}}}, "option of cd: 'draws'"),
        ({"method": {"cd": {"k": 2}}, "k": 3}, "k is given both"),
        ({"method": "importance", "optimizer": "lbfgs"}, "free of noise"),
        ({"method": ["cd"]}, "method must be a name or"),
        ({"method": "pdc"}, "training method 'pdc'"),
        ({"epoch": 3}, "'epoch'.*epochs"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(PgmbmError, match=message):
        fitted(**options)


def test_an_option_inside_the_method_is_the_same_as_one_beside_it():
    assert Training(method={"pcd": {"k": 2, "chains": 5}}) == Training(method="pcd", k=2, chains=5)


def test_fit_has_and_describes_every_option():
    keywords = inspect.signature(pgmbm.Program.fit).parameters
    defaults = {option.name: option.default for option in fields(Training)}
    assert {name: keywords[name].default for name in defaults} == defaults
    section = inspect.getdoc(pgmbm.Program.fit).partition("---\n")[2].partition("\nReturns")[0]
    heads = [line for line in section.splitlines() if not line.startswith(" ")]
    assert ", ".join(["self", *heads]).split(", ") == list(keywords)
