"""The weights of a pairwise model as dense panels, one a unit, and the way back for gradients."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.units import Role, Units

MOST_STATES = 32
_MOST_BYTES = 2**32
#: The bias of a state that a unit lacks.
ABSENT = -1e20


class Weights(NamedTuple):
    """In float32. Rows are padded to a power of two, so that one is a whole vector."""

    #: (units, width)
    biases: Array
    #: (units, units, states, width): [i, j, b, a] joins state a of unit i to state b of unit j.
    couplings: Array


def obstacle(model: Model) -> str | None:
    """Why the model has no panels, if it has none."""
    units = model.units
    if (units.role != Role.VISIBLE).any() or units.is_real.any():
        return "it has hidden, input or Gaussian units"
    if any(group.order > 2 for group in model.factor_groups):
        return "it has factors of more than two units"
    if units.n_states.max(initial=0) > MOST_STATES:
        return f"a unit has more than {MOST_STATES} states"
    if any(group.weights.min() == -np.inf for group in model.table_groups):
        return "it has hard constraints"
    return None


def shape_of(units: Units) -> tuple[int, int, int, int]:
    """Of `Weights.couplings`."""
    most = int(units.n_states.max())
    return len(units), len(units), most, max(8, 1 << (most - 1).bit_length())


class Panels:
    """A linear map from parameter vectors, as `ir.parameters` has them, to `Weights`."""

    def __init__(self, model: Model, user: str) -> None:
        """`user` names the caller in errors."""
        if reason := obstacle(model):
            raise InvalidValueError(f"{user} needs a pairwise model of discrete data, but {reason}")
        self._model, self.shape = model, shape_of(model.units)
        if (size := 4 * np.prod(self.shape, dtype=float)) > _MOST_BYTES:
            raise BudgetError(
                f"{user} would hold every pair of {model.n_units:,} units, in {size / 1e9:.1f} GB; "
                f"the limit is {_MOST_BYTES / 1e9:.1f}"
            )
        self._products = [self._places(group.index) for group in model.products.values()]

    def _places(self, index: Array) -> tuple[Array, csr_array]:
        """The flat positions that these products add to, and the (positions, products) signs."""
        units = self._model.units
        source, signs = np.arange(len(index)), np.ones(len(index))
        states = units.slot_state[index]
        for axis in range(index.shape[1]):  # a spin is -1, and not 0, in its other state
            spins = np.flatnonzero(units.is_spin[units.slot_unit[index[source, axis]]])
            low = states[spins]
            low[:, axis] = 0
            source, signs = np.append(source, source[spins]), np.append(signs, -signs[spins])
            states = np.concatenate([states, low])
        owners = units.slot_unit[index[source]]
        if index.shape[1] == 1:
            flat = owners[:, 0] * self.shape[3] + states[:, 0]
        else:
            ways = np.vstack([owners, owners[:, ::-1]]), np.vstack([states[:, ::-1], states])
            flat = np.ravel_multi_index(tuple(np.hstack(ways).T), self.shape)
            source, signs = np.tile(source, 2), np.tile(signs, 2)
        places, rows = np.unique(flat, return_inverse=True)
        return places, csr_array((signs, (rows, source)), shape=(len(places), len(index)))

    def zeros(self) -> Weights:
        # A vector that straddles cache lines takes twice as long to load.
        size = int(np.prod(self.shape))
        buffer = np.zeros(size + 16, np.float32)
        skip = -buffer.ctypes.data % 64 // 4
        couplings = buffer[skip : skip + size].reshape(self.shape)
        return Weights(np.zeros(self.shape[::3], np.float32), couplings)

    def spread(self, parameters: Array) -> Weights:
        model, weights = self._model, self.zeros()
        parts = split(model, parameters)[0]
        for group, part in zip(model.table_groups, parts[len(model.products) :], strict=True):
            if group.order == 1:
                weights.biases[group.index[:, 0], : part.shape[1]] = part
            else:
                (i, j), (_, a, b) = group.index.T, part.shape
                weights.couplings[j, i, :a, :b] = part
                weights.couplings[i, j, :b, :a] = part.swapaxes(1, 2)
        for order, part, (places, signs) in zip(
            model.products, parts, self._products, strict=False
        ):
            weights[order - 1].reshape(-1)[places] += signs @ part
        weights.biases[np.arange(self.shape[3]) >= model.units.n_states[:, None]] = ABSENT
        return weights

    def collect(self, weights: Weights) -> Array:
        """The transpose of `spread`: each parameter's sum over the places that it went to."""
        model = self._model
        vector = np.empty(model.n_parameters, np.float32)
        parts = split(model, vector)[0]
        for group, part in zip(model.table_groups, parts[len(model.products) :], strict=True):
            if group.order == 1:
                part[:] = weights.biases[group.index[:, 0], : part.shape[1]]
            else:
                (i, j), (_, a, b) = group.index.T, part.shape
                part[:] = weights.couplings[j, i, :a, :b]
                part += weights.couplings[i, j, :b, :a].swapaxes(1, 2)
        for order, part, (places, signs) in zip(
            model.products, parts, self._products, strict=False
        ):
            part[:] = signs.T @ weights[order - 1].reshape(-1)[places]
        return vector
