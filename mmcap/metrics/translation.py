"""The translation metrics, by sacreBLEU: its BLEU, chrF, and BLEU on Moses tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import regex
import sacrebleu

from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Scores, Statistics, Totals
from mmcap.text.tokenizer import UNSPACED_SCRIPTS, base_language, is_unspaced, lower

# `force` silences a warning about tokenised input; the signature says how text was split.
SCORERS: dict[str, Callable[..., Any]] = {
    "sacrebleu": partial(sacrebleu.BLEU, force=True),
    "chrf": sacrebleu.CHRF,
    "moses_bleu": partial(sacrebleu.BLEU, tokenize="none", force=True),
}
_MOSES_ESCAPE = regex.compile(r"&(apos|quot|amp|lt|gt|#91|#93|#124);")
_ATTACHED_STOP = regex.compile(r"\w[.!?]\s*$")
_JOINER = regex.compile(r"\p{L}\p{M}*[\u200c\u200d]")


def _sacrebleu_tokenizer(references: ReferenceSet) -> str:
    """sacreBLEU's own tokeniser for the language.

    For Japanese and Korean it would choose MeCab, which needs extra packages. Characters are used
    even where those are installed, so that a score does not depend on the machine.
    """
    lang = base_language(references.lang)
    if is_unspaced(references.lang):
        return "zh" if lang in UNSPACED_SCRIPTS["Han"] and lang != "ja" else "char"
    if lang == "ko" or references.tokenizer.name == "char":
        return "char"
    return "13a"


def reduce_by(name: str, totals: Totals, lang: str) -> Scores:
    # sacreBLEU's own significance tests use this method and `_extract_corpus_statistics`.
    compute = SCORERS[name]()._compute_score_from_stats
    return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)


def _measure(
    name: str, captions: Sequence[str], references: ReferenceSet, clean: Callable[[str], str]
) -> Statistics:
    """Compare captions that are already clean with the references, once `clean` has read them."""
    options: dict[str, Any] = {"lowercase": references.options.lowercase or name == "moses_bleu"}
    if name == "sacrebleu":
        options["tokenize"] = _sacrebleu_tokenizer(references)
    scorer = SCORERS[name](**options)
    cleaned = [[clean(text) for text in texts if text.strip()] for texts in references.raw]
    # sacreBLEU wants a list for each reference number, with None where an image has fewer.
    streams = [
        [texts[k] if k < len(texts) else None for texts in cleaned]
        for k in range(max(map(len, cleaned)))
    ]
    rows = scorer._extract_corpus_statistics(list(captions), streams)
    settings = str(scorer.get_signature()).replace("|", ",").replace(":", "=")
    return Statistics(np.array(rows, float), f"{name}:{settings}")


def on_raw_text(name: str, captions: Sequence[str], references: ReferenceSet) -> Statistics:
    """The statistics of sacreBLEU's BLEU or chrF, which keep punctuation."""

    def clean(text: str) -> str:
        if references.options.lowercase:  # sacreBLEU would lower every language as English
            text = lower(text, references.lang)
        return " ".join(text.split())

    return _measure(name, list(map(clean, captions)), references, clean)


def check_moses(references: ReferenceSet) -> None:
    """Refuse text and tokenisers that the Moses tokeniser cannot serve."""
    name = references.tokenizer.name
    if name in ("char", "none"):
        raise MetricError(
            f"it splits text by Moses' rules, and cannot follow the tokenizer {name}. "
            "Use bleu4 or sacrebleu."
        )
    if is_unspaced(references.lang):
        raise MetricError("Moses cannot split a script without spaces. Use sacrebleu.")
    if name == "unicode" and any(_JOINER.search(text) for own in references.raw for text in own):
        raise MetricError(
            "Moses breaks words at the zero-width joiners that these references have. "
            "Use bleu4 or sacrebleu."
        )


def _is_moses_output(texts: Sequence[str]) -> bool:
    """Moses escapes every quotation mark, and parts a full stop from the last word."""
    if not any(map(_MOSES_ESCAPE.search, texts)) or any("'" in x or '"' in x for x in texts):
        return False
    return 2 * sum(bool(_ATTACHED_STOP.search(text)) for text in texts) < len(texts)


def _moses_tokens(texts: Sequence[str], lang: str) -> Callable[[str], str]:
    """How to bring these texts to Moses tokens. A second pass would split Moses' own escapes."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    if _is_moses_output(texts):
        return partial(lower, lang=lang)
    normalize = MosesPunctNormalizer(lang, perl_parity=True).normalize
    tokenize = partial(MosesTokenizer(lang).tokenize, return_str=True)
    # Moses' own script sees the end of the line, and moves a final quotation mark by it.
    return lambda text: tokenize(normalize(lower(text, lang) + "\n"))


def moses_bleu(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    """BLEU on normalised, lower-cased Moses tokens, as the WMT multimodal tasks were scored."""
    check_moses(references)
    tokenised = list(map(_moses_tokens(captions, references.lang), captions))
    clean = _moses_tokens([text for own in references.raw for text in own], references.lang)
    return _measure("moses_bleu", tokenised, references, clean)


def _metric(name: str, statistics: Callable[[Sequence[str], ReferenceSet], Statistics]) -> Metric:
    reduce = partial(reduce_by, name)
    return Metric(name=name, statistics=statistics, reduce=reduce, higher_is_better=True)


CHRF = _metric("chrf", partial(on_raw_text, "chrf"))
SACREBLEU = _metric("sacrebleu", partial(on_raw_text, "sacrebleu"))
MOSES_BLEU = replace(_metric("moses_bleu", moses_bleu), check=check_moses)
