"""The settings of the whole process that make mmcap faster. Only `configure` changes them."""

import ctypes
import platform
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

import jax
from platformdirs import user_cache_path

from mmcap.base import hosts

# glibc's mallopt parameters
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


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


def configure() -> None:
    """Set up the process for speed, as the command line does. Call it before any other JAX work.

    It turns on JAX's compilation cache, tells glibc to keep freed memory if JAX runs on a CPU,
    and joins the hosts that `MMCAP_COORDINATOR` names. Calling it again does no harm.

    >>> import jax
    >>> configure()
    >>> jax.config.jax_compilation_cache_dir is not None
    True
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("mmcap") / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    _keep_freed_memory()
    hosts.connect()
