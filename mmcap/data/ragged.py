"""Rows of unequal length, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from jaxtyping import Int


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
