"""The settings of the whole process that make mmcap faster. Only `configure` changes them."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

import jax

from mmcap.base import compile_cache
from mmcap.base.errors import MmcapError

# glibc's mallopt parameters
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_COMPILED = "/jax/core/compile/backend_compile_duration"  # the event includes loading from a cache
_LARGE_PROGRAM = 0.05  # seconds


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
    if _only_cpu() and platform.libc_ver()[0] == "glibc":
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


@cache
def _set_up(several_hosts: bool) -> None:
    compile_cache.turn_on()
    if several_hosts:
        compile_cache.connect_hosts()


def configure() -> None:
    """Set up the process for speed, as the command line does. Call it before any other JAX work.

    It turns on JAX's compilation cache, tells glibc to keep freed memory if JAX runs on a CPU,
    and joins the hosts that `MMCAP_COORDINATOR` names. If `JAX_PLATFORMS` names an accelerator,
    it initialises that backend, so call any `jax.distributed.initialize` before it. Calling
    `configure` again does no harm.

    >>> import jax
    >>> configure()
    >>> jax.config.jax_compilation_cache_dir is not None
    True
    """
    _keep_freed_memory()
    with starting_devices():
        _set_up(bool(os.environ.get("MMCAP_COORDINATOR")) or jax.distributed.is_initialized())
        if jax.config.values["jax_platforms"] not in (None, "", "cpu"):
            jax.devices()
