"""Teacher-forced passes over given sentences: their log-probabilities and hidden states."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mmcap.data.batches import FILLER, Examples, SplitInputs, build_batch, by_length
from mmcap.data.stream import prefetched
from mmcap.distributed import devices, hosts
from mmcap.kernels.matmul import matmul_precision
from mmcap.models.base import Captioner

if TYPE_CHECKING:
    from mmcap.inference.model import Model

# The most rows and tokens in a batch. An accelerator needs larger batches to be kept busy.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (64, 8192), (512, 16384)
_MOST_LOGITS = 1 << 27


@cache
def _losses(module: Captioner, harsh: bool) -> Callable[[Any, Any], np.ndarray]:
    def losses(params: Any, batch: Any) -> Any:
        with matmul_precision("float32"):
            if not harsh:
                return module.apply({"params": params}, batch, method="token_losses")
            outputs: Any = module.apply({"params": params}, batch, method="outputs")
        # UNK stands for all rare words together, so it is likelier than many a known word.
        word_losses = -jax.nn.log_softmax(outputs.logits).at[..., list(module.special)].set(0)
        highest = jnp.maximum(outputs.losses, word_losses.max(axis=2))
        return jnp.where(batch["targets"] == module.special.unk, highest, outputs.losses)

    return devices.map_rows(losses)


@cache
def _last_states(module: Captioner) -> Callable[[Any, Any], np.ndarray]:
    def last_state(params: Any, batch: Any) -> Any:
        with matmul_precision("float32"):
            outputs: Any = module.apply({"params": params}, batch, method="outputs")
        last = batch["weights"].sum(axis=1).astype(jnp.int32) - 1
        return outputs.hidden[jnp.arange(len(last)), last]

    return devices.map_rows(last_state)


def _each(
    function: Callable[[Any, Any], np.ndarray],
    model: "Model",
    inputs: SplitInputs,
    examples: Examples,
) -> list[np.ndarray]:
    """Each example's result. No sentence is cut, and few shapes are compiled."""
    lengths = np.maximum(examples.tokens.lengths, inputs.source_lengths[examples.images])
    items = int(inputs.items.max())
    size, budget = _CPU_LIMITS if devices.on_cpu() else _ACCELERATOR_LIMITS
    budget = min(budget, _MOST_LOGITS // len(model.vocabulary) * jax.device_count())
    batches = (
        (rows, build_batch(inputs, examples, hosts.own_share(rows), items, steps))
        for rows, steps in by_length(lengths, devices.padded_rows(size), budget, jax.device_count())
    )
    found: dict[int, np.ndarray] = {}
    for rows, batch in prefetched(batches):
        found.update(zip(rows[rows != FILLER], function(model.all_weights, batch), strict=False))
    return [found[row] for row in range(len(examples))]


def token_log_probs(
    model: "Model", inputs: Sequence[SplitInputs], examples: Examples, harsh: bool = False
) -> list[np.ndarray]:
    """The natural log of the members' mean probability for every token of every example.

    With `harsh`, an unknown word is no likelier than the least likely word of the vocabulary.
    """
    each = []
    for member, own in zip(model.members, inputs, strict=True):
        rows = examples.joined() if member.module.joins_captions else examples
        losses = _each(_losses(member.module, harsh), member, own, rows)
        real = [x[:length] for x, length in zip(losses, rows.tokens.lengths, strict=True)]
        each.append(np.split(-np.concatenate(real), examples.tokens.offsets[1:-1]))
    return [np.logaddexp.reduce(own) - math.log(len(own)) for own in zip(*each, strict=True)]


def perplexity(model: "Model", inputs: Sequence[SplitInputs], examples: Examples) -> float:
    log_probs = np.concatenate(token_log_probs(model, inputs, examples))
    return float(np.exp(-log_probs.mean(dtype=np.float64)))


def last_states(
    model: "Model", inputs: SplitInputs, examples: Examples
) -> Float[np.ndarray, "examples hidden"]:
    """The hidden state after each sentence's last word, before its EOS."""
    return np.stack(_each(_last_states(model.module), model, inputs, examples))
