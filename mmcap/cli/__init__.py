"""The `mmcap` program. Commands parse, call the public function of the same name, and print."""

import gc
import os
import platform
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import mmcap
from mmcap.cli.data import prepare, score, to_tfds
from mmcap.cli.describe import caption, embed, extract, match, translate
from mmcap.cli.experiments import ablate, compare, demo, doctor, report, train
from mmcap.cli.runs import (
    average,
    evaluate,
    export,
    generate,
    inspect,
    logprob,
    merge,
    pack,
    remember,
)
from mmcap.io import urls
from mmcap.io.errors import MmcapError
from mmcap.version import __version__


def _without_types_on_flags(parameters: list[Any]) -> list[Any]:
    """Typer's help shows `<bool>` beside an on/off flag, as if the flag took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_flags(super().get_params(ctx))


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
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


for command in (
    *(demo, caption, translate, extract, prepare, embed, inspect, train, generate, evaluate),
    *(score, match, logprob, ablate, compare, report),
    *(average, remember, pack, merge, export, to_tfds, doctor),
):
    name = command.__name__.replace("_", "-")
    app.command(name, cls=_Command)(_wrapped(command, command in _USE_JAX))


def _is_module(name: str) -> bool:
    try:
        return all(part.isidentifier() for part in name.split(".")) and find_spec(name) is not None
    except ModuleNotFoundError:  # its package is missing
        return False


def _import_plugin(name: str) -> None:
    """An error in the plugin's own code keeps its traceback, which its author needs."""
    path = Path(name)
    spec = spec_from_file_location(f"mmcap_plugin_{path.stem}", path) if path.is_file() else None
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    elif _is_module(name):
        import_module(name)
    else:
        raise MmcapError(
            f"--plugin {name} is neither a .py file nor a module that can be imported."
        )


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
        _import_plugin(name)


def _reserve_stdout() -> None:
    """Send what native code prints to stderr. Gloo, which connects CPUs, greets on stdout."""
    own = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = os.fdopen(own, "w", buffering=1)


def _run() -> None:
    try:
        app(prog_name="mmcap")
    except (MmcapError, OSError) as error:
        sys.exit(f"error: {urls.named(error)}")
    except (MemoryError, RuntimeError) as error:
        # JAX has one class for all errors of its runtime, and starts the message with a status.
        if isinstance(error, RuntimeError) and not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        cause = str(error).partition("\n")[0][:120]
        sys.exit(f"error: out of memory ({cause}). Lower the batch size, the beam or model.hidden.")


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    several_hosts = bool(os.environ.get("MMCAP_COORDINATOR"))
    if several_hosts:
        _reserve_stdout()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        _run()
    except SystemExit as stop:
        if not (several_hosts and stop.code):
            raise
        # A usual exit would wait for the other hosts, and its heartbeat would keep them waiting.
        sys.stdout.flush()
        if isinstance(stop.code, str):
            print(f"{stop.code} (reported by {platform.node()})", file=sys.stderr)
        os._exit(stop.code if isinstance(stop.code, int) else 1)
