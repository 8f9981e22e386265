"""The centred gradient (Montavon and Mueller 2012), for products of any order.

A weight is moved as if it multiplied units less their means, and the biases make up the
difference. That is a change of coordinates, so the optimum stays where it is.
"""

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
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
        self._coordinates = coordinates
        biases = model.factors(1)[0][:, 0]
        position = np.full(model.units.n_slots, -1)
        position[biases] = np.arange(len(biases))
        position[biases[coordinates.fixed[coordinates.fixed < len(biases)]]] = -1
        self._indices = [group.index for order, group in model.products.items() if order > 1]
        orders = np.concatenate([np.empty(0, int), *(np.full(*i.shape) for i in self._indices)])
        self._biases = slice(len(biases))
        self._weights = slice(len(biases), len(biases) + len(orders))
        columns = position[np.concatenate([np.empty(0, int), *map(np.ravel, self._indices)])]
        rows = np.arange(len(orders)).repeat(orders)
        self._is_used = (columns >= 0) & ~np.isin(rows + len(biases), coordinates.fixed)
        self._rows, self._columns = rows[self._is_used], columns[self._is_used]
        # (weights, biases): how far a step of each weight moves the field that a bias sets.
        self._shifts = csr_array(
            (np.zeros(len(self._rows), np.float32), (self._rows, self._columns)),
            shape=(len(orders), len(biases)),
        )
        self._transposed = self._shifts.T

    def move_to(self, means: Array) -> None:
        if not len(self._rows):
            return
        parts = [partner_means(index, np.nan_to_num(means)).ravel() for index in self._indices]
        shifts = np.concatenate(parts)[self._is_used]
        if self._coordinates.n_gaussians:
            scales = self._coordinates.scales(self._coordinates.values)
            shifts *= scales[self._weights][self._rows] / scales[self._columns]
        self._shifts.data[:] = self._transposed.data[:] = shifts

    def gradient(self, gradient: Array) -> None:
        """In place, from the model's coordinates to centred ones."""
        gradient[self._weights] -= self._shifts @ gradient[self._biases]

    def step(self, step: Array) -> None:
        """In place, from centred coordinates to the model's."""
        step[self._biases] -= self._transposed @ step[self._weights]

    def project(self, values: Array) -> None:
        """Where a bound cuts a weight's step short, the biases give back their part of it."""
        if not self._coordinates.bounds_weights:
            self._coordinates.project(values)
            return
        before = values[self._weights].copy()
        self._coordinates.project(values)
        values[self._biases] -= self._transposed @ (values[self._weights] - before)
