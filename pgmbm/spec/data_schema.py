"""The `data` section of a spec."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, create_model, model_validator

from pgmbm.spec.section import Count, Positive, Section, keys_of
from pgmbm.tables.read_options import ReadOptions

Split: TypeAlias = Literal["train", "valid", "test"]
ColumnType: TypeAlias = Literal[
    "binary", "spin", "categorical", "code", "count", "binned", "gaussian", "positive", "ignore"
]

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
    binarize: Literal["sample", "threshold"] | None = None
    spins: bool = Field(default=False, description="Convert 0/1 to -1/+1.")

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
