"""Mean field: independent units that lie close to the model, and the bound that they give.

For any distribution q, log Z >= E_q[-E] + H(q). If q is a product, E_q[-E] is -E at its means,
since no factor holds a unit twice. Setting each unit to its mean given the others' raises that
bound, up to a fixed point, which marks a mode.

Means are (n, slots) arrays. A Gaussian unit keeps its own sigma about its mean.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import entr, logsumexp, softmax

from pgmbm.backends.interface import Update
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units

#: Smaller probabilities are taken as 0, so that a forbidden state gets none at all.
_NEGLIGIBLE = 1e-7
#: The share of the terms' total size that sums in float64 may be off by.
_ROUNDING = 1e-12


def relax(sampler: Sampler, chains: Any, sweeps: int) -> Array:
    """Run the mean-field equations from the chains' states, and give the means that they reach."""
    kernels = sampler.kernels
    kernels.sweep(chains, sampler.weights, np.ones(sweeps), update=Update.MEAN)
    return kernels.read(chains)


def lower_bounds(model: Model, means: Array) -> Array:
    """The bound of each row of means. A discrete unit that is certain counts as clamped."""
    units, found = model.units, np.empty(len(means))
    sizes = [np.abs(g.weights[np.isfinite(g.weights)]).sum() for g in model.factor_groups]
    constant = model.offset + np.log(units.sigma[units.gaussians] * np.sqrt(2 * np.pi)).sum()
    constant -= _ROUNDING * (abs(constant) + sum(sizes) + len(units))
    others = [group for order, group in model.products.items() if order != 2]
    index, weights = model.factors(2)
    pairs = sparse.csr_array((weights, index.T), shape=(units.n_slots,) * 2)
    widths = [g.weights.size for g in (*others, *model.table_groups)]
    for some in row_chunks(len(means), max([units.n_slots, *widths])):
        slots, chances = _probabilities(units, means[some])
        total = entr(chances).sum(axis=0) + (slots * (pairs @ slots)).sum(axis=0)
        total -= (_standard_means(units, slots) ** 2).sum(axis=0) / 2
        for group in others:
            total += group.weights @ products_at(slots, group.index)
        for group in model.table_groups:
            total += _expected_tables(units, group, chances)
        found[some] = total + constant
    return found


def log_overlaps(units: Units, means: Array) -> Array:
    """(..., k, slots) means -> (..., k, k) logs of the Bhattacharyya coefficients, sum sqrt(q r).

    Each is 0 between equal distributions, and -inf between ones that share no state.
    """
    shape = means.shape[:-1]
    slots, chances = _probabilities(units, means.reshape(math.prod(shape), units.n_slots))
    roots, real = (x.reshape(len(x), *shape) for x in (chances**0.5, _standard_means(units, slots)))
    size, found = len(roots), np.zeros((*shape, shape[-1]))
    ends = np.append(_first_state(units)[~units.is_real], size)
    by_unit = sparse.csr_array((np.ones(size), np.arange(size), ends), (len(ends) - 1, size))
    for k in range(shape[-1]):
        shared = by_unit @ (roots * roots[..., k, None]).reshape(size, math.prod(shape))
        with np.errstate(divide="ignore"):
            found[..., k] = np.log(shared).sum(axis=0).reshape(shape)
        found[..., k] -= ((real - real[..., k, None]) ** 2).sum(axis=0) / 8
    return found


def mixture_bound(bounds: Array, overlaps: Array) -> float:
    """The bound of a mixture of the modes, in proportion to their own bounds.

    A plain sum would count twice what two of them share. The mixture's entropy is at least its
    parts' mean entropy less sum_k p_k log sum_l p_l overlap_kl (Kolchinsky and Tracey 2017).
    """
    best = bounds.max(initial=-np.inf)
    is_kept = bounds > best - 30
    if not is_kept.any():
        return -np.inf
    bounds, overlaps = bounds[is_kept], overlaps[np.ix_(is_kept, is_kept)]
    shares = softmax(bounds)
    return float(max(best, shares @ (bounds - logsumexp(overlaps, axis=1, b=shares))))


def _first_state(units: Units) -> Array:
    return np.cumsum(units.n_states) - units.n_states


def _standard_means(units: Units, slots: Array) -> Array:
    return slots[units.first_slot[units.gaussians]] / units.sigma[units.gaussians, None]


def _probabilities(units: Units, means: Array) -> tuple[Array, Array]:
    """(slots, n) means and (all discrete units' states, n) probabilities that agree in float64."""
    slots = np.array(means.T, float, order="C")
    chances, first = np.empty((units.n_states.sum(), len(means))), _first_state(units)
    for kind, members, places in units.batches(np.flatnonzero(~units.is_real)):
        own = slots[places]
        if kind.is_two_state:
            own = np.concatenate([1 - own, own - kind.low], axis=1)
        own[own < _NEGLIGIBLE] = 0
        own /= own.sum(axis=1, keepdims=True)
        chances[first[members, None] + np.arange(own.shape[1])] = own
        slots[places] = own[:, 1:] + kind.low * own[:, :1] if kind.is_two_state else own
    return slots, chances


def _expected_tables(units: Units, group: Factors, chances: Array) -> Array:
    is_forbidden = group.weights == -np.inf

    def contracted(tables: Array, chances: Array) -> Array:
        tables = tables[..., None]
        for members in group.index.T:
            own = chances[_first_state(units)[members, None] + np.arange(tables.shape[1])]
            tables = np.einsum("ts...n,tsn->t...n", tables, own)
        return tables.sum(axis=0)

    total = contracted(np.where(is_forbidden, 0, group.weights), chances)
    if is_forbidden.any():
        total[contracted(is_forbidden.astype(float), np.sign(chances)) > 0] = -np.inf
    return total
