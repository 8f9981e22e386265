"""The sampling kernels in plain numpy: each colour is updated at once, for all chains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends import dense
from pgmbm.backends.interface import UNIT_BETA, Kernels, Start, Update
from pgmbm.backends.scipy.fields import Fields
from pgmbm.ir.arguments import Array
from pgmbm.ir.energy import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.unit_types import Gaussian, TwoState
from pgmbm.ir.units import Batch
from pgmbm.lower.layout import Terms
from pgmbm.lower.plan import Plan

_WORD = 2**64


@dataclass
class Chains:
    values: Array  # (rows, chains), float32
    rng: np.random.Generator
    is_held: Array | None = None  # (first chains, units)


class Site(NamedTuple):
    """A batch of units and their conditional: exp(constant + field . x - precision x^2 / 2)."""

    batch: Batch
    field: Array
    precision: Any
    constant: Any

    def tempered(self, beta: Any, start: Start | None) -> "Site":
        field, precision = beta * self.field, beta * self.precision
        if start is not None:
            slots = self.batch.slots[..., None]
            field += (1 - beta) * start.field[slots].astype(field.dtype)
            precision = precision + (1 - beta) * start.precision[slots].astype(field.dtype)
        return Site(self.batch, field, precision, beta * self.constant)

    def log_normaliser(self) -> Array:
        # A Gaussian's grows as the square of its mean, which float32 cannot take differences of.
        field = self.field.astype(float) if isinstance(self.batch.type, Gaussian) else self.field
        each = self.batch.type.log_normaliser(field, self.precision) + self.constant
        return each.sum(axis=0, dtype=float)


class ScipyKernels(Kernels[Chains]):
    name = "scipy"

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        super().__init__(plan, threads)
        self._layout, self._dense = plan.layout, dense.Products(plan.layout.blocks)
        self._fields = [Fields(plan, units) for units in plan.colours]
        self._batches = [list(plan.layout.units.batches(units)) for units in plan.colours]
        self._summed_rows = plan.layout.rows_of(plan.summed)

    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        values = np.zeros((self._layout.n_rows, count), np.float32)
        values[self._layout.ones] = 1
        return Chains(values, np.random.default_rng(rng.integers(2**63)))

    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        all_units, values = self._layout.units, chains.values[:, : len(pick)]
        values[all_units.slots(units)] = all_units.take(units).slot_values(data[pick]).T
        for batch in all_units.batches(units):
            if isinstance(batch.type, TwoState):
                given = values[batch.slots]
                if draw:
                    given = batch.type.draw_about(given, given, chains.rng)
                self._store(values, batch, given)

    def hold(self, chains: Chains, is_held: Array) -> None:
        chains.is_held = is_held

    def held(self, chains: Chains) -> Array | None:
        return chains.is_held

    def dump(self, chains: Chains) -> Array:
        return chains.values.T.copy()

    def streams(self, chains: Chains) -> Array:
        state = chains.rng.bit_generator.state
        words = [*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD)]
        words += state["has_uint32"], state["uinteger"]
        return np.array(words, np.uint64)

    def load(self, chains: Chains, values: Array | None, streams: Array | None) -> None:
        if values is not None:
            chains.values[:] = values.T
        if streams is not None:
            high, low, step_high, step_low, has_spare, spare = streams.tolist()
            chains.rng.bit_generator.state = {
                "bit_generator": "PCG64",
                "state": {"state": high * _WORD + low, "inc": step_high * _WORD + step_low},
                "has_uint32": has_spare,
                "uinteger": spare,
            }

    def read(self, chains: Chains) -> Array:
        return chains.values[: self._layout.ones].T.copy()

    def sweep(
        self,
        chains: Chains,
        weights: Array,
        betas: Array = UNIT_BETA,
        *,
        update: Update = Update.DRAW,
        soften: bool = False,
        ladder: Array | None = None,
        start: Start | None = None,
    ) -> None:
        last = (len(betas) - 1, len(self._fields) - 1)
        for step, beta in enumerate(betas.tolist()):
            if ladder is not None:
                beta = (beta * ladder).astype(weights.dtype)
            for colour in range(len(self._fields)):
                how = Update.MEAN if soften and (step, colour) == last else update
                for site in self._sites(colour, chains, weights):
                    self._update(chains, site.tempered(beta, start), how)

    def draw_colour(self, chains: Chains, weights: Array, colour: int) -> Array:
        sites = list(self._sites(colour, chains, weights))
        for site in sites:
            self._update(chains, site, Update.MEAN)
        means = chains.values[self._layout.units.slots(self.plan.colours[colour])]
        for site in sites:
            self._update(chains, site, Update.DRAW)
        return means

    def harden(self, source: Chains, target: Chains, weights: Array) -> None:
        values = target.values
        values[:] = source.values
        for batch in self._batches[-1] if self._batches else ():
            precision = self._precision(batch, weights)
            self._store(
                values, batch, batch.type.draw_about(values[batch.slots], precision, target.rng)
            )

    def score(self, chains: Chains, weights: Array) -> Array:
        nothing = np.zeros(self._layout.n_rows, bool)
        return self._score(self._layout.terms, nothing, chains.values, weights)

    def contrast(self, first: Chains, first_shares: Array, second: Chains, shares: Array) -> Array:
        parts = first.values[:, : len(first_shares)], second.values[:, : len(shares)]
        values = np.hstack(parts)
        signed = np.append(first_shares, -shares).astype(np.float32)
        gradient = np.zeros(self._layout.n_parameters, np.float32)
        for rows, parameter in self._layout.terms:
            for some in row_chunks(len(rows), 16 * len(signed)):
                gradient[parameter[some]] = products_at(values, rows[some]) @ signed
        self._dense.contrast(*parts, signed, gradient)
        return gradient

    def importance(self, chains: Chains, weights: Array, betas: Array, start: Start) -> Array:
        plan, values = self.plan, chains.values
        log_weights = np.zeros(values.shape[1])
        unsummed = self._layout.units.slots(plan.free[: len(plan.free) - len(plan.summed)])
        field, precision = start.field[unsummed], start.precision[unsummed]
        for before, beta in zip(betas[:-1].tolist(), betas[1:].tolist(), strict=True):
            score = self._score(plan.unsummed_terms, self._summed_rows, values, weights)
            moving = values[unsummed]
            score -= field @ moving - (precision @ moving**2 / 2 if precision.any() else 0)
            log_weights += (beta - before) * score
            for site in self._sites(-1, chains, weights) if plan.colours else ():
                now = site.tempered(beta, start)
                log_weights += now.log_normaliser() - site.tempered(before, start).log_normaliser()
                self._update(chains, now, Update.DRAW)
            for colour in range(len(self._fields) - 1):
                for site in self._sites(colour, chains, weights):
                    self._update(chains, site.tempered(beta, start), Update.DRAW)
        return log_weights

    def _sites(self, colour: int, chains: Chains, weights: Array) -> Iterator[Site]:
        place = self._fields[colour].place
        fields = self._fields[colour](weights, chains.values)
        for batch in self._batches[colour]:
            field, constant = fields[place[batch.slots]], 0.0
            mirror = self._layout.mirror[batch.units]
            if isinstance(batch.type, TwoState) and mirror.any():
                # Fields on the two indicators amount to a field on the value and a constant.
                low, high = (fields[place[mirror + k]] * (mirror > 0)[:, None] for k in (0, 1))
                field = field + ((high - low) / batch.type.span)[:, None]
                constant = (low - batch.type.low * high) / batch.type.span
            yield Site(batch, field, self._precision(batch, weights), constant)

    def _precision(self, batch: Batch, weights: Array) -> Any:
        if isinstance(batch.type, Gaussian):
            return -2 * weights[self._layout.square[batch.units], None, None]
        return 0.0

    def _update(self, chains: Chains, site: Site, how: Update) -> None:
        batch, field, precision, _ = site
        if how == Update.MEAN:
            new = batch.type.mean(field, precision)
        elif how == Update.DESCEND:
            new = batch.type.mode(field, precision)
            if isinstance(batch.type, TwoState):
                new[(field == 0) & (chains.values[batch.slots] == 1)] = 1
        elif how == Update.METROPOLIS and isinstance(batch.type, TwoState):
            old = chains.values[batch.slots]
            flipped = batch.type.low + 1 - old
            allowance = chains.rng.standard_exponential(old.shape, np.float32)
            new = np.where((old - flipped) * field < allowance, flipped, old)
        else:
            new = batch.type.draw(field, precision, chains.rng)
        if chains.is_held is not None and (is_held := chains.is_held[:, batch.units]).any():
            first = np.s_[..., : len(is_held)]
            new[first] = np.where(is_held.T[:, None], chains.values[batch.slots][first], new[first])
        self._store(chains.values, batch, new)

    def _store(self, values: Array, batch: Batch, new: Array) -> None:
        values[batch.slots] = new
        mirror = self._layout.mirror[batch.units]
        if isinstance(batch.type, TwoState) and mirror.any():
            high = (new[mirror > 0, 0] - batch.type.low) / batch.type.span
            values[mirror[mirror > 0]] = 1 - high
            values[mirror[mirror > 0] + 1] = high

    def _score(
        self, terms: Iterable[Terms], ignored: Array, values: Array, weights: Array
    ) -> Array:
        total = self._dense.score(weights, values, ignored)
        for rows, parameter in terms:
            for some in row_chunks(len(rows), 16 * len(total)):
                total += weights[parameter[some]] @ products_at(values, rows[some])
        return total
