"""The settings of the whole process that make mmcap faster. Only `configure` changes them."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

import jax
from platformdirs import user_cache_path

from mmcap.distributed import hosts
from mmcap.io.errors import MmcapError

# glibc's mallopt parameters
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_TUNING = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_ARENA_MAX"}  # a user's own
_COMPILED = "/jax/core/compile/backend_compile_duration"  # the event includes loading from a cache
_LARGE_PROGRAM = 0.05  # seconds
_CACHE_LIMIT = 1 << 30  # bytes, of mmcap's own folder


def _only_cpu() -> bool:
    """Whether JAX will run on the CPU. Asking JAX itself would start its threads."""
    accelerated = entry_points(group="jax_plugins") or find_spec("libtpu")
    return jax.config.values["jax_platforms"] == "cpu" or not accelerated


@cache
def _keep_freed_memory() -> None:
    """XLA allocates its scratch memory at every step, and glibc would return it to the kernel.

    Faulting the pages in again costs a fifth of the step. Only the main arena can keep blocks this
    large, so this has to happen before XLA starts its threads.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or os.environ.keys() & _TUNING
    if not tuned and _only_cpu() and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)

        # A new program settles within the freed blocks, which are then too small to be used again.
        def trim_after_compiling(event: str, duration_secs: float, **_: str | int) -> None:
            if event == _COMPILED and duration_secs > _LARGE_PROGRAM:
                libc.malloc_trim(0)

        jax.monitoring.register_event_duration_secs_listener(trim_after_compiling)


@contextmanager
def starting_devices() -> Iterator[None]:
    """Explain why JAX cannot start the platform that it was told to use."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        asked = jax.config.values["jax_platforms"]
        # JAX passes over CUDA if it sees no card, and then asserts that some platform is left.
        no_card = isinstance(error, AssertionError) and asked in ("cuda", "gpu") and not str(error)
        if not (no_card or str(error).startswith("Unable to initialize backend")):
            raise
        cause = "no NVIDIA GPU is visible" if no_card else " ".join(str(error).split())[:200]
        raise MmcapError(
            f"JAX cannot start with JAX_PLATFORMS={asked or ''}: {cause}. Check the driver and "
            "mmcap's extra `cuda` or `tpu`, or set JAX_PLATFORMS=cpu."
        ) from error


def cached_programs(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob("*-cache"):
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
    """Keep the most recently used programs that fit in the limit. An empty file is damaged.

    JAX's own limit would lock the folder for every read, and read all of it for every write.
    """
    total = 0
    for path, status in sorted(cached_programs(folder).items(), key=lambda x: -x[1].st_atime):
        total += status.st_size
        if total > _CACHE_LIMIT or not status.st_size:
            path.unlink(missing_ok=True)


def _set_default(name: str, jax_default: object, value: object) -> None:
    """Change a setting of JAX, unless the user has set it in the environment or in code."""
    if name.upper() not in os.environ and jax.config.values[name] == jax_default:
        jax.config.update(name, value)


@cache
def _turn_on_compilation_cache() -> None:
    """Use the folder that the user has given JAX, or else mmcap's own if there is one host.

    Only process 0 writes to the cache. If it alone found a program there, the other hosts would
    wait for its share of the autotuning, so several hosts need a folder that they share.
    """
    own = user_cache_path("mmcap") / "xla"
    several_hosts = os.environ.get("MMCAP_COORDINATOR") or jax.distributed.is_initialized()
    if not several_hosts and jax.config.values["jax_compilation_cache_dir"] is None:
        if is_writable(own) and jax.config.values["jax_compilation_cache_max_size"] == -1:
            _trim(own)
        if os.access(own, os.X_OK):
            jax.config.update("jax_compilation_cache_dir", str(own))
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return
    # No program takes forever to compile, so a read-only cache is only read.
    seconds = 0.0 if "://" in folder or is_writable(Path(folder)) else math.inf
    _set_default("jax_persistent_cache_min_compile_time_secs", 1.0, seconds)
    # XLA's cache of autotuning results ends the process if it cannot read or write a file.
    autotuning = "xla_gpu_per_fusion_autotune_cache_dir"
    _set_default("jax_persistent_cache_enable_xla_caches", autotuning, "none")


def configure() -> None:
    """Set up the process for speed, as the command line does. Call it before any other JAX work.

    It turns on JAX's compilation cache, tells glibc to keep freed memory if JAX runs on a CPU,
    and joins the hosts that `MMCAP_COORDINATOR` names. If `JAX_PLATFORMS` names an accelerator,
    it initialises that backend, so call any `jax.distributed.initialize` before it. It keeps
    any setting that you have made, and calling it again does no harm.

    >>> import jax
    >>> configure()
    >>> jax.config.jax_compilation_cache_dir is not None
    True
    """
    _keep_freed_memory()
    _turn_on_compilation_cache()
    with starting_devices():
        hosts.connect()
        if jax.config.values["jax_platforms"] not in (None, "", "cpu"):
            jax.devices()
