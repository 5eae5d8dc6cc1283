"""The output layer and its loss in one kernel, since the logits are most of a step's memory."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.kernels.matmul import in_bfloat16, is_plain, matmul, transposed


def plain_token_losses(
    hidden: Float[Array, "tokens hidden"],
    kernel: Float[Array, "vocabulary hidden"],
    bias: Float[Array, " vocabulary"],
    targets: Int[Array, " tokens"],
) -> Float[Array, " tokens"]:
    """-log softmax(W_o h + b)[target]. This is the definition that `token_losses` is held to."""
    log_probs = jax.nn.log_softmax(hidden @ kernel.T + bias[None])
    return -jnp.take_along_axis(log_probs, targets[:, None], axis=1)[:, 0]


def smoothing_term(
    hidden: Float[Array, "tokens hidden"],
    kernel: Float[Array, "vocabulary hidden"],
    bias: Float[Array, " vocabulary"],
    targets: Int[Array, " tokens"],
) -> Float[Array, " tokens"]:
    """The mean of -log p over the vocabulary, minus the target's -log p. It needs no logits."""
    above_mean = (hidden * (kernel[targets] - kernel.mean(axis=0, keepdims=True))).sum(axis=1)
    return above_mean + bias[targets] - bias.mean()


def _peak(products: Array, bias: Array) -> Array:
    """Each row's largest logit, or a bound so near it that the exponentials cannot all underflow.

    On a CPU the true maximum costs a pass to add the bias, which the bound saves.
    """

    def exact() -> Array:
        return (products + bias[None]).max(axis=1)

    def bound_if_near() -> Array:
        return lax.cond(jnp.ptp(bias) < 50, lambda: products.max(axis=1) + bias.max(), exact)

    return lax.platform_dependent(cpu=bound_if_near, default=exact)


def _forward(
    hidden: Array, kernel: Array, bias: Array, targets: Array, bfloat16: bool
) -> tuple[Array, tuple[Array, ...]]:
    products = matmul(hidden, kernel.T, bfloat16)
    peak = _peak(products, bias)
    odds = jnp.exp(products + bias[None] - peak[:, None])
    total = odds.sum(axis=1)
    # Taken from the weights, so that nothing reads the logits again and `odds` can replace them.
    target_logits = (hidden * kernel[targets]).sum(axis=1) + bias[targets]
    return jnp.log(total) + peak - target_logits, (hidden, kernel, targets, odds, total)


def _backward(
    bfloat16: bool, saved: tuple[Array, ...], weights: Array
) -> tuple[Array, Array, Array, None]:
    """The logits' gradient, weights * (odds / total - one_hot), is never built.

    Its row scale moves onto the narrow side of each matmul, and the one-hot part becomes a
    gather and a scatter.
    """
    hidden, kernel, targets, odds, total = saved
    scale = weights / total
    d_hidden = matmul(odds, kernel, bfloat16) * scale[:, None] - kernel[targets] * weights[:, None]
    d_kernel = transposed(matmul(transposed(hidden * scale[:, None]), odds, bfloat16))
    d_kernel = d_kernel.at[targets].add(-hidden * weights[:, None])
    d_bias = (scale @ odds).at[targets].add(-weights)
    return d_hidden, d_kernel, d_bias, None


_fused = jax.custom_vjp(lambda *arguments: plain_token_losses(*arguments[:4]), nondiff_argnums=(4,))
_fused.defvjp(_forward, _backward)


def token_losses(hidden: Array, kernel: Array, bias: Array, targets: Array) -> Array:
    """`plain_token_losses`, with a gradient that takes less time and memory."""
    if is_plain.value:
        return plain_token_losses(hidden, kernel, bias, targets)
    return _fused(hidden, kernel, bias, targets, in_bfloat16.value)
