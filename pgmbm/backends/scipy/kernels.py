"""The sampling kernels in plain numpy: each colour is updated at once, for all chains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.backends import dense
from pgmbm.backends.interface import UNIT_BETA, BaseDistribution, Kernels, Update
from pgmbm.backends.scipy.sites import Cohort, Fields, Selection, Site, cohorts
from pgmbm.ir.arguments import Array
from pgmbm.ir.parameters import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.unit_types import TwoState
from pgmbm.lower.layout import Terms
from pgmbm.lower.plan import Plan

_WORD = 2**64
#: In units of `Plan.cost`: the work on one colour beside which numpy's overhead is small.
_WORK_PER_COLOUR = 2e6


@dataclass
class Chains:
    values: Array  # (rows, chains), float32
    rng: np.random.Generator
    is_held: Array | None = None  # (first chains, units)


class ScipyKernels(Kernels[Chains]):
    name = "scipy"

    def __init__(self, plan: Plan, threads: int | None = None) -> None:
        super().__init__(plan, threads)
        self._layout, self._dense = plan.layout, dense.Products(plan.layout.blocks)
        self._fields = [Fields(plan, units) for units in plan.colours]
        self._cohorts = [cohorts(plan.layout, units) for units in plan.colours]
        #: Where each cohort stands among the fields of its colour.
        self._places = [
            [Selection(fields.place[cohort.slots]) for cohort in colour]
            for fields, colour in zip(self._fields, self._cohorts, strict=True)
        ]
        self._written: tuple[Array | None, list[Cohort]] = (None, [])
        self._summed_rows = plan.layout.rows_of(plan.summed)

    @cached_property
    def _all_terms(self) -> tuple[Terms, tuple[Terms, ...]]:
        return self._biases_apart(self._layout.terms)

    def piece_size(self, count: int, slots: int | None) -> float:
        least = _WORK_PER_COLOUR * len(self.plan.colours) / self.plan.cost
        return max(super().piece_size(count, slots), least)

    def chains(self, count: int, rng: np.random.Generator, like: Chains | None = None) -> Chains:
        values = np.zeros((self._layout.n_rows, count), np.float32)
        values[self._layout.ones] = 1
        return Chains(values, np.random.default_rng(rng.integers(2**63)))

    def write(
        self, chains: Chains, units: Array, data: Array, pick: Array, *, draw: bool = False
    ) -> None:
        if self._written[0] is not units:
            self._written = (units, cohorts(self._layout, units))
        columns, rows = np.empty(len(self._layout.units), np.int64), data[pick].T
        columns[units] = np.arange(len(units))
        for cohort in self._written[1]:
            given = np.ascontiguousarray(
                Selection(columns[cohort.units, None]).of(rows), np.float32
            )
            if cohort.type.is_one_hot:
                given = given == np.arange(cohort.slots.shape[1])[:, None]
            elif draw and isinstance(cohort.type, TwoState):
                given = cohort.type.draw_about(given, given, chains.rng)
            cohort.store(chains.values[:, : len(pick)], given)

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
        keep_means: bool = False,
        ladder: Array | None = None,
        start: BaseDistribution | None = None,
    ) -> None:
        last = (len(betas) - 1, len(self._fields) - 1)
        for step, beta in enumerate(betas.tolist()):
            if ladder is not None:
                beta = (beta * ladder).astype(weights.dtype)
            for colour in range(len(self._fields)):
                how = Update.MEAN if keep_means and (step, colour) == last else update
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

    def draw_from_means(self, source: Chains, target: Chains, weights: Array) -> None:
        values = target.values
        values[:] = source.values
        for cohort in self._cohorts[-1] if self._cohorts else ():
            means, precision = cohort.rows.of(values), self._precision(cohort, weights)
            cohort.store(values, cohort.type.draw_about(means, precision, target.rng))

    def score(self, chains: Chains, weights: Array) -> Array:
        nothing = np.zeros(self._layout.n_rows, bool)
        return self._score(self._layout.terms, nothing, chains.values, weights)

    def contrast(
        self, first: Chains, first_sample_weights: Array, second: Chains, sample_weights: Array
    ) -> Array:
        parts = (
            first.values[:, : len(first_sample_weights)],
            second.values[:, : len(sample_weights)],
        )
        signed = np.append(first_sample_weights, -sample_weights).astype(np.float32)
        gradient = np.zeros(self._layout.n_parameters, np.float32)
        biases, terms = self._all_terms
        values = np.hstack(parts)
        weighted = values * signed
        gradient[biases.parameter] = (values @ signed)[biases.rows[:, 1]]
        for rows, parameter in terms:
            # So few at a time that the rows which are gathered stay in cache, and off fresh pages.
            for some in row_chunks(len(rows), 72 * len(signed)):
                left, right = weighted.take(rows[some, 0], 0), values.take(rows[some, 1], 0)
                if rows.shape[1] > 2:
                    right *= products_at(values, rows[some, 2:])
                gradient[parameter[some]] = np.vecdot(left, right)
        self._dense.contrast(*parts, signed, gradient)
        return gradient

    def importance(
        self, chains: Chains, weights: Array, betas: Array, start: BaseDistribution
    ) -> Array:
        plan, values = self.plan, chains.values
        log_weights = np.zeros(values.shape[1])
        unsummed = self._layout.units.slots(plan.free[: len(plan.free) - len(plan.summed)])
        # Biases join the start's fields in one vector.
        slope, precision = np.zeros((2, len(values)), weights.dtype)
        slope[unsummed], precision[unsummed] = -start.field[unsummed], start.precision[unsummed]
        (biases, terms), is_curved = self._biases_apart(plan.unsummed_terms), precision.any()
        np.add.at(slope, biases.rows[:, 1], weights[biases.parameter])
        for before, beta in zip(betas[:-1].tolist(), betas[1:].tolist(), strict=True):
            score = self._score(terms, self._summed_rows, values, weights) + slope @ values
            if is_curved:
                score += precision @ values**2 / 2
            log_weights += (beta - before) * score
            for site in self._sites(-1, chains, weights) if plan.colours else ():
                now = site.tempered(beta, start)
                means = site.cohort.type.mean(now.field, now.precision)
                log_weights += site.gain(before, beta, start, means)
                drawn = site.cohort.type.draw_about(means, now.precision, chains.rng)
                site.cohort.store(values, drawn)
            for colour in range(len(self._fields) - 1):
                for site in self._sites(colour, chains, weights):
                    self._update(chains, site.tempered(beta, start), Update.DRAW)
        return log_weights

    def _biases_apart(self, terms: tuple[Terms, ...]) -> tuple[Terms, tuple[Terms, ...]]:
        """The products with the row of ones, which need no gathering, and all the others."""
        pairs, *higher = terms
        is_bias = pairs.rows[:, 0] == self._layout.ones
        return pairs.take(is_bias), (pairs.take(~is_bias), *higher)

    def _sites(self, colour: int, chains: Chains, weights: Array) -> Iterator[Site]:
        place = self._fields[colour].place
        fields = self._fields[colour](weights, chains.values)
        for cohort, among in zip(self._cohorts[colour], self._places[colour], strict=True):
            field, constant, indicator = among.of(fields), 0.0, cohort.indicator
            if indicator is not None and isinstance(cohort.type, TwoState):
                # Fields on the two indicators amount to a field on the value and a constant.
                low, high = (
                    fields[place[indicator + k]] * (indicator > 0)[:, None] for k in (0, 1)
                )
                field = field + ((high - low) / cohort.type.span)[:, None]
                constant = (low - cohort.type.low * high) / cohort.type.span
            yield Site(cohort, field, self._precision(cohort, weights), constant)

    def _precision(self, cohort: Cohort, weights: Array) -> Any:
        if cohort.type.is_real:
            return -2 * weights[self._layout.square[cohort.units], None, None]
        return 0.0

    def _update(self, chains: Chains, site: Site, how: Update) -> None:
        cohort, field, precision, _ = site
        if how == Update.MEAN:
            new = cohort.type.mean(field, precision)
        elif how == Update.DESCEND:
            new = cohort.type.mode(field, precision)
            if isinstance(cohort.type, TwoState):
                new[(field == 0) & (cohort.rows.of(chains.values) == 1)] = 1
        elif how == Update.METROPOLIS and isinstance(cohort.type, TwoState):
            old = cohort.rows.of(chains.values)
            flipped = cohort.type.low + 1 - old
            allowance = chains.rng.standard_exponential(old.shape, np.float32)
            new = np.where((old - flipped) * field < allowance, flipped, old)
        else:
            new = cohort.type.draw(field, precision, chains.rng)
        if chains.is_held is not None and (is_held := chains.is_held[:, cohort.units]).any():
            first = np.s_[..., : len(is_held)]
            new[first] = np.where(
                is_held.T[:, None], cohort.rows.of(chains.values)[first], new[first]
            )
        cohort.store(chains.values, new)

    def _score(
        self, terms: Iterable[Terms], ignored: Array, values: Array, weights: Array
    ) -> Array:
        total = self._dense.score(weights, values, ignored)
        for rows, parameter in terms:
            for some in row_chunks(len(rows), 16 * len(total)):
                total += weights[parameter[some]] @ products_at(values, rows[some])
        return total
