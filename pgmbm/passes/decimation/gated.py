"""Removing whole clusters of Gaussian units whose couplings discrete units switch.

One at a time, such units would leave a variance that depends on the switches. Together they leave
h . P^-1 h / 2 + (T / 2) ln det(2 pi T P^-1) in each state of their discrete neighbours, where h
is their field and P their precision in that state: a table.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.energy import products_at
from pgmbm.ir.factors import Factors
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units
from pgmbm.passes.decimation.discrete import as_products, joint_states
from pgmbm.passes.decimation.links import Links
from pgmbm.passes.decimation.reduction import Reduction


def remove_gated_clusters(
    reduction: Reduction, pending: Array, temperature: float, max_order: int | None, budget: int
) -> None:
    """Remove the clusters that lie wholly under the mask `pending` and fit the limits."""
    units = reduction.units
    for members, neighbours in _clusters(reduction, pending):
        shape = units.n_states[neighbours]
        n_slots = units.width[neighbours].sum()
        entries = np.exp2(min(np.log2(shape).sum(), 900)) * (len(members) ** 2 + n_slots)
        if entries > budget or len(neighbours) > (max_order or len(neighbours)):
            continue
        products, _ = reduction.remove(members)
        field, precision = _conditional(units, members, neighbours, products)
        covariance = np.linalg.inv(precision)
        mean = np.einsum("sij,sj->si", covariance, field)
        score = (field * mean).sum(axis=1) / 2
        if temperature:
            score += temperature * np.linalg.slogdet(2 * np.pi * temperature * covariance)[1] / 2
        table = Factors.of(neighbours[None], score.reshape(1, *shape))
        reduction.add(as_products(units, table)[0])
        root = np.linalg.cholesky(covariance) * temperature**0.5
        reduction.steps.append(partial(_draw, units, members, neighbours, mean, root))


def _clusters(reduction: Reduction, pending: Array) -> Iterator[tuple[Array, Array]]:
    """Connected Gaussians that are all pending and have a switch, and their discrete neighbours."""
    is_gaussian = reduction.units.is_real
    is_gated = np.zeros_like(pending)
    for scopes in reduction.scopes():
        if scopes.shape[1] > 2:
            is_gated[scopes[pending[scopes].sum(axis=1) == 2]] = True
    if not is_gated.any():
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = Links.around(pending, reduction.scopes())
    inner = is_gaussian[links.target]
    edges = (np.ones(inner.sum()), (links.source[inner], links.target[inner]))
    _, cluster = connected_components(coo_array(edges, (len(pending),) * 2), directed=False)
    for number in np.setdiff1d(cluster[is_gated & pending], cluster[~pending]):
        inside = cluster == number
        yield np.flatnonzero(inside), np.unique(links.target[inside[links.source] & ~inner])


def _conditional(
    units: Units, members: Array, neighbours: Array, products: list[Factors]
) -> tuple[Array, Array]:
    """The (states, g) field and (states, g, g) precision in each joint state of the neighbours."""
    around, slots = units.take(neighbours), units.slots(neighbours)
    numbers = np.indices(around.n_states.tolist()).reshape(len(around), -1).T
    slot_values = around.slot_values(around.values_from_numbers(numbers)).T
    field = np.zeros((len(members), len(numbers)))
    coupling = np.zeros((len(members), *field.shape))
    for group in products:
        owners = units.slot_unit[group.index]
        is_member = np.isin(owners, members)
        for count, total in ((1, field), (2, coupling)):
            if not (rows := is_member.sum(axis=1) == count).any():
                continue
            places = np.searchsorted(members, owners[rows][is_member[rows]]).reshape(-1, count)
            others = next(group.take(rows).keeping(~is_member[rows]))
            strength = products_at(slot_values, np.searchsorted(slots, others.index))
            np.add.at(total, tuple(places.T), others.weights[:, None] * strength)
    coupling = (coupling + coupling.swapaxes(0, 1)).T
    return field.T, np.diag(units.sigma[members] ** -2) - coupling


def _draw(
    units: Units,
    members: Array,
    neighbours: Array,
    mean: Array,
    root: Array,
    values: Array,
    rng: np.random.Generator,
) -> None:
    (states,) = joint_states(units, neighbours[None], values)
    for rows in row_chunks(len(states), root[0].size):
        noise = rng.standard_normal((len(states[rows]), len(members), 1))
        values[members, rows] = (mean[states[rows]] + (root[states[rows]] @ noise)[..., 0]).T
