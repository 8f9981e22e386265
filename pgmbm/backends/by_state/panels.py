"""The weights of a pairwise model as dense panels, one a unit, and the way back for gradients."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.units import Role

MOST_STATES = 32
_MOST_BYTES = 2**32
#: The bias of a state that a unit lacks.
ABSENT = -1e20


class Weights(NamedTuple):
    """In float32. Rows are padded to a power of two, so that one is a whole vector."""

    #: (targets, width)
    biases: Array
    #: (targets, sources, states, width): [i, j, b, a] joins state a of i to state b of j.
    couplings: Array


def obstacle(model: Model) -> str | None:
    """Why the model has no panels, if it has none."""
    units = model.units
    if len(units.hidden) or units.is_real.any():
        return "it has hidden or real units"
    if any(group.order > 2 for group in model.factor_groups):
        return "it has factors of more than two units"
    if units.n_states.max(initial=0) > MOST_STATES:
        return f"a unit has more than {MOST_STATES} states"
    if any(group.weights.min() == -np.inf for group in model.table_groups):
        return "it has hard constraints"
    return None


def sides_of(model: Model) -> tuple[Array, Array]:
    """The targets, which are the visible units, and the sources that their fields come from."""
    is_target, edges = model.units.role == Role.VISIBLE, primal_edges(model)
    sources = np.unique(edges[is_target[edges[:, ::-1]]])
    return np.flatnonzero(is_target), sources if len(sources) else np.zeros(1, int)


def shape_of(model: Model) -> tuple[int, int, int, int]:
    """Of `Weights.couplings`."""
    most, (targets, sources) = int(model.units.n_states.max()), sides_of(model)
    return len(targets), len(sources), most, max(8, 1 << (most - 1).bit_length())


class Panels:
    """A linear map from parameter vectors, as `ir.parameters` has them, to `Weights`."""

    def __init__(self, model: Model, user: str) -> None:
        """`user` names the caller in errors."""
        if reason := obstacle(model):
            raise InvalidValueError(f"{user} needs a pairwise model of discrete data, but {reason}")
        self._model, self.shape = model, shape_of(model)
        if (size := 4 * np.prod(self.shape, dtype=float)) > _MOST_BYTES:
            raise BudgetError(
                f"{user} would hold every pair of {model.n_units:,} units, in {size / 1e9:.1f} GB; "
                f"the limit is {_MOST_BYTES / 1e9:.1f}"
            )
        self.targets, self.sources = sides_of(model)
        #: (2, units): each one's place among the targets and among the sources, or -1.
        self._place = np.full((2, model.n_units), -1)
        for place, members in zip(self._place, (self.targets, self.sources), strict=True):
            place[members] = np.arange(len(members))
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
        if index.shape[1] == 2:
            owners, states = (np.vstack([each, each[:, ::-1]]) for each in (owners, states))
            source, signs = np.tile(source, 2), np.tile(signs, 2)
        is_used = self._place[0, owners[:, 0]] >= 0
        owners, states, source, signs = (each[is_used] for each in (owners, states, source, signs))
        places = self._place[np.arange(index.shape[1]), owners]
        shape = self.shape if index.shape[1] == 2 else self.shape[::3]
        flat = np.ravel_multi_index((*places.T, *states.T[::-1]), shape)
        places, rows = np.unique(flat, return_inverse=True)
        return places, csr_array((signs, (rows, source)), shape=(len(places), len(index)))

    def zeros(self) -> Weights:
        # A vector that straddles cache lines takes twice as long to load.
        size = int(np.prod(self.shape))
        buffer = np.zeros(size + 16, np.float32)
        skip = -buffer.ctypes.data % 64 // 4
        couplings = buffer[skip : skip + size].reshape(self.shape)
        return Weights(np.zeros(self.shape[::3], np.float32), couplings)

    def _views(self, weights: Weights, parts: list[Array]) -> Iterator[tuple[Any, ...]]:
        """(array, place, tables, which): array[place] is laid out as tables[which] is."""
        model = self._model
        for group, part in zip(model.table_groups, parts[len(model.products) :], strict=True):
            # The target's states are the last axis.
            ways = (group.index[:, ::-1], part), (group.index, part.mT)
            for index, tables in ways[: group.order]:
                places = self._place[np.arange(group.order), index]
                if (is_used := places[:, 0] >= 0).any():
                    place = (*places[is_used].T, *map(slice, tables.shape[1:]))
                    which = slice(None) if is_used.all() else is_used
                    yield weights[group.order - 1], place, tables, which

    def spread(self, parameters: Array) -> Weights:
        model, weights = self._model, self.zeros()
        parts = split(model, parameters)[0]
        for array, place, tables, which in self._views(weights, parts):
            array[place] = tables[which]
        for order, part, (places, signs) in zip(
            model.products, parts, self._products, strict=False
        ):
            weights[order - 1].reshape(-1)[places] += signs @ part
        sizes = model.units.n_states[self.targets, None]
        weights.biases[np.arange(self.shape[3]) >= sizes] = ABSENT
        return weights

    def collect(self, weights: Weights) -> Array:
        """The transpose of `spread`: each parameter's sum over the places that it went to."""
        model = self._model
        vector = np.zeros(model.n_parameters, np.float32)
        parts = split(model, vector)[0]
        for array, place, tables, which in self._views(weights, parts):
            tables[which] += array[place]
        for order, part, (places, signs) in zip(
            model.products, parts, self._products, strict=False
        ):
            part[:] = signs.T @ weights[order - 1].reshape(-1)[places]
        return vector
