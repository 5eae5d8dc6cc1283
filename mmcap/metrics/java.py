"""Running the scorers that are written in Java."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from mmcap.metrics.registry import MetricError

# METEOR cannot parse its own decimal points in a German locale.
_PORTABLE = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]


def packaged(path: str) -> Path:
    """A file that pycocoevalcap ships."""
    spec = find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise MetricError("pycocoevalcap is missing. Install it with pip.")
    return Path(next(iter(spec.submodule_search_locations)), path)


def find_java(metric: str, variable: str = "MMCAP_JAVA") -> str:
    """The program that the environment variable names, or else `java` on the PATH."""
    name = os.environ.get(variable, "java")
    if (program := shutil.which(name)) is None:
        raise MetricError(
            f"{metric} needs Java, and {name!r} was not found. "
            f"Install a Java runtime, or set {variable} to its program."
        )
    return program


def run_java(
    java: str, arguments: Sequence[object], text: str = ""
) -> subprocess.CompletedProcess[str]:
    command = [java, *_PORTABLE, *map(str, arguments)]
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise MetricError(f"cannot start {java}: {error}") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())[:400]
        raise MetricError(f"Java exited with status {done.returncode}: {said}")
    return done
