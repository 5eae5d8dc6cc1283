"""The models in PyTorch, for training.

`forward` takes each row's items, their number, and the (steps, batch) tokens. It returns what the
output layer reads at the flat positions `real`. The numbers are on the host if they may set shapes,
and on the device within a CUDA graph, where they may not.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.peer.linear import Linear
from bench.trained import EOS, UNK
from mmcap.config.keys import Config

EPSILON = 1e-6  # Flax's, in a layer norm


class Elliott(nn.Module):
    def __init__(self, words: int, features: int, config: Config, linear: Linear) -> None:
        super().__init__()
        hidden, self.linear = config.model.hidden, linear
        self.embedding = nn.Embedding(words, hidden)
        self.image = nn.Linear(features, hidden, bias=False)
        self.lstm = nn.LSTM(hidden, hidden)
        self.start = nn.Parameter(torch.zeros(2, 1, 1, hidden))
        self.output = nn.Linear(hidden, words)
        self.drop = nn.Dropout(config.model.dropout)

    def forward(self, items: Tensor, counts: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        x = self.drop(self.embedding(tokens))
        x[0] += self.drop(self.linear(items[:, 0], self.image.weight))
        h, c = self.start.expand(-1, -1, len(items), -1).contiguous()
        return self.lstm(x, (h, c))[0].flatten(0, 1).index_select(0, real)


class Mat(nn.Module):
    def __init__(self, words: int, features: int, config: Config, linear: Linear) -> None:
        super().__init__()
        hidden, self.linear, self.packs = config.model.hidden, linear, True
        self.embedding = nn.Embedding(words, hidden, sparse=config.train.optimizer == "sgd")
        self.item = nn.Linear(features, hidden, bias=False)
        self.encoder, self.decoder = nn.LSTM(hidden, hidden), nn.LSTM(hidden, hidden)
        self.key, self.query = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.score = nn.Linear(hidden, 1, bias=False)
        self.combine = nn.Linear(2 * hidden, hidden, bias=False)
        self.output = nn.Linear(hidden, words)
        self.drop = nn.Dropout(config.model.dropout)

    def _packed(self, items: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """Encode the real items only. Return the values, their keys and the last state."""
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(items, counts, batch_first=True, enforce_sorted=False)
        x = self.drop(self.linear(packed.data, self.item.weight))
        values, state = self.encoder(packed._replace(data=x))
        both = torch.cat([values.data, self.linear(values.data, self.key.weight)], 1)
        return *rnn.pad_packed_sequence(values._replace(data=both))[0].chunk(2, 2), state

    def _masked(self, items: Tensor, present: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The same in fixed shapes, by the fused cell. `nn.LSTM` gives only the very last c."""
        x = self.drop(self.linear(items, self.item.weight)).swapaxes(0, 1)
        h, c, states = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for inputs in x:
            h, c = torch.lstm_cell(inputs, (h, c), *self.encoder.all_weights[0])
            states.append((h, c))
        values, cells = map(torch.stack, zip(*states, strict=True))
        last = (present.sum(0) - 1)[None, :, None].expand(1, -1, h.shape[1])
        state = (values.gather(0, last), cells.gather(0, last))
        return values, self.linear(values, self.key.weight), state

    def forward(self, items: Tensor, counts: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        places = torch.arange(items.shape[1], device=items.device)
        present = places[:, None] < counts.to(items.device, non_blocking=True)
        values, keys, state = (
            self._packed(items, counts) if self.packs else self._masked(items, present)
        )
        d = self.decoder(self.drop(self.embedding(tokens)), state)[0]
        queries = self.linear(d, self.query.weight)
        scores = (keys[None] + queries[:, None]).tanh_() @ self.score.weight[0]
        weights = scores.masked_fill(~present, -torch.inf).softmax(1)
        context = torch.einsum("tib,ibh->tbh", weights, values)
        both = torch.cat([d, context], 2).flatten(0, 1).index_select(0, real)
        return self.drop(self.linear(both, self.combine.weight))


class Translator(nn.Module):
    """Its items are source tokens. Its layers have the names of mmcap's."""

    def __init__(self, words: int, features: int, config: Config, linear: Linear) -> None:
        super().__init__()
        hidden, self.linear, self.config = config.model.hidden, linear, config
        self.embedding, self.output = nn.Embedding(words, hidden), nn.Linear(hidden, words)
        self.output.weight = self.embedding.weight
        self.languages = nn.Parameter(torch.zeros(1, hidden))
        self.words_norm, self.output_norm = (nn.LayerNorm(hidden, EPSILON) for _ in range(2))
        self.drop = nn.Dropout(config.model.dropout)

        def block(*squares: str, **others: nn.Module) -> nn.ModuleDict:
            layers = {name: nn.Linear(hidden, hidden, bias=False) for name in squares}
            return nn.ModuleDict({"norm": nn.LayerNorm(hidden, EPSILON), **layers, **others})

        for depth in range(config.model.layers):
            left, right = (nn.LSTM(hidden, hidden // 2) for _ in range(2))
            self.add_module(f"encoder_{depth}", block("out", left=left, right=right))
            lstm = nn.LSTM(hidden, hidden)
            self.add_module(f"recurrence_{depth}", block("first", "out", lstm=lstm))
            self.add_module(f"attention_{depth}", block("query", "key", "value", "out"))
        up, down = nn.Linear(hidden, 2 * hidden, False), nn.Linear(2 * hidden, hidden, False)
        self.finish = block(up=up, down=down)

    def _blocks(self, kind: str) -> list[nn.Module]:
        return [self.get_submodule(f"{kind}_{n}") for n in range(self.config.model.layers)]

    def encode(self, source: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The (words, batch) states, which of them are real, and their mean."""
        source, counts = source.T, counts.to(source.device, non_blocking=True)
        places = torch.arange(len(source), device=source.device)[:, None]
        if self.training and (share := self.config.data.mask_source):
            hidden = (torch.rand(source.shape, device=source.device) < share) & (source > EOS)
            source = source.masked_fill(hidden, UNK)
        x = self.drop(self.embedding(source) * self.config.model.hidden**0.5)
        # Reversing each sentence keeps the LSTM fused, which packing them would not on a CPU.
        order, present = ((counts - 1 - places) % len(source))[..., None], places < counts
        for block in self._blocks("encoder"):
            y = block.norm(x)
            backward = block.right(y.take_along_dim(order, 0))[0].take_along_dim(order, 0)
            both = torch.cat([block.left(y)[0], backward], 2)
            x = x + self.drop(self.linear(both, block.out.weight))
        x = self.words_norm(x)
        return x, present, (x * (present / counts)[..., None]).sum(0)

    def by_head(self, x: Tensor, layer: nn.Linear) -> Tensor:
        heads = self.config.model.heads
        return self.linear(x, layer.weight).unflatten(2, (heads, -1)).permute(1, 2, 0, 3)

    def forward(self, items: Tensor, counts: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        words, present, summary = self.encode(items, counts)
        summary, seen = self.drop(summary), present.T[:, None, None].contiguous()
        x = self.drop((self.embedding(tokens) + self.languages) * words.shape[2] ** 0.5)
        for rnn, block in zip(self._blocks("recurrence"), self._blocks("attention"), strict=True):
            c = self.linear(summary, rnn.first.weight)[None]
            x = x + self.drop(self.linear(rnn.lstm(rnn.norm(x), (c.tanh(), c))[0], rnn.out.weight))
            context = functional.scaled_dot_product_attention(
                self.by_head(block.norm(x), block.query),
                self.by_head(words, block.key),
                self.by_head(words, block.value),
                seen,
            )
            x = x + self.drop(self.linear(context.permute(2, 0, 1, 3).flatten(2), block.out.weight))
        x = x.flatten(0, 1).index_select(0, real)
        inner = self.linear(self.finish.norm(x), self.finish.up.weight).relu()
        return self.output_norm(x + self.drop(self.linear(inner, self.finish.down.weight)))


MODELS = {"mlm": Elliott, "mat": Mat, "translator": Translator}
