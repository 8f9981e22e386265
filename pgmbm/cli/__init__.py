"""The command line. Commands import what they need when they run, so that --help is quick."""

from pgmbm.cli import fitting, interactions, learning, queries, rewriting, rows, sweeping
from pgmbm.cli.command import app

__all__ = [
    "app",
    "fitting",
    "interactions",
    "learning",
    "main",
    "queries",
    "rewriting",
    "rows",
    "sweeping",
]


def main() -> None:
    app(prog_name="pgmbm")
