"""The size and the look of a split's features, by which other features can be told from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import FiniteFloat

from mmcap.data.store import Split

_CHUNK_BYTES = 1 << 24
_SAMPLE = 2000


@dataclass(frozen=True)
class Profile:
    rows: int
    mean: list[FiniteFloat]  # of each dimension
    size: FiniteFloat  # the root mean square of all values


def _rows(split: Split, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The array behind a model's input, and the split's rows of it."""
    if name == "image" and "image" in split.arrays:
        return split.arrays["image"], split.rows
    first, stop = split.arrays["object_offsets"][[split.rows.min(), split.rows.max() + 1]]
    return split.arrays["object_features"], np.arange(first, stop)


def _chunks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    return (array[rows[start : start + step]] for start in range(0, len(rows), step))


def _size(array: np.ndarray, rows: np.ndarray) -> float:
    squares = sum(np.square(chunk, dtype=np.float64).sum() for chunk in _chunks(array, rows))
    return math.sqrt(squares / max(1, len(rows) * array.shape[1]))


def feature_scale(split: Split, length: float | None = None) -> float:
    """What the split's image vectors, or else its objects, are divided by.

    Their numbers then have a root mean square of 1, or their lengths one of `length`.
    """
    array, rows = _rows(split, "image")
    size = _size(array, rows) or 1.0
    return size if length is None else size * math.sqrt(array.shape[1]) / length


def profile(split: Split, name: str) -> Profile:
    """Describe an evenly spaced sample of the input `name`, which is image or objects."""
    array, rows = _rows(split, name)
    rows = np.sort(rows)[:: 1 + len(rows) // _SAMPLE]
    total = sum(
        (chunk.sum(axis=0, dtype=np.float64) for chunk in _chunks(array, rows)),
        np.zeros(array.shape[1]),
    )
    mean = [float(f"{value:.4g}") for value in total / max(1, len(rows))]
    return Profile(len(rows), mean, _size(array, rows))


def look_unrelated(known: Profile, other: Profile) -> bool:
    """Whether the dimensions' means have nothing in common, where there is enough to tell.

    One extractor's means correlate by over 0.5 even between dogs and all of Flickr8k, and two
    extractors' by about 0.
    """
    distinctive = np.std(known.mean) > 3 * known.size / math.sqrt(max(1, known.rows))
    if other.rows < 20 or not 64 <= len(known.mean) == len(other.mean) or not distinctive:
        return False
    return bool(np.std(other.mean) == 0 or np.corrcoef(known.mean, other.mean)[0, 1] < 0.2)
