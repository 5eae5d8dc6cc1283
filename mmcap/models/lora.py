"""Low-rank adapters (Hu et al., 2022), which fine-tune a linear map whose matrix W stays frozen.

    y = x W + (alpha / rank) drop(x) A B

B starts at zero, so a new adapter changes nothing. The matrices of scanned layers, and their
adapters, have a first axis for the layers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mmcap.kernels.matmul import linear
from mmcap.models.layers import dropout

Adapters = Mapping[str, Mapping[str, Array]]  # A as "down" and B as "up", by the name of W
Weights = Mapping[str, Array]


class LoRA(NamedTuple):
    """The settings that all adapters of a model share. With a rank of 0 there are none."""

    rank: int
    alpha: float
    dropout: float = 0.0

    def init(self, key: Array, shapes: Mapping[str, tuple[int, ...]]) -> Adapters:
        """New adapters for matrices of these shapes. A is drawn as the PEFT library draws it."""
        if not self.rank:
            return {}
        adapters = {}
        for number, (name, (*layers, inputs, outputs)) in enumerate(sorted(shapes.items())):
            own, shape = jax.random.fold_in(key, number), (*layers, inputs, self.rank)
            adapters[name] = {
                "down": jax.random.uniform(own, shape, minval=-1) / inputs**0.5,
                "up": jnp.zeros((*layers, self.rank, outputs)),
            }
        return adapters

    def change(
        self, adapter: Weights, x: Float[Array, "*batch inputs"], key: Array | None = None
    ) -> Float[Array, "*batch outputs"]:
        """What an adapter adds to x W. Without a key there is no dropout."""
        if key is not None:
            x = dropout(key, x, self.dropout)
        return (x @ adapter["down"] * (self.alpha / self.rank)) @ adapter["up"]

    def project(
        self,
        weights: Weights,
        adapters: Adapters,
        key: Array | None,
        name: str,
        x: Float[Array, "*batch inputs"],
    ) -> Float[Array, "*batch outputs"]:
        """Multiply x by one layer's matrix of this name, with its adapter if it has one."""
        y = linear([x], weights[name])
        if name not in adapters:
            return y
        if key is not None:
            key = jax.random.fold_in(key, sorted(adapters).index(name))
        return y + self.change(adapters[name], x, key)

    def merged(self, weights: Weights, adapters: Adapters) -> dict[str, Array]:
        """The weights with W + (alpha / rank) A B in place of each W that has an adapter."""
        merged = dict(weights)
        for name, adapter in adapters.items():
            product = jnp.matmul(adapter["down"], adapter["up"], precision="highest")
            merged[name] = weights[name] + product * (self.alpha / self.rank)
        return merged
