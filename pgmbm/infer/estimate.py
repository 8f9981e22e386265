"""An answer together with how far it can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from pgmbm.ir.arguments import Array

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

    def __float__(self) -> float:
        return float(self.value)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype, copy=copy)
