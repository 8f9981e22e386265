"""Queries on a local Dask cluster beside one thread."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import pgmbm
from benchmarks.section import CORES, Target, figure, in_turn, table
from pgmbm.ir.parameters import with_parameters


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


@contextmanager
def local_client(n_workers: int) -> Iterator[Any]:
    """Of worker processes with one thread each."""
    from distributed import Client, LocalCluster

    private = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(
            n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", **private
        ) as ours,
        Client(ours) as client,
    ):
        yield client


def measure(quick: bool) -> dict[str, Any]:
    warnings.simplefilter("ignore", pgmbm.PgmbmWarning)
    found = {}
    with local_client(CORES) as client:
        for name, ask in _queries(quick).items():
            # The first run starts the workers' kernels.
            assert np.array_equal(ask(None), ask(client)), name
            contenders = {"here": partial(ask, None), "workers": partial(ask, client)}
            found[name] = in_turn(contenders, 1 if quick else 3)
    return {"seconds": found, "workers": CORES}


def duration(seconds: float) -> str:
    return f"{figure(seconds, 2)} s" if seconds >= 1 else f"{figure(1e3 * seconds, 2)} ms"


def tables(result: dict[str, Any]) -> dict[str, str]:
    speeds = [
        [name, *map(duration, pair.values()), f"{pair['here'] / pair['workers']:.2f}x"]
        for name, pair in result["seconds"].items()
    ]
    header = ["query", "one thread", f"{result['workers']} workers", "gain"]
    return {"cluster": table(header, speeds)}


def targets(result: dict[str, Any]) -> list[Target]:
    return []
