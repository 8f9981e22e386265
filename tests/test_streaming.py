"""Sparse matrices and memory maps are read a few rows at a time."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse, stats

import pgmbm
from pgmbm import Model, PgmbmError, Unit, passes
from pgmbm.infer import gibbs, mcmc
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.parameters import parameters
from pgmbm.ir.units import Units
from pgmbm.passes.neighborhoods import features_of
from pgmbm.spec.data import load_data
from pgmbm.spec.measures import Agreement
from pgmbm.spec.parse import parse
from pgmbm.tables.matrices import Table
from tests.machines import mixed

ROWS = np.array([[1, 0, 2, 0], [-1, 1, 0, -1.5], [1, 0, np.nan, 0], [1, np.nan, 0, 0]])


def with_a_stored_zero_and_a_split_entry(rows):
    matrix = sparse.coo_array(rows)
    values = np.append(matrix.data, [0, 3, -3])
    places = np.append(matrix.row, [0, 1, 1]), np.append(matrix.col, [1, 0, 0])
    return sparse.coo_array((values, places), shape=rows.shape)


CONTAINERS = [
    sparse.csr_matrix,
    sparse.csr_array,
    sparse.dok_array,
    with_a_stored_zero_and_a_split_entry,
    lambda rows: Table(sparse.csr_array(rows)),
    lambda rows: Table(sparse.csr_array(rows[:, ::-1]), list("xcba")),
]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.slow
def test_every_container_gives_the_scores_and_weights_of_an_array(container):
    found = []
    for data in (ROWS, container(ROWS)):
        program = pgmbm.compile(mixed(), backend="scipy")
        program.fit(data, epochs=1, batch_size=2, sample_weight=[1, 0, 2, 1], rng=0)
        answers = parameters(program.model), program.log_prob(data), program.transform(data)
        found.append([np.asarray(answer).tolist() for answer in answers])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("method", "backend"), [("cd", "numba"), ("pcd", "scipy"), ("exact", "scipy")]
)
def test_sparse_bits_train_as_dense_ones_do(backend, method):
    bits, found = np.random.default_rng(0).random((20, 9)) < 0.3, []
    for data in (bits, sparse.csr_array(bits)):
        program = pgmbm.compile(pgmbm.rbm(9, 3, rng=0), backend=backend)
        program.fit(data, method=method, epochs=2, batch_size=8, rng=0)
        found.append(parameters(program.model).tolist())
    assert found[0] == found[1]


def test_a_bad_entry_of_a_sparse_matrix_is_named():
    program = pgmbm.compile(pgmbm.rbm(3, 1, rng=0))
    twice = sparse.csr_array(([1, 1], [2, 2], [0, 0, 2]), shape=(2, 3))
    with pytest.raises(PgmbmError, match=r"row 1, column 'v\[2\]': found 2"):
        program.log_prob(twice)
    with pytest.raises(PgmbmError, match="found 256"):
        program.log_prob(128 * twice)


@pytest.mark.parametrize("source", ["sparse", "mapped", "missing"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_cells(source, tmp_path, monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows.CHUNK_ENTRIES", 2**14)
    monkeypatch.setattr("pgmbm.ir.rows.SMALL_CELLS", 2**14)
    n_rows, width = 1200, 200
    data = sparse.random_array((n_rows, width), density=0.01, rng=0).tocsr()
    if source == "missing":
        data.data[data.indices < 3] = np.nan
    if source == "mapped":
        np.save(tmp_path / "rows.npy", data.toarray())
        data = np.load(tmp_path / "rows.npy", mmap_mode="r")
    units = dict.fromkeys(range(width), Unit("gaussian")) | {"h": Unit(role="hidden")}
    model = Model.from_terms({(i, "h"): 0.01 for i in range(width)}, units=units)
    options = {
        "method": "cd",
        "epochs": 1,
        "learning_rate": 1e-4,
        "standardize": True,
        "clamped_sweeps": 1,
    }

    def peak(rows):
        program, weights = pgmbm.compile(model, backend="scipy"), np.arange(rows.shape[0]) % 3
        tracemalloc.start()
        try:
            program.fit(rows, sample_weight=weights, rng=0, **options)
            found = program.log_prob(rows).value, program.transform(rows)
            return tracemalloc.get_traced_memory()[1], program, *found
        finally:
            tracemalloc.stop()

    peak(data[:20])  # imports
    half, (whole, program, scores, hidden) = peak(data[: n_rows // 2])[0], peak(data)
    assert whole - half < n_rows // 2 * width  # a byte a cell, where a dense copy takes 8
    assert scores[-4:] == pytest.approx(program.log_prob(data[-4:]).value)
    assert hidden[-4:] == pytest.approx(program.transform(data[-4:]))


def peak_of(work):
    work()  # imports
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows.CHUNK_ENTRIES", 2**10)
    monkeypatch.setattr("pgmbm.ir.rows.SMALL_CELLS", 2**10)
    monkeypatch.setattr("pgmbm.passes.neighborhoods.HELD_ENTRIES", 2**10)
    monkeypatch.setattr("pgmbm.tables.matrices._LARGE_BYTES", 2**10)
    monkeypatch.setattr("pgmbm.spec.measures._PART_CELLS", 2**12)


def mapped_copy(path, rows):
    np.save(path, rows)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("step", [passes.XBM(), passes.Neighborhoods()])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_passes_do_not_grow_with_the_rows(step, is_sparse, short_chunks, tmp_path):
    bits, model = np.random.default_rng(0).random((4000, 200)) < 0.02, pgmbm.rbm(200, 2, rng=0)
    data = sparse.csr_array(bits) if is_sparse else mapped_copy(tmp_path / "rows.npy", bits)
    half = data[:2000]
    peaks = [
        peak_of(lambda rows=rows: step.apply(model, data=rows, rng=0)) for rows in (half, data)
    ]
    assert peaks[1] - peaks[0] < 2000 * 8  # a sparse copy would take 48 bytes a row


def test_sparse_features_agree_whether_held_or_streamed(monkeypatch):
    rng, units = (
        np.random.default_rng(0),
        Units.listed(dict(enumerate([Unit(), Unit("categorical", states=3), Unit("gaussian")]))),
    )
    rows = rng.integers([2, 3, 9], size=(50, 3)) * np.where(rng.random((50, 3)) < 0.1, np.nan, 1)
    everything = np.arange(4)
    expected = features_of(units, np.arange(3), rows).correlations(everything)
    for held in (7, 1000):
        monkeypatch.setattr("pgmbm.passes.neighborhoods.HELD_ENTRIES", held)
        found = features_of(units, np.arange(3), sparse.csr_array(rows)).correlations(everything)
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", ["binary", "gaussian"])
def test_weighted_rates_skip_missing_cells(container, kind, monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows.CHUNK_ENTRIES", 20)
    rng, units = np.random.default_rng(0), Units.listed(dict.fromkeys("abcd", Unit(kind)))
    rows, weights = rng.random((40, 4)) * (rng.random((40, 4)) < 0.5), rng.random(40)
    rows[:, 0] = 1e9 + rng.random(40) if kind == "gaussian" else 1
    rows[::3, 1], rows[5:9], rows[:, 3] = np.nan, 0 if kind == "binary" else rows[0], np.nan
    data = streamed_rows(units, container(rows), fractions=True, missing=True)
    found, given = slot_rates(units, data, weights), np.ma.masked_invalid(rows[:, :3])
    mean = np.ma.average(given, 0, weights).data
    variance = np.ma.average((given - mean) ** 2, 0, weights).data
    assert found[:3, 0] == pytest.approx(mean)
    assert found[:3, 1] == pytest.approx(
        variance if kind == "gaussian" else mean * (1 - mean), 1e-5
    )
    assert np.isnan(found[3]).all()


def test_a_million_columns_are_checked_without_being_made_dense():
    model, shape = pgmbm.rbm(10**6, 1, rng=0), (10**6, 10**6)
    rows = sparse.csr_array(([1, 2], ([0, 999_998], [5, 77])), shape)
    with pytest.raises(PgmbmError, match=r"row 999998, column 'v\[77\]': found 2"):
        streamed_rows(model.units, rows)


def test_a_sparse_mask_prunes_as_a_dense_one_does():
    model, mask = pgmbm.rbm(5, 4, rng=0), np.random.default_rng(0).random((5, 4)) < 0.5
    pruned = passes.Prune(keep=sparse.coo_matrix(mask)).apply(model)
    assert pruned == passes.Prune(keep=mask).apply(model)
    assert pruned.n_weights == mask.sum()


@pytest.mark.parametrize("how", ["mode", "mean", "draw"])
def test_sparse_rows_are_filled_and_reconstructed_as_dense_ones_are(how, monkeypatch):
    program, rows = pgmbm.compile(mixed(), backend="scipy"), sparse.csr_array(ROWS)
    filled, means = program.impute(ROWS, how, rng=0), program.reconstruct(ROWS[:2])
    monkeypatch.setattr("pgmbm.ir.rows.LazyRows.__array__", None)
    assert program.impute(rows, how, rng=0).tolist() == filled.tolist()
    assert program.reconstruct(rows[:2]).tolist() == means.tolist()


@pytest.mark.parametrize("query", ["transform", "reconstruct", "impute", "sample", "trace"])
def test_a_result_that_cannot_fit_is_refused(query, monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows.total_bytes", lambda: 10**4)
    program = pgmbm.compile(pgmbm.rbm(5, 5, rng=0), backend="scipy")
    with pytest.raises(BudgetError, match=r"needs .* GB for 1,000 x .* this machine has"):
        getattr(program, query)(
            1000 if query in ("sample", "trace") else sparse.csr_array((1000, 5))
        )


@pytest.mark.filterwarnings("ignore:the chains have not mixed")
@pytest.mark.parametrize("method", ["gibbs", "tempering"])
def test_samples_are_the_end_of_a_trace_that_is_not_kept(method, monkeypatch):
    program = pgmbm.compile(pgmbm.xbm(30, 20, rng=0), backend="scipy")
    how = {"method": method, "chains": 4, "burn_in": 8, "thin": 1, "rng": 0}
    expected = program.trace(20, **how).states.reshape(80, 50)[-7:]
    monkeypatch.setattr(gibbs, "bursts", lambda *_: [slice(0, 9), slice(9, 19), slice(19, 20)])
    monkeypatch.setattr(mcmc, "watched_slots", lambda free, _: free[::5])
    shapes, mixing = [], mcmc.mixing
    monkeypatch.setattr(mcmc, "mixing", lambda x, kinds: shapes.append(x.shape) or mixing(x, kinds))
    assert program.sample(7, hidden=True, **how).tolist() == expected.tolist()
    assert shapes == [(20, 4, 10)]


@pytest.mark.parametrize(("n_draws", "n_watched"), [(2**5, 2**20), (2**8, 2**17), (2**30, 2**12)])
def test_a_long_run_of_a_large_model_watches_an_even_sample_of_slots(n_draws, n_watched):
    watched = mcmc.watched_slots(np.arange(2**20), n_draws)
    assert np.array_equal(watched, np.arange(0, 2**20, 2**20 // n_watched))


@pytest.mark.parametrize("standardize", [False, True])
def test_agreement_in_parts_equals_that_of_the_whole(standardize):
    rng, agreement = np.random.default_rng(0), Agreement(3)
    truth = rng.normal([5, -1, 0.1], [1, 3, 0], (12, 3))
    found = truth + rng.normal(1, 4, truth.shape)
    for some in (slice(1), slice(1, 8), slice(8, None)):
        agreement.add(truth[some], found[some])
    if standardize:
        mean, deviation = truth.mean(axis=0), np.append(truth.std(axis=0)[:2], 1)
        truth, found = (truth - mean) / deviation, (found - mean) / deviation
    expected = np.sqrt(np.mean((truth - found) ** 2)), *stats.pearsonr(truth.ravel(), found.ravel())
    assert agreement.scores(standardize=standardize) == pytest.approx(expected)


@pytest.mark.parametrize("binarize", ["threshold", "sample"])
def test_a_spec_keeps_a_mapped_file_on_disk(binarize, tmp_path, request):
    np.save(path := tmp_path / "rows.npy", np.random.default_rng(0).integers(256, size=(400, 30)))
    source = {"path": str(path), "gray_levels": 255, "binarize": binarize}
    spec = {
        "seed": 0,
        "backend": "scipy",
        "data": {"train": source, "validation": {"share": 0.5}},
        "model": {"units": {"v": {}, "h": {"role": "hidden", "size": 2}}},
        "passes": ["dense"],
        "train": {"epochs": 1},
        "evaluate": [
            {"log_likelihood": {"on": "train"}},
            {"log_likelihood": {"on": "valid"}},
            {"reconstruction": {"on": "valid"}},
            {"imputation": {"on": "valid", "units": ["v[3]"]}},
        ],
    }
    expected = pgmbm.run(spec).metrics
    request.getfixturevalue("short_chunks")
    for rows in load_data(parse(spec)).values():
        assert isinstance(rows.fixed(np.random.default_rng(0)).values, np.memmap)
    found = pgmbm.run(spec).metrics
    names = [name for name in expected if name.startswith(("train_log", "valid_"))]
    for name in (name for name in names if isinstance(expected[name], float)):
        assert found[name] == pytest.approx(expected[name], rel=1e-4), name
    assert len(names) > 10
