"""The `mmcap` program. Commands parse, call the public function of the same name, and print."""

import gc
import os
import sys
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import mmcap
from mmcap.base import urls, watch
from mmcap.base.errors import MmcapError
from mmcap.base.version import __version__
from mmcap.cli import (
    ablate,
    average,
    caption,
    compare,
    demo,
    doctor,
    embed,
    evaluate,
    export,
    extract,
    generate,
    inspect,
    logprob,
    match,
    pack,
    prepare,
    remember,
    report,
    score,
    to_tfds,
    train,
    translate,
)
from mmcap.cli.plugins import import_plugin

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# The other commands compute nothing with JAX, and so need not wait for it to load.
_USE_JAX = (
    demo,
    caption,
    translate,
    extract,
    embed,
    match,
    train,
    generate,
    evaluate,
    logprob,
    ablate,
    report,
    export,
    doctor,
)


def _as_typed(value: Any) -> Any:
    """Typer reads gs://bucket as the path gs:/bucket. A command should print what was typed."""
    return urls.spelled(value) if isinstance(value, Path) and urls.is_url(value) else value


def _keep_off_accelerators() -> None:
    """Reading a checkpoint starts JAX, which would take the accelerator from a training process."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if "jax" in sys.modules:  # a plug-in has imported it
        sys.modules["jax"].config.update("jax_platforms", "cpu")


def _wrapped(command: Callable[..., None], uses_jax: bool) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        if uses_jax:
            mmcap.configure()
        else:
            _keep_off_accelerators()
        command(**{name: _as_typed(value) for name, value in arguments.items()})

    return run


for module in (
    *(demo, caption, translate, extract, prepare, embed, inspect, train, generate, evaluate),
    *(score, match, logprob, ablate, compare, report),
    *(average, remember, pack, export, to_tfds, doctor),
):
    name = module.__name__.rpartition(".")[2].replace("_", "-")
    app.command(name)(_wrapped(module.command, module in _USE_JAX))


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


def _exit(message: str, error: BaseException) -> NoReturn:
    message = urls.named(message)
    watch.end_all_hosts(message, error)
    sys.exit(f"error: {message}")


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="mmcap")
    except (MmcapError, OSError) as error:
        _exit(str(error), error)
    except (MemoryError, RuntimeError) as error:
        # JAX has one class for all errors of its runtime, and starts the message with a status.
        if isinstance(error, RuntimeError) and not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        cause = str(error).partition("\n")[0][:120]
        _exit(f"out of memory ({cause}). Lower the batch size, the beam or model.hidden.", error)
