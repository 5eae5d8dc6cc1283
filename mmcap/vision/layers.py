"""The layers that the backbones and the detector share. They only ever run published weights."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jaxtyping import Array, Float

from mmcap.kernels import winograd

Pixels = Float[Array, "batch height width 3"]
Map = Float[Array, "batch rows columns width"]
Features = tuple[Float[Array, "batch vector"], Map]  # the image's vector, and the last map


def loaded(module: nn.Module, name: str) -> Array:
    """A parameter that comes from the weights, and so needs no shape or initialiser."""
    return module.variables["params"][name]


def in_patches(pixels: Pixels, patch: int) -> Float[Array, "batch patches values"]:
    """Cut square pictures into square patches, row by row. Any margin is left out."""
    batch, side = len(pixels), pixels.shape[1] // patch
    patches = pixels[:, : side * patch, : side * patch].reshape(batch, side, patch, side, -1)
    return patches.swapaxes(2, 3).reshape(batch, side * side, -1)


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ loaded(self, "kernel") + loaded(self, "bias")[None]
        return rows.reshape(*x.shape[:-1], -1)


class Convolution(nn.Module):
    """Padded by half its size. A CPU uses Winograd's method, or else one matmul over patches."""

    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"]) -> Array:
        size, stride, margin = self.size, self.stride, (self.size // 2,) * 2
        _, height, width, channels = x.shape
        kernel, bias = loaded(self, "kernel"), loaded(self, "bias")[None, None, None]
        window = kernel.reshape(size, size, channels, -1)

        def convolved(x: Array) -> Array:
            layout = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(
                x, window, (stride, stride), [margin, margin], dimension_numbers=layout
            )

        def on_a_cpu(x: Array) -> Array:
            if channels < 16:  # cutting patches from so few channels is slow
                return convolved(x)
            # On a small map, transforming the kernel would cost more than it saves.
            if (size, stride) == (3, 1) and height * width >= 144:
                return winograd.convolve(x, window)
            x = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
            x = jnp.concatenate([x[:, :, at : at + width : stride] for at in range(size)], axis=3)
            x = jnp.concatenate([x[:, at : at + height : stride] for at in range(size)], axis=3)
            return (x.reshape(-1, len(kernel)) @ kernel).reshape(*x.shape[:3], -1)

        return lax.platform_dependent(x, cpu=on_a_cpu, default=convolved) + bias


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, queries: Array, keys: Array, values: Array) -> Array:
        q, k, v = (
            Dense(name=name)(x).reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for name, x in (("query", queries), ("key", keys), ("value", values))
        )
        scores = jnp.einsum("bhqd,bhkd->bhqk", q / q.shape[3] ** 0.5, k)
        # The softmax's division comes after the mixing, where there are fewer numbers to divide.
        odds = jnp.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = jnp.einsum("bhqk,bhkd->bhqd", odds, v) / odds.sum(axis=3, keepdims=True)
        return Dense(name="out")(mixed.swapaxes(1, 2).reshape(queries.shape))


def repeated(layer: nn.Module, weights: Any, x: Array, *constants: Array) -> Array:
    """Apply the layer with each set of its stacked weights in turn. It compiles only once."""

    def step(x: Array, own: Any) -> tuple[Any, None]:
        return layer.apply({"params": own}, x, *constants), None

    return lax.scan(step, x, weights)[0] if weights else x
