"""The UAI models in $PGMBM_INSTANCES. As a command, checks each against its published answers."""

import argparse
import csv
import math
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.section import in_process, instances
from pgmbm.infer import exact
from pgmbm.io.models.uai import read_evidence, read_model
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.parameters import parameters

#: Minimum fill finds width 29 on these, where a sweep finds 20.
GRIDS = ("Grids_15", "Grids_17")


def read_csv(name):
    with (instances() / name).open() as file:
        return list(csv.DictReader(file))


def widths():
    return {Path(row["file"]).stem: int(row["minfill_width"]) for row in read_csv("uai/index.csv")}


def must_be_solved(name):
    return widths()[name] <= 26 or name in GRIDS


def load(name):
    """The model, its observed units and one row of their values."""
    model = read_model(instances() / "uai" / f"{name}.uai")
    paths = sorted((instances() / "uai").glob(f"{name}.*evid"))
    evidence = read_evidence(paths[0], model) if paths else {}
    observed = sorted((model.units.index(label), value) for label, value in evidence.items())
    units, values = np.array(observed).reshape(-1, 2).T
    return model, units.astype(np.int64), values[None]


def state_probabilities(model, means):
    """Slot means as the probability of every state of every unit, end to end."""
    parts = np.split(means, model.units.first_slot[1:])
    return np.concatenate([p if len(p) > 1 else [1 - p[0], p[0]] for p in parts])


def published_marginals(path):
    tokens, found = iter(path.read_text().split()[2:]), []
    for count in tokens:
        found += [float(next(tokens)) for _ in range(int(count))]
    return np.array(found)


def check(name, backend="numba"):
    """Solve one model, and say which of its published answers are met."""
    model, clamped, row = load(name)
    theta, start, met = parameters(model), time.perf_counter(), {}
    try:
        engine = exact.prepare(model, clamped, backend=backend)
        probabilities = state_probabilities(model, exact.marginals(engine, theta, row)[0][0])
        score = -model.energy(exact.most_probable(engine, theta, row)[0])
        log_z = exact.log_partition(engine, theta, row)[0]
    except BudgetError:
        return {"cost": "refused", "met": met, "seconds": time.perf_counter() - start}
    for answer in read_csv("answers.csv"):
        quantity, value = answer["quantity"], answer["value"]
        if answer["file"] != f"uai/{name}.uai":
            continue
        if quantity == "marginals":
            met["marginals"] = np.allclose(
                probabilities, published_marginals(instances() / value), rtol=0, atol=2e-6
            )
        elif quantity.startswith("MAP"):
            met["MAP"] = bool(score >= float(value) - 1e-6)
        else:
            base = math.log(10) if quantity == "log10_Z" else 1
            met["log Z"] = math.isclose(log_z / base, float(value), rel_tol=6e-6)
    return {"cost": str(engine.cost), "met": met, "seconds": time.perf_counter() - start}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.uai", description=__doc__)
    parser.add_argument("models", nargs="*", help="names such as Grids_11; by default all")
    names = parser.parse_args().models or widths()
    failures = 0
    for name in names:
        result = in_process(check, name)
        is_missing = result["cost"] == "refused" and must_be_solved(name)
        is_good = all(result["met"].values()) and result["peak"] < 4e9 and not is_missing
        failures += not is_good
        answers = ", ".join(f"{'' if ok else 'NOT '}{what}" for what, ok in result["met"].items())
        print(
            f"{name:19}{'ok' if is_good else 'FAILED':7}{result['seconds']:6.1f} s"
            f"{result['peak'] / 1e6:6.0f} MB  {answers:22} {result['cost']}",
            flush=True,
        )
    sys.exit(f"{failures} models failed" if failures else 0)


if __name__ == "__main__":
    main()
