"""What every backend offers: kernels that advance many chains under one plan.

`weights` is a parameter vector from `kernel_weights`. A chain's score is weights . statistics,
which is -E less the offset. At inverse temperature beta, chains follow
exp(beta score + (1 - beta) start's score), where a missing start counts as zero.

Weights and rows may be given on the host or among the backend's own `arrays`. `narrowed`,
`contrast` and `divergence` give the latter, and everything else comes back on the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from pgmbm.backends.arrays import HOST, Arrays
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Block
from pgmbm.lower.plan import Plan

#: The finite weight that stands for -inf: far above any real weight, far below overflow.
FORBIDDEN = 1e20
UNIT_BETA = np.ones(1)
#: Sets of chains are cut at multiples of this, and fewer chains take about as long.
PACK = 32
_FLOAT32_WEIGHT = 4096
# A score costs about half a sweep, so the best state is looked for only this often.
SWEEPS_PER_LOOK = 8
_FIXED_PIECES = 32
#: BLAS repacks the weights for each piece, which narrower ones would not pay for.
_DENSE_CHAINS = 64

Chains = TypeVar("Chains")


class Update(IntEnum):
    """How a unit responds to its field."""

    DRAW = 0
    MEAN = 1
    #: Two-state units flip by the Metropolis rule. For annealing only: it need not be exact.
    METROPOLIS = 2
    #: Take the best state. A two-state unit that is tied stays as it is.
    DESCEND = 3


class BaseDistribution(NamedTuple):
    """Independent units, with score field . x - precision . x^2 / 2. One entry a slot."""

    field: Array
    precision: Array


class Picked(NamedTuple):
    """Rows `pick` of `data`, which kernels may read where they lie."""

    data: Array
    pick: Array


class Phases(NamedTuple):
    """The two phases of contrastive divergence: all that stays the same from batch to batch."""

    #: Kernels on the same layout, with `units` clamped to the batch.
    clamped: "Kernels[Any]"
    units: Array
    draw: bool
    clamped_betas: Array
    positive: Any
    negative: Any
    #: Whether the negative chains go on from their own last states, not the positive ones'.
    is_persistent: bool
    #: Whether the positive chains will be read afterwards. If not, their values are undefined.
    keeps_means: bool = True


class Centres(NamedTuple):
    """What centres the gradient of values that are all biases, and then weights of dense blocks."""

    n_biases: int
    #: Each block, and where the biases of its left side and of its right side are.
    blocks: tuple[tuple[Block, slice, slice], ...]
    #: One for each slot. They change in place.
    means: Array


def kernel_weights(parameters: Array, penalty: float = FORBIDDEN) -> Array:
    """Finite weights for use at beta up to about 1. Kernels add up fields in their precision.

    That is float32, unless rounding in sums with the largest weight would be felt.
    """
    is_forbidden = parameters == -np.inf
    is_large = np.abs(parameters[~is_forbidden]).max(initial=0) > _FLOAT32_WEIGHT
    return np.where(is_forbidden, -penalty, parameters).astype(float if is_large else np.float32)


def momentum_step(
    values: Array, velocity: Array, gradient: Array, decay: Array, rate: float, momentum: float
) -> None:
    """In place: velocity = momentum velocity + rate (gradient - decay values); add it on."""
    velocity *= momentum
    velocity += rate * (gradient - decay * values)
    values += velocity


class Kernels(ABC, Generic[Chains]):
    name: ClassVar[str]
    #: Whether the last `divergence` was one that `repeat` can take up.
    can_repeat = False
    #: Whether its `momentum_step` follows the centred gradient if it is given `centres=`.
    takes_centres: ClassVar[bool] = False
    arrays: Arrays = HOST
    #: In units of `Plan.cost`: what it does in about a tenth of a second.
    burst_work: ClassVar[float] = 1e8
    #: How many values a set of chains should hold at most, where it can be run in parts.
    most_cells: ClassVar[int] = 2**23

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        self.plan = plan
        self.threads = threads

    def for_fewer(self, plan: Plan) -> "Kernels[Chains]":
        """Kernels for a plan on the same layout that moves only some of the same units."""
        return type(self)(plan, self.threads)

    def sweeps_per_burst(self, chains: int) -> float:
        """How many sweeps take so short a time that progress shows and Ctrl-C is heard."""
        return self.burst_work / (max(chains, PACK) * self.plan.cost)

    def piece_size(self, count: int, slots: int | None) -> float:
        """How many of `count` chains to run at a time, on an executor with so many slots or none.

        Results must not depend on the executor. So unless a chain fares the same beside any others,
        this may not either. BLAS, for one, rounds by the shape of a product.
        """
        return max(count / _FIXED_PIECES, _DENSE_CHAINS * bool(self.plan.layout.blocks))

    @abstractmethod
    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        """Chains with random streams of their own, and units yet to be written or swept.

        Two sets can be copied or contrasted only if one was made `like` the other.
        """

    @abstractmethod
    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        """Set these units from rows `pick` of `data`, one for each of the first chains.

        In the other chains they are left undefined.

        With `draw`, a two-state unit takes its value as a mean to draw about.
        """

    @abstractmethod
    def hold(self, chains: Chains, is_held: Array) -> None:
        """From now on, sweeps leave alone the units under this (first chains, units) mask.

        That clamps other units in each chain. None of them may be in the last colour.
        """

    @abstractmethod
    def held(self, chains: Chains) -> Array | None:
        """The mask last given to `hold`."""

    @abstractmethod
    def dump(self, chains: Chains) -> Array:
        """A copy of the (chains, layout's rows) values."""

    @abstractmethod
    def streams(self, chains: Chains) -> Array:
        """A copy of the state of the random streams."""

    @abstractmethod
    def load(self, chains: Chains, values: Array | None, streams: Array | None) -> None:
        """The inverse of `dump` and of `streams`."""

    @abstractmethod
    def read(self, chains: Chains) -> Array:
        """(chains, slots) values."""

    @abstractmethod
    def sweep(
        self,
        chains: Chains,
        weights: Array,
        betas: Array = UNIT_BETA,
        *,
        update: Update = Update.DRAW,
        keep_means: bool = False,
        ladder: Array | None = None,
        start: BaseDistribution | None = None,
    ) -> None:
        """One sweep at each of `betas`, times each chain's own factor in `ladder`.

        With `keep_means`, the last sweep leaves the last colour at its means.
        """

    @abstractmethod
    def draw_colour(self, chains: Chains, weights: Array, colour: int) -> Array:
        """Draw one colour afresh, and give the (its slots, chains) means of those draws."""

    @abstractmethod
    def draw_from_means(self, source: Chains, target: Chains, weights: Array) -> None:
        """Copy chains, drawing their last colour about the means kept. The two may be one."""

    @abstractmethod
    def score(self, chains: Chains, weights: Array) -> Array:
        """Each chain's score, as float64."""

    @abstractmethod
    def contrast(
        self, first: Chains, first_sample_weights: Array, second: Chains, sample_weights: Array
    ) -> Array:
        """The statistics of `first` less those of `second`, each under its sample weights.

        Chains without a sample weight are ignored. The result may be overwritten by the next call.
        """

    @abstractmethod
    def importance(
        self, chains: Chains, weights: Array, betas: Array, start: BaseDistribution
    ) -> Array:
        """Anneal from betas[0] through the rest; return each chain's log importance weight.

        The last colour is summed out of the weights, and is drawn first in each step.
        """

    def total(self, chains: Chains, sample_weights: Array) -> Array:
        """Each slot summed over the first chains, under their sample weights."""
        return sample_weights @ self.read(chains)[: len(sample_weights)]

    def divergence(
        self,
        phases: Phases,
        weights: Array,
        batch: Picked,
        k: int,
        sample_weights: tuple[Array, Array],
    ) -> Array:
        """The `contrast` of a batch with the negative chains after k sweeps, both at means."""
        clamped, positive, negative = phases.clamped, phases.positive, phases.negative
        clamped.write(positive, phases.units, *batch, draw=phases.draw)
        clamped.sweep(positive, weights, phases.clamped_betas, keep_means=True)
        owner, source = (self, negative) if phases.is_persistent else (clamped, positive)
        owner.draw_from_means(source, negative, weights)
        self.sweep(negative, weights, np.ones(k), keep_means=True)
        return self.contrast(positive, sample_weights[0], negative, sample_weights[1])

    def trace(self, chains: Chains, weights: Array, count: int, thin: int) -> Array:
        """The (count, chains, slots) values after every `thin` sweeps."""
        records = []
        for _ in range(count):
            self.sweep(chains, weights, np.ones(thin))
            records.append(self.read(chains))
        return np.stack(records)

    def cooler(
        self, weights: Array, hot: float, cold: float
    ) -> Callable[[Chains, Iterable[Array], np.random.Generator], None]:
        """cool(chains, runs, rng), for annealing between these two temperatures.

        It makes a Metropolis sweep at each beta of each run, and leaves every chain in the best
        state that it was seen in.
        """

        def cool(chains: Chains, runs: Iterable[Array], rng: np.random.Generator) -> None:
            best, record = self.read(chains), self.score(chains, weights)
            for betas in runs:
                for first in range(0, len(betas), SWEEPS_PER_LOOK):
                    some = betas[first : first + SWEEPS_PER_LOOK]
                    self.sweep(chains, weights, some, update=Update.METROPOLIS)
                    scores = self.score(chains, weights)
                    if (is_better := scores > record).any():
                        best[is_better] = self.read(chains)[is_better]
                        record[is_better] = scores[is_better]
            units = self.plan.layout.units
            states = units.values_from_slots(best)
            self.write(chains, np.arange(len(units)), states, np.arange(len(states)))

        return cool

    def narrowed(self, values: Array) -> Array:
        """Finite float32 weights, for training. They may be overwritten by the next call."""
        return np.maximum(values, -FORBIDDEN, dtype=np.float32)

    def repeat(self, picks: Array, rates: Array) -> None:
        """The last `narrowed`, `divergence` and `momentum_step` again, for each pick and rate."""
        raise NotImplementedError

    momentum_step = staticmethod(momentum_step)
