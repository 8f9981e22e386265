"""The path of annealed importance sampling, from independent units to the model."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.backends.interface import Start
from pgmbm.infer.pieces import bursts
from pgmbm.infer.sampler import Piece, Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows

#: Salakhutdinov and Murray 2008: this many steps have been taken by these betas.
STEPS = 14_500
_CLASSIC_BETAS, _CLASSIC_STEPS = (0, 0.5, 0.9, 1), (0, 500, 4500, STEPS)
_CLASSIC_SHARE = 0.3
_PILOT_CHAINS, _PILOT_STEPS, _KNOTS = 128, 16, 30


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """`start` is beta = 0. Beta = 1 is the model, with its hard constraints as penalties."""

    sampler: Sampler
    #: Clamped values that are like those which the path will be run with.
    rows: Rows
    start: Start
    #: Those of the run, which its pilot is not to outlast.
    steps: int = STEPS
    # Not a `cached_property`, whose lock in Python 3.11 would hold up every other thread's pilot.
    _paced: list[Array] = dataclasses.field(default_factory=list, init=False)

    @cached_property
    def log_start(self) -> float:
        """The start's log Z, with the model's offset."""
        total = self.sampler.model.offset
        for batch in self.sampler.units.batches(self.sampler.plan.free):
            # The kernels hold the start in float32, and this must be of what they hold.
            field, precision = np.array(self.start, np.float32)[:, batch.slots, None].astype(float)
            total += batch.type.log_normaliser(field, precision).sum()
        return float(total)

    def climb(self, piece: Piece, betas: Array) -> tuple[Any, Array]:
        """A chain for each row, and the log of its unbiased estimate of that row's sum."""
        chains = self.sampler.chains_from(self.start, piece.rows, 1, piece.rng)
        log_start = self.log_start + self._log_prob_of_held(piece.rows)
        return chains, log_start + self.anneal(chains, piece, betas)

    def _log_prob_of_held(self, rows: Array) -> Array:
        """Under the start, whose sum runs over only the cells that a row lacks."""
        units, total = self.sampler.units, np.zeros(len(rows))
        for batch in units.batches(self.sampler.patchy):
            field, precision = np.array(self.start, np.float32)[:, batch.slots, None].astype(float)
            cells = rows[:, np.searchsorted(self.sampler.clamped, batch.units)].astype(np.float32)
            values = units.take(batch.units).slot_values(cells).T.reshape(*batch.slots.shape, -1)
            scores = (values * (field - precision * values / 2)).sum(axis=1)
            scores -= batch.type.log_normaliser(field, precision)
            total += scores.sum(axis=0, where=~np.isnan(cells.T))
        return total

    def anneal(self, chains: Any, piece: Piece, betas: Array) -> Array:
        """Each chain's log importance weight, from betas[0] to betas[-1]."""
        kernels, weights = self.sampler.kernels, self.sampler.soft_weights
        log_weights = np.zeros(len(piece.rows))
        for some in bursts(kernels, piece.whole, len(betas) - 1):
            stretch = betas[some.start : some.stop + 1]
            log_weights += kernels.importance(chains, weights, stretch, self.start)
        return log_weights

    def betas(self, steps: int) -> Array:
        if self.sampler.plan.is_closed_form:
            return np.array([0.0, 1.0])
        even = np.linspace(0, 1, steps + 1)
        if steps < _KNOTS:
            return even
        shares, knots = self._pace()
        return np.interp(even, shares, knots)

    def pilot(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """function(sampler, start, piece, *arguments), for a set of chains on typical rows."""
        rows = self.rows[np.linspace(0, len(self.rows) - 1, _PILOT_CHAINS).astype(int)]
        items = ((self.start, piece, *arguments) for piece in self.sampler.pieces(rows))
        return self.sampler.run(function, items)

    def _pace(self) -> list[Array]:
        """The share of all steps taken by each of some betas.

        Most go where a pilot run's weights vary. The rest follow the classic schedule, which
        lingers where modes that a short run misses come to matter.
        """
        if self._paced:
            return self._paced
        knots = np.geomspace(self.sampler.warmest_beta / 2, 0.05, _KNOTS - 21, endpoint=False)
        knots = np.concatenate([[0], knots, np.linspace(0.05, 1, 20)])
        each = int(np.clip(self.steps // _KNOTS, 2, _PILOT_STEPS))
        stretches = np.linspace(knots[:-1], knots[1:], each + 1).T
        spread = [column.std() for column in self.pilot(_by_stretch, stretches).T]
        length = np.append(0, np.cumsum(np.add(spread, 1e-9)))
        classic = np.interp(knots, _CLASSIC_BETAS, _CLASSIC_STEPS) / STEPS
        shares = (1 - _CLASSIC_SHARE) * length / length[-1] + _CLASSIC_SHARE * classic
        self._paced.extend([shares, knots])
        return self._paced


def _by_stretch(sampler: Sampler, start: Start, piece: Piece, stretches: Array) -> Array:
    """The (chains, stretches) log weights that are gained along each run of betas."""
    path, chains = (
        Path(sampler, piece.rows, start),
        sampler.chains_from(start, piece.rows, 1, piece.rng),
    )
    return np.column_stack([path.anneal(chains, piece, betas) for betas in stretches])
