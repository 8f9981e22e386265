"""A Newton step that gives each cluster of the data its weight in the model.

Chains that cannot cross between modes say nothing of their odds, so the gradient lets those drift.
Annealing does measure them. This maximises the likelihood that a weighted population gives (Geyer
and Thompson 1992), along one direction a cluster: its mean statistics less those of all rows.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from pgmbm.ir.arguments import Array
from pgmbm.train.learner import Learner
from pgmbm.train.tracking import Population, Tracker

#: The penalty on the variance that a step adds to the scores within clusters. There it would
#: follow the population's noise, and undo what the gradient has learnt.
_STIFFNESS = 0.1
_ROWS_FOR_DIRECTIONS, _ITERATIONS = 512, 50


def calibrate(learner: Learner, tracker: Tracker, population: Population) -> Population:
    """Move the learner's weights, and return the population with its weights to match."""
    kernels, get = tracker.kernels, tracker.kernels.arrays.get
    parameters = learner.parameters()
    some, rows = tracker.clamped(parameters, _ROWS_FOR_DIRECTIONS), tracker.clamped(parameters)
    few = tracker.clusters(kernels.read(some))
    moves, scores = [], []
    for cluster in np.unique(few)[1:]:  # the first one's direction is a sum of the others'
        is_in = few == cluster
        gradient = kernels.contrast(
            some, is_in / is_in.sum(), some, np.full(len(few), 1 / len(few))
        )
        move, change = learner.direction(get(gradient))
        moves.append(move)
        scores.append([kernels.score(chains, change) for chains in (rows, population.chains)])
    if not moves:
        return population
    of_rows, of_chains = map(np.column_stack, zip(*scores, strict=True))
    mean, clusters = tracker.weights @ of_rows, tracker.clusters(kernels.read(rows))
    within = of_rows.copy()
    for cluster in np.unique(clusters):
        within[clusters == cluster] -= of_rows[clusters == cluster].mean(axis=0)
    # A cluster of equal rows has no variance, and the second term keeps its step finite.
    penalty = _covariance(within, tracker.weights) + _covariance(of_rows, tracker.weights) / 100
    sizes = _newton(population.log_weights, of_chains - mean, _STIFFNESS * penalty)
    learner.shift(sum(size * move for size, move in zip(sizes.tolist(), moves, strict=True)))
    log_weights = population.log_weights + of_chains @ sizes
    return population._replace(log_weights=log_weights, is_exact=False)


def _covariance(values: Array, weights: Array) -> Array:
    centred = values - weights @ values
    return (centred.T * weights) @ centred


def _newton(log_weights: Array, scores: Array, penalty: Array) -> Array:
    """The a that minimises log sum(exp(log_weights + scores a)) + a penalty a / 2."""

    def loss(at: Array) -> float:
        return float(logsumexp(log_weights + scores @ at) + at @ penalty @ at / 2)

    at = np.zeros(scores.shape[1])
    for _ in range(_ITERATIONS):
        weights = softmax(log_weights + scores @ at)
        gradient = weights @ scores + penalty @ at
        inverse = np.linalg.pinv(_covariance(scores, weights) + penalty, 1e-8, hermitian=True)
        step, here = inverse @ gradient, loss(at)
        while (gain := gradient @ step) > 1e-6 and loss(at - step) > here - gain / 4:
            step /= 2
        if not gain > 1e-6:
            break
        at -= step
    return at
