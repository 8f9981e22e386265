"""Fitting the start of AIS. Its pilot runs are thrown away, so the estimate stays unbiased."""

from dataclasses import replace

import numpy as np

from pgmbm.backends.interface import Start
from pgmbm.infer.importance.path import Path
from pgmbm.infer.sampler import Piece, Sampler, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows

_MIN_STEPS, _STEP_SHARE = 30, 1 / 16
# Means are mixed with uniform ones, so that no state is out of the start's reach.
_DATA_SMOOTHING, _OWN_SMOOTHING = 0.02, 0.2
#: By this many nats a pilot from the model's own means must win, to be preferred.
_MARGIN = 0.7


def fitted_path(sampler: Sampler, rows: Rows, steps: int) -> Path:
    """From the training data's base rates if the model has them, else from uniform units.

    A single sum starts at the model's own means instead if a pilot from there finds clearly more
    weight. They are not the first choice: they lean toward the modes that are easy to find.
    """
    rates, start = sampler.model.notes.base_rates, neutral_start(sampler.units)
    if rates is not None:
        start = _at_means(sampler, rates, _DATA_SMOOTHING)
    path, pilot_steps = Path(sampler, rows, start, steps), int(steps * _STEP_SHARE)
    if len(rows) > 1 or pilot_steps < _MIN_STEPS or sampler.plan.is_closed_form:
        return path
    slots = path.pilot(_cooled, pilot_steps)
    own_rates = np.column_stack([slots.mean(axis=0, dtype=float), slots.var(axis=0, dtype=float)])
    rival = replace(path, start=_at_means(sampler, own_rates, _OWN_SMOOTHING))
    return rival if _pilot(rival, pilot_steps) > _pilot(path, pilot_steps) + _MARGIN else path


def _pilot(path: Path, steps: int) -> float:
    """A log Z that a single lucky chain does not sway."""
    log_weights = path.pilot(_climbed, path.betas(steps))
    return float(np.logaddexp.reduce(np.sort(log_weights)[:-1]))


def _cooled(sampler: Sampler, start: Start, piece: Piece, sweeps: int) -> Array:
    chains = sampler.chains_from(start, piece.rows, 1, piece.rng)
    sampler.cool(chains, piece.whole, sweeps)
    return sampler.kernels.read(chains)


def _climbed(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> Array:
    return Path(sampler, piece.rows, start).climb(piece, betas)[1]


def _at_means(sampler: Sampler, rates: Array, smoothing: float) -> Start:
    """`rates` holds each slot's mean and variance, or NaN where it is to stay neutral."""
    field, precision = neutral_start(sampler.units)
    for batch in sampler.units.batches(sampler.plan.free):
        mean, variance = np.split(rates[batch.slots], 2, axis=2)
        own = precision[batch.slots, None]
        neutral = batch.type.mean(np.zeros_like(mean), own)
        lean = np.nan_to_num(mean - neutral)
        if batch.type.is_real:
            own = 1 / np.fmax(variance, 1 / own)
        else:
            lean *= 1 - smoothing
        field[batch.slots, None] = batch.type.field_for(neutral + lean, own)
        precision[batch.slots, None] = own
    return Start(field, precision)
