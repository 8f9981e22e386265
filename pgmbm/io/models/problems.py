"""Files of optimisation problems: Gset, Biq Mac, qbsolv's QUBO and dimod's COO."""

import json
import re
from collections.abc import Sequence

import numpy as np

from pgmbm.io.documents import from_json
from pgmbm.io.files import FilePath, write_lines
from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.factors import Factors, row_keys
from pgmbm.ir.model import Model, Notes, refuse_constraints, require_numeric
from pgmbm.ir.units import Group, Label, Role, Unit, Units, as_label

# A line `n m`, then m lines `i j w` with i and j from 1: Gset's graphs, and Biq Mac's QUBOs.

#: A line `i i w`. Nothing else in a file tells a QUBO from a graph.
DIAGONAL = re.compile(rb"(?m)^[ \t]*0*(\d+)[ \t]+0*\1[ \t]+[^#\s]")


def read_gset(path: FilePath) -> Model:
    """Spins 1 to n with E = sum w s_i s_j, so that the cut is (sum w - E) / 2."""
    tokens, lines, pairs, weights = _read_triplets(path)
    if len(loops := lines[pairs[:, 0] == pairs[:, 1]]):
        message = "a graph to be cut has no loops; if this is a QUBO, give the format biqmac"
        raise tokens.error(loops[0], message)
    with np.errstate(over="ignore", invalid="ignore"):
        notes = Notes(objective=("cut", -0.5, float(weights.sum()) / 2))
    return tokens.model(_units(tokens, "spin"), [Factors.of(pairs, -weights)], notes=notes)


def read_biqmac(path: FilePath) -> Model:
    """Bits 1 to n with E = x'Qx. The lines give one triangle of the symmetric Q."""
    tokens, lines, pairs, weights = _read_triplets(path)
    is_pair = pairs[:, 0] != pairs[:, 1]
    keys, mirrored_keys = row_keys(pairs, pairs[:, ::-1])
    if len(mirrored := lines[is_pair & np.isin(keys, mirrored_keys)]):
        message = "both 'i j' and 'j i' are given, but each line stands for both; keep one triangle"
        raise tokens.error(mirrored[0], message)
    with np.errstate(over="ignore"):
        products = _products_of(pairs, weights * (1 + is_pair))
    notes = Notes(objective=("qubo", 1.0, 0.0))
    return tokens.model(_units(tokens, "binary"), products, notes=notes)


def _read_triplets(path: FilePath) -> tuple[Tokens, Array, Array, Array]:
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


# qbsolv's QUBO files: `p qubo 0 maxNodes nNodes nCouplers`, then `i j w` with nodes from 0.

_QUBO_HEADER = "p qubo 0 maxNodes nNodes nCouplers"


def read_qubo(path: FilePath) -> Model:
    """Bits 0 to maxNodes - 1 with E = sum w x_i x_j."""
    text = read_tokens(path)
    tokens = text.without(rb"^[ \t]*[cC].*|#.*")
    start = tokens.header(_QUBO_HEADER, fixed=2)
    n_units = tokens.integer(3, "maxNodes")
    declared = tokens.integer(4, "nNodes") + tokens.integer(5, "nCouplers")
    tokens.check_size(3, n_units, "nodes")
    terms = tokens.records(start, "i j weight")
    if len(terms) != declared:
        message = f"the header declares {declared:,} nodes and couplers, but {len(terms):,} follow"
        raise tokens.error(4, message)
    pairs = tokens.integers(terms[:, :2], "a node", high=n_units - 1)
    products = [*_products_of(pairs, tokens.reals(terms[:, 2], "a weight")), _read_offset(text)]
    units = Units.uniform(_labelled(text, range(n_units)), Unit("binary"), n_units)
    return tokens.model(units, products, notes=Notes(objective=("qubo", 1.0, 0.0)))


def write_qubo(model: Model, path: FilePath) -> None:
    """Units are numbered from 0, in order, and comments keep their labels."""
    _require_quadratic(model, "QUBO", ("binary",))
    (nodes, biases), (couplers, weights) = model.factors(1), model.factors(2)
    header = f"p qubo 0 {model.n_units} {len(nodes)} {len(couplers)}"
    terms = [*_lines_of(nodes[:, [0, 0]], biases), *_lines_of(couplers, weights)]
    labels = _label_lines(model, range(model.n_units), "c")
    write_lines(path, [*_offset_lines(model, "c"), *labels, header, *terms])


# dimod's COO text: lines `i j bias`, and a comment `# vartype=SPIN` or `BINARY`.

VARTYPE = re.compile(rb"(?m)^[^#\n]*+#[^\n]*?vartype[ \t]*[=:][ \t]*(\w*)", re.IGNORECASE)


def read_coo(path: FilePath, unit_type: str | None = None) -> Model:
    """The variables that the file names, in rising order, with E = sum bias v_i v_j."""
    text = read_tokens(path)
    tokens = text.without(rb"#.*")
    terms = tokens.records(0, "i j bias")
    numbers, pairs = np.unique(tokens.integers(terms[:, :2], "a variable"), return_inverse=True)
    products = _products_of(pairs.reshape(-1, 2), tokens.reals(terms[:, 2], "a bias"))
    products.append(_read_offset(text))
    is_run = len(numbers) > 0 and numbers[-1] - numbers[0] == len(numbers) - 1
    labels = range(numbers[0], numbers[-1] + 1) if is_run else tuple(numbers.tolist())
    units = Units.uniform(_labelled(text, labels), Unit(_unit_type(text, unit_type)), len(labels))
    return tokens.model(units, products, notes=Notes(objective=("energy", 1.0, 0.0)))


def _unit_type(tokens: Tokens, settled: str | None) -> str:
    for comment in VARTYPE.finditer(tokens.text):
        found = comment[1].decode().lower()
        expected = [settled] if settled else ["spin", "binary"]
        if found not in expected:
            line = tokens.text.count(b"\n", 0, comment.start()) + 1
            raise FileError(
                f"{tokens.path}, line {line}: expected the vartype "
                f"{' or '.join(expected).upper()}, found {found.upper()!r}"
            )
        settled = found
    if settled is None:
        raise FileError(
            f"{tokens.path}, line 1: the vartype is missing; add a line '# vartype=SPIN' or "
            f"'# vartype=BINARY', or give the format as coo-spin or coo-binary"
        )
    return settled


def write_coo(model: Model, path: FilePath, unit_type: str | None = None) -> None:
    """Unless labels are whole numbers from 0 up, units are numbered, and comments keep them."""
    types = (unit_type,) if unit_type else ("spin", "binary")
    _require_quadratic(model, "COO", types)
    is_numbered = all(isinstance(label, int) and 0 <= label < 2**53 for label in model.labels)
    numbers = np.array(model.labels, np.int64) if is_numbered else np.arange(model.n_units)
    (biased, biases), (pairs, weights) = model.factors(1), model.factors(2)
    # A unit in no factor needs a line too, or it would be lost.
    lone = np.setdiff1d(np.arange(model.n_units), np.union1d(biased, pairs))
    linear = np.append(biased, lone)[:, None][:, [0, 0]]
    vartype = model.units.type_of(0).name if model.n_units else types[0]
    lines = _lines_of(numbers[linear], np.append(biases, np.zeros(len(lone))))
    comments = [f"# vartype={vartype.upper()}", *_offset_lines(model, "#")]
    comments += _label_lines(model, numbers.tolist(), "#")
    write_lines(path, [*comments, *lines, *_lines_of(numbers[pairs], weights)])


# Lines `i j bias`, the body of QUBO and COO files: E = sum bias x_i x_j, with `i i` linear.

_OFFSET = re.compile(rb"(?im)^[ \t]*[c#][ \t]+energy[ \t]+offset[ \t]*=(.*)|^.+")


def _read_offset(text: Tokens) -> Factors:
    """The constant that `_offset_lines` wrote, as factors of no units."""
    tokens = Tokens(text.path, _OFFSET.sub(rb"\1", text.text))
    values = tokens.reals(np.arange(len(tokens)), "the energy offset")
    return Factors.of(np.empty((len(values), 0), np.int64), 0 - values)


def _offset_lines(model: Model, comment: str) -> list[str]:
    """Neither format has a place for a constant, and other readers skip a comment."""
    return [f"{comment} energy offset = {-float(model.offset)!r}"] if model.offset else []


_LABEL = re.compile(rb"(?im)^[ \t]*[c#][ \t]+label[ \t]+(\d{1,18})[ \t]*=[ \t]*([\[\"\d-].*)")


def _label_lines(model: Model, numbers: Sequence[int], comment: str) -> list[str]:
    """As JSON in ASCII, with no character that would start a comment or name a vartype."""
    escapes = {ord(char): f"\\u{ord(char):04x}" for char in "#=:"}
    return [
        f"{comment} label {number} = {json.dumps(label).translate(escapes)}"
        for number, label in zip(numbers, model.labels, strict=True)
        if label != number
    ]


def _labelled(text: Tokens, numbers: Sequence[int]) -> Group:
    """The units with these numbers, under the labels that `_label_lines` wrote."""
    labels: dict[int, Label] = {}
    for found in _LABEL.finditer(text.text):
        try:
            labels[int(found[1])] = as_label(from_json(found[2].decode()))
        except (ValueError, RecursionError):
            line = text.text.count(b"\n", 0, found.start()) + 1
            raise FileError(
                f"{text.path}, line {line}: a label is a JSON string, whole number or list of those"
            ) from None
    if not labels:
        return Group("x", numbers)
    named = tuple(labels.get(number, number) for number in numbers)
    if len(set(named)) < len(named):
        raise FileError(f"{text.path}: two variables have the same label")
    return Group("x", named)


def _products_of(pairs: Array, biases: Array) -> list[Factors]:
    is_linear = pairs[:, 0] == pairs[:, 1]
    return [
        Factors.of(pairs[is_linear, :1], 0 - biases[is_linear]),
        Factors.of(pairs[~is_linear], 0 - biases[~is_linear]),
    ]


def _lines_of(pairs: Array, weights: Array) -> list[str]:
    """In plain decimals, since dimod's reader skips a line that has an exponent."""
    biases = (np.format_float_positional(bias, trim="0") for bias in 0 - weights)
    return [f"{i} {j} {bias}" for (i, j), bias in zip(pairs.tolist(), biases, strict=True)]


def _require_quadratic(model: Model, name: str, allowed: tuple[str, ...]) -> None:
    """Refuse a model that the format `name` would alter. It holds one of the `allowed` types."""
    require_numeric(model)
    remedy = "write .npz, or lower it first with passes.ToQubo() or convert --lower"
    refuse_constraints(f"the {name} format", model, remedy)
    units = model.units
    types = " or ".join(f"all {each}" for each in allowed)
    found = {each.name for each in units.types}
    for is_faulty, fault in (
        (not any(found <= {each} for each in allowed), f"units that are not {types}"),
        ((units.role == Role.INPUT).any(), "input units"),
        (model.table_groups, "tables"),
        (max(model.products, default=0) > 2, "factors above order 2"),
    ):
        if is_faulty:
            raise InvalidValueError(
                f"the model has {fault}, which the {name} format cannot hold; {remedy}"
            )
