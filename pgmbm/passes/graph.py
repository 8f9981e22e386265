"""A topology that the user gives."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.models.edge_list import read_edges
from pgmbm.ir.arguments import Array, Seed, generator
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.factors import Factors, rows_in
from pgmbm.ir.graphs import is_library_graph, unpack
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role, Units
from pgmbm.passes.topology import Topology, add_products


@dataclass(frozen=True)
class Graph(Topology):
    """Add the edges that you give. The weights of a repeated edge add up.

    Parameters
    ----------
    edges : networkx.Graph, igraph.Graph or list, optional
        In a list, an edge is two labels and perhaps a weight.
    scale : float
        The standard deviation of the weights of the edges that have none.
    path : str or path, optional
        An edge-list file, in place of `edges`.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model = Model.from_terms(dict.fromkeys("abc", 0.0))
    >>> passes.Graph([("a", "b", 0.5), ("b", "c")]).apply(model, rng=0).terms()["a", "b"]
    0.5
    """

    edges: Any = None
    _: KW_ONLY
    path: str | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.edges is None) == (self.path is None):
            raise InvalidValueError("graph takes either edges or the path of an edge list")
        if self.edges is None:
            if not isinstance(self.path, str | PathLike):
                raise InvalidValueError(f"path must name a file, not be {self.path!r}")
        elif not is_library_graph(self.edges):
            object.__setattr__(self, "edges", _checked_edges(self.edges))

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        units = model.units
        pairs, weights = self._read(units)
        pairs = np.sort(pairs, axis=1)
        if len(loops := pairs[pairs[:, 0] == pairs[:, 1]]):
            raise InvalidValueError(f"an edge joins {units.label(loops[0, 0])!r} to itself")
        is_modelled = (units.role[pairs] != Role.INPUT).any(axis=1)
        if not is_modelled.all():
            warn(f"{(~is_modelled).sum()} edges join two inputs, and were left out")
        has_weight = np.array([weight is not None for weight in weights], bool)
        rows = np.flatnonzero(has_weight & is_modelled)
        given = _weighted(units, pairs[rows], [weights[row] for row in rows.tolist()])
        bare = pairs[is_modelled & ~rows_in(pairs, pairs[rows])]
        drawn = self.initialise(units, np.unique(bare, axis=0), generator(rng))
        return add_products(model, given, drawn)

    def _read(self, units: Units) -> tuple[Array, list[Any]]:
        """(n, 2) units, and n weights that may be None."""
        if self.path is not None:
            return read_edges(self.path, units)
        if is_library_graph(self.edges):
            graph = unpack(self.edges)
            nodes = np.array([units.index(label) for label in graph.labels], np.int64)
            return nodes[graph.edges], graph.edge_values("weight")
        ends = [units.index(label) for edge in self.edges for label in edge[:2]]
        weights = [edge[2] if len(edge) == 3 else None for edge in self.edges]
        weights = [w.get("weight") if isinstance(w, Mapping) else w for w in weights]
        return np.array(ends, np.int64).reshape(-1, 2), weights


def _checked_edges(edges: Any) -> list[Any]:
    if isinstance(edges, str | Mapping) or not isinstance(edges, Iterable):
        raise InvalidValueError(
            f"edges must be a networkx or igraph graph or a list of pairs, not {edges!r}; "
            f"a file is given as path"
        )
    listed = list(edges)
    for number, edge in enumerate(listed):
        if not isinstance(edge, tuple | list | np.ndarray) or len(edge) not in (2, 3):
            raise InvalidValueError(
                f"edge {number} must be two labels and perhaps a weight, not {edge!r}"
            )
    return listed


def _weighted(units: Units, pairs: Array, weights: list[Any]) -> Factors:
    if len(categorical := pairs[units.is_one_hot[pairs]]):
        raise InvalidValueError(
            f"{units.label(categorical[0])!r} is categorical, so its edges have a weight for each "
            f"state; leave the weight out, or give those weights as terms"
        )
    return Factors.of(units.first_slot[pairs], weights)
