"""Small copies of the photographs that a report shows."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.data.names import ImageId
from mmcap.ingest.features.names import rows_by_image
from mmcap.vision.photos import as_record, load, photos_in

_SIDE, _QUALITY = 360, 80


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


def locate_photos(folder: Path, ids: list[ImageId]) -> dict[int, Path]:
    """The photograph of each image that has one. Ids only pick among the folder's own files."""
    paths = photos_in(folder)
    rows = rows_by_image(list(map(str, ids)), [as_record(path, folder) for path in paths])
    found = {row: path for path, own in zip(paths, rows, strict=True) for row in own}
    if not found:
        raise MmcapError(f"{folder} has no photograph of {some(ids, 3)}. Check --images.")
    if len(found) < len(ids):
        warn(f"{folder} has photographs of {len(found):,} of the {len(ids):,} images")
    return found


def thumbnail(path: Path, side: int = _SIDE, quality: int = _QUALITY) -> str | None:
    try:
        picture = load(path, side)
    except MmcapError as error:
        warn(str(error))
        return None
    picture.thumbnail((side, side))
    picture.save(content := BytesIO(), "JPEG", quality=quality, optimize=True)
    return data_url(content.getvalue(), "jpeg")
