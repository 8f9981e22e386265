"""log Z of models with hard constraints, beside their published values and inside their bounds.

Each is run with no options, and with a budget too small for an exact sum. The CSP models have no
zeros, and ask for importance sampling by name. Times are CPU seconds of one thread.
"""

import argparse
import math
import time
import warnings

import pgmbm
from benchmarks import page
from benchmarks.section import ROOT, instances, table
from benchmarks.uai import read_csv
from pgmbm.infer.constraints import has_hard_zeros
from pgmbm.io.models.uai import read_evidence

HARD = ("hard/2bitadd_11.cnf", "hard/2bitmax_6.cnf", "hard/c1908.isc.cnf", "uai/log-1.cnf")
OTHERS = ("2bitcomp_5.cnf", "c880.isc.cnf", "CSP_11", "CSP_12", "Pedigree_11", "Pedigree_12")
OTHERS += ("Promedus_11", "Promedus_14", "Promedus_17", "ObjectDetection_11")
SMALL_SECONDS = 1e-4
HEADER = ("model", "budget", "log Z", "method", "worst miss", "in errors", "loosest bounds")
HEADER += ("inside", "warned", "most CPU seconds")


def published(name):
    """log Z, and how far its last digit may be off."""
    answers = read_csv("answers.csv")
    answers += [row | {"file": f"hard/{row['file']}"} for row in read_csv("hard/answers.csv")]
    (text,) = (
        r["value"] for r in answers if (r["file"], r["quantity"]) == (f"{name}.uai", "log10_Z")
    )
    return float(text) * math.log(10), 10.0 ** -len(text.partition(".")[2]) * math.log(10)


def attempt(name, seed, seconds):
    path = instances() / f"{name}.uai"
    model, given = pgmbm.load(path), path.with_suffix(".uai.evid")
    evidence = read_evidence(given, model) if given.exists() else {}
    program, began = (
        pgmbm.compile(model, threads=1, budget=pgmbm.Budget(seconds=seconds)),
        time.process_time(),
    )
    method = "auto" if has_hard_zeros(model) else "importance"
    with warnings.catch_warnings(action="ignore", category=pgmbm.PgmbmWarning):
        found = program.log_partition(evidence, rng=seed, method=method)
    right, digit = published(name)
    return {
        "found": found,
        "miss": found.value - right,
        "errors": abs(found.value - right) / math.hypot(found.stderr, digit),
        "is_inside": found.lower - digit <= right <= found.upper + digit,
        "seconds": time.process_time() - began,
    }


def row(name, seeds, seconds):
    runs = [attempt(name, seed, seconds) for seed in range(seeds)]
    found = [run["found"] for run in runs]
    loosest = max(found, key=lambda each: each.upper - each.lower)
    return (
        name.partition("/")[2],
        f"{seconds:g} s",
        f"{published(name)[0]:.3f}",
        ", ".join(sorted({each.method for each in found})),
        f"{max(abs(run['miss']) for run in runs):.3f}",
        f"{max(run['errors'] for run in runs):.1f}",
        f"{loosest.lower:.2f} to {loosest.upper:.2f}",
        f"{sum(run['is_inside'] for run in runs)} of {seeds}",
        sum(bool(each.warnings) for each in found),
        f"{max(run['seconds'] for run in runs):.1f}",
    )


def rows_of(name, seeds):
    """The small budget differs from the usual one only where that gives an exact sum."""
    if name in HARD:
        yield (usual := row(name, seeds, pgmbm.Budget().seconds))
        if usual[HEADER.index("method")] != "exact":
            return
    yield row(name, seeds, SMALL_SECONDS)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.bounds", description=__doc__)
    parser.add_argument(
        "models", nargs="*", help="such as uai/CSP_11; by default all, for the manual"
    )
    parser.add_argument("--seeds", type=int, default=5)
    options, rows = parser.parse_args(), []
    print(*HEADER, sep=" | ")
    for name in options.models or (*HARD, *(f"uai/{name}" for name in OTHERS)):
        for each in rows_of(name, options.seeds):
            rows.append(each)
            print(*each, sep=" | ", flush=True)
    if not options.models:
        page.rewrite([ROOT / "docs" / "accuracy.md"], {"bounds": table(HEADER, rows)})


if __name__ == "__main__":
    main()
