"""The centred gradient for tables over two categorical units, whose entries are products too."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.train.parameter_map import Centring, ParameterMap


class TableCentring(Centring):
    """On the host. It takes the groups of tables in which all is free, the units' biases too."""

    def __init__(self, model: Model, parameter_map: ParameterMap) -> None:
        super().__init__(model, parameter_map)
        self._model, units = model, model.units
        #: The number of a group, and for each of its two axes the (tables, states) slots.
        self._tables: list[tuple[int, Array, Array]] = []
        for number, group in enumerate(model.table_groups, len(model.products)):
            is_free = model.notes.ties is None and not group.frozen.any()
            is_free &= bool(np.isfinite(group.weights).all())
            if group.order == 2 and is_free and units.is_one_hot[group.index].all():
                left, right = (
                    units.first_slot[unit, None] + np.arange(size)
                    for unit, size in zip(group.index.T, group.weights.shape[1:], strict=True)
                )
                if min(self._position[left].min(), self._position[right].min()) >= 0:
                    self._tables.append((number, left, right))

    def gradient(self, gradient: Array) -> None:
        super().gradient(gradient)
        parts, means = split(self._model, gradient)[0], self._means
        for number, left, right in self._tables:
            first = np.stack([gradient[self._position[left]], means[left]], axis=2)
            parts[number] -= first @ np.stack([means[right], gradient[self._position[right]]], 1)

    def step(self, step: Array) -> None:
        super().step(step)
        parts, means = split(self._model, step)[0], self._means
        for number, left, right in self._tables:
            tables = parts[number]
            np.subtract.at(step, self._position[left], (tables @ means[right][..., None])[..., 0])
            np.subtract.at(step, self._position[right], (means[left][:, None] @ tables)[:, 0])
