"""Making a run's folder."""

from collections.abc import Sequence
from pathlib import Path

from mmcap.base.console import muted, warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import staged
from mmcap.config.keys import Config
from mmcap.data.profile import feature_scale, profile
from mmcap.data.store import Dataset
from mmcap.data.task import FEATURES
from mmcap.data.vocabularies import learn_vocabulary
from mmcap.inference.inputs import inputs_for
from mmcap.models.registry import declared_inputs
from mmcap.runs.feature_checks import check_features, feature_widths
from mmcap.runs.run import SOURCE, Run, RunMetadata, TrainedOn, create_run
from mmcap.runs.tasks import resolve_task
from mmcap.text.vocabulary import Vocabulary
from mmcap.training.inherit import start_from
from mmcap.training.schedule import is_finished
from mmcap.training.task_data import (
    TaskData,
    tasks_of,
    training_data,
    validation_data,
    warn_of_leaks,
)


def _vocabulary(config: Config, parts: Sequence[TaskData], parent: Run | None) -> Vocabulary:
    """A parent's words are kept, and so are its subwords if the same number are asked for."""
    data = config.data
    known: Sequence[str] = ()
    if parent is not None:
        old = parent.config.data
        if data.subwords and (old.subwords, old.lowercase) == (data.subwords, data.lowercase):
            return parent.vocabulary
        if not old.subwords:
            known = parent.vocabulary.words
    sentences = [text for part in parts for text in part.task.sentences(part.split)]
    return learn_vocabulary(data, sentences, known)


def _metadata(
    config: Config,
    sets: Sequence[Dataset],
    parts: Sequence[TaskData],
    source: Run | None,
    parent: Run | None,
) -> RunMetadata:
    inputs = declared_inputs(config)
    split = next((x.split for x in parts if x.task.inputs & FEATURES), parts[0].split)
    features = feature_widths(inputs, split.arrays)
    profiles = {name: profile(split, name) for name in ("image", "objects") if name in features}
    if any(known.size == 0 for known in profiles.values()):
        warn(f"the features of {split.data.path} are all zero, so every image will get one caption")
    scale = feature_scale(split) if config.data.normalize and features else 1.0
    if parent is not None and (shared := inputs & FEATURES & parent.widths.keys()):
        check_features(parent, split, shared)
        scale = parent.metadata.scale
    others = {
        "source": 1,
        "source_vector": source.config.model.hidden if source else 0,
        "language": len(config.targets),
    }
    widths = features | {name: others[name] for name in sorted(inputs - FEATURES)}
    first, *more = (
        TrainedOn(str(x.path), x.fingerprint, x.summary, x.origin.extractor, x.origin.recipe)
        for x in sets
    )
    return RunMetadata(first, widths, scale, profiles, more, tasks_of(config, parts))


def _create(
    folder: Path, config: Config, sets: Sequence[Dataset], source: Run | None, parent: Run | None
) -> Run:
    with muted():
        parts, validation = training_data(config, sets), validation_data(config, sets)
    metadata = _metadata(config, sets, parts, source, parent)
    validation.split.captions(config.language)
    if "source" in metadata.widths and not any(part.task.source for part in parts):
        raise MmcapError(
            f"no training caption has a source sentence in {config.data.source}. Add a data set "
            "of translations, or set model.words=false."
        )
    run = create_run(folder, config, _vocabulary(config, parts, parent), metadata)
    if source is None:
        for part in (validation, *parts[1:]):
            inputs_for(run, part.split, part.task)  # refuses features that do not fit
    if parent is not None:
        start_from(run, parent)
    return run


def _check_source(source: Run, config: Config, data: Dataset) -> None:
    if source.config.language != config.data.source or source.config.data.source:
        raise MmcapError(
            f"{source.path} cannot be the source model: that must write {config.data.source!r} "
            "(data.source) and have no source model of its own."
        )
    if not is_finished(source.config.train, source.history()):
        raise MmcapError(f"{source.path} is not finished. Train it to the end first.")
    inputs_for(source, data.split("val"), resolve_task(source.config, None))


def create(
    out: Path,
    config: Config,
    sets: Sequence[Dataset],
    source: Config | Run | None = None,
    parent: Run | None = None,
) -> Run:
    """Make the folder, with its source model inside: a finished one, or one yet to train."""
    if config.train.self_critical and parent is None:
        raise MmcapError("self-critical training improves a trained model. Name one with --init.")
    warn_of_leaks(sets)
    with staged(out) as folder:
        if isinstance(source, Run):
            _check_source(source, config, sets[0])
            source.copy_to(folder / SOURCE)
        elif source is not None:
            source = _create(folder / SOURCE, source, sets, None, None)
        _create(folder, config, sets, source, parent)
    return Run(out)
