"""Control over the memory layout and the precision of a matmul's operands."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# The kernels read these while they are traced, and `jit` traces again when one changes. A
# hand-written gradient is traced later, so each kernel hands `in_bfloat16.value` on to its own.
in_bfloat16, is_plain = jax.make_user_context(False), jax.make_user_context(False)

_MANY_ROWS = 64


@contextmanager
def matmul_precision(name: str) -> Iterator[None]:
    """Set the precision of matmuls, as `train.precision` and `decode.precision` name it.

    Under "default", a GPU rounds the operands to TF32 and a TPU to bfloat16. Under "float32" no
    device rounds them, and under "bfloat16" only the large matmuls do. The context does not depend
    on the device, since an export is lowered for several at once.
    """
    if name == "default":
        yield
        return
    with jax.default_matmul_precision("float32"), in_bfloat16(name == "bfloat16"):
        yield


def plain_kernels() -> AbstractContextManager[None]:
    """A context in which the models use no hand-written gradients, and train more slowly.

    Forward-mode differentiation needs it: `jax.jvp`, `jax.jacfwd` and `jax.hessian`.
    """
    return is_plain(True)


def is_partitioned(x: jax.Array) -> bool:
    """Whether the compiler may spread x over devices. Within `pmap` or `shard_map`, it may not.

    Such an array's batch axis must not be merged into an axis before it. No sharding describes
    the result, so the compiler would gather the whole batch on every device.
    """
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _barrier(x: Array) -> Array:
    return lax.optimization_barrier(x if is_partitioned(x) else x.ravel()).reshape(x.shape)


def in_memory(x: Array) -> Array:
    """On a CPU, keep XLA from fusing the computation of x, or its use, into a matmul."""
    return lax.platform_dependent(x, cpu=_barrier, default=lambda x: x)


def unfused(x: Array) -> Array:
    """On a GPU, keep XLA from fusing what rearranges x, or its gradient, into a matmul.

    For some numbers of heads and tokens, it finds no way to tile such a fusion, and fails.
    """
    return lax.platform_dependent(x, cuda=_barrier, default=lambda x: x)


def compact(weights: np.ndarray) -> np.ndarray:
    """Frozen weights in float32, or their bits if they were published in bfloat16.

    Given bfloat16 itself, a scan on a CPU would widen all its layers before it begins.
    """
    if weights.dtype == jnp.bfloat16:
        return weights.view(np.uint16)
    return weights.astype(np.float32, copy=False)


def in_float32(tree: Any) -> Any:
    """Widen those of the arrays that are `compact`. No number changes."""

    def widened(x: Array | np.ndarray) -> Array | np.ndarray:
        return x.view(jnp.bfloat16).astype(jnp.float32) if x.dtype == jnp.uint16 else x

    return jax.tree.map(widened, tree)


def matmul(
    a: Float[Array, "rows inner"], b: Float[Array, "inner columns"], bfloat16: bool
) -> Float[Array, "rows columns"]:
    """a @ b. With `bfloat16`, the operands are rounded and the sums stay float32.

    XLA's bfloat16 kernel for a CPU is fast for plain layouts only, and fails on some others.
    """
    if not bfloat16:
        return a @ b
    a, b = (in_memory(x.astype(jnp.bfloat16)) for x in (a, b))
    return in_memory(jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32))


def transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """Transpose now, in memory.

    Otherwise XLA folds the transpose into the matmul that reads it. On a CPU that picks a slower
    kernel, and inside a scan it repeats the transposing at every step. This does not use
    `in_memory`, because fused with its reshape, a transpose takes five times as long.
    """

    def on_a_cpu(matrix: Array) -> Array:
        return lax.optimization_barrier(lax.optimization_barrier(matrix).T)

    return lax.platform_dependent(matrix, cpu=on_a_cpu, default=jnp.transpose)


def times_transpose(
    a: Float[Array, "rows inner"], b: Float[Array, "columns inner"], bfloat16: bool
) -> Float[Array, "rows columns"]:
    """a @ b.T, for a few rows and a large b.

    A CPU's matmul first copies its right operand into a layout of its own, so the small one goes
    there.
    """
    return lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: transposed(matmul(b, a.T, bfloat16)),
        default=lambda a, b: matmul(a, b.T, bfloat16),
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(
    x: Float[Array, "rows inner"], kernel: Float[Array, "inner columns"], bfloat16: bool
) -> Float[Array, "rows columns"]:
    """x @ kernel, whose gradient for the kernel reads x `transposed`."""
    return matmul(x, kernel, bfloat16)


def _forward(x: Array, kernel: Array, bfloat16: bool) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, kernel, bfloat16), (x, kernel)


def _backward(bfloat16: bool, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return matmul(cotangent, kernel.T, bfloat16), matmul(transposed(x), cotangent, bfloat16)


product.defvjp(_forward, _backward)


def linear(
    parts: Sequence[Float[Array, "*batch _inner"]], kernel: Float[Array, "inner columns"]
) -> Float[Array, "*batch columns"]:
    """The `product` of these arrays, joined along their last axis, with the kernel.

    They are flattened before they are joined. In the other order, XLA's GPU compiler finds no way
    to tile the matmul of the kernel's gradient.
    """
    bfloat16 = in_bfloat16.value
    if not (is_plain.value or is_partitioned(parts[0])):
        rows = jnp.concatenate([part.reshape(-1, part.shape[-1]) for part in parts], axis=1)
        return product(rows, kernel, bfloat16).reshape(*parts[0].shape[:-1], kernel.shape[1])
    x = jnp.concatenate(parts, axis=-1)
    if not bfloat16:
        return x @ kernel
    rounded = (one.astype(jnp.bfloat16) for one in (x, kernel))
    return jnp.dot(*rounded, precision="default", preferred_element_type=jnp.float32)


def times_table(
    x: Float[Array, "batch beam inner"], table: Float[Array, "words inner"]
) -> Float[Array, "batch beam words"]:
    """x @ table.T. A CPU's matmul is at half its speed on few rows, so there they are columns."""
    rows, bfloat16 = x.shape[0] * x.shape[1], in_bfloat16.value
    if is_partitioned(x) or not isinstance(rows, int):
        return linear([x], table.T) if bfloat16 else jnp.einsum("bkh,wh->bkw", x, table)
    if bfloat16 or rows < _MANY_ROWS:
        return times_transpose(x.reshape(rows, -1), table, bfloat16).reshape(*x.shape[:2], -1)
    return jnp.einsum("bkh,wh->bkw", x, table)


def weighted_sum(
    weights: Float[Array, "*batch queries items"], values: Float[Array, "*batch items width"]
) -> Float[Array, "*batch queries width"]:
    """weights @ values, whose gradient for the values is computed in their own order of axes.

    JAX would compute its transpose. XLA's GPU compiler fuses the transposing into the next matmul,
    and for some numbers of items it then finds no way to tile that matmul.
    """
    return weights @ values if is_plain.value else _weighted_sum(weights, values)


def _weighted_sum_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weights, values = saved
    return jnp.einsum("...qw,...iw->...qi", cotangent, values), weights.mT @ cotangent


_weighted_sum = jax.custom_vjp(lambda weights, values: weights @ values)
_weighted_sum.defvjp(lambda *both: (_weighted_sum(*both), both), _weighted_sum_backward)
