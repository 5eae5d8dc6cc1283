"""Prepared data sets as vocabularies, batches and references. This package does not import JAX."""

from mmcap.data.batches import Batch
from mmcap.data.captions import References
from mmcap.data.dataset import Dataset
from mmcap.text.vocabulary import Vocabulary

__all__ = ["Batch", "Dataset", "References", "Vocabulary"]
