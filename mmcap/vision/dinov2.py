"""DINOv2 (Oquab et al., 2023): a vision transformer. The image's vector is its CLS token."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float

from mmcap.io.errors import MmcapError
from mmcap.vision.published import (
    Block,
    Dense,
    Features,
    Pixels,
    Published,
    Tensors,
    Tree,
    dense,
    in_patches,
    loaded,
    norm,
    repeated,
    scaled,
    stacked,
    under,
)


class Dinov2(nn.Module):
    patch: int
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, pixels: Pixels) -> Features:
        batch, side = len(pixels), pixels.shape[1] // self.patch
        x = Dense(name="embed")(in_patches(pixels, self.patch))
        first = jnp.repeat(loaded(self, "first"), batch, axis=0)
        x = jnp.concatenate([first, x + loaded(self, "positions")], axis=1)
        block = Block(self.heads, self.epsilon, exact_gelu=True, parent=None)
        x = repeated(block, loaded(self, "blocks"), x)
        # The vector needs only one token of the last block, which saves time if the map is unused.
        last = Block(self.heads, self.epsilon, exact_gelu=True, name="last_block")
        norm = nn.LayerNorm(self.epsilon, name="norm")
        vector, grid = norm(last(x, slice(1))), norm(last(x, slice(1, None)))
        return vector[:, 0], grid.reshape(batch, side, side, -1)


def _bicubic(new: int, old: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's resampling, whose cubic has a = -3/4 where JAX's has -1/2."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(centres[:, None] - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])


def _block(own: Tensors) -> Tree:
    """Each branch's layer scale is folded into its last linear layer."""
    attention = {
        name: dense(own, f"attention.attention.{name}") for name in ("query", "key", "value")
    }
    out = scaled(dense(own, "attention.output.dense"), own["layer_scale1.lambda1"])
    down = scaled(dense(own, "mlp.fc2"), own["layer_scale2.lambda1"])
    return {
        "norm": norm(own, "norm1"),
        "attention": attention | {"out": out},
        "feed_forward": {"norm": norm(own, "norm2"), "up": dense(own, "mlp.fc1"), "down": down},
    }


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    config = published.config
    if config.get("use_swiglu_ffn") or config.get("hidden_act", "gelu") != "gelu":
        raise MmcapError(f"{published.name} has no GELU layers. Use DINOv2 small, base or large.")
    if size % config["patch_size"]:
        raise MmcapError(
            f"{published.name} reads patches of {config['patch_size']} pixels, so --size must be a "
            f"multiple of that, unlike {size}."
        )
    tensors = {name.removeprefix("dinov2."): x for name, x in published.tensors().items()}
    embeddings, side = under(tensors, "embeddings"), size // config["patch_size"]
    positions = embeddings["position_embeddings"]
    old = round((positions.shape[1] - 1) ** 0.5)
    resize, grid = _bicubic(side, old), positions[0, 1:].reshape(old, old, -1)
    grid = np.einsum("ya,xb,abw->yxw", resize, resize, grid, optimize=True)
    layers = range(config["num_hidden_layers"])
    *blocks, last = (_block(under(tensors, f"encoder.layer.{n}")) for n in layers)
    params = {
        "embed": dense(embeddings, "patch_embeddings.projection"),
        "first": embeddings["cls_token"] + positions[:, :1],
        "positions": grid.reshape(1, side * side, -1).astype(np.float32),
        "blocks": stacked(blocks),
        "last_block": last,
        "norm": norm(tensors, "layernorm"),
    }
    epsilon = config.get("layer_norm_eps", 1e-6)
    return Dinov2(config["patch_size"], config["num_attention_heads"], epsilon), params
