"""Decoding in PyTorch, on mmcap's weights.

It looks up E W_x in a table, projects the keys once and shares them among an image's hypotheses,
starts from one hypothesis, takes the top k of each row before merging them, and drops each image
from the batch as soon as none of its hypotheses can win.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.peer.graphs import replayed
from bench.peer.inputs import Inputs
from bench.peer.linear import DEVICE, frozen
from bench.works import Round, Work
from mmcap.config.keys import Config
from mmcap.text.vocabulary import BOS, EOS, PAD, UNK

_CPU_BATCH = {1: 1280, 20: 16}  # images by beam: the fastest of 320, 640 and 1,280 hypotheses
_SPECIALS = [PAD, BOS, UNK]
_STEPS_BETWEEN_CHECKS = 2  # of whether a graph's batch is done, which waits for the device


def _cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    c = torch.addcmul(f.sigmoid_() * c, i.sigmoid_(), g.tanh_())
    return o.sigmoid_() * c.tanh(), c


class Decoder:
    """Arrays have a row for each image and a column for each hypothesis."""

    def __init__(self, side: str, path: Path) -> None:
        self._w = w = {key: torch.from_numpy(x).to(DEVICE) for key, x in np.load(path).items()}
        self._attends = "score" in w
        lstm = "decoder" if self._attends else "layers_0"
        self._layers = {key: frozen(side, x.T) for key, x in w.items() if key.endswith("kernel")}
        self._recur = self._layers[f"{lstm}.state_kernel"]
        self._output = frozen(side, w["output_kernel"], w["output_bias"])
        self._table = self._layers[f"{lstm}.input_kernel"](w["embedding"]) + w[f"{lstm}.bias"]

    def start(self, items: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        """The memory, the first logits, h and c."""
        w, layers, items = self._w, self._layers, items / self._w["scale"].float()
        bos = torch.full((len(items), 1), BOS, device=DEVICE)
        if not self._attends:
            first = layers["layers_0.input_kernel"](layers["project_image.kernel"](items))
            h, c = w["initial_state"][0, :, None, None].expand(-1, len(items), 1, -1).contiguous()
            return [], *self.step([], bos, h, c, first)
        inputs = layers["encoder.input_kernel"](layers["project_item.kernel"](items))
        h = c = torch.zeros_like(inputs[:, :1]).chunk(4, -1)[0].contiguous()
        states = []
        for gates in (inputs + w["encoder.bias"]).split(1, 1):
            h, c = _cell(layers["encoder.state_kernel"](h).add_(gates), c)
            states.append(h)
        values = torch.cat(states, 1)
        memory = [layers["key.kernel"](values), values]
        return memory, *self.step(memory, bos, h, c)

    def step(
        self,
        memory: list[Tensor],
        tokens: Tensor,
        h: Tensor,
        c: Tensor,
        first: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gates = self._recur(h).add_(self._table[tokens])
        h, c = _cell(gates if first is None else gates.add_(first), c)
        read = h
        if memory:
            match = (memory[0][:, None] + self._layers["query.kernel"](h)[:, :, None]).tanh_()
            context = (match @ self._w["score"][:, 0]).softmax(2) @ memory[1]
            read = self._layers["combine.kernel"](torch.cat([h, context], 2))
        return self._output(read), h, c


def greedy(decoder: Decoder, items: Tensor, length: int, _: int) -> Tensor:
    found = torch.full((len(items), length), PAD, device=DEVICE)
    images = torch.arange(len(items), device=DEVICE)
    memory, logits, h, c = decoder.start(items)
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


def beam_search(decoder: Decoder, items: Tensor, length: int, width: int) -> Tensor:
    found = torch.full((len(items), length), PAD, device=DEVICE)
    images, tokens = torch.arange(len(items), device=DEVICE), found[:, None].clone()
    scores = torch.zeros(len(items), 1, device=DEVICE)
    best = torch.full((len(items),), -torch.inf, device=DEVICE)
    memory, logits, h, c = decoder.start(items)
    for t in range(length):
        log_probs, rows = logits.log_softmax(2), torch.arange(len(images), device=DEVICE)
        log_probs[..., _SPECIALS] = -torch.inf
        own, words = log_probs.topk(width, sorted=False)
        scores, chosen = own.add_(scores[..., None]).flatten(1).topk(width)
        last, parents = words.flatten(1).gather(1, chosen), chosen // width
        tokens = tokens[rows[:, None], parents]
        tokens[..., t] = last
        ending, place = scores.masked_fill(last != EOS, -torch.inf).max(1)
        found[images] = torch.where((ending > best)[:, None], tokens[rows, place], found[images])
        best, scores = best.maximum(ending), scores.masked_fill(last == EOS, -torch.inf)
        if t + 1 == length:
            endless = best.isinf()
            found[images[endless]] = tokens[endless, 0]
        elif len(going := (scores.amax(1) > best).nonzero()[:, 0]):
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
        found = torch.where((ending > best)[:, None], tokens[rows, place], found)
        scores = scores.masked_fill(last == EOS, -torch.inf)
        return [last, h, c, tokens, scores, best.maximum(ending), found, here.roll(1)]

    def _advance(self) -> None:
        state, memory = self._buffers[:8], self._buffers[8:]
        after = self._choose(*self._decoder.step(memory, *state[:3]), *state[3:])
        for buffer, new in zip(state, after, strict=True):
            buffer.copy_(new)

    def __call__(self, decoder: Decoder, items: Tensor, length: int, width: int) -> Tensor:
        memory, logits, h, c = decoder.start(items)
        if not self._buffers:
            self._decoder, self._width = decoder, width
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
            if t % _STEPS_BETWEEN_CHECKS == 0 and not (scores.amax(1) > best).any():
                break
            self._replay()
        return torch.where(best.isinf()[:, None], tokens[:, 0], found)


def decoding(side: str, work: Work, config: Config, folder: Path) -> Round:
    inputs, decoder, beam = Inputs(folder, "test"), Decoder(side, folder / "weights.npz"), work.beam
    size = _CPU_BATCH[beam] if DEVICE.type == "cpu" else config.decode.batch_size
    search = greedy if beam == 1 else beam_search
    searches = defaultdict(GraphSearch if side.endswith("graphs") else lambda: search)  # by size

    @torch.inference_mode()
    def decode() -> tuple[int, list[str]]:
        length = config.decode.max_length
        parts = [searches[len(x)](decoder, x, length, beam) for x in inputs.items.split(size)]
        return len(inputs.items), list(map(inputs.vocabulary.decode, torch.cat(parts).tolist()))

    return decode
