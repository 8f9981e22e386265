"""Types and checks for the arguments that many functions share."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pgmbm.ir.errors import FileError, InvalidValueError

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


def generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InvalidValueError(
            f"a seed must be a whole number from 0 up or a numpy Generator, not {rng!r}"
        ) from None


def whole(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InvalidValueError(f"{name} must be a whole number from {minimum} up, not {value!r}")
    return int(value)


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        bound = "0 or more" if or_zero else "above 0"
        raise InvalidValueError(f"{name} must be a finite number, {bound}, not {value!r}")
    return number


def share(name: str, value: object, *, or_zero: bool = False) -> float:
    if (number := positive(name, value, or_zero=or_zero)) > 1:
        raise InvalidValueError(f"{name} must be at most 1, not {value!r}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def mapping(name: str, value: object) -> Mapping[Any, Any]:
    """None stands for an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise InvalidValueError(f"{name} must be a mapping, not {type(value).__name__}")
    return {} if value is None else value


def name_and_options(what: str, value: object) -> tuple[str, dict[str, Any]]:
    """Of a name, or {name: {option: value}}. An option of None is left out."""
    if isinstance(value, str):
        return value, {}
    if not isinstance(value, Mapping) or len(value) != 1:
        raise InvalidValueError(f"{what} must be a name or {{name: options}}, not {value!r}")
    ((name, options),) = value.items()
    options = mapping(f"the options of {name}", options)
    return name, {key: item for key, item in options.items() if item is not None}


def as_path(value: object) -> Path:
    """A path that the system can look up, whether or not anything is there."""
    if not isinstance(value, str | PathLike) or "\0" in str(value):
        raise InvalidValueError(f"expected the path of a file, not {repr(value)[:60]}")
    try:
        Path(value).exists()
    except OSError as error:
        raise FileError(f"cannot use {value}: {error.strerror}") from None
    return Path(value)


def read_only(*arrays: Array) -> None:
    for array in arrays:
        array.setflags(write=False)
