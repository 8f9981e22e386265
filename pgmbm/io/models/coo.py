"""dimod's COO text: lines `i j bias`, and a comment `# vartype=SPIN` or `BINARY`."""

import re

import numpy as np

from pgmbm.io.models.quadratic import (
    lines_of,
    offset_lines,
    products_of,
    read_offset,
    require_quadratic,
)
from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.io.text import FilePath, write_lines
from pgmbm.ir.errors import FileError
from pgmbm.ir.model import Model
from pgmbm.ir.notes import Notes
from pgmbm.ir.units import Group, Unit, Units

VARTYPE = re.compile(rb"(?m)^[^#\n]*+#[^\n]*?vartype[ \t]*[=:][ \t]*(\w*)", re.IGNORECASE)


def read_model(path: FilePath, unit_type: str | None = None) -> Model:
    """The variables that the file names, in rising order, with E = sum bias v_i v_j."""
    text = read_tokens(path)
    tokens = text.without(rb"#.*")
    terms = tokens.records(0, "i j bias")
    numbers, pairs = np.unique(tokens.integers(terms[:, :2], "a variable"), return_inverse=True)
    products = products_of(pairs.reshape(-1, 2), tokens.reals(terms[:, 2], "a bias"))
    products.append(read_offset(text))
    is_run = len(numbers) > 0 and numbers[-1] - numbers[0] == len(numbers) - 1
    labels = range(numbers[0], numbers[-1] + 1) if is_run else tuple(numbers.tolist())
    units = Units.uniform(Group("x", labels), Unit(_unit_type(text, unit_type)), len(labels))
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


def write_model(model: Model, path: FilePath, unit_type: str | None = None) -> None:
    """Labels are kept if all are whole numbers from 0 up; else units are numbered in order."""
    types = (unit_type,) if unit_type else ("spin", "binary")
    require_quadratic(model, "COO", types)
    is_numbered = all(isinstance(label, int) and 0 <= label < 2**53 for label in model.labels)
    numbers = np.array(model.labels, np.int64) if is_numbered else np.arange(model.n_units)
    (biased, biases), (pairs, weights) = model.factors(1), model.factors(2)
    # A unit in no factor needs a line too, or it would be lost.
    lone = np.setdiff1d(np.arange(model.n_units), np.union1d(biased, pairs))
    linear = np.append(biased, lone)[:, None][:, [0, 0]]
    vartype = model.units.type_of(0).name if model.n_units else types[0]
    lines = lines_of(numbers[linear], np.append(biases, np.zeros(len(lone))))
    comments = [f"# vartype={vartype.upper()}", *offset_lines(model, "#")]
    write_lines(path, [*comments, *lines, *lines_of(numbers[pairs], weights)])
