"""Lowering to what Ising hardware takes: bits, in pairs, with no constraints."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, ClassVar

import numpy as np

from pgmbm.ir.arguments import Array, Seed, positive
from pgmbm.ir.constraints import Linear
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, table_products
from pgmbm.ir.model import Model, Notes, assemble, require_model, require_numeric
from pgmbm.ir.parameters import parameters
from pgmbm.ir.units import Group, Label, Unit, Units
from pgmbm.passes.base import Pass, Preserves, check_budget
from pgmbm.passes.basis import ToBinary
from pgmbm.passes.constraints import without_hard_zeros


@dataclass(frozen=True, eq=False, repr=False)
class Lowering:
    """A lowered model, and the way back from its states to the original's.

    Attributes
    ----------
    model : Model
        Its first slots stand for the original's, in order. The hidden bits after them are new.
    """

    model: Model
    _units: Units

    def __repr__(self) -> str:
        return f"<Lowering: {len(self._units):,} units to {self.model.n_units:,}>"

    def lift(self, states: Any) -> Array:
        """Drop the new bits, and read spins and categorical units back.

        Bits that should be one-hot and are not give the first state that is on, or else state 0.
        So judge what comes back by the original's `energy`.

        Parameters
        ----------
        states : array_like of shape (rows, model.n_units) or (model.n_units,), or a mapping
            States of the lowered model, such as a sample of dimod's.

        Returns
        -------
        ndarray of shape (rows, original units) or (original units,)

        Examples
        --------
        >>> from pgmbm import Model, Unit, passes
        >>> die = Model.from_terms({}, units={"d": Unit("categorical", states=3)})
        >>> passes.ToOneHot().rewrite(die).lift([0, 0, 1]).tolist()
        [2]
        """
        (rows, is_single), units = full_states(self.model.units, states), self._units
        is_on = self.model.units.slot_values(rows)[:, : units.n_slots] > 0
        numbers = np.empty((len(rows), len(units)), np.int64)
        for kind, members, slots in units.batches(np.arange(len(units))):
            own = is_on[:, slots]
            numbers[:, members] = own.argmax(axis=2) if kind.is_one_hot else own[:, :, 0]
        lifted = user_states(units, units.values_from_numbers(numbers))
        return lifted[0] if is_single else lifted


class Lowers(Pass):
    """A pass on discrete models that keeps their slots in order, and may add bits after them."""

    preserves: ClassVar[Preserves] = Preserves.OPTIMA

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        return self.rewrite(model).model

    def rewrite(self, model: Model) -> Lowering:
        """Lower, and keep the way back to the original's states.

        Parameters
        ----------
        model : Model

        Returns
        -------
        Lowering
            Its `model` is what `apply` gives.

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> passes.ToQubo().rewrite(Model.from_terms({("a", "b", "c"): 1.0}))
        <Lowering: 3 units to 4>
        """
        require_model("rewrite", model)
        require_numeric(model)
        units = model.units
        for unit in np.union1d(np.flatnonzero(units.is_real), units.inputs)[:1].tolist():
            raise InvalidValueError(
                f"{type(self).__name__} takes discrete units and no inputs, but "
                f"{units.label(unit)!r} is {'Gaussian' if units.is_real[unit] else 'an input'}"
            )
        lowered = self._lower(model)
        for label, count in Counter(lowered.labels).most_common(1):
            if count > 1:
                raise InvalidValueError(f"lowering needs the label {label!r}; rename that unit")
        notes = Notes(model.notes.decimated_at, objective=model.notes.objective)
        return Lowering(replace(lowered, notes=notes), units)

    @abstractmethod
    def _lower(self, model: Model) -> Model: ...


@dataclass(frozen=True)
class ToOneHot(Lowers):
    """Turn each categorical unit into bits (label, state), and a constraint that one is on.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> light = Model.from_terms({}, units={"light": Unit("categorical", names=["red", "green"])})
    >>> passes.ToOneHot().apply(light).labels
    (('light', 'red'), ('light', 'green'))
    """

    def _lower(self, model: Model) -> Model:
        units = model.units
        if not units.is_one_hot.any():
            return model
        model = _as_products(model, lambda group: units.is_one_hot[group.index].any(axis=1))
        labels: list[Label] = []
        for label, unit in units.items():
            labels += [(label, s) for s in unit.names or range(unit.states or 0)] or [label]
        bits = Units.uniform(Group("", tuple(labels)), Unit(), len(labels))
        kinds = np.where(units.is_one_hot[units.slot_unit], bits.kind, units.kind[units.slot_unit])
        chosen = np.flatnonzero(units.is_one_hot)
        names = [("one-hot", units.label(unit)) for unit in chosen.tolist()]
        entries = np.arange(len(chosen)).repeat(units.width[chosen]), units.slots(chosen), 1
        return assemble(
            bits.with_columns(kind=kinds, role=units.role[units.slot_unit]),
            model.products.values(),
            [group.with_index(units.first_slot[group.index]) for group in model.table_groups],
            model.offset,
            linear=model.linear + Linear.of(names, entries, 1, 1),
        )


def _as_products(model: Model, is_chosen: Callable[[Factors], Any]) -> Model:
    """The chosen tables as products, and as constraints where they forbid a state."""
    masks = list(map(is_chosen, model.table_groups))
    model = without_hard_zeros(model, masks)
    products, tables = list(model.products.values()), []
    for group, mask in zip(model.table_groups, masks, strict=True):
        tables.append(group.take(~mask))
        if mask.any():
            parts = table_products(model.units, group.take(mask))
            products += [part.take(part.weights != 0) for part in parts]
    return assemble(model.units, products, tables, model.offset, linear=model.linear)


def _with_bits(units: Units, name: str, labels: Sequence[Label]) -> Units:
    added = Units.uniform(Group(name, tuple(labels)), Unit(role="hidden"), len(labels))
    return Units.concatenate([units, added]) if labels else units


@dataclass(frozen=True)
class ToPairs(Lowers):
    """Reduce factors of any order to pairs, with a hidden bit for a product (Rosenberg 1975).

    The pair that most factors share goes first. Spins in such factors become bits.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.ToPairs().apply(Model.from_terms({("a", "b", "c"): 2.0})).terms()["c", ("and", 3)]
    2.0
    """

    def _lower(self, model: Model) -> Model:
        model = _as_products(model, lambda group: np.full(len(group), group.order > 2))
        units = model.units
        long = [g.index.ravel() for order, g in model.products.items() if order > 2]
        if len(spins := np.intersect1d(_joined(long), units.first_slot[units.is_spin])):
            model = ToBinary([units.label(unit) for unit in units.slot_unit[spins]]).apply(model)
        products = [g.take(g.weights != 0) if g.order > 2 else g for g in model.products.values()]
        n_slots = units.n_slots
        while long_ones := [group for group in products if group.order > 2 and len(group)]:
            shorter, n_slots = _shortened(long_ones, n_slots)
            products = [group for group in products if group.order <= 2] + shorter
        labels = [("and", slot) for slot in range(units.n_slots, n_slots)]
        units = _with_bits(model.units, "and", labels)
        return assemble(units, products, model.table_groups, model.offset, linear=model.linear)


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *(each.ravel() for each in arrays)])


def _shortened(groups: list[Factors], n_slots: int) -> tuple[list[Factors], int]:
    """Each product with a new bit for its commonest pair, and the terms that hold the bits."""
    columns = [np.array(list(combinations(range(group.order), 2))) for group in groups]
    keys = [g.index[:, at] @ [n_slots, 1] for g, at in zip(groups, columns, strict=True)]
    distinct, counts = np.unique(_joined(keys), return_counts=True)
    picks = [counts[np.searchsorted(distinct, each)].argmax(axis=1) for each in keys]
    chosen = [each[np.arange(len(each)), pick] for each, pick in zip(keys, picks, strict=True)]
    pairs = np.unique(_joined(chosen))
    found, stakes = [], np.zeros(len(pairs))
    for group, at, pick, own in zip(groups, columns, picks, chosen, strict=True):
        number, stays = np.searchsorted(pairs, own), np.ones(group.index.shape, bool)
        np.put_along_axis(stays, at[pick], False, axis=1)
        rest = group.index[stays].reshape(len(group), -1)
        found.append(group.with_index(np.column_stack([rest, n_slots + number])))
        stakes += np.bincount(number, np.abs(group.weights), len(pairs))
    # a b - 2 a y - 2 b y + 3 y is 0 if y = a b, and else at least 1: all that a wrong y can gain.
    (a, b), y = np.divmod(pairs, n_slots), n_slots + np.arange(len(pairs))
    for slots, times in (((a, b), 1), ((a, y), -2), ((b, y), -2), ((y,), 3)):
        found.append(Factors.of(np.column_stack(slots), -times * stakes, True))
    return found, n_slots + len(pairs)


@dataclass(frozen=True)
class ToPenalties(Lowers):
    """Turn constraints into squares, with hidden slack bits where needed, and -inf into a cost.

    Coefficients must be whole numbers.

    Parameters
    ----------
    penalty : float, optional
        The least that breaking a hard constraint costs. By default it is more than any two states
        differ by, which keeps the minima. A smaller one may not, but is easier to anneal.

    Examples
    --------
    >>> from pgmbm import Constraint, Model, passes
    >>> model = Model.from_terms({}, constraints={"c": Constraint(["a", "b"], at_most=1)})
    >>> passes.ToPenalties().apply(model).terms()
    {('a', 'b'): -1.0}
    """

    penalty: float | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            positive("penalty", self.penalty)

    def _lower(self, model: Model) -> Model:
        rows = list(_squares(model.linear, model.units))
        count = sum(len(row.slots) ** 2 // 2 for row in rows)
        check_budget("to_penalties", count, 2, "a constraint joins every pair of its units")
        soft = [part for row in rows for part in row.soft]
        costs = sum(np.abs(part.weights).sum() for part in soft)
        penalty = self.penalty or float(np.floor(_span(model) + costs) + 1)
        _require_precision(model, rows, penalty)
        products = [*model.products.values(), *soft]
        for row in rows:
            products += _product(row.slots, row.sizes, row.roots, -penalty * row.scale)
        tables = []
        for group in model.table_groups:
            entries = group.weights.reshape(len(group), -1)
            cost = np.where(entries > -np.inf, entries, np.inf).min(axis=1, keepdims=True) - penalty
            finite = np.where(entries > -np.inf, entries, cost)
            tables.append(group.with_weights(finite.reshape(group.weights.shape)))
        units = _with_bits(model.units, "slack", [label for row in rows for label in row.labels])
        found = assemble(units, products, tables, model.offset)
        kept = [group.take(group.weights != 0) for group in found.products.values()]
        return assemble(units, kept, tables, found.offset) if rows else found


def _span(model: Model) -> float:
    """No two states that the tables allow differ by more in the energy of the factors."""
    units, total = model.units, np.zeros(())
    for group in model.products.values():
        total += np.abs(group.weights) @ (1 + units.is_spin[units.slot_unit[group.index]].any(1))
    for group in model.table_groups:
        total += np.ma.masked_invalid(group.weights.reshape(len(group), -1)).ptp(axis=1).sum()
    return float(total)


@dataclass
class _Square:
    """scale (s - one root) (s - the other), for s = sizes . slots: 0, or else at least 1."""

    slots: Array
    sizes: Array
    roots: tuple[float, float]
    scale: float
    #: Of the new bits, which are the last of `slots`; and what those cost in a soft constraint.
    labels: list[Label]
    soft: list[Factors]
    name: Label


def _require_precision(model: Model, rows: list[_Square], penalty: float) -> None:
    """A square's terms cancel where it is 0, and their rounding must not outweigh the weights."""
    sizes = np.abs(np.append(parameters(model), model.linear.penalty))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not len(sizes):
        finest = penalty
    elif (sizes == np.rint(sizes)).all() and sizes.max() < 2**53:
        finest = np.gcd.reduce(sizes.astype(np.int64))
    else:
        finest = 1e-3 * np.median(sizes)
    terms = [row.scale * (np.abs(row.sizes).sum() + max(map(abs, row.roots))) ** 2 for row in rows]
    if (total := penalty * sum(terms)) > 2**53 * finest:
        raise InvalidValueError(
            f"as a penalty, the constraint {rows[np.argmax(terms)].name!r} takes terms of "
            f"{total:.1e} in all, whose rounding could change the minima; divide and round its "
            f"coefficients, or give a smaller penalty"
        )


def _squares(linear: Linear, units: Units) -> Iterator[_Square]:
    n_slots, (least, most) = units.n_slots, linear.reach(units)
    for number, name in enumerate(linear.names):
        own = slice(*linear.starts[number : number + 2])
        slots, sizes = linear.slot[own], linear.coefficient[own]
        jumps = sizes * (1 - units.low[units.slot_unit[slots]])
        if (jumps != np.rint(jumps)).any() or np.abs(jumps).sum() > 2**26:
            raise InvalidValueError(
                f"a penalty needs whole coefficients that add up to at most 2^26, and the "
                f"constraint {name!r} has others; scale or round them"
            )
        # From here on, sums are counted from the least, in steps of their common divisor.
        step, is_hard = np.gcd.reduce(jumps.astype(np.int64)) or 1, linear.is_hard[number]
        origin, tolerance = least[number], linear.tolerance[number]
        limits = np.array([linear.lower[number], linear.upper[number]]) - origin
        if not is_hard:
            step, stated = 1, limits[np.isfinite(limits)]
            if (np.abs(stated - np.rint(stated)) > tolerance).any():
                raise InvalidValueError(f"the soft constraint {name!r} needs whole limits too")
        top = round((most[number] - origin) / step)
        lower, upper = (
            np.ceil((limits[0] - tolerance) / step),
            np.floor((limits[1] + tolerance) / step),
        )
        lower, upper = int(max(lower, min(0, upper))), int(min(upper, max(top, lower)))
        if lower > upper:
            raise InvalidValueError(f"the constraint {name!r} cannot hold: no sum is in its limits")
        if lower <= 0 and upper >= top:
            continue
        row = _Square(slots, sizes / step, (0, 0), 1.0, [], [], name)
        add = partial(_add_number, row, n_slots)
        if not is_hard:
            for sign, beyond in ((1, lower), (-1, top - upper)):
                bits, values = add(sign, beyond)
                weight, is_linear = -linear.penalty[number], linear.power[number] == 1
                costs = [Factors.of(bits[:, None], weight * values)]
                row.soft += costs if is_linear else _product(bits, values, (0, 0), weight)
        # Two neighbouring roots allow a range of one without any slack.
        add(-1, upper - lower - 1)
        first = origin / step + lower
        row.roots, row.scale = (first, first + (upper > lower)), 0.5 if upper > lower else 1.0
        n_slots += len(row.labels)
        yield row


def place_values(top: int) -> Array:
    """The fewest numbers whose subsets total each of 0 to `top`, and no more."""
    values = 2.0 ** np.arange(max(top, 0).bit_length())
    values[-1:] -= values.sum() - top
    return values


def _add_number(row: _Square, first: int, sign: int, top: int) -> tuple[Array, Array]:
    """Add to the sum, or take from it, new bits that can total each of 0 to `top`."""
    values = place_values(top)
    numbers = len(row.labels) + np.arange(len(values))
    row.labels += [("slack", row.name, number) for number in numbers.tolist()]
    row.slots, row.sizes = (
        np.append(row.slots, first + numbers),
        np.append(row.sizes, sign * values),
    )
    return first + numbers, values


def _product(
    slots: Array, sizes: Array, roots: tuple[float, float], weight: float
) -> list[Factors]:
    """weight (s - one root) (s - the other), multiplied out, for s = sizes . slots."""
    one, other = np.triu_indices(len(slots))
    both = sizes[one] * sizes[other] * (1 + (one != other))
    return [
        Factors.of(np.column_stack([slots[one], slots[other]]), weight * both, True),
        Factors.of(slots[:, None], -weight * sum(roots) * sizes, True),
        Factors.of(np.empty((1, 0), np.int64), weight * roots[0] * roots[1]),
    ]


@dataclass(frozen=True)
class ToQubo(Lowers):
    """Lower any discrete model to biases and pairs of bits, by the three passes above.

    Parameters
    ----------
    penalty : float, optional
        That of `ToPenalties`.

    Examples
    --------
    >>> from pgmbm import Constraint, Model, passes
    >>> load = {"load": Constraint({"a": 2, "b": 3}, at_most=4)}
    >>> passes.ToQubo().apply(Model.from_terms({"a": 1, "b": 2}, constraints=load)).labels
    ('a', 'b', ('slack', 'load', 0), ('slack', 'load', 1))
    """

    penalty: float | None = None

    def __post_init__(self) -> None:
        ToPenalties(self.penalty)

    def _lower(self, model: Model) -> Model:
        model = ToOneHot()._lower(_as_products(model, lambda group: np.ones(len(group), bool)))
        # Penalties are pairs already, and pairs' own penalties need not count in their size.
        return ToPairs()._lower(ToBinary().apply(ToPenalties(self.penalty)._lower(model)))
