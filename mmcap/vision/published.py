"""What the published networks share: their files, and the layers that run their weights."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Float
from safetensors import SafetensorError, safe_open

from mmcap.data.store import is_hub_name
from mmcap.io.console import note, quiet_logger
from mmcap.io.errors import MmcapError
from mmcap.io.files import read_json
from mmcap.kernels import winograd
from mmcap.kernels.matmul import in_float32

Tensors = dict[str, np.ndarray]  # under PyTorch's names
Tree = dict[str, Any]  # Flax's parameters
Pixels = Float[Array, "batch height width 3"]
Map = Float[Array, "batch rows columns width"]
Features = tuple[Float[Array, "batch vector"], Map]  # the image's vector, and the last map

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_SHORT = {
    "dinov2": "facebook/dinov2-small",
    "resnet-50": "microsoft/resnet-50",
    "resnet-101": "microsoft/resnet-101",
    "siglip": "google/siglip-base-patch16-224",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "t5-base": "google-t5/t5-base",
    "t5-small": "google-t5/t5-small",
    "vgg16": "timm/vgg16.tv_in1k",
    "detr": "facebook/detr-resnet-50",
}
# The commits that mmcap was tested with and the shipped models need, and their weights' megabytes.
PINNED = {
    "facebook/dinov2-small": ("ed25f3a31f01632728cabb09d1542f84ab7b0056", 88),
    "facebook/detr-resnet-50": ("1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", 167),
    "google-t5/t5-base": ("a9723ea7f1b39c1eae772870f3b547bf6ef7e6c1", 892),
    "google-t5/t5-small": ("df1b051c49625cf57a3d0d8d3863ed4d13564fe4", 242),
    "google/siglip-base-patch16-224": ("7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", 813),
    "huggingfacetb/smolvlm-256m-instruct": ("d039ab0d4b9311b617e8ffec1d06c8464364aeb3", 513),
    "huggingfacetb/smolvlm-500m-instruct": ("753c1752602b5e739af7a7fa6947a635051897a3", 1015),
    "microsoft/resnet-50": ("34c2154c194f829b11125337b98c8f5f9965ff19", 102),
    "timm/vgg16.tv_in1k": ("b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", 553),
}


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    """A file's SHA-256. It is read again only if its size or its time of change is new."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Published:
    """A network on the Hugging Face hub or in a folder. Each file is fetched when it is needed.

    `name` is a folder, or a full or short name on the hub. `role` is the option that names it.
    """

    def __init__(self, name: str, role: str = "backbone", revision: str | None = None) -> None:
        name, self.role = _SHORT.get(name.lower(), name), role
        self.is_folder = Path(name).is_dir()
        if not (self.is_folder or is_hub_name(name)):
            raise MmcapError(
                f"{name} is neither a folder nor a name on the hub, such as facebook/dinov2-small. "
                f"Pass one with --{role}."
            )
        self.name = str(Path(name).resolve()) if self.is_folder else name
        self.revision = None if self.is_folder else revision or PINNED.get(name.lower(), [None])[0]
        self.config = read_json(path := self.file(_CONFIG))
        if not self.is_folder:  # the hub's cache names a folder after each commit
            self.revision = self.revision or path.parent.name
        if not isinstance(self.config, dict):
            raise MmcapError(f"{self.file(_CONFIG)} is no model's config. Copy it again.")
        self.kind = str(self.config.get("model_type") or self.config.get("architecture"))

    def file(self, file: str) -> Path:
        """What is cached is used as it is, without asking the hub for anything newer."""
        if self.is_folder:
            if not Path(self.name, file).is_file():
                raise MmcapError(f"{self.name} must hold {file}, as the hub has it.")
            return Path(self.name, file)
        from huggingface_hub import hf_hub_download, try_to_load_from_cache  # it sets up its logger

        name, revision = self.name, self.revision
        megabytes = PINNED.get(name.lower(), (None, None))[1]
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
        size = f" ({megabytes:,} MB, needed only once)" if megabytes and file == _WEIGHTS else ""
        note(f"downloading {file} of {name}{size}")
        try:
            with quiet_logger("huggingface_hub"):
                return Path(str(hf_hub_download(name, file, revision=revision)))
        except Exception as error:  # the hub's client raises its own kinds and its HTTP library's
            raise MmcapError(
                f"the model {name} is needed, and its {file} is neither cached nor downloadable "
                f"({type(error).__name__}). Copy the files of https://huggingface.co/{name} into a "
                f"folder, and pass that with --{self.role} FOLDER."
            ) from error

    @property
    def digest(self) -> str:
        path = self.file(_WEIGHTS)
        return _digest(path, path.stat().st_size, path.stat().st_ctime_ns)

    def tensors(self, prefix: str = "") -> Tensors:
        """Read the tensors whose names start with the prefix, and name them without it."""
        path = self.file(_WEIGHTS)
        try:
            with safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        except (SafetensorError, TypeError) as error:
            raise MmcapError(
                f"cannot read {path} ({error}). Delete it and fetch it again."
            ) from error

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a missing key, or shapes that do not match, as a fault in the network's files."""
        try:
            yield
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            raise MmcapError(
                f"the weights of {self.name} do not fit its config ({error!r:.100}). Fetch both "
                "again."
            ) from error


def under(tensors: Tensors, prefix: str) -> Tensors:
    """The tensors whose names start with this pattern and a dot, less that start."""
    matches = ((re.match(rf"(?:{prefix})\.(.*)", name), x) for name, x in tensors.items())
    return {match[1]: x.astype(np.float32, copy=False) for match, x in matches if match}


def dense(tensors: Tensors, name: str) -> Tree:
    """A linear layer or a convolution, whose kernel has a row for each (y, x, channel)."""
    weight = tensors[f"{name}.weight"]
    kernel = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
    return {"kernel": kernel, "bias": tensors.get(f"{name}.bias", np.zeros(len(weight), "f4"))}


def norm(tensors: Tensors, name: str) -> Tree:
    return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}


def scaled(layer: Tree, scale: np.ndarray, shift: np.ndarray | float = 0.0) -> Tree:
    """The layer with a following `* scale + shift` folded in."""
    return {"kernel": layer["kernel"] * scale, "bias": layer["bias"] * scale + shift}


def stacked(layers: Sequence[Tree]) -> Tree:
    """The parameters of `repeated`."""
    if not layers:
        return {}
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def loaded(module: nn.Module, name: str) -> Array:
    """A parameter that comes from the weights, and so needs no shape or initialiser."""
    return module.variables["params"][name]


def in_patches(pixels: Pixels, patch: int) -> Float[Array, "batch patches values"]:
    """Cut square pictures into square patches, row by row. Any margin is left out."""
    batch, side = len(pixels), pixels.shape[1] // patch
    patches = pixels[:, : side * patch, : side * patch].reshape(batch, side, patch, side, -1)
    return patches.swapaxes(2, 3).reshape(batch, side * side, -1)


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ loaded(self, "kernel") + loaded(self, "bias")[None]
        return rows.reshape(*x.shape[:-1], -1)


class Convolution(nn.Module):
    """Padded by half its size. A CPU uses Winograd's method, or else one matmul over patches."""

    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"]) -> Array:
        size, stride, margin = self.size, self.stride, (self.size // 2,) * 2
        _, height, width, channels = x.shape
        kernel, bias = loaded(self, "kernel"), loaded(self, "bias")[None, None, None]
        window = kernel.reshape(size, size, channels, -1)

        def convolved(x: Array) -> Array:
            layout = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(
                x, window, (stride, stride), [margin, margin], dimension_numbers=layout
            )

        def on_a_cpu(x: Array) -> Array:
            if channels < 16:  # cutting patches from so few channels is slow
                return convolved(x)
            # On a small map, transforming the kernel would cost more than it saves.
            if (size, stride) == (3, 1) and height * width >= 144:
                return winograd.convolve(x, window)
            x = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
            x = jnp.concatenate([x[:, :, at : at + width : stride] for at in range(size)], axis=3)
            x = jnp.concatenate([x[:, at : at + height : stride] for at in range(size)], axis=3)
            return (x.reshape(-1, len(kernel)) @ kernel).reshape(*x.shape[:3], -1)

        return lax.platform_dependent(x, cpu=on_a_cpu, default=convolved) + bias


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, queries: Array, keys: Array, values: Array) -> Array:
        q, k, v = (
            Dense(name=name)(x).reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for name, x in (("query", queries), ("key", keys), ("value", values))
        )
        scores = jnp.einsum("bhqd,bhkd->bhqk", q / q.shape[3] ** 0.5, k)
        # The softmax's division comes after the mixing, where there are fewer numbers to divide.
        odds = jnp.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = jnp.einsum("bhqk,bhkd->bhqd", odds, v) / odds.sum(axis=3, keepdims=True)
        return Dense(name="out")(mixed.swapaxes(1, 2).reshape(queries.shape))


class FeedForward(nn.Module):
    epsilon: float
    exact_gelu: bool = False  # by the error function, and not its approximation by tanh

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Array:
        y = Dense(name="up")(nn.LayerNorm(self.epsilon, name="norm")(x))
        y = y * (1 + lax.erf(y * 0.5**0.5)) / 2 if self.exact_gelu else jax.nn.gelu(y)
        return x + Dense(name="down")(y)


class Block(nn.Module):
    """A transformer's layer that normalises before each of its two branches."""

    heads: int
    epsilon: float
    exact_gelu: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], kept: slice = slice(None)) -> Array:
        """All tokens are attended to, and those that are `kept` are computed."""
        y = nn.LayerNorm(self.epsilon, name="norm")(x)
        x = x[:, kept] + Attention(self.heads, name="attention")(y[:, kept], y, y)
        return FeedForward(self.epsilon, self.exact_gelu, name="feed_forward")(x)


def repeated(layer: nn.Module, weights: Any, x: Array, *constants: Array) -> Array:
    """Apply the layer with each set of its stacked weights in turn. It compiles only once."""

    def step(x: Array, own: Any) -> tuple[Any, None]:
        return layer.apply({"params": in_float32(own)}, x, *constants), None

    return lax.scan(step, x, weights)[0] if weights else x
