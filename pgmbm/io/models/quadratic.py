"""Lines `i j bias`, the body of QUBO and COO files: E = sum bias x_i x_j, with `i i` linear."""

import re

import numpy as np

from pgmbm.io.models.tokens import Tokens
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.units import Role

_OFFSET = re.compile(rb"(?im)^[ \t]*[c#][ \t]+energy[ \t]+offset[ \t]*=(.*)|^.+")


def read_offset(text: Tokens) -> Factors:
    """The constant that `offset_lines` wrote, as factors of no units."""
    tokens = Tokens(text.path, _OFFSET.sub(rb"\1", text.text))
    values = tokens.reals(np.arange(len(tokens)), "the energy offset")
    return Factors.of(np.empty((len(values), 0), np.int64), 0 - values)


def offset_lines(model: Model, comment: str) -> list[str]:
    """Neither format has a place for a constant, and other readers skip a comment."""
    return [f"{comment} energy offset = {-float(model.offset)!r}"] if model.offset else []


def products_of(pairs: Array, biases: Array) -> list[Factors]:
    is_linear = pairs[:, 0] == pairs[:, 1]
    return [
        Factors.of(pairs[is_linear, :1], 0 - biases[is_linear]),
        Factors.of(pairs[~is_linear], 0 - biases[~is_linear]),
    ]


def lines_of(pairs: Array, weights: Array) -> list[str]:
    """In plain decimals, since dimod's reader skips a line that has an exponent."""
    biases = (np.format_float_positional(bias, trim="0") for bias in 0 - weights)
    return [f"{i} {j} {bias}" for (i, j), bias in zip(pairs.tolist(), biases, strict=True)]


def require_quadratic(model: Model, name: str, allowed: tuple[str, ...]) -> None:
    """Refuse a model that the format `name` would alter. It holds one of the `allowed` types."""
    require_numeric(model)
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
                f"the model has {fault}, which the {name} format cannot hold; write .npz or .uai"
            )
