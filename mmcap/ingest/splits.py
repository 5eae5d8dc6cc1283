"""Giving every image a split, where the source leaves that open."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmcap.data.captions import ImageId
from mmcap.ingest.records import Corpus, Record
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some

UNCAPTIONED = "uncaptioned"
_MOST_HELD_OUT = 5000
_FEWEST_TO_DRAW_FROM = 3
_FEWEST_FOR_CIDER = 8  # which needs two images in a split


def listed_splits(
    records: Sequence[Record], lists: Mapping[str, tuple[Path, list[str]]]
) -> list[Record]:
    """The records that the split lists name, in the lists' order."""
    by_id = {record.id: record for record in records}
    listed = []
    for split, (path, images) in lists.items():
        if not images:
            raise MmcapError(f"{path} is empty. List that split's images, or remove the file.")
        if missing := [image for image in images if image not in by_id]:
            raise MmcapError(
                f"{path} lists images that have no caption in this source: {some(missing)}. "
                "Add their captions, or take them off the list."
            )
        listed += [replace(by_id[image], split=split) for image in images]
    if unlisted := len(by_id.keys() - {record.id for record in listed}):
        note(f"left out {unlisted:,} captioned images that are in no split list")
    return listed


def photograph_digests(path: Path, corpus: Corpus) -> Iterator[tuple[str, bytes]]:
    """The digests of the photographs that lie in or beside the source, by their ids."""
    for name, photo in corpus.packed_photographs:
        if photo:
            yield name, hashlib.sha256(photo).digest()
    folder = path if path.is_dir() else path.parent
    by_size: dict[int, list[Record]] = {}
    for record in corpus.records:
        if os.path.isfile(file := folder / str(record.id)):  # noqa: PTH113 (an id may be no path)
            by_size.setdefault(file.stat().st_size, []).append(record)
    for record in (record for alike in by_size.values() if len(alike) > 1 for record in alike):
        with (folder / str(record.id)).open("rb") as content:
            yield str(record.id), hashlib.file_digest(content, "sha256").digest()


def _groups(images: Sequence[str], digests: Iterable[tuple[str, bytes]]) -> list[list[str]]:
    """The images in order, with those that share any digest in one group."""
    group_of = {image: [image] for image in images}
    first_with: dict[bytes, str] = {}
    for image, digest in digests:
        if image in group_of:
            ours, theirs = group_of[image], group_of[first_with.setdefault(digest, image)]
            if ours is not theirs:
                theirs += ours
                group_of.update(dict.fromkeys(ours, theirs))
    return list({id(group_of[image]): group_of[image] for image in sorted(images)}.values())


def _hold_out(groups: Sequence[list[str]], names: Sequence[str], seed: int) -> dict[str, str]:
    """Draw a tenth of the groups of identical images for each name."""
    if copies := [group for group in groups if len(group) > 1]:
        note(f"identical images share a split: {some((some(x, 3) for x in copies), 1)}")
    if len(groups) < _FEWEST_TO_DRAW_FROM:
        note(f"the source has no {' or '.join(names)} split, and too few images to draw from")
        return {}
    least = 2 if len(groups) >= _FEWEST_FOR_CIDER else 1
    size = min(max(least, len(groups) // 10), _MOST_HELD_OUT)
    drawn = np.random.default_rng(seed).permutation(len(groups))[: size * len(names)]
    note(
        f"the source has no {' or '.join(names)} split: drew {size:,} of its images "
        f"{'for each ' if len(names) > 1 else ''}with --seed {seed}. Published splits differ."
    )
    return {x: names[place // size] for place, row in enumerate(drawn) for x in groups[row]}


def assign_splits(
    records: Sequence[Record],
    seed: int,
    keep_restval: bool,
    digests: Iterable[tuple[str, bytes]] = (),
) -> list[str]:
    """Each record's split. Images without captions never share one with images that have them.

    `digests` pairs ids with digests of their content, and is read only if a split is drawn.
    """
    splits = [
        "train" if record.split == "restval" and not keep_restval else record.split
        for record in records
    ]
    captioned = {split for split, record in zip(splits, records, strict=True) if record.captions}
    if None in captioned or ("train" in captioned and "val" not in captioned):
        pool = {
            str(record.id)
            for split, record in zip(splits, records, strict=True)
            if record.captions and split in (None, "train")
        }
        names = ["val", "test"] if None in captioned else ["val"]
        drawn = _hold_out(_groups(list(pool), digests), names, seed)
    else:
        drawn = {}

    def final(split: str | None, record: Record) -> str:
        if not record.captions:
            return UNCAPTIONED if split in captioned else split or "test"
        return drawn.get(str(record.id), "train") if split in (None, "train") else str(split)

    return [final(split, record) for split, record in zip(splits, records, strict=True)]


def check_splits(images: Sequence[ImageId], splits: Sequence[str]) -> None:
    counts = Counter(zip(map(str, images), splits, strict=True))
    if repeated := [f"{image} ({split})" for (image, split), n in counts.items() if n > 1]:
        raise MmcapError(f"a split lists an image twice: {some(repeated)}. Remove the repeats.")
    if leaked := [
        image for image, split in counts if split != "train" and (image, "train") in counts
    ]:
        warn(f"training images are also in another split: {some(leaked)}")
