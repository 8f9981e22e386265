"""How often the default estimates are right on models with several modes, for docs/accuracy.md.

Every query has no option but a seed and a budget too small for an exact sum, and has one thread.
Results are kept in runs/benchmarks/modes.jsonl as they come, and a run goes on from there; delete
it to start afresh.
"""

import argparse
import json
import os
import re
import time
import warnings
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np

import pgmbm
from benchmarks import multimodal, page
from benchmarks.section import ROOT, figure, table

RESULTS = ROOT / "runs" / "benchmarks" / "modes.jsonl"
EACH_FAMILY, WITH_MARGINALS, SEEDS = 23, 2, 5
MEASURES = "log_z", "marginals"


def sampled(model):
    return pgmbm.compile(model, budget=pgmbm.Budget(seconds=1e-9), threads=1)


def log_z(case, seed):
    found = sampled(case.model).log_partition(rng=seed)
    assert not found.exact
    assert found.lower - 1e-9 <= case.log_z <= found.upper + 1e-9, found
    return found.value - case.log_z, found.stderr


def marginals(case, seed):
    """The error of the unit that is furthest off."""
    value, stderr, _ = multimodal.last_states(sampled(case.model), rng=seed)
    worst = np.abs(value - case.marginals).argmax()
    return value[worst] - case.marginals[worst], stderr[worst]


def drawn(family, number):
    place = list(multimodal.FAMILIES).index(family)
    return multimodal.FAMILIES[family](np.random.default_rng([1, number, place]))


def all_ones(seed):
    case, ones = multimodal.uniform_rbm(100, 40, 0.5, 0, -47), np.ones(100)
    found = sampled(case.model).log_prob(ones[None], rng=seed)
    return found.value[0] - (40 * np.logaddexp(0, 3) - case.log_z), found.stderr[0]


@cache
def glass():
    couplings = np.random.default_rng(0).choice([-1.0, 1.0], 288)
    model = multimodal.ising(multimodal.bonds(12), couplings, np.zeros(144))
    program = pgmbm.compile(model, budget=pgmbm.Budget(seconds=600))
    return model, program.thermodynamics([0.3], method="exact")


def glass_entropy(seed):
    model, truth = glass()
    found = sampled(model).thermodynamics([0.3], rng=seed).entropy
    return found.value[0] - truth.entropy.value[0], found.stderr[0]


@cache
def digits():
    """An RBM of 20 hidden units on MNIST's 0s and 1s, how to count 1s, and their true share."""
    with np.load(Path(os.environ["PGMBM_DATA"]) / "mnist.npz") as archive:
        rows, labels = archive["train"], archive["train_labels"]
    rows, labels = rows[labels < 2] > 127, labels[labels < 2]
    program = pgmbm.compile(pgmbm.rbm(784, 20, rng=0))
    recipe = {"method": "pcd", "optimizer": "adam", "momentum": 0.3, "center": True}
    recipe |= {"k": {"start": 1, "end": 9}, "learning_rate": {"start": 0.02, "end": 0}}
    program.fit(rows, epochs=50, data_biases=True, checks=0, rng=0, progress=False, **recipe)
    zero, one = (rows[labels == label].mean(axis=0) for label in (0, 1))

    def share(samples):
        return np.mean((samples - (zero + one) / 2) @ (one - zero) > 0)

    case = multimodal.Case(program.model, program.log_partition(method="exact").value, None)
    return case, share, share(program.sample(100_000, method="exact", rng=0))


def share_of_ones(seed, count=10_000):
    case, share, truth = digits()
    found = share(sampled(case.model).sample(count, rng=seed))
    return found - truth, np.sqrt(1.1 * truth * (1 - truth) / count)


def traps():
    rbm = multimodal.uniform_rbm(100, 40, 0.5, 0, -47)
    found = {
        "100 x 40 bits with a narrow mode: log Z": partial(log_z, rbm),
        "the same: marginals": partial(marginals, rbm),
        "the same: log-probability of all ones": all_ones,
        "12 x 12 ±J glass at T = 0.3: entropy": glass_entropy,
        "RBM on MNIST's 0s and 1s: log Z": lambda seed: log_z(digits()[0], seed),
        "the same: share of 1s in 10,000 samples": share_of_ones,
    }
    for side, coupling in ((32, 0.6), (64, 0.6), (64, 0.46), (64, 0.42)):
        name = f"{side} x {side} torus, coupling {coupling}, random signs at odd seeds"
        for what, measure in (("log Z", log_z), ("marginals", marginals))[: 1 + (coupling == 0.6)]:
            found[f"{name}: {what}"] = partial(_on_torus, measure, side, coupling)
    return found


def _on_torus(measure, side, coupling, seed):
    signs = np.random.default_rng(seed) if seed % 2 else None
    return measure(multimodal.torus(side, coupling, signs), seed)


def jobs():
    for number in range(EACH_FAMILY):
        for family in multimodal.FAMILIES:
            for measure in (log_z, marginals)[: 1 + (number < WITH_MARGINALS)]:
                job = lambda seed, f=family, m=measure: m(drawn(f, seed), seed)  # noqa: E731
                yield f"{family}: {measure.__name__}", number, job
    for seed in range(SEEDS):
        yield from ((name, seed, job) for name, job in traps().items())


def tables(results):
    def column(name):
        error, stderr, seconds, warned = np.array(list(results[name].values())).T
        return np.abs(error), stderr, seconds, warned

    def family_row(label, families):
        error, stderr, seconds, warned = np.hstack([column(f"{f}: log_z") for f in families])
        furthest = max(column(f"{family}: marginals")[0].max() for family in families)
        within = f"{(error <= 3 * stderr).sum()} of {len(error)}"
        cells = f"{error.max():.3f}", f"{np.median(stderr):.3f}", int(warned.sum())
        return label, within, *cells, figure(np.median(seconds), 2), f"{furthest:.3f}"

    rows = [family_row(family, [family]) for family in multimodal.FAMILIES]
    rows.append(family_row("**all**", multimodal.FAMILIES))
    header = "family", "log Z within 3 errors", "largest error", "typical stated error", "warned"
    header += "typical CPU seconds", f"largest error of a marginal, in {WITH_MARGINALS} models"
    trap_rows = [
        (
            name,
            len(error),
            f"{error.max():.3f}",
            f"{stderr[error.argmax()]:.3f}",
            figure(np.median(seconds), 2),
        )
        for name in traps()
        if results.get(name)
        for error, stderr, seconds, _ in [column(name)]
    ]
    return {
        "modes-families": table(header, rows),
        "modes-traps": table(
            ("case", "seeds", "error", "its stated error", "CPU seconds"), trap_rows
        ),
    }


def recorded():
    results = defaultdict(dict)
    for line in RESULTS.read_text().splitlines():
        name, seed, *record = json.loads(line)
        results[name][seed] = record
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the cases whose names match this")
    only = parser.parse_args().only
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.touch()
    for name, seed, job in jobs():
        if not re.search(only, name) or seed in recorded()[name]:
            continue
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", pgmbm.PgmbmWarning)
            began = time.process_time()
            error, stderr = job(seed)
        record = error, stderr, time.process_time() - began, bool(raised)
        print(name, seed, *(f"{value:.3f}" for value in record), flush=True)
        with RESULTS.open("a") as file:
            print(json.dumps([name, seed, *record]), file=file)
    results = recorded()
    if all(results[f"{family}: {what}"] for family in multimodal.FAMILIES for what in MEASURES):
        page.rewrite([ROOT / "docs" / "accuracy.md"], tables(results))


if __name__ == "__main__":
    main()
