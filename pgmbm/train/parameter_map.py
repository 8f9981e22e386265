"""The map from the free parameters, which an optimiser moves, to a model's parameters.

It is the identity, except for ties and around Gaussian units. The symbols of tied weights follow
all other values, and those weights keep only their constant parts. Around Gaussian units the free
parameters are the (a, w, log sigma) of Mocanu et al.: a bias is a / sigma^2, and any other weight
is w over the sigma of each Gaussian that it joins. Objectives and kernels see only the model's
parameters.
"""

import math

import numpy as np
from scipy.sparse import csr_array

from pgmbm.backends.arrays import HOST, Arrays
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.interface import Centres
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, split
from pgmbm.ir.ties import positions, tied_positions
from pgmbm.lower.layout import Block, find_blocks
from pgmbm.train.options import Training

#: A learnt sigma stays above this share of its column's standard deviation. Without a floor,
#: a column of few distinct values has a density without bound.
SIGMA_FLOOR = 0.1
_ALL, _NONE = slice(None), np.empty(0, int)


class ParameterMap:
    """`values` are the free parameters, with their decay and bounds."""

    def __init__(
        self, model: Model, options: Training, deviations: Array, arrays: Arrays = HOST
    ) -> None:
        """`deviations` are the Gaussians' in the data, or 0. Vectors live in `arrays`."""
        self.arrays, put = arrays, arrays.put
        natural = parameters(model)
        self.n_gaussians = len(model.units.gaussians)
        self._sigmas = slice(model.n_parameters, len(natural))
        self._own = slice(len(natural))
        self._forbidden = put(np.flatnonzero(natural == -np.inf))

        is_fixed = natural == -np.inf
        parts, squares = split(model, is_fixed)
        for part, group in zip(parts, model.factor_groups, strict=True):
            part[group.frozen] = True
        squares[:] = (deviations == 0) | (options.sigma != "learn")
        self.tying = None if model.notes.ties is None else Tying(model, options, arrays)
        is_fixed[tied_positions(model)] = True
        self.fixed = put(np.flatnonzero(is_fixed))
        powers = _powers(model, is_fixed)
        self._powers = arrays.sparse(powers) if self.n_gaussians else None
        self._first_squares = put(natural[self._sigmas])

        log_sigma = np.log(model.units.sigma[model.units.gaussians])
        values = np.where(natural == -np.inf, 0, natural) * np.exp(powers @ log_sigma)
        self._first_log_sigma = put(log_sigma)
        with np.errstate(divide="ignore"):
            log_deviations = np.log(deviations)
        takes_data = (deviations > 0) & (options.sigma == "data")
        values[self._sigmas] = np.where(takes_data, log_deviations, log_sigma)
        decay = np.full(len(natural), options.weight_decay or 0, np.float32)
        if options.bias_decay is not None:
            decay[self._sigmas] = options.bias_decay
            for part, group in zip(split(model, decay)[0], model.factor_groups, strict=True):
                if group.order == 1:
                    part[:] = options.bias_decay
        decay[is_fixed] = 0
        if self.tying is not None:
            values = np.append(values - arrays.get(self.tying.weights()), self.tying.first_values)
            decay = np.append(decay, self.tying.decay)
        self.values, self.decay = put(values), put(decay)

        self._coupling_bound = options.coupling_bound
        couplings, self._coupled = _couplings(model, is_fixed)
        self._couplings = put(couplings)

        #: Whether `project` may move more than biases and sigmas.
        self.bounds_weights = bool(options.weight_bound or options.coupling_bound)
        self._bounds = None
        if options.sigma == "learn" or options.weight_bound or options.bias_bound:
            upper = np.full(len(values), np.inf)
            for part, group in zip(split(model, upper)[0], model.factor_groups, strict=True):
                part[:] = (
                    options.weight_bound if group.order > 1 else options.bias_bound
                ) or np.inf
            lower = -upper
            lower[self._sigmas] = log_deviations + np.log(SIGMA_FLOOR)
            lower[self._own][is_fixed], upper[self._own][is_fixed] = -np.inf, np.inf
            self._bounds = put(lower), put(upper)
        self.project(self.values)

    @property
    def is_identity(self) -> bool:
        """Whether the values are the parameters themselves, all of them free to go anywhere."""
        return not (self.n_gaussians or len(self.fixed) or self._bounds)

    @property
    def has_linear_ties(self) -> bool:
        return self.tying is not None and self.tying.slopes is not None

    def log_sigmas(self) -> Array:
        return self.values[self._sigmas]

    def project(self, values: Array) -> None:
        """In place, onto the bounds."""
        if self._bounds is not None:
            np.clip(values, *self._bounds, out=values)
        if self._coupling_bound is not None and len(self._couplings):
            # Scaled by the sigmas, the precision is the identity less this matrix.
            matrix = np.zeros((self._coupled.max() + 1,) * 2)
            couplings = self.arrays.get(values[self._couplings])
            matrix[self._coupled[:, 1], self._coupled[:, 0]] = couplings
            if np.isfinite(matrix).all():
                largest = max(np.linalg.eigvalsh(matrix)[-1], self._coupling_bound)
                values[self._couplings] *= self._coupling_bound / largest

    def within_bounds(self, values: Array, direction: Array, at: slice = _ALL) -> Array:
        """`direction`, without the parts that push against a bound. Both cover the slice `at`."""
        if self._bounds is None:
            return direction
        lower, upper = (bound[at] for bound in self._bounds)
        return np.where(np.where(direction < 0, values <= lower, values >= upper), 0, direction)

    def ascent(self, gradient: Array, at: slice = _ALL) -> Array:
        """The penalised gradient at the current values, in the precision of the gradient."""
        ascent = self.values[at].astype(gradient.dtype)
        ascent *= self.decay[at]
        return np.subtract(gradient[at], ascent, out=ascent)

    def steepest(self, gradient: Array) -> float:
        """The largest entry of the penalised gradient that no bound holds back."""
        largest = [0.0]
        for some in self.arrays.chunks(len(self.values)):
            ascent = self.within_bounds(self.values[some], self.ascent(gradient, some), some)
            largest.append(float(np.abs(ascent).max()))
        return float(np.max(largest))

    def scales(self, values: Array) -> Array:
        """What each value but a sigma is multiplied by to give its parameter."""
        if self._powers is None:
            return np.ones_like(values[self._own])
        return np.exp(-(self._powers @ values[self._sigmas]))

    def parameters(self, values: Array) -> Array:
        """The model's parameter vector at these values."""
        if not (self.n_gaussians or len(self._forbidden) or self.tying):
            return values
        log_sigma = values[self._sigmas]
        natural = values[self._own] * self.scales(values)
        if self.tying is not None:
            natural += self.tying.weights(values)
        natural[self._sigmas] = self._first_squares * np.exp(
            2 * (self._first_log_sigma - log_sigma)
        )
        natural[self._forbidden] = -np.inf
        return natural

    def gradient(self, values: Array, natural_gradient: Array) -> Array:
        """The chain rule through `parameters`. Its argument may be overwritten."""
        gradient = natural_gradient
        of_symbols = self.tying and self.tying.gradient(values, natural_gradient)
        if self._powers is not None:
            log_sigma = values[self._sigmas]
            gradient = natural_gradient * self.scales(values)
            through_weights = self._powers.T @ (values[self._own] * gradient)
            gradient[self._sigmas] = (
                gradient[self._sigmas] * np.exp(-2 * log_sigma) - through_weights
            )
        if len(self.fixed):
            gradient[self.fixed] = 0
        return gradient if of_symbols is None else np.concatenate([gradient, of_symbols])


class Tying:
    """The part of the parameters that comes from symbols, whose values end the map's."""

    def __init__(self, model: Model, options: Training, arrays: Arrays) -> None:
        assert model.notes.ties is not None
        self._ties = ties = model.notes.ties
        at, self._arrays = positions(model, ties), arrays
        entries = ties.coefficient[at >= 0], (at[at >= 0], ties.term[at >= 0])
        matrix = csr_array(entries, shape=(len(parameters(model)), ties.n_terms))
        self._matrix = arrays.sparse(matrix)
        # How many weights each symbol stands for. It has the decay of them all.
        counts = (matrix**2).sum(axis=0)
        if ties.terms is not None:
            own = [{symbol.name for symbol in term.free_symbols} for term in ties.terms]
            counts = np.array([counts @ [name in names for names in own] for name in ties.names])
        # In these units a plain step follows the mean of their gradients, and not the sum.
        is_plain = options.optimizer in ("momentum", "lbfgs")
        self._unit = np.sqrt(np.where(is_plain & (counts > 0), counts, 1))
        self.first_values = ties.values * self._unit
        #: On the host: the (parameters, values of symbols) derivatives, if they are constant.
        self.slopes = csr_array(matrix / self._unit) if ties.terms is None else None
        self.decay = ((options.weight_decay or 0) * counts / self._unit**2).astype(np.float32)

    def symbols(self, values: Array) -> Array:
        """On the host."""
        return self._arrays.get(values[-len(self._unit) :]) / self._unit

    def weights(self, values: Array | None = None) -> Array:
        """By default at the first values."""
        symbols = self._ties.values if values is None else self.symbols(values)
        return self._matrix @ self._arrays.put(self._ties.terms_at(symbols))

    def gradient(self, values: Array, natural_gradient: Array) -> Array:
        by_term = self._arrays.get(self._matrix.T @ natural_gradient.astype(float))
        found = self._ties.chained(self.symbols(values), by_term) / self._unit
        return self._arrays.put(found.astype(natural_gradient.dtype))


def _couplings(model: Model, is_fixed: Array) -> tuple[Array, Array]:
    """The positions of the trained pairs of Gaussians, and their ends, numbered from 0."""
    pairs, first = model.factors(2)[0], len(model.factors(1)[0])
    if len(model.units.gaussians) < 2:
        pairs = pairs[:0]
    is_gaussian = np.isin(model.units.slot_unit, model.units.gaussians)
    chosen = np.flatnonzero(is_gaussian[pairs].all(axis=1) & ~is_fixed[first : first + len(pairs)])
    return first + chosen, np.unique(pairs[chosen], return_inverse=True)[1].reshape(-1, 2)


def _powers(model: Model, is_fixed: Array) -> csr_array:
    """(parameters, Gaussians): the power of each sigma that a stored weight is divided by.

    A frozen or tied weight is so as it is stored, and has none.
    """
    units = model.units
    size = model.n_parameters + len(units.gaussians)
    column = np.full(units.n_slots, -1)
    column[units.first_slot[units.gaussians]] = np.arange(len(units.gaussians))
    matrix, first = csr_array((size, len(units.gaussians))), 0
    for group in model.products.values() if len(units.gaussians) else ():
        is_free = ~is_fixed[first : first + len(group), None]
        factor, place = np.nonzero((column[group.index] >= 0) & is_free)
        powers = np.full(len(factor), 2.0 if group.order == 1 else 1.0)
        entries = (first + factor, column[group.index[factor, place]])
        matrix += csr_array((powers, entries), shape=matrix.shape)
        first += len(group)
    return matrix


def partner_means(index: Array, means: Array) -> Array:
    """For each member of each product, the product of the other members' means."""
    members, places = means[index], np.arange(index.shape[1])
    if len(places) == 2:
        return members[:, ::-1]
    return np.column_stack([members[:, places != place].prod(axis=1) for place in places])


def _range(consecutive: Array) -> slice:
    return slice(consecutive[0], consecutive[-1] + 1)


class Centring:
    """The centred gradient (Montavon and Mueller 2012), for products of any order.

    A weight moves as if it multiplied units less their means, and the biases make up the
    difference. That is a change of coordinates, so the optimum stays where it is.
    """

    def __init__(self, model: Model, parameter_map: ParameterMap, tied: Array = _NONE) -> None:
        """`tied` lists the fixed parameters that a subclass moves through their symbols."""
        self._map, self._arrays = parameter_map, parameter_map.arrays
        put, fixed = self._arrays.put, np.setdiff1d(self._arrays.get(parameter_map.fixed), tied)
        biases = model.factors(1)[0][:, 0]
        position = np.full(model.units.n_slots, -1)
        position[biases] = np.arange(len(biases))
        position[biases[fixed[fixed < len(biases)]]] = -1
        self._position, self._means = put(position), put(np.zeros(len(position), np.float32))
        indices = [group.index for order, group in model.products.items() if order > 1]
        orders = np.concatenate([np.empty(0, int), *(np.full(*i.shape) for i in indices)])
        self._biases = slice(len(biases))
        self._weights = slice(len(biases), len(biases) + len(orders))
        columns = position[np.concatenate([np.empty(0, int), *map(np.ravel, indices)])]
        rows = np.arange(len(orders)).repeat(orders)
        is_used = (columns >= 0) & ~np.isin(rows + len(biases), fixed)
        # In a dense block the shifts have rank two, unless sigmas or fixed weights break that.
        self._blocks: tuple[Block, ...] = ()
        if 2 in model.products and not parameter_map.n_gaussians and is_used.all():
            self._blocks, is_covered = find_blocks(indices[0], len(biases))
            is_used[: 2 * len(is_covered)] = ~is_covered.repeat(2)
        #: None unless all values are biases, or weights of dense blocks.
        self.centres: Centres | None = None
        in_blocks = sum(math.prod(block.shape) for block in self._blocks)
        if in_blocks and len(biases) + in_blocks == len(parameter_map.values):
            sides = [(b, _range(position[b.left]), _range(position[b.right])) for b in self._blocks]
            self.centres = Centres(len(biases), tuple(sides), self._means)
        rows, columns = rows[is_used], columns[is_used]
        self._rows, self._columns, self._is_used = put(rows), put(columns), put(is_used)
        self._indices = [put(index) for index in indices]
        # (weights, biases): how far a step of each weight moves the field that a bias sets.
        entries = np.zeros(len(rows), np.float32), (rows, columns)
        self._shifts = self._arrays.sparse(csr_array(entries, shape=(len(orders), len(biases))))
        self._transposed = self._shifts.T

    def move_to(self, means: Array) -> None:
        """Centre on these means, one a slot."""
        self._means[:] = means = self._arrays.put(np.nan_to_num(means))
        if not len(self._rows):
            return
        parts = [partner_means(index, means).ravel() for index in self._indices]
        shifts = np.concatenate(parts)[self._is_used]
        if self._map.n_gaussians:
            scales = self._map.scales(self._map.values)
            shifts *= scales[self._weights][self._rows] / scales[self._columns]
        self._shifts.data[:] = self._transposed.data[:] = shifts

    def gradient(self, gradient: Array) -> None:
        """In place, from the model's coordinates to centred ones."""
        if len(self._rows):
            gradient[self._weights] -= self._shifts @ gradient[self._biases]
        for block in self._blocks:
            left, right = (gradient[self._position[side]] for side in (block.left, block.right))
            factors = np.column_stack([left, self._means[block.left]])
            with blas_threads(1):
                matrix = self._arrays.block(block, gradient)
                matrix -= factors @ np.stack([self._means[block.right], right])

    def step(self, step: Array) -> None:
        """In place, from centred coordinates to the model's."""
        if len(self._rows):
            step[self._biases] -= self._transposed @ step[self._weights]
        for block in self._blocks:
            matrix = self._arrays.block(block, step)
            with blas_threads(1):
                step[self._position[block.left]] -= matrix @ self._means[block.right]
                step[self._position[block.right]] -= self._means[block.left] @ matrix

    def project(self, values: Array) -> None:
        """Where a bound cuts a weight's step short, the biases give back their part of it."""
        if not self._map.bounds_weights:
            self._map.project(values)
            return
        cut = np.zeros_like(values)
        cut[self._weights] = -values[self._weights]
        self._map.project(values)
        cut[self._weights] += values[self._weights]
        self.step(cut)
        values[self._biases] += cut[self._biases]
