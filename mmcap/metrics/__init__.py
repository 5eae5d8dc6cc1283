"""Scoring captions that are in memory, and adding metrics of your own."""

from mmcap.metrics.chair import CHAIR
from mmcap.metrics.java import METEOR, SPICE
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Statistics, mean, per_image, register
from mmcap.metrics.scoring import score
from mmcap.metrics.translation import CHRF, MOSES_BLEU, SACREBLEU
from mmcap.metrics.word_metrics import WORD_METRICS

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

for _metric in (*WORD_METRICS, METEOR, SPICE, CHRF, SACREBLEU, MOSES_BLEU, *CHAIR):
    register(_metric)
