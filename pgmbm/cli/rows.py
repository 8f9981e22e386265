"""Commands that take or give rows of data: score, sample and impute."""

import io
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Given, How, Loaded
from pgmbm.cli.printing import described, with_error
from pgmbm.ir.errors import InvalidValueError, one_of


@command("score")
def score(
    loaded: Loaded,
    data: Annotated[str, Argument(help="A data file, or the name of a data set.")],
    how: How,
    split: Annotated[
        str | None, Option(help="A data set's split (by default test), or an .npz file's array.")
    ] = None,
    binarize: Annotated[str | None, Option(help="sample or threshold, for grey levels.")] = None,
    out: Annotated[Path | None, Option(help="Write each row's log-probability here.")] = None,
) -> Answer:
    """The mean log-probability of rows."""
    import numpy as np

    from pgmbm.infer.likelihood import mean_of
    from pgmbm.io.data_file import write_table
    from pgmbm.io.datasets import DATASETS
    from pgmbm.ir.data import observed_rows
    from pgmbm.spec.data_schema import Source
    from pgmbm.spec.sources import load_source

    one_of("way to binarize", binarize, (None, "sample", "threshold"))
    program = loaded.program(how)
    is_named = data in DATASETS and not Path(data).is_file()
    origin = {"dataset": data, "split": split} if is_named else {"path": data, "key": split}
    source = load_source(Source.model_validate({**origin, "binarize": binarize}), "test")
    try:
        table = source.fixed(np.random.default_rng(loaded.seed))
        rows = observed_rows(program.model.units, table, missing=True)
    except InvalidValueError as error:
        raise InvalidValueError(f"{data}: {error}") from None
    each = program.log_prob(rows, **how.keywords(loaded))
    if out is not None:
        write_table(out, np.column_stack([each.value, each.stderr]), ["log_prob", "stderr"])
    found = mean_of(each)
    counts = {"n_rows": len(rows), "n_missing": int(np.isnan(rows).sum())}
    text = f"log-likelihood {with_error(found)}, over {len(rows):,} rows"
    if counts["n_missing"]:
        text += f"; missing values summed out: {counts['n_missing']:,}"
    return Answer({"log_likelihood": found.value, **counts, **described(found)}, text)


@command("sample")
def sample(
    loaded: Loaded,
    given: Given,
    how: How,
    count: Annotated[int, Option("-n", "--n", help="How many rows.")] = 10,
    hidden: Annotated[bool, Option("--hidden", help="Give the hidden units too.")] = False,
    out: Annotated[Path | None, Option(help="A .csv, .tsv, .npy or .npz file.")] = None,
) -> Answer:
    """Draw rows from the model, as CSV."""
    from pgmbm.io.data_file import write_table

    program = loaded.program(how)
    model = program.model
    rows = program.sample(count, given.values(model), hidden=hidden, **how.keywords(loaded))
    labels, text = model.labels if hidden else model.observed_labels, io.StringIO()
    write_table(out or text, rows, labels)
    if out is None:
        return Answer({"labels": labels, "samples": rows}, text.getvalue())
    tell(f"wrote {len(rows):,} rows to {out}")
    return Answer({"labels": labels, "n_rows": len(rows), "out": str(out)}, "")
