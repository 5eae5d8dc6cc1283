"""Features in one `.npy`, `.npz`, HDF5 or MATLAB file."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import limits
from mmcap.base.errors import MmcapError, some
from mmcap.data.containers import Archive, open_hdf5, open_npy, read_whole, reading, strings
from mmcap.data.objects import OBJECT_COLUMNS, Item
from mmcap.ingest.features.source import FeatureFile, OpenContext, check_features, of_arrays

_IDS = ("image_id", "image_ids", "ids", "images", "filenames")
_FEATURES = ("features", "feats", "image_features")
_BLOCK = 1 << 22  # numbers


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


def npy(path: Path, context: OpenContext) -> FeatureFile:
    return of_arrays(path, {"features": open_npy(path)})


def npz(path: Path, context: OpenContext) -> FeatureFile:
    archive = context.stack.enter_context(closing(Archive(path, context.scratch)))
    return _table_or_keyed(path, archive.names, archive.__getitem__)


def hdf5(path: Path, context: OpenContext) -> FeatureFile:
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


def mat(path: Path, context: OpenContext) -> FeatureFile:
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
