"""CTranslate2 as a peer, on the weights of the Transformer and of T5.

Its beam search ends once enough hypotheses have finished, whereas mmcap's goes on until none can
still win. So a few translations differ.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from ctranslate2.specs import TransformerSpec
from joblib import cpu_count
from tokenizers import Tokenizer

from bench import published, trained
from bench.trained import BOS, EOS, PAD, UNK
from bench.works import Round, Work
from mmcap.config.keys import Config

_ON_GPU = ctranslate2.get_cuda_device_count() > 0
_BATCH = 512 if _ON_GPU else 32  # sentences
_POSITIONS = 512

Tokens = list[list[str]]  # of each sentence


def _spec(config: Config, w: Mapping[str, np.ndarray]) -> TransformerSpec:
    def norm(spec: Any, name: str) -> None:
        spec.gamma, spec.beta = w[f"{name}.scale"], w[f"{name}.bias"]

    def joined(name: str, parts: str) -> np.ndarray:
        return np.concatenate([w[f"{name}.{part}.kernel"].T for part in parts.split()])

    def attention(spec: Any, name: str, *groups: str) -> None:
        norm(spec.layer_norm, f"{name}.norm")
        for linear, parts in zip(spec.linear, groups, strict=True):
            linear.weight = joined(name, parts)

    hidden = config.model.hidden
    spec = TransformerSpec.from_config(config.model.layers, config.model.heads, pre_norm=True)
    angles = np.arange(_POSITIONS)[:, None] * 10_000.0 ** (-np.arange(0, hidden, 2) / hidden)
    positions = np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = w["embedding"]
    spec.encoder.position_encodings.encodings = positions
    spec.decoder.position_encodings.encodings = positions + w["languages"] * hidden**0.5
    spec.decoder.projection.weight, spec.decoder.projection.bias = w["embedding"], w["output_bias"]
    norm(spec.encoder.layer_norm, "words_norm")
    norm(spec.decoder.layer_norm, "output_norm")
    for side in ("encoder", "decoder"):
        for depth, layer in enumerate(getattr(spec, side).layer):
            attention(layer.self_attention, f"{side}_attention_{depth}", "query key value", "out")
            if side == "decoder":
                attention(layer.attention, f"attention_{depth}", "query", "key value", "out")
            name = f"{side}_feed_forward_{depth}"
            norm(layer.ffn.layer_norm, f"{name}.norm")
            layer.ffn.linear_0.weight = joined(name, "up")
            layer.ffn.linear_1.weight = joined(name, "down")
    return spec


def _search(work: Work, config: Config, folder: Path) -> Callable[[Tokens], Tokens]:
    # Its manual advises a batch for each core, in place of several cores for one batch.
    translator = ctranslate2.Translator(
        str(folder / "ctranslate2"),
        device="cuda" if _ON_GPU else "cpu",
        compute_type="int8" if work.fast else "float32",
        inter_threads=1 if _ON_GPU else cpu_count(),
        intra_threads=1,
    )

    def search(sources: Tokens) -> Tokens:
        results = translator.translate_batch(
            sources,
            max_batch_size=_BATCH,
            beam_size=work.beam,
            length_penalty=config.decode.length_penalty,
            max_decoding_length=config.decode.max_length,
        )
        return [result.hypotheses[0] for result in results]

    return search


def decoding(side: str, work: Work, config: Config, folder: Path) -> Round:
    own, vocabulary, weights, inputs = trained.read(folder)
    spec, names = _spec(own, weights), list(map(str, range(len(vocabulary))))
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    spec.config.bos_token = spec.config.decoder_start_token = str(BOS)
    spec.config.eos_token, spec.config.unk_token = str(EOS), str(UNK)
    spec.config.layer_norm_epsilon = 1e-6
    spec.validate()
    spec.optimize()
    (folder / "ctranslate2").mkdir(exist_ok=True)
    spec.save(str(folder / "ctranslate2"))
    search = _search(work, config, folder)
    sources = [[str(token) for token in row if token != PAD] for row in inputs["source"].tolist()]
    return lambda: (len(sources), [vocabulary.decode(map(int, one)) for one in search(sources)])


def convert(folder: Path) -> None:
    """This needs PyTorch, so it runs in a process whose memory is not counted."""
    converter = ctranslate2.converters.TransformersConverter(str(folder / published.BASE))
    converter.convert(str(folder / "ctranslate2"), quantization="float32")


def translating(side: str, work: Work, config: Config, folder: Path) -> Round:
    search, lines = _search(work, config, folder), published.sentences(folder, work)
    tokenizer = Tokenizer.from_file(str(folder / published.BASE / "tokenizer.json"))
    prompts = [f"translate English to German: {line}" for line in lines]

    def translate() -> tuple[int, list[str]]:
        encoded = tokenizer.encode_batch(prompts, add_special_tokens=False)
        found = search([[*one.tokens, "</s>"] for one in encoded])
        return len(lines), tokenizer.decode_batch(
            [list(map(tokenizer.token_to_id, x)) for x in found]
        )

    return translate


def about() -> dict[str, Any]:
    return {
        "version": f"ctranslate2 {ctranslate2.__version__}",
        "accelerator": "cuda" if _ON_GPU else None,
        "device_bytes": None,
    }
