"""Making a run's folder."""

from collections.abc import Sequence
from pathlib import Path

from mmcap.base.console import muted, warn
from mmcap.base.errors import MmcapError
from mmcap.base.files import staged
from mmcap.config.keys import Config
from mmcap.data.batches import FEATURES
from mmcap.data.profile import feature_scale, profile
from mmcap.data.store import Dataset
from mmcap.inference.columns import columns_for
from mmcap.models import declared_inputs
from mmcap.runs.feature_checks import check_features, feature_widths
from mmcap.runs.run import SOURCE, Marker, Run, TrainedOn, create_run
from mmcap.text.subwords import Subwords
from mmcap.text.vocabulary import Vocabulary
from mmcap.training.inherit import start_from
from mmcap.training.lessons import (
    Lesson,
    held_out,
    lessons_of,
    sentences_of,
    tasks_of,
    warn_of_leaks,
)
from mmcap.training.schedule import is_finished


def _vocabulary(config: Config, lessons: Sequence[Lesson], parent: Run | None) -> Vocabulary:
    """A parent's words are kept, and so are its subwords if the same number are asked for."""
    data, captions = config.data, list(sentences_of(lessons))
    old = parent.config.data if parent else None
    if data.subwords:
        if parent and old and (old.subwords, old.lowercase) == (data.subwords, data.lowercase):
            return parent.vocabulary
        return Subwords.learn(captions, data.subwords, data.lowercase)
    known = parent.vocabulary.words if parent and old and not old.subwords else ()
    vocabulary = Vocabulary.build(captions, data.min_count, data.rare_words == "drop", known)
    if not vocabulary.words:
        raise MmcapError(f"no training word occurs {data.min_count} times. Lower data.min_count.")
    return vocabulary


def _marker(
    config: Config,
    sets: Sequence[Dataset],
    lessons: Sequence[Lesson],
    source: Run | None,
    parent: Run | None,
) -> Marker:
    inputs = declared_inputs(config)
    split = next((x.split for x in lessons if x.task.inputs & FEATURES), lessons[0].split)
    features = feature_widths(inputs, split.arrays)
    profiles = {name: profile(split, name) for name in ("image", "objects") if name in features}
    if any(known.size == 0 for known in profiles.values()):
        warn(f"the features of {split.data.path} are all zero, so every image will get one caption")
    scale = feature_scale(split) if config.data.normalize and features else 1.0
    if parent is not None and (shared := inputs & FEATURES & parent.widths.keys()):
        check_features(parent, split, shared)
        scale = parent.marker.scale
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
    return Marker(first, widths, scale, profiles, more, tasks_of(config, lessons))


def _create(
    folder: Path, config: Config, sets: Sequence[Dataset], source: Run | None, parent: Run | None
) -> Run:
    with muted():
        lessons, exam = lessons_of(config, sets), held_out(config, sets)
    marker = _marker(config, sets, lessons, source, parent)
    exam.split.captions(config.language)
    if "source" in marker.widths and not any(lesson.task.source for lesson in lessons):
        raise MmcapError(
            f"no training caption has a source sentence in {config.data.source}. Add a data set "
            "of translations, or set model.words=false."
        )
    run = create_run(folder, config, _vocabulary(config, lessons, parent), marker)
    for lesson in (exam, *lessons[1:]) if source is None else ():
        columns_for(run, lesson.split, lesson.task)  # refuses what these features cannot serve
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
    columns_for(source, data.split("val"))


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
