"""A split's inputs as a run's model needs them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from mmcap.base import hosts
from mmcap.base.errors import MmcapError
from mmcap.base.writing import staged
from mmcap.data.batches import Examples, SourceSentences, SplitInputs
from mmcap.data.containers import open_npy
from mmcap.data.loose import without_image_vectors
from mmcap.data.ragged import offsets_of
from mmcap.data.store import Split
from mmcap.data.task import Task
from mmcap.inference.forced import last_states
from mmcap.runs.feature_checks import check_features
from mmcap.runs.run import Run
from mmcap.runs.tasks import resolve_task


def _save(path: Path, vectors: np.ndarray) -> None:
    with staged(path) as new, new.open("wb") as file:
        np.save(file, vectors)


def _source_vectors(source: Run, split: Split, cache: Path | None) -> np.ndarray:
    sentences = split.captions(source.config.language)
    if cache is not None:
        with suppress(MmcapError):  # absent or damaged
            shape = (sum(map(len, sentences)), source.config.model.hidden)
            if (vectors := open_npy(cache)).shape == shape:
                return vectors
    examples = Examples.encode(sentences, source.vocabulary)
    inputs = inputs_for(source, split, resolve_task(source.config, None))
    vectors = last_states(source.best(), inputs, examples)
    if cache is not None:
        hosts.on_lead(_save, cache, vectors)
    return vectors


def _sources(run: Run, split: Split, lang: str, cached: bool) -> SourceSentences:
    sentences = split.captions(lang)
    if run.source is None:
        return SourceSentences.encode(sentences, run.vocabulary)
    offsets = offsets_of([len(texts) for texts in sentences])
    cache = run.path / "cache" / f"source-vectors-{split.name}.npy"
    cached = cached and split.data.fingerprint == run.fingerprint
    return SourceSentences(_source_vectors(run.source, split, cache if cached else None), offsets)


def inputs_for(run: Run, split: Split, task: Task, *, cached: bool = False) -> SplitInputs:
    """With `cached`, the source vectors of the run's first data set are kept in the run."""
    if run.metadata.image_is_mean and "object_features" in split.arrays:
        split = without_image_vectors(split)
    check_features(run, split, task.inputs)
    return SplitInputs.of(
        split,
        task,
        run.config.data,
        run.config.seed,
        sources=_sources(run, split, task.source, cached) if task.source else None,
        scale=run.metadata.scale,
        language=run.config.targets.index(task.lang),
    )
