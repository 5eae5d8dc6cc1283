"""A model's task on a split, and the split's inputs as the model needs them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmcap.config.keys import Config
from mmcap.data import Dataset, Vocabulary
from mmcap.data.batches import (
    FEATURES,
    MODALITIES,
    OBJECT_DETAILS,
    Examples,
    SourceSentences,
    SplitInputs,
    Task,
)
from mmcap.data.captions import language_code
from mmcap.data.containers import open_npy
from mmcap.data.rows import offsets_of
from mmcap.data.statistics import look_unrelated, profile
from mmcap.data.store import Recipe, Split, Store, without_image_vectors
from mmcap.distributed import hosts
from mmcap.inference.forced import last_states
from mmcap.io import storage, urls
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import PathLike
from mmcap.io.writing import staged
from mmcap.models.base import declared_inputs
from mmcap.runs.metadata import TrainedTask

if TYPE_CHECKING:
    from mmcap.inference.model import Model

_QUICK_TO_VERIFY = 1 << 30  # bytes
_SCALE_RATIO = 2


def open_data(model: "Model", path: PathLike | None = None) -> Store:
    """The data set at `path`, or else the first that the model was trained on."""
    known = model.metadata.data
    if path is not None:
        data = Store(path)
    elif not known.path:
        raise MmcapError(f"{Path(model.name).name} comes without its data set. Pass --data.")
    else:
        own = storage.fetched(known.path)
        if not own.is_dir() or (data := Store(own)).fingerprint != known.fingerprint:
            moved = f"{known.path}, where {model.name} was trained, has moved or changed."
            raise MmcapError(urls.named(f"{moved} Pass --data."))
    data.verify(_QUICK_TO_VERIFY)
    return data


def _has_sources(config: Config, split: Split) -> bool:
    """Whether the split has sentences to translate, and not only independent descriptions."""
    counts = [len(text.get(config.data.source or "", ())) for text in split.texts]
    if config.data.pairing != "translations":
        return any(counts)
    single, several = counts.count(1), sum(count > 1 for count in counts)
    if single and several:
        reading = "translations" if single > several else "independent descriptions, and not read"
        warn(
            f"in the {split.name} split, {single:,} images have one {config.data.source} sentence "
            f"and {several:,} have several. Under data.pairing=translations, the majority decides: "
            f"all are taken as {reading}."
        )
    return single > several


def resolve_task(
    config: Config,
    split: Split | None,
    lang: str | None = None,
    without: str | None = None,
    reads: frozenset[str] | None = None,
) -> Task:
    """If the model reads both features and words, the task leaves out what the split lacks.

    A sentence in the language to write is never read, since it would be a reference. What the
    model `reads` follows from the config, unless it is given.
    """
    lang = language_code(lang) if lang else config.language
    if lang not in config.targets:
        raise MmcapError(f"this model writes {some(config.targets, 20)}, and not {lang!r}.")
    task = Task(lang, declared_inputs(config) if reads is None else reads, config.data.source)
    if without is not None and without not in MODALITIES:
        raise unknown("--without", without, MODALITIES)
    if without is not None and not task.has_both:
        raise MmcapError("--without needs a model that reads both source words and features.")
    if lang == task.source:
        if without == "image":
            raise MmcapError(
                f"this model writes {lang} from the image only. Choose another --lang."
            )
        return task.without("source")
    if without is not None:
        return task.without(without)
    if task.has_both and split is not None:
        if not split.arrays:
            return task.without("image")
        if not _has_sources(config, split):
            return task.without("source")
    return task


def tasks_for(
    model: "Model", split: Split | None, lang: str | None = None, without: str | None = None
) -> list[Task]:
    """Each member's task. Those of an ensemble write one language, but can read other inputs."""
    tasks = []
    for member in model.members:
        tasks.append(task := resolve_task(member.config, split, lang, without, member.module.reads))
        if member.metadata.tasks and TrainedTask.of(task) not in member.metadata.tasks:
            warn(f"{member.name} was never trained to write {task}. Expect poor captions.")
        lang = task.lang
    return tasks


def reads(model: "Model", task: Task, modality: str) -> bool:
    """Whether the "image" or the "source" reaches the model, if only through a source model."""
    if modality == "source":
        return task.source is not None
    if task.source and model.source and FEATURES & model.source.module.reads:
        return True
    return task.sees


def feature_widths(inputs: frozenset[str], arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The widths of the features that a model reads. Objects can stand in for the image."""
    objects = arrays.get("object_features")
    found = {"image": arrays.get("image", objects), "objects": objects}
    widths = {}
    for name in sorted(inputs & found.keys()):
        if (array := found[name]) is None:
            raise MmcapError(
                f"this model reads the {name}, and the data set has no such features. "
                f"Prepare it with --{'features' if name == 'image' else name}."
            )
        widths[name] = array.shape[1]
    for name in sorted(inputs & OBJECT_DETAILS):
        if name not in arrays:
            raise MmcapError(
                f"this model reads the objects' {name.removeprefix('object_')}, and these objects "
                "have none. Take them from `mmcap extract`, or from a file that has them."
            )
        widths[name] = 4 if name == "object_boxes" else 1
    return widths


def _compare_statistics(model: "Model", split: Split, inputs: frozenset[str]) -> None:
    for name, known in model.metadata.profiles.items():
        if name not in inputs:
            continue
        given, these = profile(split, name), f"the {name} features of {split.data.path}"
        if not given.rows:
            continue
        if not known.size / _SCALE_RATIO <= given.size <= known.size * _SCALE_RATIO:
            warn(
                f"{these} have a root mean square of {given.size:.3g}, and {model.name} was "
                f"trained on {known.size:.3g}. Were they scaled differently? Expect poor captions."
            )
        elif look_unrelated(known, given):
            warn(
                f"{these} do not resemble those that {model.name} was trained on. Are they from "
                "another extractor? Expect unrelated captions."
            )


def check_features(model: "Model", split: Split, inputs: frozenset[str]) -> None:
    """Refuse another width or named extractor. Warn if the numbers look different."""
    known, origin, widths = model.metadata, split.data.origin, feature_widths(inputs, split.arrays)
    for name, width in widths.items():
        if width != known.widths[name]:
            raise MmcapError(
                f"{model.name} was trained on {name} features of width {known.widths[name]}, and "
                f"these have width {width}. Use features from the same extractor."
            )
    had_images = all("image" in one.arrays for one in known.sets)
    if "image" in inputs and "image" not in split.arrays and had_images:
        warn(
            f"{model.name} was trained on image vectors, and {split.data.path} has only objects, "
            "whose mean stands in. Expect worse captions, or prepare it with --features."
        )
    if "image" in inputs and known.image_is_mean and "object_features" not in split.arrays:
        warn(
            f"{model.name} was trained on the mean of each image's objects, but gets image vectors "
            f"from {split.data.path}. Unless those are such means, expect poor captions."
        )
    ours, theirs = known.extractor, origin.extractor
    if known.recipe and (recipe := origin.recipe or Recipe.named(theirs)):
        differ = not known.recipe.matches(recipe, "objects" in inputs)
    else:
        differ = bool(ours and theirs and ours.casefold() != theirs.casefold())
    if widths and differ:
        otherwise = " with other weights or sizes" if ours == theirs else ""
        raise MmcapError(
            f"{model.name} was trained on features from {ours}, and those of {split.data.path} "
            f"are from {theirs}{otherwise}. Use features from the same extractor."
        )
    if split.data.fingerprint != known.data.fingerprint and not (known.recipe and origin.recipe):
        _compare_statistics(model, split, inputs)


def _save(path: Path, vectors: np.ndarray) -> None:
    with staged(path) as new, new.open("wb") as file:
        np.save(file, vectors)


def _source_vectors(source: "Model", split: Split, cache: Path | None) -> np.ndarray:
    sentences = split.captions(source.config.language)
    if cache is not None:
        with suppress(MmcapError):  # absent or damaged
            shape = (sum(map(len, sentences)), source.module.hidden)
            if (vectors := open_npy(cache)).shape == shape:
                return vectors
    inputs = inputs_for(source, split, *tasks_for(source, None))
    vectors = last_states(source, inputs, Examples.encode(sentences, source.vocabulary))
    if cache is not None:
        hosts.on_lead(_save, cache, vectors)
    return vectors


def inputs_for(
    model: "Model", split: Split, task: Task, *, cache: Path | None = None
) -> SplitInputs:
    """One member's inputs. The source vectors of its first data set are kept in `cache`."""
    config, metadata, sources = model.config, model.metadata, None
    if metadata.image_is_mean and "object_features" in split.arrays:
        split = without_image_vectors(split)
    check_features(model, split, task.inputs)
    if task.source and model.source:
        file = None
        if cache is not None and split.data.fingerprint == metadata.data.fingerprint:
            file = cache / f"source-vectors-{split.name}.npy"
        offsets = offsets_of([len(texts) for texts in split.captions(task.source)])
        sources = SourceSentences(_source_vectors(model.source, split, file), offsets)
    elif task.source:
        sources = SourceSentences.encode(split.captions(task.source), model.vocabulary)
    given = {"scalings": metadata.scalings, "language": config.targets.index(task.lang)}
    return SplitInputs.of(split, task, config.data, config.seed, sources=sources, **given)


def member_inputs(model: "Model", split: Split, tasks: list[Task]) -> list[SplitInputs]:
    return [inputs_for(one, split, task) for one, task in zip(model.members, tasks, strict=True)]


class ModelDataset(Dataset):
    """It takes the features' scaling, the choice of objects and any source model from a model."""

    def __init__(
        self, model: "Model", path: PathLike | None, lang: str | None, without: str | None
    ) -> None:
        self.model, self.lang, self._without = model, lang, without
        self.store, self._feeds = open_data(model, path), {}
        self.config, self.scalings = model.config.data, model.metadata.scalings
        if without is not None:
            self.config = replace(self.config, drop_source=0.0, drop_image=0.0)

    def _task(self, split: Split) -> Task:
        model = self.model
        return resolve_task(model.config, split, self.lang, self._without, model.module.reads)

    def _inputs(self, split: Split, task: Task, vocabulary: Vocabulary | None) -> SplitInputs:
        if vocabulary is not None and vocabulary.tokens != self.model.vocabulary.tokens:
            raise MmcapError("this is not the vocabulary of the model. Pass `model.vocabulary`.")
        return inputs_for(self.model, split, task)
