"""Progress and warnings. They go to stderr, so that stdout holds only results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mmcap.io import urls

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def silence() -> None:
    _console.quiet = True


@contextmanager
def muted() -> Iterator[None]:
    """Hide the messages of work that will be done again, so that they appear only once."""
    before, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = before


@contextmanager
def quiet_logger(name: str) -> Iterator[None]:
    """Silence another library's logger during a block, and leave logging as it was afterwards."""
    logger, placeholder = logging.getLogger(name), logging.NullHandler()
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    logging.root.addHandler(placeholder)  # absl configures the root logger if it has no handler
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        logger.setLevel(level)


def note(message: str) -> None:
    _console.print(urls.named(message))


def warn(message: str) -> None:
    _console.print(f"warning: {urls.named(message)}", style="yellow")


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
