"""A model while it loses units, and the way back from states of the result to the original's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator
from pgmbm.ir.condition import kept_notes
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.expressions import as_weights
from pgmbm.ir.factors import Factors, canonical
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Units

#: Fills in some removed units of (units, rows) values, from the units that outlasted them.
Step: TypeAlias = Callable[[Array, np.random.Generator], None]


class NotDecimatableError(InvalidValueError):
    """Removing a unit would leave something that the IR, or the chosen mode, cannot express."""


@dataclass(frozen=True, eq=False, repr=False)
class Rewrite:
    """A decimated model, and the way back from its states to the original's.

    Attributes
    ----------
    model : Model
        The model over the units that remain.
    """

    model: Model
    _units: Units
    _is_kept: Array
    #: In order of removal. None if they hold symbols.
    _steps: tuple[Step, ...] | None

    def __repr__(self) -> str:
        return f"<Rewrite: {len(self._units):,} units to {self.model.n_units:,}>"

    def lift(self, states: Any, rng: Seed = None) -> Array:
        """Fill in the removed units.

        Summed units are drawn from their exact conditional. Maximised ones take any best state.

        Parameters
        ----------
        states : array_like of shape (rows, model.n_units) or (model.n_units,)
            States of the decimated model.
        rng : int or numpy.random.Generator, optional
            The source of randomness.

        Returns
        -------
        ndarray of shape (rows, original units) or (original units,)

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> chain = Model.from_terms({("a", "b"): 1.0, ("b", "c"): 1.0}, unit_type="spin")
        >>> passes.Decimate("b", maximize=True).rewrite(chain).lift([-1, -1]).tolist()
        [-1, -1, -1]
        """
        if self._steps is None:
            raise InvalidValueError("lifting needs numbers; substitute symbols before decimating")
        rows, is_single = full_states(self.model.units, states)
        values: Array = np.zeros((len(self._units), len(rows)), _narrowest_type(self._units))
        values[self._is_kept] = rows.astype(values.dtype).T
        source = generator(rng)
        for step in reversed(self._steps):
            step(values, source)
        lifted = user_states(self._units, np.ascontiguousarray(values.T))
        return lifted[0] if is_single else lifted


def _narrowest_type(units: Units) -> type:
    if units.is_real.any():
        return np.float64
    return np.int8 if units.n_states.max(initial=0) < 128 else np.int32


class Reduction:
    """The factors of a model, under its original indices, as rounds take some and add others."""

    def __init__(self, model: Model) -> None:
        self.original = model
        self.units = model.units
        self.products = list(model.products.values())
        self.tables = list(model.table_groups)
        self.offset = model.offset
        self.is_kept = np.ones(model.n_units, bool)
        self.steps: list[Step] = []

    def scopes(self) -> Iterator[Array]:
        """The (n, order) units of each group of products, then of tables."""
        yield from (self.units.slot_unit[group.index] for group in self.products)
        yield from (group.index for group in self.tables)

    def take(self, mask: Array) -> tuple[list[Factors], list[Factors]]:
        """Take out the products and the tables that hold a unit under this mask."""
        products, self.products = _split(self.products, mask[self.units.slot_unit])
        tables, self.tables = _split(self.tables, mask)
        return products, tables

    def remove(self, removed: Array) -> tuple[list[Factors], list[Factors]]:
        """Remove these units, and return their products and tables, each scope once."""
        mask = np.zeros(len(self.units), bool)
        mask[removed] = True
        self.is_kept[removed] = False
        _, products, tables = canonical(self.units, *self.take(mask))
        return list(products.values()), list(tables)

    def add(self, products: Iterable[Factors] = (), tables: Iterable[Factors] = ()) -> None:
        """Factors of equal scope are not added up until they are next needed."""
        self.products = self._joined([*self.products, *products])
        self.tables = self._joined([*self.tables, *tables])

    def merge(self) -> None:
        constant, products, tables = canonical(self.units, self.products, self.tables)
        self.products, self.tables = list(products.values()), list(tables)
        self.offset += constant

    def _joined(self, groups: list[Factors]) -> list[Factors]:
        alike = defaultdict(list)
        for group in filter(len, groups):
            if group.order:
                alike[group.order, group.weights.shape[1:]].append(group)
            else:
                self.offset += group.weights.sum()
        return [Factors.concatenate(parts) for parts in alike.values()]

    def finish(self, *, can_lift: bool = True, **notes: Any) -> Rewrite:
        """The model over the units that are left, with these changes to its notes."""
        new_unit = np.cumsum(self.is_kept) - 1
        new_slot = np.cumsum(self.is_kept[self.units.slot_unit]) - 1
        kept = self.units.take(self.is_kept)
        model = assemble(
            kept,
            [Factors(new_slot[g.index], as_weights(g.weights), g.frozen) for g in self.products],
            [Factors(new_unit[g.index], as_weights(g.weights), g.frozen) for g in self.tables],
            self.offset,
            replace(kept_notes(self.original, self.is_kept), **notes),
            self.original.linear.moved(self.units, kept, "decimation"),
        )
        return Rewrite(model, self.units, self.is_kept, tuple(self.steps) if can_lift else None)


def _split(groups: list[Factors], mask: Array) -> tuple[list[Factors], list[Factors]]:
    inside, outside = [], []
    for group in groups:
        hit = mask[group.index.T].any(axis=0)
        if hit.all():
            inside.append(group)
        elif not hit.any():
            outside.append(group)
        else:
            inside.append(group.take(np.flatnonzero(hit)))
            outside.append(group.take(np.flatnonzero(~hit)))
    return inside, outside
