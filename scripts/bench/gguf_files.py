"""Writing SmolVLM's published weights as the two float32 GGUF files that llama.cpp reads."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoConfig

Tensors = dict[str, np.ndarray]
_MARKS = ("<|im_start|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_SPARE = 0  # the id of <|endoftext|>, which is in no prompt


def _renamed(tensors: Tensors, architecture: gguf.MODEL_ARCH, layers: int) -> Tensors:
    """Keep the tensors that the architecture has, under llama.cpp's names."""
    names = gguf.get_tensor_name_map(architecture, layers)
    renamed = {
        names.get_name(name.replace("text_model.", ""), (".weight", ".bias")): tensor
        for name, tensor in tensors.items()
    }
    return {name: tensor for name, tensor in renamed.items() if name}


def _write(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(weight: np.ndarray, head_width: int) -> np.ndarray:
    """transformers rotates a head's unit i with unit i + width / 2, and llama.cpp neighbours."""
    halves = weight.reshape(-1, 2, head_width // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _write_language_model(path: Path, config: Any, tensors: Tensors, tokenizer: Tokenizer) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tensors = _renamed(tensors, gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensors[name] = _interleaved(weight, config.head_dim)

    tokens = [tokenizer.id_to_token(number) for number in range(config.vocab_size)]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for number in tokenizer.get_added_tokens_decoder():
        kinds[number] = gguf.TokenType.CONTROL
        if tokens[number] not in _MARKS:  # llama.cpp would also stop at some, such as <|im_end|>
            tokens[number] = f"<unused{number}>"
    # llama.cpp puts the first token that is spelled "\n\n" before every image, where SmolVLM's
    # prompt for an untiled image has the colon of "User:". So a spare token gets that spelling and
    # the colon's embedding, and the model reads exactly what it reads on the other sides.
    tokens[_SPARE], kinds[_SPARE] = "\n\n", gguf.TokenType.USER_DEFINED
    embeddings = tensors["token_embd.weight"]
    embeddings[_SPARE] = embeddings[tokenizer.token_to_id(":")]
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.token_to_id("<|im_start|>"))
    writer.add_eos_token_id(tokenizer.token_to_id("<end_of_utterance>"))
    writer.add_add_bos_token(False)
    _write(writer, tensors)


def _write_projector(path: Path, config: Any, tensors: Tensors, pixels: dict[str, Any]) -> None:
    """The file has no size to enlarge images to, and so llama.cpp cuts no tiles."""
    writer, vision = gguf.GGUFWriter(path, "clip"), config.vision_config
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    own = {
        name: x for name, x in tensors.items() if ".vision_model." in name or "connector" in name
    }
    _write(writer, _renamed(own, gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers))


def write(base: Path, language_model: Path, projector: Path) -> None:
    """`base` is the folder of the published model. The projector's file has the vision tower."""
    config = AutoConfig.from_pretrained(base)
    tensors = {name: x.float().numpy() for name, x in load_file(base / "model.safetensors").items()}
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    pixels = json.loads((base / "preprocessor_config.json").read_text())
    _write_language_model(language_model, config.text_config, tensors, tokenizer)
    _write_projector(projector, config, tensors, pixels)
