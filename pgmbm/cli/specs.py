"""Commands about specs: run, schema, init and sweep."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, metric_lines, tell, write_text
from pgmbm.cli.options import (
    Machine,
    Overwrite,
    Parameters,
    Resume,
    Scheduler,
    assignments,
    spec_overrides,
)
from pgmbm.ir.errors import FileError, InvalidValueError


@command("run")
def run(
    spec: Annotated[Path, Argument(help="A YAML, TOML or JSON spec.")],
    machine: Machine,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="As in train.epochs=5. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(help="By default, runs/ and the spec's name.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    param: Parameters = None,
    scheduler: Scheduler = None,
) -> Answer:
    """Build, train and evaluate a spec, and write the model, its metrics and the resolved spec."""
    from pgmbm.infer.cluster import connected
    from pgmbm.spec.run import run

    overrides = spec_overrides(settings, machine, param)
    folder = out or Path("runs") / spec.stem
    with connected(scheduler) as client:
        result = run(
            spec,
            overrides=overrides,
            out=folder,
            resume=resume,
            overwrite=overwrite,
            executor=client,
            progress=True,
        )
    tell(f"wrote {folder}")
    return Answer(result.metrics | {"out": str(folder)}, metric_lines(result.metrics))


@command("schema")
def schema() -> Answer:
    """Print the JSON Schema of specs."""
    from pgmbm.io.documents import to_json
    from pgmbm.spec.schema import json_schema

    found = json_schema()
    return Answer(found, to_json(found, indent=2))


@command("init")
def init(
    path: Annotated[Path, Argument(help="A .yaml file, or a folder for spec.yaml.")] = Path(),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
) -> Answer:
    """Write a starter spec, which runs anywhere and needs no download."""
    from importlib.resources import files

    if path.is_dir() or not path.suffix:
        path /= "spec.yaml"
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InvalidValueError(f"the starter spec is YAML, so name it {path.with_suffix('.yaml')}")
    if path.exists() and not overwrite:
        raise FileError(f"{path} exists; name another file, or give --overwrite")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    write_text(path, files("pgmbm.spec").joinpath("starter.yaml").read_text("utf-8"))
    return Answer({"out": str(path)}, f"wrote {path}; next: pgmbm run {path}")


@command("sweep")
def sweep(
    spec: Annotated[Path, Argument(help="A spec with a sweep section.")],
    machine: Machine,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="For every cell, or under sweep. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="AXIS=VALUE", help="Run only these cells; VALUE may be a [list]."),
    ] = None,
    out: Annotated[Path | None, Option(help="By default, runs/ and the spec's name.")] = None,
    replace_stale: Annotated[
        bool, Option("--replace-stale", help="Run again the cells whose spec or data changed.")
    ] = False,
    param: Parameters = None,
    scheduler: Scheduler = None,
) -> Answer:
    """Run a spec over its grid, seeds and folds, and write one table and its figures."""
    from pgmbm.infer.cluster import connected
    from pgmbm.spec.parse import parse_yaml
    from pgmbm.spec.sweeps.run import sweep

    overrides = spec_overrides(settings, machine, param)
    chosen: dict[str, list[Any]] = {}
    for entry in only or ():
        ((axis, text),) = assignments("--only", [entry]).items()
        value = parse_yaml(text)
        chosen.setdefault(axis, []).extend(value if isinstance(value, list) else [value])
    folder = out or Path("runs") / spec.stem
    with connected(scheduler) as client:
        result = sweep(
            spec,
            overrides=overrides,
            out=folder,
            only=chosen,
            replace_stale=replace_stale,
            executor=client,
            progress=True,
        )
    tell(f"wrote {folder}")
    content = {"rows": result.rows, "cells": result.cells, "n_failed": result.n_failed}
    files = {"figures": list(map(str, result.figures)), "out": str(folder)}
    return Answer(content | files, result.markdown, status=int(result.n_failed > 0))
