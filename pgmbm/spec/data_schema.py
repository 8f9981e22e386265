"""The `data` section of a spec."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, model_validator

from pgmbm.spec.section import Count, Positive, Section

Split: TypeAlias = Literal["train", "valid", "test"]


class Source(Section):
    """Rows of data: a named set or a file."""

    dataset: str | None = None
    split: str | None = Field(
        default=None, description="By default, the key that the source is under."
    )
    options: dict[str, Any] = Field(default={}, description="Of a data set that is generated.")
    path: str | None = None
    key: str | None = Field(default=None, description="The array to read from an .npz file.")
    rows: tuple[Annotated[int, Field(ge=0)], Count] | None = Field(
        default=None, description="[first, past the last], from 0."
    )
    grey_levels: Positive | None = Field(default=None, description="Values are divided by this.")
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
        if misplaced := {"name", "split"} & set(self.options):
            raise ValueError(f"{min(misplaced)} is no option of a data set")
        return self


class Data(Section):
    train: Source | None = None
    valid: Source | None = None
    test: Source | None = None
