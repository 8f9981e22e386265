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
from functools import cache
from pathlib import Path

import numba
import numpy as np
from scipy.optimize import minimize
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

import pgmbm
from pgmbm import sequences
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.train.objective import Batch, Job
from pgmbm.train.options import Training

FILES = {
    "PF00014": "PF00014_mgap6.fasta.gz",
    "PF00595": "PF00595_mgap6.fasta.gz",
    "RF00379": "RF00379.fasta",
}
TO_THE_END = {"optimizer": "lbfgs", "epochs": 100, "weight_decay": 0, "tolerance": 1e-4}


def folder():
    return Path(os.environ["PGMBM_DATA"], "sequences")


def read(name):
    family = sequences.read_alignment(folder() / FILES[name]) if name in FILES else planted(name)[0]
    return family, family.weights(threads=1)


@cache
def planted(name):
    """A protein family with known contacts, named as sequences x sites x seed: 2000x60x0.

    It has one and a half contacts a site. As in a real one, sites differ in how conserved they
    are, sequences are related by a tree, and they have runs of gaps.
    """
    count, n_sites, seed = map(int, name.split("x"))
    rng = np.random.default_rng(seed)
    pairs = rng.permutation(np.column_stack(np.triu_indices(n_sites, 5)))[: 3 * n_sites // 2]
    fields = rng.normal(size=(n_sites, 20)) * rng.uniform(0.5, 3, (n_sites, 1))
    # Like amino acids, letters interact through a few properties.
    properties = rng.normal(size=(20, 4))
    tables = properties @ rng.normal(size=(len(pairs), 4, 4)) @ properties.T
    tables *= rng.uniform(0.03, 0.2, (len(pairs), 1, 1))
    ends, tables = np.vstack([pairs, pairs[:, ::-1]]), np.vstack([tables.mT, tables])
    states = rng.integers(20, size=(count // 64 + 1, n_sites))
    for sweeps, share in [(30, 1)] + [(1, 0.2)] * 6:
        states = states if sweeps > 1 else states.repeat(2, axis=0)
        for site in np.tile(np.arange(n_sites), sweeps):
            moving, own = np.flatnonzero(rng.random(len(states)) < share), ends[:, 0] == site
            pulls = tables[np.flatnonzero(own), states[moving[:, None], ends[own, 1]]].sum(axis=1)
            states[moving, site] = (fields[site] + pulls + rng.gumbel(size=pulls.shape)).argmax(1)
    states, sites = rng.permutation(states)[:count] + 1, np.arange(n_sites)
    for first in rng.integers(n_sites, size=n_sites // 15):
        lengths = rng.integers(1, 10, (count, 1)) * (rng.random((count, 1)) < 0.15)
        states[(sites >= first) & (sites < first + lengths)] = 0
    family = sequences.Alignment(("",) * count, states, "-ACDEFGHIKLMNPQRSTVWY")
    return family, set(map(tuple, (pairs + 1).tolist()))


def timed(function, *arguments, **keywords):
    began = time.process_time()
    return function(*arguments, **keywords), time.process_time() - began


def precision(name, contacts):
    """Of the best L pairs at least 5 sites apart, the share within 8 angstroms."""
    if name in FILES:
        rows = np.loadtxt(folder() / f"{name}_struct.dat")
        touching = {(int(i), int(j)) for i, j, _, distance in rows if distance < 8}
    else:
        touching = planted(name)[1]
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


def synthetic(name):
    """With the weighting, and without the making of the family."""
    found, seconds = timed(sequences.contacts, planted(name)[0], threads=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name}: {precision(name, found)}, in {seconds:.0f} s, with a peak of {peak:.1f} GB")


@numba.njit(fastmath=True)
def plain_sweeps(biases, couplings, states, sweeps):
    """Gibbs sampling that adds one row of couplings[i, j, state of j] for each other site."""
    field = np.empty(biases.shape[1], np.float32)
    for _ in range(sweeps):
        for i in range(states.shape[1]):
            for row in states:
                field[:] = biases[i]
                for j in range(len(row)):
                    weights = couplings[i, j, row[j]]
                    for a in range(len(field)):
                        field[a] += weights[a]
                top, mass = field.max(), np.float32(0)
                for a in range(len(field)):
                    mass += np.exp(field[a] - top)
                    field[a] = mass
                row[i] = min(np.searchsorted(field, np.random.random() * mass), len(field) - 1)  # noqa: NPY002


def queries(name, chains=1024, sweeps=100):
    """A program's own queries, with their set-up, against that loop and against numpy's gather."""
    family, rng = read(name)[0], np.random.default_rng(0)
    model = sequences.potts(family).without_encoding()
    model = with_parameters(model, rng.normal(0, 0.05, model.n_parameters))
    n_sites, q, program = model.n_units, len(family.letters), pgmbm.compile(model, threads=1)
    (i, j), tables = np.triu_indices(n_sites, 1), model.table_groups[0].weights
    biases, couplings = parameters(model)[: n_sites * q], np.zeros((n_sites, n_sites, q, q), "f4")
    couplings[j, i], couplings[i, j] = tables, tables.mT
    biases, rows = biases.reshape(n_sites, q), family.states[:chains]

    def plain():
        plain_sweeps(biases.astype("f4"), couplings, states := rows.copy(), sweeps)
        return states

    def gathered():
        singles = biases[np.arange(n_sites), rows].sum(axis=1)
        return -singles - tables[np.arange(len(i)), rows[:, i], rows[:, j]].sum(axis=1)

    how = {"chains": chains, "burn_in": 0, "thin": sweeps, "initial": rows, "rng": 0}
    races = {
        "sweeps": (lambda: program.trace(1, method="gibbs", **how).states[0], plain),
        "energies": (lambda: model.energy(rows), gathered),
    }
    for what, racers in races.items():
        first, *runs = ([timed(each) for each in racers] for _ in range(4))
        if what == "sweeps":
            ours, theirs = (model.energy(states) for states, _ in first)
            assert abs(ours.mean() - theirs.mean()) < 7 * ours.std() / chains**0.5
        else:
            assert np.allclose(first[0][0], first[1][0])
        ours, theirs = np.median([[seconds for _, seconds in run] for run in runs], axis=0)
        print(f"{name}: {what} {ours:.3f} s, plain {theirs:.3f} s, {theirs / ours:.1f}x")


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
            program.fit(rows, **TO_THE_END, method=method)
        for term in program.interactions(24, data=rows, fitted_by=fitted_by, **every):
            hits.append(abs(term.coefficient - right[str(term.changes)]) < 1.645 * term.stderr)
    return np.mean(hits)


def fits_with_hidden(resamples):
    """The fitted and true terms by pair, for five bits that one hidden bit joins.

    Each entry of `resamples` has 1,000 rows of its own, and is None where no errors are wanted.
    """
    rng, columns = np.random.default_rng(0), list("abcde")
    terms = {(each, "h"): 2.0 for each in columns} | dict.fromkeys(columns, -1.0) | {"h": -5.0}
    truth = pgmbm.Model.from_terms(terms, units={"h": pgmbm.Unit(role="hidden")})
    every = {"order": 2, "reference": dict.fromkeys(columns, 0)}
    right = {t.labels: t for t in pgmbm.compile(truth).interactions(**every)}
    for count in resamples:
        program, rows = pgmbm.compile(truth), pgmbm.compile(truth).sample(1000, rng=rng)
        program.fit(rows, **TO_THE_END, method="exact")
        how = {"data": rows, "fitted_by": "likelihood", "resamples": count, "rng": rng}
        yield {t.labels: t for t in program.interactions(**(how if count else {}), **every)}, right


def covered_with_hidden(repeats):
    """As `covered`, by the default 50 fits to resampled rows."""
    hits = [
        abs(term.coefficient - right[pair].coefficient) < 1.645 * term.stderr
        for found, right in fits_with_hidden([50] * repeats)
        for pair, term in found.items()
    ]
    return np.mean(hits)


def coverage(method):
    share = covered_with_hidden(40) if method == "hidden" else covered(method, 100)
    print(f"{method}: 90% intervals hold the truth {share:.1%} of the time")


if __name__ == "__main__":
    every = contacts, plain, iteration, generate, sparse, scan, synthetic, queries, coverage
    jobs = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    names = f"{', '.join(FILES)}, or sequences x sites x seed; for coverage, a method or hidden"
    parser.add_argument("names", nargs="+", help=names)
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for name in arguments.names:
            jobs[arguments.job](name)
