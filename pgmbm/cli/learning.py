"""Commands about specs and data: run, score and schema."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import How, Loaded, Machine, Parameters, assignments, symbol_values
from pgmbm.cli.printing import described, metric_lines, with_error
from pgmbm.ir.errors import InvalidValueError, one_of


@command("run")
def run(
    spec: Annotated[Path, Argument(help="A YAML, TOML or JSON spec.")],
    machine: Machine,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="As in train.epochs=5. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(help="By default, runs/ and the spec's name.")] = None,
    param: Parameters = None,
) -> Answer:
    """Build, train and evaluate a spec, and write the model, its metrics and the resolved spec."""
    from pgmbm.spec.document import parse_yaml
    from pgmbm.spec.run import run

    overrides = {key: parse_yaml(text) for key, text in assignments("--set", settings).items()}
    overrides |= {key: value for key, value in vars(machine).items() if value is not None}
    overrides |= {f"parameters.{name}": value for name, value in symbol_values(param).items()}
    folder = out or Path("runs") / spec.stem
    result = run(spec, overrides=overrides, out=folder, progress=True)
    tell(f"wrote {folder}")
    return Answer(result.metrics | {"out": str(folder)}, metric_lines(result.metrics))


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


@command("schema")
def schema() -> Answer:
    """Print the JSON Schema of specs."""
    from pgmbm.io.strict_json import to_json
    from pgmbm.spec.schema import json_schema

    found = json_schema()
    return Answer(found, to_json(found, indent=2))
