"""Fitting a config to a data set, and making or reopening its run folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from mmcap.config import Config, flatten
from mmcap.config_files import load_config
from mmcap.console import warn
from mmcap.data.profile import feature_scale, profile
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError, some, unknown
from mmcap.evaluation.guards import feature_widths
from mmcap.evaluation.inputs import columns_for
from mmcap.files import staged
from mmcap.models import declared_inputs
from mmcap.runs.run import SOURCE, Marker, Run, TrainedOn, create_run
from mmcap.text.vocabulary import Vocabulary
from mmcap.training.schedule import is_finished

# These change no epoch that was already trained, so they may differ when a run resumes.
_FREE_KEYS = {
    "train.max_epochs",
    "train.patience",
    "train.loader",
    "train.tensorboard",
    "decode.beam",
    "decode.batch_size",
}


def _language(key: str, given: str | None, choices: list[str]) -> str:
    if not choices:
        raise MmcapError("a transfer model needs a data set with captions in two languages.")
    if given is None and (len(choices) == 1 or "en" in choices):
        return "en" if "en" in choices else choices[0]
    if given is None:
        raise MmcapError(f"set {key} to one of the data set's languages: {some(choices, 20)}.")
    if given not in choices:
        raise unknown(key, given, choices)
    return given


def resolve(config: Config, data: Dataset) -> Config:
    """Fill in the languages: the one given, else the only one, else English."""
    target, source = _language("data.target", config.data.target, data.languages), None
    if config.source_model:
        if config.data.source == target:
            raise MmcapError(f"data.source and data.target are both {target!r}. Change one.")
        others = [lang for lang in data.languages if lang != target]
        source = _language("data.source", config.data.source, others)
    return replace(config, data=replace(config.data, target=target, source=source))


def source_config(config: Config, overrides: dict[str, Any], data: Dataset) -> Config:
    """The config of a transfer model's source model: same overrides and seed, other language."""
    assert config.source_model is not None
    shared = {key: value for key, value in overrides.items() if key != "source_model"}
    own = {"seed": config.seed, "data.target": config.data.source, "data.source": None}
    source = load_config(config.source_model, shared | own)
    if source.source_model:
        raise MmcapError(
            f"source_model {config.source_model} has a source model. Name one without."
        )
    return resolve(source, data)


def _create(folder: Path, config: Config, data: Dataset, source: Run | None) -> Run:
    widths = feature_widths(declared_inputs(config), data.arrays)
    if source is not None:
        widths["source_vector"] = source.config.model.hidden
    held_out, split = (data.split(name).having(*config.languages) for name in ("val", "train"))
    held_out.captions(config.language)
    captions = (text for texts in split.captions(config.language) for text in texts)
    vocabulary = Vocabulary.build(captions, config.data.min_count, config.data.rare_words == "drop")
    if not vocabulary.words:
        raise MmcapError(
            f"no training word occurs {config.data.min_count} times. Lower data.min_count."
        )
    marker = Marker(
        TrainedOn(str(data.path), data.fingerprint, data.summary, data.origin.extractor),
        widths,
        feature_scale(split) if config.data.normalize and "image" in widths else 1.0,
        {name: profile(split, name) for name in ("image", "objects") if name in widths},
    )
    if any(known.size == 0 for known in marker.profiles.values()):
        warn(f"the features of {data.path} are all zero, so every image will get one caption")
    run = create_run(folder, config, vocabulary, marker)
    if source is None:
        columns_for(run, held_out)  # refuses options that these features cannot serve
    return run


def _check_source(source: Run, config: Config, data: Dataset) -> None:
    if source.config.language != config.data.source or source.source:
        raise MmcapError(
            f"{source.path} cannot be the source model: that must write {config.data.source!r} "
            "(data.source) and have no source model of its own."
        )
    if not is_finished(source.config.train, source.checkpoints.history()):
        raise MmcapError(f"{source.path} is not finished. Train it to the end first.")
    columns_for(source, data.split("val"))


def create(out: Path, config: Config, data: Dataset, source: Config | Run | None) -> Run:
    """Make the folder, with its source model inside: a finished one, or one yet to train."""
    with staged(out) as folder:
        if isinstance(source, Run):
            _check_source(source, config, data)
            source.copy_to(folder / SOURCE)
        elif source is not None:
            source = _create(folder / SOURCE, source, data, None)
        _create(folder, config, data, source)
    return Run(out)


class Stored(Protocol):
    """A run, or the scores of one."""

    @property
    def path(self) -> Path: ...
    @property
    def config(self) -> Config: ...
    @property
    def fingerprint(self) -> str: ...


def check_data(run: Run, data: Dataset) -> None:
    """Refuse to go on with other data, naming the difference."""
    old, new = run.marker.data.summary, data.summary
    if run.fingerprint == data.fingerprint or not old:
        return
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    differences = (
        f"the {key}"
        if key.startswith("content")
        else f"{key} ({old.get(key, 'none')}, now {new.get(key, 'none')})"
        for key in changed
    )
    raise MmcapError(
        f"{run.path} comes from another data set, {run.marker.data.path}. This one differs in "
        f"{some(differences)}. Pass the data that it began with, or choose another --out."
    )


def check_same(stored: Stored, config: Config, fingerprint: str) -> None:
    """Refuse to go on with another config or data fingerprint, naming the difference."""
    if stored.fingerprint != fingerprint:
        raise MmcapError(
            f"{stored.path} comes from another data set (fingerprint {stored.fingerprint}, not "
            f"{fingerprint}). Pass that one, or choose another --out."
        )
    old, new = flatten(stored.config), flatten(config)
    changed = [key for key in old if key not in _FREE_KEYS and old[key] != new.get(key)]
    if changed:
        differences = some(f"{key}={old[key]} (now {new.get(key)})" for key in changed)
        raise MmcapError(
            f"{stored.path} was started with {differences}. Resume it with the same settings, "
            "or choose another --out."
        )
