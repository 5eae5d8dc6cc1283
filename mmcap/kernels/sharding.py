"""Running under a mesh whose axes are explicit, as those of `jax.make_mesh` are.

There, JAX wants every gather and many reshapes to name the sharding of their result. The models
and searches leave that to the compiler, as they do under any other mesh.
"""

from collections.abc import Callable
from typing import Any

import jax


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
