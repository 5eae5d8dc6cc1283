"""What a new model records of the data that it is trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sentencex import segment

from mmcap.config.decoding import DecodeOptions
from mmcap.config.keys import Config, ModelConfig
from mmcap.data import Dataset
from mmcap.data.batches import FEATURES, Task
from mmcap.data.scaling import Scaling
from mmcap.data.statistics import profile
from mmcap.data.store import Split, Store
from mmcap.inference.inputs import ModelDataset, feature_widths, resolve_task
from mmcap.inference.pretrained import extracts_features
from mmcap.io.errors import MmcapError
from mmcap.models import Captioner
from mmcap.models.registry import config_of
from mmcap.runs.metadata import Hashes, RunMetadata, TrainedOn, TrainedTask, hashes_of
from mmcap.text.published import PublishedVocabulary
from mmcap.text.tokenizer import tokenizer_for
from mmcap.text.vocabulary import Subwords, Vocabulary

if TYPE_CHECKING:
    from mmcap.inference.model import Model

_PARAGRAPH_SHARE = 0.1  # of the sources. A few of Multi30K's have two sentences, for instance.


@dataclass(frozen=True)
class TaskData:
    """The images of a split on which a model is trained or validated for one task."""

    task: Task
    split: Split

    @property
    def captions(self) -> list[list[str]]:
        return self.split.captions(self.task.lang)


def with_features(parts: Sequence[TaskData]) -> Split:
    """The split that the features' statistics are taken from."""
    return next((part.split for part in parts if part.task.inputs & FEATURES), parts[0].split)


def images_of(parts: Sequence[TaskData]) -> Hashes:
    return hashes_of(image for part in parts for image in part.split.ids)


def _tasks(config: Config, parts: Sequence[TaskData]) -> list[TrainedTask]:
    """Every task that training will meet, with those that come of dropping an input."""
    shares = {"source": config.data.drop_source, "image": config.data.drop_image}
    tasks = [part.task for part in parts]
    tasks += [t.without(name) for t in tasks for name in shares if t.has_both and shares[name]]
    return sorted(set(map(TrainedTask.of, tasks)), key=str)


def _reads_paragraphs(parts: Sequence[TaskData]) -> bool:
    several = [
        len(segment(lang, texts[0])) > 1
        for part in parts
        if (lang := part.task.source)
        for texts in part.split.captions(lang)
    ]
    return bool(several and np.mean(several) > _PARAGRAPH_SHARE)


def metadata_for(
    config: Config,
    reads: frozenset[str],
    sets: Sequence[Store],
    parts: Sequence[TaskData],
    vocabulary: Vocabulary,
    scalings: Mapping[str, Scaling],
    source_width: int,
) -> RunMetadata:
    """`source_width` is that of the source model's states, if there is such a model."""
    split = with_features(parts)
    others = {"source": 1, "source_vector": source_width, "language": len(config.targets)}
    widths = feature_widths(reads, split.arrays) | {k: x for k, x in others.items() if k in reads}
    first, *more = map(TrainedOn.of, sets)
    # Such a base knows its features by their recipe, and their profile would be large.
    profiled: Any = () if extracts_features(config) else ("image", "objects")
    return RunMetadata(
        first,
        widths,
        {name: scalings[name] for name in widths if name in scalings},
        profiles={name: profile(split, name) for name in profiled if name in widths},
        more_data=more,
        tasks=_tasks(config, parts),
        tokenizer=vocabulary.tokenizer,
        scoring_tokenizer=config.data.tokenizer,
        reads_paragraphs=_reads_paragraphs(parts),
    )


def with_length_limit(
    config: Config, vocabulary: Vocabulary, parts: Sequence[TaskData], least: int | None = None
) -> Config:
    """Unless the config sets `decode.max_length`, make room for the longest training caption."""
    if config.decode.max_length is not None:
        return config
    texts = (text for part in parts for own in part.captions for text in own)
    longest = min(max(len(vocabulary.encode(text)) for text in texts), config.data.max_words + 1)
    limit = max(longest, least or DecodeOptions().max_length)
    return replace(config, decode=replace(config.decode, max_length=limit))


def _own_config(
    module: Captioner, vocabulary: Vocabulary, dataset: Dataset, base: Config
) -> Config:
    """The module need not be registered until it is saved."""
    data, tokenizer = dataset.config, vocabulary.tokenizer
    if (len(vocabulary), vocabulary.special) != (module.vocabulary_size, module.special):
        raise MmcapError("the module was not made for this vocabulary's size and special tokens.")
    if getattr(module, "language_count", 1) != 1 + len(data.more_targets) or (
        ("source_vector" in module.reads) != bool(base.source_model)
    ):
        raise MmcapError(
            "a module with several languages or a source model needs the `dataset` of a loaded "
            "model that has the same."
        )
    if not module.reads & {"source", "source_vector"}:
        data = replace(data, source=None)
    elif data.source is None:
        raise MmcapError("this module reads source sentences. Open the data set with `source`.")
    if isinstance(vocabulary, PublishedVocabulary):
        data = base.data
    elif isinstance(vocabulary, Subwords):
        size = data.subwords or len(vocabulary)
        data = replace(data, subwords=size, lowercase=vocabulary.lowercase)
    else:
        rare_words = "drop" if vocabulary.drop_unknown else "unk"
        data = replace(data, subwords=None, rare_words=rare_words)  # type: ignore[arg-type]
        if tokenizer.name != tokenizer_for(data.tokenizer, str(data.target)).name:
            data = replace(data, tokenizer=tokenizer.name)  # type: ignore[arg-type]
    model = ModelConfig()
    with suppress(MmcapError):
        model = config_of(module)
    return replace(base, data=data, model=model)


def of_own_loop(
    module: Captioner, vocabulary: Vocabulary, dataset: Dataset
) -> "tuple[Config, RunMetadata, Hashes, Model | None]":
    """The config, metadata, training images and source model of a user's own training."""
    parent = dataset.model if isinstance(dataset, ModelDataset) else None
    config = _own_config(module, vocabulary, dataset, parent.config if parent else Config())
    split, source = dataset.store.split("train"), parent.source if parent else None
    task = resolve_task(config, split, dataset.lang, reads=module.reads)
    parts = [TaskData(task, task.captioned(split))]
    width = source.module.hidden if source else 0
    metadata = metadata_for(
        config, module.reads, [dataset.store], parts, vocabulary, dataset.scalings, width
    )
    images = images_of(parts)
    if parent is not None:
        earlier = [x for x in parent.metadata.sets if x.fingerprint != dataset.store.fingerprint]
        tasks = sorted({*metadata.tasks, *parent.metadata.tasks}, key=str)
        metadata = replace(metadata, more_data=earlier, tasks=tasks, base=parent.metadata.base)
        images = np.union1d(images, parent.training_images)
    return with_length_limit(config, vocabulary, parts), metadata, images, source
