"""Time against edges and against sparse columns, up to a million; and memory against rows."""

import json
import math
import resource
import statistics
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, special
from typer.testing import CliRunner

import pgmbm
from benchmarks.section import Target, figure, in_process, table
from pgmbm import backends, passes
from pgmbm.cli import app
from pgmbm.lower.plan import lower

SIDES = [10**4, 10**5, 10**6]
LOPSIDED = [(784, 27_000), (10**6, 1000)]
LOPSIDED_EPOCHS = 3
N_ROWS, ENTRIES_PER_ROW, QUERY_ROWS = 100, 100, 8
BIAS = -2.0
ROW_COUNTS, WIDTH = [20_000, 200_000], 1000
#: (rows, columns) of the files that the commands are run on.
WIDE_FILES, TOPICS = [(2000, 10**5), (20_000, 10**6)], 20
STAGES = {
    "xbm": "Algorithm 1 with `data`, and `compile`",
    "fixprob": "FixProb",
    "lower": "lowering, and wiring the kernels",
    "save": "save",
    "load": "load",
    "setup": "`fit`, apart from its batches",
    "step": "`fit`, one batch of 100 rows",
    "all": "all of these",
}
#: The stages that are in the operating system only to get fresh memory.
COMPUTING = ("xbm", "fixprob", "lower")
QUERIES = {
    "transform": f"`transform`, {QUERY_ROWS} rows",
    "again": "`transform` again",
    "sample": "`sample(3, burn_in=10, thin=1)`",
}


def sparse_bits(n_rows: int, width: int, seed: int = 0) -> sparse.csr_array:
    """Like words in documents: a few columns are common, and most are rare."""
    rng = np.random.default_rng(seed)
    columns = rng.permutation(width)[
        (width * rng.random(n_rows * ENTRIES_PER_ROW) ** 4).astype(int)
    ]
    places = np.arange(n_rows).repeat(ENTRIES_PER_ROW), columns
    return sparse.csr_array((np.ones(len(columns), bool), places), (n_rows, width)).astype(np.uint8)


def documents(n_rows: int, width: int) -> sparse.csr_array:
    """Counts of words that follow Zipf's law. Half of a row's words are those of its topic."""
    rng, size = np.random.default_rng(0), n_rows * ENTRIES_PER_ROW
    topics = (1 + rng.integers(TOPICS, size=n_rows)).repeat(ENTRIES_PER_ROW)
    ranks = (width ** rng.random(size)).astype(int) - 1
    ranks += (rng.random(size) < 0.5) * topics * (width // (TOPICS + 1))
    places = np.arange(n_rows).repeat(ENTRIES_PER_ROW), rng.permutation(width)[ranks % width]
    return sparse.csr_array((np.ones(size, np.int32), places), (n_rows, width))


class Times(dict[str, float]):
    """Seconds by name, and under "NAME own" those not spent in the operating system."""

    def __call__(self, name: str, work: Callable[[], Any]) -> Any:
        began, in_system = time.perf_counter(), _system_seconds()
        result = work()
        self[name] = time.perf_counter() - began
        self[f"{name} own"] = self[name] - (_system_seconds() - in_system)
        return result


def _system_seconds() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_stime


def stages(n_visible: int, n_hidden: int, repeats: int) -> dict[str, Any]:
    """The median seconds of each stage. Small runs first take imports and compiling aside."""
    _pipeline(3000, 2000)
    _pipeline(3000, 3000)
    runs = [_pipeline(n_visible, n_hidden) for _ in range(repeats)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _pipeline(n_visible: int, n_hidden: int) -> dict[str, float]:
    def generate() -> pgmbm.Program:
        return pgmbm.compile(pgmbm.xbm(n_visible, n_hidden, data=rows, rng=0), backend="numba")

    rows, timed = sparse_bits(N_ROWS, n_visible), Times()
    program = timed("xbm", generate)
    timed["edges"] = edges = program.model.n_weights
    _check_topology(program.model, rows)

    bare = program.model.with_factors(np.empty((0, 2), int), [])
    random = passes.FixProb(n_weights=edges)
    assert timed("fixprob", lambda: random.apply(bare, rng=0)).n_weights == edges
    timed("lower", lambda: backends.build("numba", lower(program.model)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.npz"
        timed("save", lambda: program.model.save(path))
        assert timed("load", lambda: pgmbm.load(path)) == program.model

    before = reconstruction_error(program.model, rows[:QUERY_ROWS])
    options = {} if n_visible == n_hidden else {"epochs": LOPSIDED_EPOCHS}
    history = timed("fit", lambda: program.fit(rows, method="cd", rng=0, **options))
    timed["step"] = statistics.median(epoch.seconds for epoch in history)
    timed["setup"] = timed["fit"] - sum(epoch.seconds for epoch in history)
    timed["all"] = sum(timed[stage] for stage in STAGES if stage != "all")
    assert reconstruction_error(program.model, rows[:QUERY_ROWS]) < 0.95 * before
    return timed


def queries(side: int) -> dict[str, Any]:
    _queries(1000)
    return _queries(side)


def _queries(side: int) -> dict[str, float]:
    model = pgmbm.xbm(side, side, rng=0).with_factors(np.arange(2 * side)[:, None], BIAS)
    program, rows = pgmbm.compile(model, backend="numba"), sparse_bits(QUERY_ROWS, side)
    hidden, timed = _up_and_down(model, rows)[0], Times()
    assert np.abs(timed("transform", lambda: program.transform(rows)) - hidden).max() < 1e-9
    others = rows[::-1]
    assert np.abs(timed("again", lambda: program.transform(others)) - hidden[::-1]).max() < 1e-9
    with warnings.catch_warnings(action="ignore", category=pgmbm.PgmbmWarning):
        drawn = timed("sample", lambda: program.sample(3, burn_in=10, thin=1, rng=0))
    assert abs(drawn.mean() - special.expit(BIAS)) < 0.03  # the weights are small
    return timed


def _check_topology(model: pgmbm.Model, rows: sparse.csr_array) -> None:
    """Two layers, no unit left out, and the largest hub at a column that varies most."""
    (visible, hidden), width = model.factors(2)[0].T, rows.shape[1]
    assert visible.max() < width <= hidden.min()
    degrees = np.bincount(visible, minlength=width)
    assert min(degrees.min(), np.bincount(hidden, minlength=model.n_units)[width:].min()) >= 4
    counts = rows.sum(axis=0).astype(int)
    spread = counts * (rows.shape[0] - counts)
    assert degrees[spread == spread.max()].max() >= 0.9 * degrees.max()


def _up_and_down(model: pgmbm.Model, rows: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Hidden means, and visible means given those, by plain scipy."""
    (index, weights), biases, width = model.factors(2), model.factors(1)[1], rows.shape[1]
    shape = width, model.n_units - width
    matrix = sparse.csr_array((weights, (index[:, 0], index[:, 1] - width)), shape)
    hidden = special.expit((rows @ matrix).toarray() + biases[width:])
    return hidden, special.expit(hidden @ matrix.T + biases[:width])


def reconstruction_error(model: pgmbm.Model, rows: sparse.csr_array) -> float:
    return float(np.mean((_up_and_down(model, rows)[1] - rows.toarray()) ** 2))


def memory_by_rows(counts: list[int]) -> dict[str, Any]:
    """For each job and kind of data, the most bytes allocated at once, for each count of rows."""
    whole, found = sparse_bits(max(counts), WIDTH), {}
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "rows.npy", whole.toarray())
        for count in [100, *counts]:  # the first takes imports and compiling aside
            answers = []
            mapped = np.load(path, mmap_mode="r")[:count]
            for kind, rows in (("sparse", whole[:count]), ("memory map", mapped)):
                peaks, score = _peaks(rows)
                answers.append(score)
                for job, peak in peaks.items():
                    found.setdefault(f"{job}, {kind}", []).append(peak)
            assert math.isclose(*answers, rel_tol=1e-9)
    return {"peaks": {name: peaks[1:] for name, peaks in sorted(found.items())}}


def _peaks(rows: Any) -> tuple[dict[str, int], float]:
    peaks = {}

    def traced(name: str, work: Callable[[], Any]) -> Any:
        tracemalloc.start()
        result = work()
        peaks[name] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    traced("`xbm(data=)`", lambda: pgmbm.xbm(WIDTH, 12, data=rows, rng=0))
    program = pgmbm.compile(pgmbm.xbm(WIDTH, 12, rng=0), backend="numba")
    traced("`fit`", lambda: program.fit(rows, method="cd", epochs=1, rng=0))
    return peaks, traced("`log_likelihood`", lambda: program.log_likelihood(rows).value)


def command(words: list[str]) -> dict[str, Any]:
    """What a command prints, and the processor's seconds that it takes apart from compiling."""
    from numba.core import event

    compiling = [0.0]

    class Clock(event.Listener):
        def on_start(self, _: Any) -> None:
            compiling.append(time.process_time())

        def on_end(self, _: Any) -> None:
            began = compiling.pop()
            compiling[0] += (time.process_time() - began) * (len(compiling) == 1)

    with event.install_listener("numba:compiler_lock", Clock()):
        result = CliRunner().invoke(app, [*words, "--threads", "1", "--json"])
    assert result.exit_code == 0, result.stderr
    return {"seconds": time.process_time() - compiling[0], "answer": json.loads(result.stdout)}


def wide_file(n_rows: int, width: int, *options: str) -> dict[str, Any]:
    """`fit`, `score` and `sample` as a user runs them, each in a process of its own."""
    rows = documents(n_rows, width)
    with tempfile.TemporaryDirectory() as folder:
        data, model, drawn = (f"{folder}/{name}.npz" for name in ("data", "out/model", "drawn"))
        sparse.save_npz(data, rows)
        commands = {
            "fit": [data, "--binarize", "positive", "--out", f"{folder}/out", *options],
            "score": [model, data, "--binarize", "positive", "--seed", "0", "--sweeps", "2000"],
            "sample": [model, "--seed", "0", "--out", drawn],
        }
        found = {name: in_process(command, [name, *words]) for name, words in commands.items()}
        ones = float(np.load(drawn)["data"].sum(axis=1).mean())
    metrics = found["fit"]["answer"]
    gain = [metrics[f"valid_log_likelihood_gain{part}"] for part in ("", "_stderr")]
    costs = {name: {k: each[k] for k in ("seconds", "peak")} for name, each in found.items()}
    return {"shape": rows.shape, "entries": rows.nnz, "commands": costs, "gain": gain, "ones": ones}


def wide_table(files: list[dict[str, Any]]) -> str:
    def cost(found: dict[str, float]) -> str:
        return f"{figure(found['seconds'], 2)} s, {figure(found['peak'] / 1e9, 2)} GB"

    labels = {"fit": "`fit`", "score": "`score --sweeps 2000`, all rows", "sample": "`sample`"}
    return table(
        ["rows x columns", *map(_name, files)],
        [
            ["entries", *(f"{file['entries']:,}" for file in files)],
            *([text, *(cost(f["commands"][name]) for f in files)] for name, text in labels.items()),
            ["gain on held-out rows, nats", *("{:.1f} ± {:.1f}".format(*f["gain"]) for f in files)],
            ["ones in a row", *(f"{f['entries'] / f['shape'][0]:.0f}" for f in files)],
            ["ones in a draw, mean of 10", *(f"{file['ones']:.0f}" for file in files)],
        ],
    )


def measure(quick: bool) -> dict[str, Any]:
    shrink = 100 if quick else 1
    shapes = [(side // shrink,) * 2 for side in SIDES[quick:]] + ([] if quick else LOPSIDED)
    models = [
        {"shape": shape, **in_process(stages, *shape, 1 if quick or shape[0] >= 10**6 else 3)}
        for shape in shapes
    ]
    counts = [count // shrink for count in ROW_COUNTS]
    return {
        "models": models,
        "queries": in_process(queries, SIDES[-1] // shrink),
        "counts": counts,
        "wide": [wide_file(500, 20_000, "--seconds", "10")]
        if quick
        else [wide_file(*shape) for shape in WIDE_FILES],
        "rows": in_process(memory_by_rows, counts)["peaks"],
    }


def _square(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [model for model in result["models"] if len(set(model["shape"])) == 1]


def _growths(result: dict[str, Any], stage: str) -> list[float]:
    return [_growth(small, large, stage) for small, large in pairwise(_square(result))]


def _growth(small: dict[str, Any], large: dict[str, Any], stage: str) -> float:
    """The factor on the time for exactly ten times the edges."""
    return (large[stage] / small[stage]) ** (1 / math.log10(large["edges"] / small["edges"]))


def _name(model: dict[str, Any]) -> str:
    return "{:,} x {:,}".format(*model["shape"])


def tables(result: dict[str, Any]) -> dict[str, str]:
    models, (few, many) = result["models"], result["counts"]
    lines = [["weights", *(f"{model['edges']:,.0f}" for model in models), "", ""]]
    for stage, label in STAGES.items():
        growths = ", ".join(f"{growth:.1f}x" for growth in _growths(result, stage))
        own = f"{_growth(*_square(result)[-2:], f'{stage} own'):.1f}x" if stage in COMPUTING else ""
        lines.append([label, *(f"{figure(model[stage], 2)} s" for model in models), growths, own])
    lines.append(["peak memory", *(f"{figure(m['peak'] / 1e9, 2)} GB" for m in models), "", ""])
    largest, asked = _square(result)[-1], result["queries"]
    return {
        "scale": table(["", *map(_name, models), "10x the weights", "less system time"], lines),
        "scale-queries": table(
            ["query", _name(largest)],
            [
                *([label, f"{figure(asked[query], 2)} s"] for query, label in QUERIES.items()),
                ["peak memory", f"{figure(asked['peak'] / 1e9, 2)} GB"],
            ],
        ),
        "scale-wide": wide_table(result["wide"]),
        "scale-rows": table(
            ["job", f"{few:,} rows", f"{many:,} rows", "bytes for each further row"],
            [
                [name, *(f"{peak / 1e6:.1f} MB" for peak in peaks), _per_row(peaks, many - few)]
                for name, peaks in result["rows"].items()
            ],
        ),
    }


def _per_row(peaks: list[int], n_rows: int) -> int:
    return round((peaks[1] - peaks[0]) / n_rows)


def targets(result: dict[str, Any]) -> list[Target]:
    largest = _square(result)[-1]
    growth = {stage: max(_growths(result, stage)) for stage in STAGES}
    worst, xbm = max(growth, key=growth.__getitem__), f"XBM of {_name(largest)} units"
    return [
        Target(f"{xbm}, generated and compiled", "", largest["xbm"], 60, " s", at_most=True),
        Target(f"{xbm}, peak memory", "", largest["peak"] / 1e9, 8, " GB", at_most=True),
        Target(
            "ten times the weights, all stages",
            "the smaller model",
            growth["all"],
            15,
            at_most=True,
        ),
        Target(
            f"ten times the weights, at the worst stage ({STAGES[worst]})",
            "the smaller model",
            growth[worst],
            15,
            at_most=True,
        ),
    ]
