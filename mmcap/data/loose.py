"""Images and sentences that belong to no data set, as a split that a run can read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmcap.data.objects import OBJECT_COLUMNS, Item
from mmcap.data.ragged import offsets_of
from mmcap.data.store import Origin, Split


@dataclass(frozen=True)
class _Loose:
    arrays: Mapping[str, np.ndarray]
    origin: Origin
    path: Path | str = "the given images"
    fingerprint: str = ""


def loose_split(
    items: Sequence[Item], texts: list[dict[str, list[str]]], origin: Origin | None = None
) -> Split:
    """Each item has what the first has of "image" and of the objects' columns."""
    arrays, first = {}, items[0]
    if "image" in first:
        arrays["image"] = np.stack([item["image"] for item in items])
    if "features" in first:
        arrays["object_offsets"] = offsets_of([len(item["features"]) for item in items])
        for name in filter(first.__contains__, OBJECT_COLUMNS):
            arrays[f"object_{name}"] = np.concatenate([item[name] for item in items])
    rows = np.arange(len(items))
    return Split("given", [*range(len(items))], rows, texts, _Loose(arrays, origin or Origin()))


def without_image_vectors(split: Split) -> Split:
    """The split with only its objects, whose mean then stands in for each image."""
    data = split.data
    arrays = {name: array for name, array in data.arrays.items() if name != "image"}
    return replace(split, data=_Loose(arrays, data.origin, data.path, data.fingerprint))
