"""Time to reach a target energy with 99% confidence, beside dwave-samplers and OpenJij.

    PGMBM_INSTANCES=... python benchmarks/annealing.py [NAME ...] [--fresh]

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

import argparse
import itertools
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from labs import labs
from scipy.stats import binom

import pgmbm
from pgmbm import Model, passes
from pgmbm.infer.annealing.annealer import Annealer
from pgmbm.infer.annealing.problem import pose
from pgmbm.infer.annealing.solutions import judge
from pgmbm.infer.runtime import Runtime
from pgmbm.interop.dimod import to_bqm, to_polynomial

RESULTS = Path(__file__).parents[1] / "runs" / "annealing"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
PEERS = {"gset": ("dwave", "openjij"), "cnf": ("openjij",), "labs": ("openjij",)}
LABS_LENGTHS = (20, 25, 30, 35, 40)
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
    for _ in range(2):  # the first may compile
        started = time.perf_counter()
        problem = pose(model)
        annealer = Annealer(problem.model, Runtime("numba"), (64, 1000), None, rng)
        set_up = time.perf_counter() - started
        annealer.run(64, 1, rng)

    def solve(reads: int, sweeps: int) -> Batch:
        reads = 32 * CORES * -(-reads // (32 * CORES))
        started = time.perf_counter()
        found = judge(problem, annealer, annealer.run(reads, sweeps, rng))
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
            if read >= limit or is_too_short or is_too_long:
                continue
        earlier.append(found := trial(solvers[name, setting], sweeps, target, cost, limit))
        if found["seconds"] < best[name]["seconds"]:
            best[name] = found | {"setting": setting}
    return best


def measure(pool: Any, family: str, source: str) -> dict[str, Any]:
    started, model, rng = time.perf_counter(), load(source), np.random.default_rng(0)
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
    own = time_to_target({("pgmbm", "default"): own_solver(model, rng)}, target)
    return {"target": float(target), "wall": time.perf_counter() - started, **peers, **own}


def report(name: str, family: str, result: dict[str, Any]) -> float:
    """Print an instance's figures, and return how many times faster pgmbm is than any peer."""
    leader = min(result[peer]["seconds"] for peer in PEERS[family])
    ratio = leader / result["pgmbm"]["seconds"]
    print(
        f"{name}: {ratio:.1f}x to target {result['target']:g} (measured in {result['wall']:.0f} s)"
    )
    for solver in (*PEERS[family], "pgmbm"):
        best = result[solver]
        if solver != "pgmbm" and best["seconds"] > OUT_OF_THE_RACE * leader:
            print(f"  {solver:<8} over {OUT_OF_THE_RACE} times the other peer's")
            continue
        if best["seconds"] == math.inf:
            print(f"  {solver:<8} never reached it")
            continue
        print(
            f"  {solver:<8}{1e3 * best['seconds']:>11.4f} ms  {best['sweeps']:>6} sweeps  "
            f"p {best['rate']:.2f}  set-up {1e3 * best['set_up']:>4.0f} ms  {best['setting']}"
        )
    sys.stdout.flush()
    return ratio


def instances(folder: Path) -> dict[str, tuple[str, str]]:
    """name -> (family, what `load` takes)."""
    files = [*sorted(folder.glob("gset/*.txt")), *sorted(folder.glob("cnf/*.cnf"))]
    found = {path.stem: (path.parent.name, str(path)) for path in files}
    return found | {f"labs{length}": ("labs", str(length)) for length in LABS_LENGTHS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="instances, or gset, cnf or labs; default all")
    parser.add_argument("--instances", type=Path, default=os.environ.get("PGMBM_INSTANCES"))
    parser.add_argument("--fresh", action="store_true", help="measure again what runs/ holds")
    options = parser.parse_args()
    if options.instances is None:
        parser.error("set PGMBM_INSTANCES, or give --instances")
    known = instances(options.instances)
    if unknown := set(options.names) - {*known, *PEERS}:
        parser.error(f"no instance is called {unknown.pop()}; there are {', '.join(known)}")

    started = time.perf_counter()
    pgmbm.compile(labs(8), backend="numba").anneal(sweeps=1)
    print(f"{CORES} cores; loading or compiling kernels took {time.perf_counter() - started:.1f} s")
    RESULTS.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers
    ratios: dict[str, list[float]] = {}
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        for name, (family, source) in known.items():
            if options.names and not {name, family} & set(options.names):
                continue
            path = RESULTS / f"{name}.json"
            if options.fresh or not path.exists():
                path.write_text(json.dumps(measure(pool, family, source)))
            result = json.loads(path.read_text())
            ratios.setdefault(family, []).append(report(name, family, result))
    for family, found in ratios.items():
        mean = geometric_mean(found) if min(found) else 0.0
        print(f"{family}: {mean:.1f}x, geometric mean of {len(found)}; least {min(found):.1f}x")


if __name__ == "__main__":
    main()
