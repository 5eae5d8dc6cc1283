"""Control over the memory layout of matmul operands."""

from jax import lax
from jaxtyping import Array, Float


def transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """Transpose now, in memory.

    Otherwise XLA folds the transpose into the matmul that reads it. On a CPU that picks a slower
    kernel, and inside a scan it repeats the transposing at every step.
    """
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])
