"""A backend that is added as docs/architecture.md says, with only the methods that it must have."""

import numpy as np
import pytest

import pgmbm
from pgmbm.backends import BACKENDS, Backend
from pgmbm.backends.interface import Kernels
from pgmbm.backends.scipy.kernels import ScipyKernels


def _borrowed(name):
    return lambda self, *given, **named: getattr(self.inner, name)(*given, **named)


def _begin(self, plan, threads):
    Kernels.__init__(self, plan, threads)
    self.inner = ScipyKernels(plan)


Least = type(
    "Least",
    (Kernels,),
    {"name": "least", "__init__": _begin} | {n: _borrowed(n) for n in Kernels.__abstractmethods__},
)


def test_it_serves_every_kind_of_job(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "least", Backend(f"{__name__}:Least", pace=(1e-9, 1e-4)))
    rows = np.random.default_rng(0).random((60, 6)) < 0.2
    program = pgmbm.compile(pgmbm.rbm(6, 3, rng=0), backend="least")
    history = program.fit(rows, method="pcd", epochs=100, checkpoint=tmp_path / "run.npz", rng=0)
    assert history.backend == "least"
    exact = program.log_partition()
    assert exact.exact
    unclipped = pgmbm.compile(program.model, backend="least", budget=pgmbm.Budget(seconds=1e-9))
    found = unclipped.log_partition(sweeps=100, rng=0)
    assert found.value == pytest.approx(exact.value, abs=0.05)
    for method in ("gibbs", "tempering"):
        drawn = program.sample(1000, method=method, burn_in=200, thin=1, rng=0)
        assert drawn.mean() == pytest.approx(rows.mean(), abs=0.05)
    solutions = program.anneal(sweeps=50, rng=0)
    assert (solutions.backend, solutions.best_energy) == (
        "least",
        pytest.approx(program.map().energy),
    )
