"""Time to the record cut with 99% confidence, beside three solvers and the published times.

    PGMBM_INSTANCES=... python -m benchmarks.records [GRAPH ...] [--seconds 1]

Every solver has one thread, and times are its CPU time. It runs at each of a ladder of lengths, for
about `--seconds` each. If a read takes t and reaches the record with probability p, the time is
t max(1, ln 0.01 / ln(1 - p)), and the best length is measured again. The time of a call that
does next to nothing is taken off, as set-up. A peer runs in the better of two settings, by a trial.

pgmbm also runs with `seconds` alone, where a whole call counts as one read, set-up included.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.section import figure
from benchmarks.stated import Solve, on_one_thread, print_rows, published
from pgmbm import Model, load
from pgmbm.interop.dimod import to_bqm

#: Milliseconds for discrete simulated bifurcation on accelerators, as quoted in Fanerst/FEM.
PUBLISHED = {
    **{"G1": 33.3, "G6": 6.3, "G11": 3.49, "G14": 71_633, "G18": 375, "G22": 429},
    **{"G32": 3622, "G35": 8_319_000, "G39": 56_013, "G43": 5.86},
}
LENGTHS, LIMITS = (400, 1600, 6400, 25_600, 102_400), (0.25, 1.0)
#: pgmbm's reads run in packs of so many.
PACK = 32
#: The best length is run again, for so many times as long.
AGAIN = 4
#: (reads, sweeps or steps, seed) -> states, with units in the model's order.
Solver = Callable[[int, int, int], np.ndarray]


class Timed(NamedTuple):
    seconds: float = math.inf
    hits: int = 0
    setting: str = ""

    def __str__(self) -> str:
        return f"{figure(1e3 * self.seconds)} ({self.hits}{self.setting})" if self.hits else "-"


def timed(seconds: float, hits: int, reads: int, setting: str = "") -> Timed:
    repeats = math.log(0.01) / math.log1p(-min(hits / reads, 0.99)) if hits else math.inf
    return Timed(seconds / reads * repeats, hits, setting)


def peers(model: Model, temperatures: tuple[float, float]) -> dict[str, list[Solver]]:
    """The annealers at their own temperatures and at pgmbm's; bifurcation in its two modes."""
    import openjij
    import simulated_bifurcation as sb
    import torch
    from dwave.samplers import SimulatedAnnealingSampler

    torch.set_num_threads(1)
    bqm = to_bqm(model).relabel_variables_as_integers()[0]
    # They return their last state and not their best, so they must end colder.
    betas = np.array([1, 2]) / temperatures
    pairs, weights = model.factors(2)
    matrix = torch.zeros(model.n_units, model.n_units)
    matrix[*torch.tensor(pairs.T)] = torch.tensor(-weights, dtype=torch.float32)

    def annealed(sampler: Any, options: Any, reads: int, sweeps: int, seed: int) -> np.ndarray:
        samples = sampler.sample(bqm, num_reads=reads, num_sweeps=sweeps, seed=seed, **options)
        return samples.record.sample[:, np.argsort(list(samples.variables))]

    def bifurcated(mode: str, reads: int, steps: int, seed: int) -> np.ndarray:
        torch.manual_seed(seed)
        sb.set_env(pressure_slope=10.0 / steps)  # so that the pump's ramp spans the run
        how = {"early_stopping": False, "best_only": False, "verbose": False, "mode": mode}
        return sb.minimize(matrix, domain="spin", agents=reads, max_steps=steps, **how)[0].numpy()

    dwave, jij = (partial(annealed, s) for s in (SimulatedAnnealingSampler(), openjij.SASampler()))
    ends = {"beta_min": betas[0], "beta_max": betas[1]}
    return {
        "dwave-samplers": [partial(dwave, {}), partial(dwave, {"beta_range": betas})],
        "OpenJij": [partial(jij, {"sparse": True}), partial(jij, {"sparse": True} | ends)],
        "simulated-bifurcation": [partial(bifurcated, m) for m in ("discrete", "ballistic")],
    }


def by_ladder(run: Solver, model: Model, target: float, seconds: float, pack: int) -> Timed:
    seeds = itertools.count()

    def call(reads: int, length: int) -> tuple[float, np.ndarray]:
        started = time.process_time()
        states = run(reads, length, next(seeds))
        return time.process_time() - started, states

    set_up = min(call(1, 1)[0] for _ in range(2))

    def measure(length: int, read: float, seconds: float) -> tuple[Timed, float]:
        """From calls that far outlast their set-up. `read` guesses a read's time, and is mended."""
        while True:
            reads = pack * math.ceil(max(seconds, 4 * set_up) / read / pack)
            spent, states = call(reads, length)
            if spent > max(seconds / 2, 3 * set_up):
                hits = int((model.energy(states) <= target).sum())
                return timed(spent - set_up, hits, reads), (spent - set_up) / reads
            read /= 3

    best, chosen, read = Timed(), None, call(max(pack, 4), LENGTHS[0])[0] / max(pack, 4) / 2
    for length in LENGTHS:
        if read > best.seconds or read * pack > 2 * seconds:
            break
        found, read = measure(length, read, seconds)
        if found < best and found.hits:
            best, chosen = found, (length, read)
        read *= 4
    # The best of several noisy figures flatters, so that length is measured afresh.
    return measure(*chosen, AGAIN * seconds)[0] if chosen else best


def by_limit(solve: Solve, model: Model, target: float, seconds: float, limit: float) -> Timed:
    started, calls = time.process_time(), max(4, round(seconds / limit))
    states = [solve(model, seconds=limit, rng=seed).best_state for seed in range(calls)]
    spent = time.process_time() - started
    return timed(spent, int((model.energy(states) <= target).sum()), calls, f", seconds={limit:g}")


def race(solve: Solve, name: str, seconds: float) -> tuple[str, ...]:
    path, record = published("best_known_cut")[name]
    model = load(path)
    _, scale, shift = model.notes.objective
    target, temperatures = (record - shift) / scale, solve(model, seconds=0.3).temperatures

    def own(reads: int, sweeps: int, seed: int) -> np.ndarray:
        return solve(model, reads=reads, sweeps=sweeps, rng=seed).states

    ours = by_ladder(own, model, target, seconds, PACK)
    for limit in LIMITS:
        if limit < ours.seconds:
            ours = min(ours, by_limit(solve, model, target, seconds, limit))
    theirs = []
    for settings in peers(model, temperatures).values():
        run = min(settings, key=lambda run: np.quantile(model.energy(run(16, 400, 0)), 0.25))
        theirs.append(by_ladder(run, model, target, seconds, 1))
    lead = f"{figure(min(theirs).seconds / ours.seconds)}x" if min(theirs).hits else ""
    return name, *map(str, (ours, *theirs)), lead, f"{PUBLISHED[name]:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--seconds", type=float, default=1)
    options, solve = parser.parse_args(), on_one_thread()
    header = "graph", "pgmbm", "dwave-samplers", "OpenJij", "simulated-bifurcation", "lead"
    races = (race(solve, name, options.seconds) for name in options.graphs)
    print_rows(itertools.chain([(*header, "published")], races))


if __name__ == "__main__":
    main()
