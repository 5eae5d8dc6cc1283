"""From a user's caption and feature files to a prepared data set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmcap.console import warn
from mmcap.data import store
from mmcap.data.features import Selection, join_objects, join_vectors
from mmcap.data.readers import READERS
from mmcap.data.records import ReadOptions, Record
from mmcap.errors import MmcapError, some, unknown
from mmcap.files import PathLike, is_vacant, staged

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


def _check_out(out: Path, overwrite: bool) -> None:
    if is_vacant(out):
        return
    if not overwrite:
        raise MmcapError(f"{out} exists. Choose another --out, or pass --overwrite.")
    own = {f"{name}.npy" for name in store.Dataset(out).arrays} | {store.MANIFEST, store.CAPTIONS}
    if foreign := sorted({path.name for path in out.iterdir()} - own):
        raise MmcapError(f"overwriting {out} would also delete {some(foreign)}. Move that away.")


def _check_ids(records: Sequence[Record]) -> None:
    counts = Counter((record.split, record.id) for record in records)
    if repeated := [f"{image} ({split})" for (split, image), n in counts.items() if n > 1]:
        raise MmcapError(f"a split lists an image twice: {some(repeated)}. Remove the repeats.")
    trained = {record.id for record in records if record.split == "train"}
    if leaked := [r.id for r in records if r.split != "train" and r.id in trained]:
        warn(f"training images are also in another split: {some(leaked)}")


def prepare(
    format: str,
    path: PathLike,
    out: PathLike,
    *,
    lang: str | None = None,
    task: int | None = None,
    features: PathLike | None = None,
    feature_ids: PathLike | None = None,
    objects: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Join the captions at `path` to their features by image id, and store them in `out`.

    Everything is checked before anything is written. Returns the data set's manifest.
    """
    if format not in READERS:
        raise unknown("format", format, READERS)
    if not Path(path).exists():
        raise MmcapError(f"{path} does not exist. Name the folder that holds the captions.")
    if feature_ids and not features:
        raise MmcapError("--feature-ids names the rows of --features. Pass both.")
    _check_out(Path(out), overwrite)
    records = READERS[format](Path(path), ReadOptions(lang, task))
    if not records:
        raise MmcapError(f"found no captioned images in {path}. Is it in the {format} format?")
    records.sort(key=lambda record: (_SPLIT_ORDER.get(record.split, 3), record.split))
    _check_ids(records)
    images = [record.id for record in records]
    arrays: dict[str, Selection] = {}
    if features:
        arrays |= join_vectors(Path(features), Path(feature_ids) if feature_ids else None, images)
    if objects:
        arrays |= join_objects(Path(objects), images)
    with staged(Path(out)) as folder:
        store.write(folder, records, arrays)
    return store.Dataset(out).manifest
