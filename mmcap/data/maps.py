"""Spatial feature maps, as a sequence of cells or pooled over boxes."""

import numpy as np
from jaxtyping import Float

from mmcap.io.errors import MmcapError

Map = Float[np.ndarray, "rows columns width"]
Boxes = Float[np.ndarray, "objects 4"]


def channels_last(array: np.ndarray, where: str) -> Map:
    """Move the channels last. They are the axis left over by a square, or else the longer end."""
    first, middle, last = array.shape
    if first == last:
        raise MmcapError(
            f"{where} is a map of shape {array.shape}, in which either end could be the "
            "channels. Save it with a row for each cell."
        )
    channels_first = middle == last or (middle != first and first > last)
    return np.moveaxis(array, 0, -1) if channels_first else array


def cell_boxes(rows: int, columns: int) -> Boxes:
    y, x = np.divmod(np.arange(rows * columns), columns)
    corners = np.stack([x, y, x + 1, y + 1], axis=1)
    return (corners / np.array([columns, rows] * 2)).astype(np.float32)


def pool(grid: Map, boxes: Boxes) -> Float[np.ndarray, "objects width"]:
    """Average the cells by their overlap with each box. A box without area takes its cell."""
    cells, boxes = cell_boxes(*grid.shape[:2])[None], boxes.clip(0, 1)[:, None]
    low, high = boxes[..., :2] - 1e-6, boxes[..., 2:] + 1e-6
    sides = np.minimum(cells[..., 2:], high) - np.maximum(cells[..., :2], low)
    overlap = sides.clip(0).prod(axis=2)
    weights = overlap / overlap.sum(axis=1, keepdims=True)
    return weights @ grid.reshape(-1, grid.shape[2])
