"""Problems that are stated with constraints, and their exact answers."""

import itertools

import numpy as np

from pgmbm import Constraint, Model


def knapsack(values: np.ndarray, weights: np.ndarray, capacity: float) -> Model:
    load = Constraint(dict(enumerate(weights)), at_most=capacity)
    return Model.from_terms(dict(enumerate(values)), constraints={"load": load})


def best_load(values: np.ndarray, weights: np.ndarray, capacity: int) -> int:
    """By dynamic programming over the weight."""
    best = np.zeros(capacity + 1, np.int64)
    for value, weight in zip(values, weights, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return int(best[-1])


def tour(places: np.ndarray) -> Model:
    """A bit for each city and stop, as for any QUBO solver. The energy is the tour's length."""
    count, lengths = len(places), np.linalg.norm(places[:, None] - places, axis=2)
    cities = stops = range(count)
    terms = {
        ((one, stop), (other, (stop + 1) % count)): -lengths[one, other]
        for one, other in itertools.permutations(cities, 2)
        for stop in stops
    }
    rules = {("city", c): Constraint([(c, s) for s in stops], equals=1) for c in cities}
    rules |= {("stop", s): Constraint([(c, s) for c in cities], equals=1) for s in stops}
    return Model.from_terms(terms, constraints=rules)
