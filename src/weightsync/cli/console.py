"""What a person sees on standard error: notes and progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from weightsync.store import Progress

# Paths and engines' messages are text, never markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    _console.print(f"warning: {message}")


def error(message: str) -> None:
    _console.print(f"error: {message}")


@contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """Shows nothing unless standard error is a terminal."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=_console,
        transient=True,
        disable=not _console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
