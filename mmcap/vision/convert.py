"""From PyTorch's tensors to Flax's parameter trees."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mmcap.vision.published import Tensors

Tree = dict[str, Any]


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


def normalised_convolution(tensors: Tensors, convolution: str, batch_norm: str) -> Tree:
    own = under(tensors, re.escape(batch_norm))
    scale = own["weight"] / np.sqrt(own["running_var"] + 1e-5)
    return scaled(dense(tensors, convolution), scale, own["bias"] - own["running_mean"] * scale)


def stacked(layers: Sequence[Tree]) -> Tree:
    """The parameters of `layers.repeated`."""
    if not layers:
        return {}
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
