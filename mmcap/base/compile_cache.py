"""JAX's cache of compiled programs, made safe for damaged files, read-only homes and clusters."""

import math
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from platformdirs import user_cache_path

from mmcap.base import hosts
from mmcap.base.console import note

LIMIT = 1 << 30  # bytes, of mmcap's own folder
_SUFFIX = "-cache"  # JAX names an entry by its key and this


def local_folder() -> Path | None:
    """The cache's folder, unless the cache is off or at a URL."""
    name = jax.config.values["jax_compilation_cache_dir"]
    if name and "://" not in name and jax.config.values["jax_enable_compilation_cache"]:
        return Path(name)
    return None


def entries(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):  # another process may have removed it
            found[path] = path.stat()
    return found


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def _trim(folder: Path) -> None:
    """Keep the most recently used entries that fit in the limit.

    JAX's own limit would lock the folder for every read, and read all of it for every write.
    """
    total = 0
    for path, status in sorted(entries(folder).items(), key=lambda entry: -entry[1].st_atime):
        total += status.st_size
        if total > LIMIT:
            path.unlink(missing_ok=True)


def _healing(read: Callable[..., Any]) -> Callable[..., Any]:
    """Delete an entry that cannot be read. JAX would warn at every run, and never replace it."""

    @wraps(read)
    def read_or_delete(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(cache_key, *arguments, **options)
        except Exception:  # the decompressor and XLA raise several kinds
            if (folder := local_folder()) is None:
                raise
            with suppress(OSError):
                (folder / f"{cache_key}{_SUFFIX}").unlink()
            return None, None

    return read_or_delete


def _is_shared(folder: Path | None) -> bool:
    """Whether every host sees a file that host 0 puts in its folder."""
    marker = (folder or Path()) / f"probe-{hosts.largest(secrets.randbelow(2**31))}"
    writes = folder is not None and jax.process_index() == 0
    if writes:
        with suppress(OSError):
            marker.touch()
    hosts.largest(0)  # the others wait for the file
    shared = not hosts.largest(folder is None or not marker.exists())
    if writes:
        with suppress(OSError):
            marker.unlink()
    return shared


def _switch(on: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", on)
    reset_cache()  # JAX remembers whether the cache was on at its first compilation


def turn_on() -> None:
    """Use the folder that the user has given JAX, or else mmcap's own."""
    own = user_cache_path("mmcap") / "xla"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(own))
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA's cache of autotuning results ends the process if it cannot read or write a file.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    folder = local_folder()
    writable = folder is None or is_writable(folder)
    # No program takes forever to compile, so a read-only cache is only read.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0 if writable else math.inf)
    if folder == own and writable and jax.config.values["jax_compilation_cache_max_size"] == -1:
        _trim(own)
    read = getattr(jax_cache, "get_executable_and_time", None)  # it is not public
    if read is not None and not hasattr(read, "__wrapped__"):
        jax_cache.get_executable_and_time = _healing(read)


def connect_hosts() -> None:
    """Join the other hosts, and keep the cache only if all of them see the same one.

    Only host 0 writes to the cache. If it alone found a program there, the others would wait for
    its share of the autotuning, which on GPUs the hosts do together.
    """
    folder = local_folder()
    is_remote = "://" in jax.config.values["jax_compilation_cache_dir"]
    was_on = jax.config.values["jax_enable_compilation_cache"]
    _switch(False)
    hosts.connect()
    if _is_shared(folder) or is_remote:
        _switch(was_on)
    elif folder is not None:
        note(
            "the compilation cache is off, since the hosts cannot all use the same one. Set "
            "JAX_COMPILATION_CACHE_DIR to a folder that they share and that can be written."
        )
