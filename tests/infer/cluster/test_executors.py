"""Executors change no result, and their faults are explained. Dask is in test_dask.py."""

import dataclasses
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from pkgutil import resolve_name
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from joblib.externals import loky
from threadpoolctl import threadpool_info, threadpool_limits

import pgmbm
from pgmbm import Budget, PgmbmError, PgmbmWarning
from pgmbm.backends import BACKENDS, exact_kernels
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.infer.cluster import in_order, tasks
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.parameters import with_parameters
from pgmbm.lower.elimination import layers
from pgmbm.lower.elimination import plan as pieces
from pgmbm.lower.elimination.cost import MOMENTS
from tests.infer.test_exact import check_queries, engine_for
from tests.machines import clique, crowded, mixed, prototypes, torus
from tests.strategies import models, random_states, seeds

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(trusted|fork)"),
    pytest.mark.usefixtures("loose_bounds"),
]


class Counting(ThreadPoolExecutor):
    def __init__(self, workers):
        super().__init__(workers)
        self.messages = []

    def submit(self, function, message):
        self.messages.append(message)
        return super().submit(function, message)


def glassy(model, scale=0.3):
    return with_parameters(model, np.random.default_rng(0).normal(0, scale, model.n_parameters))


def bits(result):
    """Every number of a result, or the state of a generator, ready to compare."""
    if dataclasses.is_dataclass(result):
        result = vars(result)
    if isinstance(result, dict):
        return {key: bits(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return list(map(bits, result))
    if isinstance(result, np.random.Generator):
        return result.bit_generator.state
    return result.tobytes() if isinstance(result, np.ndarray) else result


ROWS = prototypes(np.random.default_rng(0), 9, 12).astype(float)
GAPPY = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.6, np.nan, ROWS)
LAYERED, DENSE = glassy(pgmbm.rbm(12, 8, rng=0)), glassy(pgmbm.rbm(128, 64, rng=0), 0.05)
NO_EXACT, SLICING = Budget(seconds=1e-9), Budget(memory=3e4)
AIS = {"method": "ais", "chains": 110, "sweeps": 40}
CROWDED = crowded(np.random.default_rng(0))
#: {name: (model, budget, query, its arguments)}
CHAINS = {
    "with pilots": (glassy(torus(4)), None, "log_partition", AIS | {"sweeps": 480}),
    "growing": (LAYERED, None, "log_partition", AIS | {"sweeps": 5, "target_error": 0.02}),
    "every unit type": (mixed(hard=True), None, "log_partition", AIS | {"chains": 67}),
    "dense": (DENSE, None, "log_partition", AIS),
    "gaps": (LAYERED, NO_EXACT, "log_prob", {"X": GAPPY, "sweeps": 20}),
    "raise": (LAYERED, None, "log_prob", {"X": ROWS, "method": "raise", "chains": 8, "sweeps": 40}),
    "anneal": (glassy(torus(6)), None, "anneal", {"sweeps": 20}),
    "looked up": (CROWDED, NO_EXACT, "log_partition", {"chains": 170, "sweeps": 10}),
    "anneal any type": (mixed(hard=True), None, "anneal", {"reads": 70, "sweeps": 10}),
    "anneal dense": (DENSE, None, "anneal", {"reads": 100, "sweeps": 5}),
    "plain": (torus(4), None, "anneal", {"sweeps": 3, "descend": False, "initial": np.ones(16)}),
}
SUMS = {
    "log_partition": {},
    "marginals": {"evidence": {(0, 0): 1}},
    "moments": {},
    "map": {},
    "log_prob": {"X": np.where(np.arange(25) < 2, [[1], [-1]], np.nan)},
    "thermodynamics": {"temperatures": [1, 2], "rng": 0},
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "numba") for name in CHAINS]
    + [(name, "scipy") for name in ("growing", "dense", "raise", "anneal any type", "plain")],
)
@pytest.mark.slow
def test_chains_give_the_same_bits_on_any_number_of_workers(name, backend, monkeypatch):
    monkeypatch.setattr("pgmbm.backends.scipy.kernels._WORK_PER_COLOUR", 0)
    # Short bursts, as a large model has: sums are rounded where one ends.
    monkeypatch.setattr(resolve_name(BACKENDS[backend].kernels), "burst_work", 1e6)
    model, budget, query, arguments = CHAINS[name]
    ask = getattr(pgmbm.compile(model, backend=backend, budget=budget), query)

    def answer(executor):
        rng = np.random.default_rng(1)
        return bits([ask(**arguments, rng=rng, executor=executor), rng])

    expected = answer(None)
    for workers in (1, 3)[backend == "scipy" :]:
        with Counting(workers) as pool:
            assert answer(pool) == expected
        assert len(pool.messages) >= 2


@pytest.mark.parametrize("query", SUMS)
def test_slices_that_memory_demands_give_the_same_bits(query):
    model = glassy(torus(5))
    program = pgmbm.compile(model, backend="numba", budget=SLICING)
    with Counting(2) as pool:
        spread = getattr(program, query)(**SUMS[query], executor=pool)
    assert bits(spread) == bits(getattr(program, query)(**SUMS[query]))
    assert len(pool.messages) >= 2


def test_a_long_sum_that_fits_in_memory_is_shared_too():
    model = glassy(clique(25, 1.0))
    with Counting(2) as pool:
        program = pgmbm.compile(model, backend="numba", executor=pool)
        assert program.cost().slices == 1
        found = program.log_partition()
    assert len(pool.messages) >= 2
    assert found == pgmbm.compile(model, backend="numba").log_partition()


@pytest.mark.parametrize("method", ["elimination", "enumeration"])
@settings(max_examples=15)
@given(model=models(min_units=6, max_units=8, coupled_gaussians=False), seed=seeds, data=st.data())
def test_further_slices_equal_brute_force(method, model, seed, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "count_pieces", lambda *_: 9)
        patch.setattr("pgmbm.infer.exact.count_pieces", lambda *_: 9)
        patch.setattr(pieces, "MAX_OVERHEAD", np.inf)
        patch.setattr(layers, "LOW_BITS", 2)
        clamped = np.arange(data.draw(st.integers(0, 1)))
        engine = engine_for(model, clamped, method, "scipy")
        assume(engine and engine.runner(1, MOMENTS).plan.cost.slices > engine.cost.slices)
        rows = random_states(model, np.random.default_rng(seed), 2)[:, clamped]
        check_queries(engine, model, clamped, rows)


def test_a_sum_is_not_sliced_where_that_would_repeat_its_work():
    strip = {((i, j), (i + 1, j)): 1.0 for i in range(60) for j in range(13)}
    strip |= {((i, j), (i, j + 1)): 1.0 for i in range(61) for j in range(12)}
    engine = engine_for(pgmbm.Model.from_terms(strip), [], "chosen", "scipy")
    patient = dataclasses.replace(engine.plan, start_seconds=0)
    assert pieces.count_pieces(patient, patient.cost.seconds) >= 2
    machine = exact_kernels("scipy").machine
    assert pieces.sliced_to_share(engine.problem, patient, Budget(), machine, MOMENTS) is patient


@pytest.mark.slow
def test_a_large_model_is_sent_and_lowered_once_for_each_worker(monkeypatch):
    from pgmbm.infer import sampler

    model, lowered, lower = glassy(torus(100)), [], sampler.lower
    monkeypatch.setattr(sampler, "lower", lambda *a: lowered.append(1) or lower(*a))
    with Counting(2) as pool:
        how = {"method": "ais", "chains": 256, "sweeps": 2}
        pgmbm.compile(model, backend="numba", budget=NO_EXACT).log_partition(executor=pool, **how)
    with_model = [sent for sent in pool.messages if len(sent) > len(pickle.dumps(model))]
    assert len(pool.messages) >= 8
    assert len(with_model) <= 4  # one that is sent again may reach a thread that has it
    assert len(lowered) <= 1 + 2


def test_a_timed_search_runs_on_workers():
    with Counting(2) as pool:
        found = pgmbm.compile(glassy(torus(4))).anneal(seconds=0.3, rng=0, executor=pool)
    assert len(pool.messages) >= 2
    assert found.best_energy == pytest.approx(pgmbm.compile(glassy(torus(4))).map().energy)


def test_a_run_scores_on_workers_and_trains_here(tmp_path):
    np.savetxt(tmp_path / "rows.csv", ROWS, "%d", ",")
    rows, units = {"path": tmp_path / "rows.csv"}, {"v": {}, "h": {"role": "hidden", "size": 3}}
    spec = {"data": {"train": rows, "test": rows}, "model": {"units": units}, "passes": ["dense"]}
    spec |= {"train": {"method": "exact", "epochs": 2}, "seed": 0}
    with Counting(2) as pool:
        pgmbm.run(spec, executor=pool)
        assert not pool.messages
        spec["evaluate"] = [{"log_likelihood": AIS}]
        spread = pgmbm.run(spec, executor=pool).metrics
    assert pool.messages
    assert spread["test_log_likelihood"] == pgmbm.run(spec).metrics["test_log_likelihood"]


def seeded_log_z(seed, executor=None):
    program = pgmbm.compile(DENSE, backend="numba", executor=executor)
    return program.log_partition(**AIS, rng=seed).log_weights.tobytes()


def test_callers_may_be_threads_that_share_an_executor():
    alone = list(map(seeded_log_z, range(4)))
    with ThreadPoolExecutor(2) as pool:
        calls = (joblib.delayed(seeded_log_z)(s, pool if s % 2 else None) for s in range(4))
        assert joblib.Parallel(4, prefer="threads")(calls) == alone


@pytest.mark.slow
def test_loky_workers_run_pieces_and_whole_queries():
    with loky.ProcessPoolExecutor(1) as pool:
        assert seeded_log_z(0, pool) == pool.submit(seeded_log_z, 0).result() == seeded_log_z(0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_run_pieces_until_the_pool_breaks():
    expected = seeded_log_z(0)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert seeded_log_z(0, pool) == expected
        with pytest.raises(PgmbmError, match="broken: a worker died"):
            list(in_order(pool, os._exit, (), [(1,)]))
        with pytest.raises(PgmbmError, match="broken: a worker died"):
            seeded_log_z(0, pool)


def blas_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_blas_is_held_by_any_thread_until_its_last_holder_leaves():
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        usual, first, second = blas_counts(), blas_threads(1), blas_threads(1)
        assert list(in_order(pool, blas_counts, (), [()])) == [{1}]
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert blas_counts() == {1}
        second.__exit__(None, None, None)
        assert blas_counts() == usual


def troubled(number):
    warn(f"piece {number} is odd")
    if number:
        raise InvalidValueError("it is too odd") if number == 1 else KeyError(threading.Lock())
    return number


def test_a_worker_s_warnings_and_errors_reach_the_caller():
    with ThreadPoolExecutor(1) as pool:
        with pytest.warns(PgmbmWarning, match="piece 0") as caught:
            assert list(in_order(pool, troubled, (), [(0,)])) == [0]
        assert caught[0].filename == __file__
        with pytest.warns(PgmbmWarning), pytest.raises(InvalidValueError, match=r"too odd$"):
            list(in_order(pool, troubled, (), [(1,)]))
        with pytest.warns(PgmbmWarning), pytest.raises(RuntimeError, match=r"(?s)KeyE.*troubled"):
            list(in_order(pool, troubled, (), [(2,)]))


class Stalled(Executor):
    """Nothing starts. The first task fails with `error`, if one is given."""

    def __init__(self, error=None):
        self.futures, self.error = [], error

    def submit(self, *_):
        self.futures.append(Future())
        if self.error and len(self.futures) == 1:
            self.futures[0].set_exception(self.error)
        return self.futures[-1]


def test_an_interrupt_cancels_what_is_pending(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tasks, "wait", interrupted)
    pool = Stalled()
    with pytest.raises(KeyboardInterrupt):
        seeded_log_z(0, pool)
    assert [future.cancelled() for future in pool.futures] == [True, True]


def test_no_two_tasks_are_equal():
    """Dask would take them for one, so that cancelling a query could cancel its repetition."""
    with Counting(1) as pool:
        assert list(in_order(pool, abs, (), [(-1,), (-1,)])) == [1, 1]
    assert len(set(pool.messages)) == 2


def test_a_future_of_another_kind_is_refused():
    with pytest.raises(PgmbmError, match=r"must return a concurrent.futures.Future, not a .*\.int"):
        seeded_log_z(0, SimpleNamespace(submit=lambda *_: 1))


def test_a_worker_without_pgmbm_is_named_and_the_rest_is_cancelled():
    pool = Stalled(ModuleNotFoundError("No module named 'pgmbm'"))
    with pytest.raises(PgmbmError, match="a worker cannot import pgmbm"):
        seeded_log_z(0, pool)
    assert pool.futures[1].cancelled()


SWEEP = {
    "model": {
        "unit_type": "spin",
        "terms": [{"units": [i, (i + 1) % 30], "weight": "J"} for i in range(30)],
    },
    "evaluate": [{"log_z": {"method": "ais", "sweeps": 1}}],
    "sweep": {"grid": {"parameters.J": [1.1, 1.2, 1.3]}},
}


class Failing(ThreadPoolExecutor):
    """Its second task ends in `error`."""

    def __init__(self, error):
        super().__init__(1)
        self.stand_ins = [None, Stalled(error), None]

    def submit(self, *task):
        return (self.stand_ins.pop(0) or super()).submit(*task)


def test_a_cell_that_kills_its_workers_fails_alone():
    killed = type("KilledWorker", (Exception,), {})()
    with Failing(killed) as pool, pytest.warns(PgmbmWarning) as caught:
        result = pgmbm.sweep(SWEEP, executor=pool)
    assert [cell["status"].split(",")[0] for cell in result.cells] == ["done", "failed", "done"]
    assert "killed each worker" in result.markdown
    assert any("log Z is not to be trusted" in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_a_broken_pool_stops_a_sweep_and_fails_no_cell(tmp_path):
    with Failing(BrokenExecutor()) as pool, pytest.raises(PgmbmError, match="run it again"):
        pgmbm.sweep(SWEEP, executor=pool, out=tmp_path)
    assert "not run" in (tmp_path / "table.md").read_text()
    assert "failed" not in (tmp_path / "table.md").read_text()


def test_a_worker_of_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(tasks, "release", lambda: "0.0.1")
    message = r"a worker runs pgmbm .*source.*this is 0\.0\.1"
    with ThreadPoolExecutor(1) as pool, pytest.raises(PgmbmError, match=message):
        seeded_log_z(0, pool)
    with pytest.raises(PgmbmError, match="after shutdown"):
        seeded_log_z(0, pool)


@pytest.mark.parametrize("executor", [4, "tcp://127.0.0.1:1", ThreadPoolExecutor])
def test_what_is_no_executor_is_refused(executor):
    for call in (
        lambda: pgmbm.compile(LAYERED, executor=executor),
        lambda: pgmbm.compile(LAYERED).map(executor=executor),
        lambda: pgmbm.run({}, executor=executor),
        lambda: pgmbm.sweep({}, executor=executor),
    ):
        with pytest.raises(PgmbmError, match="executor must be"):
            call()
