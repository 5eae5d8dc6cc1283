"""Running under a user's own mesh.

Where its axes are explicit, as those of `jax.make_mesh` are, JAX wants every gather and many
reshapes to name the sharding of their result. The models and searches leave that to the compiler,
as they do under any other mesh.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def is_partitioned(x: jax.Array) -> bool:
    """Whether the compiler may spread x over devices. Within `pmap` or `shard_map`, it may not.

    Such an array's batch axis must not be merged into an axis before it. No sharding describes
    the result, so the compiler would gather the whole batch on every device.
    """
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def take_steps(
    x: Float[Array, "steps batch width"], steps: Int[Array, "chosen batch"]
) -> Float[Array, "chosen batch width"]:
    """Each row's values at its own steps."""
    if is_partitioned(x):  # this tells the compiler that no row reads another
        return jnp.take_along_axis(x, steps[..., None], axis=0)
    return x[steps, jnp.arange(x.shape[1])[None]]


def explicit_sharding(shared: Any, batch: Any) -> jax.NamedSharding | None:
    """The sharding of the batch's rows, if any of these arrays lies on an explicit mesh."""

    def shardings(tree: Any) -> list[Any]:
        found = [jax.typeof(x).sharding for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
        return [one for one in found if one.mesh.explicit_axes]

    for one in shardings(batch):
        return jax.NamedSharding(one.mesh, jax.P(*one.spec[:1]))
    for one in shardings(shared):
        return jax.NamedSharding(one.mesh, jax.P())
    return None


def with_automatic_sharding(function: Callable[[Any, Any], Any], shared: Any, batch: Any) -> Any:
    """Call `function(shared, batch)`, whose results all have a row for each row of the batch."""
    if (rows := explicit_sharding(shared, batch)) is None:
        return function(shared, batch)
    return jax.sharding.auto_axes(function, out_sharding=rows)(shared, batch)
