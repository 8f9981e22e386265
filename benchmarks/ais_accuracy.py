"""How far AIS at its default effort is from the truth, and whether it knows.

The cases are a trained 784 x 20 RBM, a small GXBM, the 16 x 16 Ising torus at its critical point,
and every UAI model in PGMBM_INSTANCES that has no hard zeros. The truth is the exact engine's.
"""

import os
import time
import warnings
from pathlib import Path

import numpy as np

import pgmbm
from pgmbm.io.models.uai import read_evidence


def trained_cases():
    rows = np.divide(pgmbm.load_dataset("mnist"), 255, dtype=np.float32)
    for method in ("cd", "pcd"):
        program = pgmbm.compile(pgmbm.rbm(784, 20, rng=0))
        program.fit(rows, method=method, epochs=10, momentum=0.9, binarize="sample", rng=0)
        yield f"RBM 784 x 20, {method}", program, None, program.log_partition(method="exact").value
    rows = pgmbm.load_dataset("music")
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    program = pgmbm.compile(pgmbm.gxbm(70, 16, data=rows, rng=0))
    program.fit(rows, method="cd", epochs=200, learning_rate=0.01, sigma="learn", rng=0)
    yield "GXBM 70 x 16", program, None, program.log_partition(method="exact").value


def critical_torus(side=16):
    """The truth is Kaufman's closed form."""
    coupling, cells = np.log(1 + np.sqrt(2)) / 2, np.arange(side**2).reshape(side, side)
    bonds = zip(
        np.tile(cells.ravel(), 2), np.ravel([np.roll(cells, 1, a) for a in (0, 1)]), strict=True
    )
    model = pgmbm.Model.from_terms(dict.fromkeys(bonds, coupling), unit_type="spin")
    gamma = side / 2 * np.arccosh(2 - np.cos(np.pi * np.arange(2 * side) / side))
    parts = [np.prod(2 * f(gamma[first::2])) for first in (0, 1) for f in (np.cosh, np.sinh)]
    truth = side**2 / 2 * np.log(2) + np.log(sum(parts) / 2)
    yield f"Ising torus {side} x {side}", pgmbm.compile(model), None, truth


def uai_cases():
    for path in sorted((Path(os.environ["PGMBM_INSTANCES"]) / "uai").glob("*.uai")):
        model = pgmbm.load(path)
        if any(np.isinf(table).any() for table in model.tables.values()):
            continue
        evidence = read_evidence(next(path.parent.glob(f"{path.stem}.*evid")), model)
        program = pgmbm.compile(model)
        try:
            truth = program.log_partition(evidence, method="exact").value
        except pgmbm.BudgetError:
            truth = np.nan
        yield path.stem, program, evidence, truth


def report(cases):
    """Prints a row a case; gives (within three errors, warned, has a truth) for each."""
    verdicts = []
    for name, program, evidence, truth in cases:
        began = time.perf_counter()
        found = program.log_partition(evidence, method="ais", rng=0)
        seconds, error = time.perf_counter() - began, found.value - truth
        verdicts.append((abs(error) <= 3 * found.stderr, bool(found.warnings), np.isfinite(truth)))
        figures = f"{error:+.4f} | {found.stderr:.4f} | {found.diagnostics['ess']:.0f}"
        warned = "yes" if found.warnings else ""
        print(f"| {name} | {truth:.3f} | {figures} | {warned} | {seconds:.1f} |", flush=True)
    return np.array(verdicts).T


def main():
    warnings.simplefilter("ignore", pgmbm.PgmbmWarning)
    print("| model | log Z | AIS's error | its stated error | ESS | warned | seconds |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    report([*trained_cases(), *critical_torus()])
    is_within, warned, is_known = report(uai_cases())
    print(f"\nOf {len(warned)} UAI models, {(~warned).sum()} finished without a warning.")
    print(f"Silent and over three errors off: {(is_known & ~is_within & ~warned).sum()}.")
    print(f"Silent with no exact value to check: {(~is_known & ~warned).sum()}.")


if __name__ == "__main__":
    main()
