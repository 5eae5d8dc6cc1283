"""Searching in PyTorch.

It shares an image's memory among its hypotheses, starts from one hypothesis, takes the top k of
each row before merging them, and drops each image from the batch as soon as none of its hypotheses
can win. Sentences are batched by their length.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench import trained
from bench.peer.decoders import Captioner, Decoder, SentenceDecoder
from bench.peer.graphs import replayed
from bench.peer.inputs import items_of
from bench.peer.linear import DEVICE
from bench.trained import BOS, EOS, PAD, UNK
from bench.works import Round, Work
from mmcap.config.decoding import DecodeConfig
from mmcap.config.keys import Config

_CPU_BATCH = {
    1: 1280,
    5: 64,
    20: 16,
}  # images by beam; for 1 and 20, the fastest that were tried
_SPECIALS = [PAD, BOS, UNK]
_STEPS_BETWEEN_CHECKS = 2  # of whether a graph's batch is done, which waits for the device


Batch = tuple[Tensor, Tensor]  # the items or source tokens of each image, and their number


def greedy(decoder: Decoder, batch: Batch, options: DecodeConfig) -> Tensor:
    items, length = batch[0], options.max_length
    found = torch.full((len(items), length), PAD, device=DEVICE)
    images = torch.arange(len(items), device=DEVICE)
    memory, logits, h, c = decoder.start(*batch)
    for t in range(length):
        logits[..., _SPECIALS] = -torch.inf
        last = logits.argmax(2)
        found[images, t] = last[:, 0]
        going = (last[:, 0] != EOS).nonzero()[:, 0]
        if not len(going) or t + 1 == length:
            break
        if len(going) < len(images):
            images, last, h, c, *memory = (x[going] for x in (images, last, h, c, *memory))
        logits, h, c = decoder.step(memory, last, h, c)
    return found


def beam_search(decoder: Decoder, batch: Batch, options: DecodeConfig) -> Tensor:
    items, length, width, power = batch[0], options.max_length, options.beam, options.length_penalty
    found = torch.full((len(items), length), PAD, device=DEVICE)
    images, tokens = torch.arange(len(items), device=DEVICE), found[:, None].clone()
    scores = torch.zeros(len(items), 1, device=DEVICE)
    best = torch.full((len(items),), -torch.inf, device=DEVICE)
    memory, logits, h, c = decoder.start(*batch)
    for t in range(length):
        log_probs, rows = logits.log_softmax(2), torch.arange(len(images), device=DEVICE)
        log_probs[..., _SPECIALS] = -torch.inf
        own, words = log_probs.topk(width, sorted=False)
        scores, chosen = own.add_(scores[..., None]).flatten(1).topk(width)
        last, parents = words.flatten(1).gather(1, chosen), chosen // width
        tokens = tokens[rows[:, None], parents]
        tokens[..., t] = last
        ending, place = scores.masked_fill(last != EOS, -torch.inf).max(1)
        if power:
            ending /= (t + 1) ** power
        found[images] = torch.where((ending > best)[:, None], tokens[rows, place], found[images])
        best, scores = best.maximum(ending), scores.masked_fill(last == EOS, -torch.inf)
        if t + 1 == length:
            endless = best.isinf()
            found[images[endless]] = tokens[endless, 0]
        elif len(going := (scores.amax(1) / length**power > best).nonzero()[:, 0]):
            h, c = (x[going[:, None], parents[going]] for x in (h, c))
            if len(going) < len(images):
                kept = (x[going] for x in (images, last, tokens, scores, best, *memory))
                images, last, tokens, scores, best, *memory = kept
            logits, h, c = decoder.step(memory, last, h, c)
        else:
            break
    return found


class GraphSearch:
    """Beam search, or greedy search, for one batch size, with each later step as one CUDA graph.

    A graph has fixed shapes and addresses. So the state is updated in place, and an image that is
    done stays in the batch.
    """

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._replay = replayed(self._advance)

    def _choose(self, logits: Tensor, h: Tensor, c: Tensor, *state: Tensor) -> list[Tensor]:
        """The state after each hypothesis has taken a token."""
        tokens, scores, best, found, here = state
        width, rows = self._width, self._rows
        if width == 1:  # the score only tells whether the caption has ended
            last = (logits + self._banned).argmax(2)
        else:
            own, words = logits.log_softmax(2).add_(self._banned).topk(width, sorted=False)
            scores, chosen = own.add_(scores[..., None]).flatten(1).topk(width)
            last, parents = words.flatten(1).gather(1, chosen), chosen // width
            h, c, tokens = (x[rows[:, None], parents] for x in (h, c, tokens))
        tokens = torch.where(here, last[..., None], tokens)
        ending, place = scores.masked_fill(last != EOS, -torch.inf).max(1)
        if self._power:
            ending /= (here.int().argmax() + 1) ** self._power
        found = torch.where((ending > best)[:, None], tokens[rows, place], found)
        scores = scores.masked_fill(last == EOS, -torch.inf)
        return [last, h, c, tokens, scores, best.maximum(ending), found, here.roll(1)]

    def _advance(self) -> None:
        state, memory = self._buffers[:8], self._buffers[8:]
        after = self._choose(*self._decoder.step(memory, *state[:3]), *state[3:])
        for buffer, new in zip(state, after, strict=True):
            buffer.copy_(new)

    def __call__(self, decoder: Decoder, batch: Batch, options: DecodeConfig) -> Tensor:
        items, length, power = batch[0], options.max_length, options.length_penalty
        memory, logits, h, c = decoder.start(*batch)
        if not self._buffers:
            self._decoder, self._width, self._power = decoder, options.beam, power
            self._rows = torch.arange(len(items), device=DEVICE)
            self._banned = torch.zeros(logits.shape[2], device=DEVICE)
            self._banned[_SPECIALS] = -torch.inf
        found = torch.full((len(items), length), PAD, device=DEVICE)
        scores = torch.zeros(len(items), 1, device=DEVICE)
        best, here = scores[:, 0] - torch.inf, torch.arange(length, device=DEVICE) == 0
        first = [*self._choose(logits, h, c, found[:, None], scores, best, found, here), *memory]
        self._buffers = self._buffers or list(map(torch.empty_like, first))
        for buffer, new in zip(self._buffers, first, strict=True):
            buffer.copy_(new)
        tokens, scores, best, found = self._buffers[3:7]
        for t in range(1, length):
            if t % _STEPS_BETWEEN_CHECKS == 0 and not (scores.amax(1) / length**power > best).any():
                break
            self._replay()
        return torch.where(best.isinf()[:, None], tokens[:, 0], found)


def _batches(inputs: dict[str, np.ndarray], size: int) -> tuple[list[Batch], np.ndarray]:
    """The batches, and where each image is among them."""
    if "source" in inputs:
        counts = (inputs["source"] != PAD).sum(axis=1)
        items = torch.from_numpy(inputs["source"]).long().to(DEVICE)
    else:
        image = inputs["image"]
        counts = 1 + inputs.get("object_count", np.zeros(len(image), int))
        items = items_of(image, inputs.get("objects", image[:, None][:, :0]), counts - 1)
    order = np.argsort(counts, kind="stable")
    parts = np.split(order, range(size, len(order), size))
    batches = [
        (items[x, : counts[x].max()], torch.from_numpy(counts[x]).long().to(DEVICE)) for x in parts
    ]
    return batches, np.argsort(order)


def decoding(side: str, work: Work, config: Config, folder: Path) -> Round:
    own, vocabulary, weights, inputs = trained.read(folder)
    weights = {key: torch.from_numpy(x).to(DEVICE) for key, x in weights.items()}
    decoder = (SentenceDecoder if "source" in inputs else Captioner)(side, weights, own)
    options = replace(config.decode, beam=work.beam)
    size = _CPU_BATCH[work.beam] if DEVICE.type == "cpu" else options.batch_size
    batches, places = _batches(inputs, size)
    search = greedy if work.beam == 1 else beam_search
    searches = defaultdict(GraphSearch if side.endswith("graphs") else lambda: search)  # by shape

    @torch.inference_mode()
    def decode() -> tuple[int, list[str]]:
        parts = [searches[batch[0].shape](decoder, batch, options) for batch in batches]
        return len(places), list(map(vocabulary.decode, torch.cat(parts).cpu()[places].tolist()))

    return decode
