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
from bench.peer.linear import DEVICE, trainable
from bench.peer.models import MODELS
from bench.peer.weights import as_torch
from bench.trained import INITIAL, PAD
from bench.works import Round, Work
from mmcap.config.keys import Config


def _start_as_mmcap(model: nn.Module, folder: Path) -> None:
    start = as_torch({key: torch.from_numpy(x) for key, x in np.load(folder / INITIAL).items()})
    for name, weight in model.named_parameters():
        if "bias_hh" in name:  # PyTorch's LSTM has a second bias, and the papers' has one
            weight.requires_grad_(False).zero_()
        else:
            weight.data.copy_(start[name])


def _optimisers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    rate, decay = config.train.learning_rate, 2 * config.train.l2
    if config.train.optimizer == "adam":
        settings = {"weight_decay": decay, "fused": True, "capturable": DEVICE.type == "cuda"}
        if config.train.weight_decay:  # on the matrices only
            groups = [
                {"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": decay}
                for n, decay in ((1, 0), (2, config.train.weight_decay))
            ]
            return [torch.optim.AdamW(groups, rate, **settings)]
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
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    grads = [w.grad.values() if w.grad.is_sparse else w.grad for w in learning]
    fused.grad_scale = (nn.utils.get_total_norm(grads, foreach=True) / limit).clamp_(min=1)
    if words.grad.is_sparse:
        words.grad.values().div_(fused.grad_scale)
    elif isinstance(fused, torch.optim.SGD):  # the embedding then has an optimiser of its own
        words.grad.div_(fused.grad_scale)


def training(side: str, work: Work, config: Config, folder: Path) -> Round:
    torch.manual_seed(config.seed)
    inputs, random, linear = Inputs(folder), np.random.default_rng(0), trainable(side)
    items, counts, padded, lengths = inputs.items, inputs.counts, inputs.tokens, inputs.lengths
    model = MODELS[work.model](len(inputs.vocabulary), items.shape[-1], config, linear).to(DEVICE)
    _start_as_mmcap(model, folder)
    optimisers, size = _optimisers(model, config), config.train.batch_size
    uses_graphs, in_bfloat16 = side.endswith("graphs"), config.train.precision == "bfloat16"
    if uses_graphs:  # merging a sparse gradient's rows waits for the device, which a graph cannot
        model.embedding.sparse = model.packs = False
    weights = [weight.detach() for weight in model.parameters()]
    average = [weight.clone() for weight in weights if config.train.average]
    device_counts = torch.from_numpy(counts).to(DEVICE)
    rounded = torch.autocast(
        DEVICE.type, torch.bfloat16, in_bfloat16, cache_enabled=not uses_graphs
    )
    total = torch.zeros((), device=DEVICE)

    def update(rows: Tensor, shape: tuple[int, int], real: Tensor, own: Tensor | None) -> None:
        """`shape` has the most items and steps, and `own` each row's number of items."""
        tokens = padded[: shape[1] + 1, rows]
        own = device_counts[rows] if own is None else own
        with rounded:
            hidden = model(items[rows, : shape[0]], own, tokens[:-1], real)
            loss = functional.cross_entropy(
                linear(hidden, model.output.weight, model.output.bias),
                tokens[1:].flatten()[real],
                reduction="sum",
                ignore_index=PAD,
                label_smoothing=config.train.label_smoothing,
            )
        model.zero_grad()
        (loss / size).backward()
        if config.train.clip_norm:
            _clip(model, optimisers[0], config.train.clip_norm)
        for optimiser in optimisers:
            optimiser.step()
        if average:
            torch._foreach_lerp_(average, weights, 1 - config.train.average)
        total.add_(loss.detach())

    @cache
    def graph_for(batch: int, shape: tuple[int, int]) -> tuple[Tensor, Callable[[], None]]:
        """A graph has one shape, so it also computes the few logits of padding."""
        rows = torch.zeros(batch, dtype=torch.long, device=DEVICE)
        every = torch.arange(shape[1] * batch, device=DEVICE)
        return rows, replayed(partial(update, rows, shape, every, None))

    most_items = {steps: int(counts[lengths <= steps].max()) for steps in set(lengths.tolist())}

    def epoch() -> tuple[int, float]:
        total.zero_()
        order = np.lexsort((random.random(len(items)), lengths))
        on_device = torch.from_numpy(order).to(DEVICE)
        for start in random.permutation(range(0, len(order), size)):
            rows, chosen = order[start : start + size], on_device[start : start + size]
            # A graph takes the most items of any image with such a caption, so there are few.
            steps = int(lengths[rows].max())
            if uses_graphs:
                fixed, replay = graph_for(len(rows), (most_items[steps], steps))
                fixed.copy_(chosen)
                replay()
            else:
                real = torch.from_numpy(np.flatnonzero(np.arange(steps)[:, None] < lengths[rows]))
                shape, own = (int(counts[rows].max()), steps), torch.from_numpy(counts[rows])
                update(chosen, shape, real.to(DEVICE, non_blocking=True), own)
        return int(lengths.sum()), total.item() / lengths.sum()

    return epoch
