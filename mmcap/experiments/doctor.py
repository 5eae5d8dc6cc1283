"""Describing an installation, and checking that its devices compute correctly."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import jax

from mmcap.base import compile_cache, devices
from mmcap.base.arguments import checked
from mmcap.base.process import starting_devices
from mmcap.base.version import __version__
from mmcap.experiments.numerics import check_numerics
from mmcap.metrics.java import find_java, run_java
from mmcap.metrics.registry import MetricError

_PACKAGES = (
    *("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("flax", "optax", "orbax-checkpoint", "numpy", "tensorflow-cpu", "tensorflow"),
)
_ROOT = Path("/")
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # PCI's vendor and class


def _versions() -> dict[str, str]:
    found = {"mmcap": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _has_nvidia_card() -> bool:
    """The PCI bus shows a card even where no driver is installed."""
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY):
                return True
    return any(_ROOT.glob("dev/nvidia[0-9]*"))


def _java(warnings: list[str]) -> str | None:
    try:
        done = run_java(find_java("METEOR"), ["-version"])
    except MetricError as error:
        warnings.append(str(error))
        return None
    lines = (done.stderr + done.stdout).splitlines()
    return next((line for line in lines if "version" in line), "unknown version")


def _cache(warnings: list[str]) -> dict[str, Any] | None:
    if (folder := compile_cache.local_folder()) is None:
        name = jax.config.values["jax_compilation_cache_dir"]
        is_on = name and jax.config.values["jax_enable_compilation_cache"]
        return {"folder": name, "programs": None, "bytes": None} if is_on else None
    if not compile_cache.is_writable(folder):
        warnings.append(
            f"{folder} cannot be written, so new programs are compiled at every run. "
            "Set JAX_COMPILATION_CACHE_DIR to another folder."
        )
    sizes = [status.st_size for status in compile_cache.entries(folder).values()]
    return {"folder": str(folder), "programs": len(sizes), "bytes": sum(sizes)}


@checked
def doctor(*, numerics: bool = True) -> dict[str, Any]:
    """Describe the installation, and check the devices' arithmetic against the CPU's.

    Args:
        numerics: Whether to run a small model's training step and beam search on all devices,
            and to compare them with NumPy in float64. This takes a few seconds.

    Returns:
        A dict of the "versions", "devices", "hosts", "java", compilation "cache", "checks" and
        "warnings". Each check has a "name", an "error", a "tolerance" and whether it "passed".

    >>> facts = doctor(numerics=False)
    >>> facts["devices"][0]["platform"], "jax" in facts["versions"]
    ('cpu', True)
    """
    with starting_devices():
        found = [{"platform": one.platform, "kind": one.device_kind} for one in jax.devices()]
    warnings = []
    if devices.on_cpu() and _has_nvidia_card():
        advice = "Install mmcap's extra `cuda`, and check the driver with nvidia-smi."
        if jax.config.values["jax_platforms"] == "cpu":
            advice = "Unset JAX_PLATFORMS."
        warnings.append(f"this machine has an NVIDIA card, but JAX runs on the CPU. {advice}")
    checks = check_numerics() if numerics else []
    return {
        "versions": _versions(),
        "devices": found,
        "hosts": jax.process_count(),
        "java": _java(warnings),
        "cache": _cache(warnings),
        "checks": [one._asdict() | {"passed": one.error <= one.tolerance} for one in checks],
        "warnings": warnings,
    }
