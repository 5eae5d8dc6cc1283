"""A split's input columns for a run's model, with the shuffled controls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmcap import hosts
from mmcap.config import DataConfig
from mmcap.data.batches import Columns, Examples, Sources
from mmcap.data.containers import open_npy
from mmcap.data.objects import select_objects
from mmcap.data.ragged import offsets_of
from mmcap.data.store import Split
from mmcap.errors import MmcapError, unknown
from mmcap.evaluation.forced import last_states
from mmcap.evaluation.guards import check_features
from mmcap.files import staged
from mmcap.runs.run import Run

CONTROLS = ("image", "source")


def reads(run: Run, control: str) -> bool:
    """Whether the image, or the source sentence, reaches the run's model by any way."""
    if control == "source":
        return run.source is not None
    return "image" in run.widths or (run.source is not None and reads(run.source, control))


def derangement(count: int, seed: int) -> np.ndarray:
    """A seeded permutation that moves everything: one cycle through a random order."""
    if count < 2:
        raise MmcapError("--shuffle needs a split of at least two images.")
    order = np.random.default_rng(seed).permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def with_sources(run: Run, split: Split, sentences: Sequence[Sequence[str]]) -> Split:
    """The split with other source sentences."""
    if run.source is None:
        raise MmcapError(f"{run.path} reads no source sentence. Use a transfer model.")
    lang = run.source.config.language
    texts = [text | {lang: list(new)} for text, new in zip(split.texts, sentences, strict=True)]
    return replace(split, texts=texts)


def shuffled(run: Run, split: Split, control: str, seed: int) -> Split:
    """The split with every image given another's features, or another's source sentences."""
    if control not in CONTROLS:
        raise unknown("--shuffle", control, CONTROLS)
    if not reads(run, control):
        raise MmcapError(f"{run.path} does not read the {control}. Leave out --shuffle {control}.")
    moved = derangement(len(split), seed)
    if control == "image":
        return replace(split, rows=split.rows[moved])
    assert run.source is not None
    sentences = split.captions(run.source.config.language)
    return with_sources(run, split, [sentences[image] for image in moved])


def _save(path: Path, vectors: np.ndarray) -> None:
    with staged(path) as new, new.open("wb") as file:
        np.save(file, vectors)


def _sources(source: Run, split: Split, cache: Path | None) -> Sources:
    sentences = split.captions(source.config.language)
    offsets = offsets_of([len(texts) for texts in sentences])
    if cache is not None:
        with suppress(MmcapError):  # absent or damaged
            if (vectors := open_npy(cache)).shape == (offsets[-1], source.config.model.hidden):
                return Sources(vectors, offsets)
    examples = Examples.encode(sentences, source.vocabulary)
    vectors = last_states(source.best(), columns_for(source, split), examples)
    if cache is not None:
        hosts.on_lead(_save, cache, vectors)
    return Sources(vectors, offsets)


def columns_for(
    run: Run, split: Split, data: DataConfig | None = None, *, cached: bool = False
) -> Columns:
    """With `cached`, which is for the run's own data set, source vectors are kept in the run."""
    inputs = frozenset(run.widths)
    check_features(run, split)
    objects = sources = None
    if "objects" in inputs or ("image" in inputs and "image" not in split.arrays):
        objects = select_objects(split.arrays, split.rows, data or run.config.data, run.config.seed)
    if run.source is not None:
        cache = run.path / "cache" / f"source-vectors-{split.name}.npy" if cached else None
        sources = _sources(run.source, split, cache)
    return Columns(inputs, split.arrays, split.rows, objects, sources, run.marker.scale)
