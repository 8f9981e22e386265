"""Units, held as arrays. Labels are only spelled out when someone asks for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array, positive, read_only, whole
from pgmbm.ir.errors import InvalidValueError, one_of, unknown
from pgmbm.ir.indexing import runs
from pgmbm.ir.unit_types import Binary, Categorical, Gaussian, Spin, UnitType

Label: TypeAlias = str | int | tuple[Any, ...]
#: A label, a group's name, a role, or a list of those.
Selection: TypeAlias = Label | Sequence[Label]


#: Every type of unit, by its code. A new type needs a line here and nowhere else.
UNIT_TYPES: dict[int, UnitType] = {
    Binary.code: Binary(),
    Spin.code: Spin(),
    Gaussian.code: Gaussian(),
    Categorical.code: Categorical(),
}


def types_by_name() -> dict[str, UnitType]:
    return {each.name: each for each in UNIT_TYPES.values()}


def type_named(name: str) -> UnitType:
    for each in UNIT_TYPES.values():
        if isinstance(name, str) and each.name == name:
            return each
    known = types_by_name()
    return known[one_of("unit type", name, known)]


class Role(IntEnum):
    VISIBLE = 0
    HIDDEN = 1
    INPUT = 2


ROLES = {role.name.lower(): role for role in Role}


@dataclass(frozen=True)
class Unit:
    """The description of a unit.

    Parameters
    ----------
    type : {"binary", "spin", "gaussian", "categorical"}
        Its values are 0 and 1; -1 and 1; any real number; or 0 to `states` - 1.
    role : {"visible", "hidden", "input"}
        Data gives visible units and inputs. Inputs are conditioned on, and never modelled.
    states : int, optional
        The number of states, which a categorical unit needs and no other takes.
    sigma : float
        A Gaussian unit's standard deviation, given all other units.
    names : sequence of str, optional
        What a categorical unit's states are called. They give the number of `states` too.

    Examples
    --------
    >>> from pgmbm import Model, Unit
    >>> Model.from_terms({("v", "h"): 1.0}, units={"h": Unit("spin", "hidden")}).hidden_labels
    ('h',)
    """

    type: str = "binary"
    role: str = "visible"
    states: int | None = None
    sigma: float = 1.0
    names: Sequence[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        parameters = type_named(self.type).parameters
        one_of("role", self.role, ROLES)
        if isinstance(self.states, list | tuple):
            raise InvalidValueError(f"states is their number; write names={self.states!r}")
        if self.names is not None:
            if "states" not in parameters:
                raise InvalidValueError(f"only categorical units take names, not {self.type} ones")
            object.__setattr__(self, "names", checked_names(self.names, self.states))
            object.__setattr__(self, "states", len(self.names))
        if "states" in parameters:
            whole(f"a {self.type} unit's number of states", self.states)
        is_given = {"states": self.states is not None, "sigma": positive("sigma", self.sigma) != 1}
        for name in is_given:
            if is_given[name] and name not in parameters:
                takers = " and ".join(t.name for t in UNIT_TYPES.values() if name in t.parameters)
                raise InvalidValueError(f"only {takers} units take {name}, not {self.type} ones")

    @property
    def n_states(self) -> int:
        """0 for a Gaussian unit."""
        return self.states or type_named(self.type).n_states or 0


def checked_names(given: Any, count: int | None) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | set) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidValueError(f"the names of states are a list of strings, not {given!r}")
    if len(set(names)) < len(names):
        raise InvalidValueError(f"two states are named {max(names, key=names.count)!r}")
    if count not in (None, len(names)):
        raise InvalidValueError(f"{count} states were given {len(names)} names")
    return tuple(map(str, names))


@dataclass(frozen=True)
class State:
    """In a term, the indicator that a categorical unit is in one state.

    Parameters
    ----------
    unit : label
        The categorical unit.
    state : int or str
        Its number from 0, or its name.

    Examples
    --------
    >>> from pgmbm import Model, State, Unit
    >>> die = Model.from_terms({State("d", 5): 1.5}, units={"d": Unit("categorical", states=6)})
    >>> die.energy([[5], [0]])
    array([-1.5,  0. ])
    """

    unit: Label
    state: int | str


class Group(NamedTuple):
    """A named run of units. Without `labels` they are called name[0], name[1], ..."""

    name: str
    labels: Sequence[Label] | None = None
    #: What the data called each of them, where the labels are only positions.
    columns: Sequence[str | None] | None = None
    #: For each of them, the names of its states, if any has those.
    names: Sequence[Sequence[str] | None] | None = None


class Batch(NamedTuple):
    """Units that share a type and a number of slots. `slots` is (units, slots each)."""

    type: UnitType
    units: Array
    slots: Array


def as_label(label: object) -> Label:
    """Normalise a label, so that numpy scalars and JSON's lists name the same unit."""
    if isinstance(label, str):
        return str(label)
    if isinstance(label, Integral):
        return int(label)
    if isinstance(label, tuple | list):
        return tuple(as_label(part) for part in label)
    raise InvalidValueError(f"a label is a string, an integer or a tuple of those, not {label!r}")


@dataclass(frozen=True, eq=False, repr=False)
class Units(Mapping[Label, Unit]):
    """All units of a model, in order: a mapping from label to `Unit`, stored by column."""

    kind: Array  # the `code` of each one's type
    role: Array
    n_states: Array
    sigma: Array
    group: Array  # an index into `groups`
    position: Array  # within that group
    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        read_only(self.kind, self.role, self.n_states, self.sigma, self.group, self.position)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, so that a copy is read-only too and carries no caches."""
        return Units, tuple(getattr(self, column.name) for column in fields(self))

    @classmethod
    def uniform(cls, group: Group, unit: Unit, size: int) -> Units:
        """`size` units that are all like `unit`."""
        return cls(
            np.full(size, type_named(unit.type).code, np.uint8),
            np.full(size, ROLES[unit.role], np.uint8),
            np.full(size, unit.n_states, np.int64),
            np.full(size, unit.sigma, np.float64),
            np.zeros(size, np.int64),
            np.arange(size),
            (group._replace(names=(unit.names,) * size) if unit.names else group,),
        )

    @classmethod
    def listed(cls, units: Mapping[Label, Unit]) -> Units:
        if isinstance(units, Units):
            return units
        for label, unit in units.items():
            if not isinstance(unit, Unit):
                raise InvalidValueError(f"unit {label!r} must be described by a Unit, not {unit!r}")
        described = list(units.values())
        names = tuple(unit.names for unit in described)
        return cls(
            np.array([type_named(unit.type).code for unit in described], np.uint8),
            np.array([ROLES[unit.role] for unit in described], np.uint8),
            np.array([unit.n_states for unit in described], np.int64),
            np.array([unit.sigma for unit in described], np.float64),
            np.zeros(len(described), np.int64),
            np.arange(len(described)),
            (Group("", tuple(map(as_label, units)), names=names if any(names) else None),),
        )

    @classmethod
    def concatenate(cls, parts: Iterable[Units]) -> Units:
        parts = list(parts) or [cls.listed({})]
        shifts = np.cumsum([0] + [len(part.groups) for part in parts[:-1]])
        return cls(
            np.concatenate([part.kind for part in parts]),
            np.concatenate([part.role for part in parts]),
            np.concatenate([part.n_states for part in parts]),
            np.concatenate([part.sigma for part in parts]),
            np.concatenate([part.group + by for part, by in zip(parts, shifts, strict=True)]),
            np.concatenate([part.position for part in parts]),
            tuple(group for part in parts for group in part.groups),
        )

    def take(self, index: Array) -> Units:
        """The units at these indices, or under this mask."""
        columns = (self.kind, self.role, self.n_states, self.sigma, self.group, self.position)
        kind, role, n_states, sigma, group, position = (column[index] for column in columns)
        return Units(kind, role, n_states, sigma, group, position, self.groups)

    def with_columns(self, **columns: Array) -> Units:
        return replace(self, **columns)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.kind)

    def __iter__(self) -> Iterator[Label]:
        return iter(self.labels)

    def __getitem__(self, label: Label) -> Unit:
        return self.describe(self._indices[label])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Units):
            return super().__eq__(other)

        def agree(*names: str) -> bool:
            return all(np.array_equal(getattr(self, n), getattr(other, n)) for n in names)

        return agree("kind", "role", "n_states", "sigma") and (
            (self.groups == other.groups and agree("group", "position"))
            or (self.labels == other.labels and self.named == other.named)
        )

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 10 else f"<{len(self):,} units>"

    def type_of(self, index: int) -> UnitType:
        return UNIT_TYPES[self.kind[index]]

    def describe(self, index: int) -> Unit:
        own = self.type_of(index)
        states = int(self.n_states[index]) if own.is_one_hot else None
        role = Role(self.role[index]).name.lower()
        return Unit(own.name, role, states, float(self.sigma[index]), self.names(index))

    def names(self, index: int) -> Sequence[str] | None:
        """Those of a unit's states."""
        names = self.groups[self.group[index]].names
        return None if names is None else names[self.position[index]]

    @cached_property
    def named(self) -> dict[int, Sequence[str]]:
        """{unit: the names of its states}, for the units that have those."""
        groups = [number for number, group in enumerate(self.groups) if group.names]
        members = np.flatnonzero(np.isin(self.group, groups)).tolist()
        return {index: names for index in members if (names := self.names(index))}

    def numbered(self, index: int, state: Any) -> Any:
        """The number of a unit's state, if this is its name. Anything else is left as it is."""
        if isinstance(state, str) and (names := self.names(index)):
            return names.index(one_of(f"state of {self.label(index)!r}:", state, names))
        return state

    @cached_property
    def types(self) -> tuple[UnitType, ...]:
        """The types that occur, each once."""
        return tuple(each for each in UNIT_TYPES.values() if self.is_of(each).any())

    def is_of(self, unit_type: UnitType) -> Array:
        """The mask of the units of this type."""
        return self.kind == int(unit_type.code)

    def _where(self, holds: Callable[[UnitType], bool]) -> Array:
        """The mask of the units whose type answers yes."""
        mask = np.zeros(len(self), bool)
        for each in filter(holds, UNIT_TYPES.values()):
            mask |= self.is_of(each)
        read_only(mask)
        return mask

    @cached_property
    def is_real(self) -> Array:
        return self._where(lambda each: each.is_real)

    @cached_property
    def is_one_hot(self) -> Array:
        return self._where(lambda each: each.is_one_hot)

    @cached_property
    def is_two_state(self) -> Array:
        return self._where(lambda each: each.is_two_state)

    @cached_property
    def is_bit(self) -> Array:
        """0 or 1 in one slot, so that x x = x."""
        return self._where(lambda each: each.is_two_state and each.low == 0)

    @cached_property
    def is_spin(self) -> Array:
        """-1 or 1, so that s s = 1."""
        return self._where(lambda each: each.is_two_state and each.low == -1)

    @cached_property
    def low(self) -> Array:
        """Each unit's value in its first state; 0 if it is continuous."""
        low = -self.is_spin.astype(np.int64)
        read_only(low)
        return low

    def label(self, index: int) -> Label:
        name, labels, *_ = self.groups[self.group[index]]
        position = int(self.position[index])
        return f"{name}[{position}]" if labels is None else labels[position]

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        return tuple(map(self.label, range(len(self))))

    @cached_property
    def _indices(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def index(self, label: object) -> int:
        try:
            return self._indices[as_label(label)]
        except KeyError:
            raise InvalidValueError(unknown("unit", label, self.labels[:10_000])) from None

    def select(self, selection: Selection) -> Array:
        """Indices of the selected units, in the order named and each once.

        A name is looked up as a group, then as a label, then as a role.
        """
        if isinstance(selection, str):
            named = [i for i, group in enumerate(self.groups) if group.name == selection != ""]
            if named:
                return np.flatnonzero(np.isin(self.group, named))
            # Only a listed label can hide a role, so the others need not be spelt out.
            listed = (group.labels for group in self.groups if group.labels is not None)
            may_be_label = selection not in ROLES or any(selection in each for each in listed)
            if may_be_label and selection in self._indices:
                return np.array([self._indices[selection]])
            if selection in ROLES:
                return np.flatnonzero(self.role == ROLES[selection])
            names = [group.name for group in self.groups if group.name]
            valid = [*names, *ROLES, *self.labels[:10_000]]
            raise InvalidValueError(unknown("unit or group", selection, valid))
        if not isinstance(selection, Iterable) or (
            isinstance(selection, tuple) and as_label(selection) in self._indices
        ):
            return np.array([self.index(selection)])
        of_many = {*ROLES, *(group.name for group in self.groups)}
        found: list[int] = []
        for part in selection:
            name = part if type(part) in (str, int) else as_label(part)
            if name not in of_many and name in self._indices:
                found.append(self._indices[name])
            else:
                found += self.select(name).tolist()
        chosen = np.array(found, np.int64)
        return chosen[np.sort(np.unique(chosen, return_index=True)[1])]

    @cached_property
    def hidden(self) -> Array:
        return np.flatnonzero(self.role == Role.HIDDEN)

    @cached_property
    def inputs(self) -> Array:
        return np.flatnonzero(self.role == Role.INPUT)

    @cached_property
    def observed(self) -> Array:
        """Inputs and visibles: the columns of data."""
        return np.flatnonzero(self.role != Role.HIDDEN)

    @cached_property
    def gaussians(self) -> Array:
        """Modelled Gaussians: those with a quadratic term in the energy, so not the inputs."""
        return np.flatnonzero(self.is_real & (self.role != Role.INPUT))

    @cached_property
    def width(self) -> Array:
        """Slots of each unit. Without categorical units, slot and unit indices coincide."""
        return np.where(self.is_one_hot, self.n_states, 1)

    @cached_property
    def first_slot(self) -> Array:
        return np.cumsum(self.width) - self.width

    @cached_property
    def slot_unit(self) -> Array:
        return np.repeat(np.arange(len(self)), self.width)

    @cached_property
    def slot_state(self) -> Array:
        """The state of its unit in which each slot is 1. A real unit's slot counts as state 1."""
        within = np.arange(self.n_slots) - self.first_slot[self.slot_unit]
        return np.where(self.is_one_hot[self.slot_unit], within, 1)

    @property
    def n_slots(self) -> int:
        return len(self.slot_unit)

    def slots(self, units: Array) -> Array:
        """All slots of these units, in their order."""
        return runs(self.first_slot[units], self.width[units])

    def owners(self, slots: Array) -> Array:
        """The unit of each slot. It may be `slots` itself."""
        return slots if self.n_slots == len(self) else self.slot_unit[slots]

    def batches(self, units: Array) -> Iterator[Batch]:
        """Split units into batches that one call of a `UnitType` method can serve."""
        key = self.width[units] * 256 + self.kind[units]
        for value in np.unique(key).tolist():
            width, kind = divmod(value, 256)
            members = units[key == value]
            slots = self.first_slot[members, None] + np.arange(width)
            yield Batch(UNIT_TYPES[kind], members, slots)

    def slot_values(self, states: Array) -> Array:
        """(rows, units) values -> (rows, slots) float64."""
        values = np.asarray(states, np.float64)[:, self.slot_unit]
        indicators = np.flatnonzero(self.is_one_hot[self.slot_unit])
        values[:, indicators] = values[:, indicators] == self.slot_state[indicators]
        return values

    def slot_means(self, shares: Array) -> Array:
        """(states of all units, n) probabilities -> (slots, n) means. Real units' are 0."""
        owner, means = self.slot_unit, np.zeros((self.n_slots, shares.shape[1]))
        state = np.where(self.is_one_hot[owner], np.arange(len(owner)) - self.first_slot[owner], 1)
        place, is_discrete = (
            (np.cumsum(self.n_states) - self.n_states)[owner] + state,
            ~self.is_real[owner],
        )
        means[is_discrete] = shares[place[is_discrete]]
        return np.where(self.is_spin[owner, None], 2 * means - 1, means)

    def slot_variances(self, means: Array) -> Array:
        """(slots,) variances that these means imply. Those of real units' slots mean nothing."""
        return np.where(self.is_spin[self.slot_unit], 1, means) - means**2

    def values_from_slots(self, slot_values: Array) -> Array:
        """The inverse of `slot_values`."""
        if not self.is_one_hot.any():
            return slot_values
        return np.add.reduceat(slot_values * self.slot_state, self.first_slot, axis=1)

    def state_numbers(self, states: Array) -> Array:
        """(..., units) values -> positions along a table's axes. Spin -1 is 0, as are Gaussians."""
        return np.where(self.is_real, 0, np.maximum(states, 0)).astype(np.int64)

    def values_from_numbers(self, numbers: Array) -> Array:
        """The inverse of `state_numbers`, for discrete units."""
        return np.where(self.is_spin, 2 * numbers.astype(np.int64) - 1, numbers)


def slot_choices(units: Units, scopes: Array) -> tuple[Array, Array]:
    """Each choice of one slot from every unit of a row of `scopes`, and the row it came from."""
    index, source = scopes, np.arange(len(scopes))
    for column in range(scopes.shape[1]):
        members = index[:, column]
        widths = units.width[members]
        index, source = np.repeat(index, widths, axis=0), np.repeat(source, widths)
        index[:, column] = units.slots(members)
    return index, source
