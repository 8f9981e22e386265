"""Commands that take or give rows of data: score, sample, impute and predict."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, described, tell, with_error
from pgmbm.cli.options import (
    Given,
    Inference,
    Loaded,
    Scheduler,
    check_table_name,
    options_for,
    source_of,
)
from pgmbm.ir.errors import InvalidValueError, one_of, warn
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.ir.model import Model
    from pgmbm.tables.cells import Cells


@dataclass(frozen=True)
class Scored:
    """The keys of a spec's source, other than those of `ReadOptions`."""

    data: Annotated[str, Argument(help="A data file, or the name of a data set.")]
    split: Annotated[str | None, Option(help="A data set's split; by default, test.")] = None
    binarize: Annotated[str | None, Option(help="sample, threshold or positive.")] = None
    gray_levels: Annotated[
        float | None, Option(help="Divide the values by this first, such as 255.")
    ] = None
    spins: Annotated[bool, Option("--spins", help="Convert 0/1 to -1/+1.")] = False

    def cells(self, model: "Model", reading: ReadOptions, seed: int | None) -> "Cells":
        from pgmbm.ir.arguments import generator, positive
        from pgmbm.spec.data import load_cells, load_source
        from pgmbm.spec.schema import Source
        from pgmbm.tables.cells import as_cells

        one_of("way to binarize", self.binarize, (None, "sample", "threshold", "positive"))
        if self.gray_levels is not None:
            positive("--gray-levels", self.gray_levels)
        keys = dict(vars(self))
        keys |= source_of(keys.pop("data"), reading)
        if "path" in keys:
            if self.split is not None:
                raise InvalidValueError("--split goes with a data set; --key names a file's array")
            keys |= options_for(model, reading)
        source = Source.model_validate(keys)
        if self.binarize != "sample":
            return load_cells(source, "test", model.encoding)
        with _about(self.data):
            return as_cells(load_source(source, "test").fixed(generator(seed)))


@command("score")
def score(
    loaded: Loaded,
    scored: Scored,
    how: Inference,
    reading: ReadOptions,
    out: Annotated[
        Path | None, Option(help="Write each row's log-probability here, beside its identifiers.")
    ] = None,
    scheduler: Scheduler = None,
) -> Answer:
    """The mean log-probability of rows. Missing values are summed out."""
    import numpy as np

    from pgmbm.infer.cluster import connected
    from pgmbm.infer.likelihood import mean_of
    from pgmbm.ir.data import streamed_rows
    from pgmbm.sequences.alignment import is_alignment
    from pgmbm.tables.datasets import dataset_files
    from pgmbm.tables.encoding.rows import unit_rows
    from pgmbm.tables.files.table_writer import write_cells
    from pgmbm.tables.matrices import Encoded, values_of
    from pgmbm.tables.predictions import beside_unused

    check_table_name(out)
    loaded.check_out(out, scored.data, *dataset_files(scored.data))
    if is_alignment(scored.data):
        from pgmbm.cli.families import score_family

        unused = vars(scored) | reading.given() | {"data": None, "scheduler": scheduler}
        return score_family(loaded, scored.data, how, out, unused)
    program = loaded.program(how)
    cells = scored.cells(program.model, reading, loaded.seed)
    with _about(scored.data):
        rows = unit_rows(program.model, cells)
        streamed_rows(program.model.units, values_of(rows), missing=True)
    with connected(scheduler) as client:
        each = program.log_prob(rows, executor=client, **how.keywords(loaded))
    found, n_unknown = mean_of(each), _count_missing(values_of(rows))
    n_unseen = rows.n_unseen if isinstance(rows, Encoded) else np.zeros(len(cells), int)
    n_missing = n_unknown - n_unseen
    if out is not None:
        counts = {"n_missing": n_missing, "n_unseen": n_unseen}
        scores: dict[str, Any] = {"log_prob": each.value, "stderr": each.stderr}
        if not (each.exact or each.lower is None):
            scores |= {"lower": each.lower, "upper": each.upper}
        scores |= {name: count for name, count in counts.items() if count.any()}
        write_cells(out, beside_unused(program.model, cells, scores))
    totals = {"n_rows": len(cells), "n_missing": n_missing.sum(), "n_unseen": n_unseen.sum()}
    text = f"log-likelihood {with_error(found)}, over {len(cells):,} rows"
    if n_missing.any():
        text += f"; missing values summed out: {n_missing.sum():,}"
    if n_unseen.any():
        text += f"; values never seen: {n_unseen.sum():,}"
    return Answer({"log_likelihood": found.value, **totals, **described(found)}, text)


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
    how: Inference,
    count: Annotated[int, Option("-n", "--n", help="How many rows.")] = 10,
    hidden: Annotated[bool, Option("--hidden", help="Give the hidden units too.")] = False,
    out: TableFile = None,
) -> Answer:
    """Draw rows from the model, in the columns, labels and scales of its data, or as FASTA."""
    import numpy as np

    from pgmbm.cli.families import sample_family
    from pgmbm.io.files import plain_suffix
    from pgmbm.sequences.alignment import FASTA_SUFFIXES
    from pgmbm.sequences.family import alphabet_of
    from pgmbm.tables.cells import Cells
    from pgmbm.tables.files.table_writer import write_cells

    is_fasta = out is not None and plain_suffix(out) in FASTA_SUFFIXES
    if is_fasta and hidden:
        raise InvalidValueError("FASTA cannot hold hidden units; write a .csv file")
    check_table_name(None if is_fasta else out)
    loaded.check_out(out, given.evidence)
    program = loaded.program(how)
    model = program.model
    if is_fasta or (out is None and not hidden and alphabet_of(model)):
        return sample_family(loaded, model, given, how, count, out)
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
    effort: Inference,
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
        return Answer(content | _listed(filled), partial(_as_text, filled))
    write_cells(out, filled)
    tell(f"{summary}, and wrote {out}")
    return Answer(content | {"out": str(out)}, "")


@command("predict")
def predict(
    loaded: Loaded,
    data: Annotated[Path, Argument(help="A data file. It may have gaps, and lack the column.")],
    column: Annotated[str, Option(help="The column to predict from the others.")],
    effort: Inference,
    reading: ReadOptions,
    out: TableFile = None,
) -> Answer:
    """Predict a column: with every label's probability, or a number's 90% interval."""
    from pgmbm.tables.encoding.rows import read_for
    from pgmbm.tables.files.table_writer import write_cells
    from pgmbm.tables.predictions import beside_unused, blanked, in_columns

    check_table_name(out)
    loaded.check_out(out, data)
    program = loaded.program(effort)
    model = program.model
    cells = read_for(model.encoding, data, ReadOptions(**options_for(model, reading)))
    if model.encoding and model.encoding[column].unit().n_states:
        codec = model.encoding[column]
        shares = program.predict_proba(cells, column, **effort.keywords(loaded)).to_numpy()
        results = in_columns(model, cells, codec, shares)
    else:
        means = program.predict(cells, column, **effort.keywords(loaded))
        results = {means.name: means.to_numpy()}
    found = beside_unused(model, blanked(model, cells, column), results)
    if out is None:
        return Answer({"n_rows": len(found), **_listed(found)}, partial(_as_text, found))
    write_cells(out, found)
    tell(f"wrote {len(found):,} rows to {out}")
    return Answer({"n_rows": len(found), "out": str(out)}, "")


def _listed(cells: "Cells") -> dict[str, Any]:
    from pgmbm.tables.encoding.table import names_of
    from pgmbm.tables.frames import typed

    rows = zip(*(typed(cells, i).tolist() for i in range(cells.shape[1])), strict=True)
    return {"columns": names_of(cells), "rows": [list(map(_plain, row)) for row in rows]}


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
