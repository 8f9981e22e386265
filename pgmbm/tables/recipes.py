"""From the shape of a table to a way of learning it, with nothing to tune. See docs/fit.md."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from pgmbm.backends import BACKENDS, COMPILED, REFERENCE
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import chunks
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes.regressions import MAX_STATES, Regressions
from pgmbm.tables.cells import Cells
from pgmbm.tables.encoding.dates import are_compact_dates
from pgmbm.tables.encoding.guessing import DATES
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import Ordered
from pgmbm.tables.encoding.table import Encoding, position_of

#: Estimated seconds of one core: the work that is planned with no limit, and what a limit must
#: allow besides for starting and for the report, and for compiling kernels.
_USUAL_WORK, _FIXED_SECONDS, _COMPILING_SECONDS = 20.0, 4.0, 18.0
#: Steps get 0.6 of the sampled recipe's work, and the default method's checks add 0.45 of that.
_WITH_CHECKS = 1 + 0.6 * 0.45

_MOST_REGRESSIONS = 150
#: The cells that regressions learn from in the usual time, if none is missing.
_REGRESSION_CELLS, _FEWEST_ROWS = 1_500_000, 1000

_MOST_STATES_OF_A_COLUMN, _MOST_STATES = 32, 1000
#: The most rows with a missing cell for the exact recipe, whose graph takes such cells for noise.
_INCOMPLETE_SHARE = 0.1
_MOST_CLUSTERS, _ROWS_A_CLUSTER = 8, 100
_EPOCHS, _FEWEST_EPOCHS, _WIDTHS = 60, 20, (9, 8, 7)

_MOST_WEIGHTS, _MOST_HIDDEN, _SMALLEST_DEGREE = 30_000, 400, 20
#: The most Gaussians that are joined to each other: each step finds their couplings' eigenvalues.
_MOST_COUPLED = 150
#: Multiplications that comparing columns with each other may take.
_COMPARING_WORK = 1e11
_ROWS_A_CELL = 100
#: A table of more bits than this is *wide*. Most of its columns are too rare for weights to pay,
#: so only some are joined to anything, and the others cost nothing to train or to sum.
WIDE, JOINED_COLUMNS = 10_000, 4000
#: With more joint states, an exact log Z would not be worth compiling its kernels.
_EXACT_BITS = 14
_STEPS, _ENOUGH_STEPS, _FEWEST_STEPS = 5000, 1500, 100
_CHAINS, _CLAMPED_SWEEPS, _MOST_VALIDATIONS = 64, 6, 8

#: More than the ranges of any column of numbers.
_MANY_LABELS = 24
_MOST_ROWS, _MOST_COLUMNS, _MOST_PAIR_WEIGHTS = 20_000, 60, 50_000
_LEAST_GAIN, _PRIOR_ROWS = 0.2, 5.0


@dataclass(frozen=True)
class Shape:
    """All that a recipe is chosen from."""

    columns: Units
    #: By split: the rows, and those of them that lack a cell.
    n_rows: Mapping[str, int]
    n_incomplete: Mapping[str, int]
    #: The share of the training cells that are stored; 1 unless they are sparse.
    density: float = 1.0
    #: Pairs of columns with many labels that say much about each other.
    strong_pairs: Sequence[tuple[int, int]] = ()
    #: The option that keeps passes to `columns`, if those stand for part of a wide table.
    narrowing: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Mapping[str, Any], encoding: Encoding | None) -> "Shape":
        """`data` holds each split's values of units. Without an encoding, those are bits."""
        values = data["train"]
        n_rows, width = values.shape
        bits = Units.uniform(Group("v"), Unit(), width)
        columns = encoding.units() if encoding else bits
        return cls(
            columns,
            {split: rows.shape[0] for split, rows in data.items()},
            {split: _count_incomplete(rows) for split, rows in data.items()},
            getattr(values, "nnz", n_rows * width) / (n_rows * width),
            strong_pairs(columns, values),
        )

    @property
    def n_train(self) -> int:
        return self.n_rows["train"]

    @property
    def discrete(self) -> Array:
        return np.flatnonzero(self.columns.n_states > 0)

    def narrowed(self) -> "Shape":
        """The part that gets weights. It is taken to hold all the stored cells."""
        if len(self.columns) <= WIDE or not self.columns.is_bit.all():
            return self
        return replace(
            self,
            columns=self.columns.take(np.arange(JOINED_COLUMNS)),
            density=min(1, self.density * len(self.columns) / JOINED_COLUMNS),
            narrowing={"max_features": JOINED_COLUMNS},
        )

    def named(self, chosen: Array) -> str | list[str]:
        """These columns, as a pass selects them."""
        if len(chosen) == len(self.columns):
            return "v"
        return [str(self.columns.label(index)) for index in chosen]


def typical_width(width: Array) -> float:
    """The slots of a column, where columns of many states are chosen more often."""
    return float((width**2).sum() / width.sum())


def _count_incomplete(values: Any) -> int:
    if values.dtype.kind != "f":
        return 0
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        return len(np.unique(entries.row[np.isnan(entries.data)]))
    return sum(int(np.isnan(chunk).any(axis=1).sum()) for chunk in chunks(values))


def _planned(seconds: float | None) -> float:
    return _USUAL_WORK if seconds is None else max(0.2 * seconds, 0.8 * seconds - _FIXED_SECONDS)


def ordered_types(encoding: Encoding, cells: Cells, chosen: Iterable[Any]) -> dict[str, str]:
    """The types that give an order to numbers, dates and scales, but for the columns `chosen`."""
    names = encoding.names
    found = {
        c.name: "date" if are_compact_dates(cells.column(names.index(c.name))) else "ordered"
        for c in encoding.codecs
        if not isinstance(c, Labels | Ordered)
    }
    found |= {name: "date" for name, why in encoding.left_out.items() if why == DATES}
    found |= {names[place]: "scale" for place in cells.ordered if names[place] in encoding}
    kept = {names[position_of(name, cells)] for name in chosen}
    return {name: type for name, type in found.items() if name not in kept}


def suits_regressions(shape: Shape, encoding: Encoding, seconds: float | None) -> bool:
    """Not if it is too wide, sparse, all bits, or labels that a mixture can learn exactly."""
    if len(shape.columns) > _MOST_REGRESSIONS or shape.density < 1:
        return False
    if DATES in encoding.left_out.values():
        return True
    others = [
        codec
        for codec in encoding.codecs
        if codec.unit().n_states not in (1, 2) or not isinstance(codec, Labels)
    ]
    if not all(isinstance(codec, Labels) and codec.is_text for codec in others):
        return True
    return bool(others) and exact_recipe(shape, _planned(seconds)) is None


def regressions_recipe(shape: Shape, seconds: float | None) -> dict[str, Any] | None:
    """The sections of a spec, or None if the units do not allow it. The pass does all the work."""
    if len(shape.columns.gaussians) or shape.columns.n_states.sum() > MAX_STATES:
        return None
    usual, share = Regressions(), min(1.0, _planned(seconds) / _USUAL_WORK)
    cells = _REGRESSION_CELLS * _planned(seconds) / _USUAL_WORK
    cells /= 1 + 3 * math.sqrt(shape.n_incomplete["train"] / shape.n_train)
    options = {
        "entries": int(usual.entries * max(share, 0.01)),
        "rounds": math.ceil(usual.rounds * math.sqrt(share)),
        "max_rows": max(_FEWEST_ROWS, int(cells / len(shape.columns))),
    }
    return {"backend": "auto", "hidden": {}, "passes": [{"regressions": options}], "effort": {}}


def recipe_for(shape: Shape, backend: str, seconds: float | None) -> dict[str, Any]:
    """The sections of a spec: exact learning if the table and the time allow it, and else PCD."""
    work = _planned(seconds)
    if recipe := exact_recipe(shape, work):
        return recipe
    is_hurried = seconds is not None and work < _COMPILING_SECONDS + 2
    if backend == "auto":
        backend = REFERENCE if is_hurried else COMPILED
    if seconds is not None and BACKENDS[backend].is_compiled:
        work = max(work - _COMPILING_SECONDS, work / 4)
    work = work if seconds is None else work / _WITH_CHECKS
    return sampled_recipe(shape.narrowed(), work, backend)


def exact_recipe(shape: Shape, seconds: float) -> dict[str, Any] | None:
    """The sections of a spec, or None if the data does not suit it or would take longer."""
    columns, n_states = shape.columns, shape.columns.n_states
    if len(columns.gaussians) or n_states.max() > _MOST_STATES_OF_A_COLUMN:
        return None
    has_many_gaps = shape.n_incomplete["train"] > _INCOMPLETE_SHARE * shape.n_train
    if n_states.sum() > _MOST_STATES or has_many_gaps:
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
    sums = 1 + shape.n_incomplete["train"] + shape.n_incomplete["valid"] / 10
    return len(columns) * (3e-4 + 2e-7 * 2**width * sums) + 1e-7 * shape.n_train * columns.n_slots


@dataclass(frozen=True)
class _Design:
    """A candidate model: its hidden layer, the passes that wire it, and its size."""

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
        "method": "auto",
        "k": k,
        "chains": _CHAINS,
        "clamped_sweeps": _CLAMPED_SWEEPS,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": {"start": float(np.clip(20 / steps, 0.01, 0.04)), "end": 0},
        "average": 0.2,
        "weight_decay": _prior_precision(shape, design) / n_rows,
        "bias_decay": 0.05 / n_rows,
        "standardize": False,  # the encoding has scaled the columns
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
        passes.append({"neighborhoods": {**options, **shape.narrowing}})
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
    if n_hidden * columns.n_slots <= room and not shape.narrowing:
        return {"dense": {"between": ["v", "h"]}}
    width = typical_width(columns.width)
    is_learnt = _comparing_work(shape, n_hidden * width, columns.n_slots) <= _COMPARING_WORK
    options = {"between": ["v", "h"], "n_weights": max(n_hidden, int(room / width))}
    if shape.narrowing:  # correlation would favour the rarest columns
        return {"neighborhoods": {**options, "measure": "mutual_information", **shape.narrowing}}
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
        clamped = 2 + _CLAMPED_SWEEPS * bool(self.shape.n_incomplete["train"])
        sweeps = clamped * self.sweep_seconds(batch_size) + (self.k + 1) * self.sweep_seconds(
            _CHAINS
        )
        return 5e-4 + sweeps + 2e-8 * design.n_weights + 1e-7 * design.n_coupled**2

    def validation_seconds(self) -> float:
        """AIS for log Z, and for each row that lacks a cell."""
        seconds = 2000 * self.sweep_seconds(_CHAINS)
        if n_incomplete := self.shape.n_incomplete["valid"]:
            sweeps = np.clip(50_000 // n_incomplete, 100, 2000)
            seconds += sweeps * self.sweep_seconds(max(1024, 4 * n_incomplete))
        return float(seconds)


def strong_pairs(columns: Units, values: Array) -> list[tuple[int, int]]:
    """Pairs of columns, one with many labels, that predict each other: a forest, the best first."""
    n_states = columns.n_states
    chosen = np.argsort(-n_states, kind="stable")[:_MOST_COLUMNS]
    chosen = chosen[n_states[chosen] > 1]
    if not isinstance(values, np.ndarray) or n_states.max() < _MANY_LABELS:
        return []
    rows = np.maximum(values[:: 1 + len(values) // _MOST_ROWS], 0)
    gains = {
        (a, b): _gain(rows[:, a], rows[:, b], int(n_states[a]), int(n_states[b]))
        for a, b in combinations(chosen.tolist(), 2)
        if n_states[a] >= _MANY_LABELS and n_states[a] * n_states[b] <= _MOST_PAIR_WEIGHTS
    }
    tree, room, pairs = np.arange(len(columns)), _MOST_PAIR_WEIGHTS, []
    for a, b in sorted(gains, key=lambda pair: -gains[pair]):
        size = columns.width[a] * columns.width[b]
        if gains[a, b] > _LEAST_GAIN and tree[a] != tree[b] and size <= room:
            tree[tree == tree[b]] = tree[a]
            room -= size
            pairs.append((a, b))
    return pairs


def _gain(first: Array, second: Array, height: int, width: int) -> float:
    """The nats a row that `first` tells about `second`, each row predicted from all the others."""
    cells = first.astype(float) * width + second
    cells = cells[~np.isnan(cells)].astype(np.int64)
    counts = np.bincount(cells, minlength=height * width).reshape(height, width)
    alone = counts.sum(axis=0)[cells % width] / max(1, len(cells))
    others = counts.sum(axis=1)[cells // width] - 1
    given = (counts.ravel()[cells] - 1 + _PRIOR_ROWS * alone) / (others + _PRIOR_ROWS)
    return float(np.log(given / alone).sum() / len(first))
