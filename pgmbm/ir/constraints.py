"""Linear constraints: one as a user states it, and all of a model's as a sparse matrix."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, positive, read_only
from pgmbm.ir.errors import BudgetError, InvalidValueError, one_of
from pgmbm.ir.factors import Factors
from pgmbm.ir.terms import as_scope, product_scopes, slot_of
from pgmbm.ir.units import Label, Units, as_label

#: The entries of all the tables that stand for a model's constraints.
MAX_TABLE_ENTRIES = 2**24


@dataclass(frozen=True)
class Constraint:
    """Limits on a weighted sum of discrete units.

    Parameters
    ----------
    terms : mapping or iterable
        {label: coefficient}, or labels that each count once. A spin adds -1 or 1, and a
        categorical unit enters as a `State`, which is 1 where it holds.
    at_least, at_most, equals : float, optional
        Either or both of the first two, or the last.
    penalty : float, optional
        Makes it soft: a sum that is d beyond its limits adds `penalty` * d ** `power` to the
        energy. Without it, such a state is forbidden.
    power : {1, 2}

    Examples
    --------
    >>> from pgmbm import Constraint, Model
    >>> one_hot = Constraint(["a", "b"], equals=1)
    >>> Model.from_terms({"a": 2}, constraints={"pick": one_hot}).energy([[1, 0], [1, 1]])
    array([-2., inf])
    """

    terms: Any
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None
    penalty: float | None = None
    power: int = 1

    def __post_init__(self) -> None:
        given = self.terms
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InvalidValueError(
                f"a constraint's terms are {{label: coefficient}} or a list of labels, "
                f"not {given!r}"
            )
        if isinstance(given, set | frozenset):
            given = as_scope(given)
        pairs = given.items() if hasattr(given, "items") else ((each, 1) for each in given)
        terms: Any = Counter()
        for member, value in pairs:
            terms[as_scope([member])[0]] += _finite(f"the coefficient of {member!r}", value)
        object.__setattr__(self, "terms", dict(terms))
        if (self.equals is None) == (self.at_least is None and self.at_most is None):
            raise InvalidValueError("a constraint takes at_least, at_most or both; or else equals")
        lower, upper = self._limits
        if lower > upper:
            raise InvalidValueError(f"no sum is at least {lower:g} and at most {upper:g}")
        if one_of("power", self.power, (1, 2)) == 2 and self.penalty is None:
            raise InvalidValueError("power has no effect on a hard constraint; give a penalty too")
        if self.penalty is not None:
            positive("a constraint's penalty", self.penalty)

    @property
    def _limits(self) -> tuple[float, float]:
        if self.equals is not None:
            return (_finite("equals", self.equals),) * 2
        return (
            -math.inf if self.at_least is None else _finite("at_least", self.at_least),
            math.inf if self.at_most is None else _finite("at_most", self.at_most),
        )


def _finite(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and abs(value) < 1e300):  # type: ignore[operator]
        raise InvalidValueError(f"{name} must be a finite number, not {repr(value)[:40]}")
    return float(value)


@dataclass(frozen=True, eq=False)
class Linear:
    """lower <= A x <= upper, where x holds the slots' values, and A is given entry by entry."""

    names: Sequence[Label]
    #: For each entry of A, ordered by row and then by slot.
    row: Array
    slot: Array
    coefficient: Array
    #: For each row. The penalty of a hard one is infinite.
    lower: Array
    upper: Array
    penalty: Array
    power: Array
    #: What rounding may put a sum off by. It outlasts the terms that evidence takes away.
    tolerance: Array

    def __post_init__(self) -> None:
        read_only(*self.columns.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Linear, (self.names, *self.columns.values())

    @classmethod
    def of(
        cls,
        names: Sequence[Label],
        entries: tuple[Any, Any, Any] = ((), (), ()),
        lower: Any = -np.inf,
        upper: Any = np.inf,
        penalty: Any = np.inf,
        power: Any = 1,
    ) -> Linear:
        """From (rows, slots, coefficients) in any order. A single value serves every row."""
        row, slot = (np.asarray(column, np.int64) for column in entries[:2])
        values = np.broadcast_to(np.asarray(entries[2], np.float64), row.shape)
        sizes = np.bincount(row, np.abs(values), len(names))
        by_row = (np.broadcast_to(x, len(names)).astype(float) for x in (lower, upper, penalty))
        powers = np.broadcast_to(power, len(names)).astype(np.int64)
        # The cap keeps sums of whole numbers exact, however large.
        tolerance = np.minimum(1e-12 * sizes, 0.25)
        nothing = row[:0], slot[:0], values[:0]
        return cls(names, *nothing, *by_row, powers, tolerance).with_entries(row, slot, values)  # type: ignore[call-arg]

    @classmethod
    def stated(cls, units: Units, constraints: Mapping[Any, Constraint]) -> Linear:
        row, slot, values = [], [], []
        for number, (name, each) in enumerate(constraints.items()):
            try:
                slot += [slot_of(units, member) for member in each.terms]
            except InvalidValueError as error:
                raise InvalidValueError(f"the constraint {name!r}: {error}") from None
            row += [number] * len(each.terms)
            values += each.terms.values()
        given = constraints.values()
        lower, upper = np.reshape([each._limits for each in given], (-1, 2)).T
        soft = [each.penalty or math.inf for each in given], [each.power for each in given]
        return cls.of(tuple(map(as_label, constraints)), (row, slot, values), lower, upper, *soft)

    def spelt_out(self, units: Units) -> dict[Label, Constraint]:
        """The inverse of `stated`."""
        members = [member for (member,) in product_scopes(units, self.slot[:, None])]
        found, values = {}, self.coefficient.tolist()
        for number, name in enumerate(self.names):
            own = slice(*self.starts[number : number + 2])
            lower, upper, penalty = (
                None if np.isinf(column[number]) else float(column[number])
                for column in (self.lower, self.upper, self.penalty)
            )
            limits: Any = (
                {"equals": lower} if lower == upper else {"at_least": lower, "at_most": upper}
            )
            terms, power = dict(zip(members[own], values[own], strict=True)), self.power[number]
            found[name] = Constraint(terms, **limits, penalty=penalty, power=int(power))
        return found

    @property
    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in COLUMNS}

    def __len__(self) -> int:
        return len(self.lower)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Linear)
            and tuple(self.names) == tuple(other.names)
            and all(
                np.array_equal(column, getattr(other, name))
                for name, column in self.columns.items()
                if name != "tolerance"
            )
        )

    @cached_property
    def starts(self) -> Array:
        """Where each row's entries begin, and where the last one's end."""
        return np.searchsorted(self.row, np.arange(len(self) + 1))

    @property
    def is_hard(self) -> Array:
        return self.penalty == np.inf

    def total(self, values: Array) -> Array:
        """Each row's sum of a value for each entry."""
        return np.bincount(self.row, values, len(self))

    def with_entries(self, row: Array, slot: Array, values: Array, shift: Any = 0.0) -> Linear:
        """The same rows over other entries, whose sums are lower by `shift`."""
        stride = slot.max(initial=0) + 1
        keys, place = np.unique(row * stride + slot, return_inverse=True)
        merged = np.bincount(place, values, len(keys)).astype(float)
        row, slot = np.divmod(keys[merged != 0], stride)
        limits = {"lower": self.lower - shift, "upper": self.upper - shift}
        return replace(self, row=row, slot=slot, coefficient=merged[merged != 0], **limits)

    def take(self, mask: Array) -> Linear:
        """The rows under this mask."""
        kept = mask[self.row]
        return Linear(
            tuple(self.names[number] for number in np.flatnonzero(mask).tolist()),
            (np.cumsum(mask) - 1)[self.row[kept]],
            self.slot[kept],
            self.coefficient[kept],
            *(getattr(self, name)[mask] for name in list(COLUMNS)[3:]),
        )

    def __add__(self, other: Linear) -> Linear:
        theirs = other.columns | {"row": other.row + len(self)}
        joined = (np.append(column, theirs[name]) for name, column in self.columns.items())
        return Linear((*self.names, *other.names), *joined)

    def matrix(self, n_slots: int) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.coefficient, self.slot, self.starts), (len(self), n_slots))

    def costs(self, sums: Array, rows: Any = slice(None)) -> Array:
        """(rows, n) sums -> what each adds to the energy."""
        beyond = np.maximum(self.lower[rows, None] - sums, sums - self.upper[rows, None])
        is_broken = beyond > self.tolerance[rows, None]
        amounts = np.where(is_broken, beyond, 1) ** self.power[rows, None]
        return np.where(is_broken, self.penalty[rows, None] * amounts, 0.0)

    def costs_at(self, slot_values: Array) -> Array:
        """(slots, n) values -> (rows, n) costs."""
        return self.costs(self.matrix(len(slot_values)) @ slot_values)

    def reach(self, units: Units) -> tuple[Array, Array]:
        """The least and the greatest sum that each row can have."""
        owner = units.slot_unit[self.slot]
        firsts = np.flatnonzero(np.diff(self.row * len(units) + owner, prepend=-1))
        # Unless all its states have a coefficient, a unit has one in which it adds this.
        rest = np.where(units.is_spin[owner[firsts]], -self.coefficient[firsts], 0.0)
        is_full = np.diff(firsts, append=len(owner)) == units.n_states[owner[firsts]]
        ends = []
        for extreme in (np.minimum, np.maximum):
            own = extreme.reduceat(self.coefficient, firsts)
            each = np.where(is_full, own, extreme(own, rest))
            ends.append(np.bincount(self.row[firsts], each, len(self)).astype(float))
        return ends[0], ends[1]

    def holds(self, units: Units) -> Array:
        """The mask of the units that are in some row."""
        return np.bincount(units.slot_unit[self.slot], minlength=len(units)) > 0

    def first_with(self, units: Units, unit: int) -> Label:
        return self.names[self.row[(units.slot_unit[self.slot] == unit).argmax()]]

    def moved(self, old: Units, new: Units, by: str) -> Linear:
        """The same constraints in a model of other units, where bits and spins may have traded."""
        if not len(self) or old is new:
            return self
        owner, place = old.slot_unit[self.slot], np.zeros(len(old), np.int64)
        for unit in np.unique(owner).tolist():
            label = old.label(unit)
            place[unit] = at = new.index(label) if label in new else -1
            if at < 0 or (new.n_states[at], new.width[at]) != (old.n_states[unit], old.width[unit]):
                raise InvalidValueError(
                    f"{by} cannot keep the constraint {self.first_with(old, unit)!r}, as it "
                    f"removes or changes the unit {label!r}"
                )
        scale = (1 - old.low[owner]) / (1 - new.low[place[owner]])
        slot = new.first_slot[place[owner]] + self.slot - old.first_slot[owner]
        shift = self.total(self.coefficient * (1 - scale))
        return self.with_entries(self.row, slot, self.coefficient * scale, shift)

    def table_bits(self, units: Units) -> Array:
        """For each row, the log2 of the entries of a table over its units."""
        owner = units.slot_unit[self.slot]
        is_first = np.diff(self.row * len(units) + owner, prepend=-1) != 0
        return self.total(is_first * np.log2(units.n_states[owner]))

    def tables(self, units: Units, remedy: str) -> list[Factors]:
        """A frozen log-table for each row."""
        bits = self.table_bits(units)
        widest = int(bits.argmax())
        if np.exp2(bits.clip(max=100)).sum() > MAX_TABLE_ENTRIES:
            raise BudgetError(
                f"this needs each constraint as a table, and {self.names[widest]!r} would "
                f"take 2^{bits.max():.0f} entries, where all may take {MAX_TABLE_ENTRIES:,}; "
                f"{remedy}"
            )
        found = []
        for number in range(len(self)):
            own = slice(*self.starts[number : number + 2])
            scope = np.unique(units.slot_unit[self.slot[own]])
            terms, sums = np.zeros(units.n_slots), np.zeros(())
            terms[self.slot[own]] = self.coefficient[own]
            for unit in scope.tolist():
                added = terms[units.slots(np.array([unit]))]
                levels = 1 if units.is_one_hot[unit] else np.array([units.low[unit], 1])
                sums = np.add.outer(sums, added * levels)
            table = 0.0 - self.costs(sums.reshape(1, -1), [number]).reshape(1, *sums.shape)
            found.append(Factors.of(scope[None], table, True))
        return found

    def require_possible(self, units: Units, error: type[Exception], why: str = "") -> None:
        least, most = self.reach(units)
        is_out = (least > self.upper + self.tolerance) | (most < self.lower - self.tolerance)
        for number in np.flatnonzero(is_out & self.is_hard)[:1].tolist():
            raise error(
                f"{why}the constraint {self.names[number]!r} cannot hold, as its terms fall short "
                f"of its limit or pass it in every state"
            )

    def verify(self, units: Units) -> None:
        if not len(self) and not len(self.row):
            return
        sizes = [len(column) for column in self.columns.values()]
        is_sound = (
            sizes == [len(self.row)] * 3 + [len(self.names)] * 5
            and ((self.slot >= 0) & (self.slot < units.n_slots)).all()
            and ((self.row >= 0) & (self.row < len(self))).all()
            and (np.diff(self.row * units.n_slots + self.slot) > 0).all()
            and np.isfinite([self.total(np.abs(self.coefficient)), self.tolerance]).all()
            and ((self.lower <= self.upper) & np.isin(self.power, (1, 2))).all()
            and (np.isfinite(self.lower) | np.isfinite(self.upper)).all()
            and ((self.penalty > -np.inf) & (self.tolerance >= 0)).all()
        )
        if not is_sound:
            raise InvalidValueError("the constraints' arrays do not fit each other or the units")
        for unit in np.flatnonzero(self.holds(units) & units.is_real)[:1].tolist():
            raise InvalidValueError(
                f"the constraint {self.first_with(units, unit)!r} holds the Gaussian unit "
                f"{units.label(unit)!r}; only discrete units can be constrained"
            )
        self.require_possible(units, InvalidValueError)


#: The arrays of `Linear`, in order.
COLUMNS: dict[str, type] = {
    "row": np.int64,
    "slot": np.int64,
    "coefficient": np.float64,
    "lower": np.float64,
    "upper": np.float64,
    "penalty": np.float64,
    "power": np.int64,
    "tolerance": np.float64,
}
NONE = Linear.of(())
