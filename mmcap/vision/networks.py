"""A published network, loaded and compiled for all devices."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Array, UInt8

from mmcap.base import devices
from mmcap.base.errors import MmcapError, some
from mmcap.data.recipe import Recipe
from mmcap.kernels.precision import matmul_precision
from mmcap.vision import detr, dinov2, resnet, siglip, vgg
from mmcap.vision.published import Published, fetch

Builder = Callable[[Published, int], tuple[nn.Module, Any]]
KINDS: Mapping[str, Mapping[str, Builder]] = {
    "backbone": {
        "dinov2": dinov2.build,
        "resnet": resnet.build,
        "siglip": siglip.build,
        "vgg16": vgg.build,
    },
    "detector": {"detr": detr.build},
}
# The mean and the deviation of ImageNet's colours, which most of these networks were trained with
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def apply(module: nn.Module, params: Any, pictures: UInt8[Array, "batch height width 3"]) -> Any:
    mean, deviation = np.reshape(getattr(module, "pixel_statistics", _IMAGENET), (2, 1, 1, 1, -1))
    # An accelerator would round the matmuls, and features would differ between machines.
    with matmul_precision("float32"):
        return module.apply({"params": params}, (pictures / 255 - mean) / deviation)


def on_devices(params: Any) -> Any:
    return devices.replicate(jax.tree.map(lambda x: np.asarray(x, np.float32), params))


def unfit(name: str, error: Exception) -> MmcapError:
    return MmcapError(
        f"the weights of {name} do not fit its config ({error!r:.100}). Fetch both again."
    )


def check_digest(recipe: Recipe, role: str, name: str, digest: str) -> None:
    if recipe.digests.get(role, digest) != digest:
        raise MmcapError(
            f"the weights in {name} are not those of the {role} that the model was trained with, "
            f"{getattr(recipe, role)}. Pass those with --{role} FOLDER."
        )


@cache
def _compiled(module: nn.Module, vector_only: bool) -> Callable[[Any, Any], Any]:
    if vector_only:
        return devices.map_rows(lambda *arguments: (apply(module, *arguments)[0], None))
    return devices.map_rows(partial(apply, module))


class Network:
    """`role` is backbone or detector. `name` is a folder, or a full or short name on the hub."""

    def __init__(self, role: str, name: str, size: int) -> None:
        published = fetch(name, f"--{role}")
        self.name, self.digest, config = published.name, published.digest, published.config
        kind = str(config.get("model_type") or config.get("architecture"))
        if kind not in KINDS[role]:
            raise MmcapError(
                f"{name} is of the type {kind:.40}, and a {role} is one of: {some(KINDS[role])}."
            )
        try:
            self._module, params = KINDS[role][kind](published, size)
        except (KeyError, ValueError, TypeError) as error:
            raise unfit(self.name, error) from error
        self.labels: Mapping[str, str] = config.get("id2label", {})
        self._params = on_devices(params)

    def __call__(
        self, pictures: UInt8[np.ndarray, "batch height width 3"], vector_only: bool = False
    ) -> Any:
        """With `vector_only`, a backbone gives None in place of its map."""
        try:
            return _compiled(self._module, vector_only)(self._params, pictures)
        except (TypeError, ZeroDivisionError) as error:  # from shapes that do not match
            raise unfit(self.name, error) from error
