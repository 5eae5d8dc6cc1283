"""Features as numbered rows: choosing an image's objects, and reading rows when they are needed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmcap.config.keys import DataConfig
from mmcap.io.errors import MmcapError


def offsets_of(lengths: Sequence[int] | np.ndarray) -> Int[np.ndarray, " rows+1"]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def ranks_within(lengths: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " values"]:
    """Each value's position in its row: lengths (2, 3) give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)


@dataclass(frozen=True)
class Ragged:
    values: Int[np.ndarray, " values"]
    offsets: Int[np.ndarray, " rows+1"]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        values = np.fromiter(chain.from_iterable(rows), np.int32)
        return cls(values, offsets_of([len(row) for row in rows]))

    @property
    def lengths(self) -> Int[np.ndarray, " rows"]:
        return np.diff(self.offsets)

    def pad(
        self, rows: Int[np.ndarray, " batch"], width: int, filler: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chosen rows, cut or filled up to `width`, and a mask of their real values."""
        positions = self.offsets[rows, None] + np.arange(width)
        real = positions < self.offsets[rows + 1, None]
        padded = np.full(real.shape, filler, self.values.dtype)
        padded[real] = self.values[positions[real]]
        return padded, real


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


NO_ROW = -1  # reads as zeros


@dataclass(frozen=True)
class MeanObjects:
    """The mean of each image's objects, which reads like an array with a row for each image."""

    features: np.ndarray
    objects: Ragged
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.objects.offsets) - 1, self.features.shape[1]

    def __getitem__(self, images: np.ndarray) -> np.ndarray:
        flat, offsets = images.ravel(), self.objects.offsets
        counts = offsets[flat + 1] - offsets[flat]
        rows, _ = self.objects.pad(flat, counts.max(initial=0), NO_ROW)
        sums = read_rows(self.features, rows).sum(axis=1)
        means = sums / np.maximum(counts, 1, dtype=np.float32)[:, None]
        return means.reshape(*images.shape, self.shape[1])


class Stored(NamedTuple):
    """An array of features, and the rows of it that a split can ask for."""

    array: np.ndarray | MeanObjects
    rows: Int[np.ndarray, " rows"]


def read_rows(
    array: np.ndarray | MeanObjects, rows: Int[np.ndarray, "*rows"]
) -> Float[np.ndarray, "*rows width"]:
    """A float32 copy of these rows."""
    real = rows != NO_ROW
    if real.all():
        return array[rows].astype(np.float32, copy=False)
    values = np.zeros((*rows.shape, array.shape[1]), np.float32)
    values[real] = array[rows[real]]
    return values


class Table:
    """The used rows of several arrays, numbered in one sequence. Shared rows appear only once."""

    def __init__(self, stored: Sequence[Stored]) -> None:
        self._arrays = list({id(one.array): one.array for one in stored}.values())
        used = [
            np.unique(np.concatenate([one.rows for one in stored if one.array is array]))
            for array in self._arrays
        ]
        self._starts = offsets_of([len(rows) for rows in used])
        self._rows = np.concatenate([*used, [0]])
        self._numbers = {}
        for array, rows, start in zip(self._arrays, used, self._starts, strict=False):
            numbers = np.full(array.shape[0] + 1, NO_ROW, np.int32)  # the last is for NO_ROW
            numbers[rows] = start + np.arange(len(rows))
            self._numbers[id(array)] = numbers
        # Half precision stays as it is, which halves the memory and leaves converting to a device.
        half = all(array.dtype == np.float16 for array in self._arrays)
        self.dtype = np.dtype(np.float16 if half else np.float32)
        # The last row holds zeros, so that NO_ROW is an index like any other.
        self.shape = (len(self._rows), self._arrays[0].shape[1])

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    def numbers(self, stored: Stored, rows: np.ndarray) -> np.ndarray:
        """The table's numbers for these rows of one of its arrays."""
        return self._numbers[id(stored.array)][rows]

    def __getitem__(self, numbers: Int[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows width"]:
        rows = self._rows[numbers]
        if len(self._arrays) == 1 and self.shape[0] > 1:  # this way copies each row only once
            values = self._arrays[0][rows].astype(self.dtype, copy=False)
            values[(numbers == NO_ROW) | (numbers == self._starts[-1])] = 0
            return values
        values = np.zeros((*numbers.shape, self.shape[1]), self.dtype)
        for array, start, stop in zip(self._arrays, self._starts, self._starts[1:], strict=False):
            own = (start <= numbers) & (numbers < stop)
            values[own] = array[rows[own]]
        return values


def tables_of(parts: Iterable[Mapping[str, Stored]]) -> dict[str, Table]:
    """A table for each kind of features that any of the parts has."""
    by_name: dict[str, list[Stored]] = {}
    for part in parts:
        for name, stored in part.items():
            by_name.setdefault(name, []).append(stored)
    return {name: Table(stored) for name, stored in by_name.items()}
