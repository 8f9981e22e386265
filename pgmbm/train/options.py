"""The options of training: the keywords of `fit`, and the keys of a spec's `train`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

import numpy as np

from pgmbm.ir.arguments import Array, positive, share, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.train.schedules import Curve, Schedule, curve

Method: TypeAlias = Literal["cd", "mean_cd", "pcd", "tempering", "annealing", "exact"]
#: An outside sampler: the current model -> (rows, units) states, and their shares of 1.
Source: TypeAlias = Callable[[Model, np.random.Generator], tuple[Array, Array]]


class Curves(NamedTuple):
    learning_rate: Curve
    momentum: Curve
    k: Curve


#: The learning rate and momentum that each optimizer has unless they are given.
_USUAL = {"momentum": (0.05, 0.5), "adam": (0.003, 0.9), "lbfgs": (0.05, 0.5)}
_LBFGS_DEFAULTS = dict(zip(("learning_rate", "momentum"), _USUAL["lbfgs"], strict=True))
#: The methods that read each of these options. A `Source` counts as "sampler".
_READERS = {
    "k": ("cd", "mean_cd", "pcd", "tempering", "annealing"),
    "chains": ("pcd", "tempering"),
    "temperatures": ("tempering", "annealing"),
    "clamped_sweeps": ("cd", "mean_cd", "pcd", "tempering", "sampler"),
}


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """Train, prune the weakest `fraction`, and train again, until `n_weights` are left."""

    n_weights: int
    fraction: float = 0.2
    rounds: int = 50

    def __post_init__(self) -> None:
        whole("prune.n_weights", self.n_weights, minimum=0)
        share("prune.fraction", self.fraction)
        whole("prune.rounds", self.rounds)


@dataclass(frozen=True, kw_only=True)
class Rewiring:
    """After `every` epochs, move up to `fraction` of the weights, falling to none at `until`."""

    fraction: float = 0.1
    every: int = 1
    until: float = 0.7

    def __post_init__(self) -> None:
        share("rewire.fraction", self.fraction)
        whole("rewire.every", self.every)
        share("rewire.until", self.until)


@dataclass(frozen=True, kw_only=True)
class Training:
    """See docs/training.md. In Python, `method` may also be a `Source`."""

    method: Method = "cd"
    epochs: int = 10
    batch_size: int | Literal["all"] | None = None
    learning_rate: Schedule | None = None
    momentum: Schedule | None = None
    weight_decay: float = 0.0002
    bias_decay: float | None = None
    k: Schedule = 1
    chains: int | None = None
    clamped_sweeps: int = 10
    temperatures: int | list[float] | None = None
    optimizer: Literal["momentum", "adam", "lbfgs"] = "momentum"
    center: bool = False
    average: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    patience: int | None = None
    validate_every: int | None = None
    prune: Pruning | None = None
    rewire: Rewiring | None = None
    data_biases: bool = False
    sigma: Literal["fixed", "data", "learn"] = "fixed"
    binarize: Literal["sample"] | None = None
    standardize: bool = False
    weight_bound: float | None = None
    bias_bound: float | None = None
    coupling_bound: float | None = None
    parts: int | None = None
    combine_every: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.method):
            one_of("training method", self.method, get_args(Method))
        usual = _USUAL[one_of("optimizer", self.optimizer, _USUAL)]
        for name, value in zip(("learning_rate", "momentum"), usual, strict=True):
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        object.__setattr__(self, "prune", _nested("prune", Pruning, self.prune))
        object.__setattr__(self, "rewire", _nested("rewire", Rewiring, self.rewire))
        one_of("sigma", self.sigma, ("fixed", "data", "learn"))
        one_of("binarize", self.binarize, (None, "sample"))
        for name in ("center", "data_biases", "standardize"):
            one_of(f"value of {name}", getattr(self, name), (False, True))
        whole("epochs", self.epochs, minimum=0)
        whole("clamped_sweeps", self.clamped_sweeps)
        positive("weight_decay", self.weight_decay, or_zero=True)
        if self.bias_decay is not None:
            positive("bias_decay", self.bias_decay, or_zero=True)
        if self.coupling_bound is not None and positive("coupling_bound", self.coupling_bound) >= 1:
            raise InvalidValueError(f"coupling_bound must be below 1, not {self.coupling_bound!r}")
        if isinstance(self.batch_size, str):
            one_of("word for batch_size", self.batch_size, ("all",))
        elif self.batch_size is not None:
            whole("batch_size", self.batch_size)
        for name in ("chains", "patience", "validate_every", "parts", "combine_every"):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name))
        if self.average is not None:
            share("average", self.average)
        for name in ("tolerance", "seconds", "weight_bound", "bias_bound"):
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
        self._check_combinations()
        self.curves()
        for name, reason in ignored(vars(self)).items():
            raise InvalidValueError(f"{name} has no effect {reason}; leave it out")

    def _check_combinations(self) -> None:
        if self.prune and self.rewire:
            raise InvalidValueError(
                "rewire keeps the number of weights, so it cannot go with prune"
            )
        if self.center and self.bias_bound:
            raise InvalidValueError("center needs free biases, so it cannot go with bias_bound")
        if self.method == "mean_cd" and self.sigma == "learn":
            raise InvalidValueError("mean_cd leaves out the noise, so it cannot learn sigma")
        if self.rewire and self.method == "exact":
            raise InvalidValueError("rewire would widen the model, so it cannot go with 'exact'")
        if self.parts and self.method == "exact":
            raise InvalidValueError(
                "parts cannot go with method 'exact': each would repeat the whole sum for log Z"
            )
        if self.parts and callable(self.method):
            raise InvalidValueError("parts run their own chains, so they cannot go with a sampler")
        for name in ("batch_size", "chains"):
            if isinstance(count := getattr(self, name), Integral) and count < (self.parts or 1):
                raise InvalidValueError(
                    f"{name} is {count}, which {self.parts} parts cannot share; "
                    f"raise it, or lower parts"
                )
        if self.optimizer == "lbfgs" and (self.center or self.average):
            raise InvalidValueError("center and average go with the optimizers momentum and adam")
        if self.optimizer == "lbfgs" and (
            self.method != "exact" or self.batch_size not in (None, "all") or self.binarize
        ):
            raise InvalidValueError(
                "lbfgs needs a gradient free of noise: method 'exact', with no batch_size "
                "and no binarize"
            )

    @property
    def follows_means(self) -> bool:
        return bool(self.center or self.rewire)

    def curves(self) -> Curves:
        return Curves(
            curve("learning_rate", self.learning_rate, _rate),
            curve("momentum", self.momentum, _momentum),
            curve("k", self.k, _sweeps),
        )

    def rows_per_batch(self, n_rows: int) -> int:
        """By default 100, or all rows where every pattern is solved or annealed on its own.

        It is rounded up, so that all parts have as many.
        """
        size = self.batch_size or ("all" if self.method in ("exact", "annealing") else 100)
        return n_rows if size == "all" else min(size + -size % (self.parts or 1), n_rows)


def ignored(options: Mapping[str, Any]) -> dict[str, str]:
    """The options that are not at their defaults and would change nothing, each with the reason."""
    method = options.get("method", Training.method)
    method = method if method in get_args(Method) else "sampler"
    unread = {
        name: f"with method {method!r}, only with {', '.join(readers)}"
        for name, readers in _READERS.items()
        if method not in readers
    }
    if options.get("parts") is None:
        unread["combine_every"] = "without parts"
    if options.get("optimizer") == "lbfgs":
        unread |= dict.fromkeys(_LBFGS_DEFAULTS, "with lbfgs, which chooses its own steps")
    return {
        name: reason
        for name, reason in unread.items()
        if options.get(name) is not None and not np.array_equal(options[name], _default(name))
    }


def with_ignored_reset(options: Mapping[str, Any]) -> dict[str, Any]:
    """For options that were stored while those without effect were still accepted."""
    return {**options, **{name: _default(name) for name in ignored(options)}}


def _default(name: str) -> Any:
    return _LBFGS_DEFAULTS.get(name, getattr(Training, name))


def _nested(name: str, kind: type, value: Any) -> Any:
    if value is None or isinstance(value, kind):
        return value
    known = [field.name for field in fields(kind)]
    if not isinstance(value, Mapping):
        raise InvalidValueError(f"{name} must be a mapping of {', '.join(known)}, not {value!r}")
    for key in value:
        one_of(f"option of {name}", key, known)
    try:
        return kind(**value)
    except TypeError:
        raise InvalidValueError(f"{name} needs {known[0]}") from None


def _rate(name: str, value: Any) -> float:
    return positive(name, value, or_zero=True)


def _momentum(name: str, value: Any) -> float:
    if positive(name, value, or_zero=True) >= 1:
        raise InvalidValueError(f"{name} must be below 1, not {value!r}")
    return float(value)


def _sweeps(name: str, value: Any) -> float:
    return whole(name, int(value) if isinstance(value, float) and value.is_integer() else value)
