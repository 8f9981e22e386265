"""The centred gradient (Montavon and Mueller 2012), for products of any order.

A weight is moved as if it multiplied units less their means, and the biases make up the
difference. That is a change of coordinates, so the optimum stays where it is.
"""

import numpy as np
from scipy.sparse import csr_array

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.lower.layout import Block, find_blocks
from pgmbm.train.coordinates import Coordinates

#: The share of a new batch in the running mean of a hidden slot.
_SLIDING = 0.1


class SlotMeans:
    """Each slot's mean when the data is clamped: known if observed, and tracked if hidden."""

    def __init__(self, model: Model) -> None:
        assert model.notes.base_rates is not None
        self._is_hidden = np.isnan(model.notes.base_rates[:, 0])
        self.values = model.notes.base_rates[:, 0].copy()

    def follow(self, batch_means: Array) -> None:
        known = np.where(np.isnan(self.values), batch_means, self.values)
        moved = np.nan_to_num(known + _SLIDING * (batch_means - known))
        self.values[self._is_hidden] = moved[self._is_hidden]


def partner_means(index: Array, means: Array) -> Array:
    """For each member of each product, the product of the other members' means."""
    members, places = means[index], np.arange(index.shape[1])
    if len(places) == 2:
        return members[:, ::-1]
    return np.column_stack([members[:, places != place].prod(axis=1) for place in places])


class Centring:
    def __init__(self, model: Model, coordinates: Coordinates) -> None:
        self._coordinates, self._arrays = coordinates, coordinates.arrays
        put, fixed = self._arrays.put, self._arrays.get(coordinates.fixed)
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
        if 2 in model.products and not coordinates.n_gaussians and is_used.all():
            self._blocks, is_covered = find_blocks(indices[0], len(biases))
            is_used[: 2 * len(is_covered)] = ~is_covered.repeat(2)
        rows, columns = rows[is_used], columns[is_used]
        self._rows, self._columns, self._is_used = put(rows), put(columns), put(is_used)
        self._indices = [put(index) for index in indices]
        # (weights, biases): how far a step of each weight moves the field that a bias sets.
        entries = np.zeros(len(rows), np.float32), (rows, columns)
        self._shifts = self._arrays.sparse(csr_array(entries, shape=(len(orders), len(biases))))
        self._transposed = self._shifts.T

    def move_to(self, means: Array) -> None:
        self._means[:] = means = self._arrays.put(np.nan_to_num(means))
        if not len(self._rows):
            return
        parts = [partner_means(index, means).ravel() for index in self._indices]
        shifts = np.concatenate(parts)[self._is_used]
        if self._coordinates.n_gaussians:
            scales = self._coordinates.scales(self._coordinates.values)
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
        if not self._coordinates.bounds_weights:
            self._coordinates.project(values)
            return
        cut = np.zeros_like(values)
        cut[self._weights] = -values[self._weights]
        self._coordinates.project(values)
        cut[self._weights] += values[self._weights]
        self.step(cut)
        values[self._biases] += cut[self._biases]
