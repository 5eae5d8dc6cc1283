"""From a user's caption and feature files to a prepared data set."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from mmcap.base import limits
from mmcap.base.console import note, progress_bar
from mmcap.base.errors import MmcapError, some, unknown
from mmcap.base.files import PathLike, Snapshot, snapshot, staged
from mmcap.data import store
from mmcap.data.names import language_code, split_name
from mmcap.data.objects import Item
from mmcap.data.recipe import Recipe
from mmcap.ingest import store_writer
from mmcap.ingest.features.boxes import open_boxes
from mmcap.ingest.features.locate import locate
from mmcap.ingest.features.rows import object_rows, vector_rows
from mmcap.ingest.features.source import Context
from mmcap.ingest.readers import READERS
from mmcap.ingest.records import Corpus, ReadOptions, Record
from mmcap.ingest.splits import assign_splits, check_splits

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


def _check_out(out: Path, overwrite: bool) -> Snapshot:
    """Return what may be replaced at `out`: nothing, or a data set and no other file."""
    if not (before := snapshot(out)):
        return before
    if not overwrite:
        raise MmcapError(f"{out} exists. Choose another --out, or pass --overwrite.")
    own = {f"{name}.npy" for name in store.Dataset(out).arrays} | {store.MANIFEST, store.CAPTIONS}
    if foreign := sorted({path.name for path in out.iterdir()} - own):
        raise MmcapError(f"overwriting {out} would also delete {some(foreign)}. Move that away.")
    return before


def _tidy(record: Record, path: Path) -> Record:
    """Each caption on one line, and none that is empty."""
    captions: dict[str, list[str]] = {}
    for lang, texts in record.captions.items():
        for text in filter(None, map(str.strip, texts)):
            limits.check_caption(text, f"{record.id} in {path}")
            captions.setdefault(lang, []).append(re.sub(r"[\r\n]+", " ", text))
    return replace(record, captions=captions)


def read_corpus(format: str, path: Path, options: ReadOptions) -> Corpus:
    if format.lower() not in READERS:
        raise unknown("format", format, READERS)
    if not path.exists():
        raise MmcapError(f"{path} does not exist. Name the file or folder with the captions.")
    corpus = READERS[format.lower()](path, options)
    if not corpus.records:
        raise MmcapError(f"found no images in {path}. Is it in the {format} format?")
    texts = (text for r in corpus.records for own in r.captions.values() for text in own)
    if empty := sum(not text.strip() for text in texts):
        note(f"left out {empty:,} empty captions")
    return replace(corpus, records=[_tidy(record, path) for record in corpus.records])


def _recipe(paths: Sequence[Path], extractor: str | None) -> Recipe | None:
    """How `mmcap extract` made the features, if it made all of them."""
    first, *rest = [Recipe.beside(path) for path in paths] or [None]
    if first is None or any(other is None or not first.matches(other, False) for other in rest):
        return None
    if extractor is not None:
        raise MmcapError(f"{paths[0]} records its extractor, {first.name}. Leave out --extractor.")
    return rest[0] if rest else first


def _with_progress(streams: Sequence[Iterator[Item]], images: int) -> Iterator[Item]:
    with progress_bar() as bar:
        task = bar.add_task("storing features", total=len(streams) * images, rate="")
        for block in chain(*streams):
            bar.advance(task)
            yield block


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
    overwrite: bool = False,
) -> dict[str, Any]:
    """Join the captions at `path` to their features by image id, and store them in `out`.

    The arguments are the options of `mmcap prepare`. `out` appears only if everything passes its
    checks. Returns the data set's manifest.
    """
    if boxes and not objects:
        raise MmcapError("--boxes needs --objects: the objects' features, or spatial maps.")
    if seed < 0 or (image_size and min(image_size) < 1):
        raise MmcapError("--seed must not be negative, and --image-size must be positive.")
    before = _check_out(Path(out), overwrite)
    options = ReadOptions(language_code(lang) if lang else None, task, tokens, all_clauses)
    corpus = read_corpus(format, Path(path), options)
    records, features = corpus.records, features or corpus.features
    recipe = _recipe([Path(given) for given in (features, objects) if given], extractor)
    if recipe and features and not objects and Path(features, "objects.npz").is_file():
        objects = features
    if feature_ids and not (features or objects):
        raise MmcapError("--feature-ids names the rows of --features. Pass both.")
    splits = (
        [split_name(split)] * len(records) if split else assign_splits(records, seed, keep_restval)
    )
    check_splits([record.id for record in records], splits)
    order = sorted(range(len(records)), key=lambda n: (_SPLIT_ORDER.get(splits[n], 3), splits[n]))
    with staged(Path(out), replacing=before) as folder, ExitStack() as stack:
        context = Context(stack, folder.parent, len(records), skip_damaged)
        ids = Path(feature_ids) if feature_ids else None
        vectors = locate(Path(features), ids, corpus, context, objects=False) if features else None
        found = locate(Path(objects), ids, corpus, context, objects=True) if objects else None
        regions = open_boxes(Path(boxes), records, image_size) if boxes else None
        streams = [vector_rows(vectors, records, order)] if vectors else []
        streams += [object_rows(found, regions, records, order)] if found else []
        origin = store.Origin(
            recipe.name if recipe else extractor,
            by_position=any(located.by_position for located in (vectors, found) if located),
            ground_truth_boxes=regions.ground_truth
            if regions
            else bool(found and recipe and recipe.boxes == "ground truth"),
            recipe=recipe,
        )
        stored = [replace(records[n], split=splits[n]) for n in order]
        store_writer.write(folder, stored, _with_progress(streams, len(records)), origin)
    return store.Dataset(out).manifest
