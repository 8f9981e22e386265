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
    """A value and its Monte Carlo standard error, which has the same shape and is 0 if `exact`.

    `diagnostics` holds figures such as the effective sample size. `warnings` repeats what was
    raised as `PgmbmWarning`; it is empty when nothing speaks against the estimate.
    """

    value: T
    stderr: T
    exact: bool
    method: str
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    #: Each chain's log importance weight, where log Z came from AIS.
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
