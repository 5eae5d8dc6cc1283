"""Deciding a model's task from its config, the split, and what the user asks for."""

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some, unknown
from mmcap.config.keys import Config
from mmcap.data.names import language_code
from mmcap.data.store import Split
from mmcap.data.task import MODALITIES, Task
from mmcap.models.registry import declared_inputs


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
    config: Config, split: Split | None, lang: str | None = None, without: str | None = None
) -> Task:
    """If the model reads both features and words, the task leaves out what the split lacks.

    A sentence in the language to write is never read, since it would be a reference.
    """
    lang = language_code(lang) if lang else config.language
    if lang not in config.targets:
        raise MmcapError(f"this model writes {some(config.targets, 20)}, and not {lang!r}.")
    task = Task(lang, declared_inputs(config), config.data.source)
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
