"""A hidden unit that says which of a few recurring values some Gaussian units take."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.rows import chunks
from pgmbm.ir.units import Role, Selection, Unit, Units
from pgmbm.passes.base import Pass

MAX_VALUES = 4096


@dataclass(frozen=True)
class Codebook(Pass):
    """Add a hidden categorical unit, with a state for each value that `units` take in the data.

    In state k, those units are normal about the k-th value, with their own sigmas. That part is
    frozen. Join the new unit to the rest of the model, and training learns which value to expect.

    Parameters
    ----------
    units : selection
        Visible Gaussian units that have no weights yet, such as a latitude and a longitude.
    name : str
        The label of the new unit.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model = Model.from_terms({"x": 0}, unit_type="gaussian")
    >>> passes.Codebook("x").apply(model, data=[[-5], [5], [5]]).units["code"].states
    2
    """

    units: Selection = "visible"
    name: str = "code"

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        old, coded = model.units, self._coded(model)
        if data is None:
            raise InvalidValueError("codebook learns from rows: give data, or data.train")
        values, counts = distinct_values(old, data, coded)
        code = Units.listed({self.name: Unit("categorical", "hidden", states=len(values))})
        units = Units.concatenate([old, code])
        slots, states = old.slots(coded), np.arange(old.n_slots, units.n_slots)
        # -(x - m)^2 / 2 sigma^2 is the unit's own quadratic term, a product, and a constant.
        pulls = values / old.sigma[coded] ** 2
        pairs = np.column_stack([np.tile(slots, len(states)), states.repeat(len(slots))])
        constants = Factors.of([[len(old)]], [-(pulls * values).sum(axis=1) / 2], True)
        kept = [g.take(~np.isin(g.index[:, 0], slots)) for g in model.products.values()]
        added = [
            Factors.of(pairs, pulls.ravel(), True),
            Factors.of(slots[:, None], 0.0, True),
            Factors.of(states[:, None], np.log(counts / counts.mean())),
        ]
        rows = (0, len(states)), (0, 0)
        notes = model.notes.by_slot(lambda known: np.pad(known, rows, constant_values=np.nan))
        tables = [*model.table_groups, constants]
        return assemble(units, kept + added, tables, model.offset, replace(notes, objective=None))

    def _coded(self, model: Model) -> Array:
        units = model.units
        if not len(coded := units.select(self.units)):
            raise InvalidValueError(f"{self.units!r} selects no unit of the model")
        if not isinstance(self.name, str) or self.name in units:
            raise InvalidValueError(f"name must be a new label for the unit, not {self.name!r}")
        is_free = units.is_real & (units.role == Role.VISIBLE)
        for group in model.products.values():
            is_free[units.slot_unit[group.index[(group.weights != 0) | (group.order > 1)]]] = False
        for unit in coded[~is_free[coded]]:
            raise InvalidValueError(
                f"codebook takes visible Gaussian units that have no weights yet, "
                f"and {units.label(unit)!r} is not one"
            )
        return coded


def distinct_values(units: Units, data: Any, chosen: Array) -> tuple[Array, Array]:
    """The (values, chosen units) that rows give in full, sorted, and how many rows have each."""
    rows, columns = (
        streamed_rows(units, data, missing=True),
        np.searchsorted(units.observed, chosen),
    )
    cells = np.vstack([np.zeros((0, len(chosen))), *(some[:, columns] for some in chunks(rows))])
    values, counts = np.unique(cells[~np.isnan(cells).any(axis=1)], axis=0, return_counts=True)
    if not 0 < len(values) <= MAX_VALUES:
        raise InvalidValueError(
            f"{units.label(chosen[0])!r}{' and the rest' * (len(chosen) > 1)} take {len(values):,} "
            f"distinct values in the data, and 1 to {MAX_VALUES:,} are needed"
        )
    return values, counts
