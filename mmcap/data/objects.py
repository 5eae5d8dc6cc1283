"""Which of an image's detected objects a model reads, and in which order."""

from collections.abc import Mapping

import numpy as np

from mmcap.base.errors import MmcapError
from mmcap.config.keys import DataConfig
from mmcap.data.ragged import Ragged, offsets_of, ranks_within

# One image's arrays: "image", its vector, and the OBJECT_COLUMNS, with a row for each object.
Item = dict[str, np.ndarray]
OBJECT_COLUMNS = ("features", "boxes", "scores", "labels")


def _sort_key(
    arrays: Mapping[str, np.ndarray], chosen: np.ndarray, order: str, seed: int
) -> np.ndarray:
    if order == "file":
        return chosen
    if order == "random":
        return np.random.default_rng(seed).random(len(chosen))
    column = "scores" if order == "score" else "boxes"
    if f"object_{column}" not in arrays:
        raise MmcapError(
            f"data.object_order={order} needs the objects' {column}, and this data set has none. "
            "Prepare it with them, or set data.object_order=file."
        )
    values = arrays[f"object_{column}"][chosen].astype(np.float32)
    if order == "score":
        return -values
    x1, y1, x2, y2 = values.T
    return -(x2 - x1) * (y2 - y1) if order == "area" else x1 + x2


def select_objects(
    arrays: Mapping[str, np.ndarray], images: np.ndarray, config: DataConfig, seed: int
) -> Ragged:
    """For each image, the rows of its best objects above the threshold, in reading order."""
    offsets = arrays["object_offsets"]
    counts = offsets[images + 1] - offsets[images]
    owner = np.repeat(np.arange(len(images)), counts)
    rows = offsets[images][owner] + ranks_within(counts)
    keep = ranks_within(counts) < config.max_objects
    if "object_scores" in arrays:
        scores = arrays["object_scores"][rows].astype(np.float32)
        best_first = np.lexsort((-scores, owner))
        rows = rows[best_first]
        keep &= scores[best_first] > config.object_threshold
    rows, owner = rows[keep], owner[keep]
    ordered = np.lexsort((_sort_key(arrays, rows, config.object_order, seed), owner))
    return Ragged(rows[ordered], offsets_of(np.bincount(owner, minlength=len(images))))
