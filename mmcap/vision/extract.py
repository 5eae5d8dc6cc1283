"""From a folder of photographs to a folder of features."""

import re
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.console import note, progress_bar, warn
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import PathLike, listing, read_utf8_json
from mmcap.base.schema import validate
from mmcap.base.shards import Shard, own_shard
from mmcap.base.writing import Snapshot, is_vacant, locked, snapshot, write_json
from mmcap.data import recipe as recipes
from mmcap.data.objects import Item
from mmcap.data.recipe import Recipe
from mmcap.ingest.features.boxes import Boxes, open_boxes
from mmcap.ingest.records import Record
from mmcap.vision.collection import PhotoCollection
from mmcap.vision.extractor import Extractor
from mmcap.vision.parts import FOLDER, OUTPUTS, Parts
from mmcap.vision.photos import record_named, upright_size

_PART = 256  # photographs; a kill loses at most this many


class _Listed(NamedTuple):
    name: str
    stamp: str
    file: Path  # the photograph itself, or the tar or Parquet file that holds it
    record: Record


def _check_out(out: Path, overwrite: bool) -> None:
    if is_vacant(out) or (out.is_dir() and not listing(out)):
        return
    if not out.is_dir() or not any((x / recipes.FILE).is_file() for x in (out, out / FOLDER)):
        raise MmcapError(
            f"{out} exists, and `mmcap extract` did not make it. Choose another --out."
        )
    if not (out / FOLDER).is_dir() and not overwrite:
        raise MmcapError(f"{out} is finished. Choose another --out, or pass --overwrite.")


def _begin(out: Path, recipe: Recipe, overwrite: bool) -> None:
    """Make or check the folder of parts. Old outputs stay until their replacements are ready."""
    if (earlier := Recipe.beside(out / FOLDER)) not in (None, recipe):
        if not overwrite:
            raise MmcapError(
                f"{out} was begun with other settings, as {earlier and earlier.name}. Go on with "
                "those, or pass --overwrite."
            )
        shutil.rmtree(out / FOLDER)
    recipe.save(out / FOLDER)


def _fail(failed: dict[str, str], name: str, error: object) -> None:
    warn(str(error))
    failed[name] = str(error)


def _stamp(name: str, file: Path, boxes: Path | None) -> str:
    """A key for a photograph's features, which changes when its file or its boxes do."""
    statuses = [path.stat() for path in (file, boxes) if path]
    return "|".join([name, *(f"{status.st_size}:{status.st_mtime_ns}" for status in statuses)])


def _list_photos(
    collection: PhotoCollection, boxes: Path | None, failed: dict[str, str]
) -> list[_Listed]:
    """The photographs whose names fit on a line. Boxes in pixels need their sizes too."""
    listed = []
    for name, file, photo in collection.read():
        try:
            if re.search("[\r\n\ud800-\udfff]", name):
                raise MmcapError(
                    f"the name {str(photo)!r} is not one line of text. Rename the file."
                )
            if not file.is_file():
                raise MmcapError(f"{file} does not exist, or is no ordinary file.")
            record = replace(record_named(name), size=upright_size(photo) if boxes else None)
            listed.append(_Listed(name, _stamp(name, file, boxes), file, record))
        except MmcapError as error:
            _fail(failed, name, error)
    return listed


def _output_snapshots(out: Path) -> dict[Path, Snapshot]:
    return {out / name: snapshot(out / name) for name in (recipes.FILE, *OUTPUTS)}


def _check_unchanged(out: Path, before: dict[Path, Snapshot], advice: str) -> None:
    now = _output_snapshots(out)
    if changed := [path for path in now if now[path] and now[path] != before[path]]:
        raise MmcapError(
            f"{some(changed)} changed while this command ran, and was left as it is. {advice}"
        )


def _extract_missing(
    parts: Parts,
    extractor: Extractor,
    collection: PhotoCollection,
    photos: Sequence[_Listed],
    own: range,
    boxes: Boxes | None,
    failed: dict[str, str],
) -> None:
    """Extract those of our `own` photographs that no part holds yet."""
    lacking = [row for row in own if photos[row].stamp not in parts]
    if done := len(own) - len(lacking):
        note(f"resuming after {done:,} of {len(own):,} photographs")
    if not lacking:
        return
    wanted = {(photos[row].name, photos[row].file) for row in lacking}
    read = collection.read({file for _, file in wanted})
    contents = (photo for name, file, photo in read if (name, file) in wanted)
    start = time.perf_counter()
    found = extractor(contents, (lambda n: boxes.of_record(lacking[n])) if boxes else None)
    items: dict[str, Item] = {}
    with progress_bar() as bar:
        task = bar.add_task("extracting", total=len(own), completed=done, rate="")
        try:
            for count, (row, item) in enumerate(zip(lacking, found, strict=True), 1):
                if isinstance(item, MmcapError):
                    _fail(failed, photos[row].name, item)
                else:
                    items[photos[row].stamp] = item
                if len(items) == _PART:
                    parts.add(items)
                    items = {}
                bar.update(task, advance=1, rate=f"{count / (time.perf_counter() - start):.1f}/s")
        finally:
            if items:
                parts.add(items)


def _own_lock(out: Path, shard: Shard) -> AbstractContextManager[Any]:
    """Keep out a second process that has the same work."""
    refusal = f"another process is extracting into {out}. Wait for it."
    return locked(out if shard.count == 1 else out / f".shard-{shard}", refusal)


def _folder_lock(out: Path, shard: Shard) -> AbstractContextManager[Any]:
    """Shards take turns at the files that they share. A sole process holds this lock already."""
    return FileLock(out / ".lock") if shard.count > 1 else nullcontext()


def _failures_of_all(
    out: Path, shard: Shard, photos: Sequence[_Listed], own: dict[str, str]
) -> dict[str, str]:
    """Record this shard's failures, and add those of the others whose files are unchanged."""
    names = {photo.stamp: photo.name for photo in photos}
    by_stamp = {stamp: own[name] for stamp, name in names.items() if name in own}
    write_json(out / FOLDER / f"{shard}.failed.json", by_stamp)
    failed = dict(own)
    for path in (out / FOLDER).glob("*.failed.json"):
        failed |= {names[k]: cause for k, cause in read_utf8_json(path).items() if k in names}
    return failed


def _join(
    out: Path,
    parts: Parts,
    photos: Sequence[_Listed],
    recipe: Recipe,
    before: dict[Path, Snapshot],
    keep: bool,
) -> dict[str, Any]:
    """Write the outputs. With `keep`, the parts stay, so that repaired photographs can be added."""
    if not (whole := {photo.name: photo.stamp for photo in photos if photo.stamp in parts}):
        raise MmcapError("no photograph could be read.")
    _check_unchanged(
        out, before, f"Move it away and run the command again: the work is in {out / FOLDER}."
    )
    # The old outputs go first, so that `prepare` never sees a mixture of old and new.
    for name in (recipes.FILE, *OUTPUTS):
        (out / name).unlink(missing_ok=True)
    recipe.save(out)
    objects = parts.join(list(whole), list(whole.values()))
    if not keep:
        parts.remove()
    return {"images": len(whole), "objects": objects}


@checked
def extract(
    photos: PathLike,
    out: PathLike,
    *,
    backbone: PathLike = "facebook/dinov2-small",
    detector: PathLike | None = None,
    boxes: PathLike | None = None,
    threshold: float = 0.5,
    max_objects: int = 7,
    size: int = 224,
    detector_size: int = 320,
    encoding: str | None = None,
    shard: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a vector for each photograph, and with a detector or boxes, its objects.

    Args:
        photos: A folder of photographs, or a tar or Parquet file, or a folder of those.
        out: The folder to write. An unfinished one is resumed.
        backbone: The network that makes the features: a short name such as "resnet-50", a name on
            the Hugging Face hub, or a folder.
        detector: A network that finds objects, named in the same way.
        boxes: COCO JSON with the objects' boxes, in place of a detector.
        threshold: The score that an object must exceed.
        max_objects: The most objects to keep for one photograph.
        size: The side of the square that the backbone sees, in pixels.
        detector_size: The same for the detector, which sees the backbone's square resampled.
        encoding: The encoding of `boxes`, if it is not Unicode.
        shard: "K/N", to do only part K of N, with K from 1 to N. All parts take the same `out`, and
            the last to finish joins them.
        overwrite: Whether to replace a finished folder, or one begun with other settings.

    Returns:
        The numbers of `images` and `objects`, the `extractor`'s settings, and under `failed` the
        cause for each photograph that was left out. `waiting` counts the photographs that other
        shards have yet to do. Until it is 0, the numbers are those of this shard.

    >>> from PIL import Image
    >>> Path("photos").mkdir()
    >>> Image.new("RGB", (64, 48), "green").save("photos/lawn.jpg")
    >>> extract("photos", "features")["images"]  # doctest: +SKIP
    1
    """
    if detector and boxes:
        raise MmcapError("--detector and --boxes both give the objects. Pass one.")
    folder, out, file = Path(photos), Path(out), Path(boxes) if boxes else None
    given = {"backbone": str(backbone), "detector": detector and str(detector)}
    limits = {"threshold": threshold, "max_objects": max_objects}
    sizes = {"size": size, "detector_size": detector_size}
    recipe = validate(Recipe, given | limits | sizes, "extract")
    own, before = own_shard(shard), _output_snapshots(out)
    _check_out(out, overwrite)
    failed: dict[str, str] = {}
    if file and not file.exists():
        raise MmcapError(f"{file} does not exist. Name the file with the boxes.")
    collection = PhotoCollection(folder)
    listed = _list_photos(collection, file, failed)
    records = [photo.record for photo in listed]
    regions = open_boxes(file, records, None, encoding) if file and records else None
    if regions is not None:
        recipe = replace(recipe, boxes="ground truth" if regions.ground_truth else "given")
    extractor = Extractor(recipe)
    out.mkdir(parents=True, exist_ok=True)
    with _own_lock(out, own):
        with _folder_lock(out, own):
            _check_unchanged(out, before, "Choose another --out.")
            _begin(out, extractor.recipe, overwrite)
            parts, rows = Parts(out, f"{own}-"), own.rows(len(listed))
        with hosts.alone():
            _extract_missing(parts, extractor, collection, listed, rows, regions, failed)
        stamps = [listed[row].stamp for row in rows if listed[row].stamp in parts]
        summary = {"images": len(stamps), "objects": parts.objects_in(stamps)}
        with _folder_lock(out, own):
            if own.count > 1:
                parts, failed = Parts(out), _failures_of_all(out, own, listed, failed)
            lacking = [photo.name for photo in listed if photo.stamp not in parts]
            if not (waiting := sum(name not in failed for name in lacking)):
                summary = _join(out, parts, listed, extractor.recipe, before, keep=bool(failed))
    return summary | {"failed": failed, "waiting": waiting, "extractor": asdict(extractor.recipe)}
