"""Arithmetic that holds between a table's numbers: sums, products, and one never above another.

Units know only ranges, so they blur such a relation. Draws and fills restore it in the cells.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import Ordered

#: {name: a number for each row}, with NaN for a gap
Numbers = dict[str, Array]

_MOST_ROWS, _MOST_COLUMNS, _MOST_TERMS, _MOST_ORDERS = 1000, 150, 8, 30
#: A relation must be borne out by so many rows, and may be broken by this share of them.
_FEWEST_ROWS, _SLIPS, _ORDER_SLIPS = 25, 0.05, 0.005
#: A term is tried if it explains this share of what is left.
_LEAST_GAIN = 0.08
_TRIES = 30


@dataclass(frozen=True)
class Relation:
    """`name` is the sum of the terms and the constant, or their product, or above its one term.

    In a product the weights are powers. Fields are JSON data.
    """

    name: str
    #: "sum", "product", ">" or ">="
    kind: str
    #: {name: weight}
    terms: Mapping[str, float]
    constant: float = 0.0

    def __post_init__(self) -> None:
        weights = list(self.terms.values())
        is_sound = self.kind in ("sum", "product", ">", ">=") and self.name not in self.terms
        if not (
            is_sound and weights and all(weights) and math.isfinite(sum(weights, self.constant))
        ):
            raise InvalidValueError(f"column {self.name!r}: its relation is not valid")

    @property
    def names(self) -> list[str]:
        return [self.name, *self.terms]

    @property
    def is_equation(self) -> bool:
        return self.kind in ("sum", "product")

    def solved(self, name: str, numbers: Numbers) -> Array:
        """What the other columns make of this one; not finite where they do not settle it."""
        weights = {self.name: -1.0, **self.terms}
        own = weights.pop(name)
        with np.errstate(all="ignore"):
            if self.kind == "product":
                powers = [numbers[other] ** weight for other, weight in weights.items()]
                return (self.constant * np.prod(powers, axis=0)) ** (-1 / own)
            terms = [numbers[other] * weight for other, weight in weights.items()]
            return (self.constant + np.sum(terms, axis=0)) / -own

    def holds(self, codecs: Mapping[str, Codec], numbers: Numbers) -> Array:
        own, found = numbers[self.name], self.solved(self.name, numbers)
        if not self.is_equation:
            return own > found if self.kind == ">" else own >= found
        return np.abs(own - found) <= 0.501 * _step(codecs[self.name]) + 1e-9 * np.abs(own)

    def __str__(self) -> str:
        if not self.is_equation:
            return f"{self.kind} {next(iter(self.terms))}"
        if self.kind == "product":
            parts = [name if w == 1 else f"{name}^{w:g}" for name, w in self.terms.items()]
            return "= " + " * ".join([f"{self.constant:g}"] * (self.constant != 1) + parts)
        parts = [
            {1.0: name, -1.0: f"-{name}"}.get(w, f"{w:g} {name}") for name, w in self.terms.items()
        ]
        parts += [f"{self.constant:g}"] * (self.constant != 0)
        return "= " + " + ".join(parts).replace("+ -", "- ")


def has_numbers(codec: Codec) -> bool:
    return isinstance(codec, Ordered) or (isinstance(codec, Labels) and not codec.is_text)


def numbers_in(codec: Codec, column: Any) -> Array:
    """NaN for a gap, and for a label that the codec lacks."""
    if isinstance(codec, Ordered):
        return codec.numbers(column)
    states = np.nan_to_num(codec.encode(column)[0], nan=-1).astype(np.int64)
    return np.append(codec.headings(), np.nan)[states]


def as_cells(codec: Codec, numbers: Array) -> Array:
    """The inverse of `numbers_in`."""
    if isinstance(codec, Ordered):
        return codec.cells(numbers)
    return np.array(codec.headings())[_states(codec, numbers)]


def _step(codec: Codec) -> float:
    if isinstance(codec, Ordered):
        return codec.step
    return float(all(isinstance(label, int) for label in codec.headings()))


def _states(codec: Codec, numbers: Array) -> Array:
    """-1 for a number that the column does not hold."""
    if isinstance(codec, Ordered):
        return codec.states_holding(numbers)
    is_label = np.isclose(numbers[:, None], codec.headings(), rtol=1e-9, atol=1e-12)
    return np.where(is_label.any(axis=1), is_label.argmax(axis=1), -1)


# Finding relations.


def found_in(codecs: Mapping[str, Codec], numbers: Numbers) -> tuple[Relation, ...]:
    """Each equation comes after those that settle its terms."""
    rows = np.random.default_rng(0).permutation(len(next(iter(numbers.values()))))[:_MOST_ROWS]
    numbers = {name: own[rows] for name, own in list(numbers.items())[:_MOST_COLUMNS]}
    names, table = list(numbers), np.column_stack(list(numbers.values()))
    scaled = {"sum": _scaled(table), "product": _scaled(np.log(np.where(table > 0, table, np.nan)))}
    is_term, equations = np.ones(len(names), bool), []
    # What is worked out from other columns tends to have more distinct values than they do.
    for at in np.argsort([len(np.unique(own)) for own in table.T], kind="stable")[::-1]:
        is_term[at] = False
        tried = (
            Relation(names[at], kind, {names[i]: w * scale[at] / scale[i] for i, w in terms})
            for kind, (values, scale) in scaled.items()
            for terms in _regressions(values[:, at], values, is_term)
        )
        if found := next(filter(None, (_simplest(each, codecs, numbers) for each in tried)), None):
            equations.append(found)
        is_term[at] = found is None
    return (*reversed(equations), *list(_orders(codecs, numbers))[:_MOST_ORDERS])


def _scaled(table: Array) -> tuple[Array, Array]:
    """By each column's median and mean distance from it, since outliers swamp a variance."""
    centred = table - np.nanmedian(np.where(np.isnan(table).all(axis=0), 0, table), axis=0)
    scale = np.nansum(np.abs(centred), axis=0) / (~np.isnan(table)).sum(axis=0).clip(1)
    scale = np.where(scale > 1e-100, scale, 1)
    return centred / scale, scale


def _regressions(aims: Array, table: Array, is_term: Array) -> Iterator[list[tuple[int, float]]]:
    """(column, slope) of ever more terms, by forward selection, wherever most rows lie near."""
    is_whole, chosen, is_term = ~np.isnan(aims), list[int](), is_term.copy()
    while len(chosen) < _MOST_TERMS and is_term.any() and is_whole.sum() >= _FEWEST_ROWS:
        known = np.column_stack([np.ones(len(table)), table[:, chosen]])[is_whole]
        basis, offers = np.linalg.qr(known)[0], np.nan_to_num(table[is_whole])
        left, offers = (each - basis @ (basis.T @ each) for each in (aims[is_whole], offers))
        gains = is_term * (left @ offers) ** 2 / ((offers**2).sum(axis=0) + 1e-9)
        chosen.append(best := int(gains.argmax()))
        is_term[best], is_whole = False, is_whole & ~np.isnan(table[:, best])
        if gains[best] <= _LEAST_GAIN * left @ left or is_whole.sum() < _FEWEST_ROWS:
            return
        known = np.column_stack([np.ones(len(table)), table[:, chosen]])[is_whole]
        own, is_near = aims[is_whole], np.ones(len(known), bool)
        for _ in range(4):  # each time without the rows that the last fit missed most
            slopes = np.linalg.lstsq(known[is_near], own[is_near])[0]
            errors = np.abs(own - known @ slopes)
            is_near = errors <= np.quantile(errors, 1 - 2 * _SLIPS)
        terms = [(i, w) for i, w in zip(chosen, slopes[1:], strict=True) if abs(w) > 1e-3]
        if terms and np.median(errors) < 0.1:
            yield sorted(terms)


def _simplest(rough: Relation, codecs: Mapping[str, Codec], numbers: Numbers) -> Relation | None:
    """With the constant that fits and the fewest digits that do best; None if it does not hold."""
    ticks = {getattr(codecs[name], "tick", None) for name in rough.names} - {None}
    if len(ticks) > (rough.kind == "sum"):  # dates add up only in one tick, and never multiply
        return None
    is_whole = ~np.isnan([numbers[name] for name in rough.names]).any(axis=0)
    numbers = {name: numbers[name][is_whole] for name in rough.names}
    own, is_product = numbers[rough.name], rough.kind == "product"
    # Rows that hold the commonest value would agree with a constant too.
    n_telling = len(own) - np.unique(own, return_counts=True)[1].max()
    best, fewest = None, _SLIPS * n_telling if n_telling >= _FEWEST_ROWS else 0
    for digits in (1, 2, 3, 4, 6, 15):
        terms = {name: float(f"{weight:.{digits}g}") for name, weight in rough.terms.items()}
        bare = Relation(rough.name, rough.kind, terms, float(is_product)).solved(
            rough.name, numbers
        )
        with np.errstate(all="ignore"):
            each = own / bare if is_product else own - bare
        middle = np.median(each[np.isfinite(each)]) if np.isfinite(each).any() else 0.0
        for constant in (float(is_product), *(float(f"{middle:.{d}g}") for d in (1, 3, 5, 15))):
            tried = Relation(rough.name, rough.kind, terms, constant)
            if (slips := np.count_nonzero(~tried.holds(codecs, numbers))) < fewest:
                best, fewest = tried, slips
    return best


def _orders(codecs: Mapping[str, Codec], numbers: Numbers) -> Iterator[Relation]:
    """Between columns of one kind whose values overlap, so that chance would often break it."""
    ordered = [name for name in numbers if isinstance(codecs[name], Ordered)]
    for high, low in permutations(ordered, 2):
        a, b = numbers[high], numbers[low]
        ticks = {getattr(codecs[name], "tick", None) for name in (high, low)}
        if len(ticks) == 1 and (a < b).sum() <= _ORDER_SLIPS * (a > b).sum() > 0:
            a, b = (each[~np.isnan(a + b)] for each in (a, b))
            if np.searchsorted(np.sort(a), b).sum() / len(a) >= _FEWEST_ROWS:
                yield Relation(high, ">=" if (a == b).any() else ">", {low: 1.0})


# Keeping them.


def _solution(
    relation: Relation, name: str, codecs: Mapping[str, Codec], numbers: Numbers
) -> Array:
    """NaN where the column cannot hold it, or rounding leaves it open, as a decade does an age."""
    found, step = relation.solved(name, numbers), _step(codecs[name])
    found = np.where(np.abs(found) < 1e100, found, np.nan)
    if step:
        found = np.round(found, round(-math.log10(step))) + 0.0
    trial = numbers | {name: found}
    is_sound = (_states(codecs[name], found) >= 0) & relation.holds(codecs, trial)
    for shift in (-3 * step, 3 * step) if step else ():
        is_sound &= ~relation.holds(codecs, numbers | {name: found + shift})
    return np.where(is_sound, found, np.nan)


def _swapped(
    order: Relation,
    codecs: Mapping[str, Codec],
    numbers: Numbers,
    is_gap: Mapping[str, Array],
    bounded: Sequence[str],
) -> Numbers:
    """Two drawn cells change places if they are out of order, and each column holds the other's."""
    high, low = order.names
    is_swapped = ~order.holds(codecs, numbers)
    for name, other in ((high, low), (low, high)):
        state = _states(codecs[name], numbers[other])
        is_swapped &= is_gap[name] & (state >= 0)
        if name in bounded:  # its codec keeps to the bounds only in the states that they allow
            is_swapped &= state == _states(codecs[name], numbers[name])
    return {a: np.where(is_swapped, numbers[b], numbers[a]) for a, b in ((high, low), (low, high))}


def _settled(
    relations: Sequence[Relation], codecs: Mapping[str, Codec], numbers: Numbers
) -> Numbers:
    """With each gap filled that the other cells of an equation settle."""
    numbers = dict(numbers)
    for relation in [each for each in relations if each.is_equation] * 2:
        for name in relation.names:
            found = _solution(relation, name, codecs, numbers)
            numbers[name] = np.where(np.isnan(numbers[name]), found, numbers[name])
    return numbers


def for_gaps(
    relations: Sequence[Relation],
    codecs: Mapping[str, Codec],
    columns: Mapping[str, Any],
    states: Mapping[str, Array] | None = None,
    rng: np.random.Generator | None = None,
) -> Numbers:
    """The columns' numbers, with the gaps that equations settle; with `states`, all are drawn."""
    given = {name: numbers_in(codec, columns[name]) for name, codec in codecs.items()}
    if states is None or rng is None:
        return _settled(relations, codecs, given)
    return drawn(relations, codecs, given, states, rng)


def drawn(
    relations: Sequence[Relation],
    codecs: Mapping[str, Codec],
    given: Numbers,
    states: Mapping[str, Array],
    rng: np.random.Generator,
    bounded: Sequence[str] = (),
) -> Numbers:
    """`given`, with its gaps drawn from the units' `states` so that the relations hold.

    Each equation is solved for one of its gaps, though not for a `bounded` column. A row is drawn
    again until the solutions lie in their own states, or after half the tries anywhere in their
    columns; by then orders may be mended by a swap. What is broken after all the tries stays so.
    """
    found = {name: own.copy() for name, own in given.items()}
    rows = np.flatnonzero(np.isnan(list(given.values())).any(axis=0)) if given else np.arange(0)
    for attempt in range(_TRIES):
        is_gap, trial = {name: np.isnan(own[rows]) for name, own in given.items()}, {}
        for name, own in given.items():
            codec, chosen = codecs[name], states[name][rows]
            fresh = (
                codec.draw_numbers(chosen, rng)
                if isinstance(codec, Ordered)
                else codec.draw(chosen, rng)
            )
            trial[name] = np.where(is_gap[name], fresh, own[rows])
        is_done = np.ones(len(rows), bool)
        for relation in relations:
            if not relation.is_equation and attempt >= _TRIES // 2:
                trial |= _swapped(relation, codecs, trial, is_gap, bounded)
            is_open = np.full(len(rows), relation.is_equation)
            for name in (name for name in relation.names if name not in bounded and is_open.any()):
                solution = _solution(relation, name, codecs, trial)
                is_set = is_open & is_gap[name] & ~np.isnan(solution)
                trial[name] = np.where(is_set, solution, trial[name])
                is_open &= ~is_set
                if attempt < _TRIES // 2:
                    is_done &= ~is_set | (_states(codecs[name], solution) == states[name][rows])
        for relation in relations:
            is_free = np.any([is_gap[name] for name in relation.names], axis=0)
            is_done &= relation.holds(codecs, trial) | ~is_free
        for name, own in trial.items():
            found[name][rows] = own
        if not len(rows := rows[~is_done]):
            break
    return found
