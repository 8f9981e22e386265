"""What a user may say about a data file, under the same names in Python, specs and the CLI."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from pgmbm.ir.errors import InvalidValueError, one_of

DATA_FORMATS = (
    *("csv", "tsv", "text", "xlsx", "parquet"),
    *("npy", "npz", "mat", "idx", "libsvm", "arff"),
)
_FLAGS = {"header": "--header or --no-header", "format": "--data-format"}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def _option(help: str) -> Any:
    return field(default=None, metadata={"help": help})


@dataclass(frozen=True)
class ReadOptions:
    """Whatever is None is worked out from the file."""

    format: str | None = _option(f"The file's format: {', '.join(DATA_FORMATS)}.")
    delimiter: str | None = _option("What parts the cells: one character, tab or space.")
    decimal: str | None = _option("The decimal mark: . or ,")
    encoding: str | None = _option("The text's encoding, such as cp1250 or shift_jis.")
    header: bool | None = _option("Whether the first row names the columns.")
    skip_rows: int | None = _option("How many lines stand above the table.")
    skip_footer: int | None = _option("How many of the last rows are no data; 0 keeps every row.")
    key: str | None = _option("The sheet of a workbook, or the array of an .npz or .mat file.")
    na: Sequence[str] | None = _option("How a missing value is spelt; an empty cell always is one.")
    n_features: int | None = _option("The number of features in a LIBSVM file.")

    def __post_init__(self) -> None:
        from pgmbm.ir.arguments import whole  # the command line loads this module, without numpy

        if self.format is not None:
            one_of("data format", self.format, DATA_FORMATS)
        if self.decimal is not None:
            one_of("decimal mark", self.decimal, (".", ","))
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _delimiter(self.delimiter))
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise InvalidValueError(f"unknown encoding {self.encoding!r}") from None
        if self.header is not None and not isinstance(self.header, bool):
            raise InvalidValueError(f"header must be true or false, not {self.header!r}")
        for name, least in (("skip_rows", 0), ("skip_footer", 0), ("n_features", 1)):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name), least)
        if self.na is not None:
            is_many = isinstance(self.na, list | tuple | set | frozenset)
            object.__setattr__(self, "na", tuple(map(str, self.na if is_many else [self.na])))

    def given(self) -> dict[str, Any]:
        """The options that are set."""
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _delimiter(given: object) -> str:
    found = _DELIMITERS.get(str(given).lower(), given)
    if not isinstance(found, str) or len(found) != 1 or found in '"\r\n\0':
        raise InvalidValueError(f"delimiter must be one character, tab or space, not {given!r}")
    return found


def setting(name: str) -> str:
    """How a message names an option."""
    return f"set `{name}` ({_FLAGS.get(name, '--' + name.replace('_', '-'))})"
