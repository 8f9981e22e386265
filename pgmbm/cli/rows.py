"""Commands that take or give rows of data: score, sample and impute."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Given, How, Loaded
from pgmbm.cli.printing import described, with_error
from pgmbm.cli.reading import Reading
from pgmbm.ir.errors import InvalidValueError, one_of, warn

if TYPE_CHECKING:
    from pgmbm.infer.estimate import Estimate
    from pgmbm.io.tables.cells import Cells
    from pgmbm.ir.model import Model

TableFile = Annotated[
    Path | None, Option("--out", help="A .csv, .tsv, .xlsx, .parquet, .npy or .npz file.")
]


@command("score")
def score(
    loaded: Loaded,
    data: Annotated[str, Argument(help="A data file, or the name of a data set.")],
    how: How,
    reading: Reading,
    split: Annotated[
        str | None, Option(help="A data set's split (by default test), or an .npz file's array.")
    ] = None,
    binarize: Annotated[str | None, Option(help="sample or threshold, for grey levels.")] = None,
    grey_levels: Annotated[
        float | None, Option(min=1, help="Divide the values by this first, such as 255.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write each row's log-probability here, beside its identifiers.")
    ] = None,
) -> Answer:
    """The mean log-probability of rows. Missing values are summed out."""
    import numpy as np

    from pgmbm.infer.likelihood import mean_of
    from pgmbm.io.encoding.rows import Encoded, unit_rows, values_of
    from pgmbm.io.tables.table_writer import write_cells
    from pgmbm.ir.data import streamed_rows

    one_of("way to binarize", binarize, (None, "sample", "threshold"))
    _check_out(out, data, loaded.model)
    program = loaded.program(how)
    cells = _scored_cells(loaded, program.model, data, reading, split, binarize, grey_levels)
    with _about(data):
        rows = unit_rows(program.model, cells)
        streamed_rows(program.model.units, values_of(rows), missing=True)
    each = program.log_prob(rows, **how.keywords(loaded))
    found, n_unknown = mean_of(each), _count_missing(values_of(rows))
    n_unseen = rows.n_unseen if isinstance(rows, Encoded) else np.zeros(len(cells), int)
    n_missing = n_unknown - n_unseen
    if out is not None:
        counts = {"n_missing": n_missing, "n_unseen": n_unseen}
        write_cells(out, _score_table(program.model, cells, each, counts))
    totals = {"n_rows": len(cells), "n_missing": n_missing.sum(), "n_unseen": n_unseen.sum()}
    text = f"log-likelihood {with_error(found)}, over {len(cells):,} rows"
    if n_missing.any():
        text += f"; missing values summed out: {n_missing.sum():,}"
    if n_unseen.any():
        text += f"; values never seen: {n_unseen.sum():,}"
    return Answer({"log_likelihood": found.value, **totals, **described(found)}, text)


def _scored_cells(
    loaded: Loaded,
    model: "Model",
    data: str,
    reading: Reading,
    split: str | None,
    binarize: str | None,
    grey_levels: float | None,
) -> "Cells":
    import numpy as np

    from pgmbm.io.datasets.catalogue import DATASETS
    from pgmbm.io.tables.cells import as_cells
    from pgmbm.spec.data_schema import Source
    from pgmbm.spec.sources import load_cells, load_source

    origin = {"path": data, "key": split, **_options(model, reading)}
    if data in DATASETS and not Path(data).is_file():
        if reading.given():
            raise InvalidValueError(f"{data} is a data set, so the options for files do not apply")
        origin = {"dataset": data, "split": split}
    source = Source.model_validate({**origin, "binarize": binarize, "grey_levels": grey_levels})
    if binarize != "sample":
        return load_cells(source, "test", model.encoding)
    with _about(data):
        return as_cells(load_source(source, "test").fixed(np.random.default_rng(loaded.seed)))


def _options(model: "Model", reading: Reading) -> dict[str, Any]:
    """The model remembers how its table spelt a missing value, and how wide it was."""
    encoding = model.encoding
    width = len(encoding.names if encoding else model.units.observed)
    return {"na": encoding and encoding.na, "n_features": width - 1 or None} | reading.given()


@contextmanager
def _about(data: object) -> Iterator[None]:
    try:
        yield
    except InvalidValueError as error:
        if str(error).startswith(f"{data} has "):
            raise
        raise InvalidValueError(f"{data}: {str(error).removeprefix(f'{data}, ')}") from None


def _count_missing(values: Any) -> Any:
    """For each row, of an array or a sparse matrix."""
    import numpy as np

    return np.asarray((values != values).sum(axis=1)).ravel()


def _score_table(
    model: "Model", cells: "Cells", each: "Estimate[Any]", counts: dict[str, Any]
) -> "Cells":
    """The columns that the model does not use, then the scores."""
    from pgmbm.io.encoding.rows import positions
    from pgmbm.io.encoding.table import names_of
    from pgmbm.io.tables.cells import Cells

    used = set(positions(model.units, model.encoding, cells))
    columns = {
        name: cells.column(i).cells for i, name in enumerate(names_of(cells)) if i not in used
    }
    scores = {"log_prob": each.value, "stderr": each.stderr}
    for name, values in (scores | {name: n for name, n in counts.items() if n.any()}).items():
        while name in columns:
            name += "_"
        columns[name] = values
    return replace(Cells.of(columns, like=cells), row_names=cells.row_names)


def _check_out(out: Path | None, *inputs: str | Path, remedy: str = "") -> None:
    """Before the work: the format is written, the folder is there, and no input would be lost."""
    from pgmbm.io.tables.table_writer import check_suffix

    if out is None:
        return
    check_suffix(out)
    if not out.absolute().parent.is_dir():
        raise InvalidValueError(f"cannot write {out}: there is no folder {out.parent}")
    for path in map(Path, inputs):
        if out.is_file() and path.is_file() and out.samefile(path):
            raise InvalidValueError(f"--out {out} would overwrite an input; name another{remedy}")


def _check_holds_labels(out: Path | None, model: "Model") -> None:
    if out is not None and out.suffix.lower() in (".npy", ".npz") and model.encoding is not None:
        for codec in model.encoding.codecs:
            if getattr(codec, "is_text", False):
                raise InvalidValueError(
                    f"{out} can hold only numbers, and {codec.name!r} has labels; write a .csv file"
                )


def _as_text(cells: "Cells") -> str:
    from pgmbm.io.tables.table_writer import write_cells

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

    from pgmbm.io.tables.cells import Cells
    from pgmbm.io.tables.table_writer import write_cells

    _check_out(out, loaded.model)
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
        return Answer({"labels": labels, "samples": rows}, _as_text(cells))
    write_cells(out, cells)
    tell(f"wrote {len(rows):,} rows to {out}")
    return Answer({"labels": labels, "n_rows": len(rows), "out": str(out)}, "")


@command("impute")
def impute(
    loaded: Loaded,
    data: Annotated[Path, Argument(help="A data file with missing values.")],
    effort: How,
    reading: Reading,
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
    from pgmbm.io.encoding.files import read_for
    from pgmbm.io.encoding.rows import matched
    from pgmbm.io.encoding.table import names_of
    from pgmbm.io.tables.read_options import ReadOptions
    from pgmbm.io.tables.table_writer import write_cells

    _check_out(out, loaded.model)
    _check_out(out, *[data] * (not overwrite), remedy=", or give --overwrite")
    program = loaded.program(effort)
    model = program.model
    _check_holds_labels(out, model)
    options = ReadOptions(**_options(model, reading))
    cells = read_for(model.encoding, data, options, keep_blank=True)
    if overwrite and out and out.is_file() and out.samefile(data):
        _require_whole_file(data, cells)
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
        rows = filled.to_frame().astype(object).to_numpy()
        content |= {"columns": names_of(filled), "rows": [list(map(_plain, row)) for row in rows]}
        return Answer(content, _as_text(filled))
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


def _require_whole_file(data: Path, cells: "Cells") -> None:
    if data.suffix.lower() in (".xlsx", ".npz") and cells.dialect is None:
        raise InvalidValueError(
            f"only this table would be written back, and the rest of {data} lost; name another file"
        )


def _plain(cell: Any) -> Any:
    return cell if cell is None or isinstance(cell, int | float | str) else str(cell)
