"""The partial results of an extraction, and joining them into the final arrays."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.lib.format import open_memmap

from mmcap.base.errors import MmcapError
from mmcap.base.writing import NOTHING, staged, write_text
from mmcap.data.containers import reading
from mmcap.data.objects import OBJECT_COLUMNS, Item

FOLDER = "unfinished"
OUTPUTS = ("features.npy", "images.txt", "objects.npz")


class Parts:
    """Each part holds some photographs' features, under stamps that change when their files do."""

    def __init__(self, out: Path, prefix: str = "") -> None:
        """New parts' names start with `prefix`, so that several shards can write at once."""
        self._folder, self._prefix = out / FOLDER, prefix
        self._places: dict[str, tuple[Path, int]] = {}
        self._objects: dict[str, int] = {}
        self._open: tuple[Path | None, Item] = (None, {})
        for path in sorted(self._folder.glob("*.npz")):
            try:
                self._index(path, self._read(path))
            except (MmcapError, KeyError):  # its photographs are extracted again
                continue

    def _read(self, path: Path) -> Item:
        if path != self._open[0]:
            with reading(path, "a part"), np.load(path) as archive:
                self._open = (path, dict(archive))
        return self._open[1]

    def _index(self, path: Path, arrays: Item) -> None:
        for row, stamp in enumerate(arrays["stamps"].tolist()):
            self._places[stamp], self._objects[stamp] = (path, row), int(arrays["counts"][row])

    def __contains__(self, stamp: str) -> bool:
        return stamp in self._places

    def objects_in(self, stamps: Sequence[str]) -> int:
        return sum(self._objects[stamp] for stamp in stamps)

    def add(self, items: Mapping[str, Item]) -> None:
        found = list(items.values())
        arrays = {
            "stamps": np.array(list(items)),
            "counts": np.array([len(item.get("features", ())) for item in found]),
            "image": np.stack([item["image"] for item in found]),
            **{
                k: np.concatenate([item[k] for item in found])
                for k in OBJECT_COLUMNS
                if k in found[0]
            },
        }
        paths = (
            self._folder / f"{self._prefix}{number:06}.npz" for number in count(len(self._places))
        )
        path = next(path for path in paths if not path.exists())
        with staged(path) as new, new.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        self._index(path, arrays)

    def item(self, stamp: str) -> Item:
        path, row = self._places[stamp]
        arrays = self._read(path)
        stop = arrays["counts"][: row + 1].sum()
        own = {
            k: arrays[k][stop - self._objects[stamp] : stop] for k in OBJECT_COLUMNS if k in arrays
        }
        return own | {"image": arrays["image"][row : row + 1]}

    def join(self, names: Sequence[str], stamps: Sequence[str]) -> int:
        """Write the outputs, holding one part in memory at a time. Returns the count of objects."""
        out, counts = self._folder.parent, [self._objects[stamp] for stamp in stamps]
        with TemporaryDirectory(dir=self._folder) as scratch:
            columns, filled = {}, dict.fromkeys(first := self.item(stamps[0]), 0)
            for name, x in first.items():
                shape = (len(names) if name == "image" else sum(counts), *x.shape[1:])
                columns[name] = open_memmap(Path(scratch, name), "w+", x.dtype, shape)
            for item in map(self.item, stamps):
                for name, rows in item.items():
                    columns[name][filled[name] : filled[name] + len(rows)] = rows
                    filled[name] += len(rows)
            with staged(out / "features.npy", replacing=NOTHING) as new, new.open("wb") as file:
                np.save(file, columns.pop("image"))
            if columns:
                with staged(out / "objects.npz", replacing=NOTHING) as new, new.open("wb") as file:
                    np.savez(file, allow_pickle=False, image_id=np.repeat(names, counts), **columns)
        write_text(out / "images.txt", "".join(f"{name}\n" for name in names), NOTHING)
        return sum(counts)

    def remove(self) -> None:
        shutil.rmtree(self._folder)
