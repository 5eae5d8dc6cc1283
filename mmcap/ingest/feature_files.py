"""Feature files: `.npy`, `.npz`, HDF5, MATLAB, bottom-up attention's TSV, and folders of them."""

import re
from base64 import b64decode
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mmcap.data.captions import split_name
from mmcap.data.containers import Archive, open_hdf5, open_npy, read_whole, reading, strings
from mmcap.data.rows import OBJECT_COLUMNS, Item
from mmcap.ingest.records import Record
from mmcap.io import limits
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some

_IDS = ("image_id", "image_ids", "ids", "images", "filenames")
_FEATURES = ("features", "feats", "image_features")
_BLOCK = 1 << 22  # numbers
_KEYS = ("features", "feat", "z")  # in the file of one image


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


def _table_or_keyed(path: Path, keys: Sequence[str], get: Callable[[str], Any]) -> FeatureFile:
    """Either arrays with a row for each image or object, or an array under each image's id."""
    ids = next((key for key in _IDS if key in keys), None)
    others = [key for key in keys if key != ids and key not in OBJECT_COLUMNS]
    matrix = next((key for key in _FEATURES if key in keys), None)
    if matrix is None and len(others) == 1 and (ids or others[0].startswith("arr_")):
        matrix = others[0]
    if matrix is None and (ids or not keys):
        raise MmcapError(f"{path} has the arrays {some(keys) or 'none'}, and lacks features.")
    if matrix is None:

        def read(row: int) -> Item:
            with reading(path, "an array"):
                check_features(array := get(keys[row]), f"{keys[row]} in {path}", range(1, 4))
                return {"features": np.asarray(array[()])}

        return FeatureFile(path, len(keys), read, [key.removesuffix("/img_feats") for key in keys])
    arrays = {name: get(name) for name in OBJECT_COLUMNS[1:] if name in keys} | {
        "features": get(matrix)
    }
    if ids is None:
        return of_arrays(path, arrays)
    where = f"{ids} in {path}"
    return of_arrays(path, arrays, strings(read_whole(get(ids), where), where))


def open_npy_file(path: Path, context: OpenContext) -> FeatureFile:
    return of_arrays(path, {"features": open_npy(path)})


def open_npz(path: Path, context: OpenContext) -> FeatureFile:
    archive = context.stack.enter_context(closing(Archive(path, context.scratch)))
    return _table_or_keyed(path, archive.names, archive.__getitem__)


def open_hdf5_file(path: Path, context: OpenContext) -> FeatureFile:
    file, keys = context.stack.enter_context(open_hdf5(path)), []
    with reading(path, "HDF5"):
        file.visititems(lambda key, node: keys.append(key) if hasattr(node, "shape") else None)
        # GroundedTranslation keeps each image's vector in a group, beside its descriptions.
        grouped = [key for key in keys if key.endswith("/img_feats")]
        return _table_or_keyed(path, grouped or keys, file.__getitem__)


def _variable(path: Path, names: Sequence[str]) -> str:
    if "feats" not in names and len(names) != 1:
        raise MmcapError(f"{path} has the variables {some(names) or 'none'}. It needs `feats`.")
    return "feats" if "feats" in names else names[0]


def _images_are_columns(path: Path, shape: tuple[int, ...], images: int) -> bool:
    """Whether each column is an image. A square matrix is read so, as `vgg_feats.mat` is."""
    if len(shape) != 2 or images not in shape:
        raise MmcapError(
            f"{path} holds a matrix of shape {shape}, and there are {images:,} images. "
            "Pass --feature-ids with the image of each column."
        )
    limits.check_shape(shape[::-1] if shape[1] == images else shape, path)
    return shape[1] == images


def _transposed_on_disk(matrix: Any, path: Path) -> np.ndarray:
    """Copy the matrix transposed, because HDF5 is very slow at reading one column."""
    copy = np.lib.format.open_memmap(path, "w+", matrix.dtype, matrix.shape[::-1])
    step = max(1, _BLOCK // matrix.shape[1])
    for start in range(0, len(matrix), step):
        copy[:, start : start + step] = matrix[start : start + step].T
    return np.asarray(copy)


def open_mat(path: Path, context: OpenContext) -> FeatureFile:
    import h5py
    from scipy.io import loadmat, whosmat

    with reading(path, "a MATLAB file"):
        if h5py.is_hdf5(path):  # version 7.3, which HDF5 shows transposed
            file = context.stack.enter_context(open_hdf5(path))
            matrix = file[_variable(path, [name for name in file if not name.startswith("#")])]
            if not _images_are_columns(path, matrix.shape[::-1], context.expected_rows):
                matrix = _transposed_on_disk(matrix, context.scratch / "transposed.npy")
        else:
            shapes = {name: shape for name, shape, _ in whosmat(path)}
            name = _variable(path, list(shapes))
            by_column = _images_are_columns(path, shapes[name], context.expected_rows)
            matrix = np.asarray(loadmat(path, variable_names=[name])[name])
            matrix = matrix.T if by_column else matrix
    return of_arrays(path, {"features": matrix})


def _read_image_file(path: Path, context: OpenContext) -> Item:
    if path.suffix.lower() == ".npy":
        return {"features": open_npy(path)}
    with closing(Archive(path, context.scratch)) as archive:
        keys = [key for key in _KEYS if key in archive.names] or archive.names
        if len(keys) != 1:
            raise MmcapError(f"{path} has the arrays {some(archive.names)}. It needs one `feat`.")
        others = {name: archive[name] for name in OBJECT_COLUMNS[1:] if name in archive.names}
        return others | {"features": archive[keys[0]]}


def by_image(folder: Path, files: Sequence[Path], context: OpenContext) -> FeatureFile:
    def read(row: int) -> Item:
        item = _read_image_file(files[row], context)
        check_features(item["features"], files[row], range(1, 5))
        return item

    return FeatureFile(folder, len(files), read, [file.stem for file in files])


def split_of(file: Path) -> str:
    """The split that starts a name such as `val-resnet50-avgpool.npy` or `val_features.npy`."""
    return split_name(re.sub(r"_(feats|features)$", "", re.split(r"[-.]", file.name)[0].lower()))


def _split_file(split: str | None, files: Sequence[Path], objects: bool) -> Path:
    """Where a split has both a vector and a map, the map gives the objects."""
    own = [file for file in files if split_of(file) == split]
    if len(own) > 1:
        own = [file for file in own if (open_npy(file).ndim > 2) == objects] or own
    if len(own) != 1:
        raise MmcapError(
            f"{files[0].parent} should hold one file for the split {split}, and holds "
            f"{some(file.name for file in own) or 'none'}. Name it like {split}-features.npy."
        )
    return own[0]


def by_split(files: Sequence[Path], records: Sequence[Record], objects: bool) -> FeatureFile:
    """A row for each record, from its split's file, whose rows follow the split's image list."""
    splits = np.array([str(record.split) for record in records])
    places = np.zeros(len(records), np.int64)
    sources = {}
    for split in dict.fromkeys(splits.tolist()):
        file, members = _split_file(split, files, objects), splits == split
        sources[split] = source = of_arrays(file, {"features": open_npy(file)})
        if source.count != members.sum():
            raise MmcapError(
                f"{file} has {source.count:,} rows but the {split} split lists "
                f"{members.sum():,} images. Pass the features of this split."
            )
        places[members] = np.arange(source.count)
    return FeatureFile(
        files[0].parent, len(records), lambda row: sources[splits[row]].read(places[row])
    )


class _TsvRow(NamedTuple):
    file: IO[bytes]
    offset: int
    where: str
    image: str
    width: int
    fault: str | None


def _floats(field: bytes, count: int) -> np.ndarray:
    # Python 3 versions of the extractor write b'...'.
    raw = b64decode(field.removeprefix(b"b'").removesuffix(b"'"), validate=True)
    return np.frombuffer(raw, "<f4").reshape(count, -1)


def _parse_tsv_line(line: bytes) -> Item:
    """The fields are the id, width, height and box count, then boxes and features in base64."""
    fields = line.strip().split(b"\t")
    if len(fields) != 6:
        raise ValueError(f"it has {len(fields)} fields, not 6")
    width, height, count = map(int, fields[1:4])
    if not 0 < min(width, height, count) <= max(width, height, count) < 2**31:
        raise ValueError("its width, height and number of boxes must be positive")
    boxes, features = (_floats(field, count) for field in fields[4:])
    if boxes.shape[1] != 4 or not features.size:
        raise ValueError(f"its boxes and features are not those of {count} objects")
    return {"features": features, "boxes": boxes / np.array([width, height] * 2, "f4")}


def _index_tsv(path: Path, file: IO[bytes]) -> Iterator[_TsvRow]:
    for number, line in enumerate(iter(lambda: file.readline(limits.TSV_LINE + 1), b""), 1):
        if len(line) > limits.TSV_LINE:
            raise MmcapError(
                f"{path}, line {number} is over the limit of {limits.TSV_LINE:,} bytes."
            )
        image = line[:300].removeprefix(BOM_UTF8).split(b"\t")[0].decode(errors="replace").strip()
        if line.isspace() or image.lower() == "image_id":
            continue
        place = (file, file.tell() - len(line), f"{path}, line {number}", image)
        try:
            yield _TsvRow(*place, _parse_tsv_line(line)["features"].shape[1], None)
        except ValueError as error:
            yield _TsvRow(*place, 0, str(error)[:100])


def open_tsv(origin: Path, shards: Sequence[Path], context: OpenContext) -> FeatureFile:
    places = [
        place
        for path in shards
        for place in _index_tsv(path, context.stack.enter_context(path.open("rb")))
    ]
    # A row that was cut at just the wrong byte still decodes, but to narrower features.
    widths = Counter(place.width for place in places if not place.fault)
    usual = max(widths, key=lambda width: (widths[width], width), default=None)
    for place in places:
        if place.width != usual:
            fault = place.fault or f"its features have width {place.width}, not {usual}"
            problem = f"{place.where}: the row of image {place.image:.60} is damaged: {fault}"
            if not context.skip_damaged:
                raise MmcapError(f"{problem}. Replace it, or pass --skip-damaged.")
            warn(f"{problem}. Skipped it.")
    whole = [place for place in places if place.width == usual]

    def read(row: int) -> Item:
        whole[row].file.seek(whole[row].offset)
        return _parse_tsv_line(whole[row].file.readline())

    return FeatureFile(origin, len(whole), read, [place.image for place in whole])
