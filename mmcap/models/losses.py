"""The losses that training minimises: the tokens' own, and those that a module sows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float

from mmcap.io.errors import MmcapError
from mmcap.models.base import Captioner, Params, require


class Losses(NamedTuple):
    """The result of `training_losses`.

    Attributes:
        tokens: Each target's cross-entropy, of shape (batch, steps). Multiply it by the "weights".
        auxiliary: Each sown loss by its name, of shape (batch,), and zero in padding rows.
    """

    tokens: Array
    auxiliary: dict[str, Array]


def _by_row(name: str, value: Any, real: Bool[Array, "batch steps"]) -> Float[Array, " batch"]:
    if jnp.shape(value) == real.shape:
        return jnp.where(real, value, 0.0).sum(axis=1)
    if jnp.shape(value) in ((), real.shape[:1]):
        return jnp.where(real.any(axis=1), value, 0.0)
    raise MmcapError(
        f"the sown loss {name!r} has the shape {jnp.shape(value)}. It must be a scalar, or have "
        f"the axes (batch,) or (batch, steps), which here are {real.shape}."
    )


def training_losses(
    module: Captioner, params: Params, batch: Any, key: Any = None, label_smoothing: float = 0.0
) -> Losses:
    """Return the token losses of one pass, and each loss of `self.sow("losses", name, value)`.

    A value of shape (batch, steps) is summed over each caption's tokens. One of shape (batch,)
    counts once for its caption, and a scalar once for every caption. Tokens and rows whose
    "weights" are zero never count. Sow in `encode`, `teacher_force` or a submodule, and multiply
    the value by its weight yourself. Values with the same name add up. `key` turns dropout on.
    """
    require(batch, ["weights"])
    variables, rngs = {"params": params}, {} if key is None else {"dropout": key}
    arguments = (batch, key is not None, label_smoothing)
    tokens, sown = module.apply(
        variables, *arguments, rngs=rngs, method="token_losses", mutable=["losses"]
    )
    real, auxiliary = jnp.asarray(batch["weights"]) != 0, dict[str, Any]()
    for name, values in flatten_dict(sown.get("losses", {}), sep="/").items():
        auxiliary[name] = sum(_by_row(name, value, real) for value in jax.tree.leaves(values))
    return Losses(tokens, auxiliary)
