"""Captioning with transformers' SmolVLM, and fine-tuning it with PEFT."""

from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutputWithPooling

from bench import published
from bench.peer.linear import DEVICE, frozen, trainable
from bench.peer.smolvlm import SmolVLM
from bench.trained import INITIAL
from bench.works import Round, Work
from mmcap.config.keys import Config

_TOWER_BATCH, _SEARCH_BATCH = (4, 32) if DEVICE.type == "cpu" else (64, 256)
_IGNORED = -100  # as a label
_MATRICES = {"q": "query", "k": "key", "v": "value", "o": "out"}
_MATRICES |= {name: name for name in ("gate", "up", "down")}


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _freeze(side: str, module: nn.Module) -> None:
    for layer in _linear_layers(module.requires_grad_(False)):
        layer.forward = frozen(side, layer.weight, layer.bias)


def _stored_tokens(folder: Path, work: Work) -> Tensor:
    return torch.from_numpy(published.tokens(folder, work)).to(DEVICE)


def captioning(side: str, work: Work, config: Config, folder: Path) -> Round:
    peer = SmolVLM(folder / published.BASE, config.model.prompt)
    _freeze(side, peer.model)
    photos = published.photographs(folder, work)
    search = {"num_beams": work.beam, "max_new_tokens": config.decode.max_length}
    if work.beam != 1:  # the quickest of its rules for stopping
        search |= {"length_penalty": config.decode.length_penalty, "early_stopping": True}

    def caption() -> tuple[int, list[str]]:
        if work.stored:
            tokens = _stored_tokens(folder, work)
        else:
            starts = range(0, len(photos), _TOWER_BATCH)
            tokens = torch.cat([peer.image_tokens(photos[n : n + _TOWER_BATCH]) for n in starts])
        batches = tokens.split(_SEARCH_BATCH)
        return len(photos), [text for own in batches for text in peer.caption(own, **search)]

    return caption


def _with_adapters(side: str, model: nn.Module, config: Config, folder: Path) -> nn.Module:
    """They start as mmcap's do."""
    _freeze(side, model.model.vision_model)
    for layer in [*_linear_layers(model.model.text_model), model.lm_head]:
        layer.forward = partial(lambda weight, x: trainable(side)(x, weight), layer.weight)
    settings = peft.LoraConfig(
        r=config.model.lora_rank,
        lora_alpha=config.model.lora_alpha,
        target_modules=rf".*text_model.*\.({'|'.join(_MATRICES)})_proj",
    )
    adapted, initial = peft.get_peft_model(model, settings), dict(np.load(folder / INITIAL))
    for depth, layer in enumerate(model.model.text_model.layers):
        for name, matrix in layer.named_modules():
            if name.endswith("_proj"):
                own = _MATRICES[name.partition(".")[2].removesuffix("_proj")]
                start = torch.from_numpy(initial[f"adapters.{own}.down"][depth].T)
                matrix.lora_A.default.weight.data.copy_(start)
    return adapted.train()


def fine_tuning(side: str, work: Work, config: Config, folder: Path) -> Round:
    """As in SmolVLM's fine-tuning guide, each caption is an example with its own photograph."""
    peer = SmolVLM(folder / published.BASE, config.model.prompt)
    model, size = _with_adapters(side, peer.model, config, folder), config.train.batch_size
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, config.train.learning_rate, fused=True)
    photos, stored = published.photographs(folder, work), _stored_tokens(folder, work)
    answers = [
        [torch.tensor([*peer.tokenizer.encode(f" {text}").ids, peer.end]) for text in texts]
        for texts in published.captions(folder, work).values()
    ]
    prompt, random = torch.tensor([peer.prompt]), np.random.default_rng(0)

    def update(images: list[int]) -> Tensor:
        rows = [image for image in images for _ in answers[image]]
        labels = pad_sequence([x for image in images for x in answers[image]], True, _IGNORED)
        prompts = prompt.expand(len(rows), -1)
        ids = torch.cat([prompts, labels.where(labels != _IGNORED, peer.end)], 1)
        labels = torch.cat([torch.full_like(prompts, _IGNORED), labels], 1)
        if work.stored:
            tower = BaseModelOutputWithPooling(pooler_output=stored[rows])
            seen = {"mm_encoder_outputs": {"image": tower}}
        else:
            seen = {"pixel_values": peer.pixels([photos[row] for row in rows])}
        # The padding comes last, so causal attention needs no mask for it.
        given = {"input_ids": ids.to(DEVICE), "labels": labels.to(DEVICE), "use_cache": False}
        loss = model(**given, **seen, num_items_in_batch=size).loss
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, config.train.clip_norm, foreach=True)
        optimiser.step()
        return loss.detach() * size

    def epoch() -> tuple[int, float]:
        order = random.permutation(len(photos)).tolist()
        loss = sum(update(order[start : start + size]) for start in range(0, len(order), size))
        return sum(map(len, answers)), float(loss) / sum(len(x) for own in answers for x in own)

    return epoch
