"""Captions and references as Python values, with their images' ids and their languages."""

import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmcap.io import limits
from mmcap.io.errors import MmcapError, some, unknown

ImageId = str | int

_SPLITS = {
    **dict.fromkeys(("dev", "valid", "validation"), "val"),
    **dict.fromkeys(("test_2016", "test_2016_flickr", "testing"), "test"),
    "training": "train",
}
_LANGUAGES = {
    **dict.fromkeys(("eng", "english"), "en"),
    **dict.fromkeys(("ger", "deu", "german", "deutsch"), "de"),
    **dict.fromkeys(("fra", "fre", "french"), "fr"),
    **dict.fromkeys(("ces", "cze", "czech"), "cs"),
}


def _keyword(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip(" \t.").lower()


def split_name(name: str) -> str:
    return _SPLITS.get(_keyword(name), _keyword(name))


def language_code(name: str) -> str:
    return _LANGUAGES.get(_keyword(name), _keyword(name))


def language_name(code: str) -> str:
    """The name of a language for a prompt, or else its code."""
    names = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian"}
    return names.get(code, code)


def choose_language(key: str, given: str | None, choices: list[str]) -> str:
    """The language given as `key`, else the only one, else English."""
    if not choices:
        raise MmcapError(
            f"the data set has no language for {key}. A source needs captions in two languages."
        )
    if given is None and (len(choices) == 1 or "en" in choices):
        return "en" if "en" in choices else choices[0]
    if given is None:
        raise MmcapError(f"set {key} to one of the data set's languages: {some(choices, 20)}.")
    if given not in choices:
        raise unknown(key, given, choices)
    return given


class References(list[list[str]]):
    """A list with each image's reference captions, which also knows their `ids` and `lang`."""

    def __init__(self, captions: Iterable[list[str]], ids: Sequence[ImageId], lang: str) -> None:
        super().__init__(captions)
        self.ids, self.lang = list(ids), lang


Captions = Iterable[str] | Mapping[Any, str] | Iterable[Mapping[str, Any]]
GivenReferences = Iterable[str | Iterable[str]] | Mapping[Any, str | Iterable[str]]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {reprlib.repr(value)}.")
    limits.check_caption(value, what)
    return value


def _one_caption(image: object, value: Any) -> str:
    """pycocoevalcap's users keep each caption in a list of its own."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return _text(value, f"the caption of image {image}")


def parse_captions(captions: Captions) -> tuple[list[ImageId] | None, list[str]]:
    """The images' ids, or None if the captions are a plain list, and the captions."""
    if isinstance(captions, str):
        raise TypeError("the captions must be a list or a dict, not one string.")
    if isinstance(captions, set | frozenset):
        raise TypeError("the captions must be a list or a dict. A set has no order.")
    if isinstance(captions, Mapping):
        return list(captions), [_one_caption(image, text) for image, text in captions.items()]
    items: list[Any] = list(captions)
    if not any(isinstance(item, Mapping) for item in items):
        return None, [_text(text, f"caption {number}") for number, text in enumerate(items, 1)]
    for item in items:
        if not isinstance(item, Mapping) or not {"image_id", "caption"} <= item.keys():
            raise MmcapError(f"{reprlib.repr(item)} lacks an image_id or a caption.")
    ids = [item["image_id"] for item in items]
    return ids, [_one_caption(item["image_id"], item["caption"]) for item in items]


def parse_references(references: GivenReferences) -> tuple[list[ImageId] | None, list[list[str]]]:
    """The images' ids, or None if the references are a plain list, and each image's references."""
    if isinstance(references, str):
        raise TypeError("the references must be a list or a dict, not one string.")
    if isinstance(references, set | frozenset):
        raise TypeError("the references must be a list or a dict. A set has no order.")
    ids: list[ImageId] | None = None
    if isinstance(references, Mapping):
        ids, references = list(references), list(references.values())
    elif isinstance(references, References):
        ids = references.ids
    by_image = []
    for own in references:
        if isinstance(own, str | Mapping) or not isinstance(own, Iterable):
            own = [own]
        by_image.append([_text(text, "a reference") for text in own])
    if not by_image:
        raise MmcapError("there are no references. Pass at least one for each image.")
    if ids is not None and len(ids) != len(by_image):
        raise MmcapError(
            "images were added to or removed from the references. Pass them as a dict."
        )
    return ids, by_image


def match_ids(
    ids: Sequence[ImageId], known: Sequence[ImageId], origin: object, where: str
) -> list[int]:
    """The place of each id among the known ones. 42 and "42" are the same image."""
    place = {str(image): row for row, image in enumerate(known)}
    if strangers := [image for image in ids if str(image) not in place]:
        raise MmcapError(
            f"{origin} has {len(strangers):,} ids that are not in {where}: {some(strangers)}. "
            f"The ids there look like {known[0]!r}. Check the split, or remove those captions."
        )
    return [place[str(image)] for image in ids]


def refuse_repeats(ids: Sequence[ImageId], origin: object) -> None:
    counts = Counter(map(str, ids))
    if repeated := [image for image, count in counts.items() if count > 1]:
        raise MmcapError(f"{origin} has several captions for {some(repeated)}. Keep one an image.")
