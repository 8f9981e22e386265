"""The tables that commands read and write: DATA and --out."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgmbm.ir.errors import InvalidValueError
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def source_of(name: str, reading: ReadOptions) -> dict[str, Any]:
    """DATA as a spec's source: the data set of that name, unless there is such a file."""
    from pgmbm.tables.datasets import DATASETS

    if name not in DATASETS or Path(name).is_file():
        return {"path": name, **reading.given()}
    if reading.given():
        raise InvalidValueError(f"{name} is a data set, so the options for files do not apply")
    return {"dataset": name}


def options_for(model: "Model", reading: ReadOptions) -> dict[str, Any]:
    """The model remembers how its table spelt a missing value, and how wide it was."""
    encoding = model.encoding
    width = len(encoding.names if encoding else model.units.observed)
    return {"na": encoding and encoding.na, "n_features": width - 1 or None} | reading.given()


def check_table_name(out: Path | None) -> None:
    """Before the work: the extension names a format that is written."""
    from pgmbm.tables.files.table_writer import check_suffix

    if out is not None:
        check_suffix(out)
