"""What the terminal shows: progress and notes on standard error, results on standard output."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Table as Grid
from rich.text import Text

from varkit.formatting import duration
from varkit.progress import Progress, log
from varkit.tables import Table

LOG_SECONDS = 15
"""Between lines of progress where standard error is a file, as in a batch job."""


def say(text: str = "") -> None:
    print(text, flush=True)


def show_tables(tables: Iterable[Table]) -> None:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 200
    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            grid.add_column(Text(name), overflow="fold")
        for row in table.rows:
            grid.add_row(*map(Text, row))
        console.print(Text(f"\n{table.title}", "bold"), grid)


def show_paths(paths: Iterable[Path]) -> None:
    say("\nWrote " + "\n      ".join(map(str, paths)))


class _Notes(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(Text(record.getMessage()), soft_wrap=True)


@contextmanager
def reporting() -> Iterator[Progress]:
    """Show varkit's notes, and the progress of each task with the time that it has left."""
    console = Console(stderr=True, highlight=False)
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bars = Bars(*columns, console=console, transient=True, speed_estimate_period=3600)
    tasks: dict[str, TaskID] = {}
    logged = monotonic()

    def progress(name: str, done: float, total: float) -> None:
        nonlocal logged
        if name not in tasks:
            tasks[name] = bars.add_task(name, total=total, completed=int(done))
        bars.update(tasks[name], completed=done, total=total)
        task = next(task for task in bars.tasks if task.id == tasks[name])
        if done >= total:
            bars.remove_task(tasks.pop(name))
        elif not console.is_terminal and monotonic() - logged > LOG_SECONDS and task.time_remaining:
            console.print(f"{name}: {done / total:.0%}, about {duration(task.time_remaining)} left")
            logged = monotonic()

    level, handler = log.level, _Notes(console)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        if console.is_terminal:
            bars.start()
        yield progress
    finally:
        if console.is_terminal:
            bars.stop()
        log.removeHandler(handler)
        log.setLevel(level)
