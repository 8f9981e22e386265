"""DIMACS CNF: `p cnf n m`, then m clauses of signed variables from 1, each closed by 0."""

import re
from collections.abc import Iterator

import numpy as np

from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.io.text import FilePath
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model
from pgmbm.ir.notes import Notes
from pgmbm.ir.units import Group, Unit, Units

#: Table entries in all, beyond the 16 for each clause that any file may take.
_MAX_ENTRIES = 2**26


def read_model(path: FilePath) -> Model:
    """Bits 1 to n, where E counts the unsatisfied clauses: each is a table with one entry of -1."""
    text = read_tokens(path).without(rb"^[ \t]*[cC#].*").text
    # SATLIB's files end with "%" and a 0 that is no clause.
    tokens = Tokens(path, re.split(rb"(?m)^[ \t]*%", text, maxsplit=1)[0])
    start = tokens.header("p cnf variables clauses", fixed=2)
    n_units = tokens.integer(2, "the number of variables")
    n_clauses = tokens.integer(3, "the number of clauses")
    tokens.check_size(2, n_units, "variables")
    literals = tokens.integers(np.arange(start, len(tokens)), "a literal", -n_units, n_units)
    if len(literals) and literals[-1] != 0:
        raise tokens.unexpected(len(tokens), "a 0 to close the last clause")
    ends = start + np.flatnonzero(literals == 0)
    if len(ends) != n_clauses:
        message = f"the header declares {n_clauses:,} clauses, but {len(ends):,} follow"
        raise tokens.error(3, message)
    units = Units.uniform(Group("x", range(1, n_units + 1)), Unit("binary"), n_units)
    notes = Notes(objective=("unsatisfied_clauses", 1.0, 0.0))
    return tokens.model(units, tables=list(_tables(tokens, literals, ends)), notes=notes)


def _tables(tokens: Tokens, literals: Array, ends: Array) -> Iterator[Factors]:
    clause, literals, can_fail = _simplified(literals)
    widths = np.bincount(clause, minlength=len(ends))
    entries = np.exp2(widths[can_fail].clip(max=900)).sum()
    if entries > _MAX_ENTRIES + 16 * len(ends):
        widest = (widths * can_fail).argmax()
        raise tokens.error(
            ends[widest],
            f"this clause has {widths[widest]} variables, and as tables the clauses take "
            f"{entries:.3g} entries, over the limit of {_MAX_ENTRIES:,}; split long clauses "
            f"with extra variables",
        )
    starts = np.cumsum(widths) - widths
    for width in np.unique(widths[can_fail]).tolist():
        rows = literals[starts[can_fail & (widths == width), None] + np.arange(width)]
        tables = np.zeros((len(rows), *[2] * width))
        tables[np.arange(len(rows)), *(rows < 0).astype(np.int64).T] = -1
        yield Factors.of(np.abs(rows) - 1, tables)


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
