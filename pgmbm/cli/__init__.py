"""The command line. Commands import what they need when they run, so that --help is quick."""

from pgmbm.cli import learning, queries, rewriting, rows
from pgmbm.cli.command import app

__all__ = ["app", "learning", "main", "queries", "rewriting", "rows"]


def main() -> None:
    app(prog_name="pgmbm")
