"""The systems that a report compares, and what it finds by decoding and scoring them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from mmcap.config.keys import flatten
from mmcap.data.batches import Examples
from mmcap.data.store import Split, Store
from mmcap.inference.forced import last_states
from mmcap.inference.inputs import member_inputs, resolve_task, tasks_for
from mmcap.inference.model import Model, load
from mmcap.inference.search import described
from mmcap.ingest.records import ReadOptions, Record
from mmcap.ingest.reference_files import ReferenceFiles
from mmcap.ingest.results import Results
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.registry import METRICS
from mmcap.runs.metadata import History
from mmcap.runs.run import is_run, open_run
from mmcap.studies.compare import (
    align,
    language_of_files,
    references_for,
    score_seeds,
)
from mmcap.studies.measure import measure, one_tokenizer
from mmcap.studies.study_folder import is_study, read_index
from mmcap.studies.summary import Result, Scoring
from mmcap.training.schedule import is_finished

_RANDOM, _ATTENDED = 8, 4


@dataclass(frozen=True)
class ReportOptions:
    scoring: Scoring
    sentence_metric: str
    beam: int | None
    seed: int

    def random_images(self, count: int) -> list[int]:
        return np.random.default_rng(self.seed).permutation(count)[:_RANDOM].tolist()


@dataclass(frozen=True)
class System:
    """It has either models or files, one for each seed."""

    models: Sequence[Model] = ()
    files: dict[Path, Results] = field(default_factory=dict)


def _decoding_with(model: Model, **options: Any) -> Model:
    decode = replace(model.config.decode, **options)
    return replace(model, config=replace(model.config, decode=decode))


def _is_finished(seed: Path | Model) -> bool:
    if isinstance(seed, Model):
        return True
    run = open_run(seed)
    return run.packed or is_finished(run.config.train, run.history())


class SystemFinder:
    """Opens systems, and collects in `remarks` what a reader must be told about them."""

    def __init__(self, read: Callable[[Path], Results], checkpoint: str | int) -> None:
        self._read, self._checkpoint = read, checkpoint
        self.remarks: list[str] = []

    def _finished(self, name: str, seeds: Sequence[Any]) -> list[Model]:
        """Leave out the runs that are still training, and point out seeds that are not alike."""
        models = []
        for seed in seeds:
            if _is_finished(seed):
                models.append(load(seed, checkpoint=self._checkpoint))
            else:
                self.remarks.append(f"{seed.name} is left out, as it has not finished training.")
        settings = [flatten(model.config, "in_scores") for model in models]
        differing = {key for own in settings for key in own if own[key] != settings[0].get(key)}
        if differing := differing - {"seed"}:
            self.remarks.append(f"The seeds of {name} differ in {some(sorted(differing))}.")
        return models

    def _of_study(self, folder: Path, prefix: str) -> dict[str, System]:
        if not any(folder.glob("runs/*")):
            raise MmcapError(f"{folder} has only scores. A report needs the study's runs/ too.")
        systems = {}
        for system in read_index(folder).systems:
            name, runs = prefix + system.name, [folder / "runs" / run for run in system.runs]
            if not runs:
                self.remarks.append(f"{name} is left out, as its sweep has not chosen yet.")
            if missing := [run.name for run in runs if not is_run(run)]:
                self.remarks.append(f"The study has no run {some(missing)}.")
            models = self._finished(name, list(filter(is_run, runs)))
            systems[name] = System([_decoding_with(model, **system.decode) for model in models])
        return systems

    def _of_seeds(self, name: str, seeds: Sequence[Path | Model]) -> System:
        """A run that is named on its own is reported even if it is unfinished."""
        # What is not there is taken for a file if it has a suffix, so that the error suits it.
        paths = [seed for seed in seeds if isinstance(seed, Path) and not seed.is_dir()]
        if files := [path for path in paths if path.exists() or path.suffix]:
            if len(files) < len(seeds):
                raise MmcapError(f"the seeds of {name} must all be runs, or all be files.")
            return System(files={path: self._read(path) for path in files})
        if len(seeds) > 1:
            return System(self._finished(name, seeds))
        if not _is_finished(seeds[0]):
            self.remarks.append(f"{name} has not finished training.")
        return System([load(seeds[0], checkpoint=self._checkpoint)])

    def find(self, named: Mapping[str, Sequence[Any]], baseline: str | None) -> dict[str, System]:
        """The systems, with the baseline first."""
        if not named:
            raise MmcapError("name at least one run, study or file of captions.")
        systems: dict[str, System] = {}
        for name, (first, *more) in named.items():
            if isinstance(first, Path) and not more and is_study(first):
                systems |= self._of_study(first, f"{first}/" if len(named) > 1 else "")
            else:
                systems[name] = self._of_seeds(name, [first, *more])
        for remark in self.remarks:
            warn(remark)
        if not (systems := {name: x for name, x in systems.items() if x.models or x.files}):
            raise MmcapError("there is no finished run to report on. Finish training first.")
        if baseline is not None and baseline not in systems:
            raise unknown("--baseline", baseline, systems)
        return dict(sorted(systems.items(), key=lambda pair: pair[0] != baseline))


@dataclass
class Finding:
    """`results` and `histories` cover every seed, and the rest is of the first.

    A file of captions has only `results` and `captions`, and an ensemble only `sources` too.
    """

    results: list[Result]
    captions: list[str]
    histories: list[History] = field(default_factory=list)
    sources: list[str] | None = None  # the sentence that it read for each image
    states: Float[np.ndarray, "images hidden"] | None = None  # what predicts the first word
    attended: dict[int, dict[str, Any]] = field(default_factory=dict)  # as `generate` gives it


@dataclass(frozen=True)
class Subject:
    """The systems of one language, and the images on which they are all scored."""

    systems: Mapping[str, System]
    references: ReferenceSet
    where: str  # names the images, as in "the val split"
    captions: dict[Path, list[str]]  # each file's, in the order of the references
    split: Split | None = None  # None if there are only files
    training: frozenset[str] = frozenset()  # the tokenised training captions, if they are known

    def _add_copied(self, result: Result, captions: Sequence[str]) -> None:
        if self.training:
            copied = [self.references.tokenized(text) in self.training for text in captions]
            result.scores["copied"] = 100 * float(np.mean(copied))

    def _of_files(self, paths: Iterable[Path], options: ReportOptions) -> Finding:
        seeds = {path: self.captions[path] for path in paths}
        metrics = [name for name in options.scoring.metrics if name in METRICS]
        results = score_seeds(seeds, self.references, metrics)
        for result, captions in zip(results, seeds.values(), strict=True):
            result.scores["distinct"] = 100 * len(set(captions)) / len(captions)
            self._add_copied(result, captions)
        return Finding(results, next(iter(seeds.values())))

    def _of_models(self, models: Sequence[Model], split: Split, options: ReportOptions) -> Finding:
        metrics = [*options.scoring.metrics, "distinct", "cut_off"]
        scoring = replace(options.scoring, metrics=metrics)
        if options.beam is not None:
            models = [_decoding_with(model, beam=options.beam) for model in models]
        measured = [measure(model, split, self.references, scoring) for model in models]
        for result, captions in measured:
            self._add_copied(result, captions)
        first, tasks = models[0], tasks_for(models[0], split, self.references.lang)
        finding = Finding([result for result, _ in measured], captions=measured[0][1])
        if source := tasks[0].source:
            finding.sources = [own[0] for own in split.captions(source)]
        if first.others:
            return finding
        finding.histories = [model.history for model in models if model.history]
        no_words = Examples.encode([[""]] * len(split), first.vocabulary)
        finding.states = last_states(first, member_inputs(first, split, tasks)[0], no_words)
        if first.module.attends:
            shown = options.random_images(len(split))[:_ATTENDED]
            inputs = member_inputs(first, split.only(shown), tasks)
            found = first.search(inputs, replace(first.options, attention=True))
            for row, caption in enumerate(found):
                finding.attended[shown[row]] = described(caption, inputs[0], row)
        return finding

    def finding(self, system: System, options: ReportOptions) -> Finding:
        if system.models and self.split is not None:
            return self._of_models(system.models, self.split, options)
        return self._of_files(system.files, options)


def _files_of(systems: Mapping[str, System]) -> dict[Path, Results]:
    return {path: given for system in systems.values() for path, given in system.files.items()}


def _by_language(systems: Mapping[str, System], lang: str | None) -> dict[str, dict[str, System]]:
    """A file that states no language is taken to be in that of the first run."""
    configs = [system.models[0].config for system in systems.values() if system.models]
    written = {code for config in configs for code in config.targets}
    if lang is not None and lang not in written:
        raise unknown("--lang", lang, written)
    groups: dict[str, dict[str, System]] = {}
    for name, system in systems.items():
        if system.files:
            own = language_of_files(system.files, None) or lang or configs[0].language
        elif lang in system.models[0].config.targets:
            own = lang
        else:
            own = system.models[0].config.language
        if lang in (None, own):
            groups.setdefault(own, {})[name] = system
    return groups


def subjects_on_data(
    systems: Mapping[str, System], data: Store, asked: str | None, scoring: Scoring
) -> list[Subject]:
    """Models, and any files beside them, on one split. Each language is a subject."""
    whole, subjects = data.split(scoring.split), []
    training = data.split("train").texts if "train" in data.split_names else []
    for lang, own in _by_language(systems, asked).items():
        models = [model for system in own.values() for model in system.models]
        members = [member for model in models for member in model.members]
        sources = {resolve_task(member.config, whole, lang).source for member in members}
        split = whole.having(lang, *sorted(filter(None, sources)))
        tokenizer: str | None = scoring.tokenizer
        if models and not tokenizer:
            names = [(model.name, model.metadata.scoring_tokenizer) for model in models]
            tokenizer = one_tokenizer(names, lang, "Choose one with --tokenizer.")
        options = ScoringOptions(tokenizer=tokenizer)
        references = ReferenceSet(split.ids, split.captions(lang), lang, options)
        where, pairs = f"the {split.name} split", zip(whole.ids, whole.texts, strict=True)
        records = [Record(image, whole.name, texts) for image, texts in pairs if texts.get(lang)]
        known = ReferenceFiles(records, lang, f"{where} of {data.path}")
        _, captions = align(_files_of(own), known, split.ids)
        seen = frozenset(references.tokenized(x) for texts in training for x in texts.get(lang, ()))
        subjects.append(Subject(own, references, where, captions, split, seen))
    return subjects


def subject_of_files(
    systems: Mapping[str, System], paths: Sequence[Path], reading: ReadOptions, scoring: Scoring
) -> Subject:
    """Files of captions in one language, against any references that `score` reads."""
    files, is_default = _files_of(systems), scoring.split == "val"
    has_ids = any(given.ids is not None for given in files.values())
    split = None if is_default and has_ids else scoring.split  # the ids say which one is meant
    known = references_for(files, paths, reading, split=split)
    where = some(path.resolve().name for path in paths)
    if known.records[0].split:
        where = f"the {known.records[0].split} split"
        if is_default and not has_ids:
            note(f"{some(files)} has no ids, so it is read as {where}. --split names another.")
    (ids, captions), texts = align(files, known), known.by_image
    options = ScoringOptions(tokenizer=scoring.tokenizer)
    references = ReferenceSet(ids, [texts[image] for image in ids], known.lang, options)
    return Subject(systems, references, where, captions)
