"""Penn Treebank tokens as the COCO scorers make them: lower-cased, without punctuation.

The scorers run Stanford's PTBTokenizer under Java. These rules reproduce its output, quirks
included, because published scores depend on them. As in any lexer, the longest match wins.
"""

import html
import unicodedata
from functools import lru_cache

import regex

_LETTER = r"[\p{L}\p{M}]"
_ALNUM = r"[\p{L}\p{M}\p{Nd}]"
_APOSTROPHE = "['’]"
_ANY_APOSTROPHE = "['’‘`]"
_CLITIC = rf"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NEGATION = rf"(?i:n{_ANY_APOSTROPHE}t)"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_PART = rf"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALNUM})?{_ALNUM}+"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])*\."
_ASCII_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_ABBREVIATIONS = """
    mr mrs ms dr drs prof profs sen sens rep reps lt col gen gov govs adm rev maj sgt cpl pvt capt
    st ste ave pres lieut hon brig cmdr comdr pfc spc supt det mme mlle messrs jr sr bros esq
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn
    tenn va vt wis wisc wyo inc co cos corp pty ltd plc bancorp dept bhd assn univ intl sys
    blvd rd mt ft vs etc al seq tel est ext sq bldg cf alex wm jos cie treas
""".split()  # noqa: SIM905
_CAPITALISED_ABBREVIATIONS = "Ark|Del|Ill|La|Mass|Miss|Ore|Pa|Tex|Wash"

# If a rule has a group, the group is the token. The rest of the match is context, which still
# counts when the longest match is chosen.
_RULES = [
    regex.compile(rule)
    for rule in (
        r"(?i)(can)not|(gon|wan)na|(got)ta|(lem|gim)me",
        rf"({_WORD}){_CLITIC}",
        rf"([A-Za-z]*[A-MO-Za-mo-z]){_NEGATION}",
        rf"({_CLITIC})(?:[^A-Za-z]|$)",
        _NEGATION,
        _WORD,
        rf"{_PART}(?:[-_‐‑]{_PART})*",
        r"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z0-9]+))+",
        rf"{_ASCII_PART}(?:/{_ASCII_PART}){{1,2}}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"[A-Z]+(?:[+&][A-Z]+)+|[A-Z]*\$|[CcFf]#|[Cc]\+\+",
        _ACRONYM,
        rf"({_ALNUM}+\.)[,;:]",
        rf"(?:(?i:{'|'.join(_ABBREVIATIONS)})|{_CAPITALISED_ABBREVIATIONS})\.",
        rf"(?i){_APOSTROPHE}(?:n{_APOSTROPHE}|n$|em|till?|cause|[2-9]0s|\d\d$)",
        rf"(?i)(?:[ldj]|dunkin|somethin|ol){_APOSTROPHE}|c'mon|c'est|e'er|s'mores|li'l|nat'l",
        rf"[A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*",
        r"(?i)-[lr][rsc]b-",
        r"</?[A-Za-z!?][^>]*>",
        r"https?://[^\"<>|(){}]+[^\"<>|.!?(){},-]",
        r"[A-Za-z0-9][^\"<>|(){}@]*@(?:[^\"<>|(){}.]+\.)*[^\"<>|(){}\[\].,;:]+",
        rf"#{_WORD}|@[A-Za-z_][A-Za-z_0-9]*",
        r"\.{3,}|-+|[?!]+|@+|#+|_+|\*+|<<|>>",
        r".",
    )
]
_SPELLINGS = {
    **{"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"},
    **{"€": "$", "£": "#", "¢": "cents", "½": "1/2", "¼": "1/4", "¾": "3/4"},
}
_DROPPED = regex.compile(
    r"[.?!,:;'\"`‘’‛“”«»‹›…–—―]|\.{3,}|-{1,4}|[\U00010000-\U0010ffff\p{C}\ufe0f]"
)
_CONTRACTION = regex.compile(f"{_CLITIC}|{_NEGATION}")
_ENTITY = regex.compile(r"&(?:amp|apos|quot|lt|gt|nbsp);")
_REACH = 256  # how far a rule looks ahead. Without a bound, time would grow with length squared.


@lru_cache(maxsize=1 << 17)
def _split(chunk: str) -> tuple[str, ...]:
    """Tokenise text that has no white space."""
    tokens, start = [], 0
    while start < len(chunk):
        matches = (match for rule in _RULES if (match := rule.match(chunk, start, start + _REACH)))
        longest = max(matches, key=lambda match: match.end())
        token = longest.group(longest.lastindex or 0)
        start += len(token)
        if _CONTRACTION.fullmatch(token):
            token = regex.sub(_ANY_APOSTROPHE, "'", token)
        if token.isalnum() or not _DROPPED.fullmatch(token):
            tokens.append(_SPELLINGS.get(token, token.lower()))
    return tuple(tokens)


def normalize(text: str) -> str:
    """Compose accents (NFC), which the Java tool does not do, and remove soft hyphens."""
    return unicodedata.normalize("NFC", text).replace("\N{SOFT HYPHEN}", "")


def tokenize(text: str) -> list[str]:
    """Split a caption into lower-cased Penn Treebank tokens without punctuation.

    >>> tokenize("The man's dog can't swim.")
    ['the', 'man', "'s", 'dog', 'ca', "n't", 'swim']
    """
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), normalize(text))
    return [token for chunk in text.split() for token in _split(chunk)]
