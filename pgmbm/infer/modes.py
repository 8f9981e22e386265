"""The search for a model's modes: many guesses, each relaxed to a fixed point of mean field.

Annealing finds the modes that are wide. A narrow one can hold nearly all the weight and never be
met by chance, so guesses also come from the couplings' own structure and from training.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from pgmbm.infer.mean_field import log_overlaps, lower_bounds, mixture_bound, relax
from pgmbm.infer.sampler import Sampler, neutral_start
from pgmbm.infer.symmetry import Symmetry
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import table_products
from pgmbm.ir.model import Model
from pgmbm.ir.units import Units

#: Guesses of each random kind, and the most values that all guesses may hold together.
_GUESSES, _MOST_CELLS = 32, 2**25
_EIGENVECTORS, _MOST_CONSTANTS, _MOST_MODES = 6, 32, 48
#: Half of the annealed chains go this far below the temperature, where ordered phases nucleate.
_QUENCH = 4.0
#: Fixed points that overlap by more than exp(-this) are one mode.
_DISTINCT = 1.0


@dataclass(frozen=True)
class Modes:
    """Distinct fixed points of mean field, the heaviest first."""

    #: (modes, slots)
    means: Array
    #: Each one's lower bound on log Z, and that of their mixture.
    bounds: Array
    lower: float
    #: (guesses, slots): where every guess ended. A mode with a single hit was found by luck.
    #: Guesses that every search makes are listed twice, since those take none.
    hits: Array

    def __len__(self) -> int:
        return len(self.bounds)


def search(sampler: Sampler, row: Array, sweeps: int, symmetry: Symmetry | None = None) -> Modes:
    """The modes given one (1, clamped units) row, by annealing for so many sweeps and otherwise."""
    units, rng = sampler.units, sampler.query.rng
    count = int(np.clip(_MOST_CELLS // (12 * max(1, units.n_slots)), 2, _GUESSES))
    relaxing = int(np.clip(sweeps // 4, 8, 50))

    def relaxed(chains: Any) -> Array:
        return relax(sampler, chains, relaxing)

    annealed = [relaxed(_annealed(sampler, row, count, sweeps, beta)) for beta in (1, _QUENCH)]
    if sampler.plan.is_closed_form:
        return _distinct(sampler.model, annealed[0][:1], annealed[0])
    fixed, random = _directions(sampler.model, count, relaxing // 2, rng)
    states = _completed(sampler, likeliest(units, np.vstack([fixed, random])), ~units.is_real)
    if (known := sampler.model.notes.modes) is not None:
        is_known = ~np.isnan(known[units.first_slot, 0])
        states = np.vstack([_completed(sampler, states_near(units, known.T), is_known), states])
    guessed = [relaxed(sampler.chains_at(row.repeat(len(states), axis=0), states))]
    if len(sampler.plan.summed):
        # A sweep overwrites the first colour unread, and a guess may be right only there.
        chains = sampler.chains_at(row.repeat(len(states), axis=0), states)
        sampler.kernels.draw_colour(chains, sampler.soft_weights, len(sampler.plan.colours) - 1)
        guessed.append(relaxed(chains))
    means = np.vstack([*annealed, *guessed])
    hits = np.vstack([means, *(each[: len(each) - len(random)] for each in guessed)])
    found = _distinct(sampler.model, means, hits)
    if not symmetry:
        return found
    best = found.means[:4]
    images = [symmetry.apply(best, k) for k in range(1, min(units.n_states.max(), _MOST_CONSTANTS))]
    many = best[np.arange(count) % len(best)] if len(best) else best
    images.append(symmetry.apply(many, symmetry.random_steps(len(many), rng)))
    hits = np.vstack([hits, symmetry.apply(hits, 1)]) if units.n_states.max() == 2 else hits
    return _distinct(sampler.model, np.vstack([found.means, *images]), hits)


def _distinct(model: Model, means: Array, hits: Array) -> Modes:
    means = means[np.isfinite(means).all(axis=1)]
    means = means[np.sort(np.unique(_keys(means), return_index=True)[1])]
    bounds = lower_bounds(model, means)
    order = np.argsort(-bounds, kind="stable")[: np.isfinite(bounds).sum()][: 2 * _MOST_MODES]
    overlaps = log_overlaps(model.units, means[order])
    kept = np.flatnonzero(~np.tril(overlaps > -_DISTINCT, -1).any(axis=1))[:_MOST_MODES]
    lower = mixture_bound(bounds[order[kept]], overlaps[np.ix_(kept, kept)])
    return Modes(means[order[kept]], bounds[order[kept]], lower, hits)


def _keys(means: Array) -> Array:
    """Equal for most of the guesses that reached one fixed point, which need be scored once."""
    return np.round(means * 4) @ np.sqrt(np.arange(2, means.shape[1] + 2))


def likeliest(units: Units, fields: Array) -> Array:
    """(n, slots) fields -> (n, units) values that follow them. A Gaussian takes its field."""
    slots = np.empty(fields.T.shape)
    for kind, _, places in units.batches(np.arange(len(units))):
        slots[places] = kind.mode(fields.T[places], np.ones(1))
    return units.values_from_slots(slots.T)


def states_near(units: Units, means: Array) -> Array:
    """(n, slots) means -> (n, units) values."""
    return likeliest(units, np.nan_to_num(means) - _uniform_means(units))


def _uniform_means(units: Units) -> Array:
    is_indicator = units.is_bit | units.is_one_hot
    return (is_indicator / np.maximum(units.n_states, 1))[units.slot_unit]


def _annealed(sampler: Sampler, row: Array, count: int, sweeps: int, coldest: float) -> Any:
    chains = sampler.chains_from(neutral_start(sampler.units), row, count)
    sampler.cool(chains, count, sweeps * 3 // 4)
    sampler.sweep(chains, count, sampler.soft_weights, np.geomspace(1, coldest, sweeps // 4))
    return chains


def _completed(sampler: Sampler, states: Array, is_known: Array) -> Array:
    """With the other units at their means, lest the first sweep read values that say nothing."""
    units = sampler.units
    known = np.union1d(np.flatnonzero(is_known), units.inputs).astype(int)
    if len(known) == len(units):
        return states
    rest = Sampler(sampler.query, known, len(states), 0, like=sampler)
    chains = rest.chains_from(neutral_start(units), states[:, known], 1)
    return states_near(units, relax(rest, chains, 1 if rest.plan.is_closed_form else 5))


def _directions(
    model: Model, count: int, iterations: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """(guesses, slots) fields that may point at a mode: the fixed ones, and the random ones."""
    units = model.units
    number = np.where(units.is_one_hot[units.slot_unit], np.arange(units.n_slots), 1)
    number -= (units.first_slot * units.is_one_hot)[units.slot_unit]
    n_constants = min(max(2, units.n_states.max()), _MOST_CONSTANTS)
    constants = np.where(number == np.arange(n_constants)[:, None], 1.0, -1.0)
    couplings = _couplings(model)
    if not couplings.nnz:
        return constants, constants[:0]
    pull = _centred(units, couplings)
    vectors = _leading_eigenvectors(pull, min(_EIGENVECTORS, count, units.n_slots), iterations, rng)
    signed = np.vstack([vectors, _spanning_signs(couplings)])
    # Modes of like weight share their eigenvalue, and so lie along mixtures of its vectors.
    mixtures = rng.normal(size=(count // 2, len(vectors))) @ vectors
    # A strongly coupled unit, such as a trained hidden one, holds a pattern in its weights.
    strength = (couplings**2).sum(axis=1)
    n_hubs = min(2 * count, np.count_nonzero(strength > 3 * np.median(strength)))
    slots = np.argsort(-strength, kind="stable")[:n_hubs]
    slots = np.append(slots, rng.choice(units.n_slots, count // 2, p=strength / strength.sum()))
    chosen = (np.arange(units.n_slots)[:, None] == slots).astype(float)
    first = pull @ chosen
    patterns = (_unit_columns(first) + _unit_columns(pull @ first)).T
    fixed = np.vstack([constants, signed, -signed, patterns[:n_hubs]])
    return fixed, np.vstack([mixtures, patterns[n_hubs:]])


def _unit_columns(matrix: Array) -> Array:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)


def _couplings(model: Model) -> Any:
    """The (slots, slots) second derivatives of -E at uniform units, in their deviations."""
    units, means = model.units, _uniform_means(model.units)
    groups = [group for group in model.products.values() if group.order > 1]
    for group in model.table_groups:
        if group.order == 2:
            finite = group.with_weights(np.where(group.weights == -np.inf, -10, group.weights))
            groups += table_products(units, finite)[2:]
    real = units.is_real[units.slot_unit]
    scale = np.where(real, units.sigma[units.slot_unit], units.slot_variances(means) ** 0.5)
    total = sparse.csr_array((units.n_slots,) * 2)
    for group in groups:
        # Past this order, a pair's part of a product is too small to point anywhere.
        for pair in itertools.combinations(range(group.order if group.order <= 6 else 0), 2):
            ends, others = group.index[:, pair], np.delete(group.index, pair, axis=1)
            weights = group.weights * means[others].prod(axis=1) * scale[ends].prod(axis=1)
            total += sparse.csr_array((weights, ends.T), shape=total.shape)
    return (total + total.T) / max(np.abs(total.data).max(initial=0), 1e-300)


def _centred(units: Units, couplings: Any) -> Any:
    """Without the direction in which all of a categorical unit's slots rise: no state has it."""
    slots = np.flatnonzero(units.is_one_hot[units.slot_unit])
    if not len(slots):
        return couplings
    owners, operator = units.slot_unit[slots], sparse.linalg.aslinearoperator
    entries = units.width[owners] ** -0.5, (slots, owners)
    level = operator(sparse.csr_array(entries, shape=(units.n_slots, len(units))))
    centre = operator(sparse.eye_array(units.n_slots)) - level @ level.T
    return centre @ operator(couplings) @ centre


def _leading_eigenvectors(
    matrix: Any, count: int, iterations: int, rng: np.random.Generator
) -> Array:
    """(count, slots), by subspace iteration. Guesses need no more than their rough shape."""
    vectors, shift = rng.normal(size=(matrix.shape[0], count)), 0.0
    for _ in range(iterations):
        vectors = np.linalg.qr(vectors)[0]
        image = matrix @ vectors
        # The shift keeps large negative eigenvalues, which two layers always have, from winning.
        shift = max(shift, np.linalg.norm(image, axis=0).max())
        vectors = image + shift * vectors
    return _unit_columns(vectors).T


def _spanning_signs(couplings: Any) -> Array:
    """Signs that satisfy the strongest tree of couplings, and so all if none is frustrated."""
    tree, size = minimum_spanning_tree(-abs(couplings)).tocoo(), couplings.shape[0]
    # Each slot has a node for either sign. A coupling joins the pairs of nodes that satisfy it.
    across = size * (couplings[tree.row, tree.col] < 0)
    ends = np.r_[tree.row, tree.row + size], np.r_[tree.col + across, tree.col + size - across]
    doubled = sparse.coo_array((np.ones(len(ends[0])), ends), shape=(2 * size,) * 2)
    component = connected_components(doubled, directed=False)[1]
    return np.sign(component[size:] - component[:size])
