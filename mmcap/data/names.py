"""Image ids, and the standard spelling of split names and language codes."""

import unicodedata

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
