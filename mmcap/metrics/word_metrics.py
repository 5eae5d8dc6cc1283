"""BLEU, ROUGE-L and CIDEr-D as the COCO scorers define them, and the share of broken endings."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mmcap.io.errors import some
from mmcap.metrics.cider import Cider
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Scores, Statistics, Totals, mean, per_image
from mmcap.text.tokenizer import PTB, base_language

# Words that cannot end a sentence. German particles such as "an" and "auf" can, so are not listed.
_OPEN = {
    "en": """a an the and or but of in on at to for from with by into near while as is are
        his their its""",
    "de": """der die das den dem des eine einer einem einen eines und oder aber von vom im in am
        für während seine seinem seinen seiner ihre ihrem ihren ihrer""",
}


def bleu_from(order: int, totals: Totals, lang: str) -> Scores:
    """BLEU from the caption length, reference length, four n-gram matches and four counts."""
    tiny, small = 1e-15, 1e-9  # the reference scorer's guards against 0 / 0
    precisions = (totals[..., 2 : 2 + order] + tiny) / (totals[..., 6 : 6 + order] + small)
    brevity = np.minimum(0, 1 - (totals[..., 1] + small) / (totals[..., 0] + tiny))
    return 100 * np.exp(brevity + np.log(precisions).mean(axis=-1))


def bleu(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test

    rows = []
    for caption, own in zip(captions, references.tokens, strict=True):
        counts = cook_test(references.tokenized(caption), cook_refs(own), eff="closest")
        rows.append([counts["testlen"], counts["reflen"], *counts["correct"], *counts["guess"]])
    return Statistics(np.array(rows, float))


def rouge_l(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    from pycocoevalcap.rouge.rouge import Rouge

    pairs = zip(map(references.tokenized, captions), references.tokens, strict=True)
    return per_image([Rouge().calc_score([caption], own) for caption, own in pairs])


def _words(by_image: Sequence[Sequence[str]]) -> list[list[list[str]]]:
    return [[text.split() for text in texts] for texts in by_image]


def cider(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    idf = references.options.idf
    documents = references.tokens
    if idf is not None:
        documents = [list(map(references.tokenized, texts)) for texts in idf]
    if len(documents) < 2:
        raise MetricError(
            "CIDEr is undefined for one image, since it weighs n-grams by their rarity among the "
            "images. Pass --idf DATA to take those weights from a data set's training split."
        )
    scorer = Cider(_words(references.tokens), None if idf is None else _words(documents))
    scores = scorer(list(map(references.tokenize, captions)), np.arange(len(captions))).tolist()
    return per_image(scores, "" if idf is None else f"idf:{len(documents)}-training-images")


def mid_phrase(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    """The share of captions that are empty or end as "a dog on a" does, which CIDEr can teach."""
    lang = base_language(references.lang)
    if lang not in _OPEN:
        raise MetricError(f"it has word lists for {some(_OPEN)} only.")
    endings = {"", *_OPEN[lang].split()}
    # The tokeniser `none` keeps a final full stop, which would hide the last word.
    tokenizer = PTB if references.tokenizer.name == "none" else references.tokenizer
    return per_image([float(["", *tokenizer.tokenize(text)][-1] in endings) for text in captions])


WORD_METRICS = [
    Metric(name=f"bleu{n}", statistics=bleu, reduce=partial(bleu_from, n), higher_is_better=True)
    for n in range(1, 5)
] + [
    Metric(name="rouge_l", statistics=rouge_l, reduce=mean, higher_is_better=True),
    Metric(name="cider", statistics=cider, reduce=mean, higher_is_better=True),
    Metric(name="mid_phrase", statistics=mid_phrase, reduce=mean, higher_is_better=False),
]
