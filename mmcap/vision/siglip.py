"""SigLIP (Zhai et al., 2023): two transformers that embed photographs and sentences in one space.

Both give vectors of unit length, so the dot product of two is their cosine.
"""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmcap.io.errors import MmcapError
from mmcap.vision.published import (
    Attention,
    Block,
    Dense,
    Features,
    FeedForward,
    Pixels,
    Published,
    Tensors,
    Tree,
    dense,
    in_patches,
    loaded,
    norm,
    repeated,
    stacked,
    under,
)

# A config on the hub leaves out the values that are those of the base model.
_BASE = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 16,
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}


def _unit(x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


class ImageTower(nn.Module):
    """A vision transformer, whose patches are pooled by the attention of one learned query."""

    patch: int
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, pixels: Pixels) -> Features:
        batch, side = len(pixels), pixels.shape[1] // self.patch
        x = Dense(name="embed")(in_patches(pixels, self.patch))
        x += loaded(self, "positions")[None]
        x = repeated(Block(self.heads, self.epsilon, parent=None), loaded(self, "blocks"), x)
        x = nn.LayerNorm(self.epsilon, name="norm")(x)
        query = jnp.repeat(loaded(self, "query"), batch, axis=0)
        pooled = Attention(self.heads, name="pool")(query, x, x)
        pooled = FeedForward(self.epsilon, name="feed_forward")(pooled)
        return _unit(pooled[:, 0]), x.reshape(batch, side, side, -1)


class TextTower(nn.Module):
    """A transformer without a mask. It reads the padding too, and the last token is its output."""

    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch width"]:
        x = loaded(self, "embedding")[tokens] + loaded(self, "positions")[None]
        x = repeated(Block(self.heads, self.epsilon, parent=None), loaded(self, "blocks"), x)
        x = Block(self.heads, self.epsilon, name="last_block")(x, slice(-1, None))
        return _unit(Dense(name="head")(nn.LayerNorm(self.epsilon, name="norm")(x[:, 0])))


def _feed_forward(own: Tensors, norm_name: str) -> Tree:
    return {
        "norm": norm(own, norm_name),
        "up": dense(own, "mlp.fc1"),
        "down": dense(own, "mlp.fc2"),
    }


def _block(own: Tensors) -> Tree:
    attention = {ours: dense(own, f"self_attn.{theirs}") for ours, theirs in _PROJECTIONS.items()}
    return {
        "norm": norm(own, "layer_norm1"),
        "attention": attention,
        "feed_forward": _feed_forward(own, "layer_norm2"),
    }


def _tower(published: Published, name: str) -> tuple[dict[str, Any], Tensors, list[Tree]]:
    """The config, the tensors and the blocks of the "vision" or the "text" tower."""
    config = _BASE | published.config.get(f"{name}_config", {})
    if config["hidden_act"] != _BASE["hidden_act"]:
        raise MmcapError(f"{published.name} is not built as google/siglip-base-patch16-224 is.")
    tensors, layers = published.tensors(f"{name}_model."), range(config["num_hidden_layers"])
    return config, tensors, [_block(under(tensors, f"encoder.layers.{n}")) for n in layers]


def _pool(head: Tensors) -> Tree:
    """PyTorch stores the query's, key's and value's projections as one matrix."""
    weights, biases = head["attention.in_proj_weight"], head["attention.in_proj_bias"]
    parts = zip(weights.reshape(3, -1, weights.shape[1]), biases.reshape(3, -1), strict=True)
    query, key, value = ({"kernel": weight.T, "bias": bias} for weight, bias in parts)
    return {"query": query, "key": key, "value": value, "out": dense(head, "attention.out_proj")}


def image_size(published: Published) -> int:
    return int((_BASE | published.config.get("vision_config", {}))["image_size"])


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    if size != (own := image_size(published)):
        raise MmcapError(f"{published.name} reads {own} pixels, not {size}. Leave out --size.")
    config, tensors, blocks = _tower(published, "vision")
    head = under(tensors, "head")
    params = {
        "embed": dense(tensors, "embeddings.patch_embedding"),
        "positions": tensors["embeddings.position_embedding.weight"],
        "blocks": stacked(blocks),
        "norm": norm(tensors, "post_layernorm"),
        "query": head["probe"],
        "pool": _pool(head),
        "feed_forward": _feed_forward(head, "layernorm"),
    }
    heads, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
    return ImageTower(config["patch_size"], heads, epsilon), params


def build_text(published: Published) -> tuple[nn.Module, Tree]:
    config, tensors, blocks = _tower(published, "text")
    params = {
        "embedding": tensors["embeddings.token_embedding.weight"],
        "positions": tensors["embeddings.position_embedding.weight"],
        "blocks": stacked(blocks[:-1]),
        "last_block": blocks[-1],
        "norm": norm(tensors, "final_layer_norm"),
        "head": dense(tensors, "head"),
    }
    return TextTower(config["num_attention_heads"], config["layer_norm_eps"]), params
