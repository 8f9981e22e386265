"""The choices of the default method, from the sizes of the model and the data alone.

They never read the clock, so a seed gives the same model on every run.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.train.jumps import MOST_HIDDEN
from pgmbm.train.options import USUAL_STEPS, Training

_BATCH_SIZE, _LARGEST_BATCH, _CHAINS = 128, 1024, 128
#: A run has this many epochs, unless that makes too few steps or too many.
_EPOCHS, _FEWEST_EPOCHS = 40, 10
_FEWEST_STEPS, _ENOUGH_STEPS, _MOST_STEPS = 400, 4000, 20_000
#: Multiplications in all of a run's sweeps: a minute or two on two cores.
_WORK = 1.2e12
#: The mean sweeps in a step, where chains must cross between modes alone and where they also jump.
_MOST_SWEEPS, _SWEEPS_WITH_JUMPS = 5, 2
#: A large model gives up steps to keep this many, or its chains fall behind its finer modes.
_ENOUGH_SWEEPS = 4


def settled(options: Training, model: Model, n_rows: int) -> Training:
    """`options`, with a choice made for each that was left open."""
    if options.method != "auto":
        return options
    optimizer = options.optimizer or ("adam" if options.parts else "damped_adam")
    rate, momentum = USUAL_STEPS[optimizer]
    if optimizer != "momentum":
        # Persistent chains lag behind the weights, and more momentum makes the two swing.
        rate, momentum = _rate(model), 0.3
    # A Gaussian prior on the weights, which is narrower where there are few rows for each.
    precision = max(0.1, 1.5 * math.sqrt(model.n_weights / n_rows))
    chosen: dict[str, Any] = {
        "optimizer": optimizer,
        "learning_rate": {"start": rate, "end": 0},
        "momentum": momentum,
        "center": not options.bias_bound,
        "weight_decay": precision / n_rows,
        "bias_decay": 0.05 / n_rows if options.weight_decay is None else None,
        "data_biases": model.notes.base_rates is None and not _has_visible_biases(model),
        **_length(options, model, n_rows),
        **_for_gaussians(model),
    }
    if options.epochs == 0:  # these would change the weights before the first step
        chosen |= dict.fromkeys(("data_biases", "standardize"), False)
        chosen |= {"sigma": "fixed", "coupling_bound": None}
    return replace(options, **{n: v for n, v in chosen.items() if getattr(options, n) is None})


def _length(options: Training, model: Model, n_rows: int) -> dict[str, Any]:
    sweep = 8 * model.units.n_slots + 2 * model.n_weights
    steps = np.clip(_EPOCHS * n_rows / _BATCH_SIZE, _ENOUGH_STEPS, _MOST_STEPS)
    # A step costs about two sweeps besides those of its chains.
    affordable = max(2 * _FEWEST_STEPS, _WORK / ((2 + _ENOUGH_SWEEPS) * _BATCH_SIZE * sweep))
    steps = min(steps, affordable, _FEWEST_STEPS + 3 * model.n_parameters)
    size = options.batch_size
    if size is None:
        wanted = _BATCH_SIZE if options.epochs else _FEWEST_EPOCHS * n_rows / steps
        size = max(int(np.clip(wanted, _BATCH_SIZE, _LARGEST_BATCH)), options.parts or 1)
    per_epoch = 1 if size == "all" else math.ceil(n_rows / size)
    epochs = max(1, round(steps / per_epoch)) if options.epochs is None else options.epochs
    chains = options.chains or max(_CHAINS, options.parts or 1)
    sweeps = _WORK / (max(1, epochs * per_epoch) * chains * sweep) - 2
    most = _SWEEPS_WITH_JUMPS if 0 < len(model.units.hidden) <= MOST_HIDDEN else _MOST_SWEEPS
    # Chains mix more slowly as the weights grow, so most sweeps go to the end of the run.
    k = {"start": 1, "end": round(2 * np.clip(sweeps, 1, most) - 1)}
    chosen = {"epochs": epochs, "batch_size": size, "k": k}
    return chosen if len(model.units.inputs) else chosen | {"chains": chains}


def _rate(model: Model) -> float:
    """Adam moves every weight by about its rate, and a field adds up those of many."""
    units = model.units
    is_visible = units.role == Role.VISIBLE
    degree = max(1, model.n_weights / units.width[is_visible].sum())
    # In a wide layer many units move alike, so their moves add up in full and not as noise does.
    rate = min(0.06, 0.2 / math.sqrt(degree), 1.5 / degree)
    # A spin or a standard Gaussian varies twice as much as a bit.
    return rate / 2 if (units.is_spin | units.is_real).any() else rate


def _has_visible_biases(model: Model) -> bool:
    index, weights = model.factors(1)
    return bool(weights[model.units.role[model.units.owners(index[:, 0])] == Role.VISIBLE].any())


def _for_gaussians(model: Model) -> dict[str, Any]:
    """Sigmas that were set by hand, or frozen or tied weights, fix the scale of the columns."""
    units = model.units
    is_column = units.is_real & (units.role == Role.VISIBLE)
    is_set = model.notes.base_rates is None and (units.sigma[is_column] != 1).any()
    is_frozen = any(group.frozen.any() for group in model.products.values())
    is_free = bool(is_column.any() and not (is_set or is_frozen or model.notes.ties))
    is_coupled = np.isin(units.owners(model.factors(2)[0]), units.gaussians).all(axis=1).any()
    return {
        "sigma": "learn" if is_free else "fixed",
        "standardize": is_free,
        "coupling_bound": 0.99 if is_coupled else None,
    }
