"""What a language code says about writing: its script, its spaces and its lower case."""

import unicodedata

# Unicode scripts that put no spaces between words, and the languages that are written in them.
UNSPACED_SCRIPTS = {
    "Hiragana": ("ja",),
    "Katakana": ("ja",),
    "Han": ("zh", "ja", "yue", "wuu", "nan", "hak", "gan", "lzh"),
    "Bopomofo": ("zh",),
    "Thai": ("th",),
    "Lao": ("lo",),
    "Khmer": ("km",),
    "Myanmar": ("my", "shn", "mnw", "ksw"),
    "Tibetan": ("bo", "dz"),
    "Yi": ("ii",),
    "Tai_Le": ("tdd",),
    "New_Tai_Lue": ("khb",),
    "Tai_Tham": ("nod",),
    "Tai_Viet": ("blt",),
}
_UNSPACED_LANGUAGES = {lang for langs in UNSPACED_SCRIPTS.values() for lang in langs}
# The script subtags of codes such as `zh-Hant`. A script subtag overrides the language.
_UNSPACED_SUBTAGS = {"hans", "hant", "hani", "jpan", "hira", "kana", "thai", "laoo", "khmr", "mymr"}
_SPACED_SUBTAGS = {"latn", "cyrl", "arab"}
# These languages have a dotted and a dotless i, each with its own capital.
_TURKIC = {"tr", "az", "crh", "gag"}
_SPELLINGS = {
    "en": ("eng",),
    "de": ("deu", "ger"),
    "zh": ("zho", "chi", "cmn", "chinese"),
    "ja": ("jpn", "japanese"),
    "ko": ("kor", "korean"),
    "th": ("tha", "thai"),
    "lo": ("lao",),
    "km": ("khm", "khmer"),
    "my": ("mya", "bur", "burmese"),
    "bo": ("bod", "tib", "tibetan"),
    "dz": ("dzo",),
    "tr": ("tur", "turkish"),
    "az": ("aze", "azj", "azerbaijani"),
}
_ALIASES = {alias: code for code, aliases in _SPELLINGS.items() for alias in aliases}


def _subtags(lang: str) -> list[str]:
    return lang.strip().lower().replace("_", "-").split("-")


def base_language(lang: str) -> str:
    """The language of a code, without its script or region.

    >>> base_language("zh_Hans"), base_language("pt-BR"), base_language("jpn")
    ('zh', 'pt', 'ja')
    """
    first = _subtags(lang)[0]
    return _ALIASES.get(first, first)


def is_unspaced(lang: str) -> bool:
    """Whether the language is written without spaces between words.

    >>> is_unspaced("zh-TW"), is_unspaced("zh-Latn"), is_unspaced("ko")
    (True, False, False)
    """
    subtags = _subtags(lang)[1:]
    if _SPACED_SUBTAGS.intersection(subtags):
        return False
    return base_language(lang) in _UNSPACED_LANGUAGES or not _UNSPACED_SUBTAGS.isdisjoint(subtags)


def is_turkic(lang: str) -> bool:
    """Whether the language lowers İ to i and I to ı, as Turkish does."""  # noqa: RUF002
    return base_language(lang) in _TURKIC


def lower(text: str, lang: str) -> str:
    """Lower-case text by the rules of its language.

    >>> lower("İKİ", "tr"), lower("IS", "en")
    ('iki', 'is')
    """
    if is_turkic(lang):
        text = unicodedata.normalize("NFC", text).replace("İ", "i").replace("I", "ı")
    return text.lower()
