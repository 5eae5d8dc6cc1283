"""Bottom-up attention's TSV: id, width, height, box count, then boxes and features in base64."""

from base64 import b64decode
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mmcap.base import limits
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.data.objects import Item
from mmcap.ingest.features.source import FeatureFile, OpenContext


class _Place(NamedTuple):
    file: IO[bytes]
    offset: int
    where: str
    image: str
    width: int
    fault: str | None


def _floats(field: bytes, count: int) -> np.ndarray:
    # Python 3 versions of the extractor write b'...'.
    raw = b64decode(field.removeprefix(b"b'").removesuffix(b"'"), validate=True)
    return np.frombuffer(raw, "<f4").reshape(count, -1)


def _parse(line: bytes) -> Item:
    fields = line.strip().split(b"\t")
    if len(fields) != 6:
        raise ValueError(f"it has {len(fields)} fields, not 6")
    width, height, count = map(int, fields[1:4])
    if not 0 < min(width, height, count) <= max(width, height, count) < 2**31:
        raise ValueError("its width, height and number of boxes must be positive")
    boxes, features = (_floats(field, count) for field in fields[4:])
    if boxes.shape[1] != 4 or not features.size:
        raise ValueError(f"its boxes and features are not those of {count} objects")
    return {"features": features, "boxes": boxes / np.array([width, height] * 2, "f4")}


def _index(path: Path, file: IO[bytes]) -> Iterator[_Place]:
    for number, line in enumerate(iter(lambda: file.readline(limits.TSV_LINE + 1), b""), 1):
        if len(line) > limits.TSV_LINE:
            raise MmcapError(
                f"{path}, line {number} is over the limit of {limits.TSV_LINE:,} bytes."
            )
        image = line[:300].removeprefix(BOM_UTF8).split(b"\t")[0].decode(errors="replace").strip()
        if line.isspace() or image.lower() == "image_id":
            continue
        place = (file, file.tell() - len(line), f"{path}, line {number}", image)
        try:
            yield _Place(*place, _parse(line)["features"].shape[1], None)
        except ValueError as error:
            yield _Place(*place, 0, str(error)[:100])


def open_shards(origin: Path, shards: Sequence[Path], context: OpenContext) -> FeatureFile:
    places = [
        place
        for path in shards
        for place in _index(path, context.stack.enter_context(path.open("rb")))
    ]
    # A row that was cut at just the wrong byte still decodes, but to narrower features.
    widths = Counter(place.width for place in places if not place.fault)
    usual = max(widths, key=lambda width: (widths[width], width), default=None)
    for place in places:
        if place.width != usual:
            fault = place.fault or f"its features have width {place.width}, not {usual}"
            problem = f"{place.where}: the row of image {place.image:.60} is damaged: {fault}"
            if not context.skip_damaged:
                raise MmcapError(f"{problem}. Replace it, or pass --skip-damaged.")
            warn(f"{problem}. Skipped it.")
    whole = [place for place in places if place.width == usual]

    def read(row: int) -> Item:
        whole[row].file.seek(whole[row].offset)
        return _parse(whole[row].file.readline())

    return FeatureFile(origin, len(whole), read, [place.image for place in whole])
