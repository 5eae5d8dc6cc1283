"""Boxes from a file of their own, brought to x1, y1, x2, y2 between 0 and 1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from mmcap.data.captions import ImageId
from mmcap.data.containers import open_npy
from mmcap.data.rows import Item
from mmcap.ingest import tfds
from mmcap.ingest.english_layouts import Image
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.records import Record
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import listing, read_json
from mmcap.io.validation import Many, validate

Size = tuple[int, int]
_Side = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# TFDS numbers COCO's 80 categories from 0. COCO's own ids have gaps.
_CATEGORY_IDS = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])


@dataclass(frozen=True)
class Boxes:
    path: Path
    of_record: Callable[[int], Item]
    ground_truth: bool


@dataclass(frozen=True)
class _Object:
    image_id: ImageId
    bbox: tuple[FiniteFloat, FiniteFloat, _Side, _Side]  # x, y, width, height in pixels
    category_id: Annotated[int, Field(ge=0, lt=2**31)] = 0
    score: FiniteFloat | None = None
    iscrowd: bool = False


@dataclass(frozen=True)
class _File:
    images: Many[Image]
    annotations: Many[_Object]


def _scaled(corners: np.ndarray, size: Size | None, record: Record, path: Path) -> np.ndarray:
    if size is None and len(corners):
        raise MmcapError(
            f"the boxes in {path} are in pixels, and nothing gives the size of {record.id}. "
            "Prepare from COCO captions JSON, or pass --image-size if all have one size."
        )
    return (corners / np.array((size or (1, 1)) * 2)).astype(np.float32)


def _matched(path: Path, names: list[str], records: Sequence[Record]) -> list[list[int]]:
    if not any(rows := rows_by_image(names, records)):
        raise MmcapError(
            f"no image in {path} ({some(names, 2)}) is a captioned image ({records[0].id}). "
            "Pass the boxes of this data set."
        )
    return rows


def _from_json(
    path: Path, records: Sequence[Record], size: Size | None, encoding: str | None
) -> Boxes:
    """COCO instances, or detection results, which are a bare list and have scores."""
    raw = read_json(path, encoding)
    content = validate(
        _File, {"images": [], "annotations": raw} if type(raw) is list else raw, path
    )
    objects = [found for found in content.annotations if not found.iscrowd]
    sizes = {str(image.id): image.size for image in content.images}
    files = {str(image.id): image.file_name for image in content.images}
    ids = [str(found.image_id) for found in objects]
    kinds = (ids, [str(files.get(image) or image) for image in ids])
    names = max(kinds, key=lambda names: sum(map(bool, rows_by_image(names, records, quiet=True))))
    rows = _matched(path, names, records)
    scored = any(found.score is not None for found in objects)

    def of_record(index: int) -> Item:
        own, record = [objects[row] for row in rows[index]], records[index]
        corners = np.array([found.bbox for found in own]).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        own_size = sizes.get(str(own[0].image_id)) if own else None
        item = {
            "boxes": _scaled(corners, own_size or size or record.size, record, path),
            "labels": np.array([found.category_id for found in own], np.int32),
        }
        return item | ({"scores": np.array([found.score for found in own], "f4")} if scored else {})

    return Boxes(path, of_record, ground_truth=not scored)


def _from_tfds(path: Path, records: Sequence[Record]) -> Boxes:
    examples = [example for _, example in tfds.read_examples(path, "objects")]
    if not all({"bbox", "label", "is_crowd"} <= e["objects"].keys() for e in examples):
        raise MmcapError(f"the objects in {path} are not those of coco_captions.")
    rows = _matched(path, [str(tfds.plain(example["image/id"])) for example in examples], records)

    def of_record(index: int) -> Item:
        if not rows[index]:
            return {"boxes": np.zeros((0, 4))}
        objects = examples[rows[index][0]]["objects"]
        single = ~objects["is_crowd"]
        return {
            "boxes": objects["bbox"][single][:, [1, 0, 3, 2]],  # from ymin, xmin, ymax, xmax
            "labels": _CATEGORY_IDS[objects["label"][single]].astype(np.int32),
        }

    return Boxes(path, of_record, ground_truth=True)


def _from_folder(path: Path, records: Sequence[Record], size: Size | None) -> Boxes:
    """A `.npy` of pixel corners for each image."""
    files = [file for file in listing(path) if file.suffix.lower() == ".npy"]
    rows = _matched(path, [file.stem for file in files], records)

    def of_record(index: int) -> Item:
        if len(rows[index]) != 1:
            raise MmcapError(f"{path} needs exactly one file for {records[index].id}.")
        corners = open_npy(file := files[rows[index][0]])
        if corners.shape[1:] != (4,) or corners.dtype.kind not in "fiu":
            raise MmcapError(f"{file} has the shape {corners.shape}. It needs 4 numbers a box.")
        return {"boxes": _scaled(corners, size or records[index].size, records[index], path)}

    return Boxes(path, of_record, ground_truth=False)


def open_boxes(
    path: Path, records: Sequence[Record], size: Size | None, encoding: str | None = None
) -> Boxes:
    if not path.is_dir():
        return _from_json(path, records, size, encoding)
    return (
        _from_tfds(path, records) if tfds.versions_in(path) else _from_folder(path, records, size)
    )
