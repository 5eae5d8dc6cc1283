"""Control over the memory layout and precision of matmul operands."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mmcap.base import devices
from mmcap.base.devices import in_memory

BFLOAT16 = "BF16_BF16_F32"  # rounds the operands only; sums stay float32
IMPOSSIBLE = -1e30  # the logit of padding; -inf could turn to NaN in a matmul
WORD_BLOCK = 64  # search reads logits in blocks of this many words, so they are padded to it


def matmul(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Array:
    """a @ b. On a CPU, XLA ignores a default precision of bfloat16, so this converts for it.

    Its bfloat16 kernel is fast for plain layouts only, and fails on some others.
    """
    if jax.config.values["jax_default_matmul_precision"] != BFLOAT16 or not devices.on_cpu():
        return a @ b
    a, b = (in_memory(x.astype(jnp.bfloat16)) for x in (a, b))
    return in_memory(jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32))


def transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """Transpose now, in memory.

    Otherwise XLA folds the transpose into the matmul that reads it. On a CPU that picks a slower
    kernel, and inside a scan it repeats the transposing at every step.
    """
    return in_memory(matrix.T)


@jax.custom_vjp
def product(x: Float[Array, "rows inner"], kernel: Float[Array, "inner columns"]) -> Array:
    """x @ kernel, whose gradient for the kernel reads x `transposed`."""
    return matmul(x, kernel)


product.defvjp(
    lambda x, kernel: (matmul(x, kernel), (x, kernel)),
    lambda saved, d: (matmul(d, saved[1].T), matmul(transposed(saved[0]), d)),
)
