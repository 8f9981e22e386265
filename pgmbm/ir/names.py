"""Which column of a table belongs to which unit."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Units


def folded(name: str) -> str:
    """What two names share if they differ only in letter case and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def is_named(columns: Units) -> bool:
    """Whether any label is more than a position, as v[0], v[1], ... are."""
    return any(columns.groups[group].labels for group in np.unique(columns.group))


def remembering(units: Units, places: Sequence[int], header: Sequence[Any]) -> Units:
    """With each observed unit keeping the name of its column, which is at one of `places`."""
    groups = list(units.groups)
    for number in np.unique(units.group[units.observed]).tolist():
        members = np.flatnonzero(units.group[units.observed] == number).tolist()
        positions = units.position[units.observed[members]].tolist()
        names = {at: str(header[places[i]]) for at, i in zip(positions, members, strict=True)}
        size = units.position[units.group == number].max() + 1
        groups[number] = groups[number]._replace(columns=tuple(map(names.get, range(size))))
    return replace(units, groups=tuple(groups))


def remembered(columns: Units) -> list[str] | None:
    """What the training data called these units, if their labels do not say."""
    if all(columns.groups[group].columns is None for group in np.unique(columns.group)):
        return None
    own = (columns.groups[group].columns for group in columns.group.tolist())
    found = (names and names[at] for names, at in zip(own, columns.position.tolist(), strict=True))
    return [
        str(label if name is None else name)
        for name, label in zip(found, columns.labels, strict=True)
    ]


def finder(header: Sequence[Any], source: str = "the data") -> Callable[[Any], int | None]:
    """Gives the place of a name, or else of the only one that differs in case or spaces alone."""
    exact, loose = defaultdict(list), defaultdict(list)
    for place, text in enumerate(map(str, header)):
        exact[text].append(place)
        loose[folded(text)].append(place)

    def find(label: Any) -> int | None:
        same = exact.get(str(label), [])
        if len(same) > 1:  # the labels 1 and "1" differ only by their types
            same = [place for place in same if header[place] == label]
        if len(same) > 1:
            raise InvalidValueError(f"{source} has two columns named {label!r}; rename one")
        alike = same or loose.get(folded(str(label)), [])
        return alike[0] if len(alike) == 1 else None

    return find


def places_by_name(
    columns: Units, header: Sequence[Any], *, has_names: bool, source: str = "the data"
) -> list[int] | None:
    """Each unit's place in the header, or None if one side has no names and order must tell.

    `has_names` says whether the units' labels are names. A header of 0, 1, 2, ... need not be.
    """
    header, known = list(header), remembered(columns)
    texts = list(map(str, header))
    if texts == known:
        return list(range(len(texts)))
    find, absent = finder(header, source), None
    for wanted in filter(None, [known, columns.labels]):
        found = list(map(find, wanted))
        for i, at in enumerate(found):  # "a" must not stand for both "a" and "A"
            if at is not None and texts[at] != str(wanted[i]) and found.count(at) > 1:
                found[i] = None
        if None not in found:
            return [place for place in found if place is not None]
        are_names = (
            has_names if wanted is not known else set(known) != set(map(str, range(len(known))))
        )
        if absent is None and (are_names or set(found) != {None}):
            absent = wanted[found.index(None)]
    if absent is None or header == list(range(len(header))):
        return None
    raise InvalidValueError(
        f"{source} has no column named {absent!r}; it has {header[:12]}. "
        f"If its values are all unknown, add it and leave it empty"
    )
