"""A line `n m`, then m lines `i j w` with i and j from 1: Gset's graphs, and Biq Mac's QUBOs."""

import re

import numpy as np

from pgmbm.io.models.quadratic import products_of
from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.io.text import FilePath
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors, row_keys
from pgmbm.ir.model import Model
from pgmbm.ir.notes import Notes
from pgmbm.ir.units import Group, Unit, Units

#: A line `i i w`. Nothing else in a file tells a QUBO from a graph.
DIAGONAL = re.compile(rb"(?m)^[ \t]*0*(\d+)[ \t]+0*\1[ \t]+[^#\s]")


def read_graph(path: FilePath) -> Model:
    """Spins 1 to n with E = sum w s_i s_j, so that the cut is (sum w - E) / 2."""
    tokens, lines, pairs, weights = _read(path)
    if len(loops := lines[pairs[:, 0] == pairs[:, 1]]):
        message = "a graph to be cut has no loops; if this is a QUBO, give the format biqmac"
        raise tokens.error(loops[0], message)
    with np.errstate(over="ignore", invalid="ignore"):
        notes = Notes(objective=("cut", -0.5, float(weights.sum()) / 2))
    return tokens.model(_units(tokens, "spin"), [Factors.of(pairs, -weights)], notes=notes)


def read_qubo(path: FilePath) -> Model:
    """Bits 1 to n with E = x'Qx. The lines give one triangle of the symmetric Q."""
    tokens, lines, pairs, weights = _read(path)
    is_pair = pairs[:, 0] != pairs[:, 1]
    keys, mirrored_keys = row_keys(pairs, pairs[:, ::-1])
    if len(mirrored := lines[is_pair & np.isin(keys, mirrored_keys)]):
        message = "both 'i j' and 'j i' are given, but each line stands for both; keep one triangle"
        raise tokens.error(mirrored[0], message)
    with np.errstate(over="ignore"):
        products = products_of(pairs, weights * (1 + is_pair))
    notes = Notes(objective=("qubo", 1.0, 0.0))
    return tokens.model(_units(tokens, "binary"), products, notes=notes)


def _read(path: FilePath) -> tuple[Tokens, Array, Array, Array]:
    """The words, and for each line: its first word's position, its (i, j) from 0, and its w."""
    tokens = read_tokens(path).without(rb"#.*")
    start = tokens.header("vertices edges")
    n_vertices = tokens.integer(0, "the number of vertices")
    n_edges = tokens.integer(1, "the number of edges")
    tokens.check_size(0, n_vertices, "vertices")
    edges = tokens.records(start, "i j weight")
    if len(edges) != n_edges:
        raise tokens.error(1, f"the header declares {n_edges:,} edges, but {len(edges):,} follow")
    ends = tokens.integers(edges[:, :2], "a vertex", low=1, high=n_vertices)
    return tokens, edges[:, 0], ends - 1, tokens.reals(edges[:, 2], "a weight")


def _units(tokens: Tokens, unit_type: str) -> Units:
    count = int(tokens.values[0])
    return Units.uniform(Group("x", range(1, count + 1)), Unit(unit_type), count)
