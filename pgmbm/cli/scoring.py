"""The score command."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command
from pgmbm.cli.options import How, Loaded, Scheduler
from pgmbm.cli.printing import described, with_error
from pgmbm.cli.table_files import check_table_name, options_for, source_of
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from pgmbm.infer.estimate import Estimate
    from pgmbm.ir.model import Model
    from pgmbm.tables.cells import Cells


@dataclass(frozen=True)
class Scored:
    """The keys of a spec's source, other than those of `ReadOptions`."""

    data: Annotated[str, Argument(help="A data file, or the name of a data set.")]
    split: Annotated[str | None, Option(help="A data set's split; by default, test.")] = None
    binarize: Annotated[str | None, Option(help="sample or threshold, for grey levels.")] = None
    gray_levels: Annotated[
        float | None, Option(help="Divide the values by this first, such as 255.")
    ] = None
    spins: Annotated[bool, Option("--spins", help="Convert 0/1 to -1/+1.")] = False

    def cells(self, model: "Model", reading: ReadOptions, seed: int | None) -> "Cells":
        from pgmbm.ir.arguments import generator, positive
        from pgmbm.spec.data_schema import Source
        from pgmbm.spec.sources import load_cells, load_source
        from pgmbm.tables.cells import as_cells

        one_of("way to binarize", self.binarize, (None, "sample", "threshold"))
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
    how: How,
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
    from pgmbm.tables.datasets import dataset_files
    from pgmbm.tables.encoding.rows import unit_rows
    from pgmbm.tables.files.table_writer import write_cells
    from pgmbm.tables.matrices import Encoded, values_of

    check_table_name(out)
    loaded.check_out(out, scored.data, *dataset_files(scored.data))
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
        write_cells(out, _score_table(program.model, cells, each, counts))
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


def _score_table(
    model: "Model", cells: "Cells", each: "Estimate[Any]", counts: dict[str, Any]
) -> "Cells":
    """The columns that the model does not use, then the scores."""
    from pgmbm.tables.cells import Cells
    from pgmbm.tables.encoding.rows import positions
    from pgmbm.tables.encoding.table import names_of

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
