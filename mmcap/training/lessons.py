"""What a run learns from: a training split for each of its data sets and target languages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.config.keys import Config
from mmcap.data.store import Dataset, Split
from mmcap.runs.tasks import Task, task_for
from mmcap.text.tokenizer import tokenize


@dataclass(frozen=True)
class Lesson:
    task: Task
    split: Split

    @property
    def captions(self) -> list[list[str]]:
        return self.split.captions(self.task.lang)


def _only_new(lesson: Lesson, earlier: Sequence[Lesson]) -> Lesson | None:
    """Leave out the captions that an earlier data set teaches for the same image and task."""
    task, split = lesson.task, lesson.split
    seen = {
        (str(image), *tokenize(text))
        for other in earlier
        if other.task == task
        for image, texts in zip(other.split.ids, other.captions, strict=True)
        for text in texts
    }
    if not seen:
        return lesson
    new = [
        [text for text in texts if (str(image), *tokenize(text)) not in seen]
        for image, texts in zip(split.ids, lesson.captions, strict=True)
    ]
    if repeated := sum(map(len, lesson.captions)) - sum(map(len, new)):
        note(f"{repeated:,} {task.lang} captions of {split.data.path} are in an earlier data set")
    texts = [text | {task.lang: own} for text, own in zip(split.texts, new, strict=True)]
    kept = [row for row, own in enumerate(new) if own]
    return Lesson(task, replace(split, texts=texts).only(kept)) if kept else None


def lessons_of(config: Config, sets: Sequence[Dataset]) -> list[Lesson]:
    lessons: list[Lesson] = []
    for data in sets:
        if not (targets := [lang for lang in config.targets if lang in data.languages]):
            raise MmcapError(
                f"{data.path} has no captions in {some(config.targets, 20)}. Leave it out, or add "
                "one of its languages to data.more_targets."
            )
        split = data.split("train")
        for task in (task_for(config, split, lang) for lang in targets):
            if lesson := _only_new(Lesson(task, task.captioned(split)), lessons):
                lessons.append(lesson)
    return lessons


def held_out(config: Config, sets: Sequence[Dataset]) -> Lesson:
    """What validation scores: the first target language, on the first data set that has it."""
    split = next(data for data in sets if config.language in data.languages).split("val")
    task = task_for(config, split)
    return Lesson(task, task.captioned(split))


def sentences_of(lessons: Sequence[Lesson]) -> Iterator[str]:
    """All the text that the model's own vocabulary has to cover."""
    for lesson in lessons:
        source = lesson.task.source if "source" in lesson.task.inputs else None
        for lang in filter(None, (lesson.task.lang, source)):
            yield from (text for texts in lesson.split.captions(lang) for text in texts)


def tasks_of(config: Config, lessons: Sequence[Lesson]) -> list[str]:
    """Every task that training will meet, with those that come of dropping an input."""
    shares = {"source": config.data.drop_source, "image": config.data.drop_image}
    tasks = [lesson.task for lesson in lessons]
    tasks += [t.without(name) for t in tasks for name in shares if t.has_both and shares[name]]
    return sorted(set(map(str, tasks)))


def warn_of_leaks(sets: Sequence[Dataset]) -> None:
    """One set's training images may be held out by another. Only equal ids can show it."""
    for data in sets if len(sets) > 1 else ():
        others = [other for other in sets if other is not data]
        trained = {str(image) for other in others for image in other.split("train").ids}
        for split in data.all_splits():
            if split.name != "train" and (seen := trained.intersection(map(str, split.ids))):
                warn(
                    f"{len(seen):,} {split.name} images of {data.path} have the ids of another "
                    "data set's training images. If they are the same, scores there are too high."
                )
