"""One step of each model in PyTorch, on mmcap's weights.

Arrays have a row for each image and a column for each hypothesis. `start` returns the memory, the
first logits, h and c, and `step` the last three.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from bench.peer.linear import DEVICE, frozen, trainable
from bench.peer.models import EPSILON, Translator
from bench.peer.weights import as_torch
from bench.trained import BOS
from mmcap.config.keys import Config

Weights = Mapping[str, Tensor]


def _cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, -1)
    c = torch.addcmul(f.sigmoid_() * c, i.sigmoid_(), g.tanh_())
    return o.sigmoid_() * c.tanh(), c


def _bos(rows: int) -> Tensor:
    return torch.full((rows, 1), BOS, device=DEVICE)


def _mask(present: Tensor) -> Tensor:
    """What to add to the scores of attention."""
    return torch.where(present, 0.0, -torch.inf)


class Captioner:
    """Elliott's model or MAT. It looks up E W_x in a table, and projects the keys only once."""

    def __init__(self, side: str, w: Weights, config: Config) -> None:
        self._w, self._attends = w, "score" in w
        lstm = "decoder" if self._attends else "layers_0"
        self._layers = {key: frozen(side, x.T) for key, x in w.items() if key.endswith("kernel")}
        self._recur = self._layers[f"{lstm}.state_kernel"]
        self._output = frozen(side, w["output_kernel"], w["output_bias"])
        self._table = self._layers[f"{lstm}.input_kernel"](w["embedding"]) + w[f"{lstm}.bias"]

    def start(self, items: Tensor, counts: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        w, layers, rows = self._w, self._layers, len(items)
        if not self._attends:
            first = layers["layers_0.input_kernel"](layers["project_image.kernel"](items))
            h, c = w["initial_state"][0, :, None, None].expand(-1, rows, 1, -1).contiguous()
            return [], *self.step([], _bos(rows), h, c, first)
        inputs = layers["encoder.input_kernel"](layers["project_item.kernel"](items))
        h = c = torch.zeros_like(inputs[:, :1]).chunk(4, -1)[0].contiguous()
        states = []
        for gates in (inputs + w["encoder.bias"]).split(1, 1):
            h, c = _cell(layers["encoder.state_kernel"](h).add_(gates), c)
            states.append((h, c))
        values, cells = (torch.cat(part, 1) for part in zip(*states, strict=True))
        h, c = (x.take_along_dim(counts[:, None, None] - 1, 1) for x in (values, cells))
        present = torch.arange(items.shape[1], device=DEVICE) < counts[:, None, None]
        memory = [layers["key.kernel"](values), values, _mask(present)]
        return memory, *self.step(memory, _bos(rows), h, c)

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
            keys, values, mask = memory
            match = (keys[:, None] + self._layers["query.kernel"](h)[:, :, None]).tanh_()
            context = (match @ self._w["score"][:, 0]).add_(mask).softmax(2) @ values
            read = self._layers["combine.kernel"](torch.cat([h, context], 2))
        return self._output(read), h, c


class SentenceDecoder:
    """The translator. Its h and c hold all layers', and its first layer's input is in a table."""

    def __init__(self, side: str, w: Weights, config: Config) -> None:
        self._w, self._depth = w, config.model.layers
        self._model = Translator(len(w["embedding"]), 0, config, trainable(side)).to(DEVICE).eval()
        named = as_torch(w)
        for name, weight in self._model.named_parameters():
            weight.data.copy_(named.get(name, 0))  # PyTorch's LSTM has a second bias
        self._layers = {key: frozen(side, x.T) for key, x in w.items() if key.endswith("kernel")}
        self._output = frozen(side, w["embedding"], w["output_bias"])
        self._words = (w["embedding"] + w["languages"]) * config.model.hidden**0.5
        self._table = self._gates(0, self._words)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        scale, bias = self._w[f"{name}.scale"], self._w[f"{name}.bias"]
        return functional.layer_norm(x, scale.shape, scale, bias, EPSILON)

    def _gates(self, depth: int, x: Tensor) -> Tensor:
        name = f"recurrence_{depth}"
        gates = self._layers[f"{name}.lstm.input_kernel"](self._norm(f"{name}.norm", x))
        return gates.add_(self._w[f"{name}.lstm.bias"])

    def start(self, items: Tensor, counts: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        words, present, summary = self._model.encode(items, counts)
        memory, depths = [_mask(present.T[:, None, None]).contiguous()], range(self._depth)
        for block in (self._model.get_submodule(f"attention_{n}") for n in depths):
            memory += [self._model.by_head(words, x).contiguous() for x in (block.key, block.value)]
        c = torch.cat([self._layers[f"recurrence_{n}.first.kernel"](summary) for n in depths], 1)
        return memory, *self.step(memory, _bos(len(items)), c.tanh()[:, None], c[:, None])

    def step(
        self, memory: list[Tensor], tokens: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        layers, x, states = self._layers, self._words[tokens], []
        before = zip(h.chunk(self._depth, 2), c.chunk(self._depth, 2), strict=True)
        for n, (h, c) in enumerate(before):
            gates = self._gates(n, x) if n else self._table[tokens]
            h, c = _cell(layers[f"recurrence_{n}.lstm.state_kernel"](h).add_(gates), c)
            states.append((h, c))
            x += layers[f"recurrence_{n}.out.kernel"](h)
            keys, values = memory[1 + 2 * n : 3 + 2 * n]
            query = layers[f"attention_{n}.query.kernel"](self._norm(f"attention_{n}.norm", x))
            query = query.unflatten(2, (keys.shape[1], -1)).swapaxes(1, 2)
            context = functional.scaled_dot_product_attention(query, keys, values, memory[0])
            x += layers[f"attention_{n}.out.kernel"](context.swapaxes(1, 2).flatten(2))
        x += layers["finish.down.kernel"](
            layers["finish.up.kernel"](self._norm("finish.norm", x)).relu_()
        )
        h, c = (torch.cat(part, 2) for part in zip(*states, strict=True))
        return self._output(self._norm("output_norm", x)), h, c


Decoder = Captioner | SentenceDecoder
