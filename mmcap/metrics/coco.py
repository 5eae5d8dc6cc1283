"""BLEU, ROUGE-L and CIDEr-D as the COCO scorers define them, on PTB tokens and without Java."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.rouge.rouge import Rouge

from mmcap.metrics.cider import Cider
from mmcap.metrics.references import References, ptb
from mmcap.metrics.statistics import Measurement, MetricError, Scores, Totals, averaged
from mmcap.text.tokenizer import tokenize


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


def _words(by_image: Sequence[Sequence[str]]) -> list[list[list[str]]]:
    return [[text.split() for text in texts] for texts in by_image]


def cider(captions: Sequence[str], references: References) -> Measurement:
    idf = references.options.idf
    documents = references.tokens if idf is None else [list(map(ptb, texts)) for texts in idf]
    if len(documents) < 2:
        raise MetricError(
            "CIDEr is undefined for one image, since it weighs n-grams by their rarity among the "
            "images. Pass --idf DATA to take those weights from a data set's training split."
        )
    judge = Cider(_words(references.tokens), None if idf is None else _words(documents))
    scores = judge(list(map(tokenize, captions)), np.arange(len(captions))).tolist()
    return averaged(scores, "" if idf is None else f"idf:{len(documents)}-training-images")
