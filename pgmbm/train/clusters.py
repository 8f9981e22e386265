"""The main clusters of the training rows, by k-means. A model keeps them to find its modes by."""

from dataclasses import replace

import numpy as np

from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows

_MOST_CLUSTERS, _ROUNDS, _MOST_ROWS, _MOST_CELLS = 8, 4, 1024, 2**21
#: So that it says little of any one row, a mean is of this many distinct rows or more, and is
#: rounded to this step of a probability or a real column's deviation.
_FEWEST_ROWS, _STEP = 25, 1 / 8


def with_clusters(model: Model, rows: Rows) -> Model:
    """With too few rows to say anything new, it keeps the clusters that it has."""
    own = model.units.take(model.units.observed)
    count = min(len(rows), _MOST_ROWS, _MOST_CELLS // max(1, own.n_slots))
    if count < 4 * _FEWEST_ROWS:
        return model
    # Not the run's generator: the same rows give the same clusters, however the run was resumed.
    rng = np.random.default_rng(0)
    cells = rows[np.sort(rng.choice(len(rows), count, replace=False))]
    values = np.ma.masked_array(own.slot_values(cells), np.isnan(cells)[:, own.slot_unit])
    mean, deviation = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
    is_real = own.is_real[own.slot_unit] & (deviation > 0)
    scale, origin = np.where(is_real, deviation, 1), np.where(is_real, mean, 0)
    points = ((values.filled(mean) - origin) / scale).astype(np.float32)
    points = points[np.unique(points @ rng.random(own.n_slots), return_index=True)[1]]
    if (count := len(points)) < 2 * _FEWEST_ROWS:
        return model
    centres = points[rng.choice(count, min(_MOST_CLUSTERS, count // (2 * _FEWEST_ROWS)), False)]
    for _ in range(_ROUNDS):
        nearest = (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
        members = (nearest == np.arange(len(centres))[:, None]).astype(np.float32)
        members = members[members.sum(axis=1) >= _FEWEST_ROWS]
        centres = members @ points / members.sum(axis=1, keepdims=True)
    modes = np.full((model.units.n_slots, len(centres)), np.nan)
    rounded = origin + scale * _STEP * np.round(centres / _STEP)
    modes[model.units.slots(model.units.observed)] = rounded.T
    return replace(model, notes=replace(model.notes, modes=modes))
