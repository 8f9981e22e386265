"""The sweep command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pgmbm.cli.command import Answer, command, tell
from pgmbm.cli.options import Machine, Parameters, Scheduler, assignments, spec_overrides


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
    from pgmbm.spec.document import parse_yaml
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
