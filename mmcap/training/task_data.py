"""What a run learns from: its languages, and a split for each of its data sets and languages."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.config.keys import Config
from mmcap.config.loading import load_config
from mmcap.data.batches import JOINED_TOKENS, Examples
from mmcap.data.captions import choose_language
from mmcap.data.feed import Feed, HostShare
from mmcap.data.plan import ACCELERATOR_SHAPES, MAX_SHAPES
from mmcap.data.store import Split, Store
from mmcap.distributed import devices, hosts
from mmcap.inference.inputs import inputs_for, resolve_task
from mmcap.inference.model import Model
from mmcap.inference.record import TaskData
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.metrics.registry import METRICS
from mmcap.models.base import declared_inputs
from mmcap.runs.metadata import hashes_of
from mmcap.text.tokenizer import tokenizer_for

_SAME_PHOTOGRAPH = 0.98  # the least cosine of its vectors, which rounding or resizing can move


def with_target(config: Config, sets: Sequence[Store]) -> Config:
    known = sorted({lang for data in sets for lang in data.languages})
    target = choose_language("data.target", config.data.target, known)
    return replace(config, data=replace(config.data, target=target))


def resolve(config: Config, sets: Sequence[Store], kept: Sequence[str] = ()) -> Config:
    """Fill in the languages: the one given, else the only one, else English.

    The `kept` languages are those of the model that it starts from, which the data may lack.
    """
    if config.train.select not in (selectable := [*METRICS, "perplexity"]):
        raise unknown("train.select", config.train.select, selectable)
    known, inputs = sorted({lang for x in sets for lang in x.languages}), declared_inputs(config)
    target, source = with_target(config, sets).language, None
    asked = dict.fromkeys(config.data.more_targets)
    known = sorted({*known, *(asked.keys() & kept)})
    more = tuple(
        choose_language("data.more_targets", lang, known) for lang in asked if lang != target
    )
    if more and "language" not in inputs:
        raise MmcapError("this model writes one language. Use a translator for data.more_targets.")
    if inputs & {"source", "source_vector"}:
        # A model that also sees the image can write its source language from that.
        writes_it = more and inputs & {"image", "objects"}
        choices = [lang for lang in known if writes_it or lang not in (target, *more)]
        if config.data.source in {target, *more} - {*choices}:
            raise MmcapError(
                f"data.source and data.target are both {config.data.source!r}. Change one."
            )
        source = choose_language("data.source", config.data.source, choices)
    data = replace(config.data, target=target, more_targets=more, source=source)
    return replace(config, data=data)


def source_config(config: Config, overrides: dict[str, Any], sets: Sequence[Store]) -> Config:
    """The config of a transfer model's source model: same overrides and seed, other language."""
    assert config.source_model is not None
    shared = {key: value for key, value in overrides.items() if key != "source_model"}
    own = {"seed": config.seed, "data.target": config.data.source, "data.source": None}
    source = load_config(config.source_model, shared | own)
    if declared_inputs(source) & {"source", "source_vector"}:
        raise MmcapError(
            f"source_model {config.source_model} has a source model. Name one without."
        )
    return resolve(source, sets)


def _only_new(part: TaskData, earlier: Sequence[TaskData]) -> TaskData | None:
    """Leave out the captions that an earlier data set has for the same image and task."""
    task, split = part.task, part.split
    tokenize = tokenizer_for(None, task.lang).tokenize
    seen = {
        (str(image), *tokenize(text))
        for other in earlier
        if other.task == task
        for image, texts in zip(other.split.ids, other.captions, strict=True)
        for text in texts
    }
    if not seen:
        return part
    new = [
        [text for text in texts if (str(image), *tokenize(text)) not in seen]
        for image, texts in zip(split.ids, part.captions, strict=True)
    ]
    if repeated := sum(map(len, part.captions)) - sum(map(len, new)):
        note(f"{repeated:,} {task.lang} captions of {split.data.path} are in an earlier data set")
    kept = [row for row, own in enumerate(new) if own]
    return TaskData(task, split.with_captions(task.lang, new).only(kept)) if kept else None


def training_data(config: Config, sets: Sequence[Store]) -> list[TaskData]:
    parts: list[TaskData] = []
    for data in sets:
        if not (targets := [lang for lang in config.targets if lang in data.languages]):
            raise MmcapError(
                f"{data.path} has no captions in {some(config.targets, 20)}. Leave it out, or add "
                "one of its languages to data.more_targets."
            )
        split = data.split("train")
        for task in (resolve_task(config, split, lang) for lang in targets):
            if part := _only_new(TaskData(task, task.captioned(split)), parts):
                parts.append(part)
    return parts


def validation_data(config: Config, sets: Sequence[Store]) -> TaskData:
    """What validation scores: the first target language, on the first data set that has it."""
    split = next(data for data in sets if config.language in data.languages).split("val")
    task = resolve_task(config, split)
    return TaskData(task, task.captioned(split))


def feed_for(model: Model, parts: Sequence[TaskData], cache: Path | None = None) -> Feed:
    """This host's share of the model's training batches."""
    config, encoded = model.config, []
    for part in parts:
        captions = part.captions
        if config.train.self_critical:  # an image is one example, and its captions are sampled
            captions = [[""]] * len(captions)
        inputs = inputs_for(model, part.split, part.task, cache=cache)
        examples = Examples.encode(captions, model.vocabulary)
        # Scheduled sampling would overwrite the EOS between captions, and a bucket could cut some.
        may_join = not (config.train.scheduled_sampling or config.train.buckets)
        if model.module.joins_captions and may_join:
            examples = examples.joined(min(JOINED_TOKENS, config.data.max_words))
        encoded.append((inputs, examples))
    share = HostShare(devices.padded_rows(config.train.batch_size), hosts.own_share)
    most_shapes = MAX_SHAPES if devices.on_cpu() else ACCELERATOR_SHAPES
    return Feed(encoded, config, model.module.compile_cost, share, most_shapes)


def _vector(split: Split, image: int) -> np.ndarray | None:
    """The vector of the image's photograph, if it has one."""
    if "image" not in split.arrays or split.data.origin.from_text:
        return None
    return split.arrays["image"][split.rows[image]].astype(np.float32)


def _vector_digests(split: Split) -> dict[bytes, int]:
    """An image for each distinct vector, unless they repeat too often to stand for photographs."""
    vectors = ((_vector(split, image), image) for image in range(len(split)))
    found = {hashlib.blake2b(x.data).digest(): n for x, n in vectors if x is not None and x.any()}
    return found if len(found) > len(split) / 2 else {}


def _is_same_image(first: Split, one: int, second: Split, other: int) -> bool:
    """Whether two images with the same id are one. Data sets can reuse a name such as 1.jpg."""
    if first.data is second.data:
        return first.ids[one] == second.ids[other]
    a, b = _vector(first, one), _vector(second, other)
    if a is not None and b is not None and a.shape == b.shape:
        return bool(a @ b > _SAME_PHOTOGRAPH * np.linalg.norm(a) * np.linalg.norm(b))
    if not (str(first.ids[one]).isdecimal() or str(second.ids[other]).isdecimal()):
        return True
    texts = [
        {x for own in s.texts[n].values() for x in own} for s, n in ((first, one), (second, other))
    ]
    return bool(texts[0] & texts[1])


def check_leaks(sets: Sequence[Store]) -> None:
    """Refuse training images that any of the data sets holds out, by their id or their vector."""
    splits = [(split, _vector_digests(split)) for data in sets for split in data.all_splits()]
    for (trained, known), (held_out, digests) in product(splits, splits):
        if trained.name != "train" or held_out.name == "train":
            continue
        leaked = {digests[digest] for digest in digests.keys() & known.keys()}
        by_id = dict(zip(hashes_of(trained.ids).tolist(), range(len(trained)), strict=True))
        for image, name in enumerate(hashes_of(held_out.ids).tolist()):
            if name in by_id and _is_same_image(trained, by_id[name], held_out, image):
                leaked.add(image)
        if leaked:
            examples = some([held_out.ids[image] for image in sorted(leaked)], 3)
            raise MmcapError(
                f"{len(leaked):,} {held_out.name} images of {held_out.data.path} are training "
                f"images of {trained.data.path} ({examples}), so scores on them would be too high. "
                "Remove them from one of the two splits, or set data.allow_leaks=true, which the "
                "scores' signature then states."
            )
