"""The images that a report is about: a split that runs decode, or those of files of captions."""

from collections.abc import Sequence
from pathlib import Path

from mmcap.base.console import note
from mmcap.base.errors import some, unknown
from mmcap.data.store import Split, Store
from mmcap.experiments.caption_files import align, by_image, in_order, language_of_files
from mmcap.experiments.measure import one_tokenizer
from mmcap.ingest.records import ReadOptions, Record
from mmcap.ingest.references import ReferenceFiles, read_references
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.reports.findings import Options, SystemScorer
from mmcap.reports.section import Section
from mmcap.reports.systems import Systems
from mmcap.runs.tasks import resolve_task

_DEFAULT_SPLIT = "val"


def _by_language(systems: Systems, lang: str | None) -> dict[str, Systems]:
    """A file that states no language is taken to be in that of the first run."""
    configs = [system.runs[0].config for system in systems.values() if system.runs]
    written = {code for config in configs for code in config.targets}
    if lang is not None and lang not in written:
        raise unknown("--lang", lang, written)
    groups: dict[str, Systems] = {}
    for name, system in systems.items():
        if system.files:
            own = language_of_files(system.files, None) or lang or configs[0].language
        elif lang in system.runs[0].config.targets:
            own = lang
        else:
            own = system.runs[0].config.language
        if lang in (None, own):
            groups.setdefault(own, {})[name] = system
    return groups


class OnDataset:
    """Runs, and any files beside them, on one split. Each language gets a section."""

    def __init__(self, systems: Systems, data: Store, lang: str | None, options: Options) -> None:
        self._data, self._options, self._groups = data, options, _by_language(systems, lang)
        self._split = data.split(options.scoring.split)
        self.name, self.ids = data.path.name, self._split.ids

    def _common_split(self, systems: Systems, lang: str) -> Split:
        configs = [system.runs[0].config for system in systems.values() if system.runs]
        sources = {resolve_task(config, self._split, lang).source for config in configs}
        return self._split.having(lang, *sorted(filter(None, sources)))

    def _references(self, systems: Systems, split: Split, lang: str) -> ReferenceSet:
        tokenizer: str | None = self._options.scoring.tokenizer
        own = {str(x.path): x.scoring_tokenizer for one in systems.values() for x in one.runs}
        if own and not tokenizer:
            tokenizer = one_tokenizer(own, lang, "Choose one with --tokenizer.")
        options = ScoringOptions(tokenizer=tokenizer)
        return ReferenceSet(split.ids, split.captions(lang), lang, options)

    def _training_captions(self, references: ReferenceSet) -> frozenset[str]:
        if "train" not in self._data.split_names:
            return frozenset()
        texts = (x for own in self._data.split("train").texts for x in own.get(references.lang, ()))
        return frozenset(map(references.tokenized, texts))

    def _captions(self, systems: Systems, split: Split, lang: str) -> dict[Path, list[str]]:
        """Each file's captions for the images that the runs decode."""
        whole, where = self._split, f"the {split.name} split of {self._data.path}"
        pairs = zip(whole.ids, whole.texts, strict=True)
        records = [Record(image, whole.name, texts) for image, texts in pairs if texts.get(lang)]
        known = ReferenceFiles(records, lang, where)
        return {
            path: in_order(path, by_image(path, given, known), split.ids, where)
            for system in systems.values()
            for path, given in system.files.items()
        }

    def _section(self, systems: Systems, lang: str) -> Section:
        split = self._common_split(systems, lang)
        references = self._references(systems, split, lang)
        captions = self._captions(systems, split, lang)
        scorer = SystemScorer(references, self._options, self._training_captions(references))
        findings = {}
        for name, system in systems.items():
            if system.runs:
                findings[name] = scorer.of_runs(system, split)
            else:
                findings[name] = scorer.of_files({path: captions[path] for path in system.files})
        return Section(references, f"the {split.name} split", findings, self._options)

    def sections(self) -> list[Section]:
        return [self._section(systems, lang) for lang, systems in self._groups.items()]


class FilesAlone:
    """Files of captions in one language, against any references that `score` reads."""

    def __init__(
        self,
        systems: Systems,
        references: Sequence[Path],
        lang: str | None,
        encoding: str | None,
        options: Options,
    ) -> None:
        self._systems, self._options = systems, options
        files = {path: given for one in systems.values() for path, given in one.files.items()}
        first = min(files, key=lambda path: files[path].ids is None)
        split: str | None = options.scoring.split
        if split == _DEFAULT_SPLIT and files[first].ids is not None:
            split = None  # the ids say which split is meant
        reading = ReadOptions(language_of_files(files, lang), encoding=encoding)
        known = read_references(references, files[first], first, reading, split=split)
        self.name = some(path.resolve().name for path in references)
        own_split = known.records[0].split
        self._where = f"the {own_split} split" if own_split else self.name
        if own_split and split == _DEFAULT_SPLIT:
            note(f"{first} has no ids, so it is read as {self._where}. --split names another.")
        self.ids, texts, self._captions = align(files, known)
        scoring = ScoringOptions(tokenizer=options.scoring.tokenizer)
        self._references = ReferenceSet(self.ids, texts, known.lang, scoring)

    def sections(self) -> list[Section]:
        scorer = SystemScorer(self._references, self._options)
        findings = {
            name: scorer.of_files({path: self._captions[path] for path in system.files})
            for name, system in self._systems.items()
        }
        return [Section(self._references, self._where, findings, self._options)]


Subject = OnDataset | FilesAlone
