"""Gset graphs for maximum cut: a line `n m`, then m lines `i j w` with vertices from 1."""

import numpy as np

from pgmbm.io.models.tokens import read_tokens
from pgmbm.io.text import FilePath
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model
from pgmbm.ir.notes import Notes
from pgmbm.ir.units import Group, Unit, Units


def read_model(path: FilePath) -> Model:
    """Spins 1 to n with E = sum w s_i s_j, so that the cut is (sum w - E) / 2."""
    tokens = read_tokens(path).without(rb"#.*")
    start = tokens.header("vertices edges")
    n_vertices = tokens.integer(0, "the number of vertices")
    n_edges = tokens.integer(1, "the number of edges")
    tokens.check_size(0, n_vertices, "vertices")
    edges = tokens.records(start, "i j weight")
    if len(edges) != n_edges:
        raise tokens.error(1, f"the header declares {n_edges:,} edges, but {len(edges):,} follow")
    ends = tokens.integers(edges[:, :2], "a vertex", low=1, high=n_vertices)
    weights = tokens.reals(edges[:, 2], "a weight")
    units = Units.uniform(Group("x", range(1, n_vertices + 1)), Unit("spin"), n_vertices)
    with np.errstate(over="ignore", invalid="ignore"):
        notes = Notes(objective=("cut", -0.5, float(weights.sum()) / 2))
    return tokens.model(units, [Factors.of(ends - 1, -weights)], notes=notes)
