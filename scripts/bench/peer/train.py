"""Training in PyTorch.

It uses the fused `nn.LSTM`, batches sorted by length and each padded only to its own longest
caption, logits for real tokens only, and a fused optimiser. Its data sits on the device from the
start, and it never waits for a result within an epoch.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.peer.graphs import replayed
from bench.peer.inputs import Inputs
from bench.peer.linear import DEVICE, Linear, trainable
from bench.works import Round, Work
from mmcap.config.keys import Config
from mmcap.text.vocabulary import BOS, PAD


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

    def forward(self, items: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        """States at the flat positions `real` of the (steps, batch) tokens."""
        x = self.drop(self.embedding(tokens))
        x[0] += self.drop(self.linear(items[:, 0], self.image.weight))
        h, c = self.start.expand(-1, -1, len(items), -1).contiguous()
        return self.lstm(x, (h, c))[0].flatten(0, 1).index_select(0, real)


class Mat(nn.Module):
    """Every generated image has all its objects, so nothing is packed or masked."""

    def __init__(self, words: int, features: int, config: Config, linear: Linear) -> None:
        super().__init__()
        hidden, self.linear = config.model.hidden, linear
        self.embedding = nn.Embedding(words, hidden, sparse=config.train.optimizer == "sgd")
        self.item = nn.Linear(features, hidden, bias=False)
        self.encoder, self.decoder = nn.LSTM(hidden, hidden), nn.LSTM(hidden, hidden)
        self.key, self.query = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.score = nn.Linear(hidden, 1, bias=False)
        self.combine = nn.Linear(2 * hidden, hidden, bias=False)
        self.output = nn.Linear(hidden, words)
        self.drop = nn.Dropout(config.model.dropout)

    def forward(self, items: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        values, state = self.encoder(self.drop(self.linear(items, self.item.weight)).swapaxes(0, 1))
        d = self.decoder(self.drop(self.embedding(tokens)), state)[0]
        keys, queries = self.linear(values, self.key.weight), self.linear(d, self.query.weight)
        weights = ((keys[None] + queries[:, None]).tanh_() @ self.score.weight[0]).softmax(1)
        context = torch.einsum("tib,ibh->tbh", weights, values)
        both = torch.cat([d, context], 2).flatten(0, 1).index_select(0, real)
        return self.drop(self.linear(both, self.combine.weight))


def _optimisers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    rate, decay = config.train.learning_rate, 2 * config.train.l2
    if config.train.optimizer == "adam":
        settings = {"weight_decay": decay, "fused": True, "capturable": DEVICE.type == "cuda"}
        return [torch.optim.Adam(model.parameters(), rate, **settings)]
    dense = [weight for name, weight in model.named_parameters() if "embedding" not in name]
    return [
        torch.optim.SGD(dense, rate, fused=True),
        torch.optim.SGD([model.embedding.weight], rate),
    ]


def _clip(model: nn.Module, fused: torch.optim.Optimizer, limit: float) -> None:
    """The fused optimiser divides by `grad_scale` as it goes, which saves a pass."""
    if (words := model.embedding.weight).grad.is_sparse:
        words.grad = words.grad.coalesce()
    grads = [w.grad.values() if w.grad.is_sparse else w.grad for w in model.parameters()]
    fused.grad_scale = (nn.utils.get_total_norm(grads, foreach=True) / limit).clamp_(min=1)
    if words.grad.is_sparse:
        words.grad.values().div_(fused.grad_scale)
    elif isinstance(fused, torch.optim.SGD):  # the embedding then has an optimiser of its own
        words.grad.div_(fused.grad_scale)


def training(side: str, work: Work, config: Config, folder: Path) -> Round:
    torch.manual_seed(config.seed)
    inputs, random, linear = Inputs(folder, "train"), np.random.default_rng(0), trainable(side)
    captions = [inputs.vocabulary.encode(texts[0]) for texts in inputs.split.captions("en")]
    lengths, items = np.array(list(map(len, captions))), inputs.items
    padded = nn.utils.rnn.pad_sequence([torch.tensor([BOS, *ids]) for ids in captions]).to(DEVICE)
    kind = Mat if work.model == "mat" else Elliott
    model = kind(len(inputs.vocabulary), items.shape[2], config, linear).to(DEVICE)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.xavier_uniform_(weight)
    optimisers, size = _optimisers(model, config), config.train.batch_size
    uses_graphs, in_bfloat16 = side.endswith("graphs"), config.train.precision == "bfloat16"
    if uses_graphs:  # merging a sparse gradient's rows waits for the device, which a graph cannot
        model.embedding.sparse = False
    rounded = torch.autocast(
        DEVICE.type, torch.bfloat16, in_bfloat16, cache_enabled=not uses_graphs
    )
    total = torch.zeros((), device=DEVICE)

    def update(rows: Tensor, steps: int, real: Tensor) -> None:
        tokens = padded[: steps + 1, rows]
        with rounded:
            hidden = model(items[rows], tokens[:-1], real)
            logits = linear(hidden, model.output.weight, model.output.bias)
            targets = tokens[1:].flatten()[real]
            loss = functional.cross_entropy(logits, targets, reduction="sum", ignore_index=PAD)
        model.zero_grad()
        (loss / size).backward()
        if config.train.clip_norm:
            _clip(model, optimisers[0], config.train.clip_norm)
        for optimiser in optimisers:
            optimiser.step()
        total.add_(loss.detach())

    @cache
    def graph_for(batch: int, steps: int) -> tuple[Tensor, Callable[[], None]]:
        """A graph has one shape, so it also computes the few logits of padding."""
        rows = torch.zeros(batch, dtype=torch.long, device=DEVICE)
        every = torch.arange(steps * batch, device=DEVICE)
        return rows, replayed(partial(update, rows, steps, every))

    def epoch() -> tuple[int, float]:
        total.zero_()
        order = np.lexsort((random.random(len(items)), lengths))
        on_device = torch.from_numpy(order).to(DEVICE)
        for start in random.permutation(range(0, len(order), size)):
            own, chosen = lengths[order[start : start + size]], on_device[start : start + size]
            if uses_graphs:
                rows, replay = graph_for(len(own), int(own.max()))
                rows.copy_(chosen)
                replay()
            else:
                real = torch.from_numpy(np.flatnonzero(np.arange(own.max())[:, None] < own))
                update(chosen, int(own.max()), real.to(DEVICE, non_blocking=True))
        return int(lengths.sum()), total.item() / lengths.sum()

    return epoch
