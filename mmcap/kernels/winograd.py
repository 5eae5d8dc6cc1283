"""A 3x3 convolution with a quarter of the multiplications (Lavin and Gray, 2016).

Each 4x4 tile of the result comes from a 6x6 tile d of the input and the kernel g, as

    A [(G g G') * (B d B')] A'

Summed over the channels, the 36 products are 36 matmuls. The plain definition is
`lax.conv_general_dilated`.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mmcap.kernels.matmul import in_memory

_OUT, _IN = 4, 6  # the sides of a tile
_TILES_AT_ONCE = 200  # with more, the intermediate results no longer fit a CPU's cache
# These points lose less to rounding than the paper's 0, 1, -1, 2 and -2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    """The map from a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A, _G, _B = _evaluation(_OUT).T, _evaluation(3), np.linalg.inv(_evaluation(_IN)).T.round(12)


def _on_both_axes(matrix: np.ndarray, x: Array) -> Array:
    """M x M' for the square that the first axis of x holds row by row."""
    return in_memory(np.kron(matrix, matrix).astype(np.float32) @ x.reshape(len(x), -1))


def _times_b(d: Float[Array, "6 6 values"]) -> Float[Array, "6 6 values"]:
    """B d', so that twice gives B d B'. B has so many zeros that sums are faster than a matmul."""
    sums = [sum(float(b) * d[:, column] for column, b in enumerate(row) if b) for row in _B]
    return lax.optimization_barrier(jnp.stack(sums))


def _tile_pixels(batch: int, down: int, across: int) -> Int[Array, "36 tiles"]:
    """The place of each tile's pixels among those of the padded batch."""
    y, x, image, row, column = jnp.indices((_IN, _IN, batch, down, across), sparse=True)
    height, width = _OUT * down + 2, _OUT * across + 2
    return ((image * height + _OUT * row + y) * width + _OUT * column + x).reshape(_IN**2, -1)


def _rows(rows: Array, places: Array) -> Array:
    """Without the barrier, XLA would compute each place again for every number in the row."""
    return rows.at[lax.optimization_barrier(places)].get(mode="promise_in_bounds")


def convolve(
    x: Float[Array, "batch height width channels"], kernel: Float[Array, "3 3 channels out"]
) -> Float[Array, "batch height width out"]:
    """Convolve with stride 1, and with one pixel of zeros around the input."""
    batch, height, width, channels = x.shape
    down, across = -(-height // _OUT), -(-width // _OUT)
    margins = ((0, 0), (1, 1 + -height % _OUT), (1, 1 + -width % _OUT), (0, 0))
    pixels = in_memory(jnp.pad(x, margins)).reshape(-1, channels)
    weights = _on_both_axes(_G, kernel.reshape(9, -1)).reshape(_IN**2, channels, -1)

    def convolve_group(places: Int[Array, "36 tiles"]) -> Array:
        d = _times_b(_times_b(in_memory(_rows(pixels, places)).reshape(_IN, _IN, -1)))
        return _on_both_axes(_A, in_memory(d.reshape(_IN**2, -1, channels) @ weights))

    tiles = batch * down * across
    groups = -(-tiles // _TILES_AT_ONCE)
    places = jnp.pad(_tile_pixels(batch, down, across), ((0, 0), (0, -tiles % groups)))
    results = lax.map(convolve_group, places.reshape(_IN**2, groups, -1).swapaxes(0, 1))

    # The results are ordered by group, then by pixel of the tile, and then by tile.
    image, row, column = jnp.indices((batch, height, width), sparse=True)
    size = places.shape[1] // groups
    group, tile = jnp.divmod((image * down + row // _OUT) * across + column // _OUT, size)
    pixel = row % _OUT * _OUT + column % _OUT
    return _rows(results.reshape(-1, kernel.shape[3]), (group * _OUT**2 + pixel) * size + tile)
