"""Scoring captions that are in memory, and adding metrics of your own."""

from mmcap.metrics import coco, endings, meteor, spice, translation
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Statistics, mean, per_image, register
from mmcap.metrics.scoring import score

__all__ = [
    "Metric",
    "MetricError",
    "ReferenceSet",
    "Statistics",
    "mean",
    "per_image",
    "register",
    "score",
]

for _metric in (
    *coco.BLEU,
    meteor.METEOR,
    coco.ROUGE_L,
    coco.CIDER,
    spice.SPICE,
    translation.CHRF,
    translation.SACREBLEU,
    translation.MOSES_BLEU,
    endings.MID_PHRASE,
):
    register(_metric)
