"""`doctor`: describing an installation, and checking its arithmetic against NumPy in float64."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mmcap.config.keys import TrainConfig
from mmcap.data.batches import Arrays
from mmcap.decoding import DecodeOptions, SpecialTokens, decode
from mmcap.distributed import devices, hosts
from mmcap.distributed.process import cached_programs, is_writable, starting_devices
from mmcap.io.validation import checked
from mmcap.metrics.java import find_java, run_java
from mmcap.metrics.registry import MetricError
from mmcap.models.base import Params, initial_params
from mmcap.models.elliott import Elliott
from mmcap.training.step import Settings, make_optimizer, make_step, placed
from mmcap.version import __version__

_WORDS, _HIDDEN, _FEATURES, _STEPS = 200, 64, 32, 4
# Rounding to TF32 gives errors of about 1e-3, and rounding to bfloat16 about 1e-2.
_SPECIAL = SpecialTokens()
_TOLERANCES = {"float32": 3e-5, "bfloat16": 5e-2}


class Check(NamedTuple):
    name: str
    error: float  # relative
    tolerance: float


def _losses(params: Params, image: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each caption's -log p under Elliott et al.'s model, written from its equations."""
    params, rows = jax.tree.map(np.float64, params), np.arange(len(targets))
    lstm, (h, c) = params["layers_0"], params["initial_state"][0]
    x, total = params["embedding"][_SPECIAL.bos] + image @ params["project_image"]["kernel"], 0.0
    for target in targets.T:
        gates = x @ lstm["input_kernel"] + h @ lstm["state_kernel"] + lstm["bias"]
        i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4, axis=1)
        c = f * c + i * np.tanh(np.split(gates, 4, axis=1)[2])
        h = o * np.tanh(c)
        logits = h @ params["output_kernel"].T + params["output_bias"]
        total += (np.logaddexp.reduce(logits, axis=1) - logits[rows, target]) * (
            target != _SPECIAL.pad
        )
        x = params["embedding"][target]
    return np.asarray(total)


def _normal(like: Params, spread: float, random: np.random.Generator) -> Params:
    return jax.tree.map(lambda x: random.normal(0, spread, x.shape).astype(np.float32), like)


def _relative(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected))


def _own_rows(batch: Arrays) -> Arrays:
    return {name: hosts.own_share(x) for name, x in batch.items()}


def _training(model: Elliott, params: Params, batch: Arrays) -> Iterator[Check]:
    """One step of SGD gives the gradient, which is held to finite differences."""

    def loss(step: float, direction: Params) -> float:
        moved = jax.tree.map(lambda p, d: np.float64(p) + step * np.float64(d), params, direction)
        return _losses(moved, batch["image"], batch["targets"]).sum()

    random = np.random.default_rng(1)
    directions = [_normal(params, 1, random) for _ in range(8)]
    slopes = [(loss(1e-6, one) - loss(-1e-6, one)) / 2e-6 for one in directions]
    for precision, tolerance in _TOLERANCES.items():
        config = TrainConfig(batch_size=1, optimizer="sgd", precision=precision)  # type: ignore[arg-type]
        state = placed(params, make_optimizer(config).init(params), 0)
        settings = Settings(np.uint32(0), np.float32(1))
        state = jax.device_get(make_step(model, config)(state, settings, _own_rows(batch)))
        gradient = jax.tree.map(lambda a, b: np.float64(a) - b, params, state.params)
        found = [sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, one))) for one in directions]
        yield Check(f"loss in {precision}", _relative(state.loss, loss(0, params)), tolerance)
        yield Check(f"gradient in {precision}", _relative(found, slopes), tolerance)


def _search(model: Elliott, params: Params, batch: Arrays) -> Check:
    """A beam search's scores must be the log-probabilities of its captions."""
    search = partial(decode, model, options=DecodeOptions(beam=3, max_length=_STEPS))
    found = devices.map_rows(search)(params, _own_rows(batch))
    expected = -_losses(params, batch["image"], found.tokens[:, 0])
    return Check("beam search", _relative(found.scores[:, 0], expected), _TOLERANCES["float32"])


def check_numerics() -> list[Check]:
    """Run the real training step and search on all devices."""
    model, random = Elliott(_WORDS, hidden=_HIDDEN, dropout=0.0), np.random.default_rng(0)
    shapes = jax.eval_shape(partial(initial_params, model, {"image": _FEATURES}), jax.random.key(0))
    params, rows = _normal(shapes, 0.3, random), devices.padded_rows(32)
    targets = random.integers(4, _WORDS, (rows, _STEPS), np.int32)
    batch = {
        "image": random.standard_normal((rows, _FEATURES), np.float32),
        "tokens": np.insert(targets[:, :-1], 0, _SPECIAL.bos, axis=1),
        "targets": targets,
        "weights": np.ones(targets.shape, np.float32),
    }
    return [*_training(model, params, batch), _search(model, params, batch)]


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
    name = jax.config.values["jax_compilation_cache_dir"]
    if not name or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if "://" in name:
        return {"folder": name, "programs": None, "bytes": None}
    if not is_writable(folder := Path(name)):
        warnings.append(
            f"{folder} cannot be written, so new programs are compiled at every run. "
            "Set JAX_COMPILATION_CACHE_DIR to another folder."
        )
    sizes = [status.st_size for status in cached_programs(folder).values()]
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
