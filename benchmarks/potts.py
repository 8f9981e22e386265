"""Potts models of the families in $PGMBM_DATA/sequences. Times are CPU seconds on one thread.

The plain peers work on one-hot rows: `fit_mean_field`, with a pseudocount of a half, and a
pseudolikelihood in float32 BLAS, with plmc's penalties and 50 iterations of scipy's L-BFGS.
"""

import argparse
import csv
import itertools
import os
import resource
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

import pgmbm
from pgmbm import sequences
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.parameters import with_parameters
from pgmbm.train.objective import Batch, Job
from pgmbm.train.options import Training

FILES = {
    "PF00014": "PF00014_mgap6.fasta.gz",
    "PF00595": "PF00595_mgap6.fasta.gz",
    "RF00379": "RF00379.fasta",
}


def folder():
    return Path(os.environ["PGMBM_DATA"], "sequences")


def read(name):
    family = sequences.read_alignment(folder() / FILES[name])
    return family, family.weights(threads=1)


def timed(function, *arguments, **keywords):
    began = time.process_time()
    return function(*arguments, **keywords), time.process_time() - began


def precision(name, contacts):
    """Of the best L pairs at least 5 sites apart, the share within 8 angstroms."""
    rows = np.loadtxt(folder() / f"{name}_struct.dat")
    touching = {(int(i), int(j)) for i, j, _, distance in rows if distance < 8}
    far = [(i, j) in touching for i, j, _ in contacts if j - i >= 5]
    best = far[: max(j for _, j, _ in contacts)]
    return f"{sum(best)} of {len(best)}"


class Plain:
    """The negative mean log-pseudolikelihood, of biases and a full matrix of couplings."""

    def __init__(self, family, weights):
        self.n_sites, self.q = family.states.shape[1], len(family.letters)
        self.hot = np.eye(self.q, dtype=np.float32)[family.states].reshape(len(family), -1)
        self.shares = (weights / weights.sum()).astype(np.float32)[:, None]
        self.mask = np.kron(1 - np.eye(self.n_sites), np.ones((self.q,) * 2)).astype(np.float32)
        self.size = self.n_sites * self.q

    def split(self, vector):
        matrix = vector[self.size :].reshape(self.size, -1).astype(np.float32)
        return vector[: self.size].astype(np.float32), (matrix + matrix.T) / 2 * self.mask

    def __call__(self, vector):
        biases, couplings = self.split(vector)
        logs = (self.hot @ couplings + biases).reshape(-1, self.q)
        logs -= logs.max(axis=1, keepdims=True)
        odds = np.exp(logs)
        norms = odds.sum(axis=1, keepdims=True)
        seen = (logs.reshape(self.hot.shape) * self.hot).sum(axis=1)
        value = self.shares[:, 0] @ (np.log(norms).reshape(len(seen), -1).sum(axis=1) - seen)
        residuals = ((odds / norms).reshape(self.hot.shape) - self.hot) * self.shares
        slopes = self.hot.T @ residuals
        return float(value), np.append(residuals.sum(axis=0), (slopes + slopes.T) / 2 * self.mask)

    def as_parameters(self, vector):
        biases, couplings = self.split(vector)
        i, j = np.triu_indices(self.n_sites, 1)
        return np.append(biases, couplings.reshape(self.n_sites, self.q, -1, self.q)[i, :, j])

    def fit(self, n_effective, iterations):
        # A pair's couplings are in the matrix twice.
        decay = np.repeat([0.02, 0.2 * (self.n_sites - 1)], [self.size, self.size**2]) / n_effective

        def penalised(vector):
            value, gradient = self(vector)
            return value + decay @ vector**2 / 2, gradient + decay * vector

        start = np.zeros(len(decay))
        start[: self.size] = np.log(self.shares[:, 0] @ self.hot + 1 / n_effective)
        options = {"maxiter": iterations, "maxcor": 5}
        return minimize(penalised, start, jac=True, method="L-BFGS-B", options=options).x


def contacts(name):
    family, weights = read(name)
    found, seconds = timed(sequences.contacts, family, weights=weights, threads=1)
    print(f"{name}: pgmbm {precision(name, found)}, in {seconds:.1f} s")
    empty = sequences.potts(family)
    model = pgmbm.fit_mean_field(empty.without_encoding(), family.states, sample_weight=weights)
    model = replace(model, notes=empty.notes)
    print(f"{name}: mean field {precision(name, sequences.contacts(model))}")


def plain(name, iterations=50):
    family, weights = read(name)
    peer = Plain(family, weights)
    vector, seconds = timed(peer.fit, weights.sum(), iterations)
    found = sequences.contacts(with_parameters(sequences.potts(family), peer.as_parameters(vector)))
    print(f"{name}: plain pseudolikelihood {precision(name, found)}, in {seconds:.1f} s")


def iteration(name):
    family, weights = read(name)
    peer, options = Plain(family, weights), Training(method="pseudolikelihood")
    vector = np.random.default_rng(0).normal(0, 0.05, peer.size * (peer.size + 1))
    own, model = options.objective(), sequences.potts(family)
    own.start(Job(model, family.states, options, Runtime("numba", 1), np.random.default_rng(0)))
    batch, at = Batch(np.arange(len(family)), weights / weights.sum()), peer.as_parameters(vector)
    own.gradient(at, batch, 1)
    runs = [(timed(own.gradient, at, batch, 1), timed(peer, vector)) for _ in range(3)]
    assert np.isclose(runs[0][0][0].log_likelihood, -runs[0][1][0][0], rtol=1e-4)
    ours, theirs = np.median([[a[1], b[1]] for a, b in runs], axis=0)
    print(f"{name}: a gradient {ours:.2f} s, plain {theirs:.2f} s, {theirs / ours:.1f}x")


def generate(name, density=1.0):
    family, weights = read(name)
    how = {"rng": 0, "threads": 1}
    model, training = timed(sequences.fit, family, weights=weights, density=density, **how)
    drawn, drawing = timed(sequences.sample, model, 10_000, **how)
    r = sequences.pair_correlation(family, drawn, weights=weights)
    print(f"{name}: {model.n_weights:,} weights, r {r:.3f}; {training:.0f} s + {drawing:.0f} s")


def sparse(name):
    generate(name, 0.1)


def scan(name):
    family, weights = read(name)
    with (folder() / "DLG4_RAT_Ranganathan2012.csv").open() as file:
        measured = {r["mutant"]: float(r["CRIPT"]) for r in csv.DictReader(file) if r["CRIPT"]}
    residues = {int(mutant[1:-1]): mutant[0] for mutant in measured}
    wild = "".join(residues.get(at, "X") for at in range(min(residues), max(residues) + 1))
    model, seconds = timed(sequences.fit, family, weights=weights, rng=0, threads=1)
    scores = sequences.mutations(model, [wild], measured, first=min(residues))
    pairs = np.array([(scores[mutant], value) for mutant, value in measured.items()])
    pairs = pairs[~np.isnan(pairs).any(axis=1)]
    rho = spearmanr(pairs).statistic
    print(f"{name}: Spearman {rho:.3f} on {len(pairs)} of {len(measured)}; {seconds:.0f} s")


def synthetic(shape):
    """Such as 7500x200. Half of the cells have their site's commonest letter."""
    rng, size = np.random.default_rng(0), tuple(map(int, shape.split("x")))
    states = np.where(rng.random(size) < 0.5, rng.integers(21, size=size), 1)
    family = sequences.Alignment(("",) * size[0], states, "-ACDEFGHIKLMNPQRSTVWY")
    seconds = timed(sequences.contacts, family, threads=1)[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{shape}: contacts in {seconds:.0f} s, with a peak of {peak:.1f} GB")


def covered(method, repeats):
    """The share of 90% intervals that hold the truth, over draws of 1,000 rows from a model."""
    rng = np.random.default_rng(0)
    units = dict.fromkeys("abcd", pgmbm.Unit("categorical", states=3))
    tables = {pair: rng.normal(0, 0.3, (3, 3)) for pair in itertools.combinations(units, 2)}
    truth = pgmbm.Model.from_terms({}, units=units, tables=tables)
    every = {"order": 2, "reference": dict.fromkeys(units, 0), "every_state": True}
    right = {str(t.changes): t.coefficient for t in pgmbm.compile(truth).interactions(24, **every)}
    fitted_by, hits = "likelihood" if method == "exact" else method, []
    for _ in range(repeats):
        program = pgmbm.compile(with_parameters(truth, np.zeros(truth.n_parameters)))
        rows = pgmbm.compile(truth).sample(1000, rng=rng)
        with warnings.catch_warnings(action="ignore", category=pgmbm.PgmbmWarning):
            program.fit(
                rows, method=method, optimizer="lbfgs", epochs=100, weight_decay=0, tolerance=1e-4
            )
        for term in program.interactions(24, data=rows, fitted_by=fitted_by, **every):
            hits.append(abs(term.coefficient - right[str(term.changes)]) < 1.645 * term.stderr)
    return np.mean(hits)


def coverage(method):
    print(f"{method}: 90% intervals hold the truth {covered(method, 100):.1%} of the time")


if __name__ == "__main__":
    jobs = {f.__name__: f for f in (contacts, plain, iteration, generate, sparse, scan, synthetic)}
    jobs["coverage"] = coverage
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument(
        "names", nargs="+", help=f"{', '.join(FILES)}; a shape for synthetic; a method for coverage"
    )
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for name in arguments.names:
            jobs[arguments.job](name)
