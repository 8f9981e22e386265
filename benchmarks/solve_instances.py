"""Anneal each public instance for a fixed time, and compare with its published answer.

    PGMBM_INSTANCES=... python -m benchmarks.solve_instances [NAME ...] [--seconds 10]

A QUBO must reach its published value, a satisfiable formula be satisfied, a Gset cut come within
1% of its record, and LABS reach its optimum. The solver gets the model, the time and a seed.
"""

import argparse
import csv
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pgmbm
from benchmarks.labs import labs, labs_energy
from pgmbm.ir import reference

LONGEST_LABS = 30
#: For each quantity in answers.csv: whether it is a maximum, and by what share it may be missed.
GOALS = {
    "best_known_cut": (True, 0.01),
    "max_objective": (True, 0.0),
    "best_known_max_objective": (True, 0.0),
    "min_unsatisfied_clauses": (False, 0.0),
}


class Case(NamedTuple):
    name: str
    path: Path | None  # None for LABS
    answer: float
    maximize: bool
    tolerance: float

    def model(self) -> pgmbm.Model:
        return pgmbm.load(self.path) if self.path else labs(int(self.name.removeprefix("labs")))


def cases(folder: Path) -> Iterator[Case]:
    with (folder / "answers.csv").open() as file:
        for row in csv.DictReader(file):
            length = row["quantity"].removeprefix("labs_min_energy_N")
            if row["quantity"] in GOALS:
                path = folder / row["file"]
                yield Case(path.stem, path, float(row["value"]), *GOALS[row["quantity"]])
            elif length.isdigit() and int(length) <= LONGEST_LABS:
                yield Case(f"labs{length}", None, float(row["value"]), False, 0.0)


def solve(case: Case, seconds: float, seed: int) -> bool:
    model = case.model()
    started = time.perf_counter()
    found = pgmbm.compile(model).anneal(seconds=seconds, maximize=case.maximize, rng=seed)
    took = time.perf_counter() - started
    best = found.best_state
    energy = reference.energy(model, best[None])[0] if case.path else labs_energy(best)
    if abs(energy - found.best_energy) > 1e-6:
        sys.exit(f"{case.name}: the reported energy is {found.best_energy}, the true one {energy}")
    shortfall = (case.answer - found.objective) * (1 if case.maximize else -1)
    is_met = shortfall <= case.tolerance * case.answer
    gap = f"{shortfall / case.answer:z.2%}" if case.answer else ""
    print(
        f"{case.name:<12}{found.objective:>10.0f}{case.answer:>11.0f}{gap:>8}{took:>9.1f}"
        f"{found.sweeps:>12,}  {'ok' if is_met else 'MISSED'}",
        flush=True,
    )
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="such as G55, uf250-01 or labs30; default all")
    parser.add_argument("--instances", type=Path, default=os.environ.get("PGMBM_INSTANCES"))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.instances is None:
        parser.error("set PGMBM_INSTANCES, or give --instances")
    known = {case.name: case for case in cases(options.instances)}
    if unknown := set(options.names) - set(known):
        parser.error(f"no instance is called {unknown.pop()}; there are {', '.join(known)}")
    print(f"{'instance':<12}{'found':>10}{'published':>11}{'gap':>8}{'seconds':>9}{'sweeps':>12}")
    met = [solve(known[name], options.seconds, options.seed) for name in options.names or known]
    print(f"{sum(met)} of {len(met)} met")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
