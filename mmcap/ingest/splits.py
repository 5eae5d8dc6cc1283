"""Giving every image a split, where the source leaves that open."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.names import ImageId
from mmcap.ingest.records import Record

UNCAPTIONED = "uncaptioned"
_MOST_HELD_OUT = 5000
_FEWEST_TO_DRAW_FROM = 3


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


def _hold_out(images: Sequence[ImageId], names: Sequence[str], seed: int) -> dict[ImageId, str]:
    """Draw a tenth of the images for each name. The order of the images does not matter."""
    if len(images) < _FEWEST_TO_DRAW_FROM:
        note(f"the source has no {' or '.join(names)} split, and too few images to draw from")
        return {}
    size = min(max(1, len(images) // 10), _MOST_HELD_OUT)
    ordered = sorted(images, key=str)
    drawn = np.random.default_rng(seed).permutation(len(ordered))[: size * len(names)]
    note(
        f"the source has no {' or '.join(names)} split: drew {size:,} images for "
        f"{'each' if len(names) > 1 else 'it'} with --seed {seed}. Published splits differ."
    )
    return {ordered[row]: names[place // size] for place, row in enumerate(drawn)}


def assign_splits(records: Sequence[Record], seed: int, keep_restval: bool) -> list[str]:
    """Each record's split. Images without captions never share one with images that have them."""
    splits = [
        "train" if record.split == "restval" and not keep_restval else record.split
        for record in records
    ]
    captioned = {split for split, record in zip(splits, records, strict=True) if record.captions}
    if None in captioned or ("train" in captioned and "val" not in captioned):
        pool = {
            record.id
            for split, record in zip(splits, records, strict=True)
            if record.captions and split in (None, "train")
        }
        drawn = _hold_out(list(pool), ["val", "test"] if None in captioned else ["val"], seed)
    else:
        drawn = {}

    def final(split: str | None, record: Record) -> str:
        if not record.captions:
            return UNCAPTIONED if split in captioned else split or "test"
        return drawn.get(record.id, "train") if split in (None, "train") else str(split)

    return [final(split, record) for split, record in zip(splits, records, strict=True)]


def check_splits(images: Sequence[ImageId], splits: Sequence[str]) -> None:
    counts = Counter(zip(map(str, images), splits, strict=True))
    if repeated := [f"{image} ({split})" for (image, split), n in counts.items() if n > 1]:
        raise MmcapError(f"a split lists an image twice: {some(repeated)}. Remove the repeats.")
    if leaked := [
        image for image, split in counts if split != "train" and (image, "train") in counts
    ]:
        warn(f"training images are also in another split: {some(leaked)}")
