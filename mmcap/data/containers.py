"""Opening array files within the limits, without reading their numbers and without pickle."""

import math
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkstemp
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mmcap.io import limits
from mmcap.io.errors import MmcapError

_MOST_BYTES_AT_ONCE = 16 * limits.IMAGE_VALUES


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Report any error of a file's library as a fault in that file. They share no base class."""
    try:
        yield
    except MmcapError:
        raise
    except Exception as error:
        raise MmcapError(f"cannot read {path} as {kind}: {str(error)[:200]}.") from error


def _declared_bytes(file: IO[bytes], where: object) -> int:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    limits.check_shape(shape, where)
    return math.prod(shape) * dtype.itemsize


def open_npy(path: Path) -> np.ndarray:
    with reading(path, "a .npy array of numbers"):
        with path.open("rb") as file:
            _declared_bytes(file, path)
        return np.asarray(npy.open_memmap(path, mode="r"))


class Archive:
    """The arrays of a `.npz`. Large ones are unpacked into `scratch` and memory-mapped."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self._path, self._scratch = path, scratch
        with reading(path, "a .npz of plain arrays"):
            self._zip = zipfile.ZipFile(path)
        self.names = [name[:-4] for name in self._zip.namelist() if name.endswith(".npy")]

    def close(self) -> None:
        self._zip.close()

    def __getitem__(self, name: str) -> np.ndarray:
        where, member = f"{name} in {self._path}", self._zip.getinfo(f"{name}.npy")
        with reading(self._path, "a .npz of plain arrays"), self._zip.open(member) as file:
            size = _declared_bytes(file, where)
            if size != member.file_size - file.tell():
                raise MmcapError(f"{where} is not of its declared size, or holds Python objects.")
            file.seek(0)
            if size <= limits.IMAGE_VALUES:
                return npy.read_array(file, allow_pickle=False)
            handle, unpacked = mkstemp(dir=self._scratch)
            with open(handle, "wb") as copy:  # noqa: PTH123
                shutil.copyfileobj(file, copy)
        array = open_npy(Path(unpacked))
        if os.name == "posix":  # the space is then freed with the array
            Path(unpacked).unlink()
        return array


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    # The cache is large enough for chunks that span many rows.
    with reading(path, "HDF5"), h5py.File(path, "r", rdcc_nbytes=1 << 26) as file:
        yield file


def read_whole(array: Any, where: object) -> np.ndarray:
    """Load an array, which may be an HDF5 data set, unless it declares too much."""
    limits.check_shape(array.shape, where)
    if math.prod(array.shape) * array.dtype.itemsize > _MOST_BYTES_AT_ONCE:
        raise MmcapError(
            f"{where} declares the shape {array.shape}, which is over the limit of "
            f"{_MOST_BYTES_AT_ONCE:,} bytes. Is the file damaged?"
        )
    return np.asarray(array[()])


def strings(array: np.ndarray, where: object) -> list[str]:
    """A one-dimensional array of names, numbers or captions."""
    if array.ndim > 1 or array.dtype.kind not in "USOiu":
        raise MmcapError(
            f"{where} holds {array.dtype} of shape {array.shape}, not a list of names."
        )
    with reading(where, "UTF-8"):
        return [x.decode() if isinstance(x, bytes) else str(x) for x in array.ravel().tolist()]
