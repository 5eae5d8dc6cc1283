"""The best continuations of an image's hypotheses, without sorting through the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.kernels.matmul import IMPOSSIBLE, WORD_BLOCK
from mmcap.text.vocabulary import BOS, PAD, UNK

Logits = Float[Array, "batch beam words"]
Offsets = Float[Array, "batch beam"]
Top = tuple[Float[Array, "batch k"], Int[Array, "batch k"], Int[Array, "batch k"]]


def without_specials(values: Array, tokens: Array) -> Array:
    return jnp.where((tokens == PAD) | (tokens == BOS) | (tokens == UNK), -jnp.inf, values)


def _result(best: Array, parents: Array, tokens: Array) -> Top:
    """Where there are too few continuations, the rest are PAD and score -inf."""
    real = best > IMPOSSIBLE / 2
    return (
        jnp.where(real, best, -jnp.inf),
        jnp.where(real, parents, 0),
        jnp.where(real, tokens, PAD),
    )


def _padded(x: Array, size: int) -> Array:
    spare = [(0, 0)] * (x.ndim - 1) + [(0, max(0, size - x.shape[-1]))]
    return jnp.pad(x, spare, constant_values=-jnp.inf)


def in_blocks(logits: Logits) -> Float[Array, "batch beam blocks block"]:
    count = -(-logits.shape[2] // WORD_BLOCK)
    return _padded(logits, count * WORD_BLOCK).reshape(*logits.shape[:2], count, WORD_BLOCK)


def plain_top_k(logits: Logits, offsets: Offsets, k: int) -> Top:
    """The k largest logits plus their hypothesis's offset, with their hypotheses and tokens.

    No special token is among them. This is the definition that `top_k` is held to.
    """
    batch, beam, words = logits.shape
    totals = without_specials(logits + offsets[..., None], jnp.arange(words)[None, None])
    best, place = lax.top_k(_padded(totals.reshape(batch, beam * words), k), k)
    return _result(best, *jnp.divmod(place, words))


def top_k(logits: Logits, offsets: Offsets, k: int) -> Top:
    """The k best lie in the k blocks of words with the highest maxima, and maxima are cheap."""
    blocks = in_blocks(logits)
    batch, beam, count, _ = blocks.shape
    if beam * count <= k:
        return plain_top_k(logits, offsets, k)
    within, rows = jnp.arange(WORD_BLOCK)[None, None], jnp.arange(batch)[:, None]
    # The special tokens are all in the first block.
    first = without_specials(blocks[:, :, 0], within).max(axis=2)
    maxima = blocks.max(axis=3).at[:, :, 0].set(first) + offsets[..., None]
    parents, block = jnp.divmod(lax.top_k(maxima.reshape(batch, beam * count), k)[1], count)
    tokens = block[..., None] * WORD_BLOCK + within
    totals = blocks[rows, parents, block] + offsets[rows, parents][..., None]
    best, place = lax.top_k(without_specials(totals, tokens).reshape(batch, k * WORD_BLOCK), k)
    chosen, word = jnp.divmod(place, WORD_BLOCK)
    return _result(best, parents[rows, chosen], tokens[rows, chosen, word])
