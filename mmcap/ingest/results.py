"""Files of captions by image: COCO results JSON, COCO captions JSON, and line-aligned text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.base.files import read_json, suffix_of, write_json, write_text
from mmcap.data.names import ImageId

Entry = tuple[ImageId, str]


def is_json(path: Path) -> bool:
    return suffix_of(path) == ".json"


def write_results(path: Path, results: Sequence[dict[str, Any]]) -> None:
    """COCO results JSON or, to a `.txt` file, a caption a line."""
    if path.suffix.lower() == ".txt":
        write_text(path, "".join(result["caption"] + "\n" for result in results))
    else:
        write_json(path, results)


def read_entries(path: Path) -> list[Entry]:
    """The (image_id, caption) pairs of a results list, or of a COCO captions file."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list) or not entries:
        raise MmcapError(
            f'{path} has no captions. It needs a list of {{"image_id": ..., "caption": ...}}.'
        )
    for number, entry in enumerate(entries, 1):
        fields = entry if isinstance(entry, dict) else {}
        if type(image := fields.get("image_id")) is float and image.is_integer():
            fields["image_id"] = int(image)  # as pandas writes a column of numbers
        if type(fields.get("image_id")) not in (str, int) or type(fields.get("caption")) is not str:
            raise MmcapError(
                f"{path}, entry {number}: expected an image_id (a string or integer) and a "
                f"caption (a string), but found {entry!r:.80}."
            )
        limits.check_caption(entry["caption"], f"{path}, entry {number}")
    # The order of a captions file is that of its images, which line-aligned results follow.
    images = content.get("images") if isinstance(content, dict) else None
    listed = [image for image in images if isinstance(image, dict)] if type(images) is list else []
    place = {str(image.get("id")): row for row, image in enumerate(listed)}
    pairs = [(entry["image_id"], entry["caption"]) for entry in entries]
    return sorted(pairs, key=lambda pair: place.get(str(pair[0]), len(place)))
