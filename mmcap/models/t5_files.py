"""From T5's published files to the module, and from its adapters back to such files."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mmcap.models.base import Params
from mmcap.models.pretrained import check_architecture
from mmcap.models.t5 import T5, Sizes

Tensors = Mapping[str, np.ndarray]

_ATTENTION = {"query": "q", "key": "k", "value": "v", "out": "o"}


def _names(stack: str) -> dict[str, str]:
    """A layer's weights, and their names in the published file, with {} for the depth."""
    last = 2 if stack == "decoder" else 1
    names = {ours: f"0.SelfAttention.{theirs}" for ours, theirs in _ATTENTION.items()}
    names |= {"up": f"{last}.DenseReluDense.wi", "down": f"{last}.DenseReluDense.wo"}
    names |= {"attention_norm": "0.layer_norm", "feed_forward_norm": f"{last}.layer_norm"}
    if stack == "decoder":
        names |= {f"cross_{ours}": f"1.EncDecAttention.{x}" for ours, x in _ATTENTION.items()}
        names["cross_norm"] = "1.layer_norm"
    return {ours: f"{stack}.block.{{}}.layer.{theirs}.weight" for ours, theirs in names.items()}


def published_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The module's fields that config.json fixes. This refuses T5's later variants."""
    needed = {"feed_forward_proj": "relu", "tie_word_embeddings": True}
    needed["scale_decoder_outputs"] = True
    found = {key: (config.get(key, value), value) for key, value in needed.items()}
    check_architecture(found, "google-t5/t5-small")
    layers = config.get("num_layers", 6)
    sizes = Sizes(
        encoder=layers,
        decoder=config.get("num_decoder_layers") or layers,
        heads=config.get("num_heads", 8),
        head_width=config.get("d_kv", 64),
        feed_forward=config.get("d_ff", 2048),
        buckets=config.get("relative_attention_num_buckets", 32),
        max_distance=config.get("relative_attention_max_distance", 128),
        epsilon=config.get("layer_norm_epsilon", 1e-6),
    )
    return {"hidden": config.get("d_model", 512), "sizes": sizes}


def published_weights(tensors: Tensors, sizes: Sizes, vocabulary_size: int) -> Params:
    """The parameters "base". The embedding's last rows belong to no token, and are left out."""
    base: Params = {"embedding": tensors["shared.weight"][:vocabulary_size].astype(np.float32)}
    for stack in ("encoder", "decoder"):
        depths = range(getattr(sizes, stack))
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        base[stack] = {
            "layers": {
                ours: np.array([tensors[theirs.format(depth)].T for depth in depths], np.float32)
                for ours, theirs in _names(stack).items()
            },
            "norm": tensors[f"{stack}.final_layer_norm.weight"].astype(np.float32),
            "bias": tensors[bias].astype(np.float32),
        }
    return base


def merged_tensors(model: T5, params: Params, tensors: Tensors) -> dict[str, np.ndarray]:
    """The published tensors with the adapters merged in, as transformers loads them."""
    merged = {name: x.astype(np.float32) for name, x in tensors.items()}
    for stack, adapters in params.get("adapters", {}).items():
        own = jax.tree.map(jnp.asarray, (params["base"][stack]["layers"], adapters))
        layers = model.lora.merged(*own)
        for name in adapters:
            for depth, matrix in enumerate(np.asarray(layers[name])):
                merged[_names(stack)[name].format(depth)] = np.ascontiguousarray(matrix.T)
    return merged
