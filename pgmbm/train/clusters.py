"""The main clusters of rows, by k-means. Checks weigh them, and a model keeps them as its modes."""

from dataclasses import replace

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows

_MOST_CLUSTERS, _MOST_ROWS, _MOST_CELLS = 8, 1024, 2**21
#: So that it says little of any one row, a mean is of this many distinct rows or more, and is
#: rounded to this step of a probability or a real column's deviation.
_FEWEST_ROWS, _STEP = 25, 1 / 8


def principal_axes(centred: Array, count: int) -> Array:
    """(columns, at most `count`), the widest first, by subspace iteration (Halko et al. 2011)."""
    size = len(centred), count + 4
    places = np.random.default_rng(0).standard_normal(size, np.float32)
    for _ in range(3):
        axes = np.linalg.qr((places.T @ centred).T)[0]
        places = centred @ axes
    return axes @ np.linalg.eigh(places.T @ places)[1][:, : -count - 1 : -1]


def nearest(points: Array, centres: Array) -> Array:
    return (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)


def k_means(points: Array, count: int) -> Array:
    """Centres, by splitting the widest cluster along its leading axis until there are `count`."""
    # The centres span fewer dimensions than their number, so the others only cost time.
    centred = points - points.mean(axis=0)
    places = centred @ principal_axes(centred, count)
    labels, centres = np.zeros(len(places), int), np.zeros_like(places[:1])
    for _ in range(count - 1):
        offsets = places - centres[labels]
        squares = (offsets**2).sum(axis=1)
        members = np.flatnonzero(labels == np.bincount(labels, squares).argmax())
        if squares[members].max() < 1e-6:
            break
        own = offsets[members]
        labels[members[own @ np.linalg.eigh(own.T @ own)[1][:, -1] > 0]] = len(centres)
        for _ in range(3):
            centres = _means(places, labels)
            labels = nearest(places, centres)
    return _means(points, labels)


def _means(points: Array, labels: Array, fewest: int = 1) -> Array:
    """Of the clusters that have so many points."""
    is_in = (labels == np.flatnonzero(np.bincount(labels) >= fewest)[:, None]).astype(points.dtype)
    return is_in @ points / is_in.sum(axis=1, keepdims=True)


def with_clusters(model: Model, rows: Rows) -> Model:
    """With too few rows to say anything new, it keeps the clusters that it has."""
    own = model.units.take(model.units.observed)
    count = min(len(rows), _MOST_ROWS, _MOST_CELLS // max(1, own.n_slots))
    if count < 4 * _FEWEST_ROWS:
        return model
    # Not the run's generator: the same rows give the same clusters, however the run was resumed.
    rng = np.random.default_rng(0)
    cells = rows[np.sort(rng.choice(len(rows), count, replace=False))]
    values = own.slot_values(cells) if own.is_one_hot.any() else cells.astype(float)
    if (is_missing := np.isnan(cells)).any():
        given = np.ma.masked_array(values, is_missing[:, own.slot_unit])
        values = given.filled(given.mean(axis=0).filled(0))
    scale, origin, real = np.ones(own.n_slots), np.zeros(own.n_slots), own.is_real[own.slot_unit]
    origin[real], deviation = values[:, real].mean(axis=0), values[:, real].std(axis=0)
    scale[real] = np.where(deviation > 0, deviation, 1)
    values[:, real] = (values[:, real] - origin[real]) / scale[real]
    distinct = np.unique(values @ rng.random(own.n_slots), return_index=True)[1]
    if len(points := values.astype(np.float32)[distinct]) < 2 * _FEWEST_ROWS:
        return model
    centres = k_means(points, min(_MOST_CLUSTERS, len(points) // (2 * _FEWEST_ROWS)))
    centres = _means(points, nearest(points, centres), _FEWEST_ROWS)
    modes = np.full((model.units.n_slots, len(centres)), np.nan)
    rounded = origin + scale * _STEP * np.round(centres / _STEP)
    modes[model.units.slots(model.units.observed)] = rounded.T
    return replace(model, notes=replace(model.notes, modes=modes))
