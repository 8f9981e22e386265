"""A local Dask cluster of worker processes gives the results of one machine."""

import json
import logging
import os
import platform
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning
from pgmbm.cli import app
from pgmbm.infer.cluster import crew, executors, in_order, tasks, worker
from tests.infer.cluster.test_executors import bits, glassy
from tests.machines import torus
from tests.train.test_local_sgd import CASES, ROWS, trained

distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*trusted"),
    pytest.mark.usefixtures("loose_bounds"),
]

GLASS = glassy(torus(6))
RING = {
    "unit_type": "spin",
    "terms": [{"units": [i, (i + 1) % 5], "weight": "J"} for i in range(5)],
}


def local_cluster(n_workers, **options):
    return distributed.LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health checks' port
        silence_logs="CRITICAL",
        **options,
    )


def die_at_task(number, marker):
    """Run on a worker. It records that it had computed a piece, and dies before it replies."""
    compute, done = worker.compute, []

    def doomed(*arguments):
        done.append(compute(*arguments))
        if len(done) == number:
            Path(marker).write_text(f"{os.getpid()} {len(done[-1])}")
            os.kill(os.getpid(), 9)
        return done[-1]

    worker.compute = doomed
    return os.getpid()


def note_who_imports(module, path):
    def hook(name, *_):
        if name == module:
            Path(path).write_text(threading.current_thread().name)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=hook))


def check_replaced(client, victim):
    """This also keeps the cluster from being closed while a worker is half started."""
    client.wait_for_workers(2, timeout=120)
    assert victim not in client.nthreads()


def faults_of_a_temporary():
    """Run as a task: the page faults in making an array as large as one that was just freed."""
    import resource

    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.ones(2**18)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def answer(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def check_commands(client, folder):
    GLASS.save(model := folder / "glass.npz")
    (folder / "rows.csv").write_text(",".join(["1"] * 36) + "\n")
    (spec := folder / "ring.json").write_text(
        json.dumps({"model": RING, "parameters": {"J": 1}, "evaluate": ["log_z"]})
    )
    sampled, sliced = ["--method", "ais", "--sweeps", 20], ["--budget-gb", 2e-4]
    for words in (
        ["logz", model, *sampled, "--backend", "numba"],
        ["score", model, folder / "rows.csv", *sampled],
        ["marginals", model, *sliced],
        ["map", model, *sliced],
        ["thermo", model],
        ["anneal", model, "--sweeps", 10, "--backend", "numba"],
        ["run", spec, "--out", folder / "run"],
    ):
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        spread = answer(*words, "--seed", 0, "--scheduler", client.scheduler.address)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
        assert spread == answer(*words, "--seed", 0)

    sweep = ["sweep", spec, "--set", "sweep={grid: {parameters.J: [0.5, 1, 2]}}", "--out"]
    spread = answer(*sweep, folder / "far", "--scheduler", client.scheduler.address)
    assert spread["rows"] == answer(*sweep, folder / "near")["rows"]
    assert spread["n_failed"] == 0


@pytest.mark.slow
def test_a_cluster_gives_the_same_results_even_if_a_worker_is_killed(tmp_path):
    """One test, since starting the workers takes longer than all that they do."""
    program = pgmbm.compile(GLASS, backend="numba")
    how = {"method": "ais", "sweeps": 480, "rng": 0}
    expected = bits(program.log_partition(**how))
    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        assert bits(program.log_partition(**how, executor=client.get_executor())) == expected
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        check_commands(client, tmp_path)
        if platform.libc_ver()[0] == "glibc":
            assert next(in_order(client, faults_of_a_temporary, (), [()])) < 100  # of 512 pages
        with pytest.raises(PgmbmError, match=f"give Client.'{cluster.scheduler_address}"):
            program.log_partition(executor=cluster)

        victim, marker = min(client.nthreads()), tmp_path / "last words"
        pid = client.run(die_at_task, 2, marker, workers=[victim])[victim]
        assert bits(program.log_partition(**how, executor=client)) == expected
        assert marker.read_text() == f"{pid} 32"
        check_replaced(client, victim)
    with pytest.raises(PgmbmError, match="client is closed"):
        program.log_partition(**how, executor=client)


def check_a_spec_in_parts(client, folder):
    np.save(folder / "rows.npy", ROWS)
    hidden = {"v": {}, "h": {"role": "hidden", "size": 3}}
    content = {"backend": "scipy", "data": {"train": {"path": "rows.npy"}}, "passes": ["dense"]}
    content |= {"model": {"units": hidden}, "train": {"epochs": 2, "parts": 2}}
    (spec := folder / "spec.json").write_text(json.dumps(content))
    before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    answer("run", spec, "--out", folder / "run", "--scheduler", client.scheduler.address)
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) >= before + 4
    assert pgmbm.load(folder / "run" / "model.npz") == pgmbm.run(spec).model


@pytest.mark.slow
def test_training_in_parts_loses_only_one_task_with_a_worker(tmp_path, monkeypatch):
    array = pytest.importorskip("dask.array")
    case, visits, send = CASES["pcd"] | {"parts": 2}, [], tasks.Tasks.send

    def noting(self, member, function, item, worker):
        if function is crew._visit:
            visits.append(set(item[3]))
        send(self, member, function, item, worker)

    expected = trained(**case)
    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        check_a_spec_in_parts(client, tmp_path)
        persisted = client.persist(array.from_array(ROWS, chunks=(40, 5)))
        assert trained(**case, rows=persisted, executor=client) == expected

        monkeypatch.setattr(tasks.Tasks, "send", noting)
        assert trained(**case, executor=client.get_executor()) == expected
        # Rows, models and chains go to the workers once, for 9 combinations.
        assert visits == 2 * [{"rows", "part", "state"}] + 16 * [set()]
        assert not any(client.run(lambda: len(crew._held)).values())

        visits.clear()
        victim, marker = min(client.nthreads()), tmp_path / "last words"
        client.run(die_at_task, 5, marker, workers=[victim])
        assert trained(**case, executor=client) == expected
        assert marker.exists()
        check_replaced(client, victim)
        # The task that was lost finds nothing on its next worker, and is sent once more.
        assert len(visits) == 19


@pytest.mark.slow
def test_training_in_parts_goes_on_when_its_only_worker_is_replaced(tmp_path):
    case, marker = CASES["pcd"] | {"parts": 2}, tmp_path / "last words"
    with local_cluster(1) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=120)
        client.run(note_who_imports, "dask.array", importer := tmp_path / "importer")
        client.run(die_at_task, 5, marker)
        rows = pytest.importorskip("dask.array").from_array(ROWS, chunks=40)
        assert trained(**case, rows=rows, executor=client) == trained(**case)
        assert marker.exists()
        # A worker closes if a task's import gets in the way of its event loop's.
        assert importer.read_text() == "MainThread"


def test_an_empty_cluster_is_waited_for_until_it_goes(monkeypatch):
    def closing_first(*arguments, wait=tasks.wait):
        cluster.close()
        return wait(*arguments)

    monkeypatch.setattr(tasks, "wait", closing_first)
    with (
        local_cluster(0) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.warns(PgmbmWarning, match="no workers"),
        pytest.raises(PgmbmError, match=r"scheduler"),
    ):
        list(in_order(client, len, (), [(bytes(11_000_000),)]))  # large enough for Dask to warn


def test_a_command_that_loses_its_scheduler_logs_no_traceback(tmp_path, monkeypatch, caplog):
    def closing_first(*arguments, wait=tasks.wait):
        cluster.close()
        return wait(*arguments)

    monkeypatch.setattr(tasks, "wait", closing_first)
    logger = logging.getLogger("distributed.client")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "filters", [])
    with local_cluster(0) as cluster:
        assert "scheduler" in refusal(cluster.scheduler_address, tmp_path)
    ours = ("distributed.client", "distributed.batched")  # the scheduler logs here too
    assert not [record for record in caplog.records if record.exc_info and record.name in ours]


def refusal(address, folder):
    GLASS.save(folder / "glass.npz")
    result = CliRunner().invoke(app, ["logz", str(folder / "glass.npz"), "--scheduler", address])
    assert result.exit_code == 2
    return result.stderr


def test_a_bad_address_is_a_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"pigeon://127.0.0.1:{port}", "127.0.0.1:x"):
            assert f"no Dask scheduler answers at {address!r}" in refusal(address, tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert 'pip install ".[dask]"' in refusal("127.0.0.1:x", tmp_path)
