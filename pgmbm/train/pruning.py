"""The rounds of train-prune-train."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.passes.prune import Prune
from pgmbm.train.options import Pruning

_WEAKENING, _MAX_WEAKENINGS = 0.8, 20


def sizes(model: Model, pruning: Pruning | None) -> list[int]:
    """The number of weights in each round."""
    found = [model.n_weights]
    if pruning is not None:
        pruned(model, pruning.n_weights)  # refuses a target out of reach
        while found[-1] > pruning.n_weights and len(found) <= pruning.rounds:
            found.append(max(pruning.n_weights, int(found[-1] * (1 - pruning.fraction))))
    return found


def pruned(model: Model, n_weights: int) -> Model:
    """Cutting a coupling of Gaussians can leave Z infinite. The other weights then start weaker."""
    prune = Prune(n_weights=n_weights)
    for _ in range(_MAX_WEAKENINGS if len(model.units.gaussians) > 1 else 0):
        with suppress(InvalidValueError):
            return prune.apply(model)
        products = {
            order: g.with_weights(g.weights * np.where(g.frozen | (order == 1), 1, _WEAKENING))
            for order, g in model.products.items()
        }
        model = replace(model, products=products)
    return prune.apply(model)
