"""The ways into decimation: the pass, the test for it, and the shrinking before annealing."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from pgmbm.ir import expressions
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array, Seed, flag, positive, whole
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.ir.expressions import exact
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, require_model, require_numeric
from pgmbm.ir.units import Role, Selection
from pgmbm.passes.base import Pass, Preserves
from pgmbm.passes.decimation import discrete, symbolic
from pgmbm.passes.decimation.discrete import as_products, remove_round
from pgmbm.passes.decimation.gaussian import remove_gated_clusters, remove_gaussians
from pgmbm.passes.decimation.order import Links, even_units, order_left, plan_rounds
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction, Rewrite


@dataclass(frozen=True)
class Decimate(Pass):
    """Sum out units, keeping log Z and the marginal of the others at one temperature.

    Parameters
    ----------
    units : selection
        The units to remove: labels, groups or roles.
    temperature : float, str or sympy expression
        A number, or an expression in symbols.
    maximize : bool
        Keep the lowest energy of each remaining state instead, whatever the temperature.
    max_order : int, optional
        Refuse to go through factors of higher order. 2 is standard decimation.
    tables : bool
        Leave what discrete units give as log-tables, rather than as products.
    max_entries : int
        The budget: table entries, of 8 bytes each, over all removed units.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> chain = Model.from_terms({("a", "b"): 1.0, ("b", "c"): 1.0}, unit_type="spin")
    >>> round(passes.Decimate("b").apply(chain).terms()["a", "c"], 4)  # ln(cosh 2) / 2
    0.6625
    """

    units: Selection
    _: KW_ONLY
    temperature: float | str | Any = 1.0
    maximize: bool = False
    max_order: int | None = None
    tables: bool = False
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
        """Decimate, and keep the way back to the original's states.

        Parameters
        ----------
        model : Model

        Returns
        -------
        Rewrite
            Its `model` is what `apply` gives.

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> chain = Model.from_terms({("a", "b"): 1.0, ("b", "c"): 1.0}, unit_type="spin")
        >>> passes.Decimate("b").rewrite(chain)
        <Rewrite: 3 units to 2>
        """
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
        # Factors that hold no pending unit are set aside, so that the rounds need not scan them.
        own = reduction.take(pending)
        others = reduction.products, reduction.tables
        reduction.products, reduction.tables = own
        if is_symbolic:
            for stars in rounds:
                symbolic.remove_round(reduction, stars, temperature, table_order, self.max_entries)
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
    """Whether `Decimate(units, max_order=2)` applies.

    Parameters
    ----------
    model : Model
    units : selection, optional
        The units to remove. By default, all but the inputs.

    Returns
    -------
    bool
        Whether serial, parallel and star-triangle associations are found that remove them.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.passes.is_decimatable(pgmbm.rbm(2, 5, rng=0), "hidden")
    True
    >>> pgmbm.passes.is_decimatable(pgmbm.rbm(5, 2, rng=0), "hidden")
    False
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
    for unit in np.flatnonzero(pending & model.linear.holds(units))[:1].tolist():
        raise NotDecimatableError(
            f"cannot remove {units.label(unit)!r}: it is in the constraint "
            f"{model.linear.first_with(units, unit)!r}"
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


#: Chains and trees go in a few dozen rounds. A ladder loses only its ends in each, so we stop.
_MAX_ROUNDS = 64


def maximise_low_degree(model: Model) -> Rewrite:
    """Maximise out discrete units as long as no order rises and the factors get no larger.

    That takes leaves, serial chains and unbiased three-spin stars. Minima are kept.
    """
    require_numeric(model)
    reduction = Reduction(model)
    for _ in range(_MAX_ROUNDS):
        if not _remove_some(reduction):
            break
    if reduction.is_kept.all():
        return Rewrite(model, model.units, reduction.is_kept, ())
    return reduction.finish()


def _remove_some(reduction: Reduction) -> bool:
    units = reduction.units
    is_even = even_units(reduction)
    if not (candidates := _in_few_factors(reduction, is_even)).any():
        return False
    links = Links.around(candidates, reduction.scopes())
    entries, order, in_table = _present_cost(reduction)
    new_order = order_left(links.degree, is_even)
    pays = (_entries_left(reduction, links, is_even, in_table) <= entries) & (new_order <= order)
    is_discrete_star = links.total(units.is_real) == 0
    chosen = links.independent(candidates & pays & is_discrete_star, links.degree)
    if not len(chosen):
        return False
    # What came from tables stays a table, and what came from products becomes products.
    for stays_table in (False, True):
        centres = chosen[in_table[chosen] == stays_table]
        if len(centres):
            left = remove_round(reduction, list(links.stars(centres, units.n_states)), 0.0)
            if stays_table:
                reduction.add(tables=left)
            else:
                reduction.add([part for group in left for part in as_products(units, group)[0]])
    reduction.merge()
    return True


def _in_few_factors(reduction: Reduction, is_even: Array) -> Array:
    """The units that are in few enough factors to be candidates. This is cheap to find out."""
    units = reduction.units
    count, highest = np.zeros(len(units), np.int64), 0
    for scopes in reduction.scopes():
        if scopes.shape[1] > 1:
            count += np.bincount(scopes.ravel(), minlength=len(units))
            highest = max(highest, scopes.shape[1])
    limit = (2 + (is_even | (highest > 2))) * units.width * units.width.max(initial=1)
    is_free = reduction.is_kept & ~units.is_real & (units.role != Role.INPUT)
    return is_free & ~reduction.original.linear.holds(units) & (count <= limit)


def _present_cost(reduction: Reduction) -> tuple[Array, Array, Array]:
    """For each unit: the entries of its factors but biases, their top order, and if any is a table.

    A product has an entry for each of its units, and a table one for each of its states.
    """
    n_units = len(reduction.units)
    entries, order, in_table = np.zeros(n_units), np.ones(n_units), np.zeros(n_units, bool)
    groups: list[Factors] = [*reduction.products, *reduction.tables]
    for group, scopes in zip(groups, reduction.scopes(), strict=True):
        count = np.bincount(scopes.ravel(), minlength=n_units)
        is_table = group.weights.ndim > 1
        in_table |= is_table & (count > 0)
        if group.order > 1:
            entries += count * (group.weights[0].size if is_table else group.order)
            order = np.maximum(order, group.order * (count > 0))
    return entries, order, in_table


def _entries_left(reduction: Reduction, links: Links, is_even: Array, in_table: Array) -> Array:
    """As `_present_cost`, for what removing each unit would leave among its neighbours."""
    n_states = reduction.units.n_states.clip(1)
    table = np.exp2(links.total(np.log2(n_states)).clip(max=60)).round()
    # A neighbour of k states is in (k - 1) / k of the products, k - 1 of which are its biases.
    products = table * links.total(1 - 1 / n_states) - links.total(n_states - 1)
    products = np.where(is_even, table * links.degree / 4, products).round()
    return np.where(links.degree < 2, 0, np.where(in_table, table, products))
