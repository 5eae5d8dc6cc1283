"""Running a search on a model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.config import DecodeConfig
from mmcap.decoding.search import Images, beam_search, greedy
from mmcap.errors import MmcapError
from mmcap.models.base import Captioner


def _attention(
    model: Captioner, variables: Any, memory: Any, state: Any, tokens: Int[Array, "batch length"]
) -> Float[Array, "batch 1 length items"]:
    """Read the tokens again, keeping the weights. The search itself then carries none."""

    def step(state: Any, token: Array) -> tuple[Any, Any]:
        result: Any = model.apply(variables, memory, state, token[:, None], method="step")
        return result[1:]

    state, first = step(state, tokens[:, 0])
    if first is None:
        raise MmcapError("this model has no attention. Leave out --attention.")
    later = lax.scan(step, state, tokens[:, 1:].T)[1]
    return jnp.concatenate([first[None], later]).transpose(1, 2, 0, 3)


def decode(
    model: Captioner,
    config: DecodeConfig,
    n_best: int | None,
    attention: bool,
    slots: int | None,
    variables: Any,
    inputs: Mapping[str, Any],
) -> dict[str, Array | None]:
    """Caption a batch, whose "tokens" are a column of BOS, advancing `slots` images at a time.

    Gives "tokens" of shape (batch, hypotheses, length); with `n_best`, their "scores"; and with
    `attention`, the weights behind each token of the best hypothesis.
    """
    encoded: Any = model.apply(variables, inputs, method="encode")
    memory, state = encoded[0], jax.tree.map(lambda x: x[:, None], encoded[1])

    def step(state: Any, tokens: Array, images: Images) -> tuple[Any, Any]:
        own = jax.tree.map(lambda x: x[images], memory)
        result: Any = model.apply(variables, own, state, tokens, method="step")
        return model.apply(variables, result[0], method="logits"), result[1]

    search = (step, state, inputs["tokens"].shape[0], config.max_length)
    if config.beam == 1 and n_best is None:
        tokens, scores = greedy(*search, slots), None
    else:
        options = (config.beam, config.length_penalty, n_best or 1, slots)
        tokens, scores = beam_search(*search, *options)
    weights = None
    if attention:
        read = jnp.concatenate([inputs["tokens"], tokens[:, 0, :-1]], axis=1)
        weights = _attention(model, variables, memory, state, read)
    return {"tokens": tokens, "scores": scores, "attention": weights}
