"""Formulas: DIMACS CNF, and weighted CNF in the MaxSAT Evaluations' old and 2022 styles.

Bits are numbered from 1. A clause lists signed variables, and is closed by 0.
"""

import re

import numpy as np

from pgmbm.io.files import FilePath
from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.ir.arguments import Array
from pgmbm.ir.constraints import Linear
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, Notes
from pgmbm.ir.units import Group, Unit, Units

#: A longer clause is a constraint, and not a table.
LONGEST_TABLE = 10


def read_cnf(path: FilePath) -> Model:
    """`p cnf n m`, then m clauses. E counts those that are not satisfied."""
    tokens = _without_comments(path)
    start = tokens.header("p cnf variables clauses", fixed=2)
    positions = np.arange(start, len(tokens))
    return _formula(tokens, positions, 1.0, _declared_units(tokens), "unsatisfied_clauses")


def read_wcnf(path: FilePath) -> Model:
    """Each clause follows its weight. E is the weight of those that are not satisfied.

    Under a header `p wcnf n m top`, a weight of top or more makes a clause hard. With no header,
    the weight `h` does.
    """
    tokens, start, top, n_units = _without_comments(path), 0, np.inf, None
    if tokens.word(0).lower() == "p":
        has_top = int(np.count_nonzero(tokens.lines == tokens.lines[0])) != 4
        start = tokens.header("p wcnf variables clauses" + " top" * has_top, fixed=2)
        n_units = _declared_units(tokens)
        top = tokens.reals(np.array([4]), "the top weight")[0] if has_top else top
    elif not len(tokens):
        raise tokens.unexpected(0, "a clause")
    # Of zeros in a row, the first closes a clause, the second is a weight, and so on.
    positions, is_zero = np.arange(start, len(tokens)), tokens.values[start:] == 0
    in_run = positions - np.maximum.accumulate(np.where(is_zero, start - 2, positions))
    is_weight = np.append(True, is_zero & (in_run % 2 == 1))[:-1]
    heads = positions[is_weight]
    is_hard = np.isin(tokens.words[heads], [b"h", b"H"])
    weights = np.full(len(heads), np.inf)
    weights[~is_hard] = tokens.reals(heads[~is_hard], "h or a weight")
    tokens.require(weights >= 0, heads, "a clause's weight, which is 0 or more")
    if is_weight[-1:].any():
        raise tokens.unexpected(len(tokens), "a 0 to close the last clause")
    # A line that lacks its 0 would swallow the next one's weight as a literal.
    tokens.require(
        np.diff(tokens.lines, prepend=0)[positions[~is_weight]] == 0,
        positions[~is_weight],
        "the rest of a clause on the line of its weight, closed by 0",
    )
    weights[weights >= top] = np.inf
    return _formula(tokens, positions[~is_weight], weights, n_units, "cost")


def is_headless(text: bytes, first_line: bytes) -> bool:
    """Whether a text whose first line is no header can only be weighted clauses."""
    is_clause = re.fullmatch(rb"[\d.]+(\s+-?\d+)+\s+0", first_line)
    return bool(is_clause and re.search(rb"(?m)^[ \t]*(h[ \t]|[\d.]+([ \t]+-?\d+){3})", text))


def _without_comments(path: FilePath) -> Tokens:
    text = read_tokens(path).without(rb"^[ \t]*[cC#].*").text
    # SATLIB's files end with "%" and a 0 that is no clause.
    return Tokens(path, re.split(rb"(?m)^[ \t]*%", text, maxsplit=1)[0])


def _declared_units(tokens: Tokens) -> int:
    count = tokens.integer(2, "the number of variables")
    tokens.integer(3, "the number of clauses")
    tokens.check_size(2, count, "variables")
    return count


def _formula(
    tokens: Tokens, positions: Array, weights: Array | float, declared: int | None, objective: str
) -> Model:
    most = 2**31 if declared is None else declared
    stream = tokens.integers(positions, "a literal", -most, most)
    if len(stream) and stream[-1] != 0:
        raise tokens.unexpected(len(tokens), "a 0 to close the last clause")
    ends, n_units = positions[stream == 0], declared or int(np.abs(stream).max(initial=0))
    if declared is None:
        tokens.check_size(positions[np.abs(stream).argmax()], n_units, "variables")
    elif len(ends) != (count := int(tokens.values[3])):
        raise tokens.error(3, f"the header declares {count:,} clauses, but {len(ends):,} follow")
    weights = np.broadcast_to(weights, len(ends))
    clause, literals, can_fail = _simplified(stream)
    can_fail &= weights > 0
    widths = np.bincount(clause, minlength=len(ends))
    for end in ends[(widths == 0) & (weights == np.inf)][:1].tolist():
        raise tokens.error(end, "this hard clause is empty, so nothing satisfies the formula")

    starts, is_long, tables = np.cumsum(widths) - widths, can_fail & (widths > LONGEST_TABLE), []
    for width in np.unique(widths[can_fail & ~is_long]).tolist():
        chosen = can_fail & (widths == width)
        rows = literals[starts[chosen, None] + np.arange(width)]
        entries = np.zeros((len(rows), *[2] * width))
        entries[np.arange(len(rows)), *(rows < 0).astype(np.int64).T] = -weights[chosen]
        tables.append(Factors.of(np.abs(rows) - 1, entries))
    row, long = (np.cumsum(is_long) - 1)[clause[is_long[clause]]], literals[is_long[clause]]
    names = [f"clause {number + 1}" for number in np.flatnonzero(is_long).tolist()]
    least = 1 - np.bincount(row, long < 0, len(names))
    sums = Linear.of(names, (row, np.abs(long) - 1, np.sign(long)), least, np.inf, weights[is_long])
    units = Units.uniform(Group("x", range(1, n_units + 1)), Unit("binary"), n_units)
    return tokens.model(units, (), tables, Notes(objective=(objective, 1.0, 0.0)), sums)


def _simplified(stream: Array) -> tuple[Array, Array, Array]:
    """Each distinct literal's clause, those literals, and which clauses are no tautology."""
    is_end = stream == 0
    clause, literals = np.cumsum(is_end)[~is_end], stream[~is_end]
    order = np.lexsort((np.abs(literals), clause))
    clause, literals = clause[order], literals[order]
    repeats = (np.diff(clause, prepend=-1) == 0) & (np.diff(np.abs(literals), prepend=0) == 0)
    can_fail = np.ones(is_end.sum(), bool)
    can_fail[clause[repeats & (np.diff(literals, prepend=0) != 0)]] = False
    return clause[~repeats], literals[~repeats], can_fail
