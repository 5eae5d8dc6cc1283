"""Splitting text in any script into words or characters.

Both build on the Penn Treebank rules and depart from them only where those mishandle a script.
A French or Czech sentence therefore gets the same tokens as from the COCO scorers, unless it has
punctuation that they do not know.
"""

import unicodedata
from collections.abc import Iterable

import regex

from mmcap.text import ptb
from mmcap.text.languages import UNSPACED_SCRIPTS, is_turkic, lower

# Japanese length, voicing and repetition marks, which Unicode assigns to no single script.
_KANA_MARKS = "ー〆\u3099\u309a〱-〵"
_SCRIPTS = "".join(rf"\p{{Script={script}}}" for script in UNSPACED_SCRIPTS)
UNSPACED = regex.compile(f"([{_SCRIPTS}{_KANA_MARKS}])")

_ALNUM = r"[\p{L}\p{M}\p{Nd}]"
_INSIDE_A_WORD = "|".join(
    (
        r"[\u200c\u200d\u180e]",  # the two zero-width joiners, and Mongolian's vowel separator
        r"[\u05f3\u05f4]",  # Hebrew's geresh and gershayim
        r"(?<=[lL])·(?=[lL])",  # Catalan's middle dot
        r"(?<=\p{Cyrillic})['’](?=\p{Cyrillic})",  # the Ukrainian and Belarusian apostrophe
        r"(?<=\d)[\u066b\u066c](?=\d)",  # Arabic's decimal and thousands separators
    )
)
_JOINED_WORD = regex.compile(
    rf"(?<!{_ALNUM})([\p{{L}}\p{{Nd}}]{_ALNUM}*+(?:(?:{_INSIDE_A_WORD}){_ALNUM}*+)++)"
)
# Armenian writes its question and exclamation marks inside a word. Variation selectors only
# choose a glyph.
_INVISIBLE_TO_WORDS = regex.compile(r"[\u055b\u055c\u055e\p{Variation_Selector}]")
# ASCII is left to the Penn Treebank rules. Like %, the per cent and section signs are words, and
# Tibetan cannot be read without the dot between its syllables.
_PUNCTUATION = regex.compile(r"(?![\x00-\x7f\u066a‰‱§\u0f0b])\p{P}")
_BRACKET = regex.compile(r"-[lr][rsc]b-")
# Full-width letters, digits and signs, and half-width kana, are other forms of the usual ones.
_OTHER_WIDTH = regex.compile(r"(?:(?!\p{P})[\uff00-\uffef]|[％＆＃＠＊／]|(?<=\d)[．：](?=\d))+")


def split_words(text: str, lang: str) -> list[str]:
    """Split text into lower-cased words, without the punctuation of any script.

    >>> split_words("¿Dónde está İzmir?", "es")
    ['dónde', 'está', 'izmir']
    """
    text = _INVISIBLE_TO_WORDS.sub("", ptb.normalize(text))
    if is_turkic(lang):
        text = lower(text, lang)
    # Python lowers İ to an i with a second, combining dot, which matches no ordinary spelling.
    text = text.replace("İ", "I")
    words = []
    for place, part in enumerate(_JOINED_WORD.split(text)):
        if place % 2:  # `split` puts the matches at the odd places
            words.append(part.lower().replace("’", "'"))
        else:
            words += [word for word in ptb.tokenize(part) if not _PUNCTUATION.fullmatch(word)]
    return words


def split_characters(text: str, lang: str) -> list[str]:
    """Make a token of each character in a script without spaces, and keep other words whole.

    >>> split_characters("12只 狗「Husky」。", "zh")
    ['12', '只', '狗', 'husky']
    """
    text = _OTHER_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    spaced = UNSPACED.sub(r" \1 ", ptb.normalize(text))
    # Full-width brackets go with the punctuation, so their ASCII forms must go too.
    return [token for token in split_words(spaced, lang) if not _BRACKET.fullmatch(token)]


def join_characters(tokens: Iterable[str]) -> str:
    """Write tokens as text, with a space only between two words of scripts that use spaces.

    >>> join_characters(["一", "部", "iphone", "15", "手", "机"])
    '一部iphone 15手机'
    """
    parts, after_word = [], False
    for token in tokens:
        is_word = UNSPACED.match(token) is None
        if is_word and after_word:
            parts.append(" ")
        parts.append(token)
        after_word = is_word
    return "".join(parts)
