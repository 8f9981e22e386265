"""The progress bar, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pgmbm.ir.errors import one_of


@contextmanager
def progress_bar(total_rows: int, show: bool | None) -> Iterator[Callable[[int, str], None]]:
    """Gives report(rows done, text). By default the bar shows only on a terminal."""
    one_of("value of progress", show, (None, False, True))
    if not (sys.stderr is not None and sys.stderr.isatty() if show is None else show):
        yield lambda done, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[rate]:,.0f} rows/s"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=total_rows, rate=0)

        def report(done: int, text: str) -> None:
            bar.update(task, completed=done, description=text, rate=bar.tasks[0].speed or 0)

        yield report
