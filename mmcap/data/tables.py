"""Features as numbered rows, so that a batch can name its features before anything reads them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmcap.data.ragged import Ragged, offsets_of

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
