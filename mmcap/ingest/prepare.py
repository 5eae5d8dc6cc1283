"""From a user's caption and feature files to a prepared data set."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from mmcap.data import store
from mmcap.data.captions import language_code, split_name
from mmcap.data.rows import Item
from mmcap.data.store import Recipe
from mmcap.ingest import store_writer
from mmcap.ingest.boxes import open_boxes
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.feature_files import OpenContext
from mmcap.ingest.feature_rows import Located, locate, object_rows, vector_rows
from mmcap.ingest.records import ColumnName, ReadOptions, Record
from mmcap.ingest.splits import assign_splits, check_splits, photograph_digests
from mmcap.io.console import progress_bar
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import NOTHING, Snapshot, is_vacant, snapshot, staged

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


def _check_out(out: Path, overwrite: bool) -> Snapshot:
    """Return what may be replaced at `out`: nothing, or a data set and no other file."""
    if is_vacant(out):
        return NOTHING
    if not overwrite:
        raise MmcapError(f"{out} exists. Choose another --out, or pass --overwrite.")
    own = store.own_files(out)
    before = snapshot(out)
    if foreign := sorted({path.name for path in out.iterdir()} - own):
        raise MmcapError(f"overwriting {out} would also delete {some(foreign)}. Move that away.")
    return before


def _recipe(paths: Sequence[Path], extractor: str | None) -> Recipe | None:
    """How `mmcap extract` made the features, if it made all of them."""
    first, *rest = [Recipe.beside(path) for path in paths] or [None]
    if first is None or any(other is None or not first.matches(other, False) for other in rest):
        return None
    if extractor is not None:
        raise MmcapError(f"{paths[0]} records its extractor, {first.name}. Leave out --extractor.")
    return rest[0] if rest else first


def _feature_digests(
    located: Located | None, records: Sequence[Record]
) -> Iterator[tuple[str, bytes]]:
    for index, record in enumerate(records):
        if located and (item := located.item(index)) and item["features"].size:
            yield str(record.id), hashlib.sha256(item["features"].tobytes()).digest()


def _with_progress(streams: Sequence[Iterator[Item]], images: int) -> Iterator[Item]:
    with progress_bar() as bar:
        task = bar.add_task("storing features", total=len(streams) * images, rate="")
        for block in chain(*streams):
            bar.advance(task)
            yield block


@checked
@takes_urls(out="write")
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
    boxes: PathLike | None = None,
    image_size: tuple[int, int] | None = None,
    extractor: str | None = None,
    skip_damaged: bool = False,
    split: str | None = None,
    seed: int = 0,
    keep_restval: bool = False,
    tokens: bool = False,
    all_clauses: bool = False,
    encoding: str | None = None,
    image_column: ColumnName = None,
    caption_column: ColumnName = None,
    language_column: ColumnName = None,
    split_column: ColumnName = None,
    as_is: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Join captions to their features by image id, and store them as a data set.

    Args:
        format: "table" for your own file or folder, or the name of a layout, such as "coco",
            "karpathy", "flickr" or "multi30k". docs/data.md lists them all.
        path: The file or folder with the captions.
        out: The folder to write. It appears only if everything passes its checks.
        lang: The language of captions that name none. The default is "en".
        task: Multi30K's task: 1 for translations, or 2 for independent descriptions.
        features: A file or folder with a vector for each image.
        feature_ids: A text file that names the image of each row of `features`.
        objects: A file or folder with object features or spatial maps.
        boxes: The objects' boxes: COCO JSON, a TFDS folder, or a folder of `.npy` files.
        image_size: The width and height of every image, for boxes in pixels.
        extractor: The name of what made the features. A run then refuses those of another.
        skip_damaged: Whether to skip damaged rows of a feature TSV.
        split: One split for every image.
        seed: The seed for drawing the splits that the source lacks.
        keep_restval: Whether Karpathy's restval stays a split, instead of joining train.
        tokens: Whether to train on Karpathy's tokens. References stay raw.
        all_clauses: Whether to keep the whole of each IAPR-TC12 description.
        encoding: The encoding of the text files that are not Unicode, such as "cp1250".
        image_column: A table's column of images: a heading, a position counted from 1, a dotted
            path into nested JSON, or "none" to number the rows.
        caption_column: The column of captions, or several with commas.
        language_column: The column of languages.
        split_column: The column of splits.
        as_is: Whether to accept captions with markers, such as `<start>` or `@@`.
        overwrite: Whether to replace a data set at `out`.

    Returns:
        The data set's manifest, with its `splits`, `arrays` and `fingerprint`.

    >>> _ = Path("dogs.csv").write_text("image,caption\\na.jpg,A dog.\\na.jpg,A puppy.\\n")
    >>> prepare("table", "dogs.csv", "dogs", split="test")["splits"]
    [{'name': 'test', 'images': 1, 'captions': {'en': 2}}]
    """
    if boxes and not objects:
        raise MmcapError("--boxes needs --objects: the objects' features, or spatial maps.")
    if seed < 0 or (image_size and min(image_size) < 1):
        raise MmcapError("--seed must not be negative, and --image-size must be positive.")
    before = _check_out(Path(out), overwrite)
    options = ReadOptions(
        language_code(lang) if lang else None,
        task,
        tokens,
        all_clauses,
        encoding,
        image_column=image_column,
        caption_column=caption_column,
        language_column=language_column,
        split_column=split_column,
        as_is=as_is,
    )
    corpus = read_corpus(format, Path(path), options)
    records, features = corpus.records, features or corpus.features
    recipe = _recipe([Path(given) for given in (features, objects) if given], extractor)
    if recipe and features and not objects and Path(features, "objects.npz").is_file():
        objects = features
    if feature_ids and not (features or objects):
        raise MmcapError("--feature-ids names the rows of --features. Pass both.")
    with staged(Path(out), replacing=before) as folder, ExitStack() as stack:
        context = OpenContext(stack, folder.parent, len(records), skip_damaged, encoding)
        ids = Path(feature_ids) if feature_ids else None
        vectors = locate(Path(features), ids, corpus, context, objects=False) if features else None
        found = locate(Path(objects), ids, corpus, context, objects=True) if objects else None
        regions = open_boxes(Path(boxes), records, image_size, encoding) if boxes else None
        if split:
            splits = [split_name(split)] * len(records)
        else:
            photographs = photograph_digests(Path(path), corpus)
            digests = chain(photographs, _feature_digests(vectors or found, records))
            splits = assign_splits(records, seed, keep_restval, digests)
        check_splits([record.id for record in records], splits)
        order = sorted(
            range(len(records)), key=lambda n: (_SPLIT_ORDER.get(splits[n], 3), splits[n])
        )
        streams = []
        if vectors:
            streams.append(vector_rows(vectors, records, order))
        if found:
            streams.append(object_rows(found, regions, records, order))
        if regions:
            ground_truth = regions.ground_truth
        else:
            ground_truth = bool(found and recipe and recipe.boxes == "ground truth")
        origin = store.Origin(
            recipe.name if recipe else extractor,
            by_position=any(located.by_position for located in (vectors, found) if located),
            ground_truth_boxes=ground_truth,
            recipe=recipe,
        )
        stored = [replace(records[n], split=splits[n]) for n in order]
        store_writer.write(folder, stored, _with_progress(streams, len(records)), origin)
        return store.Store(folder).manifest
