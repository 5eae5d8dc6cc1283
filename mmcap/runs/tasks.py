"""What a model is asked on a split: the language to write, and which of its inputs it is given."""

from dataclasses import dataclass

from mmcap.base.errors import MmcapError, some, unknown
from mmcap.config.keys import Config
from mmcap.data.batches import FEATURES
from mmcap.data.names import language_code
from mmcap.data.store import Split
from mmcap.models import declared_inputs

MODALITIES = {"image": FEATURES, "source": frozenset({"source"})}


@dataclass(frozen=True)
class Task:
    lang: str
    inputs: frozenset[str]
    source: str | None  # the language of the sentence that is read, if one is

    def __str__(self) -> str:
        given = ["the image"] * bool(self.inputs & FEATURES)
        given += [f"a sentence in {self.source}"] * bool(self.source)
        return f"{self.lang} from {' and '.join(given) or 'nothing'}"

    @property
    def has_both(self) -> bool:
        """Whether there are features and source words, so that either could be left out."""
        return all(self.inputs & names for names in MODALITIES.values())

    def without(self, modality: str) -> "Task":
        source = None if modality == "source" else self.source
        return Task(self.lang, self.inputs - MODALITIES[modality], source)

    def captioned(self, split: Split) -> Split:
        """The split's images that have captions in the languages that are read and written."""
        return split.having(*filter(None, (self.lang, self.source)))


def _has_sources(config: Config, split: Split) -> bool:
    most = max(len(text.get(config.data.source or "", ())) for text in split.texts)
    return most == 1 if config.data.pairing == "translations" else most > 0


def task_for(
    config: Config, split: Split | None, lang: str | None = None, without: str | None = None
) -> Task:
    """Of a model that reads features and words, the task leaves out what the split lacks.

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
