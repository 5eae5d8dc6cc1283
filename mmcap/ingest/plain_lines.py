"""Text with a sentence on each line, and what a system may have left in it."""

import re
from collections.abc import Sequence

from mmcap.ingest.records import ReadOptions
from mmcap.io.console import note
from mmcap.io.errors import MmcapError

_FAIRSEQ = re.compile(r"([HDT])-(\d+)\t(?:[^\t]*\t)?(.*)")  # the score may have been cut
_TOKEN = r"<(?!unk>|UNK>|PERSON>)[^<>\s]+>|\[(?:CLS|SEP|PAD|START|END|[BES]OS)\]"
# What is no part of a sentence, and the share of the sentences that may have it by chance.
_MARKERS = [
    ("subword markers", re.compile(r"\S*\w@@(?!\S)|[▁Ġ]\w+|(?<=\w )##\w+"), 0.05),
    ("start or end markers", re.compile(rf"^(?:{_TOKEN}|startseq\b|sostok\b)"), 0.5),
    ("markup", re.compile(r"<\w+ \w+=[^<>]*>"), 0.5),
    ("start or end markers", re.compile(rf"(?:{_TOKEN}|\bendseq|\beostok)[ .]*$"), 0.5),
    ("markup", re.compile(r"</\w+>"), 0.5),
    ("separators", re.compile(r"\|\|\|"), 0.5),
]
# A table's cells may have these, as radiology reports do. In plain lines they stand for columns.
_FIELDS = [
    ("ids", re.compile(r"^[\[(#]\d+[\])]?|[\[(]\S*\d[\])]$"), 0.8),
    ("labels", re.compile(rf"^\S+: |{_TOKEN}"), 0.8),
    ("separators", re.compile(r" \| "), 0.8),
    ("brackets", re.compile(r"""^[\[{(]+['"]"""), 0.8),
]


def is_fairseq(lines: Sequence[str]) -> bool:
    return any(map(_FAIRSEQ.match, lines[:1000]))


def _fairseq_sentences(lines: Sequence[str], kinds: str, origin: object) -> list[str]:
    """The sentences of fairseq's output in the order of their numbers.

    Lines of the first of `kinds` that the file has are read: D for detokenised hypotheses, H for
    hypotheses, or T for references. Of an n-best list, the first is the best.
    """
    found: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_FAIRSEQ.fullmatch, lines)):
        found.setdefault(match[1], {}).setdefault(int(match[2]), match[3].strip())
    sentences = next((found[kind] for kind in kinds if kind in found), {})
    if missing := [number for number in range(len(sentences) or 1) if number not in sentences]:
        raise MmcapError(
            f"{origin} is fairseq's output, and lacks the line {kinds[-1]}-{missing[0]}."
        )
    return [sentences[number] for number in range(len(sentences))]


def refuse_markers(sentences: Sequence[str], origin: object, *, as_lines: bool = False) -> None:
    """Refuse text whose markers would be scored or learnt as words."""
    filled = [text for text in sentences[:: len(sentences) // 1000 + 1] if text]
    markers = _MARKERS + _FIELDS if as_lines else _MARKERS
    for kind, pattern, chance in markers:
        found = [match[0] for text in filled if (match := pattern.search(text[:1000]))]
        if len(found) > chance * len(filled):
            raise MmcapError(
                f"the text of {origin} has {kind} such as {found[0][:40]!r}, which would count "
                "as words. Remove them, or pass --as-is to take the text as it is."
            )


def note_example(path: object, layout: str, image: object, caption: str | None) -> None:
    """Show the user what was read."""
    example = f"{image}: {caption!r:.100}" if caption is not None else f"{image}, without a caption"
    note(f"read {path} as {layout}. For example, {example}")


def sentences_in(lines: Sequence[str], origin: object, options: ReadOptions) -> list[str]:
    """The sentences of a file that is no table."""
    sentences, layout = [line.strip() for line in lines], "plain lines"
    if not options.as_is:
        are_results = options.purpose == "results"
        if is_fairseq(lines):
            sentences = _fairseq_sentences(lines, "DH" if are_results else "T", origin)
            layout = "fairseq's output"
        # A line of references may be a list of them.
        single = [text for text in sentences if are_results or not text.startswith(("['", '["'))]
        refuse_markers(single, origin, as_lines=True)
    if sentences:
        note_example(origin, layout, "line 1", sentences[0])
    return sentences
