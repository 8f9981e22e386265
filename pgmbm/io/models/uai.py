"""The UAI competitions' formats: models, evidence and results.

A model is one stream of words: MARKOV or BAYES, the variables' cardinalities, every scope, then
every table, with the last variable of the scope changing fastest. Entries are weights, or their
natural logs in a file named .LG.
"""

import decimal
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pgmbm.io.files import FilePath, plain_suffix, write_lines
from pgmbm.io.models.tokens import Tokens, read_tokens
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import BudgetError, FileError, InvalidValueError
from pgmbm.ir.factors import Factors, equal_rows, products_table
from pgmbm.ir.model import Model, require_numeric, tabulated
from pgmbm.ir.unit_types import Binary, Categorical
from pgmbm.ir.units import Group, Label, Role, Unit, Units

_MAX_SCOPE = 32
_MAX_WRITTEN_ENTRIES = 10**8
#: exp of this, and of its negative, is a double of full precision.
_MAX_LOG_ENTRY = 700
_MAX_COPIES = 1000


def read_model(path: FilePath) -> Model:
    """Variables become units 0 to n - 1: binary if they have two states, else categorical."""
    tokens = read_tokens(path)
    if b"#" in tokens.text:
        tokens = _from_pyagrum(tokens)
    if tokens.word(0).upper() not in ("MARKOV", "BAYES"):
        raise tokens.unexpected(0, "MARKOV or BAYES")
    n_units = tokens.integer(1, "the number of variables")
    n_states = tokens.integers(tokens.span(2, n_units, "cardinalities"), "a cardinality", low=1)
    tokens.check_size(2, n_states.sum(dtype=float) - 2 * n_units, "states")
    n_factors = tokens.integer(2 + n_units, "the number of factors")
    starts = _scope_starts(tokens, 3 + n_units, n_factors)
    scopes = list(_scopes(tokens, starts, n_units))

    sizes = np.empty(n_factors)
    for rows, index in scopes:
        with np.errstate(over="ignore"):
            sizes[rows] = n_states[index].prod(axis=1, dtype=float)
    firsts = _table_starts(tokens, int(starts[-1]), sizes) + 1
    tables = []
    for rows, index in scopes:
        for shape, alike in equal_rows(n_states[index]):
            positions = firsts[rows[alike], None] + np.arange(math.prod(shape))
            entries = _log_entries(tokens, positions).reshape(-1, *shape)
            tables.append(Factors.of(index[alike], entries))

    kind = np.where(n_states == 2, Binary.code, Categorical.code).astype(np.uint8)
    units = Units.uniform(Group("x", range(n_units)), Unit(), n_units)
    return tokens.model(units.with_columns(kind=kind, n_states=n_states), tables=tables)


def _scope_starts(tokens: Tokens, first: int, n_factors: int) -> Array:
    """Where each scope starts, and last where the tables do."""
    tokens.span(first, n_factors, "scopes")
    end = len(tokens)
    # Each scope's size points at the next scope. Doubling those jumps finds all in log n steps.
    sizes = np.nan_to_num(tokens.values).clip(0, end).astype(np.int64)
    jump = np.append(np.minimum(np.arange(end) + sizes + 1, end), end)
    starts = np.array([first])
    while len(starts) <= n_factors:
        starts, jump = np.concatenate([starts, jump[starts]]), jump[jump]
    starts = starts[: n_factors + 1]
    tokens.integers(starts[:-1][starts[:-1] < end], "the size of a scope", high=_MAX_SCOPE)
    if n_factors and starts[-1] == end:
        raise tokens.unexpected(end, f"{n_factors:,} scopes and their tables")
    return starts


def _scopes(tokens: Tokens, starts: Array, n_units: int) -> Iterator[tuple[Array, Array]]:
    """For each order, the numbers of its factors and their (n, order) variables."""
    orders = np.diff(starts) - 1
    for order in np.unique(orders).tolist():
        rows = np.flatnonzero(orders == order)
        positions = starts[rows, None] + 1 + np.arange(order)
        index = tokens.integers(positions, "a variable", high=n_units - 1)
        if (repeats := (np.diff(np.sort(index, axis=1), axis=1) == 0).any(axis=1)).any():
            raise tokens.error(starts[rows[repeats][0]], "this scope names a variable twice")
        yield rows, index


def _table_starts(tokens: Tokens, first: int, sizes: Array) -> Array:
    lengths = np.minimum(sizes, len(tokens)).astype(np.int64) + 1
    starts = first + np.cumsum(lengths) - lengths
    present = starts[starts < len(tokens)]
    if len(wrong := np.flatnonzero(tokens.values[present] != sizes[: len(present)])):
        what = f"{sizes[wrong[0]]:.0f}, the number of entries of table {wrong[0]}"
        raise tokens.unexpected(present[wrong[0]], what)
    end = first + int(lengths.sum())
    if end > len(tokens):
        raise tokens.unexpected(end, f"all the entries of {len(sizes):,} tables")
    if end < len(tokens):
        rest, what = tokens.values[end:], f"the end of the file after {len(sizes):,} tables"
        first = _first_pair(rest)
        if len(rest) != first + 2 * rest[first - 1] or (np.floor(rest) != rest).any():
            raise tokens.unexpected(end, what)
        if len(rest) > first:
            remedy = "move it to a file of its own, for --evidence or load_evidence"
            raise tokens.error(end, f"expected {what}, but evidence follows; {remedy}")
    return starts


def _log_entries(tokens: Tokens, positions: Array) -> Array:
    """(tables, entries) positions -> log-weights."""
    values = tokens.values[positions]
    if plain_suffix(tokens.path) == ".lg":
        tokens.require(values < np.inf, positions, "a log-weight (a number, or -inf)")
        logs = values
    else:
        logs = np.empty(values.shape)
        in_range = (values >= np.finfo(float).tiny) & (values < np.inf)
        logs[in_range] = np.log(values[in_range])
        words = tokens.words[positions[~in_range]].tolist()
        exact = {word: _log_of_text(word) for word in set(words)}
        logs[~in_range] = list(map(exact.get, words))
        tokens.require(logs < np.inf, positions, "a weight (0 or more; logs need a .LG file)")
    if (is_void := (logs == -np.inf).all(axis=1)).any():
        raise tokens.error(positions[is_void][0, 0], "this table forbids every state, so Z = 0")
    return logs


def _log_of_text(word: bytes) -> float:
    """Keeps 1e-400 from becoming a hard zero, and 1e400 from overflowing. NaN if no weight."""
    try:
        if b"_" in word:
            return math.nan
        return float(decimal.Decimal(word.decode()).ln(decimal.Context(prec=20)))
    except (ArithmeticError, ValueError):
        return math.nan


def _first_pair(numbers: Array) -> int:
    """In evidence, a count comes before the pairs. The layout of 2010 counts the samples too."""
    return 2 if len(numbers) and numbers[0] == 1 and len(numbers) % 2 == 0 else 1


def read_evidence(path: FilePath, model: Model) -> dict[Label, int]:
    """{label: value}. The file counts units in the model's order, and their states from 0."""
    tokens, units = read_tokens(path), model.units
    first = _first_pair(tokens.values)
    count = tokens.integer(first - 1, "the number of observed variables")
    if count == 0 and first == 1:
        return {}
    if len(tokens) != first + 2 * count:
        raise tokens.error(
            first - 1,
            f"{count:,} observed variables need {2 * count:,} numbers, but {len(tokens) - first:,} "
            f"follow; a file may hold only one sample of evidence",
        )
    positions = np.arange(first, len(tokens), 2)
    index = tokens.integers(positions, "a variable", high=len(units) - 1)
    numbers = tokens.integers(positions + 1, "a state")
    if len(faulty := np.flatnonzero(numbers >= units.n_states[index])):
        unit = index[faulty[0]]
        valid = f"0 to {units.n_states[unit] - 1}" if units.n_states[unit] else "it is Gaussian"
        raise tokens.unexpected(positions[faulty[0]] + 1, f"a state of variable {unit} ({valid})")
    last = np.zeros(len(units), np.int64)
    last[index] = numbers
    if len(clash := np.flatnonzero(last[index] != numbers)):
        raise tokens.error(positions[clash[0]], f"variable {index[clash[0]]} is given two states")
    observed = units.take(index)
    return dict(zip(observed.labels, observed.values_from_numbers(numbers).tolist(), strict=True))


def write_model(model: Model, path: FilePath) -> None:
    """Write a MARKOV file with the same energies. Units are numbered, and spin -1 is state 0."""
    _require_writable(model := tabulated(model))
    products = (t for g in model.products.values() for t in products_table(model.units, g))
    groups = [*products, *model.table_groups, *_offset_table(model)]
    if plain_suffix(path) != ".lg":
        groups = list(map(_as_weights, groups))
    lines = ["MARKOV", model.n_units, _line(model.units.n_states.tolist()), sum(map(len, groups))]
    for group in groups:
        lines += [_line([group.order, *scope]) for scope in group.index.tolist()]
    for group in groups:
        rows = group.weights.reshape(len(group), -1).tolist()
        lines += [f"\n{len(row)}\n{_line(row)}" for row in rows]
    write_lines(path, lines)


def _require_writable(model: Model) -> None:
    require_numeric(model)
    units = model.units
    for unfit, what in (
        (units.is_real, "Gaussian"),
        (units.role == Role.INPUT, "an input"),
    ):
        if unfit.any():
            raise InvalidValueError(
                f"{units.label(int(unfit.argmax()))!r} is {what}, which the UAI format cannot "
                f"express; save the model as .npz"
            )
    entries = sum(
        units.n_states[units.slot_unit[group.index]].prod(axis=1, dtype=float).sum()
        for group in model.products.values()
    )
    if entries > _MAX_WRITTEN_ENTRIES:
        raise BudgetError(
            f"as UAI tables the model's products take {entries:.3g} entries, over the limit of "
            f"{_MAX_WRITTEN_ENTRIES:.3g}; save the model as .npz"
        )


def _offset_table(model: Model) -> Iterator[Factors]:
    """A flat table on the first unit, since not every reader takes an empty scope."""
    if model.offset != 0:
        shape = model.units.n_states[:1].tolist()
        yield Factors.of(np.zeros((1, len(shape)), np.int64), np.full((1, *shape), model.offset))


def _as_weights(group: Factors) -> Factors:
    """exp of log-tables. One that a double cannot hold is split into equal factors that it can."""
    logs = group.weights.reshape(len(group), -1)
    largest = np.abs(np.where(logs == -np.inf, 0, logs)).max(axis=1)
    if largest.max() > _MAX_LOG_ENTRY * _MAX_COPIES:
        raise InvalidValueError(
            f"a log-weight of size {largest.max():.6g} is too large for UAI's potentials; "
            f"write a .LG file, which holds logs, or .npz"
        )
    copies = np.ceil(largest / _MAX_LOG_ENTRY).clip(1).astype(np.int64)
    weights = np.exp(logs / copies[:, None]).reshape(group.weights.shape)
    return group.with_weights(weights).take(np.repeat(np.arange(len(group)), copies))


def _line(words: Iterable[Any]) -> str:
    return " ".join(map(str, words))


def format_log_partition(log_z: float) -> str:
    """A PR result, from the natural log. The format holds log10 Z."""
    return f"PR\n{float(log_z) / math.log(10)}\n"


def format_marginals(marginals: Sequence[Array]) -> str:
    """A MAR result, from each unit's state probabilities."""
    parts = (_line([len(states), *np.asarray(states, float).tolist()]) for states in marginals)
    return f"MAR\n{_line([len(marginals), *parts])}\n"


def format_state(model: Model, state: Any) -> str:
    """A MAP result, from the values of all units."""
    if model.units.is_real.any():
        raise InvalidValueError("a UAI result cannot hold the value of a Gaussian unit")
    rows, _ = full_states(model.units, state)
    return f"MAP\n{_line([model.n_units, *model.units.state_numbers(rows[0]).tolist()])}\n"


# pyAgrum's dialect of UAI, whose tables are not in the order of their scopes.
#
# Its first variable changes fastest. In a Bayesian network that is the child, and then the parents
# as the scope lists them. In a Markov field, a comment at each table lists the variables.

#: The scopes follow the word BAYES or MARKOV, two counts and the cardinalities.
_FIRST_SCOPE = 4
_FAMILY = re.compile(rb"(\d+) ((?:\d+ )*)(\d+)   # .*")
_TABLE = re.compile(rb"(?m)^\d+ # \{([\d, ]*)\}")


def _from_pyagrum(tokens: Tokens) -> Tokens:
    """Without comments, and with each scope in the order of its table. Lines keep their numbers."""
    lines = tokens.text.split(b"\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    plain = tokens.without(rb"#.*")
    found = _families(lines) if plain.word(0) == "BAYES" else _cliques(tokens.text)
    places = filled[_FIRST_SCOPE : _FIRST_SCOPE + len(found)]
    lines = plain.text.split(b"\n")
    is_whole = len(filled) > _FIRST_SCOPE and lines[filled[3]].split() == [b"%d" % len(found)]
    if not is_whole or [sorted(lines[n].split()) for n in places] != list(map(sorted, found)):
        line = tokens.text.count(b"\n", 0, tokens.text.index(b"#")) + 1
        raise FileError(
            f"{tokens.path}, line {line}: UAI has no comments. pyAgrum writes some, and puts its "
            f"tables in another order, so its files are read only as it saved them. If the "
            f"comments are not pyAgrum's, remove them"
        )
    for number, scope in zip(places, found, strict=True):
        lines[number] = b" ".join(scope)
    return Tokens(tokens.path, b"\n".join(lines))


def _families(lines: list[bytes]) -> list[list[bytes]]:
    matches = filter(None, map(_FAMILY.fullmatch, lines))
    return [[found[1], *found[2].split()[::-1], found[3]] for found in matches]


def _cliques(text: bytes) -> list[list[bytes]]:
    listed = (re.findall(rb"\d+", found) for found in _TABLE.findall(text))
    return [[b"%d" % len(variables), *variables[::-1]] for variables in listed]
