"""A topology for data of a known shape: each hidden unit sees one window."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.passes.base import check_budget
from pgmbm.passes.topology import Layered


@dataclass(frozen=True, kw_only=True)
class ReceptiveFields(Layered):
    """Join each hidden unit to one window of an image or a series.

    Windows share no weights, unless `TieTranslations` follows.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.
    shape : list of int
        The array that the first layer fills row by row, such as [28, 28].
    size : int or list of int
        The window's length along every axis, or along each.
    link_radius : float
        Also join the first layer's units to each other, up to this Euclidean distance.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 16 else "hidden") for i in range(20)}
    >>> layers = Model.from_terms({}, units=units)
    >>> passes.ReceptiveFields(shape=[4, 4], size=3).apply(layers, rng=0).n_weights
    36
    """

    shape: list[int]
    size: int | list[int] = 5
    link_radius: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shape", lengths("shape", self.shape))
        positive("link_radius", self.link_radius, or_zero=True)
        if np.iterable(self.size):
            object.__setattr__(self, "size", size := lengths("size", self.size))
            if len(size) != len(self.shape):
                raise InvalidValueError(f"size {size} needs a length for each axis of {self.shape}")
        else:
            whole("size", self.size)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng = generator(rng)
        features, hidden = self.layers(model.units)
        if math.prod(self.shape) != len(features):
            raise InvalidValueError(
                f"shape {self.shape} has {math.prod(self.shape):,} places, "
                f"but the first layer has {len(features):,} units"
            )
        shape = np.array(self.shape)
        size = np.minimum(np.array(self.size, float), shape).astype(np.int64)
        check_budget("receptive_fields", len(hidden) * int(size.prod()), 2, "lower the size")
        corners = np.ravel_multi_index(tuple(_corners(shape, size, len(hidden), rng).T), self.shape)
        window = np.ravel_multi_index(tuple(_grid(size).T), self.shape)
        seen = features[corners[:, None] + window]
        edges = np.column_stack([seen.ravel(), np.repeat(hidden, len(window))])
        links = features[_links(shape, self.link_radius)]
        links = links[(model.units.role[links] != Role.INPUT).any(axis=1)]
        return self.join_layers(model, np.concatenate([edges, links]), features, rng)


def lengths(name: str, value: Any) -> list[int]:
    if isinstance(value, str) or not np.iterable(value) or not 0 < len(value := list(value)) <= 32:
        raise InvalidValueError(
            f"{name} must be a list of lengths, such as [28, 28], not {value!r}"
        )
    return [whole(f"each length of {name}", length) for length in value]


def _grid(shape: Array) -> Array:
    """Every place of an array of this shape, (places, axes), row by row."""
    return np.indices(shape.tolist()).reshape(len(shape), -1).T


def _corners(shape: Array, size: Array, count: int, rng: np.random.Generator) -> Array:
    """Every position as often as `count` allows, then the finest lattice, then others at random."""
    positions = shape - size + 1
    everywhere = _grid(positions)
    rounds, rest = divmod(count, len(everywhere))
    lattice = np.ones(len(shape), np.int64)
    while (
        may_grow := (lattice < positions) & (lattice.prod() // lattice * (lattice + 1) <= rest)
    ).any():
        lattice[np.argmax(may_grow * shape / (size * lattice))] += 1
    fractions = np.where(lattice > 1, _grid(lattice) / np.maximum(lattice - 1, 1), 0.5)
    regular = np.rint(fractions * (positions - 1)).astype(np.int64)[:rest]
    unused = np.delete(everywhere, np.ravel_multi_index(tuple(regular.T), positions.tolist()), 0)
    others = rng.choice(unused, rest - len(regular), replace=False)
    return np.concatenate([np.tile(everywhere, (rounds, 1)), regular, others])


def _links(shape: Array, radius: float) -> Array:
    """The (n, 2) pairs of places that are at most `radius` apart."""
    from scipy.spatial import KDTree

    if radius < 1:
        return np.empty((0, 2), np.int64)
    places = KDTree(_grid(shape))
    count = (int(places.count_neighbors(places, radius)) - places.n) // 2
    check_budget("receptive_fields", count, 2, "lower link_radius")
    return np.unique(places.query_pairs(radius, output_type="ndarray"), axis=0)
