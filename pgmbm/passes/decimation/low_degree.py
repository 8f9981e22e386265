"""Shrinking a model before annealing, where that is free."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.units import Role
from pgmbm.passes.decimation.discrete import as_products, remove_round
from pgmbm.passes.decimation.links import Links, even_units, order_left
from pgmbm.passes.decimation.reduction import Reduction, Rewrite

#: Chains and trees go in a few dozen rounds. A strip frees only its ends, and is not worth more.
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
    """A quick first cut, so that a model with nothing to remove costs next to nothing."""
    units = reduction.units
    count, highest = np.zeros(len(units), np.int64), 0
    for scopes in reduction.scopes():
        if scopes.shape[1] > 1:
            count += np.bincount(scopes.ravel(), minlength=len(units))
            highest = max(highest, scopes.shape[1])
    limit = (2 + (is_even | (highest > 2))) * units.width * units.width.max(initial=1)
    is_free = reduction.is_kept & ~units.is_real & (units.role != Role.INPUT)
    return is_free & (count <= limit)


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
