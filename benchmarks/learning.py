"""What `fit` learns with no options, for docs/accuracy.md.

Results are kept in runs/benchmarks/learning.json as they come, and a run goes on from there; delete
it to start afresh. Nothing is chosen on the rows that are scored.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import sympy
from filelock import FileLock
from scipy.special import expit, logsumexp, softmax

import pgmbm
from benchmarks import page, tables
from benchmarks.section import ROOT, table
from pgmbm import backends
from pgmbm.infer import ais
from pgmbm.ir.parameters import parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from pgmbm.train.clusters import k_means, nearest
from pgmbm.train.hubs import Hubs

RESULTS = ROOT / "runs" / "benchmarks" / "learning.json"
COUPLING = 0.4
CHAINS, MOST_STEPS, WORK = 64, 12_000, 2e11


def archive(name):
    with np.load(Path(os.environ["PGMBM_DATA"]) / f"{name}.npz") as arrays:
        return dict(arrays)


def digits():
    """Training rows, test rows, and the means of two clusters."""
    data = archive("mnist")
    train, test = (data[s][data[f"{s}_labels"] < 2] > 127 for s in ("train", "test"))
    labels = data["train_labels"][data["train_labels"] < 2]
    return train, test, np.stack([train[labels == label].mean(axis=0) for label in (0, 1)])


def genomes():
    """Its clusters are the two along the first principal axis."""
    data = archive("genomes805")
    centred = data["train"] - data["train"].mean(axis=0)
    places, cut = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1], 0.0
    for _ in range(20):
        cut = (places[places > cut].mean() + places[places <= cut].mean()) / 2
    means = [data["train"][side].mean(axis=0) for side in (places > cut, places <= cut)]
    return data["train"], data["test"], np.stack(means)


def plain(name):
    return pgmbm.load_dataset(name), pgmbm.load_dataset(name, "test"), None


def timed(program, rows, **options):
    began = time.process_time()
    history = program.fit(rows, progress=False, **options)
    return history, {"CPU s": time.process_time() - began}


def scored(program, history, test, seed):
    score = program.log_likelihood(test, rng=seed)
    gap = abs(history[history.best_epoch - 1].log_z - score.diagnostics["log_z"])
    return {"test score": score.value, "its error": score.stderr, "tracked log Z off by": gap}


def machine(load, n_hidden, seed, threads, is_sparse=False):
    train, test, means = load()
    make = partial(pgmbm.xbm, data=train) if is_sparse else pgmbm.rbm
    program = pgmbm.compile(make(train.shape[1], n_hidden, rng=seed), threads=threads)
    history, found = timed(program, train, rng=seed)
    if means is None:
        return found | scored(program, history, test, seed)

    def side(rows):
        return (rows - means.mean(axis=0)) @ (means[1] - means[0]) > 0

    if n_hidden <= 20:
        drawn = program.sample(4000, method="exact", rng=seed)
        found["share off by"] = abs(side(drawn).mean() - side(train).mean())
        return found | scored(program, history, test, seed)
    return found | weighed(
        program, history[history.best_epoch - 1].log_z, train, test, side, threads
    )


def weighed(program, tracked, train, test, side, threads):
    """By long AIS runs from the halves of each side, since a side can hold two modes."""
    halves = [k_means(train[side(train) == s].astype(np.float32), 2) for s in (0, 1)]

    def part(rows):
        return np.choose(side(rows), [2 * s + nearest(rows, halves[s]) for s in (0, 1)])

    parts = part(train)
    runs = [annealed(program.model, train[parts == run], run, threads) for run in range(4)]
    logs, ends = np.array([run[0] for run in runs]), np.array([part(run[1]) for run in runs])
    # Every run weighs every part, and counts as far as its other chains end there.
    counts = (ends[:, :, None] == np.arange(4)).sum(axis=1)
    own = np.take_along_axis(counts, ends, axis=1)
    logs += np.log((own - 1 + 1 / 4) / counts.sum(axis=0)[ends] / CHAINS)
    log_z, weights = logsumexp(logs), softmax(logs)
    share = weights[ends >= 2].sum()

    def error(values):
        return np.sqrt(CHAINS * (weights * values).var(axis=1, ddof=1).sum())

    return {
        "share": share,
        "share off by": abs(share - side(train).mean()),
        "error of that": error((ends >= 2) - share),
        "test score": -program.free_energy(test).value.mean() - log_z,
        "its error": error(1),
        "tracked log Z off by": abs(tracked - log_z),
    }


def annealed(model, rows, seed, threads):
    """The log weights and last rows of AIS from these rows' means.

    Without flips of its hubs, that can miss most of a sparse model's weight.
    """
    units, rng, width = model.units, np.random.default_rng(seed), rows.shape[1]
    (pairs, weights), matrix = model.factors(2), np.zeros((width, len(units)), np.float32)
    matrix[tuple(pairs.T)] = weights
    hidden = expit(rows.astype(np.float32) @ matrix + model.factors(1)[1])[:, width:]
    means = np.append(rows.mean(axis=0), hidden.mean(axis=0))
    start = ais.start_at(units, np.column_stack([means, 0 * means]))
    kernels = backends.build("numba", lower(model, layout=lay_out(model, trainable=True)), threads)
    chains, vector = kernels.chains(CHAINS, rng), parameters(model).astype(np.float32)
    kernels.sweep(chains, vector, np.zeros(1), start=start)
    steps = min(MOST_STEPS, int(WORK / (CHAINS * kernels.plan.cost)))
    betas = 1 - np.linspace(1, 0, steps) ** 2
    logs = Hubs(model, kernels).importance(chains, vector, betas, start, rng)
    base = model.offset + ais.log_normaliser(units, start, kernels.plan.free)
    return base + logs, kernels.read(chains)[:, :width]


def sparse_mnist(seed, threads):
    train = pgmbm.load_dataset("mnist") / np.float32(255)
    model = pgmbm.xbm(784, 500, data=train, n_weights=10_790, rng=seed)
    program = pgmbm.compile(model, threads=threads)
    history, found = timed(program, train, binarize="sample", rng=seed)
    return found | scored(program, history, pgmbm.load_dataset("mnist_binarized", "test"), seed)


def command(name, seed, threads):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{split}.csv") for split in ("train", "test")]
        for file in files:
            np.savetxt(file, pgmbm.load_dataset(name, file.stem), "%d", ",")
        words = "fit", files[0], "--test", files[1], "--out", Path(folder, "run"), "--seed", seed
        began = sum(os.times()[2:4])
        found = tables.command(*words, "--threads", threads)[0]
    return {
        "CPU s": sum(os.times()[2:4]) - began,
        "test score": found["test_log_likelihood"],
        "its error": found.get("test_log_likelihood_stderr", 0.0),
    }


def torus(seed, threads):
    sites = np.arange(256).reshape(16, 16)
    ends = [np.c_[sites.ravel(), np.roll(sites, 1, axis).ravel()] for axis in (0, 1)]
    bonds = dict.fromkeys(map(tuple, np.vstack(ends).tolist()), sympy.Symbol("J"))
    model = pgmbm.Model.from_terms(bonds, unit_type="spin")
    truth = pgmbm.compile(model.substitute({"J": COUPLING}), threads=threads)
    rows = truth.sample(2000, method="gibbs", chains=2000, burn_in=2000, rng=seed)
    program = pgmbm.compile(model, threads=threads)
    found = timed(program, rows, rng=seed)[1]
    return found | {"J off by, %": abs(program.model.tied["J"] / COUPLING - 1) * 100}


CASES = {
    "digits-20": partial(machine, digits, 20),
    "genomes-20": partial(machine, genomes, 20),
    "mushrooms-18": partial(machine, partial(plain, "mushrooms"), 18),
    "digits-xbm-500": partial(machine, digits, 500, is_sparse=True),
    "genomes-xbm-500": partial(machine, genomes, 500, is_sparse=True),
    "digits-500": partial(machine, digits, 500),
    "genomes-500": partial(machine, genomes, 500),
    "web-500": partial(machine, partial(plain, "web"), 500),
    "mnist-xbm-500": sparse_mnist,
    "fit-nltcs": partial(command, "nltcs"),
    "fit-bbc": partial(command, "bbc"),
    "torus": torus,
}
COLUMNS = {
    "test score": 2,
    "its error": 2,
    "share off by": 3,
    "error of that": 3,
    "tracked log Z off by": 2,
    "J off by, %": 2,
    "CPU s": 0,
}


def kept(new=None):
    """Several processes may each measure some cases."""
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(RESULTS.with_suffix(".lock")):
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        if new:
            RESULTS.write_text(json.dumps(results := results | new, indent=1))
    return results


def summary(results):
    rows = []
    for case in CASES:
        if not (runs := [run for key, run in results.items() if key.split()[0] == case]):
            continue
        cells = []
        for name, places in COLUMNS.items():
            values = sorted(run[name] for run in runs if name in run)
            ends = dict.fromkeys(f"{value:.{places}f}" for value in values[:1] + values[-1:])
            cells.append(" to ".join(ends))
        rows.append([f"`{case}`", str(len(runs)), *cells])
    return table(["case", "seeds", *COLUMNS], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--write", action="store_true", help="put the table in the manual")
    options = parser.parse_args()
    warnings.simplefilter("always", pgmbm.PgmbmWarning)
    for seed in range(options.seeds):
        for case in options.cases:
            if (key := f"{case} {seed}") not in kept():
                print(key, kept({key: CASES[case](seed, options.threads)})[key], flush=True)
    print(text := summary(kept()))
    if options.write:
        page.rewrite([ROOT / "docs" / "accuracy.md"], {"learning": text})


if __name__ == "__main__":
    main()
