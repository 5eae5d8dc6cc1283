"""A data set whose image vectors are made from its captions, to train without photographs."""

import hashlib
import shutil
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.data.rows import Item
from mmcap.data.store import MANIFEST, Origin, Store
from mmcap.inference.jobs import Job
from mmcap.ingest import store_writer
from mmcap.ingest.records import Record
from mmcap.ingest.results import is_table
from mmcap.ingest.splits import assign_splits
from mmcap.io import limits
from mmcap.io.console import note
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, read_lines, suffix_of
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import NOTHING, is_vacant, staged
from mmcap.vision.extractor import published_recipe
from mmcap.vision.sentences import LANGUAGE, Bridge, SentenceEncoder, photograph_recipe

_PART = 1024  # captions; a kill loses at most this many


def _lines(path: Path, encoding: str | None) -> list[Record]:
    """A record for each line. Its id comes from its text, so repeated lines share a split."""
    by_id: dict[str, Record] = {}
    lines = read_lines(path, encoding)
    if is_table(path, lines) or any("\t" in line for line in lines):
        raise MmcapError(
            f"{path} is a table, or has a tab. Make a data set of it with `mmcap prepare`, and "
            "pass that."
        )
    for number, line in enumerate(lines, 1):
        limits.check_caption(line, f"{path}, line {number}")
        if line:
            plain = unicodedata.normalize("NFC", " ".join(line.split()))
            name = hashlib.sha256(plain.encode()).hexdigest()[:16]
            record = by_id.setdefault(name, Record(name, "train", {LANGUAGE: []}))
            record.captions[LANGUAGE].append(line)
    if not (records := list(by_id.values())):
        raise MmcapError(f"{path} has no captions.")
    splits = assign_splits(records, seed=0, keep_restval=False)
    if splits.count("val") == 1 and splits.count("train") > 2:  # CIDEr needs two images
        splits[splits.index("train")] = "val"
    placed = [replace(one, split=split) for one, split in zip(records, splits, strict=True)]
    return sorted(placed, key=lambda record: record.split or "")


def _records(path: Path, encoding: str | None) -> list[Record]:
    if (path / MANIFEST).exists():
        everything = [
            Record(image, split.name, texts)
            for split in Store(path).all_splits()
            for image, texts in zip(split.ids, split.texts, strict=True)
        ]
        if not (records := [one for one in everything if one.captions.get(LANGUAGE)]):
            raise MmcapError(f"{path} has no {LANGUAGE!r} captions, and SigLIP reads no others.")
        if lacking := len(everything) - len(records):
            note(f"left out {lacking:,} images that have no English caption")
        return records
    if not path.is_file() or suffix_of(path) != ".txt":
        raise MmcapError(
            f"{path} is neither a data set nor a .txt file with a caption on each line. "
            "`mmcap prepare` makes a data set of a table."
        )
    return _lines(path, encoding)


def fit_bridge(pairs: Store, encoder: SentenceEncoder) -> Bridge:
    """Fit the map on the training photographs and their first captions."""
    split = pairs.split("train").having(LANGUAGE)
    sentences = [own[0] for own in split.captions(LANGUAGE)]
    return Bridge.fit(encoder(sentences), pairs.arrays["image"][split.rows])


@checked
@takes_urls(captions="read", pairs="read")
def embed(
    captions: PathLike,
    out: PathLike,
    *,
    pairs: PathLike | None = None,
    backbone: PathLike | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Make a data set to train a captioner on, from English captions without photographs.

    Each image gets the SigLIP vector that its photograph would be expected to have, judging by its
    first English caption. A model that is trained on these can then read real photographs.

    Args:
        captions: A data set, whose own features are not used, or a .txt file with a caption on
            each line.
        out: The data set to write. The same call resumes an interrupted one.
        pairs: A data set of real photographs with SigLIP features, from whose training split the
            relation of captions to photographs is learnt. The default comes from COCO.
        backbone: SigLIP's name on the hub, or a folder with its weights and `spiece.model`.
        encoding: The encoding of the .txt file, if it is not Unicode.

    Returns:
        The data set's manifest, as `prepare` returns it.

    >>> _ = Path("birds.txt").write_text("A robin.\\nTwo swans.\\nA heron in flight.\\n")
    >>> embed("birds.txt", "birds")["arrays"]["image"]["shape"]  # doctest: +SKIP
    [3, 768]
    """
    if not is_vacant(out := Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    records, paired = _records(Path(captions), encoding), Store(pairs) if pairs else None
    recipe = photograph_recipe(paired) if paired else published_recipe(str(backbone or "siglip"))
    encoder = SentenceEncoder(recipe, str(backbone) if backbone else None)
    bridge = fit_bridge(paired, encoder) if paired else Bridge.shipped(encoder.name, encoder.digest)
    sentences = [one.captions[LANGUAGE][0] for one in records]
    stamps = [hashlib.sha256(f"{encoder.digest}{x}".encode()).hexdigest() for x in sentences]

    def work(lacking: list[int]) -> Iterator[Item]:
        for start in range(0, len(lacking), _PART):
            vectors = encoder([sentences[row] for row in lacking[start : start + _PART]])
            yield from ({"image": vector} for vector in vectors.astype(np.float16))

    def blocks() -> Iterator[Item]:
        for start in range(0, len(stamps), _PART):
            found = np.concatenate([job[x]["image"] for x in stamps[start : start + _PART]])
            yield {"image": bridge(found).astype(np.float16), "sentence": found}

    job = Job(out.resolve().with_name(f".{out.resolve().name}.embedding") / "unfinished", out)
    with job.own_lock():
        job.read_parts()  # the stamps cover the weights too, so any stored result can be used
        job.run(stamps, work, _PART)
        with staged(out, replacing=NOTHING) as folder:
            origin = Origin(encoder.name, recipe=encoder.recipe, from_text=True)
            store_writer.write(folder, records, blocks(), origin)
    shutil.rmtree(job.folder.parent)
    return Store(out).manifest
