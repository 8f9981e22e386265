"""Annealing with no option but the time, beside exact answers, records and toulbar2.

    PGMBM_INSTANCES=... python -m benchmarks.stated knapsacks tours graphs uai [--cpu-time]

With --cpu-time, the search has one thread, and its clock counts that thread's CPU seconds. That is
half the work of two cores, and does not depend on what else the machine is doing.
"""

import argparse
import csv
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import pgmbm
from benchmarks.section import instances, table
from pgmbm import Constraint, Model

GRAPHS, SEEDS = ("G35", "G39", "G57", "G62", "G72"), range(3)
Solve = Callable[..., Any]
Rows = Iterator[tuple[str, ...]]


def knapsack(values: np.ndarray, weights: np.ndarray, capacity: float) -> Model:
    load = Constraint(dict(enumerate(weights)), at_most=capacity)
    return Model.from_terms(dict(enumerate(values)), constraints={"load": load})


def best_load(values: np.ndarray, weights: np.ndarray, capacity: int) -> int:
    """By dynamic programming over the weight."""
    best = np.zeros(capacity + 1, np.int64)
    for value, weight in zip(values, weights, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return int(best[-1])


def tour(places: np.ndarray) -> Model:
    """A bit for each city and stop, as for any QUBO solver. The energy is the tour's length."""
    count, lengths = len(places), np.linalg.norm(places[:, None] - places, axis=2)
    cities = stops = range(count)
    terms = {
        ((one, stop), (other, (stop + 1) % count)): -lengths[one, other]
        for one, other in itertools.permutations(cities, 2)
        for stop in stops
    }
    rules = {("city", c): Constraint([(c, s) for s in stops], equals=1) for c in cities}
    rules |= {("stop", s): Constraint([(c, s) for c in cities], equals=1) for s in stops}
    return Model.from_terms(terms, constraints=rules)


def shortest_tour(places: np.ndarray) -> float:
    """By integer programming over the edges, forbidding each subtour that turns up."""
    count, (one, other) = len(places), np.triu_indices(len(places), 1)
    lengths, cities = np.linalg.norm(places[one] - places[other], axis=1), np.arange(count)[:, None]
    rules = [LinearConstraint((one == cities) | (other == cities), 2, 2)]
    while True:
        how = {"constraints": rules, "options": {"mip_rel_gap": 0}}
        used = milp(lengths, integrality=1, bounds=(0, 1), **how).x > 0.5
        graph = coo_array((lengths[used], (one[used], other[used])), (count, count))
        n_parts, part = connected_components(graph, directed=False)
        if n_parts == 1:
            return lengths[used].sum()
        crosses = [(part[one] == each) != (part[other] == each) for each in range(n_parts)]
        rules.append(LinearConstraint(np.array(crosses), 2))


def published(*quantities: str) -> dict[str, tuple[Path, float]]:
    found = {}
    for folder in (instances(), instances() / "hard"):
        with (folder / "answers.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["quantity"] in quantities]
        found |= {Path(r["file"]).stem: (folder / r["file"], float(r["value"])) for r in rows}
    return found


def knapsacks(solve: Solve) -> Rows:
    """Weights are 1 to 1,000, and half of their total fits."""
    yield "items", "values", "optimal, of 3", "furthest short", "widest proven gap"
    for count, kind in itertools.product((30, 50, 100), ("random", "the weight + 1 to 100")):
        short, gaps = [], []
        for seed in SEEDS:
            values, weights = np.random.default_rng([seed, count]).integers(1, 1001, (2, count))
            values = values if kind == "random" else weights + (values + 9) // 10
            best = best_load(values, weights, capacity := weights.sum() // 2)
            found = solve(knapsack(values, weights, capacity), seconds=2, rng=seed)
            short.append(1 + found.best_energy / best)
            gaps.append(found.gap / best)
        yield str(count), kind, str(short.count(0)), f"{max(short):.3%}", f"{max(gaps):.2%}"


def tours(solve: Solve) -> Rows:
    """30 cities in the unit square."""
    yield "seed", "shortest", "found", "longer by"
    for seed in range(5):
        best = shortest_tour(places := np.random.default_rng(seed).random((30, 2)))
        found = solve(tour(places), seconds=10, rng=seed).best_energy
        yield str(seed), f"{best:.4f}", f"{found:.4f}", f"{found / best - 1:z.2%}"


def graphs(solve: Solve) -> Rows:
    yield "graph", "record", "cuts, by seed", "the median is short by", "no cut is above"
    for name in GRAPHS:
        path, record = published("best_known_cut")[name]
        found = [solve(pgmbm.load(path), seconds=10, rng=seed) for seed in SEEDS]
        cuts, bound = [each.objective for each in found], found[0].objective_bound
        listed, short = ", ".join(f"{cut:.0f}" for cut in cuts), 1 - np.median(cuts) / record
        yield name, f"{record:.0f}", listed, f"{short:.3%}", f"{bound:.0f}"


def uai(solve: Solve) -> Rows:
    """Both energies are recomputed from the states. toulbar2's own limit counts CPU seconds."""
    yield "model", "pgmbm", "proven", "toulbar2", "as good"
    for name, (path, _) in published("MAP_ln_weight_lower_bound", "MAP_ln_weight").items():
        model, given = pgmbm.load(path), path.with_suffix(".uai.evid")
        evidence = pgmbm.load_evidence(given, model) if given.exists() else {}
        found = solve(model, evidence=evidence, seconds=10, rng=0)
        states = toulbar2(path, evidence, 10)
        assert all(state[unit] == value for state in states for unit, value in evidence.items())
        theirs = min(map(model.energy, states), default=np.inf)
        as_good = found.best_energy <= theirs + 1e-6
        yield name, f"{found.best_energy:.4f}", str(found.optimal), f"{theirs:.4f}", str(as_good)


def toulbar2(path: Path, evidence: dict[int, int], seconds: int) -> list[list[int]]:
    """Its best-first search, and if that runs out of time, its neighbourhood search too."""
    states = []
    for vns in (None, -4):
        # The solver keeps its options in globals, so each run has a process of its own.
        with ProcessPoolExecutor(1) as pool:
            found, spent = pool.submit(_toulbar2, path, evidence, seconds, vns).result()
        states += [found[0]] if found else []
        if spent < 0.9 * seconds:
            break
    return states


def _toulbar2(path: Path, evidence: dict[int, int], seconds: int, vns: int | None) -> Any:
    import pytoulbar2

    started, problem = time.process_time(), pytoulbar2.CFN(resolution=7, vac=1, vns=vns)
    problem.Read(str(path))
    for unit, state in evidence.items():
        problem.Assign(unit, state)
    return problem.Solve(timeLimit=seconds), time.process_time() - started


def on_one_thread() -> Solve:
    """From now on, this process's clock counts its CPU time."""
    time.perf_counter = time.process_time
    return partial(_solve, 1)


def _solve(threads: int | None, model: Model, **options: Any) -> Any:
    return pgmbm.compile(model, threads=threads).anneal(**options)


def print_rows(rows: Rows) -> None:
    """A table with the first as its header, each row as soon as it is measured."""
    print(table(next(rows), []))
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    parts = {part.__name__: part for part in (knapsacks, tours, graphs, uai)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    solve = on_one_thread() if options.cpu_time else partial(_solve, None)
    for name in options.parts:
        print_rows(parts[name](solve))


if __name__ == "__main__":
    main()
