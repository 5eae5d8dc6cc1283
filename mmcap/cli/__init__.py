"""The `mmcap` program. Commands parse, call the public function of the same name, and print."""

import gc
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from mmcap.base.errors import MmcapError
from mmcap.base.version import __version__
from mmcap.cli import (
    ablate,
    caption,
    demo,
    evaluate,
    export,
    extract,
    generate,
    inspect,
    logprob,
    prepare,
    report,
    score,
    to_tfds,
    train,
    translate,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (
    *(demo, caption, translate, extract, prepare, inspect, train, generate, evaluate),
    *(score, logprob, ablate, report, export, to_tfds),
):
    app.command(module.__name__.rpartition(".")[2].replace("_", "-"))(module.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mmcap {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train, decode and score image-description models in JAX."""


def _report_unraisable(report: "sys.UnraisableHookArgs") -> None:
    """When one array of a checkpoint fails, Orbax closes its event loop on all the others."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def main() -> None:
    sys.unraisablehook = _report_unraisable
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="mmcap")
    except (MmcapError, OSError) as error:
        sys.exit(f"error: {error}")
