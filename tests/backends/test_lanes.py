"""The numba backend's own mathematics, random numbers and threads."""

import gc
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import numba
import numpy as np
import pytest
import scipy.stats
from numba.core import event

import pgmbm
from pgmbm.backends.numba import jit, maths
from pgmbm.backends.numba.lanes import lane, load, packed, store, total, totals
from tests.machines import torus

VECTOR = packed(np.float32, 32)


def mapped(function, values):
    @numba.njit
    def apply(vectors):
        for i in range(len(vectors)):
            store(vectors, i, function(load(vectors, i)))

    values = values.copy()
    apply(values.view(VECTOR))
    return values


def drawn(function, state, count):
    @numba.njit
    def fill(stream, vectors):
        for i in range(len(vectors)):
            store(vectors, i, function(stream))

    values = np.empty((count, 32), np.float32)
    fill(state.view(packed(np.int32, 32)).ravel().copy(), values.view(VECTOR).ravel())
    return values


@pytest.fixture
def state():
    return np.random.default_rng(0).integers(-(2**31), 2**31, (4, 32), np.int32)


def test_exp_and_log_are_accurate():
    x = np.linspace(-50, 50, 32_000, dtype=np.float32)
    error = np.abs(mapped(maths.exp, x) / np.exp(x.astype(float)) - 1)
    assert (error < 4e-7 + 1e-7 * np.abs(x)).all()
    x = np.geomspace(1e-30, 1e30, 32_000, dtype=np.float32)
    assert mapped(maths.log, x) == pytest.approx(np.log(x.astype(float)), rel=4e-7, abs=1e-7)


def test_exp_saturates_and_passes_nan_on():
    found = mapped(maths.exp, np.resize(np.array([-1e30, np.inf, np.nan], np.float32), 32))
    assert found[:2] == pytest.approx([2.0**-80, 2.0**80], rel=1e-6)
    assert np.isnan(found[2])


def test_uniform_is_xoshiro128_plus(state):
    s, expected = state.view(np.uint32).copy(), []
    for _ in range(50):
        expected.append((((s[0] + s[3]) >> 9) + 0.5) / 2**23)
        shifted = s[1] << 9
        s[2] ^= s[0]
        s[3] ^= s[1]
        s[1] ^= s[2]
        s[0] ^= s[3]
        s[2] ^= shifted
        s[3] = (s[3] << 11) | (s[3] >> 21)
    assert np.array_equal(drawn(maths.uniform, state, 50), expected)


@pytest.mark.parametrize(("function", "law"), [(maths.uniform, "uniform"), (maths.normal, "norm")])
def test_draws_follow_their_law_and_lanes_are_independent(state, function, law):
    values = drawn(function, state, 30_000).astype(float)
    assert scipy.stats.kstest(values.ravel(), law).pvalue > 1e-6
    correlations = np.corrcoef(np.hstack([values[1:], values[:-1]]).T)
    assert np.abs(correlations - np.eye(64)).max() < 6.5 / np.sqrt(len(values))


def traced(seed, threads=None):
    program = pgmbm.compile(torus(8), backend="numba", threads=threads)
    return program.trace(2, chains=200, burn_in=50, temperature=5, rng=seed).states


def test_callers_threads_do_not_disturb_each_other():
    alone = [traced(seed, threads=1) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(traced, range(6))), alone)


def test_helper_threads_end_by_themselves():
    traced(0)
    for _ in range(600):
        if not any(thread.name == "pgmbm kernels" for thread in threading.enumerate()):
            return
        time.sleep(0.1)
    pytest.fail("a helper thread is still alive")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernels_run_in_a_forked_child():
    expected = traced(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(traced, (0,)).get(120), expected)


@pytest.mark.parametrize("width", [1, 32])
def test_totals_are_the_sums_over_lanes(width):
    @numba.njit
    def summed(vectors):
        a, b, c, d = load(vectors, 0), load(vectors, 1), load(vectors, 2), load(vectors, 3)
        found = totals(a, b, c, d)
        return (lane(found, 0), lane(found, 1), lane(found, 2), lane(found, 3)), total(d)

    values = np.random.default_rng(0).integers(-99, 99, (4, width)).astype(np.float32)
    sums = values.sum(axis=1).tolist()
    assert summed(values.view(packed(np.float32, width)).ravel()) == (tuple(sums), sums[3])


def test_a_kernel_is_compiled_by_one_process_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def add_one(number):
        return number + 1

    compiled, were_locked = jit.kernel()(add_one), []

    class Probe(event.Listener):
        def on_start(self, _):
            (path,) = tmp_path.rglob("*.lock")
            with pytest.raises(filelock.Timeout):
                filelock.FileLock(path).acquire(blocking=False)
            were_locked.append(path)

        def on_end(self, _):
            pass

    with event.install_listener("numba:compile", Probe()):
        assert compiled(1) == 2
    with filelock.FileLock(*were_locked).acquire(blocking=False):
        assert gc.isenabled()
