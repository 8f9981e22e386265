"""Small fixed models that several test files use."""

import itertools

import numpy as np

from pgmbm import Model, State, Unit


def mixed(gaussian=True, hard=False):
    """Every unit type, products up to order 4, and tables."""
    units = {
        "a": Unit("spin"),
        "b": Unit("binary"),
        "c": Unit("categorical", states=3),
        "h": Unit("binary", role="hidden"),
        "s": Unit("spin", role="hidden"),
    }
    terms = {
        (): 0.3,
        ("a",): 0.2,
        ("a", "h"): 0.8,
        ("b", "s"): -0.7,
        ("h", "s"): 0.5,
        ("a", "b", "s"): 0.6,
        (State("c", 2), "h"): -0.9,
        (State("c", 0), "a", "b", "h"): 1.1,
    }
    if gaussian:
        units |= {"x": Unit("gaussian", sigma=0.7), "y": Unit("gaussian", "hidden", sigma=1.2)}
        terms |= {("x",): 0.4, ("x", "h"): 0.9, ("x", "y", "a"): 0.3, ("y", State("c", 1)): -0.5}
    table = np.array([[0.4, -0.3, 0.1], [-0.6, 0.5, 0.2]])
    if hard:
        table[0, 1] = table[1, 2] = -np.inf
    return Model.from_terms(terms, units=units, tables={("a", "c"): table, ("s",): [0.3, -0.2]})


def torus(side, coupling=1.0):
    cells = list(itertools.product(range(side), repeat=2))
    bonds = [((i, j), ((i + 1) % side, j)) for i, j in cells]
    bonds += [((i, j), (i, (j + 1) % side)) for i, j in cells]
    return Model.from_terms(dict.fromkeys(bonds, coupling), unit_type="spin")


def clique(size, coupling):
    pairs = itertools.combinations(range(size), 2)
    return Model.from_terms(dict.fromkeys(pairs, coupling), unit_type="spin")


def prototypes(rng, n_rows=400, width=8, noise=0.05):
    """Noisy copies of three patterns."""
    patterns = np.array([np.arange(width) % 2, np.arange(width) // 4 % 2, np.arange(width) < 3])
    return patterns[rng.integers(3, size=n_rows)] ^ (rng.random((n_rows, width)) < noise)


def crowded(rng, n_visible=40, n_hidden=30, *, only_pairs=False):
    """Sparse, with degrees from 0 up, and only units whose slots are 0 or 1."""
    units = {("v", i): Unit("categorical", states=3) if i < 2 else Unit() for i in range(n_visible)}
    units |= {("h", j): Unit(role="hidden") for j in range(n_hidden)}
    slots = [State(("v", i), 1) if i < 2 else ("v", i) for i in range(n_visible)]
    terms = {(slot,): rng.normal() for slot in slots[::2]}
    for j in range(n_hidden):
        for i in rng.choice(n_visible, j, replace=False):
            terms[slots[i], ("h", j)] = rng.normal(scale=0.5)
    if only_pairs:
        return Model.from_terms(terms | {(("h", 2),): 0.3}, units=units)
    terms[("v", 5), ("v", 6), ("h", 3)] = 0.8
    return Model.from_terms(terms, units=units, tables={(("v", 7), ("h", 4)): np.eye(2)})


#: The training methods that take no hidden units.
WITHOUT_HIDDEN = ("pseudolikelihood", "pairwise_pcd")
