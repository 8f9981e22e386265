"""One question put to a model: by which method, at what temperature, with how much effort."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.condition import at_temperature
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import BudgetError, InvalidValueError, one_of, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters

T = TypeVar("T")

#: The methods that estimate normalising sums, and those that run chains in equilibrium.
SUMS = ("auto", "exact", "ais")
CHAINS = ("auto", "exact", "gibbs", "tempering")
_COMMON = ("method", "temperature", "rng", "executor")


@dataclass(frozen=True)
class Effort:
    """How hard sampling tries. What is None has a default that suits the query."""

    chains: int | None = None
    sweeps: int | None = None
    burn_in: int | None = None
    thin: int | None = None
    target_error: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("chains", 1), ("sweeps", 1), ("burn_in", 0), ("thin", 1)):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name), least)
        if self.target_error is not None:
            positive("target_error", self.target_error)

    def refuse(self, *names: str, on: str) -> None:
        """For the settings that a query does not read."""
        for name in names:
            if getattr(self, name) is not None:
                others = " or ".join(f.name for f in fields(self) if f.name not in names)
                raise InvalidValueError(f"{name} has no effect on {on}; give {others}")


@dataclass(frozen=True)
class Query:
    #: With the temperature folded in.
    model: Model
    runtime: Runtime
    method: str
    effort: Effort
    rng: np.random.Generator

    @cached_property
    def parameters(self) -> Array:
        return parameters(self.model)

    def exactly(self, solve: Callable[..., T], clamped: Array, rows: Array, *more: Any) -> T | None:
        """Run a function of `infer.exact`, or give None if the query is to be sampled."""
        if self.method not in ("auto", "exact"):
            return None
        try:
            engine = self.runtime.engine(self.model, clamped, len(rows))
            return solve(engine, self.parameters, rows, *more)
        except BudgetError:
            if self.method == "exact":
                raise
            return None

    def preferring_exact(self) -> "Query":
        """For the part of an answer that a sampling method need not be used on."""
        return self if self.method == "exact" else replace(self, method="auto")


def ask(
    model: Model,
    runtime: Runtime,
    methods: tuple[str, ...],
    method: str,
    temperature: float,
    rng: Seed,
    effort: Mapping[str, Any],
) -> Query:
    one_of("method", method, methods)
    temperature = positive("temperature", temperature)
    for name in effort:
        one_of("argument", name, [*_COMMON, *(field.name for field in fields(Effort))])
    asked = Effort(**effort)
    if "gibbs" not in methods:
        asked.refuse("burn_in", "thin", on="a sum")
    decimated_at = model.notes.decimated_at
    if decimated_at is not None and not (
        isinstance(decimated_at, Real) and math.isclose(decimated_at, temperature, rel_tol=1e-12)
    ):
        warn(
            f"this model was decimated at temperature {decimated_at}, and does not stand for its "
            f"original at {temperature:g}; decimate the original at that temperature"
        )
    if temperature != 1:
        model = replace(model, notes=replace(model.notes, base_rates=None))
    try:
        with np.errstate(over="raise"):
            model = at_temperature(model, temperature)
    except FloatingPointError:
        raise InvalidValueError(
            f"the weights overflow at temperature {temperature:g}; raise it, or use map or anneal"
        ) from None
    return Query(model, runtime, method, asked, generator(rng))


def given(model: Model, evidence: Mapping[Any, Any] | None) -> tuple[Array, Array]:
    """Evidence as clamped units and one row of their values. Every input must be among them."""
    clamped, values = evidence_arrays(model.units, evidence)
    if len(absent := np.setdiff1d(model.units.inputs, clamped)):
        raise InvalidValueError(
            f"the input {model.units.label(absent[0])!r} has no value; give all inputs as evidence"
        )
    return clamped, values[None]
