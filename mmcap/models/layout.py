"""Control over the memory layout and precision of matmul operands."""

import jax
from jax import lax
from jaxtyping import Array, Float

from mmcap import devices

BFLOAT16 = "BF16_BF16_F32"  # rounds the operands only; sums stay float32
IMPOSSIBLE = -1e30  # the logit of padding; -inf could turn to NaN in a matmul
WORD_BLOCK = 64  # search reads logits in blocks of this many words, so they are padded to it


def matmul(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Array:
    """a @ b. On a CPU, XLA ignores a default precision of bfloat16, so this rounds for it."""
    if jax.config.values["jax_default_matmul_precision"] == BFLOAT16 and devices.on_cpu():
        a, b = (lax.reduce_precision(x, 8, 7) for x in (a, b))
    return a @ b


def transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """Transpose now, in memory.

    Otherwise XLA folds the transpose into the matmul that reads it. On a CPU that picks a slower
    kernel, and inside a scan it repeats the transposing at every step.
    """
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


@jax.custom_vjp
def product(x: Float[Array, "rows inner"], kernel: Float[Array, "inner columns"]) -> Array:
    """x @ kernel, whose gradient for the kernel reads x `transposed`."""
    return matmul(x, kernel)


product.defvjp(
    lambda x, kernel: (matmul(x, kernel), (x, kernel)),
    lambda saved, d: (matmul(d, saved[1].T), matmul(transposed(saved[0]), d)),
)
