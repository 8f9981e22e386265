"""Between factor arrays and the dictionaries, keyed by labels, that people read and write."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.expressions import as_weights
from pgmbm.ir.factors import Factors
from pgmbm.ir.units import Label, State, Unit, Units, as_label

Scope: TypeAlias = tuple[Label | State, ...]


def as_scope(key: object) -> Scope:
    """A term's key as a tuple. A lone string, integer or `State` is a bias."""
    if isinstance(key, set | frozenset):
        key = sorted(key, key=repr)  # a set's own order changes from one process to the next
    return tuple(
        State(as_label(member.unit), member.state)
        if isinstance(member, State)
        else as_label(member)
        for member in (key if isinstance(key, tuple | list) else (key,))
    )


def collect_units(scopes: Iterable[Scope], given: Mapping[Label, Unit], default: Unit) -> Units:
    """The given units, then a `default` unit for every other label in order of appearance."""
    units = Units.listed(given)
    labels = (m.unit if isinstance(m, State) else m for scope in scopes for m in scope)
    missing = [label for label in dict.fromkeys(labels) if label not in units]
    if not missing:
        return units
    return Units.concatenate([units, Units.listed(dict.fromkeys(missing, default))])


def slot_of(units: Units, member: Label | State) -> int:
    index = units.index(member.unit if isinstance(member, State) else member)
    is_categorical = units.is_one_hot[index]
    if not isinstance(member, State):
        if is_categorical:
            raise InvalidValueError(
                f"{member!r} is categorical, so a term must name one of its states, "
                f"as in State({member!r}, 0)"
            )
        return int(units.first_slot[index])
    if not is_categorical:
        raise InvalidValueError(f"{member} names a state, but {member.unit!r} is not categorical")
    state = whole("a state", units.numbered(index, member.state), minimum=0)
    if state >= units.n_states[index]:
        raise InvalidValueError(
            f"{member.unit!r} has states 0 to {units.n_states[index] - 1}, not {member.state}"
        )
    return int(units.first_slot[index]) + state


def _member_at(units: Units, slot: int) -> Label | State:
    """The inverse of `slot_of`."""
    index = units.slot_unit[slot]
    if units.is_one_hot[index]:
        state, names = int(units.slot_state[slot]), units.names(index)
        return State(units.label(index), names[state] if names else state)
    return units.label(index)


def products_from(
    units: Units, terms: Iterable[tuple[Scope, Any]], frozen: set[frozenset[Label | State]]
) -> Iterator[Factors]:
    slots: dict[Label | State, int] = {}
    by_order = defaultdict(list)
    for scope, weight in terms:
        slots.update({member: slot_of(units, member) for member in scope if member not in slots})
        row = [slots[member] for member in scope]
        by_order[len(scope)].append((row, weight, bool(frozen) and frozenset(scope) in frozen))
    for entries in by_order.values():
        yield Factors.of(*zip(*entries, strict=True))


def tables_from(
    units: Units, tables: Iterable[tuple[Scope, Any]], frozen: set[frozenset[Label | State]]
) -> Iterator[Factors]:
    by_shape = defaultdict(list)
    for scope, table in tables:
        row, values = [units.index(label) for label in scope], as_weights(table)
        by_shape[len(row), values.shape].append((row, values, frozenset(scope) in frozen))
    for entries in by_shape.values():
        yield Factors.of(*zip(*entries, strict=True))


def product_scopes(units: Units, index: Array) -> list[Scope]:
    members = {slot: _member_at(units, slot) for slot in np.unique(index).tolist()}
    return [tuple(members[slot] for slot in row) for row in index.tolist()]


def table_scopes(units: Units, index: Array) -> list[Scope]:
    return [tuple(map(units.label, row)) for row in index.tolist()]
