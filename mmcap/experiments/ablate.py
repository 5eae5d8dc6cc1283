"""Running a study: train and score what is missing from its grid, then write its tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.base import devices, hosts
from mmcap.base.arguments import checked
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, is_vacant
from mmcap.base.process import configure
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.config.loading import Overrides, locate, parse_overrides
from mmcap.data.store import Dataset
from mmcap.experiments.measure import measure
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.study import Cell, Study, grid, load_study
from mmcap.experiments.tables import summarise, write_tables
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import choose, warn_of_failures
from mmcap.runs.run import Run
from mmcap.training.resuming import check_same
from mmcap.training.train import Job, train_runs


class _Runner:
    def __init__(self, study: Study, cells: Sequence[Cell], data: Dataset, out: Path) -> None:
        self._study, self._cells, self._data, self._out = study, cells, data, out
        self.metrics = choose(study.metrics, MODEL_METRICS)
        choose([study.control_metric], MODEL_METRICS)
        if not self.metrics:
            raise MmcapError("the study names no metric. Give it `metrics: [bleu4, cider]`.")
        # Every system is scored on the same images, so that they can be compared in pairs.
        languages = sorted({lang for cell in cells for lang in cell.config.languages})
        self._split = split = data.split(study.split).having(*languages)
        self._references = {
            lang: ReferenceSet(split.ids, split.captions(lang), lang)
            for lang in {cell.config.language for cell in cells}
        }
        for references in self._references.values():
            warn_of_failures(self.metrics, references)

    def _source_job(self, config: Config) -> Job:
        """The study's own run of this config if it has one, else a run that its users share."""
        names = [cell.name for cell in self._cells if cell.config == config]
        names += [f"{cell.name}.source" for cell in self._cells if cell.source == config]
        return Job(config, self._out / "runs" / names[0], None)

    def _train(self, cells: Sequence[Cell]) -> list[Run]:
        wanted = [self._source_job(cell.source) for cell in cells if cell.source]
        sources: Sequence[Run | None] = train_runs(wanted, [self._data]) or [None] * len(cells)
        jobs = [
            Job(cell.config, self._out / "runs" / cell.name, source)
            for cell, source in zip(cells, sources, strict=True)
        ]
        return train_runs(jobs, [self._data])

    def _path(self, cell: Cell) -> Path:
        return self._out / "scores" / f"{cell.name}.json"

    def _measure(self, cell: Cell, run: Run) -> Outcome:
        references = self._references[run.config.language]
        request = Request.resolve([run.best()], self._split)
        scoring = replace(self._study, metrics=self.metrics)
        out = run.path / f"captions-{self._split.name}.json"
        outcome, _ = measure(request, self._split, references, scoring, out)
        return replace(outcome, path=self._path(cell))

    def _has_control(self, stored: Outcome, name: str) -> bool:
        if (scores := stored.controls.get(name)) is None:
            return name in stored.controls
        asked = set(self._study.control(name)[1].signature.split("|")[1:])
        return self._study.control_metric in scores and asked <= set(scores["signature"].split("|"))

    def _stored(self, cell: Cell) -> Outcome | None:
        """The stored scores, if they answer the study."""
        if not self._path(cell).exists():
            return None
        stored = Outcome.load(self._path(cell))
        check_same(stored, cell.config, self._data.fingerprint)
        if (
            flatten(stored.config, "in_scores") == flatten(cell.config, "in_scores")
            and stored.split == self._split.name
            and all(stored.scores.get(metric) is not None for metric in self.metrics)
            and all(self._has_control(stored, name) for name in self._study.controls)
        ):
            note(f"{cell.name} is already scored")
            return stored
        return None

    def outcomes(self, cells: Sequence[Cell]) -> list[Outcome]:
        """The scores of these seeds of one system. Those that lack them train together."""
        found = {cell.name: stored for cell in cells if (stored := self._stored(cell))}
        missing = [cell for cell in cells if cell.name not in found]
        for cell, run in zip(missing, self._train(missing), strict=True):
            found[cell.name] = self._measure(cell, run)
            hosts.on_lead(found[cell.name].save)
        return [found[cell.name] for cell in cells]


@checked
def ablate(
    study: PathLike,
    data: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    *,
    seeds: Sequence[int] | None = None,
    together: bool | None = None,
) -> list[dict[str, Any]]:
    """Train and score every system of a study with every seed. This calls `mmcap.configure`.

    Args:
        study: A YAML file or a shipped name, such as "studies/elliott".
        data: The data set.
        out: The study's folder, which gets the runs and the tables. Runs that are already scored
            are skipped, and unfinished ones are resumed.
        overrides: Config keys for every run, as a dict or as "KEY=VALUE" strings.
        seeds: Seeds to use in place of the study's.
        together: Whether to train a system's seeds in one program. The default is to do so on a
            GPU or TPU.

    Returns:
        The rows of `results.csv`.

    >>> from pathlib import Path
    >>> _ = Path("study.yaml").write_text("{systems: {mlm: elliott/mlm}, metrics: [cider]}")
    >>> small = {"model.hidden": 8, "train.max_epochs": 1}
    >>> [row["system"] for row in ablate("study.yaml", "data", "study", small, seeds=[0])]
    ['mlm']
    """
    path, dataset, out = locate(study), Dataset(data), Path(out)
    dataset.verify()
    loaded = load_study(path, {} if seeds is None else {"seeds": list(seeds)})
    cells = grid(loaded, path.parent, parse_overrides(overrides), dataset)
    if not (is_vacant(out) or (out / "runs").is_dir() or (out / "scores").is_dir()):
        raise MmcapError(f"{out} exists and holds no study. Choose another --out.")
    runner = _Runner(loaded, cells, dataset, out)
    configure()
    together = not devices.on_cpu() if together is None else together
    batches: dict[tuple[str, str, int | None], list[Cell]] = {}
    for cell in cells:
        seed = None if together else cell.config.seed
        batches.setdefault((cell.group, cell.system, seed), []).append(cell)
    outcomes: dict[tuple[str, str], list[Outcome]] = {}
    for (group, system, _), batch in batches.items():
        outcomes.setdefault((group, system), []).extend(runner.outcomes(batch))
    rows = summarise(loaded, runner.metrics, outcomes)
    hosts.on_lead(write_tables, out, loaded, rows, outcomes)
    return rows
