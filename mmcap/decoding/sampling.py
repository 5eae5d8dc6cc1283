"""Drawing a token at random.

Each token takes two uniform numbers. One picks a block of words and the other a word in that
block, whereas Gumbel noise would need a random number for every word.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mmcap.decoding.options import DecodeOptions
from mmcap.kernels.top_k import IMPOSSIBLE, WORD_BLOCK, Logits, in_blocks, without_specials
from mmcap.text.vocabulary import SpecialTokens

Draws = Float[Array, "batch samples length 2"]


def draws_shape(options: DecodeOptions) -> tuple[int, int, int]:
    """The uniform numbers that one image needs."""
    return options.mbr or options.hypotheses, options.max_length, 2


def seeded_draws(options: DecodeOptions, index: Int[Array, " batch"]) -> Draws:
    """Uniform numbers that depend only on the seed and on each image's index."""
    key = jax.random.key(options.seed)  # type: ignore[arg-type]

    def own(image: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, image), draws_shape(options))

    return jax.vmap(own)(index)


def _pick(
    odds: Float[Array, "batch beam choices"], draws: Float[Array, "batch beam"]
) -> Int[Array, "batch beam"]:
    reached = odds.cumsum(axis=2)
    return jnp.argmax((reached >= draws[..., None] * reached[..., -1:]) & (odds > 0), axis=2)


def draw(
    logits: Logits, draws: Float[Array, "batch beam 2"], temperature: Any, special: SpecialTokens
) -> Int[Array, "batch beam"]:
    """Sample from softmax(logits / temperature) over the tokens that may be written."""
    logits = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    logits = jnp.where(logits > IMPOSSIBLE / 2, logits, -jnp.inf)  # at any temperature
    odds = jnp.exp(in_blocks(logits - logits.max(axis=2, keepdims=True)) / temperature)
    block = _pick(odds.sum(axis=3), draws[..., 0])
    within = jnp.take_along_axis(odds, block[..., None, None], axis=2)[:, :, 0]
    token = block * WORD_BLOCK + _pick(within, draws[..., 1])
    return jnp.where(logits.max(axis=2) > -jnp.inf, token, special.pad)
