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
from mmcap.kernels.precision import matmul_precision
from mmcap.vision import detr, dinov2, resnet, vgg
from mmcap.vision.published import Published, fetch

Builder = Callable[[Published, int], tuple[nn.Module, Any]]
KINDS: Mapping[str, Mapping[str, Builder]] = {
    "backbone": {"dinov2": dinov2.build, "resnet": resnet.build, "vgg16": vgg.build},
    "detector": {"detr": detr.build},
}
_SHORT = {
    "dinov2": "facebook/dinov2-small",
    "resnet-50": "microsoft/resnet-50",
    "resnet-101": "microsoft/resnet-101",
    "vgg16": "timm/vgg16.tv_in1k",
    "detr": "facebook/detr-resnet-50",
}
# ImageNet's, which all these networks were trained with
_MEAN = np.array([[[[0.485, 0.456, 0.406]]]], np.float32)
_DEVIATION = np.array([[[[0.229, 0.224, 0.225]]]], np.float32)


def apply(module: nn.Module, params: Any, pictures: UInt8[Array, "batch height width 3"]) -> Any:
    # An accelerator would round the matmuls, and features would differ between machines.
    with matmul_precision("float32"):
        return module.apply({"params": params}, (pictures / 255 - _MEAN) / _DEVIATION)


@cache
def _compiled(module: nn.Module) -> Callable[[Any, Any], Any]:
    return devices.map_rows(partial(apply, module))


class Network:
    """`role` is backbone or detector. `name` is a folder, or a full or short name on the hub."""

    def __init__(self, role: str, name: str, size: int) -> None:
        published = fetch(_SHORT.get(name.lower(), name), f"--{role}")
        self.name, self.digest, config = published.name, published.digest, published.config
        kind = str(config.get("model_type") or config.get("architecture"))
        if kind not in KINDS[role]:
            raise MmcapError(
                f"{name} is of the type {kind:.40}, and a {role} is one of: {some(KINDS[role])}."
            )
        try:
            self._module, params = KINDS[role][kind](published, size)
        except (KeyError, ValueError, TypeError) as error:
            raise self._unfit(error) from error
        self.labels: Mapping[str, str] = config.get("id2label", {})
        self._params = devices.replicate(jax.tree.map(lambda x: np.asarray(x, np.float32), params))

    def _unfit(self, error: Exception) -> MmcapError:
        return MmcapError(
            f"the weights of {self.name} do not fit its config ({error!r:.100}). Fetch both again."
        )

    def __call__(self, pictures: UInt8[np.ndarray, "batch height width 3"]) -> Any:
        try:
            return _compiled(self._module)(self._params, pictures)
        except (TypeError, ZeroDivisionError) as error:  # from shapes that do not match
            raise self._unfit(error) from error
