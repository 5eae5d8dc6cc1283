"""SmolVLM's vision tower (Marafioti et al., 2025): a photograph as tokens for a language model.

SigLIP's layers embed the patches, a pixel shuffle joins each square of neighbouring patches into
one token, and the connector maps that to the language model's width. A photograph is squashed to
one square, and is not cut into tiles.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Float
from PIL import Image

from mmcap.io.errors import MmcapError
from mmcap.kernels.matmul import compact
from mmcap.vision.published import (
    Dense,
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

KIND = "idefics3"  # its `model_type`

Heads = Float[Array, "heads tokens width"]

# A config on the hub leaves out the values that are transformers' defaults.
_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 32,
}


def scaled(picture: Image.Image, longest_side: int, resample: Image.Resampling) -> Image.Image:
    """What transformers' processor does before it squashes a picture. The other side is even."""
    aspect = picture.width / picture.height
    other = int(longest_side / aspect if aspect >= 1 else longest_side * aspect)
    size = (longest_side, max(other + other % 2, 1))
    return picture.resize(size if aspect >= 1 else size[::-1], resample)


def _attend(queries: Array, keys: Array, values: Array) -> Array:
    scores = jnp.einsum("...qd,...kd->...qk", queries / queries.shape[-1] ** 0.5, keys)
    # The softmax's division comes after the mixing, where there are fewer numbers to divide.
    odds = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds @ values / odds.sum(axis=-1, keepdims=True)


def _attend_by_head(queries: Heads, keys: Heads, values: Heads) -> Heads:
    """One head at a time, so that its scores stay in a CPU's cache."""
    return lax.map(lambda head: _attend(*head), (queries, keys, values))


class _Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Array:
        batch, tokens, _ = x.shape
        y = nn.LayerNorm(self.epsilon, name="attention_norm")(x)
        projected = (Dense(name=name)(y) for name in ("query", "key", "value"))
        heads = (
            part.reshape(batch, tokens, self.heads, -1)
            .swapaxes(1, 2)
            .reshape(batch * self.heads, tokens, -1)
            for part in projected
        )
        mixed = lax.platform_dependent(*heads, cpu=_attend_by_head, default=_attend)
        mixed = mixed.reshape(batch, self.heads, tokens, -1).swapaxes(1, 2).reshape(x.shape)
        return FeedForward(self.epsilon, name="feed_forward")(x + Dense(name="out")(mixed))


class ImageTokens(nn.Module):
    """The tokens, one after another, are the image's vector. There is no map to pool objects from.

    `shuffle` is the side of the square of patches that make one token.
    """

    patch: int
    heads: int
    epsilon: float
    shuffle: int

    @nn.compact
    def __call__(self, pixels: Pixels) -> tuple[Float[Array, "batch vector"], None]:
        batch, side = len(pixels), pixels.shape[1] // self.patch
        x = Dense(name="embed")(in_patches(pixels, self.patch))
        x += loaded(self, "positions")[None]
        x = repeated(_Block(self.heads, self.epsilon, parent=None), loaded(self, "blocks"), x)
        x = nn.LayerNorm(self.epsilon, name="norm")(x)
        x = Dense(name="connector")(in_patches(x.reshape(batch, side, side, -1), self.shuffle))
        return x.reshape(batch, -1), None


def _block(own: Tensors) -> Tree:
    return {
        "attention_norm": norm(own, "layer_norm1"),
        "query": dense(own, "self_attn.q_proj"),
        "key": dense(own, "self_attn.k_proj"),
        "value": dense(own, "self_attn.v_proj"),
        "out": dense(own, "self_attn.out_proj"),
        "feed_forward": {
            "norm": norm(own, "layer_norm2"),
            "up": dense(own, "mlp.fc1"),
            "down": dense(own, "mlp.fc2"),
        },
    }


def token_count(published: Published) -> int:
    config = _DEFAULTS | published.config["vision_config"]
    side = config["image_size"] // config["patch_size"] // published.config.get("scale_factor", 2)
    return int(side**2)


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    config = _DEFAULTS | published.config["vision_config"]
    if config["hidden_act"] != _DEFAULTS["hidden_act"]:
        raise MmcapError(f"{published.name} is not built as SmolVLM-256M-Instruct is.")
    if size != (own := config["image_size"]):
        raise MmcapError(f"{published.name} reads {own} pixels, not {size}. Leave out --size.")
    tensors, connector = map(published.tensors, ("model.vision_model.", "model.connector."))
    layers = range(config["num_hidden_layers"])
    blocks = (_block(under(tensors, f"encoder.layers.{n}")) for n in layers)
    own_type = tensors["encoder.layers.0.mlp.fc1.weight"].dtype
    params = {
        "embed": dense(tensors, "embeddings.patch_embedding"),
        "positions": tensors["embeddings.position_embedding.weight"],
        "blocks": stacked(
            [jax.tree.map(lambda x: compact(x.astype(own_type)), one) for one in blocks]
        ),
        "norm": norm(tensors, "post_layernorm"),
        "connector": dense(connector, "modality_projection.proj"),
    }
    module = ImageTokens(
        config["patch_size"],
        config["num_attention_heads"],
        config["layer_norm_eps"],
        published.config.get("scale_factor", 2),
    )
    return module, params
