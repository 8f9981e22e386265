"""Training in parts. Worker processes of Dask are in infer/cluster/test_dask.py."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import fields, replace

import numpy as np
import pytest
from scipy import sparse

import pgmbm
from pgmbm import PgmbmError
from pgmbm.infer.cluster import Crew, crew
from pgmbm.infer.cluster.shards import owners
from pgmbm.ir.parameters import parameters
from pgmbm.train.options import Training
from tests.infer.cluster.test_executors import Counting, glassy
from tests.machines import mixed, prototypes
from tests.strategies import random_states
from tests.train.test_checkpoints import interrupt_after

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

# The last batch of 30 has one row, so two of three parts sit its step out.
ROWS = prototypes(np.random.default_rng(0), 151).astype(float)
GAPS = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.2, np.nan, ROWS)
SPARSE = pgmbm.passes.Prune(fraction=0.3).apply(pgmbm.rbm(8, 4, rng=0))
MIXED = mixed()
MIXED_ROWS = random_states(MIXED, np.random.default_rng(0), 151)[:, MIXED.units.observed]
REALS = pgmbm.Model.from_terms({(0, 1): 0.1, (1, 2): 0.1, (0,): 0}, unit_type="gaussian")
REAL_ROWS = np.random.default_rng(0).normal(3, 2, (151, 3))
USUAL = {"method": "cd", "epochs": 3, "batch_size": 30, "parts": 3, "combine_every": 2, "rng": 0}
CASES = {
    "cd": {"learning_rate": lambda epoch: 0.1 / epoch, "k": [1, 2], "binarize": "sample"},
    "mean_cd": {"method": "mean_cd", "weight_bound": 0.1, "bias_bound": 0.1, "bias_decay": 0},
    "auto": {"method": "auto", "checks": 3},
    "pcd": {"method": "pcd", "chains": 20, "optimizer": "adam", "center": True, "average": 0.5},
    "tempering": {"method": "tempering", "temperatures": 3, "data_biases": True},
    "annealing": {"method": "annealing", "temperatures": 2, "batch_size": "all"},
    "gaps": {"rows": GAPS, "method": "pcd", "clamped_sweeps": 2},
    "weights": {"sample_weight": np.arange(151) % 4, "momentum": 0.9, "weight_decay": 0},
    "patience": {"valid": 1 - ROWS, "patience": 1, "validate_every": 1, "epochs": 9},
    "prune": {"method": "pcd", "prune": {"n_weights": 15}, "epochs": 2},
    "rewire": {"method": "pcd", "rewire": {"until": 1, "fraction": 0.3}},
    "every unit type": {"model": MIXED, "rows": MIXED_ROWS, "learning_rate": 0.01},
    "reals": {"model": REALS, "rows": REAL_ROWS, "standardize": True, "sigma": "learn"}
    | {"coupling_bound": 0.05},
}


def trained(model=SPARSE, rows=ROWS, backend="scipy", **options):
    """The model, and the history without its times."""
    program = pgmbm.compile(model, backend=backend)
    history = program.fit(rows, **USUAL | options)
    return program.model, replace(history, epochs=[replace(e, seconds=0) for e in history])


class Forgetful(ThreadPoolExecutor):
    """Its worker is replaced by a new one after each task that it was able to do."""

    def submit(self, function, message):
        def run():
            answer = function(message)
            if b"_Lacking" not in answer:
                crew._held.clear()
            return answer

        return super().submit(run)


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "scipy") for name in CASES]
    + [(name, backend) for name in ("cd", "pcd", "gaps") for backend in ("numba", "cuda")],
)
@pytest.mark.slow
def test_workers_and_their_loss_change_no_result(name, backend):
    case = CASES[name] | {"backend": backend}
    expected = trained(**case)
    assert expected[1].backend == backend
    # The emulated card runs one kernel at a time.
    for pool in (ThreadPoolExecutor(1 if backend == "cuda" else 2), Forgetful(1)):
        with pool:
            assert trained(**case, executor=pool) == expected
        assert not crew._held
    assert trained(**case, rng=1)[0] != expected[0]


def test_every_option_is_tried_with_parts():
    tried = {"tolerance", "seconds"}.union(USUAL, *CASES.values())
    assert {field.name for field in fields(Training)} <= tried


@pytest.mark.parametrize("name", ["cd", "pcd", "tempering", "gaps", "prune", "rewire", "reals"])
def test_a_checkpoint_goes_on_anywhere_to_the_same_result(name, tmp_path, monkeypatch):
    case, path = CASES[name], tmp_path / "checkpoint.npz"
    interrupt_after(monkeypatch, 2)
    with ThreadPoolExecutor(2) as pool, pytest.raises(KeyboardInterrupt):
        trained(**case, checkpoint=path, executor=pool)
    assert not crew._held
    with pytest.raises(PgmbmError, match="parts was 3 and is now 2"):
        trained(**case, checkpoint=path, resume=True, parts=2)
    assert trained(**case, checkpoint=path, resume=True, rng=None) == trained(**case)


@pytest.mark.parametrize("parts", [1, 4])
def test_combined_at_every_step_the_parts_take_the_steps_of_the_whole_batch(parts):
    """With no hidden unit, `mean_cd` draws nothing."""
    model = glassy(pgmbm.Model.from_terms({(i, j): 0 for i in range(8) for j in range(i)}))
    options = {"method": "mean_cd", "batch_size": "all", "epochs": 5, "learning_rate": 0.3}
    options |= {"model": model, "sample_weight": np.arange(151) % 5 * np.arange(151)}
    whole, history = trained(**options, parts=None, combine_every=None)
    found, own = trained(**options, parts=parts)
    np.testing.assert_allclose(parameters(found), parameters(whole), atol=1e-5)
    assert own[-1].gradient == pytest.approx(history[-1].gradient, abs=1e-5)
    assert np.abs(parameters(whole) - parameters(model)).max() > 0.1


@pytest.mark.parametrize("method", ["cd", "pcd"])
def test_sorted_rows_are_learnt_as_well_as_on_one_machine(method):
    rows = prototypes(np.random.default_rng(0), 1200)
    rows = rows[np.lexsort(rows.T)]
    options = {"model": pgmbm.rbm(8, 4, rng=0), "rows": rows, "method": method, "epochs": 15}
    options |= {"batch_size": 40, "learning_rate": {"start": 0.5, "end": 0}, "combine_every": None}
    alone, spread = (
        pgmbm.compile(trained(**options, parts=parts)[0]).log_likelihood(rows).value
        for parts in (None, 4)
    )
    assert spread > alone - 0.1 > -8 * np.log(2) + 1


def test_runs_stop_early_as_on_one_machine():
    assert trained(tolerance=10)[1].stopped_by == "converged"
    assert trained(**CASES["patience"])[1].stopped_by == "patience"
    model, history = trained(seconds=1e-9)
    assert (history.stopped_by, len(history)) == ("seconds", 1)
    assert model != SPARSE
    assert history[0].gradient > 0


def test_bounds_and_frozen_weights_hold():
    model = pgmbm.Model.from_terms({(0, 1): 0.1, (1, 2): 0.1, (0,): 0})
    model = replace(
        model, products=model.products | {1: replace(model.products[1], frozen=np.ones(1, bool))}
    )
    found, _ = trained(model, np.ones((151, 3)), weight_bound=0.11)
    assert parameters(found).tolist() == [0, 0.11, 0.11]


def test_divergence_on_a_worker_is_told_as_it_is_here():
    with ThreadPoolExecutor(2) as pool, pytest.raises(PgmbmError, match="diverged by step"):
        trained(REALS, 1000 * REAL_ROWS, learning_rate=50, executor=pool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": 0}, "parts must be"),
        ({"combine_every": 0.5}, "combine_every must be"),
        ({"parts": None}, "combine_every has no effect without parts"),
        ({"parts": None, "combine_every": None, "executor": Counting(1)}, "give parts too"),
        ({"executor": "tcp://127.0.0.1:1"}, "for Dask, give Client"),
        ({"method": "exact"}, "parts cannot go with method 'exact'"),
        ({"method": lambda model, rng: None}, "cannot go with a sampler"),
        ({"batch_size": 2}, "batch_size is 2, which 3 parts cannot share"),
        ({"method": "pcd", "chains": 2}, "chains is 2, which 3 parts cannot share"),
        ({"rows": ROWS[:2]}, "3 parts need a row each, and there are 2"),
    ],
)
def test_what_parts_cannot_do_is_refused(options, message):
    with pytest.raises(PgmbmError, match=message):
        trained(**options)


def test_a_programs_executor_trains_only_in_parts():
    with Counting(2) as pool:
        program = pgmbm.compile(SPARSE, backend="scipy", executor=pool)
        program.fit(ROWS, method="cd", epochs=1, valid=ROWS)
        assert not pool.messages
        program.fit(ROWS, method="cd", epochs=1, parts=2)
        assert pool.messages


@pytest.mark.parametrize(("n_rows", "n_parts"), [(3, 3), (151, 3), (128, 2), (100_003, 7)])
def test_each_part_has_long_runs_of_rows_from_all_over(n_rows, n_parts):
    found = owners(n_rows, n_parts)
    assert sorted(found) == sorted(np.arange(n_rows) % n_parts)
    assert np.count_nonzero(np.diff(found)) < 64 * n_parts
    for third in np.array_split(found, 3 if n_rows > 100 else 1):
        assert np.bincount(third).min() > 0.8 * len(third) / n_parts
    assert len(set(found[::n_parts])) > 1 or n_rows == n_parts


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr("pgmbm.ir.rows.SMALL_CELLS", 0)


def bytes_sent(rows, **options):
    with Counting(2) as pool:
        result = trained(pgmbm.rbm(200, 2, rng=0), rows, executor=pool, **options)
    return result, sum(map(len, pool.messages))


@pytest.mark.usefixtures("all_is_large")
def test_rows_are_sent_once_or_read_where_they_are_stored(tmp_path):
    rows = (np.random.default_rng(0).random((1000, 200)) < 0.05).astype(float)
    np.save(tmp_path / "rows.npy", np.pad(rows, ((5, 0), (0, 3))))
    stored = np.load(tmp_path / "rows.npy", mmap_mode="r")[5:, :200]
    options = {"batch_size": 250, "sample_weight": np.arange(1000) % 10}
    expected, from_memory = bytes_sent(rows, **options)
    found, from_file = bytes_sent(stored, **options)
    assert found == expected
    assert from_memory - from_file == pytest.approx(0.9 * rows.nbytes, rel=0.02)
    found, from_sparse = bytes_sent(sparse.csr_array(rows), **options)
    assert found == expected
    assert from_file < from_sparse < from_file + rows.nbytes / 5


@pytest.mark.usefixtures("all_is_large")
def test_a_mapped_file_is_standardised_on_the_worker_and_must_be_there(tmp_path):
    np.save(path := tmp_path / "rows.npy", REAL_ROWS)
    case = CASES["reals"] | {"rows": np.load(path, mmap_mode="r")}

    class Elsewhere(Counting):
        def submit(self, function, message):
            return super().submit(function, message.replace(b"rows.npy", b"else.npy"))

    with ThreadPoolExecutor(2) as pool:
        assert trained(**case, executor=pool) == trained(**CASES["reals"])
        changed = np.load(path, mmap_mode="c")
        changed[:, 0] *= -1
        assert trained(**case | {"rows": changed}, executor=pool) == trained(
            **case | {"rows": np.array(changed)}
        )
    with Elsewhere(2) as pool:
        with pytest.raises(PgmbmError, match=r"a worker cannot read .*else.npy"):
            trained(**case, executor=pool)
        for other in (REAL_ROWS[::-1], REAL_ROWS[:9]):
            np.save(tmp_path / "else.npy", other)
            with pytest.raises(PgmbmError, match="a worker finds other rows"):
                trained(**case, executor=pool)


@pytest.mark.usefixtures("all_is_large")
def test_the_workers_of_a_spec_read_its_file(tmp_path):
    rows = np.random.default_rng(0).integers(2, size=(2000, 200)).astype(np.uint8)
    np.save(path := tmp_path / "rows.npy", rows)
    units = {"v": {}, "h": {"role": "hidden", "size": 2}}
    spec = {"backend": "scipy", "data": {"train": {"path": str(path)}}, "passes": ["dense"]}
    spec |= {"model": {"units": units}, "train": {"epochs": 1, "batch_size": 1000, "parts": 2}}
    with Counting(2) as pool:
        assert pgmbm.run(spec, executor=pool).model == pgmbm.run(spec).model
    assert 0 < sum(map(len, pool.messages)) < rows.nbytes / 2


def test_a_dask_array_is_read_by_the_workers():
    array = pytest.importorskip("dask.array")
    lazy = array.random.default_rng(0).random((1000, 200), chunks=(300, 150)) < 0.3
    rows = lazy.compute().astype(float)
    expected, from_memory = bytes_sent(rows, batch_size=250)
    found, from_dask = bytes_sent(lazy, batch_size=250)
    assert found == expected
    assert from_dask < from_memory - 0.9 * rows.nbytes
    with pytest.raises(PgmbmError, match="compute_chunk_sizes"):
        bytes_sent(lazy[lazy[:, 0]])
    with pytest.raises(PgmbmError, match="one example a row"):
        bytes_sent(lazy[0])


BOTH_READING = threading.Barrier(2)


def read_together(block):
    if threading.current_thread() is not threading.main_thread():
        BOTH_READING.wait(timeout=60)
    return block


def test_one_part_does_not_wait_for_another_to_read_its_rows():
    """On a Dask worker, it would occupy the thread that the other's reading needs."""
    array = pytest.importorskip("dask.array")
    lazy = array.from_array(ROWS, chunks=-1).map_blocks(read_together, meta=ROWS[:0])
    with ThreadPoolExecutor(2) as pool:
        assert trained(rows=lazy, parts=2, executor=pool) == trained(parts=2)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="slow to start")
def test_a_process_pool_serves_though_it_cannot_keep_a_part_in_one_place():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        for name in ("pcd", "prune"):
            assert trained(**CASES[name], executor=pool) == trained(**CASES[name])


def test_members_move_only_to_even_out_the_load():
    members = Crew(None, 4)
    for slots, homes in [
        ({"a": 1, "b": 1}, "abab"),
        ({"b": 1}, "bbbb"),
        ({}, "bbbb"),
        ({"c": 1, "b": 1}, "bbcc"),
        ({"c": 1, "b": 1, "d": 2}, "bdcd"),
    ]:
        members._house(slots)
        assert "".join(members._homes) == homes
