"""Training a study's runs and scoring them, unless their scores are stored already."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmcap.base import hosts
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.config.decoding import resolve_options
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.data.store import Split, Store
from mmcap.evaluation.controls import Controls
from mmcap.experiments.measure import measure, one_tokenizer
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.study import Cell, Study
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import choose, warn_of_failures
from mmcap.runs.names import is_run
from mmcap.runs.run import Run
from mmcap.training.resuming import check_same
from mmcap.training.train import Job, train_runs


class Stage(NamedTuple):
    """One round of scoring: that of a sweep's candidates, or the final one."""

    scoring: Scoring
    split: Split
    references: dict[tuple[str, str], ReferenceSet]  # by group and language
    folder: Path  # where its scores are stored

    def path(self, cell: Cell) -> Path:
        return self.folder / f"{cell.name}.json"

    def references_of(self, cell: Cell) -> ReferenceSet:
        return self.references[cell.group, cell.config.language]


def _has_control(stored: Outcome, name: str, scoring: Scoring) -> bool:
    if (scores := stored.controls.get(name)) is None:
        return name in stored.controls
    asked = set(Controls(*scoring.control(name)).signature.split("|")[1:])
    return scoring.control_metric in scores and asked <= set(scores["signature"].split("|"))


class Runner:
    def __init__(self, study: Study, cells: Sequence[Cell], data: Store, out: Path) -> None:
        self._cells, self._data, self._out = cells, data, out
        metrics = choose(study.metrics, MODEL_METRICS)
        choose([study.control_metric], MODEL_METRICS)
        if not metrics:
            raise MmcapError("the study names no metric. Give it `metrics: [bleu4, cider]`.")
        own: dict[tuple[str, str], dict[str, str | None]] = {}
        for cell in cells:
            names = own.setdefault((cell.group, cell.config.language), {})
            names[cell.name] = study.tokenizer or self._own_tokenizer(cell)
        self._tokenizers = {
            (group, lang): one_tokenizer(names, lang, "Give the study a key `tokenizer`.")
            for (group, lang), names in own.items()
        }
        self.final = self.stage(replace(study, metrics=metrics), "scores")

    def _own_tokenizer(self, cell: Cell) -> str | None:
        """A run from before tokenisers could be chosen keeps `ptb`, and so do its scores."""
        run, scores = self._out / "runs" / cell.run_name, self._out / "scores" / f"{cell.name}.json"
        if cell.config.data.tokenizer:
            return cell.config.data.tokenizer
        if is_run(run):
            return Run(run).scoring_tokenizer
        if scores.exists() and Outcome.load(scores).tokenizer == "ptb":
            return "ptb"
        return None

    def stage(self, scoring: Scoring, folder: str) -> Stage:
        # Every system is scored on the same images, so that they can be compared in pairs.
        languages = sorted({lang for cell in self._cells for lang in cell.config.languages})
        split = self._data.split(scoring.split).having(*languages)
        references = {}
        for (group, lang), tokenizer in self._tokenizers.items():
            options = ScoringOptions(tokenizer=tokenizer)
            references[group, lang] = ReferenceSet(split.ids, split.captions(lang), lang, options)
            warn_of_failures(scoring.metrics, references[group, lang])
        return Stage(scoring, split, references, self._out / folder)

    @staticmethod
    def batches(cells: Sequence[Cell], together: bool) -> list[list[Cell]]:
        """The cells that train in one program: all seeds of a candidate, or each on its own."""
        batches: dict[str, list[Cell]] = {}
        for cell in cells:
            batches.setdefault(cell.candidate if together else cell.name, []).append(cell)
        return list(batches.values())

    def _source_job(self, config: Config) -> Job:
        """The study's own run of this config if it has one, else a run that its users share."""
        names = [cell.run_name for cell in self._cells if cell.trained == config]
        names += [f"{cell.run_name}.source" for cell in self._cells if cell.source == config]
        return Job(config, self._out / "runs" / names[0], None)

    def _train(self, cells: Sequence[Cell]) -> list[Run]:
        wanted = [self._source_job(cell.source) for cell in cells if cell.source]
        sources: Sequence[Run | None] = train_runs(wanted, [self._data]) or [None] * len(cells)
        jobs = [
            Job(cell.trained, self._out / "runs" / cell.run_name, source)
            for cell, source in zip(cells, sources, strict=True)
        ]
        return train_runs(jobs, [self._data])

    def _measure(self, cell: Cell, run: Run, stage: Stage) -> Outcome:
        request = Request.resolve([run.best()], stage.split)
        request = replace(request, options=resolve_options(cell.config.decode, {}))
        out = run.path / f"captions-{stage.split.name}.json" if stage is self.final else None
        outcome, _ = measure(request, stage.split, stage.references_of(cell), stage.scoring, out)
        config = replace(outcome.config, decode=cell.config.decode)
        return replace(outcome, path=stage.path(cell), config=config)

    def _stored(self, cell: Cell, stage: Stage) -> Outcome | None:
        """The stored scores, if they answer the study."""
        if not stage.path(cell).exists():
            return None
        stored, scoring = Outcome.load(stage.path(cell)), stage.scoring
        check_same(stored, cell.config, self._data.fingerprint)
        if (
            flatten(stored.config, "in_scores") == flatten(cell.config, "in_scores")
            and (stored.split, stored.scores["images"]) == (stage.split.name, len(stage.split))
            and stored.tokenizer == stage.references_of(cell).tokenizer.name
            and all(stored.scores.get(metric) is not None for metric in scoring.metrics)
            and all(_has_control(stored, name, scoring) for name in scoring.controls)
        ):
            note(f"{cell.name} is already scored on {stage.split.name}")
            return stored
        return None

    def outcomes(self, cells: Sequence[Cell], stage: Stage) -> list[Outcome]:
        """The scores of these seeds of one candidate. Those that lack them train together."""
        found = {cell.name: stored for cell in cells if (stored := self._stored(cell, stage))}
        missing = [cell for cell in cells if cell.name not in found]
        for cell, run in zip(missing, self._train(missing), strict=True):
            found[cell.name] = self._measure(cell, run, stage)
            hosts.on_lead(found[cell.name].save)
        return [found[cell.name] for cell in cells]
