"""The tokenisers, for text in any script, and the choice of one for a language.

`unicode` and `char` build on the Penn Treebank rules, and depart from them only where those
mishandle a script. A French or Czech sentence therefore gets the same tokens as from the COCO
scorers, unless it has punctuation that they do not know.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.text import ptb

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


TOKENIZERS = ("ptb", "unicode", "char", "none")


@dataclass(frozen=True)
class Tokenizer:
    """A way to split text into tokens, and to write tokens as text again.

    Attributes:
        name: One of the following. All but `none` lower-case the text and drop punctuation.
            `ptb` makes Penn Treebank tokens, exactly as the COCO scorers do.
            `unicode` is `ptb` extended to the punctuation, joiners and case of other scripts.
            `char` is `unicode` with a token for each character of a script without spaces.
            `none` splits at white space only.
        lang: The language by whose rules `unicode` and `char` lower-case.

    >>> tokens = Tokenizer("char").tokenize("一只 Border Collie 在跑。")
    >>> tokens
    ['一', '只', 'border', 'collie', '在', '跑']
    >>> Tokenizer("char").join(tokens)
    '一只border collie在跑'
    """

    name: str
    lang: str = ""

    def __post_init__(self) -> None:
        if self.name not in TOKENIZERS:
            raise unknown("tokenizer", str(self.name), TOKENIZERS)

    def tokenize(self, text: str) -> list[str]:
        """Split text into tokens, none of which is empty or holds white space."""
        if self.name == "ptb":
            return ptb.tokenize(text)
        if self.name == "unicode":
            return split_words(text, self.lang)
        if self.name == "char":
            return split_characters(text, self.lang)
        return unicodedata.normalize("NFC", text).split()

    def join(self, tokens: Iterable[str]) -> str:
        """Write tokens as text for people to read."""
        if self.name == "char":
            return join_characters(tokens)
        return " ".join(tokens)


PTB = Tokenizer("ptb")


def default_name(*langs: str) -> str:
    """The name of the tokeniser that suits all of these languages.

    >>> default_name("en", "de"), default_name("en", "hi"), default_name("en", "zh")
    ('ptb', 'unicode', 'char')
    """
    if any(map(is_unspaced, langs)):
        return "char"
    if all(base_language(lang) in ("en", "de") for lang in langs):
        return "ptb"
    return "unicode"


def tokenizer_for(name: str | None, lang: str) -> Tokenizer:
    """The tokeniser of this name for a language, or the language's default if the name is None.

    >>> tokenizer_for(None, "zh-TW").name, tokenizer_for("none", "zh-TW").name
    ('char', 'none')
    """
    return Tokenizer(default_name(lang) if name is None else name, lang)


def shared_tokenizer(
    name: str | None, targets: Sequence[str], sources: Sequence[str] = ()
) -> Tokenizer:
    """The one tokeniser of a vocabulary that covers several languages.

    Args:
        name: A tokeniser's name, or None for the default that suits all the languages. `char`
            serves Chinese and English together, because it keeps English words whole.
        targets: The languages that the model writes. They decide how text is lower-cased.
        sources: The languages that it only reads.

    >>> shared_tokenizer(None, ["en"], ["zh"]).tokenize("A dog. 一只狗。")
    ['a', 'dog', '一', '只', '狗']
    """
    name = default_name(*targets, *sources) if name is None else name
    turkic = [lang for lang in targets if is_turkic(lang)]
    others = [lang for lang in targets if not is_turkic(lang)]
    if turkic and others and name in ("unicode", "char"):
        warn(
            f"one vocabulary covers {some(targets)}, so capital I is lowered to i in all of them, "
            f"which is wrong for {some(turkic)}. Lower-case those captions first, or keep their "
            "case with data.subwords."
        )
    return Tokenizer(name, next(iter(others + turkic), ""))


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


def check_script(
    texts: Iterable[str], lang: str, tokenizer: Tokenizer, what: str, *, chosen: bool
) -> None:
    """Refuse texts that the language's default tokeniser cannot split. Warn of any other misfit.

    Args:
        texts: Captions that are said to be in one language.
        lang: That language's code.
        tokenizer: The tokeniser that will split them.
        what: A name for them, in the singular, such as "the training text".
        chosen: Whether the user named the tokeniser.
    """
    sample = list(texts)
    sample = sample[:: max(1, len(sample) // _SAMPLE)]
    units = [match[0] for text in sample for match in _UNIT.finditer(text)]
    if not units:
        return
    bad_split = _wrong_tokenizer(sample, units, tokenizer.name)
    if fault := _wrong_language(sample, units, lang):
        if bad_split and not chosen:
            raise MmcapError(f"{what} is labelled {lang!r}, but it {fault}, or name a tokenizer.")
        warn(f"{what} is labelled {lang!r}, but it {fault}, or it may be split wrongly.")
    elif bad_split:
        warn(f"{what} is in {lang!r}, and the tokenizer {tokenizer.name} {bad_split}.")
