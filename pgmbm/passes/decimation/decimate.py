"""The pass."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from pgmbm.ir import expressions
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array, Seed, flag, positive, whole
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, require_model
from pgmbm.ir.symbols import exact
from pgmbm.ir.units import Role, Selection
from pgmbm.passes.base import Pass, Preserves
from pgmbm.passes.decimation import closed_forms, discrete
from pgmbm.passes.decimation.gated import remove_gated_clusters
from pgmbm.passes.decimation.gaussian import remove_gaussians
from pgmbm.passes.decimation.order import plan_rounds
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction, Rewrite


@dataclass(frozen=True)
class Decimate(Pass):
    """Sum out units, keeping log Z and the marginal of the others at one temperature."""

    units: Selection
    _: KW_ONLY
    #: A number, or an expression in symbols.
    temperature: float | str | Any = 1.0
    #: Keep the lowest energy of each remaining state instead, whatever the temperature.
    maximize: bool = False
    #: Refuse to go through factors of higher order. 2 is standard decimation.
    max_order: int | None = None
    #: Leave what discrete units give as log-tables, rather than as products.
    tables: bool = False
    #: The budget: table entries, of 8 bytes each, over all removed units.
    max_entries: int = 2**26

    def __post_init__(self) -> None:
        _as_temperature(self.temperature)
        flag("maximize", self.maximize)
        flag("tables", self.tables)
        whole("max_entries", self.max_entries)
        if self.max_order is not None:
            whole("max_order", self.max_order)

    @property
    def preserves(self) -> Preserves:  # type: ignore[override]
        return Preserves.MINIMA if self.maximize else Preserves.MARGINAL

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        return self.rewrite(model).model

    def rewrite(self, model: Model) -> Rewrite:
        """The decimated model, with the means to lift its states back."""
        pending = _removable(model, model.units.select(self.units), self.max_order)
        reduction = Reduction(model)
        if not pending.any():
            return reduction.finish()
        temperature = 0.0 if self.maximize else _as_temperature(self.temperature)
        _warn_of_other_temperature(model, temperature)
        is_symbolic = not isinstance(temperature, float) or _touches_symbols(reduction, pending)
        is_gaussian = model.units.is_real
        self._remove_gaussians(reduction, pending & is_gaussian, temperature, is_symbolic)
        self._remove_discrete(reduction, pending & ~is_gaussian, temperature, is_symbolic)
        notes = {} if self.maximize else {"decimated_at": temperature, "objective": None}
        return reduction.finish(can_lift=not is_symbolic, **notes)

    def _remove_gaussians(
        self, reduction: Reduction, pending: Array, temperature: Any, is_symbolic: bool
    ) -> None:
        if is_symbolic:
            temperature = exact(temperature)
        else:
            remove_gated_clusters(reduction, pending, temperature, self.max_order, self.max_entries)
        remove_gaussians(reduction, pending, temperature, self.max_order, self.max_entries)

    def _remove_discrete(
        self, reduction: Reduction, pending: Array, temperature: Any, is_symbolic: bool
    ) -> None:
        rounds = list(plan_rounds(reduction, pending, self.max_order, self.max_entries))
        table_order = (self.max_order or math.inf) if self.tables else 0
        # Set aside, the rest of the model costs nothing in each round and comes back unchanged.
        own = reduction.take(pending)
        others = reduction.products, reduction.tables
        reduction.products, reduction.tables = own
        if is_symbolic:
            for stars in rounds:
                closed_forms.remove_round(
                    reduction, stars, temperature, table_order, self.max_entries
                )
        else:
            for stars in rounds:
                reduction.add(tables=discrete.remove_round(reduction, stars, temperature))
            reduction.merge()
            self._expand(reduction, table_order)
        reduction.add(*others)

    def _expand(self, reduction: Reduction, table_order: float) -> None:
        wide = [group for group in reduction.tables if group.order > table_order]
        reduction.tables = [group for group in reduction.tables if group.order <= table_order]
        if (entries := sum(map(_entries_as_products, wide))) > self.max_entries:
            raise BudgetError(
                f"as products of up to {wide[-1].order} units the result takes {entries:.3g} "
                f"entries, over max_entries={self.max_entries:,}; set tables=True, or raise "
                f"max_entries"
            )
        for group in wide:
            products, hard = discrete.as_products(reduction.units, group)
            reduction.add(products, [hard])


def is_decimatable(model: Model, units: Selection | None = None) -> bool:
    """Whether `Decimate(units, max_order=2)` applies. By default, to all units but the inputs.

    That is, whether serial, parallel and star-triangle associations are found that remove them.
    """
    require_model("is_decimatable", model)
    roles, is_gaussian = model.units.role, model.units.is_real
    chosen = np.flatnonzero(roles != Role.INPUT) if units is None else model.units.select(units)
    reduction = Reduction(model)
    try:
        pending = _removable(model, chosen, max_order=2)
        remove_gaussians(reduction, pending & is_gaussian, 0.0, 2, Decimate.max_entries)
        for _ in plan_rounds(reduction, pending & ~is_gaussian, 2, math.inf):
            pass
    except NotDecimatableError:
        return False
    return True


def _as_temperature(value: Any) -> Any:
    """A positive float, or an expression that has symbols."""
    if isinstance(value, str):
        value = expressions.parse(value)
    if getattr(value, "free_symbols", None):
        if value.is_positive is False:
            raise InvalidValueError(f"temperature must be above 0, not {value}")
        return value
    return positive("temperature", float(value) if getattr(value, "is_real", False) else value)


def _removable(model: Model, chosen: Array, max_order: int | None) -> Array:
    """The chosen units as a mask."""
    units = model.units
    pending = np.zeros(len(units), bool)
    pending[chosen] = True
    if (inputs := pending & (units.role == Role.INPUT)).any():
        raise NotDecimatableError(
            f"cannot remove {units.label(int(inputs.argmax()))!r}: an input is always given, and "
            f"has no distribution to sum over"
        )
    for scopes in unit_scopes(model):
        if scopes.shape[1] > (max_order or math.inf) and len(held := scopes[pending[scopes]]):
            raise NotDecimatableError(
                f"cannot remove {units.label(held[0])!r} within max_order={max_order}: it is in "
                f"a factor of order {scopes.shape[1]}; raise max_order, or leave it unset"
            )
    return pending


def _touches_symbols(reduction: Reduction, pending: Array) -> bool:
    groups = [*reduction.products, *reduction.tables]
    return any(
        group.weights.dtype == object and pending[scopes].any()
        for group, scopes in zip(groups, reduction.scopes(), strict=True)
    )


def _warn_of_other_temperature(model: Model, temperature: Any) -> None:
    earlier = model.notes.decimated_at
    if earlier is None or earlier == temperature:
        return
    # A substituted temperature may differ in its last digit from the same one written out.
    are_numbers = isinstance(earlier, float) and isinstance(temperature, float)
    if not (are_numbers and math.isclose(earlier, temperature, rel_tol=1e-12)):
        now = f"decimating it at {temperature}" if temperature != 0 else "maximising it"
        warn(
            f"the model was decimated at temperature {earlier} and stands for its original there "
            f"only; {now} gives a result that does not"
        )


def _entries_as_products(group: Factors) -> int:
    is_finite = group.weights.reshape(len(group), -1).min(axis=1) > -np.inf
    return int(is_finite.sum()) * group.weights[0].size * group.order
