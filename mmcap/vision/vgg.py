"""VGG-16 (Simonyan and Zisserman, 2015). The vector is fc7 after its ReLU, as in Elliott et al."""

import jax
from flax import linen as nn

from mmcap.io.errors import MmcapError
from mmcap.kernels.matmul import in_memory
from mmcap.vision.published import (
    Convolution,
    Dense,
    Features,
    Pixels,
    Published,
    Tree,
    dense,
)

# The places of each stage's convolutions among the `features` of timm and torchvision.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))


class Vgg16(nn.Module):
    @nn.compact
    def __call__(self, x: Pixels) -> Features:
        for stage in STAGES:
            for place in stage:
                last = x = jax.nn.relu(Convolution(3, name=f"conv{place}")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = jax.nn.relu(Dense(name="fc6")(x.reshape(len(x), -1)))
        # Fused into one, these two layers take longer on a CPU than all the convolutions.
        return jax.nn.relu(Dense(name="fc7")(in_memory(x))), last


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    """timm stores fc6 and fc7 as convolutions."""
    if size != 224:
        raise MmcapError("VGG-16's last layers fit only 224 pixels. Leave out --size.")
    names = {f"conv{place}": f"features.{place}" for stage in STAGES for place in stage}
    names |= {"fc6": "pre_logits.fc1", "fc7": "pre_logits.fc2"}
    tensors = published.tensors()
    return Vgg16(), {ours: dense(tensors, theirs) for ours, theirs in names.items()}
