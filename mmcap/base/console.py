"""Progress and warnings. They go to stderr, so that stdout holds only results."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def silence() -> None:
    _console.quiet = True


@contextmanager
def muted() -> Iterator[None]:
    """For work that will be done again, and can speak then."""
    before, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = before


def note(message: str) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"warning: {message}", style="yellow")


def progress_bar() -> Progress:
    """A bar that shows only on a terminal. Its tasks carry a `rate` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[rate]}"),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        redirect_stdout=False,
        disable=not _console.is_terminal,
    )
