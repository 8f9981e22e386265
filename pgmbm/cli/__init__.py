"""The command line. Commands import what they need when they run, so that --help is quick."""

# Importing a module registers its commands, and --help lists them in this order.
from pgmbm.cli import fitting, specs, sweeping, scoring, rows, queries, describing, rewriting  # noqa: F401, I001
from pgmbm.cli.command import app as app


def main() -> None:
    app(prog_name="pgmbm")
