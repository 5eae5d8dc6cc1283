"""Running a search on a model, or on an ensemble of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.config.keys import DecodeConfig, Sampling
from mmcap.decoding.search import Images, Step, beam_search, greedy, sample
from mmcap.models.base import Captioner


@dataclass(frozen=True)
class Search:
    """How to decode, and what to return beside the best tokens."""

    settings: DecodeConfig
    n_best: int | None = None
    attention: bool = False
    sampling: Sampling | None = None  # in place of the beam; `n_best` is then a number of samples


class _Reader:
    """A model that has encoded a batch."""

    def __init__(self, model: Captioner, variables: Any, inputs: Mapping[str, Any]) -> None:
        self._model, self._variables = model, variables
        self._memory, state = self._call("encode", inputs)
        self.start = jax.tree.map(lambda x: x[:, None], state)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._model.apply(self._variables, *arguments, method=method)

    def step(self, state: Any, tokens: Array, images: Images) -> tuple[Array, Any]:
        memory = jax.tree.map(lambda x: x[images], self._memory)
        hidden, state, _ = self._call("step", memory, state, tokens)
        return self._call("logits", hidden), state

    def attention(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch 1 length items"]:
        """Read the tokens again, keeping the weights. The search itself then carries none."""

        def step(state: Any, token: Array) -> tuple[Any, Any]:
            return self._call("step", self._memory, state, token[:, None])[1:]

        state, first = step(self.start, tokens[:, 0])
        later = lax.scan(step, state, tokens[:, 1:].T)[1]
        return jnp.concatenate([first[None], later]).transpose(1, 2, 0, 3)


def _ensemble(steps: Sequence[Step]) -> Step:
    """One step function, whose probabilities are the mean of these. Its state is a list."""

    def step(states: Any, tokens: Array, images: Images) -> tuple[Array, Any]:
        results = [one(state, tokens, images) for one, state in zip(steps, states, strict=True)]
        logits, states = map(list, zip(*results, strict=True))
        if len(logits) == 1:
            return logits[0], states
        return jax.nn.logsumexp(jnp.stack(list(map(jax.nn.log_softmax, logits))), axis=0), states

    return step


def decode(
    models: Sequence[Captioner],
    search: Search,
    slots: int | None,
    variables: Sequence[Any],
    inputs: Sequence[Mapping[str, Any]],
) -> dict[str, Array | None]:
    """Caption a batch, advancing `slots` images at a time. Each model has its own inputs.

    Their "tokens" are a column of BOS, and for sampling the first's "draws" are those of `sample`.
    Gives "tokens" of shape (batch, hypotheses, length); with `n_best`, their "scores"; and with
    `attention`, the first model's weights behind each token of the first hypothesis.
    """
    readers = [_Reader(*member) for member in zip(models, variables, inputs, strict=True)]
    start = _ensemble([reader.step for reader in readers]), [reader.start for reader in readers]
    config, first = search.settings, inputs[0]["tokens"]
    size, no_repeat = (first.shape[0], config.max_length), config.no_repeat
    if search.sampling is not None:
        tokens, scores = sample(*start, inputs[0]["draws"], search.sampling, slots, no_repeat)
    elif config.beam == 1 and search.n_best is None:
        tokens, scores = greedy(*start, *size, slots, no_repeat), None
    else:
        tokens, scores = beam_search(
            *start, *size, config.beam, config.length_penalty, search.n_best or 1, slots, no_repeat
        )
    weights = None
    if search.attention:
        weights = readers[0].attention(jnp.concatenate([first, tokens[:, 0, :-1]], axis=1))
    return {"tokens": tokens, "scores": scores if search.n_best else None, "attention": weights}
