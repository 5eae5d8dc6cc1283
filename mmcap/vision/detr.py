"""DETR (Carion et al., 2020): a ResNet, a transformer, and a box and a label for each query."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmcap.io.errors import MmcapError
from mmcap.vision import resnet
from mmcap.vision.published import (
    Attention,
    Convolution,
    Dense,
    Pixels,
    Published,
    Tensors,
    Tree,
    dense,
    loaded,
    norm,
    repeated,
    stacked,
    under,
)

_EPSILON = 1e-5


class _Layer(nn.Module):
    """An encoder layer or, given the encoder's output and its places, a decoder layer."""

    heads: int

    @nn.compact
    def __call__(self, x: Array, places: Array, *memory: Array) -> Array:
        def added(name: str, change: Array) -> Array:
            return nn.LayerNorm(_EPSILON, name=f"{name}_norm")(x + change)

        x = added("own", Attention(self.heads, name="own")(x + places, x + places, x))
        if memory:
            cells, cell_places = memory
            x = added(
                "cross", Attention(self.heads, name="cross")(x + places, cells + cell_places, cells)
            )
        return added("last", Dense(name="down")(jax.nn.relu(Dense(name="up")(x))))


def _sines(rows: int, columns: int, width: int) -> Float[np.ndarray, "1 cells width"]:
    """Each cell's row and column, scaled to 2 pi, as alternating sines and cosines."""
    y, x = np.divmod(np.arange(rows * columns), columns)
    angles = 2 * np.pi * np.stack([(y + 1) / rows, (x + 1) / columns], axis=1)
    angles = angles[..., None] / 10_000 ** (np.arange(width // 4) / (width // 4))
    return np.stack([np.sin(angles), np.cos(angles)], axis=3).reshape(1, -1, width).astype("f4")


class Detr(nn.Module):
    heads: tuple[int, int]  # of the encoder and the decoder

    @nn.compact
    def __call__(self, pixels: Pixels) -> dict[str, Array]:
        """Each query's score, label and box, as x1, y1, x2, y2 from 0 to 1."""
        grid = Convolution(1, name="project")(resnet.ResNet(name="backbone")(pixels)[1])
        places, queries = jnp.asarray(_sines(*grid.shape[1:])), loaded(self, "queries")[None]
        encoder, decoder = (_Layer(heads, parent=None) for heads in self.heads)
        cells = grid.reshape(len(grid), -1, grid.shape[3])
        cells = repeated(encoder, loaded(self, "encoder"), cells, places)
        x = jnp.zeros((len(grid), *queries.shape[1:]))
        x = repeated(decoder, loaded(self, "decoder"), x, queries, cells, places)
        x = nn.LayerNorm(_EPSILON, name="norm")(x)
        chances = jax.nn.softmax(Dense(name="label")(x))[..., :-1]  # the last is "no object"
        x = jax.nn.relu(Dense(name="box1")(jax.nn.relu(Dense(name="box0")(x))))
        centres, sides = jnp.split(jax.nn.sigmoid(Dense(name="box2")(x)), 2, axis=2)
        boxes = jnp.concatenate([centres - sides / 2, centres + sides / 2], axis=2).clip(0, 1)
        return {"scores": chances.max(axis=2), "labels": chances.argmax(axis=2), "boxes": boxes}


def _layer(own: Tensors) -> Tree:
    layer = {"up": dense(own, "fc1"), "down": dense(own, "fc2")}
    parts = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
    for ours, theirs in (("own", "self_attn"), ("cross", "encoder_attn")):
        if under(own, theirs):
            layer[ours] = {name: dense(own, f"{theirs}.{part}") for name, part in parts.items()}
            layer[f"{ours}_norm"] = norm(own, f"{theirs}_layer_norm")
    return layer | {"last_norm": norm(own, "final_layer_norm")}


def build(published: Published, size: int) -> tuple[nn.Module, Tree]:
    config = published.config
    if config.get("dilation") or config.get("position_embedding_type", "sine") != "sine":
        raise MmcapError(f"{published.name} is not built as facebook/detr-resnet-50 and -101 are.")
    tensors = published.tensors()
    model = under(tensors, "model")
    params = {
        "backbone": resnet.convert(under(model, "backbone.conv_encoder.model")),
        "project": dense(model, "input_projection"),
        "queries": model["query_position_embeddings.weight"],
        "norm": norm(model, "decoder.layernorm"),
        "label": dense(tensors, "class_labels_classifier"),
        **{f"box{n}": dense(tensors, f"bbox_predictor.layers.{n}") for n in range(3)},
    }
    for part in ("encoder", "decoder"):
        layers = range(config[f"{part}_layers"])
        params[part] = stacked([_layer(under(model, f"{part}.layers.{n}")) for n in layers])
    return Detr((config["encoder_attention_heads"], config["decoder_attention_heads"])), params
