"""Interactions by name: asking for them, and reading them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pgmbm.infer.interactions.changes import changes_about, expand
from pgmbm.infer.interactions.hubs import find_hubs
from pgmbm.infer.interactions.search import Search
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Label
from pgmbm.passes import ToProducts

_MAX_ORDER = 4
_ORDER_NAMES = {2: "pairs", 3: "triplets", 4: "quadruplets"}


@dataclass(frozen=True)
class Interaction:
    """What making these changes together adds to log p, beyond what their subsets add."""

    #: {label: (reference value, changed value)}
    changes: Mapping[Label, tuple[Any, Any]]
    coefficient: float

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(self.changes)

    def describe(self, arrow: str = "->") -> list[str]:
        """A phrase for each change."""
        return [
            f"{label}: {_shown(old)} {arrow} {_shown(new)}"
            for label, (old, new) in self.changes.items()
        ]


@dataclass(frozen=True)
class Interactions(Sequence[Interaction]):
    """The strongest pairs, then the strongest triplets, and so on. Each coefficient is exact."""

    terms: tuple[Interaction, ...]
    #: The value of every column outside a term.
    reference: Mapping[Label, Any]
    #: For each order, False if only candidates were searched, so that a stronger term may exist.
    complete: Mapping[int, bool]

    def of_order(self, order: int) -> list[Interaction]:
        return [term for term in self.terms if len(term.changes) == order]

    def heading(self, order: int) -> str:
        among = "all" if self.complete[order] else "candidates only; a stronger one may exist"
        return f"strongest {_ORDER_NAMES[order]} (searched {among})"

    def reference_line(self, most: int = 12) -> str:
        shown = {str(label): _shown(value) for label, value in self.reference.items()}
        if len(set(shown.values())) == 1:
            return f"every column at {next(iter(shown.values()))}"
        first = [f"{label} = {value}" for label, value in list(shown.items())[:most]]
        return ", ".join(first) + f" and {len(shown) - most:,} more" * (len(shown) > most)

    def __len__(self) -> int:
        return len(self.terms)

    def __getitem__(self, index: Any) -> Any:
        return self.terms[index]

    def __str__(self) -> str:
        lines = [f"reference: {self.reference_line()}"]
        for order in self.complete:
            terms = self.of_order(order)
            found = [f"{t.coefficient:+10.4g}  {', '.join(t.describe())}" for t in terms]
            lines += [self.heading(order), *(found or ["      none"])]
        return "\n".join(lines)


def interactions(
    query: Query,
    count: int,
    order: int,
    reference: Mapping[Any, Any] | None,
    every_state: bool = False,
) -> Interactions:
    count, order = whole("n", count), whole("order", order, minimum=2)
    if order > _MAX_ORDER:
        raise InvalidValueError(f"order must be at most {_MAX_ORDER}, not {order}")
    model, units = query.model, query.model.units
    changes = changes_about(model, reference)
    monomials = expand(ToProducts().apply(model) if model.table_groups else model, changes, order)
    hubs = find_hubs(model, monomials, len(changes))
    search = Search(query, changes, monomials, hubs, every_state=every_state)

    def named(change: int) -> tuple[Label, tuple[Any, Any]]:
        unit = changes.unit[change]
        old, new = changes.reference[unit], changes.value[change]
        return units.label(unit), (_value(model, unit, old), _value(model, unit, new))

    terms, complete = [], {}
    for size in range(2, order + 1):
        sets, coefficients, complete[size] = search.strongest(size, count)
        for members, coefficient in zip(sets.tolist(), coefficients.tolist(), strict=True):
            terms.append(Interaction(dict(map(named, members)), coefficient))
    values = {units.label(i): _value(model, i, changes.reference[i]) for i in units.observed}
    return Interactions(tuple(terms), values, complete)


def _value(model: Model, unit: int, value: float) -> Any:
    return float(value) if model.units.is_real[unit] else int(value)


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
