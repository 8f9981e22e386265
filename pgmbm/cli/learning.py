"""Commands about specs: run and schema."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Machine, Parameters, spec_overrides
from pgmbm.cli.printing import metric_lines


@command("run")
def run(
    spec: Annotated[Path, Argument(help="A YAML, TOML or JSON spec.")],
    machine: Machine,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="As in train.epochs=5. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(help="By default, runs/ and the spec's name.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")] = False,
    param: Parameters = None,
) -> Answer:
    """Build, train and evaluate a spec, and write the model, its metrics and the resolved spec."""
    from pgmbm.spec.run import run

    overrides = spec_overrides(settings, machine, param)
    folder = out or Path("runs") / spec.stem
    result = run(spec, overrides=overrides, out=folder, resume=resume, progress=True)
    tell(f"wrote {folder}")
    return Answer(result.metrics | {"out": str(folder)}, metric_lines(result.metrics))


@command("schema")
def schema() -> Answer:
    """Print the JSON Schema of specs."""
    from pgmbm.io.strict_json import to_json
    from pgmbm.spec.schema import json_schema

    found = json_schema()
    return Answer(found, to_json(found, indent=2))
