"""A search's cache of keys and values, which stays in place when hypotheses change places.

Each hypothesis writes into its own column of the beam. It carries only the columns in which its
earlier steps were written, so a beam search reorders a few integers and not the whole cache.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Columns = Int[Array, "batch beam length"]  # where each step of each hypothesis is stored

_STEPS_AT_ONCE, _MOST_BRANCHES = 16, 4


class Cache(NamedTuple):
    """A search leaves these entries where they are. Once a search runs, they have a beam axis."""

    entries: Array


def with_own_column(columns: Columns, position: Int[Array, " batch"]) -> Columns:
    """Record that each hypothesis stores this step in its own column."""
    _, beam, length = columns.shape
    now = jnp.arange(length)[None, None] == position[:, None, None]
    return jnp.where(now, jnp.arange(beam)[None, :, None], columns)


def stored(cache: Cache, new: Float[Array, "batch beam width"], position: Array) -> Cache:
    return Cache(cache.entries.at[jnp.arange(new.shape[0]), :, position].set(new))


def read(cache: Cache, columns: Columns, position: Array, use: Callable[[Array], Array]) -> Array:
    """Call `use` on each hypothesis's entries, of shape (batch, beam, steps, width).

    The steps include all up to `position`. A CPU leaves out most of those that are still empty.
    """
    rows, length = jnp.arange(columns.shape[0])[:, None, None], columns.shape[2]

    def first(steps: int, entries: Array) -> Array:
        return use(entries[rows, columns[..., :steps], jnp.arange(steps)[None, None]])

    def fewest_steps(entries: Array) -> Array:
        sizes = [*range(_STEPS_AT_ONCE, length, _STEPS_AT_ONCE)][: _MOST_BRANCHES - 1]
        branches = [partial(first, steps) for steps in [*sizes, length]]
        return lax.switch(position.max() // _STEPS_AT_ONCE, branches, entries)

    return lax.platform_dependent(cache.entries, cpu=fewest_steps, default=partial(first, length))
