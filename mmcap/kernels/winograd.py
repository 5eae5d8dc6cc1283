"""A 3x3 convolution with a quarter of the multiplications (Lavin and Gray, 2016).

Each 4x4 tile of the result comes from a 6x6 tile d of the input and the kernel g, as

    A [(G g G') * (B d B')] A'

Summed over the channels, the 36 products are 36 matmuls. The plain definition is
`lax.conv_general_dilated`.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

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
    return in_memory(jnp.asarray(np.kron(matrix, matrix), jnp.float32) @ x.reshape(len(x), -1))


def _times_b(d: Float[Array, "6 6 values"]) -> Float[Array, "6 6 values"]:
    """B d', so that twice gives B d B'. B has so many zeros that sums are faster than a matmul."""
    sums = [sum(float(b) * d[:, column] for column, b in enumerate(row) if b) for row in _B]
    return lax.optimization_barrier(jnp.stack(sums))


def _tiles(batch: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of each tile's pixels among those of the batch, and which are inside its image.

    Both have the shape (36, tiles). They are NumPy's, since XLA would compute a place again for
    each of the pixel's channels.
    """
    down, across = -(-height // _OUT), -(-width // _OUT)
    y, x, image, row, column = np.indices((_IN, _IN, batch, down, across), np.int32, sparse=True)
    y, x = _OUT * row + y - 1, _OUT * column + x - 1
    places = (image * height + y) * width + x
    inside = np.broadcast_to((y >= 0) & (y < height) & (x >= 0) & (x < width), places.shape)
    return (places * inside).reshape(_IN**2, -1), inside.reshape(_IN**2, -1)


def _result_places(batch: int, height: int, width: int, group_size: int) -> np.ndarray:
    """Where each pixel is among results that are ordered by group, pixel of the tile, and tile."""
    down, across = -(-height // _OUT), -(-width // _OUT)
    image, row, column = np.indices((batch, height, width), np.int32, sparse=True)
    group, tile = np.divmod((image * down + row // _OUT) * across + column // _OUT, group_size)
    return (group * _OUT**2 + row % _OUT * _OUT + column % _OUT) * group_size + tile


def _rows(matrix: Array, places: Array | np.ndarray) -> Array:
    return matrix.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def convolve(
    x: Float[Array, "batch height width channels"], kernel: Float[Array, "3 3 channels out"]
) -> Float[Array, "batch height width out"]:
    """Convolve with stride 1, and with one pixel of zeros around the input."""
    batch, height, width, channels = x.shape
    pixels = x.reshape(-1, channels)
    weights = _on_both_axes(_G, kernel.reshape(9, -1)).reshape(_IN**2, channels, -1)

    def convolve_group(group: tuple[Array, Array]) -> Array:
        places, inside = group
        d = in_memory(jnp.where(inside[..., None], _rows(pixels, places), 0))
        d = _times_b(_times_b(d.reshape(_IN, _IN, -1)))
        return _on_both_axes(_A, in_memory(d.reshape(_IN**2, -1, channels) @ weights))

    def in_groups(values: np.ndarray) -> np.ndarray:
        groups = -(-values.shape[1] // _TILES_AT_ONCE)
        values = np.pad(values, ((0, 0), (0, -values.shape[1] % groups)))
        return values.reshape(_IN**2, groups, -1).swapaxes(0, 1)

    places, inside = map(in_groups, _tiles(batch, height, width))
    results = lax.map(convolve_group, (places, inside)).reshape(-1, kernel.shape[3])
    return _rows(results, _result_places(batch, height, width, places.shape[2]))
