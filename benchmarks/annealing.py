"""Time to reach a target energy with 99% confidence, beside dwave-samplers and OpenJij.

The target is the better peer's 10th-percentile energy at 1,000 sweeps and its default settings.
If a read takes t and reaches the target with probability p, the time to target is
t max(1, ln 0.01 / ln(1 - p)), where t is the time of a batch on all cores over its reads. That
is a throughput: no solver ends sooner than one batch, which for pgmbm is 32 reads a core.

Each solver is given its best number of sweeps. A peer also gets the better of its own range of
temperatures and pgmbm's, and for formulas the better of bits and spins. Peers run in one process
a core and are timed by their own clocks, around their inner loops alone. pgmbm's time also holds
its starts, descent, lifting and energies. Converting a model, choosing temperatures and compiling
are left out for all, and stated as set-up. Every energy is recomputed from its state.
"""

import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binom

import pgmbm
from benchmarks.labs import labs
from benchmarks.section import (
    CORES,
    Kernel,
    Target,
    figure,
    in_turn,
    instances,
    table,
    thread_target,
)
from pgmbm import Model, passes
from pgmbm.infer.annealing import Annealer
from pgmbm.infer.minimisation import judge, pose
from pgmbm.infer.runtime import Runtime
from pgmbm.interop.dimod import to_bqm, to_polynomial

NAMES = {"dwave": "dwave-samplers", "openjij": "OpenJij"}
PEERS = {"gset": ("dwave", "openjij"), "cnf": ("openjij",), "labs": ("openjij",)}
FORMULAS, LABS_LENGTHS = ("uf50-01", "uf100-01", "uf250-01"), (20, 30)
#: Most of it is maximised out exactly, so it says little of annealing, and flatters the mean.
LEFT_OUT = ("G70",)
QUICK_CASES = ("G11", "uf50-01", "LABS 20")
#: One long run, for the gain from threads and the share of the hardware.
LONG_CASE, LONG_READS, LONG_SWEEPS = "G22", 256, 10_000
TARGET_SWEEPS, TARGET_READS = 1000, 64
# Downward first, as a good time found early spares long reads.
SWEEP_COUNTS = [round(1000 * 2.0**power) for power in (*range(0, -9, -1), *range(1, 6))]
# Each sweep count gets this many reads, or as many more as fit in the time.
FEWEST_READS, MOST_READS, SECONDS_EACH = 32, 2048, 0.1
SLOW_READ = 0.01
# A peer's best is no longer sought once it is this many times slower than the other's.
OUT_OF_THE_RACE = 2


class Batch(NamedTuple):
    energies: np.ndarray
    seconds: float
    set_up: float


class Setting(NamedTuple):
    """How a peer is run."""

    peer: str
    betas: tuple[float, float] | None = None
    as_spins: bool = False

    def __str__(self) -> str:
        return ("pgmbm's range" if self.betas else "own range") + ", spins" * self.as_spins


Solver = Callable[[int, int], Batch]


@cache
def load(source: str) -> Model:
    return labs(int(source)) if source.isdigit() else pgmbm.load(source)


@cache
def converted(source: str, as_spins: bool) -> Any:
    """A BinaryQuadraticModel, or else OpenJij's terms and type of variable."""
    model = passes.ToSpin().apply(load(source)) if as_spins else load(source)
    if max(group.order for group in model.factor_groups) <= 2:
        return to_bqm(model).relabel_variables_as_integers()[0]
    polynomial, number = to_polynomial(model), {label: i for i, label in enumerate(model.labels)}
    terms = {tuple(number[v] for v in term): w for term, w in polynomial.items()}
    return {term: w for term, w in terms.items() if w or len(term) == 1}, polynomial.vartype.name


def sample_peer(source: str, setting: Setting, reads: int, sweeps: int, seed: int) -> Batch:
    """Runs in a worker."""
    import openjij
    from dwave.samplers import SimulatedAnnealingSampler

    started = time.perf_counter()
    problem = converted(source, setting.as_spins)
    effort = {"num_reads": reads, "num_sweeps": sweeps, "seed": seed}
    ends = dict(zip(("beta_min", "beta_max"), setting.betas or (), strict=False))
    if setting.peer == "dwave":
        samples = SimulatedAnnealingSampler().sample(problem, beta_range=setting.betas, **effort)
        seconds = samples.info["timing"]["sampling_ns"] / 1e9
    elif isinstance(problem, tuple):
        samples = openjij.SASampler().sample_hubo(*problem, **effort, **ends)
        seconds = samples.info["time"]["sample"]
    else:
        samples = openjij.SASampler().sample(problem, sparse=True, **effort, **ends)
        seconds = samples.info["list_exec_times"].sum() / 1e6
    set_up = time.perf_counter() - started - seconds
    states = samples.record.sample[:, np.argsort(list(samples.variables))]
    energies = load(source).energy(states > 0 if setting.as_spins else states)
    np.testing.assert_allclose(energies, samples.record.energy, atol=1e-6)
    return Batch(energies, seconds, set_up)


def run_peer(pool: Any, rng: Any, source: str, setting: Setting, reads: int, sweeps: int) -> Batch:
    work = partial(sample_peer, source, setting, -(-reads // CORES), sweeps)
    energies, seconds, set_up = zip(
        *pool.map(work, rng.integers(2**31, size=CORES).tolist()), strict=True
    )
    return Batch(np.concatenate(energies), float(np.mean(seconds)), float(np.mean(set_up)))


def own_solver(model: Model, rng: np.random.Generator) -> Solver:
    """The steps of `Program.anneal` at its defaults, with the set-up done once."""
    runtime = Runtime("numba")
    for _ in range(2):  # the first may compile
        started = time.perf_counter()
        problem = pose(model)
        annealer = Annealer(problem.model, runtime, (64, 1000), None, rng)
        set_up = time.perf_counter() - started
        annealer.run(64, 1, rng)

    def solve(reads: int, sweeps: int) -> Batch:
        reads = 32 * CORES * -(-reads // (32 * CORES))
        started = time.perf_counter()
        found = judge(problem, annealer, annealer.run(reads, sweeps, rng), runtime, rng)
        seconds = time.perf_counter() - started
        np.testing.assert_allclose(model.energy(found.states[:64]), found.energies[:64], atol=1e-6)
        return Batch(found.energies, seconds, set_up)

    return solve


def trial(solve: Solver, sweeps: int, target: float, cost: float, limit: float) -> dict[str, Any]:
    """Time to target at one sweep count, given that a read will take about `cost` to measure.

    Slow reads are abandoned early if they succeed far too rarely to come in under `limit`.
    """
    reads = int(np.clip(SECONDS_EACH / cost, FEWEST_READS, MOST_READS))
    parts = 4 if cost > SLOW_READ and limit < math.inf else 1
    started, hits, done, seconds = time.perf_counter(), 0, 0, 0.0
    for _ in range(parts):
        batch = solve(reads // parts, sweeps)
        hits += int((batch.energies <= target + 1e-6).sum())
        done, seconds = done + len(batch.energies), seconds + batch.seconds
        needed = 1 - 0.01 ** (seconds / done / limit)
        if is_hopeless := parts > 1 and binom.cdf(hits, done, needed) < 0.05:
            break
    rate = hits / done
    repeats = math.log(0.01) / math.log1p(-min(rate, 0.99)) if hits else math.inf
    return {
        "seconds": math.inf if is_hopeless else seconds / done * repeats,
        "sweeps": sweeps,
        "rate": rate,
        "read": seconds / done,
        "cost": (time.perf_counter() - started) / done,
        "set_up": batch.set_up,
    }


def time_to_target(solvers: dict[tuple[str, str], Solver], target: float) -> dict[str, Any]:
    """Each solver's best trial over its settings and over the sweep counts that could win."""
    best: dict[str, Any] = {name: {"seconds": math.inf} for name, _ in solvers}
    trials: dict[tuple[str, str], list[Any]] = {key: [] for key in solvers}
    for sweeps, (name, setting) in itertools.product(SWEEP_COUNTS, solvers):
        leader = min(found["seconds"] for found in best.values())
        limit, cost = min(best[name]["seconds"], OUT_OF_THE_RACE * leader), SECONDS_EACH
        if earlier := trials[name, setting]:
            nearest = min(earlier, key=lambda found: abs(math.log(found["sweeps"] / sweeps)))
            read = nearest["read"] * sweeps / nearest["sweeps"]
            cost = nearest["cost"] - nearest["read"] + read
            is_too_short = sweeps < nearest["sweeps"] and not nearest["rate"] and cost > SLOW_READ
            # Two doublings without a gain end the search upward.
            is_too_long = sweeps > 4 * max(best[name].get("sweeps", sweeps), TARGET_SWEEPS)
            # Nor does a setting go on upward once it has twice been out of the race there.
            longer = [found["seconds"] for found in earlier if found["sweeps"] > TARGET_SWEEPS]
            is_beaten = len(longer) > 1 and min(longer) > OUT_OF_THE_RACE * leader
            if read >= limit or is_too_short or is_too_long or is_beaten:
                continue
        earlier.append(found := trial(solvers[name, setting], sweeps, target, cost, limit))
        if found["seconds"] < best[name]["seconds"]:
            best[name] = found | {"setting": setting}
    return best


def race(pool: Any, family: str, source: str) -> dict[str, Any]:
    model, rng = load(source), np.random.default_rng(0)
    run = partial(run_peer, pool, rng, source)
    target = min(
        np.quantile(run(Setting(peer), TARGET_READS, TARGET_SWEEPS).energies, 0.1, method="lower")
        for peer in PEERS[family]
    )
    ours = pgmbm.compile(model, backend="numba").anneal(sweeps=0, descend=False, rng=rng)
    ranges = (tuple(1 / t for t in ours.temperatures), None)
    bases = (False, True) if family == "cnf" else (False,)
    settings = itertools.starmap(Setting, itertools.product(PEERS[family], ranges, bases))
    peers = time_to_target({(s.peer, str(s)): partial(run, s) for s in settings}, target)
    own = time_to_target({("pgmbm", "default"): own_solver(model, rng)}, target)["pgmbm"]
    assert own["seconds"] < math.inf, f"pgmbm never reached the target of {source}"
    leader = min(peers, key=lambda name: peers[name]["seconds"])
    return {"family": family, "ours": own, "peer": peers[leader] | {"name": leader}}


def on_threads(source: str, quick: bool) -> dict[str, Any]:
    """Whole calls of `anneal`, and the neighbours that their sweeps read."""
    model, sweeps = load(source), 1000 if quick else LONG_SWEEPS
    runs = {
        str(threads): partial(
            pgmbm.compile(model, backend="numba", threads=threads).anneal,
            reads=LONG_READS,
            sweeps=sweeps,
            rng=0,
        )
        for threads in (1, 2)
    }
    runs["2"](sweeps=1)
    reads = 2 * model.n_weights * LONG_READS * sweeps
    return {"seconds": in_turn(runs, 1 if quick else 5), "neighbours": reads}


def measure(quick: bool) -> dict[str, Any]:
    graphs = sorted(instances().glob("gset/*.txt"), key=lambda path: int(path.stem[1:]))
    cases = {path.stem: ("gset", str(path)) for path in graphs if path.stem not in LEFT_OUT}
    cases |= {name: ("cnf", str(instances() / "cnf" / f"{name}.cnf")) for name in FORMULAS}
    cases |= {f"LABS {length}": ("labs", str(length)) for length in LABS_LENGTHS}
    result = {"threads": on_threads(cases[LONG_CASE][1], quick)}
    cases = {name: cases[name] for name in (QUICK_CASES if quick else cases)}
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        return result | {"races": {name: race(pool, *case) for name, case in cases.items()}}


def _ratio(found: dict[str, Any]) -> float:
    return found["peer"]["seconds"] / found["ours"]["seconds"]


def tables(result: dict[str, Any]) -> dict[str, str]:
    def cells(best: dict[str, Any]) -> tuple[str, ...]:
        return figure(1e3 * best["seconds"]), f"{best['sweeps']:,}", f"{1e3 * best['set_up']:.0f}"

    rows = [
        (
            name,
            *cells(f["ours"]),
            NAMES[f["peer"]["name"]],
            *cells(f["peer"]),
            figure(_ratio(f)) + "x",
        )
        for name, f in result["races"].items()
    ]
    each = ("ms", "sweeps", "set-up, ms")
    header = ("instance", "pgmbm, ms", *each[1:], "the better peer", *each, "speed")
    return {"annealing": table(header, rows)}


def targets(result: dict[str, Any]) -> list[Target]:
    gset, cnf, sequences = (
        [_ratio(found) for found in result["races"].values() if found["family"] == family]
        for family in PEERS
    )
    work, peers = "annealing to a target", "the better of dwave-samplers and OpenJij"
    mean, seconds = geometric_mean, result["threads"]["seconds"]
    return [
        Target(f"{work}, mean of {len(gset)} Gset graphs", peers, mean(gset), 15, is_headline=True),
        Target(f"{work}, the least of them", peers, min(gset), 15),
        Target(f"{work}, mean of {len(cnf)} formulas", "OpenJij", mean(cnf), None),
        Target(f"{work}, mean of {len(sequences)} LABS lengths", "OpenJij", mean(sequences), None),
        thread_target(f"annealing {LONG_CASE}", seconds["1"], seconds["2"]),
    ]


def kernels(result: dict[str, Any]) -> list[Kernel]:
    run, counted = result["threads"], "1 byte read for each neighbour of each update"
    traffic = (run["neighbours"], "cache")
    return [Kernel(f"annealing, {LONG_CASE}", counted, run["seconds"]["2"], None, traffic)]
