"""The `mmcap` program. Commands parse, call the public function of the same name, and print."""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from typing import Annotated, Any

import typer

import mmcap
from mmcap.base.errors import MmcapError
from mmcap.base.version import __version__
from mmcap.cli import (
    ablate,
    average,
    caption,
    compare,
    demo,
    evaluate,
    export,
    extract,
    generate,
    inspect,
    logprob,
    pack,
    prepare,
    report,
    score,
    to_tfds,
    train,
    translate,
)
from mmcap.cli.plugins import import_plugin

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# The other commands never run JAX, and so need not wait for it to load.
_USE_JAX = (
    demo,
    caption,
    translate,
    extract,
    train,
    generate,
    evaluate,
    logprob,
    ablate,
    report,
    export,
)


def _configured(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        mmcap.configure()
        command(**arguments)

    return run


for module in (
    *(demo, caption, translate, extract, prepare, inspect, train, generate, evaluate),
    *(score, logprob, ablate, compare, report, average, pack, export, to_tfds),
):
    name = module.__name__.rpartition(".")[2].replace("_", "-")
    app.command(name)(_configured(module.command) if module in _USE_JAX else module.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mmcap {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_MODULE",
            help="Import this first, for the models or metrics that it registers. May be repeated.",
        ),
    ] = None,
) -> None:
    """Train, decode and score image-description models in JAX."""
    for name in plugin or ():
        import_plugin(name)


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="mmcap")
    except (MmcapError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        # JAX has one class for all errors of its runtime, and starts the message with a status.
        if isinstance(error, RuntimeError) and not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        cause = str(error).partition("\n")[0][:120]
        sys.exit(f"error: out of memory ({cause}). Lower the batch size, the beam or model.hidden.")
