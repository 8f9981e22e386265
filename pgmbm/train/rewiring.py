"""Changing the structure during training: train-prune-train, and rewiring at a fixed budget.

In rewiring, the products that explain least go (as in Mocanu et al. 2018), and of many candidates
those with the steepest gradient take their place (as in Evci et al. 2020).
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, row_keys, rows_in
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.parameters import split
from pgmbm.ir.units import Units
from pgmbm.passes.prune import Prune
from pgmbm.train.learner import Learner
from pgmbm.train.objective import Batch
from pgmbm.train.options import Pruning
from pgmbm.train.parameter_map import partner_means

_WEAKENING, _MAX_WEAKENINGS = 0.8, 20
_CANDIDATES_PER_WEIGHT = 4
#: Added to a variance, so that a unit that hardly ever changes does not look all-important.
_LEAST_VARIANCE = 0.01


def pruning_sizes(model: Model, pruning: Pruning | None) -> list[int]:
    """The number of weights in each round of training."""
    found = [model.n_weights]
    if pruning is not None:
        pruned(model, pruning.n_weights)  # refuses a target out of reach
        while found[-1] > pruning.n_weights and len(found) <= pruning.rounds:
            found.append(max(pruning.n_weights, int(found[-1] * (1 - pruning.fraction))))
    return found


def pruned(model: Model, n_weights: int) -> Model:
    """Cutting a coupling of Gaussians can leave Z infinite. The other weights then start weaker."""
    prune = Prune(n_weights=n_weights)
    for _ in range(_MAX_WEAKENINGS if len(model.units.gaussians) > 1 else 0):
        with suppress(InvalidValueError):
            return prune.apply(model)
        products = {
            order: g.with_weights(g.weights * np.where(g.frozen | (order == 1), 1, _WEAKENING))
            for order, g in model.products.items()
        }
        model = replace(model, products=products)
    return prune.apply(model)


def rewired(learner: Learner, fraction: float, batches: Iterable[Batch], k: int) -> Model:
    """The current model, with this fraction of its trained products of each order replaced."""
    model, means = learner.model(averaged=False), np.nan_to_num(learner.means)
    groups = [group for order, group in model.products.items() if order > 1]
    deviations = _deviations(model, means)
    candidates = [_candidates(model.units, group, learner.job.rng) for group in groups]
    gradients = _centred_gradients(learner, model, candidates, batches, k)
    biases, products = model.products.get(1), []
    fields = np.zeros(model.units.n_slots)
    for group, new, gradient in zip(groups, candidates, gradients, strict=True):
        count = min(len(new), round(fraction * np.count_nonzero(~group.frozen)))
        effect = np.abs(group.weights) * deviations[group.index].prod(axis=1)
        weakest = np.argsort(np.where(group.frozen, np.inf, effect), kind="stable")
        promise = np.abs(gradient) / np.sqrt(deviations[new.index].prod(axis=1) ** 2 + 1e-3)
        products += [group.take(weakest[count:]), new.take(np.argsort(-promise)[:count])]
        gone = group.take(weakest[:count])
        np.add.at(fields, gone.index, gone.weights[:, None] * partner_means(gone.index, means))
    if biases is not None:  # they take over the mean field of what has gone
        taken = np.where(biases.frozen, 0, fields[biases.index[:, 0]])
        products.append(biases.with_weights(biases.weights + taken))
    return assemble(model.units, products, model.table_groups, model.offset, model.notes)


def _deviations(model: Model, means: Array) -> Array:
    units = model.units
    assert model.notes.base_rates is not None
    real = np.fmax(model.notes.base_rates[:, 1], units.sigma[units.slot_unit] ** 2)
    discrete = units.slot_variances(means)
    return np.sqrt(
        np.where(units.is_real[units.slot_unit], real, discrete.clip(min=0) + _LEAST_VARIANCE)
    )


def _candidates(units: Units, group: Factors, rng: np.random.Generator) -> Factors:
    """New products at weight 0: old ones with a member changed for another of its kind and role.

    The new member is usually two steps away in the graph, which keeps a neighbourhood together.
    """
    index = group.index[~group.frozen].repeat(_CANDIDATES_PER_WEIGHT, axis=0)
    at = np.arange(len(index)), rng.integers(group.order, size=len(index))
    (family,) = row_keys(np.column_stack([units.group, units.kind, units.role])[units.slot_unit])
    old = index[at]
    near = _neighbours(group, units, _neighbours(group, units, old, rng), rng)
    by_family = np.argsort(family, kind="stable")
    first, last = (np.searchsorted(family[by_family], family[old], s) for s in ("left", "right"))
    is_near = (family[near] == family[old]) & (rng.random(len(old)) < 0.75)
    index[at] = np.where(is_near, near, by_family[rng.integers(first, last)])
    index.sort(axis=1)
    is_new = (np.diff(units.slot_unit[index], axis=1) > 0).all(axis=1)
    # A product of two Gaussians could leave Z without bound.
    is_new &= units.is_real[units.slot_unit[index]].sum(axis=1) < 2
    index = index[is_new & ~rows_in(index, group.index)]
    return Factors.of(index[np.unique(row_keys(index)[0], return_index=True)[1]], 0.0)


def _neighbours(group: Factors, units: Units, slots: Array, rng: np.random.Generator) -> Array:
    """For each slot, another member of one of its products."""
    members = group.index.ravel()
    entries = np.ones(len(members)), (members, np.arange(len(members)))
    places = csr_array(entries, shape=(units.n_slots, len(members)))
    chosen = places.indices[rng.integers(places.indptr[slots], places.indptr[slots + 1])]
    product, place = np.divmod(chosen, group.order)
    return group.index[product, (place + rng.integers(1, group.order, len(slots))) % group.order]


def _centred_gradients(
    learner: Learner, model: Model, candidates: list[Factors], batches: Iterable[Batch], k: int
) -> list[Array]:
    """The candidates' gradients over these batches, less what the biases can explain."""
    products = [*model.products.values(), *candidates]
    wider = assemble(model.units, products, model.table_groups, model.offset, model.notes)
    total = learner.objective.total_gradient(wider, batches, k)
    by_order = dict(zip(wider.products, split(wider, total)[0], strict=False))
    of_slots, means = np.zeros(model.units.n_slots), np.nan_to_num(learner.means)
    of_slots[wider.factors(1)[0][:, 0]] = by_order.get(1, 0)
    return [
        by_order[new.order][rows_in(wider.products[new.order].index, new.index)]
        - (partner_means(new.index, means) * of_slots[new.index]).sum(axis=1)
        for new in candidates
    ]


def carried_over(old: Model, new: Model, vector: Array) -> Array:
    """What was known of each parameter of `old`, laid out for `new`; 0 for new products."""
    first, places = 0, []
    for order, group in old.products.items():
        keys, wanted = row_keys(group.index, new.factors(order)[0])
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        places.append(np.where(keys[found] == wanted, first + found, -1))
        first += len(group)
    source = np.concatenate([*places, np.arange(first, vector.shape[-1])])
    return np.where(source >= 0, vector[..., source], 0).astype(vector.dtype)
