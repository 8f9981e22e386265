"""Tying weights by translation, for lattices and convolutional machines."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.ir import ties
from pgmbm.ir.arguments import Array, Seed, flag
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.passes.base import Pass
from pgmbm.passes.receptive_fields import lengths


@dataclass(frozen=True, kw_only=True)
class TieTranslations(Pass):
    """Tie the products that are shifts of each other. Each set starts at the mean of its weights.

    The observed units fill a grid. A hidden unit stands at the first corner of the window that its
    pairs reach, and those at one corner are its channels, in order. So after `ReceptiveFields` with
    c hidden units for each window, this gives a convolutional machine of c filters. Tables and
    frozen products are left as they are.

    Parameters
    ----------
    shape : list of int
        The array that the observed units fill row by row, such as [28, 28].
    wrap : bool
        Whether shifts go round the edges, as on a torus.
    biases : bool
        Whether the observed units' biases are tied too.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> ring = Model.from_terms({(i, (i + 1) % 4): i for i in range(4)}, unit_type="spin")
    >>> passes.TieTranslations(shape=[4], wrap=True).apply(ring).tied
    {'t0': 1.5}
    """

    shape: list[int]
    wrap: bool = False
    biases: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", lengths("shape", self.shape))
        flag("wrap", self.wrap)
        flag("biases", self.biases)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        require_numeric(model)
        if model.tied:
            raise InvalidValueError("the model has ties already; drop them first, with untied()")
        units, vector = model.units, parameters(model)
        place, channel = self._places(model)
        label = np.full(len(vector), -1)
        first = 0
        for group in model.products.values():
            owners = units.owners(group.index)
            is_tied = ~group.frozen & (channel[owners] >= 0).all(axis=1)
            if group.order == 1 and not self.biases:
                is_tied &= channel[owners[:, 0]] > 0
            if is_tied.any():
                slots, owners = group.index[is_tied], owners[is_tied]
                kinds = channel[owners] * units.width.max() + slots - units.first_slot[owners]
                sets = self._sets(place[owners], kinds)
                label[first + np.flatnonzero(is_tied)] = label.max() + 1 + sets
            first += len(group)
        if not len(at := np.flatnonzero(label >= 0)):
            raise InvalidValueError("the model has no product to tie; join its units first")
        term = label[at]
        values = np.bincount(term, vector[at]) / np.bincount(term)
        vector[at] = values[term]
        names = tuple(f"t{number}" for number in range(len(values)))
        entries = ties.keys(model)[at], vector[at], term, np.ones(len(at))
        notes = replace(model.notes, ties=ties.Ties(names, values, None, *entries))
        return replace(with_parameters(model, vector), notes=notes)

    def _places(self, model: Model) -> tuple[Array, Array]:
        """(units, axes) places, and channels: 0 if observed, -1 if joined to no such unit."""
        units, observed = model.units, model.units.observed
        if math.prod(self.shape) != len(observed):
            raise InvalidValueError(
                f"shape {self.shape} has {math.prod(self.shape):,} places, "
                f"but the model has {len(observed):,} observed units"
            )
        place = np.full((len(units), len(self.shape)), max(self.shape))
        place[observed] = np.column_stack(np.unravel_index(np.arange(len(observed)), self.shape))
        channel = np.full(len(units), -1)
        channel[observed] = 0
        pairs = units.owners(model.factors(2)[0])
        pairs = np.concatenate([pairs, pairs[:, ::-1]])
        hidden, seen = pairs[(channel[pairs] == (-1, 0)).all(axis=1)].T
        np.minimum.at(place, hidden, place[seen])
        hidden = np.unique(hidden)
        corner = np.ravel_multi_index(tuple(place[hidden].T), self.shape)
        order = np.argsort(corner, kind="stable")
        before = np.searchsorted(corner[order], corner[order])
        channel[hidden[order]] = 1 + np.arange(len(hidden)) - before
        return place, channel

    def _sets(self, places: Array, kinds: Array) -> Array:
        """Number products alike if they look the same from one of their members.

        `places` are (products, order, axes), and `kinds` tell the members' channels and states.
        """
        count, order = kinds.shape
        period = np.array(self.shape) * (1 if self.wrap else 2)
        offsets = (places[None] - places.swapaxes(0, 1)[:, :, None]) % period
        cells = np.ravel_multi_index(tuple(np.moveaxis(offsets, 3, 0)), period.tolist())
        views = np.sort(kinds * period.prod() + cells, axis=2).reshape(order * count, order)
        least = distinct_rows(views)[1].reshape(order, count).min(axis=0)
        return np.unique(least, return_inverse=True)[1]
