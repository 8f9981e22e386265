"""Queries on a local Dask cluster beside one thread, and the traffic that training would need."""

import statistics
import warnings
from functools import partial
from typing import Any

import numpy as np

import pgmbm
from benchmarks.scale import sparse_bits
from benchmarks.section import CORES, Target, figure, in_process, in_turn, table
from pgmbm.ir.parameters import with_parameters

BATCH = 100
#: Bytes a second on a link of 10 Gbit/s.
LINK = 1.25e9


def _random_weights(model: pgmbm.Model, scale: float) -> pgmbm.Model:
    return with_parameters(model, np.random.default_rng(0).normal(0, scale, model.n_parameters))


def _queries(quick: bool) -> dict[str, Any]:
    sparse = _random_weights(pgmbm.xbm(784, 500, n_weights=10_790, rng=0), 0.3)
    hidden, steps, sweeps = (16, 500, 500) if quick else (25, 14_500, 20_000)
    dense = _random_weights(pgmbm.rbm(784, hidden, rng=0), 0.1)
    xbm, rbm = (pgmbm.compile(model, backend="numba", threads=1) for model in (sparse, dense))

    def ais(executor: Any) -> Any:
        return xbm.log_partition(method="ais", sweeps=steps, rng=0, executor=executor).log_weights

    def anneal(executor: Any) -> Any:
        return xbm.anneal(sweeps=sweeps, rng=0, executor=executor).states

    def exact(executor: Any) -> Any:
        return rbm.log_partition(method="exact", executor=executor).value

    return {
        f"AIS on a 784 x 500 XBM, 128 chains x {steps:,} steps": ais,
        f"annealing it, 64 reads x {sweeps:,} sweeps": anneal,
        f"exact log Z of a 784 x {hidden} RBM": exact,
    }


def queries(quick: bool) -> dict[str, Any]:
    """The first run of each starts the workers' kernels, and checks that the results are equal."""
    from distributed import Client, LocalCluster

    warnings.simplefilter("ignore", pgmbm.PgmbmWarning)
    private = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    found = {}
    with (
        LocalCluster(n_workers=CORES, threads_per_worker=1, host="127.0.0.1", **private) as cluster,
        Client(cluster) as client,
    ):
        for name, ask in _queries(quick).items():
            assert np.array_equal(ask(None), ask(client)), name
            contenders = {"here": partial(ask, None), "workers": partial(ask, client)}
            found[name] = in_turn(contenders, 1 if quick else 3)
    return {"seconds": found, "workers": CORES}


def training_step(n_visible: int, n_hidden: int, n_weights: int | None, batches: int) -> dict:
    """The seconds of one step of CD-1 on all cores, and the parameters that it changes."""
    rows = sparse_bits(BATCH * batches, n_visible)
    program = pgmbm.compile(
        pgmbm.xbm(n_visible, n_hidden, n_weights=n_weights, rng=0), backend="numba"
    )
    rows = rows.toarray() if batches > 1 else rows
    history = program.fit(rows, method="cd", epochs=5, batch_size=BATCH, momentum=0.9, rng=0)
    step = statistics.median(epoch.seconds for epoch in history) / batches
    return {"shape": [n_visible, n_hidden], "parameters": program.model.n_parameters, "step": step}


def measure(quick: bool) -> dict[str, Any]:
    side = 10**4 if quick else 10**6
    models = [(784, 500, 10_790, 600), (side, side, None, 1)]
    steps = [in_process(training_step, *model) for model in models]
    return {"queries": in_process(queries, quick), "steps": steps}


def _duration(seconds: float) -> str:
    return f"{figure(seconds, 2)} s" if seconds >= 1 else f"{figure(1e3 * seconds, 2)} ms"


def _traffic(model: dict[str, Any]) -> list[str]:
    """A ring all-reduce has each machine send, and receive, just under twice the gradient."""
    gradient, step = 4 * model["parameters"], model["step"]
    return [
        f"{model['parameters']:,}",
        f"{figure(gradient / 1e6, 2)} MB",
        _duration(step),
        f"{figure(16 * gradient / step / 1e9, 2)} Gbit/s",
        f"{_duration(2 * gradient / LINK)}, {2 * gradient / LINK / step:.0%} of a step",
    ]


def tables(result: dict[str, Any]) -> dict[str, str]:
    timed, models = result["queries"], result["steps"]
    speeds = [
        [name, *map(_duration, pair.values()), f"{pair['here'] / pair['workers']:.2f}x"]
        for name, pair in timed["seconds"].items()
    ]
    lines = [
        "parameters",
        "gradient, in float32",
        f"one step of CD-1 on {BATCH} rows",
        "rate that would move twice the gradient in one step",
        "moving it at 10 Gbit/s",
    ]
    return {
        "cluster": table(["query", "one thread", f"{timed['workers']} workers", "gain"], speeds),
        "cluster-traffic": table(
            ["", *("XBM, {:,} x {:,}".format(*model["shape"]) for model in models)],
            zip(lines, *map(_traffic, models), strict=True),
        ),
    }


def targets(result: dict[str, Any]) -> list[Target]:
    return []
