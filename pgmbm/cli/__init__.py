"""The command line. Commands import what they need when they run, so that --help is quick."""

import io
import sys

# isort: off
# Importing a module registers its commands, and --help lists them in this order.
from pgmbm.cli import fitting, specs, rows, queries, models, families  # noqa: F401
from pgmbm.cli.command import app as app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's own may not spell every label
    app(prog_name="pgmbm")
