"""The translation metrics, by sacreBLEU: its BLEU, chrF, and BLEU on Moses tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import sacrebleu

from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, Scores, Statistics, Totals

# `force` silences a warning about tokenised input; `_measure` says itself how text was split.
SCORERS: dict[str, Callable[..., Any]] = {
    "sacrebleu": partial(sacrebleu.BLEU, force=True),
    "chrf": sacrebleu.CHRF,
    "moses_bleu": partial(sacrebleu.BLEU, tokenize="none", force=True),
}


def reduce_by(name: str, totals: Totals, lang: str) -> Scores:
    # sacreBLEU's own significance tests use this method and `_extract_corpus_statistics`.
    compute = SCORERS[name]()._compute_score_from_stats
    return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)


def _measure(
    name: str, captions: Sequence[str], references: ReferenceSet, clean: Callable[[str], str]
) -> Statistics:
    scorer = SCORERS[name](lowercase=references.options.lowercase or name == "moses_bleu")
    cleaned = [[clean(text) for text in texts if text.strip()] for texts in references.raw]
    # sacreBLEU wants a list for each reference number, with None where an image has fewer.
    streams = [
        [texts[k] if k < len(texts) else None for texts in cleaned]
        for k in range(max(map(len, cleaned)))
    ]
    rows = scorer._extract_corpus_statistics([clean(text) for text in captions], streams)
    settings = str(scorer.get_signature()).replace("|", ",").replace(":", "=")
    return Statistics(np.array(rows, float), f"{name}:{settings}")


def on_raw_text(name: str, captions: Sequence[str], references: ReferenceSet) -> Statistics:
    return _measure(name, captions, references, lambda text: " ".join(text.split()))


def moses_bleu(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    """BLEU on normalised, lower-cased Moses tokens, as the WMT multimodal tasks were scored."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    normalize = MosesPunctNormalizer(references.lang).normalize
    tokenize = partial(MosesTokenizer(references.lang).tokenize, return_str=True)
    return _measure(
        "moses_bleu", captions, references, lambda text: tokenize(normalize(text.lower()))
    )


def _metric(name: str, statistics: Callable[[Sequence[str], ReferenceSet], Statistics]) -> Metric:
    reduce = partial(reduce_by, name)
    return Metric(name=name, statistics=statistics, reduce=reduce, higher_is_better=True)


CHRF = _metric("chrf", partial(on_raw_text, "chrf"))
SACREBLEU = _metric("sacrebleu", partial(on_raw_text, "sacrebleu"))
MOSES_BLEU = _metric("moses_bleu", moses_bleu)
