"""Making a run's folder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmcap.base import urls
from mmcap.base.console import muted, note, warn
from mmcap.base.errors import MmcapError
from mmcap.base.writing import NOTHING, staged
from mmcap.config.keys import Config
from mmcap.data.profile import feature_scale, profile
from mmcap.data.store import Store
from mmcap.data.task import FEATURES
from mmcap.data.vocabularies import learn_vocabulary, tokenizer_of
from mmcap.inference.inputs import inputs_for
from mmcap.models.registry import declared_inputs
from mmcap.runs import training_images
from mmcap.runs.feature_checks import check_features, feature_widths
from mmcap.runs.metadata import RunMetadata, TrainedOn
from mmcap.runs.run import SOURCE, Checkpoint, Run, create_run
from mmcap.runs.tasks import resolve_task
from mmcap.text.tokenizer import PTB, Tokenizer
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

_TOLERATED_SHARE_TOO_LONG = 0.05


def _tokenizer(config: Config, parent: Run | None) -> Tokenizer:
    """A parent's words are kept, so its tokeniser is too, unless the config or a script differs."""
    own = tokenizer_of(config.data, "source" in declared_inputs(config))
    if parent is None or config.data.tokenizer or own.name == "char":
        return own
    if parent.config.data.tokenizer or parent.config.targets == config.targets:
        return parent.metadata.tokenizer or PTB
    return own


def _vocabulary(
    config: Config, tokenizer: Tokenizer, parts: Sequence[TaskData], parent: Run | None
) -> Vocabulary:
    """A parent's words are kept, and so are its subwords if the same number are asked for."""
    data = config.data
    known: Sequence[str] = ()
    if parent is not None:
        old = parent.config.data
        if data.subwords and (old.subwords, old.lowercase) == (data.subwords, data.lowercase):
            return parent.vocabulary
        if not old.subwords:
            known = parent.vocabulary.words
    sentences: dict[str, list[str]] = {}
    for part in parts:
        for lang, texts in part.task.sentences(part.split).items():
            sentences.setdefault(lang, []).extend(texts)
    return learn_vocabulary(data, tokenizer, sentences, known)


def _warn_of_long_captions(run: Run, validation: TaskData) -> None:
    limit = run.config.decode.max_length
    lengths = [len(run.vocabulary.encode(text)) for own in validation.captions for text in own]
    if (share := np.mean(np.array(lengths) > limit)) > _TOLERATED_SHARE_TOO_LONG:
        warn(
            f"{share:.0%} of the validation captions have more than decode.max_length={limit} "
            f"tokens, and the longest has {max(lengths):,}. The model's captions will be cut off. "
            "Set decode.max_length higher, or pass --max-length when you decode."
        )


def _check_self_critical(config: Config, parent: Run | None) -> None:
    if parent is None:
        raise MmcapError("self-critical training improves a trained model. Name one with --init.")
    if config.train.label_smoothing:
        raise MmcapError(
            "label smoothing corrupts the gradient of self-critical training. "
            "Set train.label_smoothing=0."
        )
    if config.train.scheduled_sampling:
        raise MmcapError(
            "self-critical training reads the model's own tokens already. "
            "Set train.scheduled_sampling=0."
        )
    if config.train.halve_below is not None:
        raise MmcapError(
            "train.halve_below follows the training loss, which does not fall in self-critical "
            "training. Set train.halve_below=null."
        )


def _metadata(
    config: Config,
    sets: Sequence[Store],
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
    scale = 1.0
    if config.data.normalize and features:
        scale = feature_scale(split, config.data.feature_length)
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
        TrainedOn(urls.named(x.path), x.fingerprint, x.summary, x.origin.extractor, x.origin.recipe)
        for x in sets
    )
    tasks, init = tasks_of(config, parts), urls.named(parent.path.resolve()) if parent else None
    return RunMetadata(
        first, widths, scale, profiles, more, tasks, _tokenizer(config, parent), init=init
    )


def _create(
    folder: Path, config: Config, sets: Sequence[Store], source: Run | None, parent: Run | None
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
    vocabulary = _vocabulary(config, metadata.tokenizer or PTB, parts, parent)
    run = create_run(folder, config, vocabulary, metadata)
    hashes = [training_images.hashes_of(part.split.ids) for part in parts]
    training_images.save(
        folder, np.concatenate([*hashes, parent.training_images] if parent else hashes)
    )
    _warn_of_long_captions(run, validation)
    if source is None:
        for part in (validation, *parts[1:]):
            inputs_for(run, part.split, part.task)  # refuses features that do not fit
    return run


def _check_source(source: Run, config: Config, data: Store) -> None:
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
    sets: Sequence[Store],
    source: Config | Run | None = None,
    parent: Run | None = None,
    checkpoint: Checkpoint = "best",
) -> Run:
    """Make the folder, with its source model inside: a finished one, or one yet to train."""
    if getattr(config.model, "remembered", None):
        raise MmcapError(
            "training stores no captions. Set model.remembered=0, and run `mmcap remember` after."
        )
    if parent is not None and getattr(parent.config.model, "remembered", None):
        note(
            f"the captions that {parent.path} remembers are left out. `mmcap remember` adds yours."
        )
    if config.train.self_critical:
        _check_self_critical(config, parent)
    if parent is not None:
        for split in (
            split for data in sets for split in data.all_splits() if split.name != "train"
        ):
            parent.warn_if_trained_on(split)
    warn_of_leaks(sets)
    with staged(out, replacing=NOTHING) as folder:
        if isinstance(source, Run):
            _check_source(source, config, sets[0])
            source.copy_to(folder / SOURCE)
        elif source is not None:
            source = _create(folder / SOURCE, source, sets, None, None)
        run = _create(folder, config, sets, source, parent)
        if parent is not None:
            start_from(run, parent.load(checkpoint))
    return Run(out)
