"""The encoding of a whole table, which a model keeps in its notes."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import finder
from pgmbm.ir.errors import InvalidValueError, one_of, unknown, warn
from pgmbm.ir.model import Opaque
from pgmbm.ir.units import Group, Label, Units
from pgmbm.ir.views import Tabular
from pgmbm.tables.cells import Cells
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.guessing import (
    CODECS,
    DATES,
    UNCLEAR,
    forced,
    guess,
    remarks,
    require_clear_gaps,
)
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import Ordered
from pgmbm.tables.encoding.relations import Relation, found_in, has_numbers, numbers_in
from pgmbm.tables.encoding.resolution import refined

#: The reasons for leaving a column out that are no guesses.
IGNORED, GROUPS, WEIGHTS = "ignored on request", "it groups the rows", "it weighs the rows"


@dataclass(frozen=True)
class Encoding(Tabular, Opaque):
    """How the columns of a table become visible units. `print` it to see what was decided.

    Attributes
    ----------
    types : dict
        {name: type} of every column, with "ignore" for one that is left out.
    left_out : mapping
        {name: the reason} of the columns that have no unit.

    Examples
    --------
    >>> import pgmbm
    >>> table = {"smoker": ["yes", "no", "no"], "ward": ["A", "B", "A"]}
    >>> encoding = pgmbm.from_columns(table, types={"ward": "ignore"}).encoding
    >>> encoding.types
    {'smoker': 'binary', 'ward': 'ignore'}
    >>> encoding.left_out
    {'ward': 'ignored on request'}
    """

    #: Of the modelled columns, in the table's order. A codec's name is its unit's label.
    codecs: tuple[Codec, ...]
    #: Of all the table's columns. Without a header they are v[0], v[1], ...
    names: tuple[str, ...]
    has_header: bool
    #: {name: why}
    left_out: Mapping[str, str]
    #: The rows that it was made from, which set the price of a label that they lacked.
    n_rows: int
    #: The spellings of a missing value, if they are not the usual ones.
    na: tuple[str, ...] | None = None
    #: {name: what was assumed about it}
    remarks: Mapping[str, str] = field(default_factory=dict)
    relations: tuple[Relation, ...] = ()

    def __post_init__(self) -> None:
        texts = [*self.names, *self.left_out.values(), *self.remarks.values(), *(self.na or ())]
        if not all(isinstance(text, str) for text in texts):
            raise InvalidValueError("the encoding holds a name that is no text")
        listed = [codec.name for codec in self.codecs] + list(self.left_out)
        if len(set(listed)) < len(listed) or sorted(listed) != sorted(self.names):
            raise InvalidValueError("the encoding does not describe each of its columns once")
        for name in (name for relation in self.relations for name in relation.names):
            if name not in self or not has_numbers(self[name]):
                raise InvalidValueError(f"a relation of the encoding needs numbers in {name!r}")
        if type(self.n_rows) is not int or self.n_rows < 1:
            raise InvalidValueError(f"the encoding was made from {self.n_rows!r} rows")

    @cached_property
    def _by_name(self) -> dict[Label, Codec]:
        return {codec.name: codec for codec in self.codecs}

    def __contains__(self, label: object) -> bool:
        return label in self._by_name

    def __getitem__(self, label: Label) -> Codec:
        """The codec of a modelled column, whatever the name's case and stray spaces."""
        if label in self._by_name:
            return self._by_name[label]
        name = _matching(str(label), self.names)
        if name in self.left_out:
            raise InvalidValueError(f"the model leaves out {name!r} ({self.left_out[name]})")
        return self._by_name[name]

    @property
    def types(self) -> dict[str, str]:
        """{name: type} of every column. As a spec's `data.types`, it gives these codecs again."""
        return {name: self[name].type if name in self else "ignore" for name in self.names}

    def units(self, group: str = "v") -> Units:
        listed = Units.listed({codec.name: codec.unit() for codec in self.codecs})
        return replace(listed, groups=(Group(group, listed.labels),))

    def codecs_of(self, units: Units) -> list[Codec]:
        """One for each observed unit. Passes may have removed some, or turned bits to spins."""
        found = []
        for index in units.observed.tolist():
            codec = self._by_name.get(label := units.label(index))
            if codec is None or codec.unit().n_states != units.n_states[index]:
                raise InvalidValueError(f"the unit {label!r} is not as the model's encoding has it")
            found.append(codec)
        return found

    def related(self, units: Units) -> tuple[list[Relation], dict[str, Codec]]:
        """The relations whose columns are all among these units, and those columns' codecs."""
        kept = [each for each in self.relations if all(name in units for name in each.names)]
        return kept, {name: self[name] for each in kept for name in each.names}

    def verify(self, units: Units) -> None:
        self.codecs_of(units)

    def state_names(self, label: Label) -> list[Any] | None:
        return self[label].headings() if label in self else None

    def levels(self, label: Label) -> Array | None:
        return self[label].levels() if label in self else None

    def to_data(self) -> dict[str, Any]:
        """A checkpoint knows its model by this, so a later field is left out while it is empty."""
        return {key: part for key, part in asdict(self).items() if part or key != "relations"}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Encoding":
        codecs = (CODECS[one_of("column type", c["type"], CODECS)](**c) for c in data["codecs"])
        return cls(
            tuple(codecs),
            tuple(data["names"]),
            bool(data["has_header"]),
            dict(data["left_out"]),
            data["n_rows"],
            None if data["na"] is None else tuple(data["na"]),
            dict(data["remarks"]),
            tuple(Relation(**each) for each in data.get("relations", ())),
        )

    def described(self) -> Iterator[tuple[str, str, str]]:
        """Each column's name, its type or "left out", and the details."""
        for name in self.names:
            if name in self.left_out:
                yield name, "left out", self.left_out[name]
            else:
                kept = (str(each) for each in self.relations if each.name == name)
                details = filter(None, [self[name].summary(), *kept, self.remarks.get(name)])
                yield name, self[name].type, "; ".join(details)

    def _records(self) -> Any:
        return [dict(zip(("column", "type", "details"), r, strict=True)) for r in self.described()]

    def __str__(self) -> str:
        rows = list(self.described())
        width = max(len(name) for name, _, _ in rows)
        return "\n".join(f"{name:{width}}  {type:11}  {details}" for name, type, details in rows)

    def __repr__(self) -> str:
        return f"<Encoding of {len(self.codecs):,} columns, with {len(self.left_out):,} left out>"


def names_of(cells: Cells) -> list[str]:
    return list(cells.names or (f"v[{i}]" for i in range(cells.shape[1])))


def position_of(name: object, cells: Cells) -> int:
    """Of a column that the user named."""
    found = cells.find(str(name))
    return names_of(cells).index(_matching(str(name), names_of(cells))) if found is None else found


def _matching(name: str, names: Any) -> str:
    """Without a header, a column is also known by its position."""
    find = finder(names)
    if (place := find(name)) is None and (place := find(f"v[{name}]")) is None:
        raise InvalidValueError(unknown("column", name, names[:10_000]))
    return names[place]


def infer_encoding(
    cells: Cells,
    types: Mapping[Any, str] | None = None,
    na: Any = None,
    set_aside: Mapping[str, str] | None = None,
) -> Encoding:
    """Guess the type of each column that `types` does not give.

    `na` is only noted, for later data: `cells` must have been read with it. `set_aside` maps the
    columns that have another use to that use; they are left out unless `types` names them.
    """
    if len(cells) == 0:
        raise InvalidValueError("the data has no rows")
    names = names_of(cells)
    chosen = {
        position_of(name, cells): one_of("column type", type, [*CODECS, "ignore"])
        for name, type in (types or {}).items()
    }
    uses = {position_of(name, cells): use for name, use in (set_aside or {}).items()}

    def decide(position: int, name: str, column: Column) -> Codec | str:
        type = chosen.get(position)
        if type == "ignore" or (type is None and position in uses):
            return uses.get(position, IGNORED)
        if type is None:
            return guess(name, column, is_text=cells.matrix is None)
        return forced(name, type, column)

    codecs, left_out, noted, always_one = list[Codec](), {}, {}, []
    for position, (name, column) in enumerate(zip(names, cells.columns(), strict=True)):
        codec = decide(position, name, column)
        if isinstance(codec, str):
            left_out[name] = codec
            continue
        if found := remarks(codec, column):
            noted[name] = "; ".join(found)
        if position not in chosen and _is_bit(codec) and not (column.numbers() == 0).any():
            always_one.append(len(codecs))
        codecs.append(codec)
    if cells.matrix is None:
        columns = list(cells.columns())
        require_clear_gaps(columns, [c for c in columns if names[c.position] not in left_out])
    if not codecs and (dates := {name: "date" for name, why in left_out.items() if why == DATES}):
        return infer_encoding(cells, {**(types or {}), **dates}, na, set_aside)
    if not codecs:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in list(left_out.items())[:5])
        raise InvalidValueError(f"no column is left to model ({reasons}); give `types` (--type)")
    if any(c.type == "spin" for c in codecs) and sum(map(_is_bit, codecs)) == len(always_one):
        for i in always_one:  # among spins, a column of ones is a spin
            codecs[i] = Labels(codecs[i].name, "spin", (-1, 1))
    places = {name: position for position, name in enumerate(names)}
    codecs = refined(codecs, lambda codec: cells.column(places[codec.name]))
    spellings = None if na is None else tuple(map(str, na))
    has_header = cells.names is not None
    related = {c.name: c for c in codecs if has_numbers(c)}
    relations: tuple[Relation, ...] = ()
    if any(isinstance(codec, Ordered) for codec in codecs):
        numbers = {n: numbers_in(c, cells.column(places[n])) for n, c in related.items()}
        relations = found_in(related, numbers)
    return Encoding(
        tuple(codecs), tuple(names), has_header, left_out, len(cells), spellings, noted, relations
    )


def warn_of_guesses(encoding: Encoding) -> None:
    """Name the columns that were left out unasked, and dates that can be read in two ways."""
    for name, remark in encoding.remarks.items():
        if remark.endswith(UNCLEAR):
            warn(f"column {name!r}: {remark}")
    asked = (IGNORED, GROUPS, WEIGHTS)
    if guessed := [f"{n!r} ({why})" for n, why in encoding.left_out.items() if why not in asked]:
        warn(
            f"left out {', '.join(guessed[:20])}{', ...' * (len(guessed) > 20)}; to overrule or "
            f"confirm that, give a column a type, or ignore, in `types` (--type)"
        )


def _is_bit(codec: Codec) -> bool:
    return isinstance(codec, Labels) and codec.labels == (0, 1)
