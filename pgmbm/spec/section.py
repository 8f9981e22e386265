"""What every part of a spec shares: no unknown keys, and no flags for numbers."""

from dataclasses import fields
from typing import Annotated, Any, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from pgmbm.ir.errors import unknown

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
