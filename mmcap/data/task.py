"""What a model is asked to do: the language to write, and the inputs that it is given."""

from dataclasses import dataclass

from mmcap.data.store import Split

FEATURES = frozenset({"image", "objects"})
MODALITIES = {"image": FEATURES, "source": frozenset({"source"})}


@dataclass(frozen=True)
class Task:
    lang: str
    inputs: frozenset[str]
    source: str | None  # the language of the sentence that is read, if one is

    def __str__(self) -> str:
        given = []
        if self.sees:
            given.append("the image")
        if self.source:
            given.append(f"a sentence in {self.source}")
        return f"{self.lang} from {' and '.join(given) or 'nothing'}"

    @property
    def sees(self) -> bool:
        return bool(self.inputs & FEATURES)

    @property
    def has_both(self) -> bool:
        """Whether there are features and source words, so that either could be left out."""
        return all(self.inputs & names for names in MODALITIES.values())

    def without(self, modality: str) -> "Task":
        source = None if modality == "source" else self.source
        return Task(self.lang, self.inputs - MODALITIES[modality], source)

    def sentences(self, split: Split) -> dict[str, list[str]]:
        """All the text of a split that the model's own vocabulary has to cover, by language."""
        languages = [self.lang]
        if self.source and "source" in self.inputs:
            languages.append(self.source)
        return {lang: [text for own in split.captions(lang) for text in own] for lang in languages}

    def captioned(self, split: Split) -> Split:
        """The split's images that have captions in the languages that are read and written."""
        return split.having(*filter(None, (self.lang, self.source)))
