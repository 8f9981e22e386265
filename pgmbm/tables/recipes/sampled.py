"""The recipe for any table: hidden bits and links between columns, trained with chains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.backends import BACKENDS, COMPILED
from pgmbm.ir.arguments import Array
from pgmbm.tables.recipes.shape import Shape, typical_width

_MOST_WEIGHTS, _MOST_HIDDEN, _SMALLEST_DEGREE = 30_000, 400, 20
#: Their couplings' eigenvalues are found at every step.
_MOST_COUPLED = 150
#: Multiplications that comparing columns with each other may take.
_COMPARING_WORK = 1e11
_ROWS_A_CELL = 100
#: With more joint states, an exact log Z would not be worth compiling its kernels.
_EXACT_BITS = 14
_STEPS, _ENOUGH_STEPS, _FEWEST_STEPS = 5000, 1500, 100
_CHAINS, _CLAMPED_SWEEPS, _MOST_VALIDATIONS = 64, 6, 8


@dataclass(frozen=True)
class _Design:
    n_hidden: int
    passes: list[dict[str, Any]]
    n_weights: int
    #: About how many turns a sweep takes, each with units of one kind that share no factor.
    n_turns: int
    n_coupled: int


def sampled_recipe(shape: Shape, seconds: float, backend: str) -> dict[str, Any]:
    """The sections of a spec: the largest design that gets enough steps, or else the smallest."""
    for design, k in _candidates(shape):
        work = _Work(shape, design, backend, k)
        steps = int(0.6 * seconds / work.step_seconds(_batch_size(shape, _STEPS)))
        if steps >= _ENOUGH_STEPS:
            break
    most_steps = min(_STEPS, _ENOUGH_STEPS + 2 * design.n_weights)
    steps, n_rows = int(np.clip(steps, _FEWEST_STEPS, most_steps)), shape.n_train
    batch_size = _batch_size(shape, steps)
    epochs = max(1, round(steps / math.ceil(n_rows / batch_size)))
    n_validations = int(min(_MOST_VALIDATIONS, epochs, 0.3 * seconds / work.validation_seconds()))
    train = {
        "method": "pcd",
        "k": k,
        "chains": _CHAINS,
        "clamped_sweeps": _CLAMPED_SWEEPS,
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": "adam",
        "center": True,
        "learning_rate": {"start": float(np.clip(20 / steps, 0.01, 0.04)), "end": 0},
        "momentum": 0.3,  # more makes the weights swing ahead of the chains
        "average": 0.2,
        "weight_decay": _prior_precision(shape, design) / n_rows,
        "bias_decay": 0.05 / n_rows,
        "data_biases": True,
    }
    if len(shape.columns.gaussians):
        train["sigma"] = "learn"
    if design.n_coupled:
        train["coupling_bound"] = 0.99
    if n_validations > 1:
        train |= {"validate_every": math.ceil(epochs / n_validations), "patience": 4}
    sweeps = np.clip(0.1 * seconds / work.sweep_seconds(2 * _CHAINS), 100, 5000)
    has_links = len(design.passes) > 1  # without them, only the hidden states are enumerated
    bits = has_links * np.log2(shape.columns.n_states.clip(1)).sum() + design.n_hidden
    is_small = bits <= _EXACT_BITS
    method = "auto" if is_small else "ais"
    return {
        # "auto" weighs each validation alone, and would leave them all to scipy.
        "backend": "auto" if backend == COMPILED and is_small else backend,
        "hidden": {"h": {"role": "hidden", "size": design.n_hidden}},
        "passes": design.passes,
        "train": train,
        "effort": {"method": method, "chains": 2 * _CHAINS, "sweeps": int(round(sweeps, -2))},
    }


def _prior_precision(shape: Shape, design: _Design) -> float:
    """Higher where rows are few for the weights, but a strong pair needs large ones."""
    if shape.strong_pairs:
        return 0.5
    crowding = max(1, design.n_weights / shape.n_train)
    return math.sqrt(crowding * min(8, typical_width(shape.columns.width)))


def _batch_size(shape: Shape, steps: int) -> int:
    """Larger for many rows, so that a run has a few epochs to stop between."""
    return int(np.clip(4 * shape.n_train / steps, _CHAINS, 1024))


def _candidates(shape: Shape) -> Iterator[tuple[_Design, int]]:
    """Designs and their sweeps a step, from the dearest to the cheapest."""
    yield from ((_design(shape, _MOST_WEIGHTS, has_links=True), k) for k in (5, 2))
    yield _design(shape, _MOST_WEIGHTS // 2, has_links=True), 1
    yield _design(shape, _MOST_WEIGHTS // 2, has_links=False), 1


def _design(shape: Shape, most_weights: int, *, has_links: bool) -> _Design:
    columns, discrete, real = shape.columns, shape.discrete, shape.columns.gaussians
    passes: list[dict[str, Any]] = []
    n_weights = n_coupled = 0
    n_turns = 1 + len(np.unique(columns.n_states))
    if has_links and 0 < len(real) <= _MOST_COUPLED:
        partners = _narrowest(shape, discrete, most_weights / 4 / len(real))
        partners = np.union1d(partners, real)
        if len(partners) > 1:
            passes.append({"dense": {"between": [shape.named(real), shape.named(partners)]}})
            n_weights += len(real) * int(columns.width[partners].sum() - (len(real) + 1) / 2)
        n_coupled = len(real) * (len(real) > 1)
        n_turns += len(real)
    linked, n_links, link_weights = _links(shape, min(most_weights // 3, 2 * shape.n_train))
    if has_links and n_links:
        options = {"between": [shape.named(linked), "h"], "n_weights": n_links, "n_links": n_links}
        if columns.width[linked].max() == 1 and len(linked) <= 1500:
            options["measure"] = "mutual_information"
        passes.append({"neighborhoods": options})
        n_weights += link_weights
        n_turns += min(len(linked), round(math.sqrt(n_links)))

    room = max(most_weights - n_weights, most_weights // 3)
    n_hidden = math.sqrt(shape.n_train) * max(0.5, math.sqrt(len(columns)) / 16)
    each = min(len(columns), _SMALLEST_DEGREE) * typical_width(columns.width)
    n_hidden = max(2, int(min(n_hidden, _MOST_HIDDEN, 4 * columns.n_slots, room / each)))
    n_weights += min(room, n_hidden * columns.n_slots)
    for pair in shape.strong_pairs if has_links else ():
        passes.append({"dense": {"between": [shape.named(np.array([end])) for end in pair]}})
        n_weights += int(columns.width[list(pair)].prod())
    return _Design(
        n_hidden, [_hidden_pass(shape, n_hidden, room), *passes], n_weights, n_turns, n_coupled
    )


def _hidden_pass(shape: Shape, n_hidden: int, room: int) -> dict[str, Any]:
    columns = shape.columns
    if n_hidden * columns.n_slots <= room:
        return {"dense": {"between": ["v", "h"]}}
    width = typical_width(columns.width)
    is_learnt = _comparing_work(shape, n_hidden * width, columns.n_slots) <= _COMPARING_WORK
    options = {"between": ["v", "h"], "n_weights": max(n_hidden, int(room / width))}
    return {"neighborhoods" if is_learnt else "fixprob": options}


def _links(shape: Shape, most_weights: int) -> tuple[Array, int, int]:
    """The discrete columns to choose pairs among, how many pairs, and about their weights."""
    width = shape.columns.width
    linked = shape.discrete[width[shape.discrete] ** 2 <= most_weights / 2]
    n_slots = int(width[linked].sum())
    if len(linked) < 2 or _comparing_work(shape, n_slots, n_slots) > _COMPARING_WORK:
        return linked, 0, 0
    each = typical_width(width[linked]) ** 2
    # A table of counts with few rows to a cell is mostly noise, and hidden units share better.
    trust = min(1, shape.n_train / (_ROWS_A_CELL * each))
    count = int(min(trust * most_weights / each, len(linked) * (len(linked) - 1) // 2))
    return linked, count, int(count * each)


def _comparing_work(shape: Shape, some: float, others: float) -> float:
    """Besides its sum over the rows, each pair takes a few slow steps of its own."""
    return some * others * (min(1, 100 * shape.density**2) * shape.n_train + 2000)


def _narrowest(shape: Shape, chosen: Array, most_slots: float) -> Array:
    width = shape.columns.width
    chosen = chosen[np.argsort(width[chosen], kind="stable")]
    return chosen[np.cumsum(width[chosen]) <= most_slots]


@dataclass(frozen=True)
class _Work:
    """Estimates from counts alone, so that every computer makes the same choices."""

    shape: Shape
    design: _Design
    backend: str
    k: int

    def sweep_seconds(self, chains: float) -> float:
        each, call = BACKENDS[self.backend].pace
        n_slots = self.shape.columns.n_slots + self.design.n_hidden
        cost = 8 * n_slots + 2 * self.design.n_weights
        return each * chains * cost + call * self.design.n_turns

    def step_seconds(self, batch_size: int) -> float:
        design = self.design
        clamped = 2 + _CLAMPED_SWEEPS * bool(self.shape.n_gappy["train"])
        sweeps = clamped * self.sweep_seconds(batch_size) + (self.k + 1) * self.sweep_seconds(
            _CHAINS
        )
        return 5e-4 + sweeps + 2e-8 * design.n_weights + 1e-7 * design.n_coupled**2

    def validation_seconds(self) -> float:
        """AIS for log Z, and for each row that lacks a cell."""
        seconds = 2000 * self.sweep_seconds(_CHAINS)
        if n_gappy := self.shape.n_gappy["valid"]:
            sweeps = np.clip(50_000 // n_gappy, 100, 2000)
            seconds += sweeps * self.sweep_seconds(max(1024, 4 * n_gappy))
        return float(seconds)
