"""The keys of a spec, as pydantic models: data, sweep, model, evaluations, and the whole.

The options of passes, training, inference and reading are those of their own dataclasses.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import fields
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_args, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from pgmbm.backends import choices
from pgmbm.infer.decisions import LOSSES
from pgmbm.infer.method import Effort, Question, effort_of
from pgmbm.infer.registry import METHODS, choose, name_of, names_for
from pgmbm.ir.errors import unknown, warn
from pgmbm.ir.units import Unit, types_by_name
from pgmbm.lower.elimination.cost import Budget
from pgmbm.passes.registry import PASSES
from pgmbm.tables.encoding.guessing import CODECS
from pgmbm.tables.read_options import ReadOptions
from pgmbm.train import METHODS as TRAINING_METHODS
from pgmbm.train.options import Training, ignored, with_ignored_reset

Count: TypeAlias = Annotated[int, Field(ge=1)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def keys_of(options: type) -> dict[str, Any]:
    """For `create_model`: the fields of a dataclass that Python and the command line share."""
    keys = {}
    for option in fields(options):
        about = Field(
            default=None, description=option.metadata["help"], ge=option.metadata.get("least")
        )
        keys[option.name] = (option.type, about)
    return keys


def known_keys(names: list[str], what: str, value: Any) -> Any:
    for key in value if isinstance(value, dict) else ():
        if key not in names:
            context = {"key": key, "message": unknown(what, key, names)}
            raise PydanticCustomError("unknown_key", "{message}", context)
    return value


def checked_fields(types: dict[str, Any], value: Any) -> Any:
    """Refuse unknown keys, and true or false where pydantic would read them as 1 or 0."""
    known_keys(list(types), "key", value)
    for key, item in value.items() if isinstance(value, dict) else ():
        has_flag = bool in map(type, item if isinstance(item, list) else [item])
        if has_flag and not _takes_flags(types[key]):
            message = "true and false are not valid here; write a number, or a name in quotes"
            raise PydanticCustomError("flag", message, {"key": key})
    return value


def _takes_flags(annotation: Any) -> bool:
    return annotation in (bool, Any, object) or any(map(_takes_flags, get_args(annotation)))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        own = cls.model_fields
        checked_fields({name: field.annotation for name, field in own.items()}, value)
        if not isinstance(value, dict):
            return value
        # A heading with nothing under it, as when its lines are commented out, is an empty one.
        headings = [k for k, f in own.items() if isinstance(f.default, list | dict | Section)]
        return {k: item for k, item in value.items() if item is not None or k not in headings}


Split: TypeAlias = Literal["train", "valid", "test"]
ColumnType: TypeAlias = Literal[*CODECS, "ignore"]  # type: ignore[valid-type]

_Reading: Any = create_model("Reading", __base__=Section, **keys_of(ReadOptions))


class Source(_Reading):  # type: ignore[misc]
    """Rows of data: a named set or a file."""

    dataset: str | None = None
    split: str | None = Field(
        default=None, description="By default, the key that the source is under."
    )
    options: dict[str, Any] = Field(default={}, description="Of a data set that is generated.")
    path: str | None = None
    na: list[str | int | float] | None = _Reading.model_fields["na"]  # YAML reads -99 as a number
    rows: tuple[Annotated[int, Field(ge=0)], Count] | None = Field(
        default=None, description="[first, past the last], from 0."
    )
    gray_levels: Positive | None = Field(default=None, description="Values are divided by this.")
    binarize: Literal["sample", "threshold", "positive"] | None = None
    spins: bool = Field(default=False, description="Convert 0/1 to -1/+1.")
    one_hot: Count | list[Count] | None = Field(
        default=None, description="The widths of runs of bits, which each become one column."
    )

    @model_validator(mode="after")
    def _has_one_origin(self) -> "Source":
        if (self.dataset is None) == (self.path is None):
            raise ValueError("give either dataset or path")
        if self.dataset is None and (self.split is not None or self.options):
            raise ValueError("split and options go with dataset; key names an .npz file's array")
        if self.path is None and self.key is not None:
            raise ValueError("key goes with path; split names a part of a data set")
        if (given := self.reading().given()) and self.path is None:
            raise ValueError(f"{min(given)} goes with path: a data set is read in one way")
        if self.one_hot is not None and (self.binarize or self.spins or self.gray_levels):
            raise ValueError("one_hot takes bits as they are: no binarize, spins or gray_levels")
        if misplaced := {"name", "split"} & set(self.options):
            raise ValueError(f"{min(misplaced)} is no option of a data set")
        return self

    def reading(self) -> ReadOptions:
        return ReadOptions(**{name: getattr(self, name) for name in _Reading.model_fields})


class Validation(Section):
    """Holds out a share of the training rows: single rows, whole blocks or whole groups."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    max_rows: Count | None = Field(default=None, description="Lowers the share of many rows.")
    blocks: Annotated[int, Field(ge=2)] | None = Field(
        default=None, description="Cut the rows into this many runs, as for a time series."
    )
    group: str | int | None = Field(
        default=None, description="A column, such as the subject, whose rows stay together."
    )
    seed: Annotated[int, Field(ge=0)] = Field(default=0, description="Of the split alone.")

    @model_validator(mode="after")
    def _splits_one_way(self) -> "Validation":
        if self.blocks is not None and self.group is not None:
            raise ValueError("give blocks or group, not both")
        return self


class CrossValidation(Section):
    """Deals the training rows into folds and holds one out. A sweep runs every fold."""

    folds: Annotated[int, Field(ge=2)]
    fold: Annotated[int, Field(ge=0)] = 0
    held_out: Literal["valid", "test"] = Field(default="test", description="What the fold becomes.")
    seed: Annotated[int, Field(ge=0)] = Field(default=0, description="Of the deal alone.")

    @model_validator(mode="after")
    def _has_that_fold(self) -> "CrossValidation":
        if self.fold >= self.folds:
            raise ValueError(f"fold counts from 0 to {self.folds - 1}, so it cannot be {self.fold}")
        return self


class Data(Section):
    train: Source | None = None
    valid: Source | None = None
    test: Source | None = None
    types: dict[str | int, ColumnType] = Field(
        default={}, description="Overrules the guesses for units of type columns."
    )
    weight: str | int | None = Field(default=None, description="The column of sample weights.")
    validation: Validation | None = None
    cross_validation: CrossValidation | None = None

    @model_validator(mode="after")
    def _has_rows_to_weigh_and_split(self) -> "Data":
        for key in ("weight", "validation"):
            if getattr(self, key) is not None and self.train is None:
                raise ValueError(f"{key} needs train, whose rows it is about")
        has_valid = self.valid or getattr(self.cross_validation, "held_out", None) == "valid"
        if self.validation is not None and has_valid:
            raise ValueError("validation makes valid from the training rows, but valid is given")
        return self

    @model_validator(mode="after")
    def _has_room_for_a_fold(self) -> "Data":
        if (plan := self.cross_validation) is not None:
            if self.train is None:
                raise ValueError("cross_validation needs train, whose rows it deals into folds")
            if getattr(self, plan.held_out) is not None:
                raise ValueError(
                    f"cross_validation makes {plan.held_out} from a fold; leave {plan.held_out} "
                    "out, or change cross_validation.held_out"
                )
        return self


#: Values for one dotted key, or named variants that each set several.
Axis: TypeAlias = list[Any] | dict[str | int | float, dict[str, Any] | None]
FileName: TypeAlias = Annotated[str, Field(pattern=r"^\w[\w-]{0,79}$")]

#: Columns of a sweep's tables, which no axis may be named after.
RESERVED = ("seed", "fold", "runs", "status", "folder")
_NEEDS = {"lines": ["x", "y"], "heatmap": ["x", "y", "value"], "epochs": ["y"]}


class WeightsOf(Section):
    """Stands for the number of weights that another variant is built with."""

    weights_of: str | int
    per: Positive | str = Field(default=1, description="Divide by this, or by a group's size.")


class Figure(Section):
    kind: Literal["lines", "heatmap", "degrees", "weights", "epochs"]
    x: str | None = None
    y: str | list[str] | None = Field(default=None, description="A list gives a panel for each.")
    value: str | None = Field(default=None, description="The metric that a heat map shows.")
    by: list[str] | None = Field(default=None, description="The axes that tell lines apart.")
    where: dict[str, Any] = Field(default={}, description="{axis: value or values} to draw.")
    log: list[str] = Field(default=[], description="Of x and y, the names on a log scale.")

    @model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> "Figure":
        needed = _NEEDS.get(self.kind, [])
        for key in ("x", "y", "value"):
            if bool(getattr(self, key)) != (key in needed):
                raise ValueError(f"{self.kind} {'needs' if key in needed else 'takes no'} {key}")
        if self.kind == "heatmap" and (self.by or self.log or isinstance(self.y, list)):
            raise ValueError("a heatmap takes one axis for each of x and y, and neither by nor log")
        return self

    def panels(self) -> list[str]:
        return [self.y] if isinstance(self.y, str) else self.y or []


class Choice(Section):
    """Settings that each seed and fold chooses for itself, by a metric of its own."""

    axes: list[str] = Field(min_length=1)
    least: str | None = None
    greatest: str | None = None

    @model_validator(mode="after")
    def _has_one_metric(self) -> "Choice":
        if (self.least is None) == (self.greatest is None):
            raise ValueError("give the metric to choose by as either least or greatest")
        if self.metric.startswith("test_"):
            raise ValueError("a choice on the test rows would flatter their score; use valid")
        return self

    @property
    def metric(self) -> str:
        return self.least or self.greatest or ""


class Sweep(Section):
    grid: dict[str, Axis] = {}
    choose: Choice | None = None
    seeds: list[Annotated[int, Field(ge=0)]] | None = Field(
        default=None, min_length=1, description="By default, the spec's one seed."
    )
    columns: list[str] | None = Field(default=None, description="The Markdown table's metrics.")
    figures: dict[FileName, Figure] = {}

    @field_validator("grid")
    @classmethod
    def _has_usable_axes(cls, grid: dict[str, Axis]) -> dict[str, Axis]:
        for name, axis in grid.items():
            if name in RESERVED:
                hint = "; list seeds under sweep.seeds" if name == "seed" else ""
                raise ValueError(f"an axis cannot be named {name!r}{hint}")
            if not axis:
                raise ValueError(f"the axis {name!r} is empty")
        return grid


Name: TypeAlias = str | int | list[str | int]


_SIZED_TYPES = [name for name, each in types_by_name().items() if not each.is_one_hot]


class UnitGroup(Section):
    type: Literal[*types_by_name(), "columns"] = Field(  # type: ignore[valid-type]
        default="binary", description="columns: a unit for each of the data's, of its own type."
    )
    role: Literal["visible", "hidden", "input"] = "visible"
    size: Count | None = None
    states: Count | None = None
    sigma: Positive = 1.0
    bias: float | None = Field(
        default=None, allow_inf_nan=False, description="Each unit's, at the start."
    )

    @model_validator(mode="after")
    def _describes_a_unit(self) -> "UnitGroup":
        if self.bias and (self.type not in _SIZED_TYPES or self.role == "input"):
            raise ValueError("a bias has no effect on an input, or on a unit with a list of states")
        if self.type not in (*_SIZED_TYPES, "columns") and self.states is None:
            raise ValueError(f"a {self.type} unit needs its number of states, as in states: 3")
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


class Potts(Section):
    """The model of the alignment in data.train, with the options of `sequences.fit`."""

    alphabet: Literal["protein", "rna", "dna"] | None = None
    density: Annotated[float, Field(gt=0, le=1)] = 1.0
    steps: Count = 400
    seconds: Positive | None = None


class ModelSection(Section):
    potts: Potts | None = None
    path: str | None = Field(default=None, description="A model file to start from.")
    units: dict[str | int, UnitGroup] = {}
    unit_type: Literal[*_SIZED_TYPES] | None = Field(  # type: ignore[valid-type]
        default=None, description="Of the labels that terms use and units does not declare."
    )
    terms: list[Term] = []
    tables: list[Table] = []

    @model_validator(mode="after")
    def _has_one_origin(self) -> "ModelSection":
        is_declared = bool(self.units or self.terms or self.tables)
        if (self.path is not None) + is_declared + (self.potts is not None) != 1:
            raise ValueError("give either path, or units, terms and tables, or potts")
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


def _spellings(methods: Iterable[str]) -> list[dict[str, Any]]:
    """In JSON Schema: one of these names, or {name: options}."""
    names = {"enum": list(methods)}
    return [names, {"type": "object", "propertyNames": names, "maxProperties": 1}]


def _queried(question: Question) -> Any:
    """A base class with a key for each option of `Effort` that a method for this question has."""
    used = {
        name for kind in METHODS.values() if question in kind.answers for name in kind.options()
    }
    keys = {name: key for name, key in keys_of(Effort).items() if name in used}

    def describe(schema: dict[str, Any]) -> None:
        schema["anyOf"] = _spellings(names_for(question))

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
    """Hide some columns, and compare them with their means or a decision, given the rest."""

    units: list[Name] = Field(min_length=1)
    on: Split = "test"
    great_circle: bool = Field(
        default=False, description="The units are latitude and longitude, in degrees."
    )
    loss: Literal[*LOSSES] | None = Field(  # type: ignore[valid-type]
        default=None, description="Guess the training rows' value of least expected loss."
    )

    @model_validator(mode="after")
    def _needs_no_chains_to_decide(self) -> "Imputation":
        if self.loss and (self.method != "auto" or any(self._effort().values())):
            raise ValueError("method and the options of sampling have no effect with loss")
        return self

    @property
    def is_on_globe(self) -> bool:
        return self.great_circle or self.loss == "great_circle"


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

    @model_validator(mode="after")
    def _leaves_a_family_to_its_recipe(self) -> "Spec":
        if self.model.potts is None:
            return self
        path = self.data.train and self.data.train.path
        if not path or self.data != Data(train=Source(path=path)):
            raise ValueError("with model.potts, data holds only train: {path: an alignment}")
        for key in ("backend", "budget", "parameters", "passes", "train", "evaluate", "sweep"):
            if (value := getattr(self, key)) and value != "auto":
                raise ValueError(f"{key} has no effect with model.potts, which has its own recipe")
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, value: Any) -> Any:
        """It allowed options that a method ignores, and trained by "cd"."""
        if not isinstance(value, dict) or value.get("version") != 1:
            return value
        if isinstance(train := value.get("train"), dict):
            train = {"method": "cd"} | train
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


class _ListsMethods:
    """Has the JSON Schema of `train` name the training methods that are registered."""

    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: Any) -> Any:
        schema = handler(core)
        method = handler.resolve_ref_schema(schema)["properties"]["method"]
        method["anyOf"] = _spellings(TRAINING_METHODS)
        return schema


def spec_type() -> type[Spec]:
    """`Spec`, with the passes that are registered now."""
    return _spec_type(tuple(PASSES.items()))


@cache
def _spec_type(passes: tuple[tuple[str, type], ...]) -> type[Spec]:
    training: Any = Annotated[_checked(Training), _ListsMethods]
    return create_model(
        "Spec",
        __base__=Spec,
        __doc__=Spec.__doc__,
        passes=(_steps("pass", dict(passes)), []),
        budget=(_checked(Budget) | None, None),
        train=(training | None, None),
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
