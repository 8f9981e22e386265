"""qbsolv's QUBO files: `p qubo 0 maxNodes nNodes nCouplers`, then `i j w` with nodes from 0."""

from pgmbm.io.models.quadratic import (
    lines_of,
    offset_lines,
    products_of,
    read_offset,
    require_quadratic,
)
from pgmbm.io.models.tokens import read_tokens
from pgmbm.io.text import FilePath, write_lines
from pgmbm.ir.model import Model
from pgmbm.ir.notes import Notes
from pgmbm.ir.units import Group, Unit, Units

_HEADER = "p qubo 0 maxNodes nNodes nCouplers"


def read_model(path: FilePath) -> Model:
    """Bits 0 to maxNodes - 1 with E = sum w x_i x_j."""
    text = read_tokens(path)
    tokens = text.without(rb"^[ \t]*[cC].*|#.*")
    start = tokens.header(_HEADER, fixed=2)
    n_units = tokens.integer(3, "maxNodes")
    declared = tokens.integer(4, "nNodes") + tokens.integer(5, "nCouplers")
    tokens.check_size(3, n_units, "nodes")
    terms = tokens.records(start, "i j weight")
    if len(terms) != declared:
        message = f"the header declares {declared:,} nodes and couplers, but {len(terms):,} follow"
        raise tokens.error(4, message)
    pairs = tokens.integers(terms[:, :2], "a node", high=n_units - 1)
    products = [*products_of(pairs, tokens.reals(terms[:, 2], "a weight")), read_offset(text)]
    units = Units.uniform(Group("x", range(n_units)), Unit("binary"), n_units)
    return tokens.model(units, products, notes=Notes(objective=("qubo", 1.0, 0.0)))


def write_model(model: Model, path: FilePath) -> None:
    """Units are numbered from 0, in order."""
    require_quadratic(model, "QUBO", ("binary",))
    (nodes, biases), (couplers, weights) = model.factors(1), model.factors(2)
    header = f"p qubo 0 {model.n_units} {len(nodes)} {len(couplers)}"
    terms = [*lines_of(nodes[:, [0, 0]], biases), *lines_of(couplers, weights)]
    write_lines(path, [*offset_lines(model, "c"), header, *terms])
