"""Finding each image in `--features` or `--objects`, and turning it into the store's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmcap.data import maps
from mmcap.data.rows import Item
from mmcap.ingest import feature_files
from mmcap.ingest.boxes import Boxes
from mmcap.ingest.feature_files import FeatureFile, OpenContext, with_names
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.paths import refuse_pipe
from mmcap.ingest.records import Corpus, Record
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import listing, read_names

_OPENERS = {
    ".npy": feature_files.open_npy_file,
    ".npz": feature_files.open_npz,
    ".h5": feature_files.open_hdf5_file,
    ".hdf5": feature_files.open_hdf5_file,
    ".mat": feature_files.open_mat,
}
_TSV = re.compile(r"\.tsv(\.\d+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    source: FeatureFile
    rows: list[list[int]]  # for each record
    by_position: bool
    rows_are_objects: bool = False

    def item(self, record: int) -> Item | None:
        """What the source has for a record. Only a table of objects may have nothing."""
        rows, read_many = self.rows[record], self.source.read_many
        if self.rows_are_objects and read_many:
            return read_many(rows) if rows else None
        return self.source.read(rows[0])


def _open_file(path: Path, ids: Path | None, context: OpenContext) -> FeatureFile:
    if _TSV.search(path.name):
        return feature_files.open_tsv(path, [path], context)
    if (opener := _OPENERS.get(path.suffix.lower())) is None:
        raise MmcapError(
            f"{path} is not a {', '.join(_OPENERS)} or .tsv file. Convert it to one: files such "
            "as .pth and .pkl are pickles, which can run code when they are read."
        )
    if ids is None and path.with_name("images.txt").is_file():
        ids = path.with_name("images.txt")
    names = read_names(ids, context.encoding) if ids else None
    source = opener(path, context if names is None else replace(context, expected_rows=len(names)))
    return with_names(source, names, ids) if source.names is None and names is not None else source


def _open(
    path: Path, ids: Path | None, corpus: Corpus, objects: bool, context: OpenContext
) -> tuple[FeatureFile, str | None]:
    """The source, and why its rows cannot be taken in the records' order if they cannot."""
    if not path.is_dir():
        return _open_file(path, ids, context), corpus.disorder
    for name in ("objects.npz", "features.npy") if objects else ("features.npy",):
        if (path / name).is_file():
            return _open_file(path / name, ids, context), corpus.disorder
    content = listing(path)
    files = [file for file in content if file.suffix.lower() in (".npy", ".npz")]
    splits = {record.split for record in corpus.records}
    if any(feature_files.split_of(file) in splits for file in files):
        return feature_files.by_split(files, corpus.records, objects), None
    if files:
        return feature_files.by_image(path, files, context), None
    if shards := [file for file in content if _TSV.search(file.name)]:
        return feature_files.open_tsv(path, shards, context), None
    raise MmcapError(f"{path} holds no .npy, .npz or .tsv files. Name the feature file itself.")


def _by_position(source: FeatureFile, count: int, disorder: str | None) -> Located:
    if disorder or source.count != count:
        reason = disorder or f"it has {source.count:,} for {count:,} images"
        raise MmcapError(
            f"nothing names the rows of {source.path}, and {reason}. "
            "Pass --feature-ids with the image of each row."
        )
    warn(
        f"{source.path} has no ids, so its rows are joined to the images by position. Nothing can "
        "check that; after training, `mmcap evaluate --shuffle image` should lose much CIDEr."
    )
    return Located(source, [[row] for row in range(count)], by_position=True)


def _check_one_each(source: FeatureFile, rows: list[list[int]], records: Sequence[Record]) -> None:
    repeated = [name for name, count in Counter(source.names).items() if count > 1]
    pairs = list(zip(records, rows, strict=True))
    if repeated := repeated or [str(record.id) for record, own in pairs if len(own) > 1]:
        raise MmcapError(f"{source.path} repeats {some(repeated)}. Each image needs one entry.")
    if missing := [record.id for record, own in pairs if not own]:
        raise MmcapError(
            f"{source.path} has no features for {len(missing):,} of {len(records):,} images: "
            f"{some(missing)}. Its names look like {some((source.names or [])[:1])!r}. Names in "
            "different folders never match. Correct the names, as with --feature-ids, or "
            "extract those images, or take them out of the splits."
        )


def locate(
    path: Path, ids: Path | None, corpus: Corpus, context: OpenContext, *, objects: bool
) -> Located:
    if not path.exists():
        raise MmcapError(f"{path} does not exist. Name the file or folder with the features.")
    refuse_pipe(path)
    source, disorder = _open(path, ids, corpus, objects, context)
    if source.names is None:
        return _by_position(source, len(corpus.records), disorder)
    rows = rows_by_image(source.names, corpus.records)
    if not (objects and source.read_many):
        _check_one_each(source, rows, corpus.records)
        return Located(source, rows, by_position=False)
    if not any(rows):
        raise MmcapError(
            f"no image_id in {path} ({some(dict.fromkeys(source.names), 2)}) is a captioned image "
            f"({some((r.id for r in corpus.records), 2)}). Pass the objects of this data set."
        )
    return Located(source, rows, by_position=False, rows_are_objects=True)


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
