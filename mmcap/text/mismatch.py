"""Warning of text whose script does not fit its language code or its tokeniser."""

from collections.abc import Iterable, Sequence

import regex

from mmcap.base.console import warn
from mmcap.text.languages import UNSPACED_SCRIPTS, base_language, is_turkic, is_unspaced
from mmcap.text.scripts import UNSPACED
from mmcap.text.tokenizer import Tokenizer, default_name

_SAMPLE = 1000  # about this many texts are read, spread evenly over all of them
_SHARE = 0.2  # a smaller share of a script is taken for quoted names and signs
_LONGEST_MEAN_WORD = 6  # in characters. Text with longer stretches between spaces is unsegmented.

# Korean has spaces, but sacreBLEU needs to know it, and it may hold Han characters.
_LANGUAGES_OF = {"Hangul": ("ko",), **UNSPACED_SCRIPTS}
# A unit is one character of a script without spaces, or one word of any other.
_UNIT = regex.compile(rf"(?=\p{{L}}){UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})[\p{{L}}\p{{M}}])+")
_NOT_LATIN = regex.compile(r"[^\p{Latin}\p{Common}\p{Inherited}]")
_TURKIC_LETTER = regex.compile("[ıİ]")


def _is_common(pattern: regex.Pattern[str], items: Sequence[str]) -> bool:
    return sum(pattern.search(item) is not None for item in items) >= _SHARE * len(items)


def _is_segmented(texts: Sequence[str]) -> bool:
    words = [word for text in texts for word in text.split()]
    return len(words) >= 2 * len(texts) and sum(map(len, words)) <= _LONGEST_MEAN_WORD * len(words)


def _wrong_language(texts: Sequence[str], units: Sequence[str], lang: str) -> str | None:
    for script, langs in _LANGUAGES_OF.items():
        if _is_common(regex.compile(rf"\p{{Script={script}}}"), units):
            has_subtag = script == "Han" and regex.search("(?i)[-_]han[sti]", lang)
            if not has_subtag and (
                base_language(lang) not in langs or is_unspaced(lang) != is_unspaced(langs[0])
            ):
                return f"is in {script} script. Pass its language, such as --lang {langs[0]}"
            return None
    if is_unspaced(lang) and not _is_common(UNSPACED, units):
        return "is not in the script of that language. Pass its own language as --lang"
    if default_name(lang) == "ptb" and _is_common(_NOT_LATIN, units):
        return "is not in Latin script. Pass its own language as --lang"
    if not is_turkic(lang) and _is_common(_TURKIC_LETTER, texts):
        return "has the letters ı or İ of Turkish. Pass its language, such as --lang tr"
    return None


def _wrong_tokenizer(texts: Sequence[str], units: Sequence[str], name: str) -> str | None:
    if _is_common(UNSPACED, units):
        if name == "char" or (name == "none" and _is_segmented(texts)):
            return None
        return (
            "does not split a script without spaces, so a whole phrase may count as one word. "
            "Use char, or none for text that is already segmented"
        )
    if name == "ptb" and (_is_common(_NOT_LATIN, units) or _is_common(_TURKIC_LETTER, texts)):
        return "does not know the punctuation, joiners and case of this text. Use unicode"
    return None


def warn_of_mismatch(
    texts: Iterable[str], lang: str, tokenizer: Tokenizer, what: str = "the text"
) -> None:
    """Warn, at most once, if the texts' script does not fit the language or the tokeniser.

    Args:
        texts: Captions that are said to be in one language.
        lang: That language's code.
        tokenizer: The tokeniser that will split them.
        what: The warning's name for them, in the singular, such as "the training text".
    """
    sample = list(texts)
    sample = sample[:: max(1, len(sample) // _SAMPLE)]
    units = [match[0] for text in sample for match in _UNIT.finditer(text)]
    if not units:
        return
    if fault := _wrong_language(sample, units, lang):
        warn(f"{what} is labelled {lang!r}, but it {fault}, or it may be split wrongly.")
    elif fault := _wrong_tokenizer(sample, units, tokenizer.name):
        warn(f"{what} is in {lang!r}, and the tokenizer {tokenizer.name} {fault}.")
