"""Sparse matrices and memory maps are read a few rows at a time."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import pgmbm
from pgmbm import Model, PgmbmError, Unit
from pgmbm.io.tables.data_file import Table
from pgmbm.ir.parameters import parameters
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
def test_memory_does_not_grow_with_the_cells(source, tmp_path, monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows._CHUNK_ENTRIES", 2**14)
    monkeypatch.setattr("pgmbm.ir.rows._SMALL", 2**14)
    n_rows, width = 1200, 200
    data = sparse.random_array((n_rows, width), density=0.01, rng=0).tocsr()
    if source == "missing":
        data.data[data.indices < 3] = np.nan
    if source == "mapped":
        np.save(tmp_path / "rows.npy", data.toarray())
        data = np.load(tmp_path / "rows.npy", mmap_mode="r")
    units = dict.fromkeys(range(width), Unit("gaussian")) | {"h": Unit(role="hidden")}
    model = Model.from_terms({(i, "h"): 0.01 for i in range(width)}, units=units)
    options = {"epochs": 1, "learning_rate": 1e-4, "standardize": True, "clamped_sweeps": 1}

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
