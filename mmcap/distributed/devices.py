"""Everything that depends on the devices: their count, and pmap over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmcap.distributed import hosts

AXIS = "devices"
_UPLOAD_BYTES = 64 << 20  # at a time


def on_cpu() -> bool:
    """On a CPU, arithmetic is what takes time. On an accelerator, these models wait on launches."""
    return jax.default_backend() == "cpu"


def batches_at_once(most: int) -> int:
    """Small operations run on one core of a CPU, so more batches can keep the other cores busy.

    Several hosts must gather their results in the same order, so they take one batch at a time.
    """
    if not on_cpu() or jax.process_count() > 1:
        return 1
    from joblib import cpu_count  # unlike `os`, it heeds a container's and a job's limits

    return min(most, cpu_count())


def padded_rows(rows: int) -> int:
    """The least batch size, from `rows` up, that the devices of all hosts can share evenly."""
    return rows + -rows % jax.device_count()


def common_rows(rows: int) -> int:
    """The same, with a power of two on each device, so that few sizes are ever compiled."""
    return jax.device_count() << (padded_rows(rows) // jax.device_count() - 1).bit_length()


def free_bytes() -> int | None:
    """The memory that is left on the fullest of this host's devices, if they tell."""
    known = [device.memory_stats() or {} for device in jax.local_devices()]
    if not all("bytes_limit" in one for one in known):
        return None
    return min(one["bytes_limit"] - one.get("bytes_in_use", 0) for one in known)


class Sharded(NamedTuple):
    """A batch that is on the devices already, with a first axis for the device."""

    shares: Any


def _split(batch: Any) -> Any:
    if isinstance(batch, Sharded):
        return batch.shares
    count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)


def _sharding(*axes: str) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))
    return jax.NamedSharding(mesh, jax.P(*axes))


def shard(batch: Any) -> Sharded:
    """Send each device its share of the rows, ahead of `update_in_parallel` or `map_rows`."""
    return Sharded(jax.device_put(_split(batch), _sharding(AXIS)))


def replicate(tree: Any) -> Any:
    """Put a copy on every device, laid out as `update_in_parallel` returns its state."""
    return jax.device_put(tree, _sharding())


_set_rows = jax.jit(
    lambda table, rows, start: jax.lax.dynamic_update_slice_in_dim(table, rows, start, 0),
    donate_argnums=0,
)


def upload(table: Any) -> jax.Array:
    """Replicate a matrix, a block of rows at a time, so that the host never holds all of it."""
    rows, width = table.shape
    block = min(rows, max(1, _UPLOAD_BYTES // (width * table.dtype.itemsize)))
    copy = jnp.zeros(table.shape, table.dtype, device=_sharding())
    for start in [*range(0, rows - block, block), rows - block]:  # the last block overlaps
        values = replicate(table[np.arange(start, start + block)])
        copy = _set_rows(copy, values, start).block_until_ready()
    return copy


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
    mapped = jax.pmap(function, AXIS, in_axes=(None, 0), devices=jax.local_devices())

    def run(variables: Any, batch: Any) -> Any:
        shares = jax.device_get(mapped(variables, _split(batch)))
        return hosts.joined(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), shares))

    return run
