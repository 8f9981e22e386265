"""A Newton step that gives each cluster of the data its weight in the model.

Chains that cannot cross between modes say nothing of their odds, so the gradient lets those drift.
Annealing does measure them. This maximises the likelihood that a weighted population gives (Geyer
and Thompson 1992), along a few directions: each cluster's mean statistics less those of all rows,
and the hidden biases, which change the odds of modes and little else.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Role
from pgmbm.train.learner import Learner
from pgmbm.train.tracking import Population, Tracker

#: The penalty on the variance that a step adds to the scores within clusters. There it would
#: follow the population's noise, and undo what the gradient has learnt.
_STIFFNESS = 0.1
#: The penalty on the squared change of the biases. Where two units always agree, one could rise
#: and the other fall at no cost on the population, and open a mode that it does not hold.
#: A bold step has the lesser one, and must be checked by an exact sum.
_RIDGE, _BOLD_RIDGE = 0.05, 0.002
#: A population says little of a step that spreads the scores within a cluster by more nats.
_MOST_SPREAD = 1.5
#: The multiples of a step that are tried against the clusters' shares.
_LENGTHS = 2 ** (np.arange(-4, 17) / 8)
_FEW_ROWS, _ITERATIONS, _LEVELLINGS = 512, 50, 4
#: Up to this many hidden biases move one by one; more move together, cluster by cluster.
_MOST_BIASES = 32


def calibration(
    learner: Learner,
    tracker: Tracker,
    population: Population,
    basin_shares: Array | None = None,
    *,
    is_bold: bool,
) -> tuple[Array, Population]:
    """A move of the learner's values, and the population with its weights after that move.

    With `basin_shares`, the move gives the population's basins exactly those.
    """
    kernels, arrays, parameters = tracker.kernels, learner.objective.arrays, learner.parameters()
    both = tracker.clamped(parameters), population.chains
    slots = [kernels.read(chains) for chains in both]
    clusters = tracker.clusters(slots[0])
    few, some = clusters[:_FEW_ROWS], tracker.clamped(parameters, _FEW_ROWS)
    # For each cluster but one, whose direction is a sum of the others': its rows less all rows.
    is_in = few == np.unique(few)[1:, None]
    contrasts = is_in / is_in.sum(axis=1, keepdims=True) - 1 / len(few)
    positions, hidden = _hidden_biases(learner)
    mixing = np.eye(len(hidden)) if len(hidden) <= _MOST_BIASES else None
    mixing = (contrasts @ slots[0][: len(few), hidden]).T if mixing is None else mixing
    scores, moves = [[each[:, hidden] @ mixing] for each in slots], []
    for weights in contrasts:
        gradient = kernels.contrast(some, weights.clip(0), some, (-weights).clip(0))
        move, change = learner.direction(kernels.arrays.get(gradient))
        moves.append(move)
        for own, chains in zip(scores, both, strict=True):
            own.append(kernels.score(chains, change))
    of_rows, of_chains = map(np.column_stack, scores)
    # Where the rows have no variance, that of the chains keeps the step finite.
    penalty = _covariance(_within(of_rows, clusters), tracker.weights)
    penalty += _covariance(of_chains, np.full(len(of_chains), 1 / len(of_chains))) / 100
    penalty *= _STIFFNESS
    ridge = _BOLD_RIDGE if is_bold else _RIDGE
    penalty[: mixing.shape[1], : mixing.shape[1]] += ridge * mixing.T @ mixing
    gaps, cells = of_chains - tracker.weights @ of_rows, tracker.clusters(slots[1])
    within, capped = _within(of_chains, cells), _capped(population.log_weights, cells)
    while (within @ (sizes := _newton(capped, gaps, penalty))).std() > _MOST_SPREAD:
        penalty *= 3
    if not population.is_exact:
        # The penalties hold the step short of the rows' shares, and no exact step will follow.
        lengths = _LENGTHS[(_LENGTHS <= 1) | (_LENGTHS * (within @ sizes).std() <= _MOST_SPREAD)]
        shares = np.bincount(clusters, tracker.weights, cells.max() + 1)
        tried = (capped + length * (of_chains @ sizes) for length in lengths)
        sizes = sizes * lengths[np.argmax([_agreement(each, cells, shares) for each in tried])]
    if basin_shares is not None:
        basins = tracker.basins[cells]
        log_weights = _capped(population.log_weights + of_chains @ sizes, basins)
        sizes = sizes + _levelling(log_weights, of_chains, basins, basin_shares, penalty)
    total = np.zeros(len(learner.map.values))
    total[positions] = mixing @ sizes[: mixing.shape[1]]
    total = arrays.put(total)
    for size, move in zip(sizes[mixing.shape[1] :].tolist(), moves, strict=True):
        total += size * move
    log_weights = population.log_weights + of_chains @ sizes
    return total, population._replace(log_weights=log_weights, is_exact=False)


def _hidden_biases(learner: Learner) -> tuple[Array, Array]:
    """The positions and slots of the trained biases of discrete hidden units."""
    model = learner.job.model
    slots, units = model.factors(1)[0][:, 0], model.units
    is_chosen = ((units.role == Role.HIDDEN) & ~units.is_real)[units.owners(slots)]
    is_chosen &= ~np.isin(np.arange(len(slots)), learner.objective.arrays.get(learner.map.fixed))
    return np.flatnonzero(is_chosen), slots[is_chosen]


def _capped(log_weights: Array, clusters: Array) -> Array:
    """At sqrt(n) times the mean of their cluster's n, so that one lucky chain cannot sink it."""
    log_sums, counts = _log_sums(log_weights, clusters), np.bincount(clusters)
    return np.minimum(log_weights, log_sums[clusters] - np.log(counts[clusters]) / 2)


def _log_sums(log_weights: Array, clusters: Array) -> Array:
    log_sums = np.full(clusters.max() + 1, -np.inf)
    np.logaddexp.at(log_sums, clusters, log_weights)
    return log_sums


def _agreement(log_weights: Array, clusters: Array, shares: Array) -> float:
    """The log-likelihood of the rows' `shares`, over the clusters that chains have reached."""
    logs = _log_sums(log_weights, clusters) - logsumexp(log_weights)
    reached = np.flatnonzero(logs > -np.inf)
    return float(shares[reached] @ logs[reached])


def _levelling(
    log_weights: Array, scores: Array, basins: Array, shares: Array, penalty: Array
) -> Array:
    """The step of least penalty that gives the basins their odds, as far as chains can tell.

    It goes by each basin's sum alone, which is known far better than the clusters' within it.
    """
    reached = np.intersect1d(basins[log_weights > -np.inf], np.flatnonzero(shares))
    is_in, within, at = basins == reached[:, None], _within(scores, basins), np.zeros(len(penalty))
    scale = _scale(penalty)
    inverse = np.linalg.pinv(penalty * np.outer(scale, scale), 1e-8, hermitian=True)
    for _ in range(_LEVELLINGS if len(reached) > 1 else 0):
        logs = np.where(is_in, log_weights + scores @ at, -np.inf)
        gaps, means = np.log(shares[reached]) - logsumexp(logs, axis=1), softmax(logs, 1) @ scores
        slopes = (means[1:] - means[0]) * scale
        ways = inverse @ slopes.T
        step = scale * (ways @ np.linalg.lstsq(slopes @ ways, gaps[1:] - gaps[0], 1e-6)[0])
        if not (within @ (at + step)).std() <= _MOST_SPREAD:
            break
        at += step
    # Basins that no direction tells apart, such as the two phases of a lattice with one coupling,
    # can be levelled only through the chains' noise, by a step that spoils the fit within them.
    before, after = (_agreement(log_weights + scores @ a, basins, shares) for a in (0 * at, at))
    return at if after - before > (within @ at).var() / 2 else 0 * at


def _scale(penalty: Array) -> Array:
    """The directions differ vastly in length, and those of no length are left out."""
    return (np.diag(penalty) > 1e-9) / np.sqrt(np.diag(penalty) + 1e-12)


def _within(values: Array, clusters: Array) -> Array:
    """Less the mean of their cluster."""
    is_in = clusters == np.unique(clusters)[:, None]
    return values - is_in.T @ (is_in @ values / is_in.sum(axis=1, keepdims=True))


def _covariance(values: Array, weights: Array) -> Array:
    centred = values - weights @ values
    return (centred.T * weights) @ centred


def _newton(log_weights: Array, scores: Array, penalty: Array) -> Array:
    """The a that minimises log sum(exp(log_weights + scores a)) + a penalty a / 2."""

    def loss(at: Array) -> float:
        return float(logsumexp(log_weights + scores @ at) + at @ penalty @ at / 2)

    at, scale = np.zeros(scores.shape[1]), _scale(penalty)
    scores, penalty = scores * scale, penalty * np.outer(scale, scale)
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
    return at * scale
