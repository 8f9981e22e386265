"""What a spec may hold. Passes and training bring their own options."""

import dataclasses
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_type_hints

from pydantic import BaseModel, BeforeValidator, Field, create_model, model_validator

from pgmbm.backends import choices
from pgmbm.infer.method import Effort, Question, effort_of
from pgmbm.infer.registry import METHODS, choose, name_of, names_for
from pgmbm.ir.errors import warn
from pgmbm.ir.units import Unit
from pgmbm.lower.elimination.cost import Budget
from pgmbm.passes.registry import PASSES
from pgmbm.spec.data_schema import Data, Split
from pgmbm.spec.section import Count, Positive, Section, checked_fields, keys_of, known_keys
from pgmbm.spec.sweep_schema import Sweep
from pgmbm.train.options import Training, ignored, with_ignored_reset

Name: TypeAlias = str | int | list[str | int]


class UnitGroup(Section):
    type: Literal["binary", "spin", "gaussian", "categorical", "columns"] = Field(
        default="binary", description="columns: a unit for each of the data's, of its own type."
    )
    role: Literal["visible", "hidden", "input"] = "visible"
    size: Count | None = None
    states: Count | None = None
    sigma: Positive = 1.0

    @model_validator(mode="after")
    def _describes_a_unit(self) -> "UnitGroup":
        if self.type == "categorical" and self.states is None:
            raise ValueError("a categorical unit needs its number of states, as in states: 3")
        if self.type != "columns":
            self.unit()
        elif (self.role, self.size, self.states, self.sigma) != ("visible", None, None, 1):
            raise ValueError("the data's columns are visible, and set their own size and types")
        return self

    def unit(self) -> Unit:
        return Unit(self.type, self.role, self.states, self.sigma)


class StateOf(Section):
    unit: Name
    state: int


class Term(Section):
    units: list[Name | StateOf]
    weight: float | str = Field(default=0.0, description="A number, or an expression in symbols.")
    frozen: bool = False


class Table(Section):
    units: list[Name]
    values: list[Any] = Field(description="Nested log-weights; -.inf forbids a state.")
    frozen: bool = False


class ModelSection(Section):
    path: str | None = Field(default=None, description="A model file to start from.")
    units: dict[str | int, UnitGroup] = {}
    unit_type: Literal["binary", "spin", "gaussian"] | None = Field(
        default=None, description="Of the labels that terms use and units does not declare."
    )
    terms: list[Term] = []
    tables: list[Table] = []

    @model_validator(mode="after")
    def _has_one_origin(self) -> "ModelSection":
        if (self.path is not None) == bool(self.units or self.terms or self.tables):
            raise ValueError("give either path, or units, terms and tables")
        return self


class Evaluation(Section):
    name: str | None = Field(default=None, description="Of its metric, in place of the usual one.")

    @property
    def metric(self) -> str:
        if self.name:
            return self.name
        name = next(name for name, kind in EVALUATIONS.items() if isinstance(self, kind))
        name = f"{self.on}_{name}" if hasattr(self, "on") else name
        return name + "_raise" * getattr(self, "is_raise", False)


class Queried(Evaluation):
    """An evaluation that puts a query to the model, by any method that answers it."""

    question: ClassVar[Question]
    method: Any = "auto"

    @model_validator(mode="after")
    def _suits_its_method(self) -> "Queried":
        choose(self.method, Effort(**self._effort()), self.question)
        return self

    def _effort(self) -> dict[str, Any]:
        return effort_of(self)

    def keywords(self) -> dict[str, Any]:
        """Those of its options that go to the query."""
        return self.model_dump(include={"method", "temperature"}) | self._effort()


def _queried(question: Question) -> Any:
    """A base class with a key for each option of `Effort` that a method for this question has."""
    used = {
        name for kind in METHODS.values() if question in kind.answers for name in kind.options()
    }
    keys = {name: key for name, key in keys_of(Effort).items() if name in used}

    def describe(schema: dict[str, Any]) -> None:
        names = {"enum": names_for(question)}
        schema["anyOf"] = [names, {"type": "object", "propertyNames": names, "maxProperties": 1}]

    method = Field(
        default="auto", description="A name, or {name: options}.", json_schema_extra=describe
    )
    base = create_model("Queried", __base__=Queried, method=(Any, method), **keys)
    base.question = question
    return base


class LogLikelihood(_queried(Question.LOG_PROB)):  # type: ignore[misc]
    temperature: Positive = 1.0
    on: Split = "test"
    max_rows: Count | None = Field(
        default=None, description="Score only this many, from the first."
    )
    raise_rows: Count | None = Field(
        default=None, description="Check this many rows, from the first, by RAISE as well."
    )

    @model_validator(mode="after")
    def _checks_another_method(self) -> "LogLikelihood":
        if self.raise_rows and self.is_raise:
            raise ValueError("raise_rows checks another method against RAISE; leave method out")
        return self

    @property
    def is_raise(self) -> bool:
        return name_of(self.method) == "raise"

    def _effort(self) -> dict[str, Any]:
        """Beside an exact score, `sweeps` is for the check by RAISE alone."""
        is_for_check = self.raise_rows and name_of(self.method) == "exact"
        return {k: v for k, v in effort_of(self).items() if not (is_for_check and k == "sweeps")}


class IndependentLogLikelihood(Evaluation):
    """The baseline: each visible column modelled alone, from the training rows."""

    on: Split = "test"


class LogPartition(_queried(Question.LOG_Z)):  # type: ignore[misc]
    temperature: Positive = 1.0


class Accuracy(Evaluation):
    """The share of rows whose outputs are all predicted from their inputs."""

    on: Split = "test"


class Reconstruction(Evaluation):
    """How near `reconstruct` comes to the rows, over all their visible values."""

    on: Split = "test"
    standardize: bool = Field(default=False, description="Scale columns to deviation 1 first.")


class Imputation(_queried(Question.MEANS)):  # type: ignore[misc]
    """Hide some columns, and compare them with their means given the rest."""

    units: list[Name] = Field(min_length=1)
    on: Split = "test"
    great_circle: bool = Field(
        default=False, description="The units are latitude and longitude, in degrees."
    )


class Topology(Evaluation):
    """Degree exponent, mean path, clustering and savings."""


EVALUATIONS: dict[str, type] = {
    "log_likelihood": LogLikelihood,
    "independent_log_likelihood": IndependentLogLikelihood,
    "log_z": LogPartition,
    "accuracy": Accuracy,
    "reconstruction": Reconstruction,
    "imputation": Imputation,
    "topology": Topology,
}


class Spec(Section):
    """A pgmbm spec."""

    version: Literal[1, 2] = 2
    seed: Annotated[int, Field(ge=0)] = 0
    backend: Literal[choices()] = "auto"  # type: ignore[valid-type]
    threads: Count | None = None
    budget: Budget | None = Field(default=None, description="Bounds exact inference.")
    data: Data = Data()
    model: ModelSection
    parameters: dict[str, float] = Field(
        default={}, description="Values for the symbols in weights."
    )
    passes: list[Any] = []
    train: Training | None = None
    evaluate: list[Any] = []
    # Left out of dumps, which describe one run.
    sweep: Sweep | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, value: Any) -> Any:
        """It allowed options that a method of training or of inference ignores."""
        if not isinstance(value, dict) or value.get("version") != 1:
            return value
        if isinstance(train := value.get("train"), dict):
            for name, reason in ignored(train).items():
                warn(f"train.{name} has no effect {reason}; a spec of version 2 refuses it")
            value = value | {"train": with_ignored_reset(train)}
        if isinstance(steps := value.get("evaluate"), list):
            value = value | {"evaluate": without_ignored_effort(steps)}
            if value["evaluate"] != steps:
                warn(
                    "evaluate: the options of sampling have no effect with method 'exact'; "
                    "a spec of version 2 refuses them"
                )
        return value | {"version": 2}


def without_ignored_effort(steps: list[Any]) -> list[Any]:
    """The `evaluate` of a spec of version 1, less the options that an exact method never read."""

    def kept(options: Any) -> Any:
        if not isinstance(options, dict) or options.get("method") != "exact":
            return options
        unread = set(vars(Effort())) - ({"sweeps"} if options.get("raise_rows") else set())
        return {key: value for key, value in options.items() if key not in unread}

    return [
        {name: kept(options) for name, options in step.items()} if isinstance(step, dict) else step
        for step in steps
    ]


def chosen(step: BaseModel) -> Any:
    """What an entry of `passes` or `evaluate` holds under its one key."""
    return getattr(step, next(iter(step.model_fields_set)))


def spec_type() -> type[Spec]:
    """`Spec`, with the passes that are registered now."""
    return _spec_type(tuple(PASSES.items()))


@cache
def _spec_type(passes: tuple[tuple[str, type], ...]) -> type[Spec]:
    return create_model(
        "Spec",
        __base__=Spec,
        __doc__=Spec.__doc__,
        passes=(_steps("pass", dict(passes)), []),
        budget=(_checked(Budget) | None, None),
        train=(_checked(Training) | None, None),
        evaluate=(_steps("evaluation", EVALUATIONS), []),
    )


def _checked(options: type) -> Any:
    if not dataclasses.is_dataclass(options):
        return options
    try:
        hints = get_type_hints(options)
    except NameError:  # a user's pass may name types that only its own scope knows
        hints = {}
    types = {field.name: hints.get(field.name, Any) for field in dataclasses.fields(options)}
    return Annotated[options, BeforeValidator(partial(checked_fields, types))]


def _steps(what: str, kinds: dict[str, type]) -> Any:
    """A list of {name: options}, where a bare name takes the defaults."""

    def normalise(value: Any) -> Any:
        value = {value: {}} if isinstance(value, str) else value
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError(f"expected one {what} an entry, as in - {next(iter(kinds))}: {{...}}")
        known_keys(list(kinds), what, value)
        return {name: {} if options is None else options for name, options in value.items()}

    fields: dict[str, Any] = {name: (_checked(kind) | None, None) for name, kind in kinds.items()}
    step = create_model(what.title() + "Entry", __base__=Section, **fields)
    written: Any = Literal[tuple(kinds)] | step
    return list[Annotated[step, BeforeValidator(normalise, json_schema_input_type=written)]]  # type: ignore[valid-type]


def json_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **spec_type().model_json_schema()}
