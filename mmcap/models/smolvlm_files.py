"""From SmolVLM's published files to the module, and from its adapters back to such files."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mmcap.kernels.matmul import compact, in_float32
from mmcap.models.base import Params
from mmcap.models.pretrained import check_architecture
from mmcap.models.smolvlm import Sizes, SmolVLM
from mmcap.text.published import PublishedVocabulary

Tensors = Mapping[str, np.ndarray]

# A layer's weights, and their names in the published file
_MATRICES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NORMS = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_TEXT, _LAYER = "model.text_model.", "layers.{}.{}.weight"
_CONNECTOR = "model.connector.modality_projection.proj.weight"


def published_vocabulary(tokenizer: bytes, lang: str = "") -> PublishedVocabulary:
    """`tokenizer` is the content of tokenizer.json."""
    marks = {"pad": "<|im_end|>", "bos": "<|im_start|>", "eos": "<end_of_utterance>"}
    return PublishedVocabulary(tokenizer, **marks, unk="<|endoftext|>", lang=lang)


def published_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The module's fields that config.json fixes. This refuses any other architecture."""
    text = config.get("text_config", {})
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    needed = {
        "text_config.model_type": (text.get("model_type", "llama"), "llama"),
        "hidden_act": (text.get("hidden_act", "silu"), "silu"),
        "attention_bias": (text.get("attention_bias", False), False),
        "mlp_bias": (text.get("mlp_bias", False), False),
        "rope_type": (rope.get("rope_type", rope.get("type", "default")), "default"),
    }
    check_architecture(needed, "HuggingFaceTB/SmolVLM-256M-Instruct")
    # A config on the hub leaves out the values that are transformers' defaults.
    hidden, heads = text.get("hidden_size", 4096), text.get("num_attention_heads", 32)
    sizes = Sizes(
        layers=text.get("num_hidden_layers", 32),
        heads=heads,
        groups=text.get("num_key_value_heads") or heads,
        head_width=text.get("head_dim") or hidden // heads,
        feed_forward=text.get("intermediate_size", 11008),
        epsilon=text.get("rms_norm_eps", 1e-6),
        rope_theta=float(rope.get("rope_theta", text.get("rope_theta", 10_000))),
    )
    return {"vocabulary_size": text.get("vocab_size", 32_000), "hidden": hidden, "sizes": sizes}


def published_weights(tensors: Tensors, sizes: Sizes) -> Params:
    """The parameters "base", from the language model's tensors and the output layer's "weight"."""
    depths = range(sizes.layers)
    layers = {
        ours: np.array([compact(tensors[_LAYER.format(n, theirs)]).T for n in depths])
        for ours, theirs in (_MATRICES | _NORMS).items()
    }
    embedding = tensors["embed_tokens.weight"]
    return {
        "embedding": embedding.astype(np.float32),
        "layers": layers,
        "norm": tensors["norm.weight"].astype(np.float32),
        "output": tensors.get("weight", embedding).astype(np.float32),
    }


def merged_tensors(model: SmolVLM, params: Params, tensors: Tensors) -> dict[str, np.ndarray]:
    """The published tensors with the adapters merged in, as transformers loads them.

    They are float32, because bfloat16 would round away much of what the adapters change.
    """
    merged = {name: x.astype(np.float32) for name, x in tensors.items()}
    adapters = jax.tree.map(jnp.asarray, dict(params.get("adapters", {})))
    if (connector := adapters.pop("connector", None)) is not None:
        kernel = jnp.asarray(merged[_CONNECTOR].T)
        with jax.default_matmul_precision("float32"):
            kernel += model.lora.change(connector, kernel)
        merged[_CONNECTOR] = np.ascontiguousarray(kernel.T)
    layers = model.lora.merged(
        in_float32(jax.tree.map(jnp.asarray, params["base"]["layers"])), adapters
    )
    for name in adapters:
        for depth, matrix in enumerate(np.asarray(layers[name])):
            merged[_TEXT + _LAYER.format(depth, _MATRICES[name])] = np.ascontiguousarray(matrix.T)
    return merged
