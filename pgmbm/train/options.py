"""The options of training: the keywords of `fit`, and the keys of a spec's `train`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

import numpy as np

from pgmbm.ir.arguments import Array, positive, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.train.schedules import Curve, Schedule, curve

Method: TypeAlias = Literal["cd", "pcd", "tempering", "annealing", "exact"]
#: An outside sampler: the current model -> (rows, units) states, and their shares of 1.
Source: TypeAlias = Callable[[Model, np.random.Generator], tuple[Array, Array]]


class Curves(NamedTuple):
    learning_rate: Curve
    momentum: Curve
    k: Curve


@dataclass(frozen=True, kw_only=True)
class Training:
    """See docs/training.md. In Python, `method` may also be a `Source`."""

    method: Method = "cd"
    epochs: int = 10
    batch_size: int | Literal["all"] | None = None
    learning_rate: Schedule = 0.05
    momentum: Schedule = 0.5
    weight_decay: float = 0.0002
    k: Schedule = 1
    chains: int | None = None
    clamped_sweeps: int = 10
    temperatures: int | list[float] | None = None
    optimizer: Literal["momentum", "lbfgs"] = "momentum"
    tolerance: float | None = None
    sigma: Literal["fixed", "data", "learn"] = "fixed"
    binarize: Literal["sample"] | None = None
    standardize: bool = False
    weight_bound: float | None = None
    bias_bound: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.method):
            one_of("training method", self.method, get_args(Method))
        one_of("optimizer", self.optimizer, ("momentum", "lbfgs"))
        one_of("sigma", self.sigma, ("fixed", "data", "learn"))
        one_of("binarize", self.binarize, (None, "sample"))
        whole("epochs", self.epochs, minimum=0)
        whole("clamped_sweeps", self.clamped_sweeps)
        positive("weight_decay", self.weight_decay, or_zero=True)
        if self.batch_size not in (None, "all"):
            whole("batch_size", self.batch_size)
        if self.chains is not None:
            whole("chains", self.chains)
        for name in ("tolerance", "weight_bound", "bias_bound"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if self.temperatures is not None and not np.iterable(self.temperatures):
            count = whole("the number of temperatures", self.temperatures, minimum=2)
            object.__setattr__(self, "temperatures", count)
        elif self.temperatures is not None:
            listed = [positive("each of temperatures", t) for t in cast(Any, self.temperatures)]
            object.__setattr__(self, "temperatures", listed)
            if min(listed, default=0) != 1:
                raise InvalidValueError(f"the lowest of temperatures must be 1, not in {listed}")
        if self.optimizer == "lbfgs" and (
            self.method != "exact" or self.batch_size not in (None, "all") or self.binarize
        ):
            raise InvalidValueError(
                "lbfgs needs a gradient free of noise: method 'exact', with no batch_size "
                "and no binarize"
            )
        self.curves()

    def curves(self) -> Curves:
        return Curves(
            curve("learning_rate", self.learning_rate, _rate),
            curve("momentum", self.momentum, _momentum),
            curve("k", self.k, _sweeps),
        )

    def rows_per_batch(self, n_rows: int) -> int:
        """By default 100, or all rows where every pattern is solved or annealed on its own."""
        if self.batch_size is None:
            return n_rows if self.method in ("exact", "annealing") else min(100, n_rows)
        return n_rows if self.batch_size == "all" else min(self.batch_size, n_rows)


def _rate(name: str, value: Any) -> float:
    return positive(name, value, or_zero=True)


def _momentum(name: str, value: Any) -> float:
    if positive(name, value, or_zero=True) >= 1:
        raise InvalidValueError(f"{name} must be below 1, not {value!r}")
    return float(value)


def _sweeps(name: str, value: Any) -> float:
    return whole(name, int(value) if isinstance(value, float) and value.is_integer() else value)
