"""Training in parts on MNIST: its speed beside one thread, what it learns, and its traffic.

The last 10,000 training images are held out, and are the only rows that are scored.
"""

import statistics
import tempfile
import time
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import pgmbm
from benchmarks import learners
from benchmarks.cluster import duration, local_client
from benchmarks.section import Target, figure, table
from benchmarks.training import MODELS, xbm
from pgmbm.infer.cluster import executors

WORKERS, EPOCHS, SEEDS, HELD_OUT = 2, 5, 3, 10_000
#: In the race: twice an epoch.
COMBINE_EVERY = 250
#: Bytes a second on a link of 10 Gbit/s.
LINK = 1.25e9
ONE, SPREAD = "one thread", f"{WORKERS} parts on {WORKERS} workers"
FALLING = {"learning_rate": {"start": learners.RATE, "end": 0}}
RECIPES = {
    # At a steady rate, the last steps' noise moves the likelihood by more than is at issue here.
    "CD-1": learners.RECIPE | FALLING,
    "PCD-1": learners.RECIPE | FALLING | {"method": "pcd"},
    "PCD, Adam, centred": learners.RECIPE
    | {"method": "pcd", "k": {"start": 1, "end": 5}, "optimizer": "adam", "momentum": 0.3}
    | {"center": True, "data_biases": True, "weight_decay": 1e-5}
    | {"learning_rate": {"start": 0.02, "end": 0}},
}
SPLITS = {
    "no parts": {},
    "another seed": {"rng": 1},
    "2 parts": {"parts": 2},
    "8 parts": {"parts": 8},
    "8, combined once an epoch": {"parts": 8, "combine_every": 500},
    "8, batches of 800": {"parts": 8, "batch_size": 800},
}


class Data(NamedTuple):
    rows: np.ndarray
    held_out: np.ndarray
    quick: bool

    def fit(self, model: pgmbm.Model, options: dict[str, Any]) -> pgmbm.Program:
        program = pgmbm.compile(model, backend="numba", threads=1)
        usual = {"epochs": 1 if self.quick else EPOCHS, "progress": False}
        program.fit(self.rows, **{"rng": 0} | options | usual)
        return program

    def score(self, program: pgmbm.Program, client: Any) -> tuple[float, float]:
        effort = {"chains": 128, "sweeps": 100 if self.quick else 2000, "executor": client}
        found = program.log_likelihood(self.held_out, method="ais", rng=0, **effort)
        return found.value, found.stderr


def race(data: Data, client: Any) -> dict[str, Any]:
    """Whole calls of `fit`, with their checks, lowering and reading of rows."""
    model, recipe = xbm("wide", data.rows), RECIPES["CD-1"]
    in_parts = recipe | {"parts": WORKERS, "combine_every": COMBINE_EVERY}
    contenders = {ONE: recipe, SPREAD: in_parts | {"executor": client}}
    few = Data(data.rows[:1000], data.held_out, quick=True)
    expected = few.fit(model, in_parts).model  # this loads the kernels too
    assert few.fit(model, contenders[SPREAD]).model == expected
    runs: dict[str, list[Any]] = {name: [] for name in contenders}
    for seed in range(1 if data.quick else SEEDS):
        for name, options in contenders.items():
            began = time.perf_counter()
            program = data.fit(model, options | {"rng": seed})
            runs[name].append((time.perf_counter() - began, program))
            print(f"{name}, seed {seed}: {runs[name][-1][0]:.1f} s", flush=True)
    return {
        name: [(seconds, *data.score(program, client)) for seconds, program in found]
        for name, found in runs.items()
    }


def traffic(data: Data, case: str, recipe: str, client: Any) -> dict[str, Any]:
    """For one part: the bytes of each task and of its reply."""
    tasks: list[tuple[int, Future[bytes]]] = []
    submit = executors.submit

    def noting(executor: Any, key: str, message: bytes, worker: str) -> Future[bytes]:
        future = submit(executor, key, message, worker)
        tasks.append((len(message), future))
        return future

    model = xbm(case, data.rows)
    with mock.patch.object(executors, "submit", noting):
        options = RECIPES[recipe] | {"parts": WORKERS, "executor": client}
        data._replace(quick=True).fit(model, options)
    # The last task has the worker let go.
    sent, replies = zip(*tasks[::WORKERS], strict=True)
    return {
        "name": f"{MODELS[case]}, {recipe}",
        "parameters": model.n_parameters,
        "first": sent[0],
        "sent": statistics.median(sent[1:-1]),
        "received": statistics.median(len(reply.result()) for reply in replies[:-1]),
    }


def quality(data: Data, client: Any) -> dict[str, Any]:
    model = xbm("xbm", data.rows)
    return {
        name: [data.score(data.fit(model, recipe | split), client) for split in SPLITS.values()]
        for name, recipe in RECIPES.items()
    }


def measure(quick: bool) -> dict[str, Any]:
    warnings.simplefilter("ignore", pgmbm.PgmbmWarning)
    rows = learners.mnist()
    held_out = np.random.default_rng(0).random(rows[-HELD_OUT:].shape) < rows[-HELD_OUT:]
    data = Data(rows[: 21_000 if quick else -HELD_OUT], held_out[: 500 if quick else None], quick)
    cases = [("xbm", "CD-1"), ("wide", "CD-1"), ("wide", "PCD-1")]
    with local_client(WORKERS) as client, tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "rows.npy", data.rows)
        return {
            "traffic": [traffic(data, *case, client) for case in cases],
            "race": race(data._replace(rows=np.load(path, mmap_mode="r")), client),
            "quality": quality(data, client),
        }


def _medians(runs: list[list[float]]) -> list[float]:
    return np.median(runs, axis=0).tolist()


def _traffic(found: dict[str, Any]) -> dict[str, str]:
    both_ways = found["sent"] + found["received"]

    def megabytes(count: float) -> str:
        return f"{figure(count / 1e6, 2)} MB"

    return {
        "parameters": f"{found['parameters']:,}",
        "to a part at first, with its rows": megabytes(found["first"]),
        "to a part, at each combination": megabytes(found["sent"]),
        "from it": megabytes(found["received"]),
        "100 parts: a combination's traffic": megabytes(100 * both_ways),
        "moving that at 10 Gbit/s": duration(100 * both_ways / LINK),
    }


def tables(result: dict[str, Any]) -> dict[str, str]:
    alone, speeds = _medians(result["race"][ONE])[0], []
    for name, runs in result["race"].items():
        seconds, score, error = _medians(runs)
        scores = ", ".join(f"{run[1]:.2f}" for run in runs)
        gain = f"{alone / seconds:.2f}x"
        speeds.append([name, figure(seconds), gain, f"{score:.2f}", f"{error:.2f}", scores])
    learnt = [
        [name, *(f"{score:.1f}" for score, _ in found), f"{max(error for _, error in found):.2f}"]
        for name, found in result["quality"].items()
    ]
    columns = [_traffic(found) for found in result["traffic"]]
    return {
        "parts": table(["", "seconds", "gain", "log-likelihood", "AIS error", "by seed"], speeds),
        "parts-quality": table(["", *SPLITS, "largest AIS error"], learnt),
        "parts-traffic": table(
            ["", *(found["name"] for found in result["traffic"])],
            [[line, *(column[line] for column in columns)] for line in columns[0]],
        ),
    }


def targets(result: dict[str, Any]) -> list[Target]:
    alone, spread = (_medians(result["race"][name]) for name in (ONE, SPREAD))
    work = f"two workers: training an {MODELS['wide']}"
    return [
        Target(work, ONE, alone[0] / spread[0], 1.5),
        Target(f"{work}, likelihood lost", ONE, alone[1] - spread[1], 1, " nats", at_most=True),
    ]
