"""An option is obeyed or refused."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pgmbm
from pgmbm import PgmbmError
from pgmbm.infer.ais import AIS
from pgmbm.interop.sklearn import BoltzmannClassifier
from pgmbm.train.options import Method

ROWS = np.random.default_rng(0).integers(2, size=(12, 3))
OPTIONS = {"k": 3, "chains": 5, "temperatures": 5, "clamped_sweeps": 3}
OPTIONS |= {"learning_rate": 0.2, "momentum": 0.1}


def uniform_sampler(model, rng):
    return rng.integers(2, size=(4, model.n_units)), np.full(4, 0.25)


def trained(**options):
    """A deep model, so that the clamped phase is sampled too."""
    hidden = dict.fromkeys("gh", pgmbm.Unit("binary", role="hidden"))
    terms = {(0, "g"): 1, (1, "g"): -1, (2, "h"): 1, ("g", "h"): 1}
    program = pgmbm.compile(pgmbm.Model.from_terms(terms, units=hidden), backend="scipy")
    program.fit(ROWS, epochs=2, rng=0, **options)
    return program.model


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    "how",
    [
        *({"method": method} for method in (*Method.__args__, uniform_sampler)),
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
    with pytest.raises(PgmbmError, match="train: temperatures has no effect with method 'cd'"):
        pgmbm.run(spec)


def test_an_estimators_own_choices_are_not_held_against_the_user():
    options = {"optimizer": "lbfgs", "center": False, "batch_size": "all"}
    classifier = BoltzmannClassifier(2, backend="scipy", train_options=options, random_state=0)
    assert classifier.fit(ROWS, ROWS[:, 0]).score(ROWS, ROWS[:, 0]) == 1


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_thermodynamics_gives_ais_the_effort_asked_for(monkeypatch):
    runs, log_sums = [], AIS.log_sums
    monkeypatch.setattr(AIS, "log_sums", lambda *a: runs.append(log_sums(*a)) or runs[-1])
    program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0), backend="scipy")
    program.thermodynamics([1, 2], method="gibbs", chains=32, sweeps=20, burn_in=5, rng=0)
    assert [(run.diagnostics["chains"], run.diagnostics["sweeps"]) for run in runs] == [
        (32, 20)
    ] * 2


@pytest.mark.parametrize("name", ["burn_in", "thin"])
def test_a_sum_refuses_what_only_chains_in_equilibrium_have(name):
    program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
    with pytest.raises(PgmbmError, match=f"{name} has no effect"):
        program.log_partition(method="ais", **{name: 5})
    with pytest.raises(PgmbmError, match=f"{name} has no effect"):
        program.log_prob(ROWS, **{name: 5})


@pytest.mark.parametrize("name", ["sweeps", "thin", "target_error"])
def test_a_drawn_fill_refuses_what_only_averages_have(name):
    program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
    with pytest.raises(PgmbmError, match=f"{name} has no effect .*; give chains or burn_in$"):
        program.impute([[1, np.nan, 0]], "draw", method="gibbs", **{name: 5})


@pytest.mark.parametrize("backend", ["numba", "scipy"])
def test_without_the_compiler_only_its_backend_is_refused(tmp_path, backend):
    pgmbm.rbm(3, 2, rng=0).save(path := tmp_path / "m.npz")
    line = [sys.executable, "-m", "pgmbm", "anneal", path, "--sweeps", "5", "--backend", backend]
    done = subprocess.run(line, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True)
    expected = (2, True) if backend == "numba" else (0, False)
    assert (done.returncode, b"NUMBA_DISABLE_JIT is set" in done.stderr) == expected
