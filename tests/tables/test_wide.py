"""`fit` on wide sparse data: what it reads, what it stores, and how its work grows."""

import json
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import special

import pgmbm
from benchmarks.scale import documents
from pgmbm import backends
from pgmbm.ir import rows as lazy
from pgmbm.tables import recipes
from tests.tables.test_fit import call, fit, folder  # noqa: F401 (it is a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:on the .* worse than independent")

JOINED = 10
QUICK = {"backend": "scipy", "seed": 0}


@pytest.fixture(autouse=True)
def small_core(monkeypatch):
    monkeypatch.setattr(recipes, "JOINED_COLUMNS", JOINED)
    monkeypatch.setattr(recipes, "_MOST_HIDDEN", 3)


@pytest.mark.slow
def test_counts_in_a_libsvm_file_are_fitted_scored_and_drawn():
    rows = documents(100, 12_000)
    with Path("words.svm").open("w") as file:
        for number, row in enumerate(rows):
            cells = (f"{i + 1}:{n}" for i, n in zip(row.indices, row.data, strict=True))
            print(number % 2 * 2 - 1, *cells, file=file)
    with pytest.warns(pgmbm.PgmbmWarning, match="read as bits"):
        pgmbm.fit("words.svm", **QUICK)
    metrics, told = fit("words.svm --binarize positive --test words.svm")
    assert f"the {JOINED} that vary most" in told
    scored = call("score out/model.npz words.svm --binarize positive --backend scipy --json")
    found = json.loads(scored.stdout)["log_likelihood"]
    assert found == pytest.approx(metrics["test_log_likelihood"])
    again = pgmbm.run("out/spec.yaml")
    assert again.model == pgmbm.load("out/model.npz")
    assert call("sample out/model.npz -n 50 --seed 0 --out drawn.npy").exit_code == 0
    assert np.load("drawn.npy").sum(axis=1).mean() == pytest.approx(rows.nnz / 100, rel=0.1)


def test_gaps_and_weights_count_and_the_history_scores_whole_rows():
    rows = (documents(60, 3000) > 0).astype(float)
    rows.data[::50] = np.nan
    bare = pgmbm.xbm(3000, 3, rng=0).with_factors(np.empty((0, 2), int), [])
    passes = [pgmbm.passes.Neighborhoods(max_features=JOINED)]
    program = pgmbm.compile(bare, passes, data=rows, rng=0, backend="scipy")
    joined = np.unique(program.model.factors(2)[0][:, 0])
    assert len(joined) == JOINED
    assert np.nanmean(rows[:, joined].toarray(), axis=0).min() > 0.1
    weights = np.arange(60) < 30
    history = program.fit(rows, epochs=2, valid=rows[:9], sample_weight=weights, rng=0)
    assert history[-1].valid_log_likelihood == pytest.approx(program.log_likelihood(rows[:9]).value)
    rates = special.expit(np.delete(program.model.factors(1)[1][:3000], joined))
    counts = np.delete(rows[:30].toarray(), joined, axis=1)
    assert np.ptp(rates[(counts == 0).all(axis=0)]) < 1e-9  # whatever the other rows hold
    assert rates.sum() == pytest.approx(np.nanmean(counts, axis=0).sum(), rel=0.01)


def work_of(n_rows, width):
    """The cells that are made dense, the most units in a chain, and the most bytes held."""
    rows, cells = documents(n_rows, width) > 0, []

    def dense_rows(*arguments, plain=lazy._dense_rows):
        cells.append((found := plain(*arguments)).size)
        return found

    with (
        mock.patch.object(lazy, "_dense_rows", dense_rows),
        mock.patch.object(backends, "build", wraps=backends.build) as build,
    ):
        tracemalloc.start()
        try:
            fitted = pgmbm.fit(rows, out=f"out{width}", **QUICK)
            fitted.log_prob(rows), fitted.transform(rows), fitted.sample(1, rng=0)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    return sum(cells), max(each.args[1].layout.n_rows for each in build.call_args_list), peak


@pytest.mark.slow
def test_work_does_not_grow_with_rows_times_columns():
    (cells, units, _), (more_cells, more_units, peak) = work_of(500, 20_000), work_of(500, 200_000)
    assert more_cells < 1.2 * cells < 500 * 20_000
    assert units == more_units < 2 * JOINED
    assert peak < 500 * 200_000  # a byte for each cell
