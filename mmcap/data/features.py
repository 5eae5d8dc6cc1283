"""Joining image vectors and detected objects to captioned images, by id."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmcap.data.ragged import offsets_of
from mmcap.data.records import ImageId
from mmcap.errors import MmcapError, some
from mmcap.files import read_names

_CHUNK_BYTES = 1 << 24
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Selection:
    """Rows of an array, which is read a chunk at a time."""

    array: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.array.shape[1:])

    def chunks(self) -> Iterator[np.ndarray]:
        step = max(1, _CHUNK_BYTES // max(1, self.array[:1].nbytes))
        for start in range(0, len(self.rows), step):
            yield self.array[self.rows[start : start + step]]


def _check_finite(selection: Selection, name: str, image_of: Callable[[int], ImageId]) -> None:
    with np.errstate(over="ignore"):  # models compute in float32, so values must fit it
        finite = [
            np.isfinite(chunk.astype(np.float32)).reshape(len(chunk), -1).all(axis=1)
            for chunk in selection.chunks()
        ]
    if finite and len(bad := np.flatnonzero(~np.concatenate(finite))):
        images = some(dict.fromkeys(map(image_of, bad.tolist())))
        raise MmcapError(f"{name} has NaN or infinite values for {images}. Extract them again.")


def _check_matrix(array: np.ndarray, name: str) -> None:
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind not in "fiu":
        raise MmcapError(
            f"{name} holds {array.dtype} of shape {array.shape}. "
            "It needs a row of numbers for each id."
        )


def _id_of_row(names: Sequence[str], images: Sequence[ImageId]) -> list[str]:
    """Spell the names as the captions do, where they differ by a folder or extension only."""
    exact = {str(image) for image in images}
    stems = Counter(Path(image).stem for image in exact)
    by_stem = {Path(image).stem: image for image in exact if stems[Path(image).stem] == 1}
    taken = exact.intersection(names)
    spelled = (name if name in exact else by_stem.get(Path(name).stem, name) for name in names)
    return [name if new in taken else new for name, new in zip(names, spelled, strict=True)]


def join_vectors(path: Path, ids: Path | None, images: Sequence[ImageId]) -> dict[str, Selection]:
    """Pick each image's row from a `.npy` file, whose rows the file `ids` names."""
    if path.is_dir():
        path = path / "features.npy"
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except _UNREADABLE as error:
        raise MmcapError(f"cannot read {path} as a .npy array of numbers: {error}.") from error
    _check_matrix(array, str(path))
    if ids is None and not path.with_name("images.txt").is_file():
        raise MmcapError(f"nothing names the rows of {path}. Pass --feature-ids, an image a line.")
    ids = ids or path.with_name("images.txt")
    names = _id_of_row(read_names(ids), images)
    if len(names) != len(array):
        raise MmcapError(
            f"{path} has {len(array):,} rows but {ids} lists {len(names):,} images. "
            "Pass --feature-ids with the image of each row."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MmcapError(f"{ids} repeats {some(repeated)}. Each image needs exactly one row.")
    row_of = {name: row for row, name in enumerate(names)}
    if missing := [image for image in images if str(image) not in row_of]:
        raise MmcapError(
            f"{ids} has no features for {len(missing):,} of {len(images):,} images: "
            f"{some(missing)}. Extract them, or take those images out of the splits."
        )
    selection = Selection(array, np.array([row_of[str(image)] for image in images]))
    _check_finite(selection, str(path), images.__getitem__)
    return {"image": selection}


def _read_objects(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            names = ("image_id", "features", "boxes", "scores", "labels")
            table = {name: archive[name] for name in names if name in archive}
    except _UNREADABLE as error:
        raise MmcapError(f"cannot read {path} as a .npz of plain arrays: {error}.") from error
    if absent := [name for name in ("image_id", "features") if name not in table]:
        raise MmcapError(
            f"{path} needs the arrays image_id and features, and lacks {some(absent)}."
        )
    _check_matrix(table["features"], f"features in {path}")
    rows = len(table["features"])
    shapes = {"image_id": (rows,), "boxes": (rows, 4), "scores": (rows,), "labels": (rows,)}
    for name in shapes.keys() & table.keys():
        kinds, noun = ("USiu", "ids") if name == "image_id" else ("fiu", "numbers")
        if table[name].shape != shapes[name] or table[name].dtype.kind not in kinds:
            raise MmcapError(
                f"{name} in {path} holds {table[name].dtype} of shape {table[name].shape}. For "
                f"{rows:,} objects it needs {noun} of shape {shapes[name]}."
            )
    # A detector's boxes may reach a little past the image, but pixels go far past 1.
    if "boxes" in table and np.isfinite(table["boxes"]).all() and (table["boxes"] > 2).any():
        raise MmcapError(f"boxes in {path} look like pixels. Give x1, y1, x2, y2 between 0 and 1.")
    return table


def join_objects(path: Path, images: Sequence[ImageId]) -> dict[str, Selection]:
    """Group the rows of an objects `.npz` by image. An image may have none."""
    table = _read_objects(path)
    owners = _id_of_row(table.pop("image_id").astype(str).tolist(), images)
    rows_of: dict[str, list[int]] = {}
    for row, owner in enumerate(owners):
        rows_of.setdefault(owner, []).append(row)
    groups = [rows_of.get(str(image), []) for image in images]
    rows = np.array([row for group in groups for row in group], np.int64)
    if not len(rows):
        raise MmcapError(
            f"no image_id in {path} ({some(rows_of, 2)}) is a captioned image ({some(images, 2)}). "
            "Pass the objects of this data set."
        )
    offsets = offsets_of([len(group) for group in groups])
    joined = {"object_offsets": Selection(offsets, np.arange(len(offsets)))}
    for name, array in table.items():
        joined[f"object_{name}"] = selection = Selection(array, rows)
        _check_finite(selection, f"{name} in {path}", lambda row: owners[rows[row]])
    return joined
