"""A query's model bound to kernels, with some units clamped row by row.

A run of chains is cut two ways: across chains into *pieces*, which workers can share, and along
time into *bursts*, between which Python can show progress and take Ctrl-C.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends import BACKENDS
from pgmbm.backends.interface import PACK, BaseDistribution, Kernels, kernel_weights
from pgmbm.infer.cluster import Executor, count_slots, in_order
from pgmbm.infer.query import Query
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.model import Model, Notes
from pgmbm.ir.rows import Rows, count_missing
from pgmbm.ir.units import Units
from pgmbm.lower.plan import Plan, lower, lower_for_holding
from pgmbm.passes.basis import with_cheapest_factors

#: The hottest that Gaussian units are made: their deviations grow tenfold.
GAUSSIAN_BETA = 0.01


class Piece(NamedTuple):
    """Some of a set of chains: a row for each, and the source of their streams."""

    rows: Array
    rng: np.random.Generator
    #: The chains in the whole set.
    whole: int


class Sampler:
    """Lowers a query's model, and makes and moves chains on the chosen backend's kernels."""

    def __init__(
        self,
        query: Query,
        clamped: Array,
        chains: int,
        sweeps: float,
        rows: Rows | None = None,
        like: "Sampler | None" = None,
    ) -> None:
        """`chains` and `sweeps` give the size of the whole job, by which a backend is chosen.

        If the job's `rows` have NaN cells, those are left free in their own chains. A sampler
        that is `like` another has its backend and layout, so the two can share chains.
        """
        self.asked: Model = query.model if like is None else like.asked
        self.model: Model = with_cheapest_factors(query.model) if like is None else like.model
        layout = None if like is None else like.plan.layout
        if like is not None:
            query = replace(query, runtime=replace(query.runtime, backend=like.kernels.name))
        query = replace(query, model=self.model)
        self.query, self.clamped, self.units = query, clamped, self.model.units
        #: The clamped values of the newest Markov chains, in case they must be started again.
        self.rows = np.empty((0, len(clamped)))
        #: The clamped units that some rows lack.
        self.partly_given = clamped[:0] if rows is None else clamped[count_missing(rows) > 0]
        if len(self.partly_given):
            # A unit that no row gives is not among the clamped ones, and must move too.
            moving = np.union1d(self.partly_given, np.setdiff1d(self.units.observed, clamped))
            self.plan: Plan = lower_for_holding(query.model, moving, layout)
        else:
            self.plan = lower(query.model, clamped, layout)
        self.kernels: Kernels[Any] = query.runtime.kernels(self.plan, chains, sweeps)
        self._is_forbidden = query.parameters == -np.inf
        self.sizes = np.abs(query.parameters[: query.model.n_parameters])
        self.sizes[self.sizes == np.inf] = 0
        self.weights = kernel_weights(query.parameters)
        #: With hard constraints as mild penalties, which chains can cross while they are warm.
        self.soft_weights = self.with_penalties(1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker lowers the model itself, which is a third as much to send."""
        runtime = Runtime(self.kernels.name, self.kernels.threads or 1)
        model, unused = replace(self.asked, notes=Notes()), np.random.default_rng(0)
        row = np.where(np.isin(self.clamped, self.partly_given), np.nan, 0)[None]
        query = Query(model, runtime, unused)
        return Sampler, (query, self.clamped, 0, 0, row)

    def work(self, chains: int, sweeps: int) -> float:
        """In units of `Plan.cost`, with the backend's fixed cost for each colour."""
        per_unit, per_colour = BACKENDS[self.kernels.name].pace
        return sweeps * (chains * self.plan.cost + len(self.plan.colours) * per_colour / per_unit)

    def with_penalties(self, beta: float) -> Array:
        """Weights whose penalties for hard constraints are just enough at this beta."""
        return kernel_weights(self.query.parameters, 20 / beta + 4 * self.sizes.max(initial=0))

    @property
    def warmest_beta(self) -> float:
        """An inverse temperature so low that even the largest weight hardly matters."""
        return 0.05 / max(1.0, float(np.abs(self.soft_weights[: len(self.sizes)]).max(initial=0)))

    def row_groups(self, n_rows: int, chains_each: int) -> Iterator[slice]:
        """Runs of rows whose chains fit in memory together, and fill a pack at least."""
        fitting = self.kernels.most_cells // (chains_each * self.plan.layout.n_rows)
        step = max(-(-PACK // chains_each), fitting)
        return (slice(first, first + step) for first in range(0, n_rows, step))

    def pieces(self, rows: Array) -> list[Piece]:
        """A set of chains, one for each row."""
        rng, cuts = self.query.rng, cut(self.kernels, len(rows), self.query.runtime.executor)
        rngs = forks(rng, cuts, lambda count: self.kernels.chains(count, rng))
        return [
            Piece(np.ascontiguousarray(rows[some]), own, len(rows))
            for some, own in zip(cuts, rngs, strict=True)
        ]

    def run(
        self, function: Callable[..., Array], items: Iterable[tuple[Any, ...]], *others: "Sampler"
    ) -> Array:
        """function(self, *others, *item) for each item, on the query's executor; end to end."""
        executor = self.query.runtime.executor
        return np.concatenate(list(in_order(executor, function, (self, *others), items)))

    def chains_from(
        self,
        start: BaseDistribution,
        rows: Array,
        each: int,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """`each` chains for every row, side by side, with free units drawn from `start`."""
        chains = self.kernels.chains(len(rows) * each, rng or self.query.rng)
        if len(self.partly_given):
            rows, each = hold_given(self.kernels, chains, self.clamped, rows.repeat(each, 0)), 1
        if len(self.clamped):
            self.kernels.write(chains, self.clamped, rows, np.arange(len(rows)).repeat(each))
        self.kernels.sweep(chains, self.soft_weights, np.zeros(1), start=start)
        return chains

    def chains_at(self, rows: Array, states: Array) -> Any:
        """A chain for each row, in the (rows, units) states wherever that row gives no value."""
        chains, states = self.kernels.chains(len(rows), self.query.rng), states.astype(np.float32)
        if len(self.partly_given):
            hold_given(self.kernels, chains, self.clamped, rows)
        states[:, self.clamped] = np.where(np.isnan(rows), states[:, self.clamped], rows)
        self.kernels.write(chains, np.arange(len(self.units)), states, np.arange(len(rows)))
        return chains

    def sweep(
        self,
        chains: Any,
        count: int,
        weights: Array,
        betas: Array,
        start: BaseDistribution | None = None,
    ) -> None:
        for some in bursts(self.kernels, count, len(betas)):
            self.kernels.sweep(chains, weights, betas[some], start=start)

    def cool(self, chains: Any, count: int, sweeps: int) -> None:
        """Anneal from where every state is alike down to beta = 1, under soft constraints."""
        # The neutral start holds Gaussians near zero, which favours the modes there. So half of the
        # sweeps then heat the model itself, which lets them spread, and cool it again.
        reheating = sweeps // 2 if len(self.units.gaussians) else 0
        betas = np.geomspace(self.warmest_beta, 1, sweeps - reheating)
        self.sweep(chains, count, self.soft_weights, betas, neutral_start(self.units))
        self.sweep(chains, count, self.soft_weights, np.geomspace(GAUSSIAN_BETA, 1, reheating))

    def are_allowed(self, chains: Any, count: int) -> Array:
        """Which chains keep every hard constraint."""
        if not self._is_forbidden.any():
            return np.ones(count, bool)
        return self.kernels.score(chains, self._is_forbidden.astype(np.float32)) < 0.5

    def states(self, chains: Any) -> Array:
        return self.units.values_from_slots(self.kernels.read(chains))


def neutral_start(units: Units) -> BaseDistribution:
    """Uniform discrete units, and Gaussians as they would be with no factor."""
    precision = np.zeros(units.n_slots)
    precision[units.first_slot[units.gaussians]] = units.sigma[units.gaussians] ** -2
    return BaseDistribution(np.zeros(units.n_slots), precision)


def always_given(clamped: Array, rows: Rows) -> Array:
    return clamped[count_missing(rows) == 0]


def hold_given(kernels: Kernels[Any], chains: Any, units: Array, rows: Array) -> Array:
    """Let a chain hold each row's given cells. Returns the rows to write, with 0 for the others."""
    is_given = ~np.isnan(rows)
    is_held = np.zeros_like(is_given, order="C", shape=(len(rows), len(kernels.plan.layout.units)))
    is_held[:, units] = is_given
    kernels.hold(chains, is_held)
    return np.where(is_given, rows, 0)


def no_allowed_state() -> ImpossibleEvidenceError:
    return ImpossibleEvidenceError(
        "no chain found a state that the hard constraints allow. Either there is none, as with "
        "impossible evidence, or it takes more sweeps or an exact method to find one"
    )


#: Kernels lay out very few chains differently, which would change their draws. So a shorter
#: remainder joins the piece before it.
_LEAST_REMAINDER = 8


def cut(kernels: Kernels[Any], count: int, executor: "Executor | None") -> list[slice]:
    """The pieces of `count` chains. There may be several without an executor too."""
    size = kernels.piece_size(count, None if executor is None else max(1, count_slots(executor)))
    step = PACK * max(1, int(np.ceil(size / PACK)))
    ends = [0, *range(step, count - _LEAST_REMAINDER + 1, step), count]
    return [slice(*pair) for pair in pairwise(ends)]


def forks(
    rng: np.random.Generator, pieces: list[slice], use: Callable[[int], object]
) -> list[np.random.Generator]:
    """For each piece, a copy of `rng` as the pieces before it would leave it.

    `use(count)` must draw from `rng` what a piece of so many chains does.
    """
    found = []
    for piece in pieces:
        found.append(deepcopy(rng))
        use(piece.stop - piece.start)
    return found


def bursts(kernels: Kernels[Any], chains: int, steps: int, sweeps_each: int = 1) -> Iterator[slice]:
    """Runs of steps short enough for progress and Ctrl-C.

    Rounding depends on where bursts end, so `chains` must count the whole set, not one piece.
    """
    length = max(1, int(kernels.sweeps_per_burst(chains) / sweeps_each))
    return (slice(first, min(first + length, steps)) for first in range(0, steps, length))
