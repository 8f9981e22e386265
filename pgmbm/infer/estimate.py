"""An answer together with how far it can be trusted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import warn

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate(Generic[T]):
    """A value, with its Monte Carlo error. `float` and `numpy.asarray` give the value.

    Attributes
    ----------
    value, stderr
        The answer and its standard error, of one shape. The error is 0 if `exact`.
    exact, method
        Whether nothing was sampled, and the name of the method that gave the answer.
    diagnostics
        Figures such as the effective sample size, `ess`.
    warnings
        What was raised as `PgmbmWarning`. Empty when nothing speaks against the estimate.
    log_weights
        Each chain's log importance weight, where log Z came from AIS.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> found = program.log_partition()
    >>> round(float(found), 3), found.stderr, found.method
    (1.744, 0.0, 'exact')
    """

    value: T
    stderr: T
    exact: bool
    method: str
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    log_weights: Array | None = field(default=None, repr=False, compare=False)

    def announced(self) -> Self:
        """Raise its warnings."""
        for message in self.warnings:
            warn(message)
        return self

    def __float__(self) -> float:
        return float(self.value)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype, copy=copy)


def estimate(
    value: T,
    stderr: T,
    method: str,
    diagnostics: Mapping[str, float] | None = None,
    warnings: Iterable[str | None] = (),
    log_weights: Array | None = None,
) -> Estimate[T]:
    distinct = tuple(dict.fromkeys(filter(None, warnings)))
    return Estimate(
        value, stderr, method == "exact", method, diagnostics or {}, distinct, log_weights
    )
