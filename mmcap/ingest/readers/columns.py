"""Which columns of a user's table hold the image, the caption, the language and the split."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

# For each role, its headings from the clearest to the vaguest.
_HEADINGS = {
    "image": "image imageid imagename imagefile imagepath filename file filepath img imgid photo "
    "picture path cocoid id key imageurl url",
    "other id": "imageid cocoid imgid",
    "file name": "filename",
    "caption": "caption comment description sentence text report txt title",
    "language": "language lang",
    "split": "split subset set",
}


def simplified(heading: str) -> str:
    """A heading in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading)).lower()


@dataclass(frozen=True)
class Columns:
    """The position of each column that is read."""

    image: int
    captions: list[int]  # several, if they are headed caption1, caption2 and so on
    language: int | None = None
    split: int | None = None
    other_id: int | None = None  # an image_id beside a column of file names
    file_name: int | None = None  # a column of file names beside an image_id

    @property
    def used(self) -> set[int]:
        places = {
            self.image,
            *self.captions,
            self.language,
            self.split,
            self.other_id,
            self.file_name,
        }
        return {place for place in places if place is not None}


def _places(headings: Sequence[str], role: str) -> list[int]:
    for name in _HEADINGS[role].split():
        pattern = name + (r"(s|\d*)" if role == "caption" else "s?")
        if places := [n for n, heading in enumerate(headings) if re.fullmatch(pattern, heading)]:
            return places
    return []


def find_columns(headings: Sequence[str]) -> Columns | None:
    """The columns of a heading row, or None if it names no single column of images."""
    names = list(map(simplified, headings))
    if len(images := _places(names, "image")) != 1:
        return None
    names[images[0]] = ""
    roles = ("language", "split", "other id", "file name")
    others = (next(iter(_places(names, role)), None) for role in roles)
    return Columns(images[0], _places(names, "caption"), *others)
