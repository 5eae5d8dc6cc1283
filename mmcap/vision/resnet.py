"""ResNet (He et al., 2016) with bottleneck blocks, of any depth. The vector is the map's mean."""

import re

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Array

from mmcap.io.errors import MmcapError
from mmcap.vision.published import (
    Convolution,
    Features,
    Map,
    Pixels,
    Published,
    Tensors,
    Tree,
    dense,
    loaded,
    repeated,
    scaled,
    stacked,
    under,
)

# transformers' names, and torchvision's for them
_RENAMED = [
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]


class _Bottleneck(nn.Module):
    stride: int = 1

    @nn.compact
    def __call__(self, x: Map) -> Array:
        y = jax.nn.relu(Convolution(1, name="conv1")(x))
        y = jax.nn.relu(Convolution(3, self.stride, name="conv2")(y))
        if "shortcut" in self.variables["params"]:
            x = Convolution(1, self.stride, name="shortcut")(x)
        return jax.nn.relu(x + Convolution(1, name="conv3")(y))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, pixels: Pixels) -> Features:
        x = jax.nn.relu(Convolution(7, 2, name="stem")(pixels))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(1, 5):
            x = _Bottleneck(1 if stage == 1 else 2, name=f"first{stage}")(x)
            x = repeated(_Bottleneck(parent=None), loaded(self, f"rest{stage}"), x)
        return x.mean(axis=(1, 2)), x


def _normalised(tensors: Tensors, convolution: str, batch_norm: str) -> Tree:
    own = under(tensors, re.escape(batch_norm))
    scale = own["weight"] / np.sqrt(own["running_var"] + 1e-5)
    return scaled(dense(tensors, convolution), scale, own["bias"] - own["running_mean"] * scale)


def _block(own: Tensors) -> Tree:
    block = {f"conv{n}": _normalised(own, f"conv{n}", f"bn{n}") for n in (1, 2, 3)}
    if "downsample.0.weight" in own:
        block["shortcut"] = _normalised(own, "downsample.0", "downsample.1")
    return block


def _as_torchvision(name: str) -> str:
    for old, new in _RENAMED:
        name = re.sub(old, new, name)  # type: ignore[call-overload]
    return name.removeprefix("resnet.")


def convert(tensors: Tensors) -> Tree:
    tensors = {_as_torchvision(name): x for name, x in tensors.items()}
    params = {"stem": _normalised(tensors, "conv1", "bn1")}
    for stage in range(1, 5):
        own = under(tensors, f"layer{stage}")
        depth = len({name.partition(".")[0] for name in own})
        first, *rest = (_block(under(own, str(n))) for n in range(depth))
        params |= {f"first{stage}": first, f"rest{stage}": stacked(rest)}
    return params


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    config = published.config
    if config.get("layer_type", "bottleneck") != "bottleneck" or any(
        config.get(f"downsample_in_{place}") for place in ("first_stage", "bottleneck")
    ):
        raise MmcapError(f"{published.name} is not built as ResNet-50, -101 and -152 are.")
    return ResNet(), convert(published.tensors())
