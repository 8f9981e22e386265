"""What an inference method is: a frozen dataclass whose fields are its options.

`registry.py` lists the methods. The command line makes its flags from `Effort`, so this module
must load without numpy.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from pgmbm.ir.errors import InvalidValueError

if TYPE_CHECKING:
    from pgmbm.infer.estimate import Estimate
    from pgmbm.infer.query import Query
    from pgmbm.ir.arguments import Array
    from pgmbm.ir.rows import Rows


class Question(Enum):
    """What `Program`'s queries come down to, and what a method needs in order to answer each."""

    #: `log_partition`, by `Method.log_sums`.
    LOG_Z = auto()
    #: `log_prob` and `log_likelihood`: from sums if the method has them, else by `Method.log_prob`.
    LOG_PROB = auto()
    #: `marginals`, `transform`, `reconstruct`, `impute` and predictions, by `Method.means`.
    MEANS = auto()
    #: `moments`, and the energy in `thermodynamics`. This and the next two need a `MarkovChain`.
    AVERAGES = auto()
    #: `sample`, and `impute` by a draw.
    SAMPLES = auto()
    TRACE = auto()


def _option(help: str, least: int | None = None) -> Any:
    return field(default=None, metadata={"help": help, "least": least})


@dataclass(frozen=True)
class Effort:
    """The options that methods share, which are keywords of queries, keys of specs and flags.

    A method has a field of the same name for each that it reads. None suits it to the query.
    """

    chains: int | None = _option("Chains to run, when sampling.", least=1)
    sweeps: int | None = _option("Sweeps of each chain.", least=1)
    burn_in: int | None = _option("Sweeps to discard first.", least=0)
    thin: int | None = _option("Sweeps between draws.", least=1)
    target_error: float | None = _option("Go on until this standard error is met.")


def effort_of(holder: object) -> dict[str, Any]:
    """The options of `Effort` that an object has and sets."""
    values = {option.name: getattr(holder, option.name, None) for option in fields(Effort)}
    return {name: value for name, value in values.items() if value is not None}


def no_effect(name: str, where: str, used: Collection[str]) -> InvalidValueError:
    remedy = f"give {' or '.join(used)}" if used else "leave it out"
    return InvalidValueError(f"{name} has no effect {where}; {remedy}")


@dataclass(frozen=True)
class Method:
    """A subclass says what it `answers`, and overrides what those questions need.

    Below, `clamped` lists ascending units, and `rows` is (rows, clamped units) of their values.
    A cell that is NaN is free in its own row.
    """

    name: ClassVar[str]
    answers: ClassVar[tuple[Question, ...]]

    def __post_init__(self) -> None:
        from pgmbm.ir.arguments import positive, whole

        least = {option.name: option.metadata["least"] for option in fields(Effort)}
        for name, value in effort_of(self).items():
            if least[name] is None:
                positive(name, value)
            else:
                whole(name, value, least[name])

    @classmethod
    def options(cls) -> list[str]:
        return [option.name for option in fields(cls)]

    def log_sums(
        self, query: "Query", clamped: "Array", rows: "Rows", what: str
    ) -> "Estimate[Array]":
        """For each row, the log of the total weight of the states that agree with it.

        Warnings call these sums `what`.
        """
        raise NotImplementedError

    def for_rows(self, rows: "Rows") -> "Method":
        """The method for a sum over each of these rows, when its options were meant for log Z."""
        return self

    def log_prob(self, query: "Query", rows: "Rows") -> "Estimate[Array]":
        """For each row of all observed units, its log-probability given its inputs."""
        raise NotImplementedError

    def means(
        self, query: "Query", clamped: "Array", rows: "Rows", wanted: "Array"
    ) -> "Estimate[Array]":
        """For each row, the means of the `wanted` units' slots, then their Gaussians' variances."""
        raise NotImplementedError


@dataclass(frozen=True)
class Exact(Method):
    """Queries try `infer.exact` themselves, for `auto` too. This leaves them no other way."""

    name = "exact"
    answers = tuple(question for question in Question if question is not Question.TRACE)
