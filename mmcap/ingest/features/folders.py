"""A folder with a feature file for each image, or for each split."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from mmcap.base.errors import MmcapError, some
from mmcap.data.containers import Archive, open_npy
from mmcap.data.names import split_name
from mmcap.data.objects import OBJECT_COLUMNS, Item
from mmcap.ingest.features.source import FeatureFile, OpenContext, check_features, of_arrays
from mmcap.ingest.records import Record

_KEYS = ("features", "feat", "z")


def _read_file(path: Path, context: OpenContext) -> Item:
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
        item = _read_file(files[row], context)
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
