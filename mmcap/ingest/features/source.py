"""The common interface of an open feature file."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.data.containers import reading
from mmcap.data.objects import Item


@dataclass(frozen=True)
class FeatureFile:
    """Rows that are read one at a time. `names` has each row's image, if the file says."""

    path: Path
    count: int
    read: Callable[[int], Item]
    names: list[str] | None = None
    # If the rows are single vectors: read several, as the objects of one image.
    read_many: Callable[[list[int]], Item] | None = None


@dataclass(frozen=True)
class OpenContext:
    """What opening a file may need."""

    stack: ExitStack  # closes the files
    scratch: Path
    expected_rows: int
    skip_damaged: bool
    encoding: str | None = None  # of a list of ids that is not Unicode


def check_features(array: Any, where: object, axes: range) -> None:
    limits.check_shape((1, *array.shape) if 1 in axes else array.shape, where)
    if array.ndim not in axes or 0 in array.shape[-1:] or array.dtype.kind not in "fiu":
        raise MmcapError(
            f"{where} holds {array.dtype} of shape {array.shape}. Each image needs numbers: a "
            "vector, a row for each object, or a spatial map."
        )


def of_arrays(path: Path, arrays: Mapping[str, Any], names: list[str] | None = None) -> FeatureFile:
    """The rows of arrays, or HDF5 data sets, of one length."""
    check_features(arrays["features"], path, range(2, 5))
    count = len(arrays["features"])
    for name, array in arrays.items():
        limits.check_shape(array.shape, f"{name} in {path}")
        if array.shape[:1] != (count,):
            raise MmcapError(f"{name} in {path} has the shape {array.shape}, not {count:,} rows.")

    def read(rows: int | list[int]) -> Item:
        with reading(path, "an array"):
            return {name: np.asarray(array[rows]) for name, array in arrays.items()}

    source = FeatureFile(path, count, read, None, read if arrays["features"].ndim == 2 else None)
    return source if names is None else with_names(source, names, "its list of ids")


def with_names(source: FeatureFile, names: list[str], origin: object) -> FeatureFile:
    if len(names) != source.count:
        raise MmcapError(
            f"{source.path} has {source.count:,} rows but {origin} lists {len(names):,} images. "
            "Pass --feature-ids with the image of each row."
        )
    return replace(source, names=names)
