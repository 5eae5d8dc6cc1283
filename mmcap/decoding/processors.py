"""Logits processors: the constraints on the token that a hypothesis may take next."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mmcap.decoding.options import DecodeOptions
from mmcap.kernels.top_k import IMPOSSIBLE, Logits, without_specials
from mmcap.text.vocabulary import SpecialTokens

Rows = Array | slice  # an index into the batch
_HIGHEST_BIT = 29  # of a float32 that is at most 1


class Prefix(NamedTuple):
    """What a logits processor knows of the hypotheses.

    Attributes:
        tokens: Of shape (rows, hypotheses, max_length): the tokens so far, and then padding.
        position: Of shape (rows,): the number of tokens so far, not counting BOS.
        rows: The images of the batch that these rows belong to. Use it as in `array[rows]`.
    """

    tokens: Int[Array, "batch beam length"]
    position: Int[Array, " batch"]
    rows: Rows


Processor = Callable[[Array, Prefix], Array]


def block_repeats(n: int, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out each token that would complete an n-gram which the hypothesis already has."""
    tokens, now = prefix.tokens, prefix.position[:, None, None]
    place = jnp.arange(tokens.shape[2])[None, None]
    # These are the earlier places that follow the same n - 1 tokens as the next place does.
    same_context = (place >= n - 1) & (place < now)
    for back in range(1, n):
        recent = jnp.where(place == now - back, tokens, 0).sum(axis=2, keepdims=True)
        same_context &= jnp.roll(tokens, back, axis=2) == recent
    banned = jnp.where(same_context, tokens, logits.shape[2])  # an id past the end is dropped
    rows, columns = (jnp.arange(size) for size in tokens.shape[:2])
    return logits.at[rows[:, None, None], columns[None, :, None], banned].set(
        IMPOSSIBLE, mode="drop"
    )


def keep_top_k(k: int, special: SpecialTokens, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out all but the k likeliest tokens that may be written."""
    if k >= logits.shape[2]:
        return logits
    allowed = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    # Slicing off the last value in place of `min` would make XLA sort the whole vocabulary.
    lowest = lax.top_k(allowed, k)[0].min(axis=2, keepdims=True)
    return jnp.where(allowed < lowest, -jnp.inf, logits)


def keep_top_p(
    top_p: Any, temperature: Any, special: SpecialTokens, logits: Logits, prefix: Prefix
) -> Logits:
    """Keep the fewest likeliest tokens whose probabilities at the temperature add up to `top_p`.

    Sorting the vocabulary is slow, so the lowest probability to keep is found one bit at a time.
    Positive floats have the same order as their bits.
    """
    allowed = without_specials(logits, jnp.arange(logits.shape[2])[None, None], special)
    odds = jnp.exp((allowed - allowed.max(axis=2, keepdims=True)) / temperature)
    bits, wanted = odds.view(jnp.int32), top_p * odds.sum(axis=2, keepdims=True)

    def try_bit(number: Array, lowest: Array) -> Array:
        higher = lowest | (1 << (_HIGHEST_BIT - number))
        enough = jnp.where(bits >= higher, odds, 0).sum(axis=2, keepdims=True) >= wanted
        return jnp.where(enough, higher, lowest)

    lowest = lax.fori_loop(0, _HIGHEST_BIT + 1, try_bit, jnp.zeros(wanted.shape, jnp.int32))
    return jnp.where(bits < lowest, -jnp.inf, logits)


def block_early_end(least: int, special: SpecialTokens, logits: Logits, prefix: Prefix) -> Logits:
    """Rule out EOS until a hypothesis has so many tokens."""
    too_short = prefix.position[:, None] < least
    return logits.at[..., special.eos].add(jnp.where(too_short, -jnp.inf, 0))


def processors_for(options: DecodeOptions, special: SpecialTokens) -> list[Processor]:
    """The processors that the options ask for, in the order in which they apply."""
    processors: list[Processor] = []
    if options.min_length:
        processors.append(partial(block_early_end, options.min_length, special))
    if 0 < options.no_repeat <= options.max_length:
        processors.append(partial(block_repeats, options.no_repeat))
    if options.top_k is not None:
        processors.append(partial(keep_top_k, options.top_k, special))
    if options.top_p is not None:
        processors.append(partial(keep_top_p, options.top_p, options.temperature, special))
    return processors
