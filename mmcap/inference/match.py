"""Scoring captions against their photographs, without references."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.data.captions import ImageId
from mmcap.data.store import MANIFEST, Recipe, Store
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.records import ColumnName, Record
from mmcap.ingest.results import write_rows
from mmcap.io.console import progress_bar
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import check_output
from mmcap.metrics import significance as bootstrap
from mmcap.metrics.files import read_captions
from mmcap.metrics.registry import MetricError, mean
from mmcap.version import __version__
from mmcap.vision.extractor import Extractor, published_recipe
from mmcap.vision.photos import photos_in
from mmcap.vision.sentences import MATCH, SentenceEncoder, photograph_recipe, warn_of_language


def _rows(images: Sequence[ImageId], names: Sequence[str], where: Path) -> list[int]:
    found = rows_by_image(names, [Record(image, None, {}) for image in images])
    if lacking := [image for image, rows in zip(images, found, strict=True) if not rows]:
        raise MmcapError(f"{where} has no photograph for {some(lacking)}.")
    return [rows[0] for rows in found]


def _stored(images: Sequence[ImageId], data: Store) -> np.ndarray:
    names = [str(image) for split in data.all_splits() for image in split.ids]
    return data.arrays["image"][_rows(images, names, data.path)]


def _photographs(images: Sequence[ImageId], folder: Path) -> list[Path]:
    """An id is a path within the folder. Otherwise any folders in it must fit the whole path."""
    paths = photos_in(folder)
    names = [path.relative_to(folder).as_posix() for path in paths]
    if not set(map(str, images)) <= set(names):
        names = [(folder.resolve() / name).as_posix() for name in names]
    return [paths[row] for row in _rows(images, names, folder)]


def _extracted(photographs: Sequence[Path], recipe: Recipe) -> np.ndarray:
    vectors = []
    with progress_bar() as bar:
        task = bar.add_task("looking", total=len(photographs), rate="")
        for found in Extractor(recipe)(photographs):
            if isinstance(found, MmcapError):
                raise found
            vectors.append(found["image"])
            bar.advance(task)
    return np.stack(vectors)


@checked
@takes_urls(images="read")
def match(
    results: PathLike | Iterable[Any] | Mapping[Any, Any],
    images: PathLike,
    *,
    backbone: PathLike | None = None,
    encoding: str | None = None,
    results_column: ColumnName = None,
    results_image_column: ColumnName = None,
    as_is: bool = False,
    intervals: bool = False,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score any system's English captions by how well they match their photographs.

    The score is 100 times the cosine of SigLIP's vectors for a caption and its photograph.

    Args:
        results: The captions with their images' ids, in any form that `score` takes. An image may
            have several.
        images: The folder of photographs, or a data set with their SigLIP features.
        backbone: SigLIP's name on the hub, or a folder with its weights and `spiece.model`.
        encoding: The encoding of `results`, if it is not Unicode.
        results_column: The column of `results` that is scored, as in `score`.
        results_image_column: The column of `results` that names the images.
        as_is: Whether to score captions as they are, even if they have markers.
        intervals: Whether to add the 95% bootstrap interval, over the images.
        per_image: A file to write each caption's score to.
        overwrite: Whether to replace that file if it exists.

    Returns:
        The mean over the captions as "siglip_cosine", the number of "images", and a "signature".

    >>> match({"dog.jpg": "A dog jumps over a hurdle."}, "photos")["images"]  # doctest: +SKIP
    1
    """
    before = check_output(Path(per_image), overwrite, [results]) if per_image else None
    ids, captions, lang = read_captions(
        results, encoding, column=results_column, image_column=results_image_column, as_is=as_is
    )
    if not ids:
        raise MmcapError("the captions have no image ids. Pass a table of image_id and caption.")
    warn_of_language(lang)
    folder, own = Path(images), str(backbone) if backbone else None
    place = {image: row for row, image in enumerate(dict.fromkeys(ids))}
    if (folder / MANIFEST).exists():
        data = Store(folder)
        encoder = SentenceEncoder(photograph_recipe(data), own)
        vectors = _stored(list(place), data)
    else:
        photographs = _photographs(list(place), folder)
        encoder = SentenceEncoder(published_recipe(own or "siglip"))
        vectors = _extracted(photographs, encoder.recipe)
    rows = [place[image] for image in ids]
    found = encoder.match(captions, vectors[rows])
    if per_image:
        each = zip(ids, captions, found.tolist(), strict=True)
        table = [{"image_id": image, "caption": text, MATCH: x} for image, text, x in each]
        write_rows(Path(per_image), table, before)
    scores = {MATCH: float(found.mean())}
    signature = f"mmcap:{__version__}|scale:100|siglip:{encoder.digest[:12]}"
    if intervals:
        by_image = np.stack([np.bincount(rows, found / 100), np.bincount(rows)], axis=1)
        try:
            low, high = bootstrap.bootstrap_interval(by_image, mean)
        except MetricError as error:
            raise MmcapError(f"there is no interval: {error}") from error
        scores |= {f"{MATCH}_low": low, f"{MATCH}_high": high}
        signature += f"|{bootstrap.SIGNATURE}"
    return {**scores, "images": len(place), "signature": signature}
