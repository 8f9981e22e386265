"""The options of training: the keywords of `fit`, and the keys of a spec's `train`."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from pgmbm.infer.method import no_effect
from pgmbm.ir.arguments import name_and_options, positive, share, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.train import METHODS
from pgmbm.train.monte_carlo import OutsideSampler
from pgmbm.train.objective import Objective, Schedule

#: (epoch from 1, fraction of all steps done) -> a schedule's value
Curve: TypeAlias = Callable[[int, float], float]
#: Each optimizer's default learning rate and momentum. L-BFGS reads neither.
USUAL_STEPS = {
    "momentum": (0.05, 0.5),
    "adam": (0.003, 0.9),
    "damped_adam": (0.01, 0.3),
    "lbfgs": (0.05, 0.5),
}
_LBFGS_DEFAULTS = dict(zip(("learning_rate", "momentum"), USUAL_STEPS["lbfgs"], strict=True))
#: What a named method takes for the options that "auto" chooses: the values of the papers.
_OF_PAPERS = {
    "epochs": 10,
    "weight_decay": 0.0002,
    "k": 1,
    "optimizer": "momentum",
    "center": False,
    "data_biases": False,
    "sigma": "fixed",
    "standardize": False,
}
#: The options that some methods read and others refuse.
_OF_METHODS = ("k", "chains", "temperatures", "clamped_sweeps")


class Curves(NamedTuple):
    learning_rate: Curve
    momentum: Curve
    k: Curve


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
    """`Program.fit` describes each of them. `auto.settled` fills those that "auto" leaves open."""

    method: Any = "auto"
    epochs: int | None = None
    batch_size: int | Literal["all"] | None = None
    learning_rate: Schedule | None = None
    momentum: Schedule | None = None
    weight_decay: float | None = None
    bias_decay: float | None = None
    k: Schedule | None = None
    chains: int | None = None
    clamped_sweeps: int = 10
    temperatures: int | list[float] | None = None
    optimizer: Literal["momentum", "adam", "damped_adam", "lbfgs"] | None = None
    center: bool | None = None
    average: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    patience: int | None = None
    validate_every: int | None = None
    checks: int | None = None
    prune: Pruning | None = None
    rewire: Rewiring | None = None
    data_biases: bool | None = None
    sigma: Literal["fixed", "data", "learn"] | None = None
    binarize: Literal["sample"] | None = None
    standardize: bool | None = None
    weight_bound: float | None = None
    bias_bound: float | None = None
    coupling_bound: float | None = None
    parts: int | None = None
    combine_every: int | None = None

    def __post_init__(self) -> None:
        self._normalise()
        one_of("sigma", self.sigma or "fixed", ("fixed", "data", "learn"))
        one_of("binarize", self.binarize, (None, "sample"))
        for name in ("center", "data_biases", "standardize"):
            one_of(f"value of {name}", getattr(self, name), (None, False, True))
        whole("clamped_sweeps", self.clamped_sweeps)
        counts = ("batch_size", "chains", "patience", "validate_every", "parts", "combine_every")
        checks: dict[str, Callable[[str, Any], Any]] = dict.fromkeys(counts, whole)
        checks |= dict.fromkeys(("tolerance", "seconds", "weight_bound", "bias_bound"), positive)
        checks |= {"bias_decay": _rate, "average": share, "coupling_bound": positive}
        checks |= dict.fromkeys(("epochs", "checks"), partial(whole, minimum=0))
        checks["weight_decay"] = _rate
        if isinstance(self.batch_size, str):
            checks["batch_size"] = lambda name, word: one_of(f"word for {name}", word, ("all",))
        for name, check in checks.items():
            if getattr(self, name) is not None:
                check(name, getattr(self, name))
        if (self.coupling_bound or 0) >= 1:
            raise InvalidValueError(f"coupling_bound must be below 1, not {self.coupling_bound!r}")
        if conflict := self._conflict():
            raise InvalidValueError(conflict)
        self.curves()
        for name, reason in ignored(vars(self)).items():
            raise no_effect(name, reason, ())

    def _normalise(self) -> None:
        """Checkpoints and sweeps compare options, so each has one spelling."""
        values = vars(self)
        if not callable(self.method):
            name, own = name_and_options("method", self.method)
            known = METHODS[one_of("training method", name, METHODS)].options()
            for key in list(own):
                if one_of(f"option of {name}:", key, known) in _OF_METHODS:
                    if values[key] is not None and not np.array_equal(values[key], _default(key)):
                        raise InvalidValueError(f"{key} is given both in method and beside it")
                    values[key] = own.pop(key)
            values["method"] = {name: own} if own else name
        optimizer = "momentum" if self.optimizer is None else self.optimizer
        rate, momentum = USUAL_STEPS[one_of("optimizer", optimizer, USUAL_STEPS)]
        if self.method != "auto":
            usual = _OF_PAPERS | {"learning_rate": rate, "momentum": momentum}
            values |= {key: value for key, value in usual.items() if values[key] is None}
        values["prune"] = _nested("prune", Pruning, self.prune)
        values["rewire"] = _nested("rewire", Rewiring, self.rewire)
        if np.iterable(self.temperatures):
            listed = [positive("each of temperatures", t) for t in cast(Any, self.temperatures)]
            values["temperatures"] = listed
            if min(listed, default=0) != 1:
                raise InvalidValueError(f"the lowest of temperatures must be 1, not in {listed}")
        elif self.temperatures is not None:
            values["temperatures"] = whole("the number of temperatures", self.temperatures, 2)

    def _conflict(self) -> str | None:
        objective = self.objective()
        if self.prune and self.rewire:
            return "rewire keeps the number of weights, so it cannot go with prune"
        if self.center and self.bias_bound:
            return "center needs free biases, so it cannot go with bias_bound"
        for name in ("batch_size", "chains"):
            if isinstance(n := getattr(self, name), Integral) and n < (self.parts or 1):
                remedy = "raise it, or lower parts"
                return f"{name} is {n}, which {self.parts} parts cannot share; {remedy}"
        if self.optimizer == "damped_adam" and self.parts:
            return "parts cannot average the state of damped_adam; use adam"
        if self.optimizer == "lbfgs" and (self.center or self.average):
            return "center and average go with the optimizers momentum and adam"
        is_noisy = not objective.is_exact or self.batch_size not in (None, "all") or self.binarize
        if self.optimizer == "lbfgs" and is_noisy:
            return (
                "lbfgs needs a gradient free of noise: method 'exact' or 'pseudolikelihood', "
                "with no batch_size and no binarize"
            )
        return objective.conflict(self)

    def objective(self) -> Objective:
        """A new one, of `method` and with its options, that is yet to be started."""
        if callable(self.method):
            return OutsideSampler(clamped_sweeps=self.clamped_sweeps)
        name, own = name_and_options("method", self.method)
        kind = METHODS[name]
        given = {name: getattr(self, name) for name in _OF_METHODS if name in kind.options()}
        return kind(**{name: value for name, value in given.items() if value is not None}, **own)

    @property
    def n_epochs(self) -> int:
        assert self.epochs is not None
        return self.epochs

    @property
    def follows_means(self) -> bool:
        """Whether the hidden units' means are tracked."""
        return bool(self.center or self.rewire)

    def _schedule(self, name: str) -> Any:
        return _default(name) if getattr(self, name) is None else getattr(self, name)

    def curves(self) -> Curves:
        return Curves(
            _curve("learning_rate", self._schedule("learning_rate"), _rate),
            _curve("momentum", self._schedule("momentum"), _momentum),
            _curve("k", self._schedule("k"), _sweeps),
        )


def ignored(options: Mapping[str, Any]) -> dict[str, str]:
    """The options that are not at their defaults and would change nothing, each with the reason."""
    kinds, method = METHODS | {"sampler": OutsideSampler}, options.get("method", Training.method)
    method = "sampler" if callable(method) else name_and_options("method", method)[0]
    method = method if method in kinds else "sampler"  # a checkpoint stores a sampler's type
    unread = {}
    for name in _OF_METHODS:
        if method not in (readers := [n for n, kind in kinds.items() if name in kind.options()]):
            unread[name] = f"with method {method!r}, only with {', '.join(readers)}"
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
    return (_LBFGS_DEFAULTS | _OF_PAPERS).get(name, getattr(Training, name))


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


def _curve(name: str, schedule: Any, check: Callable[[str, Any], float]) -> Curve:
    """`check` is given the name and each of the schedule's numbers."""
    if callable(schedule):
        return lambda epoch, _: check(name, schedule(epoch))
    if isinstance(schedule, Mapping) and set(schedule) == {"start", "end"}:
        start, end = (check(name, schedule[key]) for key in ("start", "end"))
        return lambda _, done: start + (end - start) * done
    steps = {epoch: check(name, value) for epoch, value in _by_epoch(name, schedule).items()}
    firsts = sorted(steps)
    return lambda epoch, _: steps[firsts[bisect(firsts, epoch) - 1]]


def _by_epoch(name: str, schedule: Any) -> dict[int, Any]:
    steps: dict[int, Any] = {}
    if isinstance(schedule, Real):
        steps = {1: schedule}
    elif isinstance(schedule, Mapping):
        if all(str(epoch).isdecimal() for epoch in schedule):  # JSON and TOML keys are text
            steps = {int(epoch): value for epoch, value in schedule.items()}
    elif hasattr(schedule, "tolist"):
        return _by_epoch(name, schedule.tolist())
    elif isinstance(schedule, Sequence) and not isinstance(schedule, str):
        steps = dict(enumerate(schedule, start=1))
    if min(steps, default=0) != 1:
        raise InvalidValueError(
            f"{name} must be a number, a list with one for each epoch, {{start: a, end: b}}, or "
            f"{{1: a, 6: b, ...}} with the epochs where it changes, from 1; not {schedule!r}"
        )
    return steps
