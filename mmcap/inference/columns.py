"""A split's input columns for a run's model."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from mmcap.base import hosts
from mmcap.base.errors import MmcapError
from mmcap.base.files import staged
from mmcap.config.keys import DataConfig
from mmcap.data.batches import Columns, Examples, Sources
from mmcap.data.containers import open_npy
from mmcap.data.objects import select_objects
from mmcap.data.ragged import offsets_of
from mmcap.data.store import Split
from mmcap.inference.forced import last_states
from mmcap.runs.feature_checks import check_features
from mmcap.runs.run import Run
from mmcap.runs.tasks import Task, task_for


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
    vectors = last_states(source.best(), columns_for(source, split), examples)
    if cache is not None:
        hosts.on_lead(_save, cache, vectors)
    return vectors


def _sources(run: Run, split: Split, lang: str, cached: bool) -> Sources:
    sentences = split.captions(lang)
    offsets = offsets_of([len(texts) for texts in sentences])
    if run.source is None:
        return Sources(Examples.encode(sentences, run.vocabulary).tokens, offsets)
    cache = run.path / "cache" / f"source-vectors-{split.name}.npy"
    cached = cached and split.data.fingerprint == run.fingerprint
    return Sources(_source_vectors(run.source, split, cache if cached else None), offsets)


def columns_for(
    run: Run,
    split: Split,
    task: Task | None = None,
    data: DataConfig | None = None,
    *,
    cached: bool = False,
) -> Columns:
    """With `cached`, the source vectors of the run's first data set are kept in the run."""
    task = task or task_for(run.config, split)
    check_features(run, split, task.inputs)
    objects = None
    if "objects" in task.inputs or ("image" in task.inputs and "image" not in split.arrays):
        objects = select_objects(split.arrays, split.rows, data or run.config.data, run.config.seed)
    sources = _sources(run, split, task.source, cached) if task.source else None
    scale, language = run.marker.scale, run.config.targets.index(task.lang)
    return Columns(task.inputs, split.arrays, split.rows, objects, sources, scale, language)
