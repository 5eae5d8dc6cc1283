"""What a run learns from: a training split for each of its data sets and target languages."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmcap.base import devices, hosts
from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.config.keys import Config
from mmcap.data.batches import Examples
from mmcap.data.feed import Feed, HostShare
from mmcap.data.plan import ACCELERATOR_SHAPES, MAX_SHAPES
from mmcap.data.store import Split, Store
from mmcap.data.task import Task
from mmcap.inference.inputs import inputs_for
from mmcap.runs.run import Run
from mmcap.runs.tasks import resolve_task
from mmcap.text.tokenizer import tokenizer_for


@dataclass(frozen=True)
class TaskData:
    task: Task
    split: Split

    @property
    def captions(self) -> list[list[str]]:
        return self.split.captions(self.task.lang)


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


def feed_for(run: Run, parts: Sequence[TaskData]) -> Feed:
    """This host's share of the run's training batches."""
    encoded = []
    for part in parts:
        captions = part.captions
        if run.config.train.self_critical:  # an image is one example, and its captions are sampled
            captions = [[""]] * len(captions)
        inputs = inputs_for(run, part.split, part.task, cached=True)
        encoded.append((inputs, Examples.encode(captions, run.vocabulary)))
    share = HostShare(devices.padded_rows(run.config.train.batch_size), hosts.own_share)
    most_shapes = MAX_SHAPES if devices.on_cpu() else ACCELERATOR_SHAPES
    return Feed(encoded, run.config, run.model.compile_cost, share, most_shapes)


def tasks_of(config: Config, parts: Sequence[TaskData]) -> list[str]:
    """Every task that training will meet, with those that come of dropping an input."""
    shares = {"source": config.data.drop_source, "image": config.data.drop_image}
    tasks = [part.task for part in parts]
    tasks += [t.without(name) for t in tasks for name in shares if t.has_both and shares[name]]
    return sorted(set(map(str, tasks)))


def warn_of_leaks(sets: Sequence[Store]) -> None:
    """One set's training images may be held out by another. Only equal ids can show it."""
    for data in sets:
        others = [other for other in sets if other is not data]
        if not others:
            return
        trained = {str(image) for other in others for image in other.split("train").ids}
        for split in data.all_splits():
            if split.name != "train" and (seen := trained.intersection(map(str, split.ids))):
                warn(
                    f"{len(seen):,} {split.name} images of {data.path} have the ids of another "
                    "data set's training images. If they are the same, scores there are too high."
                )
