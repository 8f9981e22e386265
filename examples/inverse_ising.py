"""Recover the couplings of 20 spins from samples, adding triplets until the moments are met."""

from itertools import combinations

import numpy as np

import pgmbm
from pgmbm import Model

rng = np.random.default_rng(0)
spins = range(20)
fields = [(i,) for i in spins]
pairs = [(i, j) for i, j in combinations(spins, 2) if j - i <= 3]
candidates = [(i, i + 1, i + 2) for i in spins[:-2]]
planted = {scope: rng.normal(0, 0.15) for scope in fields + pairs}
planted |= {(2, 3, 4): 0.3, (9, 10, 11): -0.3, (15, 16, 17): 0.2}
samples = pgmbm.compile(Model.from_terms(planted, unit_type="spin")).sample(20_000, rng=rng)


def fit(triplets):
    """Train fields, pairs and these triplets. The other candidates are checked but held at 0."""
    terms = dict.fromkeys(fields + pairs + candidates, 0.0)
    frozen = set(candidates) - set(triplets)
    program = pgmbm.compile(Model.from_terms(terms, unit_type="spin", frozen=frozen))
    check = program.fit(samples, method="exact", optimizer="lbfgs", epochs=200).moments
    print(f"with triplets {triplets}")
    print(f"  moments met: {check.met}; triplets unexplained: {list(check.unmet_frozen)}")
    return program.model, check.unmet_frozen


chosen = []
model, unexplained = fit(chosen)
while unexplained:
    chosen.append(unexplained[0])
    model, unexplained = fit(chosen)

error = max(abs(weight - planted.get(scope, 0)) for scope, weight in model.terms().items())
print(f"largest error in a weight: {error:.3f}")
