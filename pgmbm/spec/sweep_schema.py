"""The `sweep` section of a spec."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, field_validator, model_validator

from pgmbm.spec.section import Positive, Section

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


class Sweep(Section):
    grid: dict[str, Axis] = {}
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
