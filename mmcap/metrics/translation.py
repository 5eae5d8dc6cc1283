"""The translation metrics, by sacreBLEU: its BLEU, chrF, and BLEU on Moses tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from mmcap.metrics.references import References
from mmcap.metrics.statistics import Measurement, Scores, Totals

# `force` silences a warning about tokenised input; `_measure` says itself how text was split.
SCORERS: dict[str, Callable[..., Any]] = {
    "sacrebleu": partial(BLEU, force=True),
    "chrf": CHRF,
    "moses_bleu": partial(BLEU, tokenize="none", force=True),
}


def reduce_by(name: str, totals: Totals) -> Scores:
    # sacreBLEU's own significance tests use this method and `_extract_corpus_statistics`.
    compute = SCORERS[name]()._compute_score_from_stats
    return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)


def _measure(
    name: str, captions: Sequence[str], references: References, clean: Callable[[str], str]
) -> Measurement:
    scorer = SCORERS[name](lowercase=references.options.lowercase or name == "moses_bleu")
    cleaned = [[clean(text) for text in texts if text.strip()] for texts in references.raw]
    # sacreBLEU wants a list for each reference number, with None where an image has fewer.
    streams = [
        [texts[k] if k < len(texts) else None for texts in cleaned]
        for k in range(max(map(len, cleaned)))
    ]
    rows = scorer._extract_corpus_statistics([clean(text) for text in captions], streams)
    settings = str(scorer.get_signature()).replace("|", ",").replace(":", "=")
    return Measurement(np.array(rows, float), partial(reduce_by, name), f"{name}:{settings}")


def on_raw_text(name: str, captions: Sequence[str], references: References) -> Measurement:
    return _measure(name, captions, references, lambda text: " ".join(text.split()))


def moses_bleu(captions: Sequence[str], references: References) -> Measurement:
    """BLEU on normalised, lower-cased Moses tokens, as the WMT multimodal tasks were scored."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    normalize = MosesPunctNormalizer(references.lang).normalize
    tokenize = partial(MosesTokenizer(references.lang).tokenize, return_str=True)
    return _measure(
        "moses_bleu", captions, references, lambda text: tokenize(normalize(text.lower()))
    )
