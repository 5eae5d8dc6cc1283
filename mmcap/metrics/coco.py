"""BLEU, ROUGE-L and CIDEr-D as the COCO scorers define them, on PTB tokens and without Java."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test, precook
from pycocoevalcap.rouge.rouge import Rouge

from mmcap.metrics.references import References, ptb
from mmcap.metrics.statistics import Measurement, MetricError, Scores, Totals, averaged

_ORDERS = 4
_CIDER_SIGMA = 6.0


def bleu_from(order: int, totals: Totals) -> Scores:
    """Totals are the caption and reference lengths, then n-gram matches, then n-gram counts."""
    tiny, small = 1e-15, 1e-9  # the reference scorer's guards against 0 / 0
    precisions = (totals[..., 2 : 2 + order] + tiny) / (totals[..., 6 : 6 + order] + small)
    brevity = np.minimum(0, 1 - (totals[..., 1] + small) / (totals[..., 0] + tiny))
    return 100 * np.exp(brevity + np.log(precisions).mean(axis=-1))


def bleu(order: int, captions: Sequence[str], references: References) -> Measurement:
    rows = []
    for caption, own in zip(captions, references.tokens, strict=True):
        counts = cook_test(ptb(caption), cook_refs(own), eff="closest")
        rows.append([counts["testlen"], counts["reflen"], *counts["correct"], *counts["guess"]])
    return Measurement(np.array(rows, float), partial(bleu_from, order))


def rouge_l(captions: Sequence[str], references: References) -> Measurement:
    pairs = zip(captions, references.tokens, strict=True)
    return averaged([Rouge().calc_score([ptb(caption)], own) for caption, own in pairs])


class _Weighted:
    """A sentence's tf-idf vector for each n-gram order."""

    def __init__(self, sentence: str, frequencies: Counter, documents: int) -> None:
        length, counts = precook(sentence, _ORDERS)
        self.bigrams = max(0, length - 1)  # the reference scorer's measure of length
        self.vectors: list[dict[tuple[str, ...], float]] = [{} for _ in range(_ORDERS)]
        for ngram, count in counts.items():
            idf = math.log(documents / max(1, frequencies[ngram]))
            self.vectors[len(ngram) - 1][ngram] = count * idf
        self.norms = [math.hypot(*vector.values()) for vector in self.vectors]

    def similarity(self, reference: "_Weighted") -> float:
        """The clipped cosine, averaged over the orders, with a Gaussian length penalty."""
        total = 0.0
        for order, (own, other) in enumerate(zip(self.vectors, reference.vectors, strict=True)):
            overlap = sum(
                min(w, other[ngram]) * other[ngram] for ngram, w in own.items() if ngram in other
            )
            total += overlap / (self.norms[order] * reference.norms[order]) if overlap else 0
        gap = self.bigrams - reference.bigrams
        return total / _ORDERS * math.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))


def cider(captions: Sequence[str], references: References) -> Measurement:
    """CIDEr-D. pycocoevalcap's class can take document frequencies from the scored images only."""
    idf = references.options.idf
    documents = references.tokens if idf is None else [list(map(ptb, texts)) for texts in idf]
    if len(documents) < 2:
        raise MetricError(
            "CIDEr is undefined for one image, since it weighs n-grams by their rarity among the "
            "images. Pass --idf DATA to take those weights from a data set's training split."
        )
    frequencies: Counter = Counter()
    for texts in documents:
        frequencies.update({ngram for text in texts for ngram in precook(text, _ORDERS)[1]})
    weigh = partial(_Weighted, frequencies=frequencies, documents=len(documents))
    scores = []
    for caption, own in zip(captions, references.tokens, strict=True):
        weighted = weigh(ptb(caption))
        scores.append(10 * sum(weighted.similarity(weigh(text)) for text in own) / len(own))
    return averaged(scores, "" if idf is None else f"idf:{len(documents)}-training-images")
