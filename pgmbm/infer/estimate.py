"""An answer together with how far it can be trusted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import warn
from pgmbm.ir.views import Tabular

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate(Tabular, Generic[T]):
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
    lower, upper
        Bounds that the true value is certain to keep, which may be infinite. They are None where
        there is no bound, and equal to the value where a sum is exact.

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
    lower: T | None = None
    upper: T | None = None

    def within(self, lower: T | None, upper: T | None) -> Self:
        """The same estimate, with these bounds."""
        return replace(self, lower=lower, upper=upper)

    def shifted(self, by: Any) -> Self:
        """With a constant added to the value and to its bounds."""
        bounds = (bound if bound is None else bound + by for bound in (self.lower, self.upper))
        return replace(self, value=self.value + by).within(*bounds)

    def announced(self) -> Self:
        """Raise its warnings."""
        for message in self.warnings:
            warn(message)
        return self

    def _records(self) -> Any:
        """A row for each number; for marginals, for each state of each unit."""
        parts = {name: getattr(self, name) for name in ("value", "stderr", "lower", "upper")}
        if not isinstance(self.value, Mapping):
            shape = np.shape(parts["value"]) or 1
            return {k: np.broadcast_to(v, shape) for k, v in parts.items() if v is not None}
        rows = []
        for key, value in self.value.items():
            if np.ndim(error := parts["stderr"][key]) == 0:
                rows.append({"units": key, "value": value, "stderr": error})
                continue
            own = zip(getattr(value, "index", range(len(value))), value, error, strict=True)
            rows += [{"unit": key, "state": s, "value": v, "stderr": e} for s, v, e in own]
        return rows

    def _caption(self) -> str:
        return "; ".join(["exact" if self.exact else f"estimated by {self.method}", *self.warnings])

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


def outward(lower: float, upper: float) -> str:
    """Bounds in words, rounded so that they still hold."""
    return f"from {np.floor(lower * 1e4) / 1e4:.4f} to {np.ceil(upper * 1e4) / 1e4:.4f}"
