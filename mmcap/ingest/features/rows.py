"""Turning what a feature file has for each image into rows of the store's arrays."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmcap.base.errors import MmcapError, some
from mmcap.data.objects import Item
from mmcap.ingest.features import maps
from mmcap.ingest.features.boxes import Boxes
from mmcap.ingest.features.locate import Located
from mmcap.ingest.records import Record


def _float_type(array: np.ndarray) -> np.dtype:
    return array.dtype if array.dtype.kind == "f" else np.dtype(np.float32)


def _plain(features: np.ndarray, where: str) -> np.ndarray:
    """A vector, a row for each object, or a map with its channels last."""
    if features.ndim == 4 and len(features) == 1:
        features = features[0]
    if features.ndim == 4:
        raise MmcapError(f"{where} has the shape {features.shape}, which is not that of one image.")
    return maps.channels_last(features, where) if features.ndim == 3 else features


def _vector(item: Item, where: str) -> Item:
    """Objects, or the cells of a map, are averaged."""
    features = _plain(item["features"], where)
    cells = features.reshape(-1, features.shape[-1])
    if not len(cells):
        raise MmcapError(f"{where} is empty. Extract it again.")
    if len(cells) > 1:
        cells = cells.mean(axis=0, dtype=np.float64, keepdims=True).astype(_float_type(cells))
    return {"image": cells}


def _objects(item: Item | None, given: Item | None, where: str) -> Item:
    """An image's objects. Boxes `given` by another file pool a map, or follow the rows' order."""
    if item is None or (
        given is not None and not len(given["boxes"]) and item["features"].ndim > 2
    ):
        return {}
    features = _plain(item["features"], where)
    if features.ndim == 3 and given is not None:
        item = {"features": maps.pool(features, given["boxes"]).astype(_float_type(features))}
    elif features.ndim == 3:
        cells = features.reshape(-1, features.shape[2])
        item = {"features": cells, "boxes": maps.cell_boxes(*features.shape[:2])}
    else:
        item = item | {"features": np.atleast_2d(features)}
    item, count = item | (given or {}), len(item["features"])
    shapes = {"boxes": (count, 4), "scores": (count,), "labels": (count,)}
    for name in sorted(shapes.keys() & item.keys()):
        if item[name].shape != shapes[name] or item[name].dtype.kind not in "fiu":
            raise MmcapError(
                f"{where} has {count:,} objects, so its {name} need to be numbers of shape "
                f"{shapes[name]}. They are {item[name].dtype} of shape {item[name].shape}."
            )
    # A detector's boxes may reach a little past the image, but pixels go far past 1.
    if "boxes" in item and 2 < item["boxes"].max(initial=0) < np.inf:
        raise MmcapError(
            f"the boxes of {where} look like pixels, or lie outside the image. "
            "Give x1, y1, x2, y2 between 0 and 1, or the right image size."
        )
    return {f"object_{name}": array for name, array in item.items()} if count else {}


class _ConsistencyCheck:
    """Checks that every image has the same arrays, widths and types as the first."""

    def __init__(self, located: Located) -> None:
        self._path = located.source.path
        self._first: tuple[object, dict[str, tuple[int, ...]], Item] | None = None
        self._infinite: list[object] = []

    def __call__(self, rows: Item, image: object) -> Item:
        if not rows:
            return rows
        shapes = {name: array.shape[1:] for name, array in rows.items()}
        if self._first is None:
            self._first = (image, shapes, rows)
        first, expected, like = self._first
        if shapes != expected or not all(
            np.can_cast(rows[name].dtype, like[name].dtype, "same_kind") for name in rows
        ):
            raise MmcapError(
                f"{self._path} has {_describe(like)} for {first}, but {_describe(rows)} for "
                f"{image}. Make all features with the same extractor."
            )
        rows = {
            name: array.astype(like[name].dtype.newbyteorder("="), copy=False)
            for name, array in rows.items()
        }
        # Models compute in float32, so values must fit it.
        if not all(np.isfinite(x.astype(np.float32, copy=False)).all() for x in rows.values()):
            self._infinite.append(image)
        return rows

    def finish(self) -> None:
        if self._infinite:
            raise MmcapError(
                f"{self._path} has NaN or infinite values for {some(self._infinite)}. "
                "Extract them again."
            )
        if self._first is None:
            raise MmcapError(f"{self._path} has no objects for any image. Leave out --objects.")


def _describe(rows: Item) -> str:
    return some(f"{name} of {x.dtype} {list(x.shape[1:])}" for name, x in sorted(rows.items()))


def vector_rows(
    located: Located, records: Sequence[Record], order: Sequence[int]
) -> Iterator[Item]:
    check = _ConsistencyCheck(located)
    for index in order:
        image, item = records[index].id, located.item(index)
        assert item is not None
        with np.errstate(all="ignore"):
            rows = check(_vector(item, f"{image} in {located.source.path}"), image)
        yield rows
    check.finish()


def object_rows(
    located: Located, boxes: Boxes | None, records: Sequence[Record], order: Sequence[int]
) -> Iterator[Item]:
    check, total = _ConsistencyCheck(located), 0
    yield {"object_offsets": np.zeros(1, np.int64)}
    for index in order:
        image = records[index].id
        with np.errstate(all="ignore"):
            given = boxes.of_record(index) if boxes else None
            found = _objects(located.item(index), given, f"{image} in {located.source.path}")
            rows = check(found, image)
        total += len(rows.get("object_features", ()))
        yield rows | {"object_offsets": np.array([total], np.int64)}
    check.finish()
