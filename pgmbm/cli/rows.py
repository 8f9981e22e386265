"""Commands that give rows of data: sample and impute."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Given, How, Loaded
from pgmbm.cli.table_files import check_table_name, options_for
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.ir.model import Model
    from pgmbm.tables.cells import Cells

TableFile = Annotated[
    Path | None, Option("--out", help="A .csv, .tsv, .xlsx, .parquet, .npy or .npz file.")
]


def _check_holds_labels(out: Path | None, model: "Model") -> None:
    if out is not None and out.suffix.lower() in (".npy", ".npz") and model.encoding is not None:
        for codec in model.encoding.codecs:
            if getattr(codec, "is_text", False):
                raise InvalidValueError(
                    f"{out} can hold only numbers, and {codec.name!r} has labels; write a .csv file"
                )


def _as_text(cells: "Cells") -> str:
    from pgmbm.tables.files.table_writer import write_cells

    write_cells(text := io.StringIO(), cells)
    return text.getvalue()


@command("sample")
def sample(
    loaded: Loaded,
    given: Given,
    how: How,
    count: Annotated[int, Option("-n", "--n", help="How many rows.")] = 10,
    hidden: Annotated[bool, Option("--hidden", help="Give the hidden units too.")] = False,
    out: TableFile = None,
) -> Answer:
    """Draw rows from the model, as CSV, in the columns, labels and scales of its data."""
    import numpy as np

    from pgmbm.tables.cells import Cells
    from pgmbm.tables.files.table_writer import write_cells

    check_table_name(out)
    loaded.check_out(out, given.evidence)
    program = loaded.program(how)
    model = program.model
    _check_holds_labels(out, model)
    rows = program.sample(count, given.values(model), hidden=hidden, **how.keywords(loaded))
    labels = model.labels if hidden else model.observed_labels
    names = [str(label) for label in labels]
    if model.encoding is None:
        cells = Cells(names, matrix=rows)
    else:
        rows = np.array(rows if isinstance(rows, np.ndarray) else rows.astype(object), object)
        for name, column in zip(names, rows.T, strict=True):
            if len(column) and isinstance(column[0], bool):  # spelt as the table spelt them
                column[:] = np.array(model.encoding[name].headings(), object)[column.astype(int)]
        cells = Cells.of(dict(zip(names, rows.T, strict=True)))
    if out is None:
        return Answer({"labels": labels, "samples": rows}, partial(_as_text, cells))
    write_cells(out, cells)
    tell(f"wrote {len(rows):,} rows to {out}")
    return Answer({"labels": labels, "n_rows": len(rows), "out": str(out)}, "")


@command("impute")
def impute(
    loaded: Loaded,
    data: Annotated[Path, Argument(help="A data file with missing values.")],
    effort: How,
    reading: ReadOptions,
    how: Annotated[
        str, Option(help="mode for the likeliest values, mean, or draw for a random completion.")
    ] = "mode",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add columns that say how sure each filled cell is.")
    ] = False,
    out: TableFile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Let --out be DATA itself.")] = False,
) -> Answer:
    """Fill in missing values. Every other cell, and the order of the rows, stays as it is."""
    from pgmbm.io.files import check_file, plain_suffix
    from pgmbm.tables.encoding.rows import matched, read_for
    from pgmbm.tables.encoding.table import names_of
    from pgmbm.tables.files.table_writer import keeps_file, write_cells
    from pgmbm.tables.frames import typed

    check_table_name(out)
    loaded.check_out(out)
    check_file(out, [] if overwrite else [data], ", or give --overwrite")
    program = loaded.program(effort)
    model = program.model
    _check_holds_labels(out, model)
    options = ReadOptions(**options_for(model, reading))
    cells = read_for(model.encoding, data, options, keep_blank=True)
    if overwrite and out and out.is_file() and out.samefile(data):
        named = replace(cells, names=names_of(cells)) if probabilities else cells
        if not keeps_file(named, plain_suffix(out)):
            raise InvalidValueError(
                f"only this table would be written back, and the rest of {data} lost; "
                f"name another file"
            )
    cells, places = matched(model.units, model.encoding, cells)
    names = names_of(cells)
    _warn_of_empty_rows(cells)
    gaps = {names[place]: int(cells.column(place).missing.sum()) for place in places}
    filled = program.impute(cells, how, probabilities=probabilities, **effort.keywords(loaded))
    content: dict[str, Any] = {
        "n_rows": len(cells),
        "n_filled": sum(gaps.values()),
        "filled": {name: count for name, count in gaps.items() if count},
    }
    summary = f"filled {content['n_filled']:,} cells in {len(cells):,} rows"
    if out is None:
        tell(summary)
        rows = zip(*(typed(filled, i).tolist() for i in range(filled.shape[1])), strict=True)
        content |= {"columns": names_of(filled), "rows": [list(map(_plain, row)) for row in rows]}
        return Answer(content, partial(_as_text, filled))
    write_cells(out, filled)
    tell(f"{summary}, and wrote {out}")
    return Answer(content | {"out": str(out)}, "")


def _warn_of_empty_rows(cells: "Cells") -> None:
    """Spreadsheets leave such rows below a table, and once filled they look like real ones."""
    import numpy as np

    if cells.origin.lines is None or cells.row_names is not None:
        return
    is_empty = np.all([column.missing for column in cells.columns()], axis=0)
    if is_empty.any():
        warn(
            f"rows with no value at all: {is_empty.sum():,}, the first on line "
            f"{cells.origin.lines[is_empty.argmax()]}. They are filled with the model's guesses "
            f"alone; delete them if they stand for nothing"
        )


def _plain(cell: Any) -> Any:
    return cell if cell is None or isinstance(cell, int | float | str) else str(cell)
