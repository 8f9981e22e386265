"""An option is obeyed or refused."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pgmbm
from pgmbm import PgmbmError
from pgmbm.infer.ais_methods import AIS

ROWS = np.random.default_rng(0).integers(2, size=(12, 3))


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_thermodynamics_gives_ais_the_effort_asked_for(monkeypatch):
    runs, strata = [], AIS.first_runs
    monkeypatch.setattr(AIS, "first_runs", lambda *a: runs.append(strata(*a)) or runs[-1])
    program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0), backend="scipy")
    program.thermodynamics([1, 2], method="gibbs", chains=32, sweeps=20, burn_in=5, rng=0)
    assert [(each.runs[0].chains, each.runs[0].steps) for each in runs] == [(32, 20)]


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
@pytest.mark.slow
def test_without_the_compiler_only_its_backend_is_refused(tmp_path, backend):
    pgmbm.rbm(3, 2, rng=0).save(path := tmp_path / "m.npz")
    line = [sys.executable, "-m", "pgmbm", "anneal", path, "--sweeps", "5", "--backend", backend]
    done = subprocess.run(line, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True)
    expected = (2, True) if backend == "numba" else (0, False)
    assert (done.returncode, b"NUMBA_DISABLE_JIT is set" in done.stderr) == expected
