"""Keeping what a model could do, when a new run starts from its weights.

The run takes over the config keys behind the model's abilities. For each task that the new data
lacks, it rehearses on what the model itself writes for the new images (Li and Hoiem, 2017).
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.config.keys import Config, flatten
from mmcap.data.batches import FEATURES
from mmcap.data.store import Split
from mmcap.inference.inputs import inputs_for, resolve_task
from mmcap.inference.model import Model
from mmcap.inference.record import TaskData, with_features
from mmcap.io.console import note
from mmcap.io.errors import MmcapError
from mmcap.io.files import read_utf8_json
from mmcap.io.validation import validate
from mmcap.io.writing import write_json
from mmcap.models.base import declared_inputs

Texts = list[dict[str, list[str]]]  # each image's captions by language

_FILE = "rehearsal.json"
_MOST_IMAGES = 5000
_TASK_KEYS = ("model.words", "data.source", "data.pairing", "data.drop_source", "data.drop_image")


def kept_keys(config: Config, parent: Config) -> dict[str, Any]:
    """The parent's keys that take the place of a shipped config's."""
    names = ["decode.no_repeat"]
    kept: dict[str, Any] = {}
    if config.model.kind == parent.model.kind:
        names += ["model.prompt", "model.pretrained"]
        names += ["model.lora_rank", "model.lora_alpha", "model.lora_targets"]
        if parent.data.subwords:
            names += ["data.subwords", "data.lowercase"]
        reads = declared_inputs(config) & declared_inputs(parent)
        if "image" in reads:
            names.append("model.remembered")
        if reads & FEATURES and parent.data.more_targets and config.language in parent.targets:
            names += _TASK_KEYS
            kept["data.more_targets"] = [*parent.targets, *config.data.more_targets]
    if declared_inputs(config) & declared_inputs(parent) & {*FEATURES, "source_vector"}:
        names += ["data.normalize", "data.feature_length"]
    if config.train.self_critical and parent.train.self_critical:
        names += ["train.candidates", "train.reward_full_stop"]
    elif config.train.self_critical:
        # CIDEr ignores punctuation, so the model would otherwise drop its full stops.
        kept["train.reward_full_stop"] = True
        if parent.train.label_smoothing:  # its samples have stray words, which favour safe captions
            kept["train.candidates"] = "beam"
    theirs = flatten(parent)
    return kept | {name: theirs[name] for name in names if name in theirs}


def _images(parts: Sequence[TaskData]) -> Split:
    split = with_features(parts)
    return split.only([*range(0, len(split), 1 + len(split) // _MOST_IMAGES)])


def _lacking(config: Config, parts: Sequence[TaskData], split: Split) -> list[TaskData]:
    """The tasks that the split's captions allow, and that none of the parts has."""
    trained = {part.task.lang for part in parts}
    if config.data.source and not any(part.task.source for part in parts):
        trained &= {config.data.source}  # translating has to be rehearsed too
    languages = [lang for lang in config.targets if lang in split.texts[0] and lang not in trained]
    return [TaskData(resolve_task(config, split, lang), split) for lang in languages]


def write_rehearsal(folder: Path, config: Config, parts: Sequence[TaskData], parent: Model) -> None:
    """Store the parent's captions for the tasks that the data lacks, if there are any."""
    split, source = _images(parts), config.data.source
    blank: Texts = [{lang: [""] for lang in parent.languages} for _ in split.ids]
    lacking = _lacking(config, parts, replace(split, texts=blank))
    if not (languages := {part.task.lang for part in lacking}):
        return
    note(f"{parent.name} writes captions in {' and '.join(sorted(languages))}, to rehearse on them")
    if source in parent.languages and all(text.get(source) for text in split.texts):
        split = replace(split, texts=[{source: text[source][:1]} for text in split.texts])
    else:
        split = replace(split, texts=[{} for _ in split.ids])
        languages |= {lang for lang in parent.languages if lang == source}
    for lang in sorted(languages, key=lambda lang: lang != source):  # the others translate it
        inputs = inputs_for(parent, split, resolve_task(parent.config, split, lang))
        captions = parent.search([inputs], parent.options)
        split = split.with_captions(lang, [[caption.text] for caption in captions])
    write_json(folder / _FILE, split.texts)


def rehearsal_data(folder: Path, config: Config, parts: Sequence[TaskData]) -> list[TaskData]:
    """The further parts that the run in this folder trains on."""
    if not (path := folder / _FILE).exists():
        return []
    split, texts = _images(parts), validate(Texts, read_utf8_json(path), path)
    if len(texts) != len(split):
        raise MmcapError(f"{path} is damaged. Restore it from a copy, or train a new run.")
    return _lacking(config, parts, replace(split, texts=texts))
