"""The numbers that an optimiser moves, and how they become a model's parameters.

They are the parameters themselves, except around Gaussian units. There they are the
(a, w, log sigma) of Mocanu et al.: a bias is a / sigma^2, and any other weight is w over the
sigma of each Gaussian that it joins.
"""

import numpy as np
from scipy.sparse import csr_array

from pgmbm.backends.arrays import HOST, Arrays
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, split
from pgmbm.train.options import Training

#: A learnt sigma stays above this share of its column's standard deviation. Without a floor,
#: a column of few distinct values has a density without bound.
SIGMA_FLOOR = 0.1
_ALL = slice(None)


class Coordinates:
    def __init__(
        self, model: Model, options: Training, deviations: Array, arrays: Arrays = HOST
    ) -> None:
        """`deviations` is each modelled Gaussian's spread in the data, 0 if hidden or constant.

        All vectors that are given or returned are among `arrays`, as is `values`.
        """
        self.arrays, put = arrays, arrays.put
        natural = parameters(model)
        self.n_gaussians = len(model.units.gaussians)
        self._sigmas = slice(model.n_parameters, None)
        self._forbidden = put(np.flatnonzero(natural == -np.inf))

        is_fixed = natural == -np.inf
        parts, squares = split(model, is_fixed)
        for part, group in zip(parts, model.factor_groups, strict=True):
            part[group.frozen] = True
        squares[:] = (deviations == 0) | (options.sigma != "learn")
        self.fixed = put(np.flatnonzero(is_fixed))
        powers = _powers(model)
        self._powers = arrays.sparse(powers) if self.n_gaussians else None
        self._first_squares = put(natural[self._sigmas])

        log_sigma = np.log(model.units.sigma[model.units.gaussians])
        values = np.where(natural == -np.inf, 0, natural) * np.exp(powers @ log_sigma)
        self._first_log_sigma = put(log_sigma)
        with np.errstate(divide="ignore"):
            log_deviations = np.log(deviations)
        takes_data = (deviations > 0) & (options.sigma == "data")
        values[self._sigmas] = np.where(takes_data, log_deviations, log_sigma)
        decay = np.full(len(natural), options.weight_decay, np.float32)
        if options.bias_decay is not None:
            decay[self._sigmas] = options.bias_decay
            for part, group in zip(split(model, decay)[0], model.factor_groups, strict=True):
                if group.order == 1:
                    part[:] = options.bias_decay
        decay[is_fixed] = 0
        self.values, self.decay = put(values), put(decay)

        self._coupling_bound = options.coupling_bound
        couplings, self._coupled = _couplings(model, is_fixed)
        self._couplings = put(couplings)

        #: Whether `project` may move more than biases and sigmas.
        self.bounds_weights = bool(options.weight_bound or options.coupling_bound)
        self._bounds = None
        if options.sigma == "learn" or options.weight_bound or options.bias_bound:
            upper = np.full(len(natural), np.inf)
            for part, group in zip(split(model, upper)[0], model.factor_groups, strict=True):
                part[:] = (
                    options.weight_bound if group.order > 1 else options.bias_bound
                ) or np.inf
            lower = -upper
            lower[self._sigmas] = log_deviations + np.log(SIGMA_FLOOR)
            lower[is_fixed], upper[is_fixed] = -np.inf, np.inf
            self._bounds = put(lower), put(upper)
        self.project(self.values)

    @property
    def are_parameters(self) -> bool:
        """Whether the values are the parameters themselves, all of them free to go anywhere."""
        return not (self.n_gaussians or len(self.fixed) or self._bounds)

    def project(self, values: Array) -> None:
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
        """`direction`, without the parts that push against a bound. Both may be a part, `at`."""
        if self._bounds is None:
            return direction
        lower, upper = (bound[at] for bound in self._bounds)
        return np.where(np.where(direction < 0, values <= lower, values >= upper), 0, direction)

    def ascent(self, gradient: Array, at: slice = _ALL) -> Array:
        """The penalised gradient at the current values, in the precision of the gradient."""
        ascent = self.values[at].astype(gradient.dtype)
        ascent *= self.decay[at]
        return np.subtract(gradient[at], ascent, out=ascent)

    def scales(self, values: Array) -> Array:
        """What each value but a sigma is multiplied by to give its parameter."""
        if self._powers is None:
            return np.ones_like(values)
        return np.exp(-(self._powers @ values[self._sigmas]))

    def parameters(self, values: Array) -> Array:
        if not self.n_gaussians and not len(self._forbidden):
            return values
        log_sigma = values[self._sigmas]
        natural = values * self.scales(values)
        natural[self._sigmas] = self._first_squares * np.exp(
            2 * (self._first_log_sigma - log_sigma)
        )
        natural[self._forbidden] = -np.inf
        return natural

    def gradient(self, values: Array, natural_gradient: Array) -> Array:
        """The chain rule through `parameters`. Its argument may be overwritten."""
        gradient = natural_gradient
        if self._powers is not None:
            log_sigma = values[self._sigmas]
            gradient = natural_gradient * self.scales(values)
            through_weights = self._powers.T @ (values * gradient)
            gradient[self._sigmas] = (
                gradient[self._sigmas] * np.exp(-2 * log_sigma) - through_weights
            )
        if len(self.fixed):
            gradient[self.fixed] = 0
        return gradient


def _couplings(model: Model, is_fixed: Array) -> tuple[Array, Array]:
    """The positions of the trained pairs of Gaussians, and their ends, numbered from 0."""
    pairs, first = model.factors(2)[0], len(model.factors(1)[0])
    if len(model.units.gaussians) < 2:
        pairs = pairs[:0]
    is_gaussian = np.isin(model.units.slot_unit, model.units.gaussians)
    chosen = np.flatnonzero(is_gaussian[pairs].all(axis=1) & ~is_fixed[first : first + len(pairs)])
    return first + chosen, np.unique(pairs[chosen], return_inverse=True)[1].reshape(-1, 2)


def _powers(model: Model) -> csr_array:
    """(parameters, Gaussians): the power of each sigma that a stored weight is divided by.

    A frozen weight is frozen as it is stored, so it has none.
    """
    units = model.units
    size = model.n_parameters + len(units.gaussians)
    column = np.full(units.n_slots, -1)
    column[units.first_slot[units.gaussians]] = np.arange(len(units.gaussians))
    matrix, first = csr_array((size, len(units.gaussians))), 0
    for group in model.products.values() if len(units.gaussians) else ():
        factor, place = np.nonzero((column[group.index] >= 0) & ~group.frozen[:, None])
        powers = np.full(len(factor), 2.0 if group.order == 1 else 1.0)
        entries = (first + factor, column[group.index[factor, place]])
        matrix += csr_array((powers, entries), shape=matrix.shape)
        first += len(group)
    return matrix
