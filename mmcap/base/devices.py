"""Everything that depends on the devices: their count, and pmap over them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mmcap.base import hosts

AXIS = "devices"


def on_cpu() -> bool:
    """On a CPU, arithmetic is what takes time. On an accelerator, these models wait on launches."""
    return jax.default_backend() == "cpu"


def padded_rows(rows: int) -> int:
    """The least batch size, from `rows` up, that the devices of all hosts can share evenly."""
    return rows + -rows % jax.device_count()


def common_rows(rows: int) -> int:
    """The same, with a power of two on each device, so that few sizes are ever compiled."""
    return jax.device_count() << (padded_rows(rows) // jax.device_count() - 1).bit_length()


def _split(batch: Any) -> Any:
    count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)


def replicate(tree: Any) -> Any:
    """Put a copy on every device, laid out as `update_in_parallel` returns its state."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))


def update_in_parallel(update: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """Run `update(state, settings, batch)` with a share of the batch's rows on each device.

    Each host passes its own share of the rows. The state is donated.
    `update` must `total` what it takes from the batch.
    """
    mapped = jax.pmap(update, AXIS, in_axes=(None, None, 0), out_axes=None, donate_argnums=0)
    return lambda state, settings, batch: mapped(state, settings, _split(batch))


def total(tree: Any) -> Any:
    """Sum over the devices."""
    return jax.lax.psum(tree, AXIS) if jax.device_count() > 1 else tree  # it would copy


def own_key(key: jax.Array) -> jax.Array:
    """A different random key on each device."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))


def map_rows(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Run `function(variables, batch)` on each host's share of rows, and give every host all."""
    mapped = jax.pmap(function, AXIS, in_axes=(None, 0))

    def run(variables: Any, batch: Any) -> Any:
        shares = jax.device_get(mapped(variables, _split(batch)))
        return hosts.joined(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), shares))

    return run
