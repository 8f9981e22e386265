"""Everything a user can do wrong raises one of these."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class PgmbmError(Exception):
    """The base of every error that a user can cause.

    Examples
    --------
    >>> import pgmbm
    >>> try:
    ...     pgmbm.Unit("spinn")
    ... except pgmbm.PgmbmError as error:
    ...     print(error)
    unknown unit type 'spinn'; did you mean 'spin'?
    """


class InvalidValueError(PgmbmError, ValueError):
    """An argument, model, spec or data set holds a value that cannot be used."""


class FileError(PgmbmError, ValueError):
    """A file is missing, damaged, in another format, or cannot be written."""


class BudgetError(PgmbmError):
    """The work would pass a limit on time or memory, and was not started.

    Examples
    --------
    >>> import pgmbm
    >>> try:
    ...     pgmbm.passes.AllFactors(10).apply(pgmbm.rbm(100, 1, rng=0))
    ... except pgmbm.BudgetError as error:
    ...     print(str(error).split("; ")[-1])
    lower the order or select fewer units
    """


class DeviceError(PgmbmError):
    """The chosen backend needs a card, a driver or a library that this machine lacks."""


class DivergenceError(PgmbmError):
    """Training produced parameters that do not define a distribution."""


class CollapseError(DivergenceError):
    """Training ended far below both independent columns and its own earlier weights.

    Attributes
    ----------
    best, last : Model
        The likeliest weights that a check met, and those at the end.
    history : History

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.rbm(4, 2, rng=0))
    >>> X = [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]]
    >>> try:
    ...     program.fit(X, method="pcd", learning_rate=500, rng=0)
    ... except pgmbm.CollapseError as error:
    ...     print(repr(error.best))
    <Model: 6 units, 8 weights>
    """

    best: Any
    last: Any
    history: Any


class PgmbmWarning(UserWarning):
    """A result was returned, but should not be trusted as it stands.

    Examples
    --------
    >>> import warnings
    >>> import pgmbm
    >>> with warnings.catch_warnings(action="error", category=pgmbm.PgmbmWarning):
    ...     log_z = pgmbm.compile(pgmbm.rbm(3, 2, rng=0)).log_partition()  # a doubt would raise
    """


def warn(message: str) -> None:
    """Raise a `PgmbmWarning` that points at the first caller outside this package."""
    import inspect

    if (messages := _collected.get()) is not None:
        messages.append(message)
        return
    package = str(Path(__file__).parents[1])
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PgmbmWarning, stacklevel=level)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keep what this thread would `warn` of. `catch_warnings` would reach other threads too."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def unknown(what: str, found: object, valid: Iterable[object]) -> str:
    """Say that `found` is no valid `what`, and name the nearest or the first few that are."""
    names = {str(name): name for name in valid}
    if nearest := difflib.get_close_matches(str(found), names, n=1):
        return f"unknown {what} {found!r}; did you mean {names[nearest[0]]!r}?"
    shown = ", ".join(map(repr, list(names.values())[:12])) + (", ..." if len(names) > 12 else "")
    return f"unknown {what} {found!r}; " + (f"expected one of {shown}" if names else "none exist")


def one_of(what: str, found: T, valid: Iterable[object]) -> T:
    """Return `found` if it is among `valid`."""
    valid = list(valid)
    if getattr(found, "ndim", 0) or found not in valid:
        raise InvalidValueError(unknown(what, found, valid))
    return found
