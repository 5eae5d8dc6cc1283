"""What a user hands to a loaded model in place of a photograph: features of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmcap.base.errors import MmcapError
from mmcap.data.objects import Item


def _numbers(given: Any, axes: int, name: str, width: int) -> np.ndarray:
    try:
        array = np.asarray(given, np.float32)
    except (TypeError, ValueError) as error:
        raise MmcapError(
            f"{given!r:.60} is no path, PIL image or array of features. Pass one of those."
        ) from error
    if array.ndim != axes or array.shape[-1] != width or not np.isfinite(array).all():
        raise MmcapError(
            f"the {name} features have the shape {array.shape}, and this model needs finite "
            f"numbers of the shape ({'objects, ' * (axes - 1)}{width}). Pass pixels as a PIL image."
        )
    return array


def as_item(given: Any, widths: Mapping[str, int]) -> Item:
    """An image vector, or a mapping with "image" and "objects", the best object first."""
    parts = given if isinstance(given, Mapping) else {"image": given}
    needed = "image" if "image" in widths else "objects"
    if needed not in parts or parts.keys() - {"image", "objects"}:
        raise MmcapError(f"features need the key {needed!r}, and may have 'image' and 'objects'.")
    item = (
        {"image": _numbers(parts["image"], 1, "image", widths["image"])}
        if "image" in widths
        else {}
    )
    if width := widths.get("objects"):
        objects = _numbers(parts.get("objects", np.zeros((0, width))), 2, "objects'", width)
        item |= {
            "features": objects,
            "scores": np.ones(len(objects), np.float32),
            "boxes": np.tile(np.array([0, 0, 1, 1], np.float32), (len(objects), 1)),
            "labels": np.zeros(len(objects), np.int32),
        }
    return item
