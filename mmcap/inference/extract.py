"""From a folder of photographs to a folder of features."""

import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import open_memmap

from mmcap.data.store import RECIPE_FILE, Recipe
from mmcap.distributed import hosts
from mmcap.inference.jobs import RECORD, Job, digest
from mmcap.ingest import shards
from mmcap.ingest.boxes import open_boxes
from mmcap.ingest.records import Record
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike, files_below, listing
from mmcap.io.validation import checked, validate
from mmcap.io.writing import NOTHING, Snapshot, snapshot, staged, write_text
from mmcap.vision.extractor import Extractor, Found, published_recipe
from mmcap.vision.photos import Embedded, is_photo, note_skipped, upright_size

_PART = 256  # photographs; a kill loses at most this many
_WORK = "unfinished"
_OUTPUTS = (RECIPE_FILE, "features.npy", "images.txt", "objects.npz")


class _Collection:
    """A folder's own photographs, or if it has none, those in its tars or its Parquet files."""

    def __init__(self, path: Path) -> None:
        if not (path.is_dir() or (path.is_file() and shards.is_shard(path))):
            raise MmcapError(
                f"{path} is not a folder, a tar file or a Parquet file. Name the one with the "
                "photographs."
            )
        files = list(files_below(path)) if path.is_dir() else [path]
        photos = [file for file in files if not shards.is_shard(file) and is_photo(file)]
        tars = list(filter(shards.is_tar, files))
        self._path, self._files = path, photos or tars or list(filter(shards.is_parquet, files))
        if not self._files:
            raise MmcapError(f"{path} holds no photographs.")
        if photos and (unread := list(filter(shards.is_shard, files))):
            warn(f"read the photographs in {path}, and not any inside {some(unread, 3)}")
        note_skipped(path, sorted(set(files) - set(self._files)))
        if not photos and not tars:
            self._ids = dict(zip(self._files, shards.parquet_ids(self._files, path), strict=True))

    def read(
        self, only: Collection[Path] | None = None
    ) -> Iterator[tuple[str, Path, Path | Embedded]]:
        """Yield each photograph once, with its id and its file. `only` picks some files."""
        seen = set()
        for file in self._files:
            if only is not None and file not in only:
                continue
            if not shards.is_shard(file):
                yield file.relative_to(self._path).as_posix(), file, file
                continue
            if shards.is_tar(file):
                found = shards.tar_photos(file, self._path)
            else:
                found = shards.parquet_photos(file, self._ids[file])
            for name, content in found:
                if name not in seen:  # Parquet may repeat it for each of its captions
                    seen.add(name)
                    yield name, file, Embedded(f"{name} in {file}", content)


class _Listed(NamedTuple):
    name: str
    stamp: str  # which changes when its file or its boxes do
    file: Path  # the photograph itself, or the tar or Parquet file that holds it
    size: tuple[int, int] | None


def record_named(name: str) -> Record:
    """A photograph is known by its name, or as in COCO by the number that ends the name."""
    number = re.search(r"\d+$", PurePosixPath(name).stem)
    return Record(name, None, {}, number[0] if number else None)


def _list_photos(
    collection: _Collection, boxes: Path | None
) -> tuple[list[_Listed], dict[str, str]]:
    """The photographs, with their sizes if there are boxes, and why any others are left out."""
    listed, failed = [], {}
    for name, file, photo in collection.read():
        try:
            if re.search("[\r\n\ud800-\udfff]", name):
                raise MmcapError(
                    f"the name {str(photo)!r} is not one line of text. Rename the file."
                )
            if not file.is_file():
                raise MmcapError(f"{file} does not exist, or is no ordinary file.")
            statuses = [path.stat() for path in (file, boxes) if path]
            stamp = "|".join([name, *(f"{x.st_size}:{x.st_mtime_ns}" for x in statuses)])
            listed.append(_Listed(name, stamp, file, upright_size(photo) if boxes else None))
        except MmcapError as error:
            failed[name] = str(error)
    return listed, failed


def _check_out(out: Path, overwrite: bool) -> dict[Path, Snapshot]:
    """Refuse a folder that is in the way. Returns the outputs that may be replaced."""
    begun = any((out / _WORK / name).is_file() for name in (RECORD, RECIPE_FILE))
    if out.exists() and not begun and (not out.is_dir() or listing(out)):
        if not (out / RECIPE_FILE).is_file():
            raise MmcapError(
                f"{out} exists, and `mmcap extract` did not make it. Choose another --out."
            )
        if not overwrite:
            raise MmcapError(f"{out} is finished. Choose another --out, or pass --overwrite.")
    return {out / name: snapshot(out / name) for name in _OUTPUTS}


def _check_unchanged(before: dict[Path, Snapshot], advice: str) -> None:
    if changed := [path for path in before if snapshot(path) not in (NOTHING, before[path])]:
        raise MmcapError(
            f"{some(changed)} changed while this command ran, and was left as it is. {advice}"
        )


def _begin(job: Job, extractor: Extractor, overwrite: bool) -> Extractor:
    """Begin or resume the job. One of version 1 goes on treating photographs as it began to."""
    earlier = None
    with suppress(MmcapError):
        earlier = Recipe.beside(job.folder)
    if earlier is not None:
        if not (job.folder / RECORD).exists():
            job.save(digest(asdict(earlier)))
        if replace(extractor.recipe, crop_from=None, resample="bicubic", colours={}) == earlier:
            extractor = Extractor(earlier)
    job.begin(digest(asdict(extractor.recipe)), overwrite)
    return extractor


def _count_objects(job: Job, photos: Sequence[_Listed]) -> list[int]:
    return [len(job[photo.stamp].get("features", ())) for photo in photos]


def _join(job: Job, photos: Sequence[_Listed], recipe: Recipe) -> None:
    """Write the outputs, holding only a few parts in memory."""
    out, names, counts = job.out, [photo.name for photo in photos], _count_objects(job, photos)
    for name in _OUTPUTS:  # they go first, so that `prepare` never sees a mixture of old and new
        (out / name).unlink(missing_ok=True)
    recipe.save(out)
    with TemporaryDirectory(dir=job.folder) as scratch:
        columns, filled = {}, dict.fromkeys(first := job[photos[0].stamp], 0)
        for name, x in first.items():
            shape = (len(names) if name == "image" else sum(counts), *x.shape[1:])
            columns[name] = open_memmap(Path(scratch, name), "w+", x.dtype, shape)
        for photo in photos:
            for name, rows in job[photo.stamp].items():
                columns[name][filled[name] : filled[name] + len(rows)] = rows
                filled[name] += len(rows)
        with staged(out / "features.npy", replacing=NOTHING) as new, new.open("wb") as file:
            np.save(file, columns.pop("image"))
        if columns:
            with staged(out / "objects.npz", replacing=NOTHING) as new, new.open("wb") as file:
                np.savez(file, allow_pickle=False, image_id=np.repeat(names, counts), **columns)
    write_text(out / "images.txt", "".join(f"{name}\n" for name in names), NOTHING)


def _finish(
    job: Job,
    listed: Sequence[_Listed],
    own: Sequence[_Listed],
    failed: dict[str, str],
    recipe: Recipe,
    before: dict[Path, Snapshot],
) -> dict[str, Any]:
    """Join the parts if no shard has work left. They stay if a photograph may yet be repaired."""
    if not job.folder.exists():  # another shard has just joined them, and ours among them
        file = job.out / "objects.npz"
        count = len(np.load(file)["scores"]) if file.exists() else 0
        return {"images": len(listed), "objects": count, "failed": {}, "waiting": 0}
    job.read_parts()
    lacking = [photo for photo in listed if photo.stamp not in job.places]
    failed = failed | {x.name: job.failed[x.stamp] for x in lacking if x.stamp in job.failed}
    waiting = sum(photo.name not in failed for photo in lacking)
    done = [photo for photo in (own if waiting else listed) if photo.stamp in job.places]
    objects = sum(_count_objects(job, done))
    for cause in failed.values():
        warn(cause)
    if not waiting:
        if not done:
            raise MmcapError("no photograph could be read.")
        advice = f"Move it away and run the command again: the work is in {job.folder}."
        _check_unchanged(before, advice)
        _join(job, done, recipe)
        if not failed:
            shutil.rmtree(job.folder)
    return {"images": len(done), "objects": objects, "failed": failed, "waiting": waiting}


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
    size: int | None = None,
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
        size: Squash each whole photograph to a square with this side, in pixels. By default it is
            resized and cropped as the backbone's `preprocessor_config.json` says.
        detector_size: The side to which the backbone's square is resampled for the detector.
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
    out, file = Path(out), Path(boxes) if boxes else None
    own_shard, before = hosts.own_shard(shard), _check_out(out, overwrite)
    if file and not file.exists():
        raise MmcapError(f"{file} does not exist. Name the file with the boxes.")
    collection = _Collection(Path(photos))
    listed, failed = _list_photos(collection, file)
    recipe = published_recipe(str(backbone), str(detector) if detector else None, size, bool(file))
    given = {"threshold": threshold, "max_objects": max_objects, "detector_size": detector_size}
    recipe, regions = validate(Recipe, asdict(recipe) | given, "extract"), None
    if file and listed:
        records = [replace(record_named(photo.name), size=photo.size) for photo in listed]
        regions = open_boxes(file, records, None, encoding)
        recipe = replace(recipe, boxes="ground truth" if regions.ground_truth else "given")
    extractor, job = Extractor(recipe), Job(out / _WORK, out, own_shard)
    rows = own_shard.rows(len(listed))
    own = listed[rows.start : rows.stop]

    def work(lacking: list[int]) -> Iterator[Found]:
        wanted = {(own[row].name, own[row].file) for row in lacking}
        read = collection.read({file for _, file in wanted})
        contents = (photo for name, file, photo in read if (name, file) in wanted)
        given = (lambda n: regions.of_record(rows[lacking[n]])) if regions else None
        return extractor(contents, given)

    with job.own_lock():
        with job.shared_lock():
            _check_unchanged(before, "Choose another --out.")
            extractor = _begin(job, extractor, overwrite)
        with hosts.alone():
            job.run([photo.stamp for photo in own], work, _PART)
        with job.shared_lock():
            summary = _finish(job, listed, own, failed, extractor.recipe, before)
    return summary | {"extractor": asdict(extractor.recipe)}
