"""Exact queries. Each takes a vector of `parameters` and (n, clamped units) `rows` of values.

A plan's slices are the parts of a mixture: every query is answered for each and then combined.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pgmbm.backends.dense import blas_threads
from pgmbm.backends.scipy.exact.folding import Folded, Folder
from pgmbm.backends.scipy.exact.solver import Spread, choose, finite, merge, mix, normalise
from pgmbm.infer.exact.engine import Engine, Runner
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import InvalidValueError
from pgmbm.lower.elimination.cost import LOG_Z, MOMENTS, SPREAD, STATES


class _Batch(NamedTuple):
    """Some rows, repeated for each of some slices."""

    rows: slice
    values: Array
    folded: Folded

    def by_slice(self, columns: Array) -> Array:
        """(columns, ...) -> (slices, rows, ...)"""
        n_rows = self.rows.stop - self.rows.start
        return columns.reshape(len(columns) // n_rows, n_rows, *columns.shape[1:])

    def whole(self, free_part: Array) -> Array:
        """(slices, rows) scores or log-weights, given those of the free units."""
        return self.by_slice(free_part + self.folded.constant)


class _Query:
    """One call's runner, parameters and rows."""

    def __init__(self, runner: Runner, parameters: Array, rows: Array) -> None:
        self.runner, self.solver, self.fold = runner, runner.solver, runner.fold
        self.model, self.rows = runner.fold.model, np.asarray(rows)
        self.is_sliced = runner.plan.cost.slices > 1
        n_clamped = len(runner.problem.clamped)
        n_parameters = self.model.n_parameters + len(self.model.units.gaussians)
        if self.rows.shape[1:] != (n_clamped,) or np.shape(parameters) != (n_parameters,):
            raise InvalidValueError(
                f"expected {n_parameters} parameters and rows of {n_clamped} values, "
                f"not shapes {np.shape(parameters)} and {self.rows.shape}"
            )
        self.folder = Folder(self.fold, np.asarray(parameters, np.float64))

    def batches(self) -> Iterator[_Batch]:
        with blas_threads(self.runner.blas_threads):
            for part, values in self.runner.batches(self.rows):
                yield _Batch(part, values, self.folder.apply(values))

    def log_partition(self) -> Array:
        """Without the offset."""
        top, total = self._slice_sums()
        return top + np.log(total)

    def _slice_sums(self) -> tuple[Array, Array]:
        """Z as exp(top) * total: in a large log Z, rounding would hide how many slices tie."""
        top, total = np.full(len(self.rows), -np.inf), np.zeros(len(self.rows))
        for batch in self.batches():
            found, old = batch.whole(self.solver.log_partition(batch.folded.theta)), top[batch.rows]
            new = np.maximum(old, found.max(axis=0))
            total[batch.rows] *= np.exp(old - finite(new))
            total[batch.rows] += np.exp(found - finite(new)).sum(axis=0)
            top[batch.rows] = new
        return top, np.maximum(total, 1)

    def posteriors(self, log_z: Array) -> Iterator[tuple[_Batch, Array, Array]]:
        """Each batch, its (slices, rows) probabilities and expected statistics. Fills `log_z`."""
        if self.is_sliced:
            top, total = self._slice_sums()
            log_z[:] = top + np.log(total)
        for batch in self.batches():
            free_part, expected = self.solver.moments(batch.folded.theta)
            log_weights = batch.whole(free_part)
            if self.is_sliced:
                shares = np.exp(log_weights - finite(top[batch.rows])) / total[batch.rows]
            else:
                log_z[batch.rows], shares = log_weights[0], np.ones(log_weights.shape)
            yield batch, shares, expected
        self.require_possible(log_z)

    def states(self, fixed: Array, free: Array) -> Array:
        states = np.empty((len(free), self.model.n_units))
        states[:, self.fold.fixed], states[:, self.fold.free] = fixed, free
        return states

    def require_possible(self, log_z: Array) -> None:
        if len(impossible := np.flatnonzero(log_z == -np.inf)) == 0:
            return
        if self.rows.shape[1] == 0:
            raise ImpossibleEvidenceError("the model's hard constraints forbid every state: Z is 0")
        where = f" in row {impossible[0]}" if len(self.rows) > 1 else ""
        raise ImpossibleEvidenceError(
            f"the evidence{where} is impossible: hard constraints forbid every state that has it"
        )


def log_partition(engine: Engine, parameters: Array, rows: Array) -> Array:
    """The log of the total weight of the states that agree with each row; -inf if none has any."""
    query = _Query(engine.runner(len(rows), LOG_Z), parameters, rows)
    return query.log_partition() + query.model.offset


def moments(
    engine: Engine, parameters: Array, rows: Array, row_weights: Array
) -> tuple[Array, Array]:
    """`log_partition`, and the sum over rows of weight * E[statistics | row]."""
    query = _Query(engine.runner(len(rows), MOMENTS), parameters, rows)
    log_z, total = np.empty(len(rows)), np.zeros(len(parameters))
    for batch, shares, expected in query.posteriors(log_z):
        weights = (shares * row_weights[batch.rows]).ravel()
        query.folder.add_moments(total, batch.folded, expected, weights)
    return log_z + query.model.offset, total


def marginals(engine: Engine, parameters: Array, rows: Array) -> tuple[Array, Array]:
    """For each row, the mean of every slot and the variance of every modelled Gaussian."""
    query = _Query(engine.runner(len(rows), MOMENTS), parameters, rows)
    units, fold = query.model.units, query.fold
    fixed, free = units.slots(fold.fixed), units.slots(fold.free)
    is_free = np.isin(units.gaussians, fold.free)
    order = np.argsort(np.concatenate([fixed, free]))
    means, variances = np.zeros((len(rows), units.n_slots)), np.zeros((len(rows), len(is_free)))
    for batch, shares, expected in query.posteriors(np.empty(len(rows))):
        slots = np.hstack([batch.folded.sources[:, : len(fixed)], expected[: len(free)].T])
        squares = expected[len(expected) - is_free.sum() :].T
        slots, squares = (
            np.einsum("sr,sri->ri", shares, batch.by_slice(x)) for x in (slots, squares)
        )
        means[batch.rows] += slots.take(order, axis=1)
        variances[batch.rows, is_free] += squares
    variances[:, is_free] -= means[:, units.first_slot[units.gaussians[is_free]]] ** 2
    # Far from 0 that difference loses digits, but it cannot be less than sigma^2.
    floor = -0.5 / np.asarray(parameters)[query.model.n_parameters :]
    return means, np.maximum(variances, floor * is_free)


def most_probable(engine: Engine, parameters: Array, rows: Array) -> Array:
    """For each row, a (units,) state of lowest energy among those that agree with it."""
    query = _Query(engine.runner(len(rows), STATES), parameters, rows)
    best, states = np.full(len(rows), -np.inf), np.empty((len(rows), query.model.n_units))
    for batch in query.batches():
        free_part, free = query.solver.maximise(batch.folded.theta)
        scores = batch.whole(free_part)
        improved = np.flatnonzero(scores.max(axis=0) > best[batch.rows])
        columns = scores.argmax(axis=0)[improved] * scores.shape[1] + improved
        best[batch.rows][improved] = scores.ravel()[columns]
        states[batch.rows][improved] = query.states(batch.values[columns], free[columns])
    query.require_possible(best)
    return states


def sample(engine: Engine, parameters: Array, rows: Array, n_samples: int, rng: Seed) -> Array:
    """(rows, n_samples, units) independent states, each from the distribution given its row."""
    query = _Query(engine.runner(len(rows), STATES), parameters, rows)
    rng, n_samples = generator(rng), whole("n_samples", n_samples, minimum=0)
    log_z = np.full(len(rows), -np.inf)
    states = np.empty((len(rows), n_samples, query.model.n_units))
    for batch in query.batches():
        theta, block = batch.folded.theta, states[batch.rows]
        is_drawn = np.ones(block.shape[:2], bool)
        if query.is_sliced:
            # These slices take each sample over with their share of the weight seen so far.
            found, shares = normalise(batch.whole(query.solver.log_partition(theta)))
            log_z[batch.rows], (_, share) = normalise(np.stack([log_z[batch.rows], found]))
            is_drawn = rng.random(is_drawn.shape) < share[:, None]
            owner = np.nonzero(is_drawn)[0]
            if len(owner) == 0:
                continue
            columns = choose(shares, owner, rng) * len(block) + owner
            free = query.solver.draw(theta, columns, rng)[1]
        else:
            columns = np.nonzero(is_drawn)[0]
            free_part, free = query.solver.draw(theta, columns, rng)
            log_z[batch.rows] = batch.whole(free_part)[0]
        block[is_drawn] = query.states(batch.values[columns], free)
    query.require_possible(log_z)
    return states


def energy_moments(
    engine: Engine, parameters: Array, rows: Array, temperature: float
) -> tuple[Array, Array, Array]:
    """For each row: log Z, and the mean and variance of the energy, at this temperature."""
    temperature = positive("temperature", temperature)
    runner = engine.runner(len(rows), SPREAD)
    query = _Query(runner, parameters / temperature, rows)
    total = np.zeros((3, len(rows)))
    total[0] = -np.inf
    for batch in query.batches():
        log_z, mean, variance = query.solver.spread(batch.folded.theta)
        found = mix(batch.whole(log_z), finite(batch.whole(mean)), batch.by_slice(variance))
        total[:, batch.rows] = merge(Spread(*total[:, batch.rows]), found)
    log_z, mean, variance = total
    query.require_possible(log_z)
    offset = query.model.offset
    return log_z + offset / temperature, -temperature * mean - offset, temperature**2 * variance
