"""Exact queries. Each takes a vector of `parameters` and (n, clamped units) `rows` of values.

A plan's slices are the parts of a mixture: every query is answered for each and then combined.
"""

from typing import NamedTuple

import numpy as np

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.scipy.exact.solver import Spread, choose, finite, merge, mix, normalise
from pgmbm.infer.exact.engine import Engine
from pgmbm.infer.exact.summing import Batch, Sum, bound, summed
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.lower.elimination.cost import LOG_Z, MOMENTS, SPREAD, STATES


class _Mixture(NamedTuple):
    """Some slices of some rows: each row's Z as exp(top) * total, and (rows, n) means given them.

    In one large log Z, rounding would hide how many slices tie.
    """

    top: Array
    total: Array
    means: tuple[Array, ...] = ()

    @property
    def log_z(self) -> Array:
        return self.top + np.log(np.maximum(self.total, 1))


def _weighed(log_weights: Array) -> tuple[_Mixture, Array]:
    """The mixture of (slices, rows), and each slice's share of its row."""
    if len(log_weights) == 1:
        return _Mixture(log_weights[0], np.ones(log_weights.shape[1])), np.ones(log_weights.shape)
    top = log_weights.max(axis=0)
    weights = np.exp(log_weights - finite(top))
    total = weights.sum(axis=0)
    return _Mixture(top, total), weights / np.maximum(total, 1)


def _mixed(first: _Mixture, second: _Mixture) -> _Mixture:
    top = np.maximum(first.top, second.top)
    one, other = (part.total * np.exp(part.top - finite(top)) for part in (first, second))
    total = one + other
    one, other = ((weight / np.maximum(total, 1))[:, None] for weight in (one, other))
    pairs = zip(first.means, second.means, strict=True)
    return _Mixture(top, total, tuple(one * a + other * b for a, b in pairs))


def log_partition(engine: Engine, parameters: Array, rows: Array) -> Array:
    """The log of the total weight of the states that agree with each row; -inf if none has any."""
    log_z = np.empty(len(rows))
    for some, found in summed(engine, LOG_Z, _log_partition, _mixed, parameters, rows):
        log_z[some] = found.log_z
    return log_z + engine.problem.model.offset


def _log_partition(total: Sum, batch: Batch) -> _Mixture:
    return _weighed(batch.whole(total.solver.log_partition(batch.folded.theta)))[0]


def moments(
    engine: Engine, parameters: Array, rows: Array, row_weights: Array
) -> tuple[Array, Array]:
    """`log_partition`, and the sum over rows of weight * E[statistics | row]."""
    log_z, total = np.empty(len(rows)), np.zeros(len(parameters))
    for some, found in summed(engine, MOMENTS, _moments, _mixed, parameters, rows, row_weights):
        log_z[some] = found.log_z
        total += found.means[0][0]
    _require_possible(log_z, rows)
    return log_z + engine.problem.model.offset, total


def _moments(total: Sum, batch: Batch, row_weights: Array) -> _Mixture:
    """The rows are pooled, which is sound: a batch of several has all their slices."""
    free_part, expected = total.solver.moments(batch.folded.theta)
    found, shares = _weighed(batch.whole(free_part))
    pooled = np.zeros(len(total.folder.parameters))
    total.folder.add_moments(pooled, batch.folded, expected, (shares * row_weights).ravel())
    return found._replace(means=(pooled[None],))


def marginals(engine: Engine, parameters: Array, rows: Array) -> tuple[Array, Array]:
    """For each row, the mean of every slot and the variance of every modelled Gaussian."""
    model, log_z = engine.problem.model, np.empty(len(rows))
    units = model.units
    is_free = engine.problem.is_free[units.gaussians]
    means, variances = np.zeros((len(rows), units.n_slots)), np.zeros((len(rows), len(is_free)))
    for some, found in summed(engine, MOMENTS, _marginals, _mixed, parameters, rows):
        log_z[some], (means[some], variances[some, is_free]) = found.log_z, found.means
    _require_possible(log_z, rows)
    variances[:, is_free] -= means[:, units.first_slot[units.gaussians[is_free]]] ** 2
    # Far from 0 that difference loses digits, but it cannot be less than sigma^2.
    floor = -0.5 / np.asarray(parameters)[model.n_parameters :]
    return means, np.maximum(variances, floor * is_free)


def _marginals(total: Sum, batch: Batch) -> _Mixture:
    """The means of all slots, and of the squares of the free Gaussians."""
    free_part, expected = total.solver.moments(batch.folded.theta)
    found, shares = _weighed(batch.whole(free_part))
    fixed, free = total.fold.fixed_units, total.fold.reduced.units
    slots = np.hstack([batch.folded.sources[:, : fixed.n_slots], expected[: free.n_slots].T])
    squares = expected[len(expected) - len(free.gaussians) :].T
    slots, squares = (np.einsum("sr,sri->ri", shares, batch.by_slice(x)) for x in (slots, squares))
    return found._replace(means=(slots.take(total.slot_order, axis=1), squares))


def most_probable(engine: Engine, parameters: Array, rows: Array) -> Array:
    """For each row, a (units,) state of lowest energy among those that agree with it."""
    best, states = np.empty(len(rows)), np.empty((len(rows), engine.problem.model.n_units))
    for some, found in summed(engine, STATES, _most_probable, _better, parameters, rows):
        best[some], states[some] = found
    _require_possible(best, rows)
    return states


def _most_probable(total: Sum, batch: Batch) -> tuple[Array, Array]:
    free_part, free = total.solver.maximise(batch.folded.theta)
    scores = batch.whole(free_part)
    columns = scores.argmax(axis=0) * batch.n_rows + np.arange(batch.n_rows)
    return scores.max(axis=0), total.states(batch.values[columns], free[columns])


def _better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    wins = second[0] > first[0]
    return np.where(wins, second[0], first[0]), np.where(wins[:, None], second[1], first[1])


def energy_moments(
    engine: Engine, parameters: Array, rows: Array, temperature: float
) -> tuple[Array, Array, Array]:
    """For each row: log Z, and the mean and variance of the energy, at this temperature."""
    temperature, spreads = positive("temperature", temperature), np.empty((3, len(rows)))
    for some, found in summed(engine, SPREAD, _spread, merge, parameters / temperature, rows):
        spreads[:, some] = found
    (log_z, mean, variance), offset = spreads, engine.problem.model.offset
    _require_possible(log_z, rows)
    return log_z + offset / temperature, -temperature * mean - offset, temperature**2 * variance


def _spread(total: Sum, batch: Batch) -> Spread:
    log_z, mean, variance = total.solver.spread(batch.folded.theta)
    return mix(batch.whole(log_z), finite(batch.whole(mean)), batch.by_slice(variance))


def sample(engine: Engine, parameters: Array, rows: Array, n_samples: int, rng: Seed) -> Array:
    """(rows, n_samples, units) independent states, each from the distribution given its row.

    The slices draw from one stream in turn, so this runs here whatever the executor.
    """
    total, rows = bound(engine, STATES, parameters, rows, shared_out=False), np.asarray(rows)
    rng, n_samples = generator(rng), whole("n_samples", n_samples, minimum=0)
    log_z = np.full(len(rows), -np.inf)
    states = np.empty((len(rows), n_samples, engine.problem.model.n_units))
    with blas_threads(engine.threads if total.runner.is_direct else 1):
        for some, slices in total.runner.pieces(len(rows), shared_out=False):
            for batch in total.batches(rows[some], slices):
                log_z[some] = _draw(total, batch, log_z[some], states[some], rng)
    _require_possible(log_z, rows)
    return states


def _draw(total: Sum, batch: Batch, log_z: Array, states: Array, rng: np.random.Generator) -> Array:
    """These slices take each sample over with their share of the weight. Returns the new log Z."""
    theta, is_drawn = batch.folded.theta, np.ones(states.shape[:2], bool)
    if total.runner.plan.cost.slices > 1:
        found, shares = normalise(batch.whole(total.solver.log_partition(theta)))
        log_z, (_, share) = normalise(np.stack([log_z, found]))
        is_drawn = rng.random(is_drawn.shape) < share[:, None]
        owner = np.nonzero(is_drawn)[0]
        if len(owner) == 0:
            return log_z
        columns = choose(shares, owner, rng) * batch.n_rows + owner
        free = total.solver.draw(theta, columns, rng)[1]
    else:
        columns = np.nonzero(is_drawn)[0]
        free_part, free = total.solver.draw(theta, columns, rng)
        log_z = batch.whole(free_part)[0]
    states[is_drawn] = total.states(batch.values[columns], free)
    return log_z


def _require_possible(log_z: Array, rows: Array) -> None:
    if len(impossible := np.flatnonzero(log_z == -np.inf)) == 0:
        return
    if np.shape(rows)[1] == 0:
        raise ImpossibleEvidenceError("the model's hard constraints forbid every state: Z is 0")
    where = f" in row {impossible[0]}" if len(rows) > 1 else ""
    raise ImpossibleEvidenceError(
        f"the evidence{where} is impossible: hard constraints forbid every state that has it"
    )
