"""Scheduled sampling (Bengio et al., 2015): training a model on some of its own tokens.

The tokens are sampled in a first teacher-forced pass, for all steps at once, as in Mihaylova and
Martins (2019). So it works for every model, and needs no loop over the steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mmcap.config.keys import TrainConfig
from mmcap.decoding.sampling import draw
from mmcap.models.base import Captioner, Params
from mmcap.text.vocabulary import PAD, SpecialTokens


def mixed_tokens(
    model: Captioner, config: TrainConfig, params: Params, batch: Any, step: Any, key: Array
) -> Int[Array, "batch steps"]:
    """The decoder's input, with a share of its tokens replaced by the model's predictions."""
    share = config.scheduled_sampling * jnp.minimum(1, (step + 1) / config.scheduled_sampling_steps)
    tokens = jnp.asarray(batch["tokens"])
    numbers = jax.random.uniform(key, (*tokens.shape, 3))
    logits: Any = model.apply({"params": params}, batch)
    sampled = draw(logits, numbers[..., :2], 1.0, SpecialTokens())
    predicted = jnp.concatenate([tokens[:, :1], sampled[:, :-1]], axis=1)
    return jnp.where((numbers[..., 2] < share) & (tokens != PAD), predicted, tokens)
