"""Teacher-forced passes over given sentences: their log-probabilities and hidden states."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mmcap.base import devices, hosts
from mmcap.data.batches import FILLER, Examples, SplitInputs, build_batch, by_length
from mmcap.data.stream import prefetched
from mmcap.kernels.precision import matmul_precision
from mmcap.models.base import Captioner
from mmcap.runs.run import Trained

# The most rows and tokens in a batch. An accelerator needs larger batches to be kept busy.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (64, 8192), (512, 16384)


@cache
def _losses(model: Captioner) -> Callable[[Any, Any], np.ndarray]:
    def losses(params: Any, batch: Any) -> Any:
        with matmul_precision("float32"):
            return model.apply({"params": params}, batch, method="token_losses")

    return devices.map_rows(losses)


@cache
def _last_states(model: Captioner) -> Callable[[Any, Any], np.ndarray]:
    def last_state(params: Any, batch: Any) -> Any:
        with matmul_precision("float32"):
            outputs: Any = model.apply({"params": params}, batch, method="outputs")
        last = batch["weights"].sum(axis=1).astype(jnp.int32) - 1
        return outputs.hidden[jnp.arange(len(last)), last]

    return devices.map_rows(last_state)


def _each(
    function: Callable[[Any, Any], np.ndarray],
    trained: Trained,
    inputs: SplitInputs,
    examples: Examples,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each example's number and result. No sentence is cut, and few shapes are compiled."""
    lengths = np.maximum(examples.tokens.lengths, inputs.source_lengths[examples.images])
    items = int(inputs.items.max())
    size, budget = _CPU_LIMITS if devices.on_cpu() else _ACCELERATOR_LIMITS
    batches = (
        (rows, build_batch(inputs, examples, hosts.own_share(rows), items, steps))
        for rows, steps in by_length(lengths, devices.padded_rows(size), budget, jax.device_count())
    )
    for rows, batch in prefetched(batches):
        yield from zip(rows[rows != FILLER], function(trained.params, batch), strict=False)


def token_log_probs(trained: Trained, inputs: SplitInputs, examples: Examples) -> list[np.ndarray]:
    """The natural log-probability of every token of every example, EOS included."""
    losses = dict(_each(_losses(trained.run.model), trained, inputs, examples))
    return [-losses[row][:length] for row, length in enumerate(examples.tokens.lengths)]


def perplexity(members: Sequence[tuple[Trained, SplitInputs]], examples: Examples) -> float:
    """Under the mean of the members' probabilities for each token."""
    each = [np.concatenate(token_log_probs(*member, examples)) for member in members]
    log_probs = np.logaddexp.reduce(each) - np.log(len(each))
    return float(np.exp(-log_probs.mean(dtype=np.float64)))


def last_states(
    trained: Trained, inputs: SplitInputs, examples: Examples
) -> Float[np.ndarray, "examples hidden"]:
    """The hidden state after each sentence's last word, before its EOS."""
    states = dict(_each(_last_states(trained.run.model), trained, inputs, examples))
    return np.stack([states[row] for row in range(len(examples))])
