"""The recipe for a discrete table with few gaps: a mixture of thin graphs, trained exactly."""

from typing import Any

import numpy as np

from pgmbm.backends import REFERENCE
from pgmbm.tables.recipes.shape import Shape, typical_width

_MOST_STATES_OF_A_COLUMN, _MOST_STATES = 32, 1000
#: The graph is learnt as if missing cells were noise.
_GAPPY_SHARE = 0.1
_MOST_CLUSTERS, _ROWS_A_CLUSTER = 8, 100
_EPOCHS, _FEWEST_EPOCHS, _WIDTHS = 60, 20, (9, 8, 7)


def exact_recipe(shape: Shape, seconds: float) -> dict[str, Any] | None:
    """The sections of a spec, or None if the data does not suit it or would take longer."""
    columns, n_states = shape.columns, shape.columns.n_states
    if len(columns.gaussians) or n_states.max() > _MOST_STATES_OF_A_COLUMN:
        return None
    if n_states.sum() > _MOST_STATES or shape.n_gappy["train"] > _GAPPY_SHARE * shape.n_train:
        return None
    # Each cluster has tables of its own, which for labels take many rows to fill.
    if shape.n_train < _ROWS_A_CLUSTER * (typical_width(columns.width) ** 2 - 1):
        return None
    n_clusters = int(np.clip(shape.n_train // _ROWS_A_CLUSTER, 1, _MOST_CLUSTERS))
    for width in _WIDTHS:
        epochs = int((seconds - _pass_seconds(shape)) / _epoch_seconds(shape, width))
        if epochs >= _FEWEST_EPOCHS:
            break
    else:
        return None
    hub = {"h": {"type": "categorical", "role": "hidden", "states": n_clusters}}
    crowding = n_clusters * columns.n_slots / shape.n_train
    return {
        "backend": REFERENCE,
        "hidden": hub if n_clusters > 1 else {},
        "passes": [{"tractable": {"width": width}}],
        "train": {
            "method": "exact",
            "optimizer": "lbfgs",
            "epochs": min(epochs, _EPOCHS),
            "weight_decay": max(0.5, crowding) / shape.n_train,
            "bias_decay": 0.05 / shape.n_train,
            "validate_every": 5,
            "patience": 4,
        },
        "effort": {},
    }


def _pass_seconds(shape: Shape) -> float:
    return 1e-5 * shape.columns.n_states.sum() ** 2


def _epoch_seconds(shape: Shape, width: int) -> float:
    """Each row with a gap costs as much as log Z. The rates are those of one recent core."""
    columns = shape.columns
    sums = 1 + shape.n_gappy["train"] + shape.n_gappy["valid"] / 10
    return len(columns) * (3e-4 + 2e-7 * 2**width * sums) + 1e-7 * shape.n_train * columns.n_slots
