"""Teacher-forced passes over given sentences: their log-probabilities and hidden states."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mmcap.base import devices, hosts
from mmcap.data.batches import FILLER, Columns, Examples, build_batch, common_width, in_batches
from mmcap.models.base import Captioner
from mmcap.runs.run import Trained

_ROWS = 64


@cache
def _losses(model: Captioner) -> Callable[[Any, Any], np.ndarray]:
    return devices.map_rows(lambda params, batch: model.apply({"params": params}, batch))


@cache
def _last_states(model: Captioner) -> Callable[[Any, Any], np.ndarray]:
    def last_state(params: Any, batch: Any) -> Any:
        hidden: Any = model.apply({"params": params}, batch, method="read")
        last = batch["weights"].sum(axis=1).astype(jnp.int32) - 1
        return hidden[last, jnp.arange(len(last))]

    return devices.map_rows(last_state)


def _each(
    function: Callable[[Any, Any], np.ndarray],
    trained: Trained,
    columns: Columns,
    examples: Examples,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each example's number and result. No sentence is cut, and few shapes are compiled."""
    lengths = np.maximum(examples.tokens.lengths, columns.source_lengths[examples.images])
    items = int(columns.items.max())
    for rows in in_batches(np.argsort(lengths, kind="stable"), devices.padded_rows(_ROWS)):
        real = rows[rows != FILLER]
        steps = common_width(lengths[real].max())
        batch = build_batch(columns, examples, hosts.own_share(rows), items, steps)
        yield from zip(real, function(trained.params, batch), strict=False)


def token_log_probs(trained: Trained, columns: Columns, examples: Examples) -> list[np.ndarray]:
    """The natural log-probability of every token of every example, EOS included."""
    losses = dict(_each(_losses(trained.run.model), trained, columns, examples))
    return [-losses[row][:length] for row, length in enumerate(examples.tokens.lengths)]


def perplexity(members: Sequence[tuple[Trained, Columns]], examples: Examples) -> float:
    """Under the mean of the members' probabilities for each token."""
    each = [np.concatenate(token_log_probs(*member, examples)) for member in members]
    log_probs = np.logaddexp.reduce(each) - np.log(len(each))
    return float(np.exp(-log_probs.mean(dtype=np.float64)))


def last_states(
    trained: Trained, columns: Columns, examples: Examples
) -> Float[np.ndarray, "examples hidden"]:
    """The hidden state after each sentence's last word, before its EOS."""
    states = dict(_each(_last_states(trained.run.model), trained, columns, examples))
    return np.stack([states[row] for row in range(len(examples))])
