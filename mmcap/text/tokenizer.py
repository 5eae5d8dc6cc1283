"""The tokenisers, and the choice of one for a language."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mmcap.base.console import warn
from mmcap.base.errors import some, unknown
from mmcap.text.languages import base_language, is_turkic, is_unspaced
from mmcap.text.ptb import tokenize
from mmcap.text.scripts import join_characters, split_characters, split_words

__all__ = [
    "PTB",
    "TOKENIZERS",
    "Tokenizer",
    "default_name",
    "shared_tokenizer",
    "tokenize",
    "tokenizer_for",
]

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
            return tokenize(text)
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
