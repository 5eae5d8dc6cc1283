"""Making a run's folder, with random weights or with those of another model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mmcap.config.keys import Config
from mmcap.data.batches import FEATURES
from mmcap.data.dataset import learn_vocabulary, tokenizer_of
from mmcap.data.scaling import Scaling, centring, fit_scaling
from mmcap.data.store import Store
from mmcap.distributed import hosts
from mmcap.inference.evaluation import warn_if_trained_on
from mmcap.inference.inputs import check_features, feature_widths, inputs_for, tasks_for
from mmcap.inference.model import Model
from mmcap.inference.pretrained import Base, extracts_features, is_pretrained, new_base
from mmcap.inference.record import (
    TaskData,
    images_of,
    metadata_for,
    with_features,
    with_length_limit,
)
from mmcap.io import urls
from mmcap.io.console import muted, note, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.writing import NOTHING, staged
from mmcap.models.base import Params, declared_inputs
from mmcap.models.registry import named_axes
from mmcap.runs.metadata import Progress
from mmcap.runs.run import SOURCE, Run, create_run, write_settings
from mmcap.text.tokenizer import Tokenizer
from mmcap.text.vocabulary import Vocabulary
from mmcap.training.keeping import rehearsal_data, write_rehearsal
from mmcap.training.step import initial_state, is_frozen
from mmcap.training.task_data import check_leaks, training_data, validation_data

_TOLERATED_SHARE_TOO_LONG = 0.05


def _tokenizer(config: Config, parent: Model | None) -> Tokenizer:
    """A parent's words are kept, so its tokeniser is too, unless the config or a script differs."""
    own = tokenizer_of(config.data, "source" in declared_inputs(config))
    if parent is None or config.data.tokenizer or own.name == "char":
        return own
    if parent.config.data.tokenizer or parent.config.targets == config.targets:
        return parent.metadata.tokenizer
    return own


def _vocabulary(
    config: Config, tokenizer: Tokenizer, parts: Sequence[TaskData], parent: Model | None
) -> Vocabulary:
    """A parent's words are kept, and so are its subwords if the same number are asked for."""
    data, known = config.data, None
    if parent is not None:
        old = parent.config.data
        if data.subwords and (old.subwords, old.lowercase) == (data.subwords, data.lowercase):
            return parent.vocabulary
        if not old.subwords:
            known = parent.vocabulary
    sentences: dict[str, list[str]] = {}
    for part in parts:
        for lang, texts in part.task.sentences(part.split).items():
            sentences.setdefault(lang, []).extend(texts)
    return learn_vocabulary(data, tokenizer, sentences, known)


def _base(config: Config, parts: Sequence[TaskData], parent: Model | None) -> Base:
    base = new_base(config, with_features(parts).data.origin.recipe)
    if parent and parent.base and parent.base.record.digest != base.record.digest:
        raise MmcapError(
            f"cannot start from {parent.name}, whose adapters are for {parent.base.record.name} "
            f"and not for {base.record.name}."
        )
    for part in parts:
        for lang, texts in part.task.sentences(part.split).items():
            base.vocabulary.check_letters(texts, lang, is_written=lang == part.task.lang)
    return base


def _warn_of_long_captions(model: Model, validation: TaskData) -> None:
    limit = model.options.max_length
    lengths = [len(model.vocabulary.encode(text)) for own in validation.captions for text in own]
    if (share := np.mean(np.array(lengths) > limit)) > _TOLERATED_SHARE_TOO_LONG:
        warn(
            f"{share:.0%} of the validation captions have more than decode.max_length={limit} "
            f"tokens, and the longest has {max(lengths):,}. The model's captions will be cut off. "
            "Set decode.max_length higher, or pass --max-length when you decode."
        )


def _check_self_critical(config: Config, parent: Model | None) -> None:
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


def _scalings(
    config: Config, parts: Sequence[TaskData], parent: Model | None
) -> dict[str, Scaling]:
    """Inherited weights need the features as their own model had them."""
    inputs, split = declared_inputs(config), with_features(parts)
    names = sorted(feature_widths(inputs, split.arrays).keys() & FEATURES)
    inherited: dict[str, Scaling] = {}
    if parent is not None and (shared := inputs & FEATURES & parent.module.reads):
        check_features(parent, split, shared)
        inherited = {name: parent.metadata.scalings.get(name, Scaling()) for name in shared}
    if extracts_features(config):
        return {}
    if parent is not None and "source_vector" in inputs & parent.module.reads:
        inherited["source_vector"] = parent.metadata.scalings.get("source_vector", Scaling())
    own = (name for name in names if name not in inherited)
    return inherited | {name: fit_scaling(split, name, config.data) for name in own}


def centre_source_vectors(run: Run, sets: Sequence[Store]) -> None:
    """Record their scaling, which is known only when the run's source model is finished."""
    if run.config.data.normalize is not True or "source_vector" in run.metadata.scalings:
        return
    with muted():
        part = training_data(run.config, sets)[0]
    model = Model.of_run(run, None)
    inputs = inputs_for(model, part.split, part.task, cache=run.path / "cache")
    vectors = inputs.stored["source_vector"]
    scalings = {"source_vector": centring(np.asarray(vectors.array), vectors.rows, run.config.data)}
    run.metadata = replace(run.metadata, scalings=run.metadata.scalings | scalings)
    hosts.on_lead(write_settings, run.path, run.config, run.metadata)


def _check_freeze(model: Model) -> None:
    names, patterns = list(flatten_dict(model.weights, sep="/")), model.config.train.freeze
    if is_pretrained(model.config) and "adapters" not in model.weights:
        raise MmcapError("this model has no adapters to train. Raise model.lora_rank.")
    for pattern in patterns:
        if not any(is_frozen(name, [pattern]) for name in names):
            raise unknown("parameter in train.freeze", pattern, names)
    if all(is_frozen(name, patterns) for name in names):
        raise MmcapError("train.freeze matches every parameter, so nothing would be trained.")


def _axis_labels(model: Model) -> dict[str, Sequence[str]]:
    return {"tokens": model.vocabulary.tokens, "languages": model.config.targets}


def _inherited(model: Model, parent: Model) -> Params:
    """The parent's weights wherever their name and shape fit, and otherwise random ones."""
    fresh = jax.device_get(initial_state(model).params)
    ours, theirs = (flatten_dict(x, sep="/") for x in (fresh, jax.device_get(parent.weights)))
    if "output_kernel" in ours:  # a tied parent has no output matrix of its own
        variables = {"params": parent.params}
        theirs["output_kernel"] = parent.module.apply(variables, method="output_layer")[0]
    axes = named_axes(model.module, model.metadata.widths)
    same_kind = type(model.module) is type(parent.module)
    found = []
    for name in sorted(ours.keys() & theirs.keys()):
        new, old = np.array(ours[name]), np.asarray(theirs[name])
        targets, sources = ([np.arange(size) for size in x.shape] for x in (new, old))
        for axis, kind in axes.get(name, {}).items():
            if axis < old.ndim and old.shape[axis] == len(_axis_labels(parent)[kind]):
                own, other = (np.array(_axis_labels(x)[kind], object) for x in (model, parent))
                _, targets[axis], sources[axis] = np.intersect1d(own, other, return_indices=True)
        if list(map(len, targets)) == list(map(len, sources)):
            new[np.ix_(*targets)] = old[np.ix_(*sources)]
            ours[name] = new
            found.append(name)
        elif same_kind or parent.module.hidden != model.module.hidden:
            raise MmcapError(
                f"cannot start from {parent.name}: its {name} has the shape {old.shape}, and this "
                f"model's {new.shape}. Use its model.* keys, and features of the same width."
            )
    words = len(set(model.vocabulary.tokens) - set(parent.vocabulary.tokens))
    note(f"starting from {parent.name}, with {words:,} new tokens")
    if lacking := sorted(ours.keys() - set(found)):
        note(f"these weights were not found in it, and start afresh: {', '.join(lacking)}")
    return unflatten_dict(ours, sep="/")


def _start_from(run: Run, model: Model, parent: Model) -> None:
    """Save another model's weights as this run's step 0, after which it needs the other no more."""
    state = initial_state(model, _inherited(model, parent))
    if lost := [lang for lang in parent.languages if lang not in model.languages]:
        warn(
            f"{parent.name} writes {some(lost)}, and this run will not. To keep a language, add a "
            "data set with captions in it, and list it in data.more_targets."
        )
    run.checkpoints.save(0, *state.stored, Progress([]))


def _create(
    folder: Path, config: Config, sets: Sequence[Store], source: Config | None, parent: Model | None
) -> None:
    with muted():
        parts, validation = training_data(config, sets), validation_data(config, sets)
    reads, scalings = declared_inputs(config), _scalings(config, parts, parent)
    validation.split.captions(config.language)
    if parent is not None and set(config.data.more_targets) & set(parent.languages):
        write_rehearsal(folder, config, parts, parent)
        parts += rehearsal_data(folder, config, parts)
    if lacking := set(config.targets) - {part.task.lang for part in parts}:
        raise MmcapError(f"no training caption is in {some(sorted(lacking))}. Add a data set.")
    if "source" in reads and not any(part.task.source for part in parts):
        raise MmcapError(
            f"no training caption has a source sentence in {config.data.source}. Add a data set "
            "of translations, or set model.words=false."
        )
    base = _base(config, parts, parent) if is_pretrained(config) else None
    tokenizer = _tokenizer(config, parent)
    vocabulary = base.vocabulary if base else _vocabulary(config, tokenizer, parts, parent)
    config = with_length_limit(
        config, vocabulary, parts, parent.options.max_length if parent else None
    )
    width = source.model.hidden if source else 0
    metadata = metadata_for(config, reads, sets, parts, vocabulary, scalings, width)
    metadata = replace(metadata, base=base.record if base else None)
    if any(known.size == 0 for known in metadata.profiles.values()):
        path = with_features(parts).data.path
        warn(f"the features of {path} are all zero, so every image will get one caption")
    images = images_of(parts)
    if parent is not None:
        metadata = replace(metadata, init=origin_of(parent.name))
        images = np.union1d(images, parent.training_images)
    create_run(folder, config, vocabulary, metadata, images)
    run = Run(folder)
    model = Model.of_run(run, None)
    _check_freeze(model)
    _warn_of_long_captions(model, validation)
    if source is None:
        for part in (validation, *parts[1:]):
            inputs_for(model, part.split, part.task)  # refuses features that do not fit
    if parent is not None:
        _start_from(run, model, parent)


def origin_of(name: str) -> str:
    """How a run records the one that it started from."""
    return urls.named(Path(name).resolve()) if Path(name).exists() else name


def _check_source(source: Model, config: Config, data: Store) -> None:
    if source.config.language != config.data.source or source.config.data.source:
        raise MmcapError(
            f"{source.name} cannot be the source model: that must write {config.data.source!r} "
            "(data.source) and have no source model of its own."
        )
    inputs_for(source, data.split("val"), *tasks_for(source, None))


def create(
    out: Path,
    config: Config,
    sets: Sequence[Store],
    source: Config | Model | None = None,
    parent: Model | None = None,
) -> Run:
    """Make the folder, with its source model inside: a finished one, or one yet to train."""
    remembered = getattr(config.model, "remembered", 0)
    if remembered and remembered != getattr(parent and parent.config.model, "remembered", 0):
        raise MmcapError(
            "training stores no captions. Set model.remembered=0, and run `mmcap remember` after."
        )
    if parent is not None and is_pretrained(config) != is_pretrained(parent.config):
        raise MmcapError(
            f"cannot start from {parent.name}, since only one of the two models is pretrained."
        )
    if config.train.self_critical:
        _check_self_critical(config, parent)
    if not config.data.allow_leaks:
        check_leaks(sets)
    if parent is not None:
        for split in (split for data in sets for split in data.all_splits()):
            if split.name != "train":
                warn_if_trained_on(parent, split)
    with staged(out, replacing=NOTHING) as folder:
        if isinstance(source, Model):
            _check_source(source, config, sets[0])
            source.write(folder / SOURCE)
            source = source.config
        elif source is not None:
            _create(folder / SOURCE, source, sets, None, None)
        _create(folder, config, sets, source, parent)
    return Run(out)
