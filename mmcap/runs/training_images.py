"""Remembering the images that a run was trained on, so that scoring on them draws a warning."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import UInt64

from mmcap.base.errors import MmcapError
from mmcap.data.containers import open_npy
from mmcap.data.names import ImageId
from mmcap.ingest.records import IMAGE_EXTENSION

FILE = "training_images.npy"
Hashes = UInt64[np.ndarray, " images"]

# COCO and Flickr know a photograph by a number, which their data sets spell in several ways.
# A short number means that only within its folder.
_NUMBERED = re.compile(r"(?:.*coco_[a-z]+\d{4}_|.*/(?=\d{7}))?0*(\d+)(?:_[0-9a-f]{10})?")


def _hash(image: ImageId) -> int:
    name = re.sub(f"{IMAGE_EXTENSION}$", "", str(image)).casefold()
    if numbered := _NUMBERED.fullmatch(name):
        name = numbered[1]
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def hashes_of(images: Iterable[ImageId]) -> Hashes:
    return np.array([_hash(image) for image in images], np.uint64)


def save(folder: Path, hashes: Hashes) -> None:
    np.save(folder / FILE, np.unique(hashes))


def load(folder: Path) -> Hashes | None:
    """None for a run from before version 3."""
    if not (folder / FILE).exists():
        return None
    hashes = open_npy(folder / FILE)
    if hashes.dtype != np.uint64 or hashes.ndim != 1:
        raise MmcapError(f"{folder / FILE} is damaged. Restore it from a copy, or delete it.")
    return hashes
