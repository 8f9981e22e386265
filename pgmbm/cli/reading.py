"""The options that say how a data file is read."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option


@dataclass(frozen=True)
class Reading:
    """The fields of `ReadOptions`. `--format` is taken: it is MODEL's."""

    data_format: Annotated[str | None, Option(help="The data's format, in place of the guess.")] = (
        None
    )
    delimiter: Annotated[str | None, Option(help="One character, tab or space.")] = None
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None
    encoding: Annotated[str | None, Option(help="The text's encoding, such as cp1250.")] = None
    header: Annotated[bool | None, Option(help="Whether the first row names the columns.")] = None
    skip_rows: Annotated[int | None, Option(help="Lines above the table.")] = None
    skip_footer: Annotated[int | None, Option(help="Last rows that are no data.")] = None
    key: Annotated[str | None, Option(help="A workbook's sheet, or an archive's array.")] = None
    na: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A spelling of missing. Repeatable.")
    ] = None
    n_features: Annotated[int | None, Option(help="The width of a LIBSVM file.")] = None

    def given(self) -> dict[str, Any]:
        """Those that are set and valid, as the keys of a spec's source."""
        from pgmbm.tables.read_options import ReadOptions

        own = {name.removeprefix("data_"): value for name, value in vars(self).items()}
        own["na"] = self.na or None
        return ReadOptions(**own).given()
