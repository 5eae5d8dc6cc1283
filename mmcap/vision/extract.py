"""From a folder of photographs to a folder of features."""

import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mmcap.base.console import note, progress_bar, warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, is_vacant, listing, locked
from mmcap.base.schema import validate
from mmcap.data import recipe as recipes
from mmcap.data.objects import Item
from mmcap.data.recipe import Recipe
from mmcap.ingest.features.boxes import Boxes, open_boxes
from mmcap.ingest.records import Record
from mmcap.vision.extractor import Extractor
from mmcap.vision.parts import FOLDER, OUTPUTS, Parts
from mmcap.vision.photos import as_record, photos_in, upright_size

_PART = 256  # photographs; a kill loses at most this many


def _check_out(out: Path, overwrite: bool) -> None:
    if is_vacant(out) or (out.is_dir() and not listing(out)):
        return
    if not out.is_dir() or not any((x / recipes.FILE).is_file() for x in (out, out / FOLDER)):
        raise MmcapError(
            f"{out} exists, and `mmcap extract` did not make it. Choose another --out."
        )
    if not (out / FOLDER).is_dir() and not overwrite:
        raise MmcapError(f"{out} is finished. Choose another --out, or pass --overwrite.")


def _begin(out: Path, recipe: Recipe, overwrite: bool) -> Parts:
    """The parts so far. Finished outputs stay until their replacements are ready."""
    if (earlier := Recipe.beside(out / FOLDER)) not in (None, recipe):
        if not overwrite:
            raise MmcapError(
                f"{out} was begun with other settings, as {earlier and earlier.name}. Go on with "
                "those, or pass --overwrite."
            )
        shutil.rmtree(out / FOLDER)
    recipe.save(out / FOLDER)
    return Parts(out)


def _fail(failed: dict[str, str], name: str, error: object) -> None:
    warn(str(error))
    failed[name] = str(error)


def _usable(folder: Path, sized: bool, failed: dict[str, str]) -> list[Record]:
    """A record for each photograph whose name fits on a line, with its size if asked."""
    records = []
    for path in photos_in(folder):
        name = path.relative_to(folder).as_posix()
        try:
            if re.search("[\r\n\ud800-\udfff]", name):
                raise MmcapError(
                    f"the name {str(path)!r} is not one line of text. Rename the file."
                )
            records.append(
                replace(as_record(path, folder), size=upright_size(path) if sized else None)
            )
        except MmcapError as error:
            _fail(failed, name, error)
    return records


def _stamp(path: Path, name: str, boxes: Path | None) -> str:
    files = [file.stat() for file in (path, boxes) if file]
    return "|".join([name, *(f"{file.st_size}:{file.st_mtime_ns}" for file in files)])


def _fill(
    parts: Parts,
    extractor: Extractor,
    photos: Sequence[tuple[str, str, Path]],
    boxes: Boxes | None,
    failed: dict[str, str],
) -> None:
    """Extract the photographs, given as (name, stamp, path), that no part holds."""
    lacking = [row for row, (_, stamp, _) in enumerate(photos) if stamp not in parts]
    if done := len(photos) - len(lacking):
        note(f"resuming after {done:,} of {len(photos):,} photographs")
    paths, start = (photos[row][2] for row in lacking), time.perf_counter()
    found = extractor(paths, (lambda n: boxes.of_record(lacking[n])) if boxes else None)
    items: dict[str, Item] = {}
    with progress_bar() as bar:
        task = bar.add_task("extracting", total=len(photos), completed=done, rate="")
        try:
            for count, (row, item) in enumerate(zip(lacking, found, strict=True), 1):
                if isinstance(item, MmcapError):
                    _fail(failed, photos[row][0], item)
                else:
                    items[photos[row][1]] = item
                if len(items) == _PART:
                    parts.add(items)
                    items = {}
                bar.update(task, advance=1, rate=f"{count / (time.perf_counter() - start):.1f}/s")
        finally:
            if items:
                parts.add(items)


def extract(
    photos: PathLike,
    out: PathLike,
    *,
    backbone: PathLike = "facebook/dinov2-small",
    detector: PathLike | None = None,
    boxes: PathLike | None = None,
    threshold: float = 0.5,
    max_objects: int = 7,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a vector for each photograph in a folder, and with a detector or boxes, its objects.

    `backbone` and `detector` are names on the Hugging Face hub, or folders. `boxes` is COCO JSON.
    An unfinished `out` is resumed. Returns the counts of `images` and `objects`, the `extractor`,
    and under `failed` the cause for each photograph that was left out.
    """
    if detector and boxes:
        raise MmcapError("--detector and --boxes both give the objects. Pass one.")
    folder, out, file = Path(photos), Path(out), Path(boxes) if boxes else None
    given = {"backbone": str(backbone), "detector": detector and str(detector)}
    recipe = validate(
        Recipe, given | {"threshold": threshold, "max_objects": max_objects}, "extract"
    )
    _check_out(out, overwrite)
    failed: dict[str, str] = {}
    records = _usable(folder, file is not None, failed)
    regions = open_boxes(file, records, None) if file and records else None
    if regions is not None:
        recipe = replace(recipe, boxes="ground truth" if regions.ground_truth else "given")
    extractor, names = Extractor(recipe), [str(record.id) for record in records]
    listed = [(name, _stamp(folder / name, name, file), folder / name) for name in names]
    out.mkdir(parents=True, exist_ok=True)
    with locked(out, f"another process is extracting into {out}. Wait for it."):
        parts = _begin(out, extractor.recipe, overwrite)
        _fill(parts, extractor, listed, regions, failed)
        if not (whole := {name: stamp for name, stamp, _ in listed if stamp in parts}):
            raise MmcapError(f"no photograph in {folder} could be read.")
        # Without its record and its list, `prepare` cannot take a half-replaced folder for whole.
        for name in (recipes.FILE, *OUTPUTS):
            (out / name).unlink(missing_ok=True)
        extractor.recipe.save(out)
        objects = parts.join(list(whole), list(whole.values()))
        if not failed:  # otherwise the same command adds the photographs once they are mended
            parts.remove()
    summary = {"images": len(whole), "objects": objects, "failed": failed}
    return summary | {"extractor": asdict(extractor.recipe)}
