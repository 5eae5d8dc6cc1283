"""Running a study: train and score what is missing from its grid, then write its tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from mmcap.config.keys import Config, flatten
from mmcap.config.loading import Overrides, locate, parse_overrides
from mmcap.data.store import Split, Store
from mmcap.distributed import devices, hosts
from mmcap.distributed.process import configure
from mmcap.inference.model import Model
from mmcap.io import storage
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import as_csv
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.scoring import obstacle, warn_of_failures
from mmcap.runs.metadata import best_epoch
from mmcap.runs.run import Run, is_run
from mmcap.studies.measure import measure, one_tokenizer
from mmcap.studies.outputs import (
    TABLE_FILES,
    Entry,
    TextTable,
    score_tables,
    score_text,
    table_files,
    title_of,
)
from mmcap.studies.study import Cell, Study, grid, load_study, settings_text, sweep_metric
from mmcap.studies.study_folder import Outcome, StudyFolder, StudySystem
from mmcap.studies.summary import Result, Row, Scoring, direction, spread, summarise
from mmcap.training.loop import DivergedError
from mmcap.training.resuming import check_same, is_uncentred, with_stored_limit
from mmcap.training.train import Job, train_runs

_SWEEP_SPLIT = "val"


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
    _, mask = scoring.control(name)
    return scoring.control_metric in scores and mask in (None, stored.mask_source)


def _grouped(cells: Iterable[Cell], *fields: str) -> list[list[Cell]]:
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(attrgetter(*fields)(cell), []).append(cell)
    return list(groups.values())


def _set_aside_if_source_changed(path: Path, source: Model) -> None:
    """A transfer model cannot go on once further epochs have improved its source model."""
    if not is_run(path) or (inside := Run(path).source) is None:
        return
    if (history := inside.history()) and [best_epoch(history)["epoch"]] != source.weights_from:
        aside = storage.move_aside(path, "old")
        note(f"{path.name} starts anew, as its source model has changed. Its files are in {aside}.")


def _scaled_as_begun(cells: list[Cell], out: Path) -> list[Cell]:
    """A study that was begun without centring goes on without it, so that its runs compare."""

    def began_uncentred(cell: Cell) -> bool:
        paths = (out / folder / f"{cell.name}.json" for folder in ("scores", "sweep"))
        stored = [Outcome.load(path).config.data.normalize for path in paths if path.exists()]
        return "rms" in stored or is_uncentred(out / "runs" / cell.run_name)

    def uncentred(config: Config) -> Config:
        if config.data.normalize is not True:
            return config
        return replace(config, data=replace(config.data, normalize="rms"))

    if not any(began_uncentred(cell) for cell in cells if cell.config.data.normalize is True):
        return cells
    note(f"{out} was begun with data.normalize=rms, and all of its runs keep that")
    return [
        cell._replace(
            config=uncentred(cell.config),
            trained=uncentred(cell.trained),
            source=cell.source and uncentred(cell.source),
        )
        for cell in cells
    ]


class Runner:
    """Trains a study's runs and scores them, unless their scores are stored already."""

    def __init__(self, study: Study, cells: Sequence[Cell], data: Store, out: Path) -> None:
        self._cells, self._data, self._out = cells, data, out
        self._tokenizers = {}
        for own in _grouped(cells, "group", "config.language"):
            group, lang = own[0].group, own[0].config.language
            names = [(cell.name, study.tokenizer or self._own_tokenizer(cell)) for cell in own]
            advice = "Give the study a key `tokenizer`."
            self._tokenizers[group, lang] = one_tokenizer(names, lang, advice)

    def _own_tokenizer(self, cell: Cell) -> str | None:
        """A run from before tokenisers could be chosen keeps `ptb`, and so do its scores."""
        run, scores = self._out / "runs" / cell.run_name, self._out / "scores" / f"{cell.name}.json"
        if cell.config.data.tokenizer:
            return cell.config.data.tokenizer
        if is_run(run):
            return Run(run).metadata.scoring_tokenizer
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

    def _source_job(self, config: Config) -> Job:
        """The study's own run of this config if it has one, else a run that its users share."""
        names = [cell.run_name for cell in self._cells if cell.trained == config]
        names += [f"{cell.run_name}.source" for cell in self._cells if cell.source == config]
        return Job(config, self._out / "runs" / names[0], None)

    def _train(self, cells: Sequence[Cell]) -> list[Run]:
        wanted = [self._source_job(cell.source) for cell in cells if cell.source]
        trained = [Model.of_run(run) for run in train_runs(wanted, [self._data])]
        sources: Sequence[Model | None] = trained or [None] * len(cells)
        jobs = [
            Job(cell.trained, self._out / "runs" / cell.run_name, source)
            for cell, source in zip(cells, sources, strict=True)
        ]
        for job, source in zip(jobs, trained, strict=False):
            hosts.on_lead(_set_aside_if_source_changed, job.out, source)
        return train_runs(jobs, [self._data])

    def _measure(self, cell: Cell, run: Run, stage: Stage) -> Outcome:
        decode = with_stored_limit(cell.config, run.config).decode
        model = replace(Model.of_run(run), config=replace(run.config, decode=decode))
        is_final = stage.folder.name == "scores"
        out = run.path / f"captions-{stage.split.name}.json" if is_final else None
        references, history = stage.references_of(cell), model.history
        result, _ = measure(model, stage.split, references, stage.scoring, out)
        training = {
            "epochs": len(history),
            "best_epoch": best_epoch(history)["epoch"],
            "seconds": round(sum(line["train_seconds"] + line["val_seconds"] for line in history)),
        }
        return Outcome(
            stage.path(cell),
            model.config,
            run.fingerprint,
            stage.split.name,
            references.tokenizer.name,
            stage.scoring.mask_source,
            training,
            result.scores,
            result.controls,
            result.statistics,
        )

    def _stored(self, cell: Cell, stage: Stage) -> Outcome | None:
        """The stored scores, if they answer the study."""
        if not stage.path(cell).exists():
            return None
        stored, scoring = Outcome.load(stage.path(cell)), stage.scoring
        check_same(stored, cell.config, self._data.fingerprint)
        config = with_stored_limit(cell.config, stored.config)
        if (
            flatten(stored.config, "in_scores") == flatten(config, "in_scores")
            and stored.training["epochs"] <= config.train.max_epochs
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


def _candidate_scores(
    runner: Runner, cells: Sequence[Cell], stage: Stage, batch_by: str
) -> dict[str, list[float]]:
    """Each candidate's score for every seed. One that diverged with any seed is left out."""
    (metric,) = stage.scoring.metrics
    scores: dict[str, list[float]] = {cell.candidate: [] for cell in cells}
    for batch in _grouped(cells, batch_by):
        if (candidate := batch[0].candidate) not in scores:
            continue
        try:
            outcomes = runner.outcomes(batch, stage)
        except DivergedError:
            warn(f"{candidate} diverged, so the sweep goes on without it")
            del scores[candidate]
            continue
        for outcome in outcomes:
            if (score := outcome.scores[metric]) is None or not math.isfinite(score):
                cause = outcome.scores.get(f"{metric}_error", f"It is {score}.")
                raise MmcapError(f"the sweep cannot choose by {metric}. {cause}")
            scores[candidate].append(score)
    return scores


def _sweep(runner: Runner, cells: Sequence[Cell], stage: Stage, batch_by: str) -> list[Row]:
    """The rows of sweep.csv, which say whether each candidate is its system's best."""
    (metric,), scores = stage.scoring.metrics, _candidate_scores(runner, cells, stage, batch_by)
    sign, table = direction(metric) or 1, []
    for own in _grouped(cells, "group", "system"):
        name, rows = f"{own[0].group}-{own[0].system}", []
        for cell, *_ in _grouped(own, "candidate"):
            row = {"group": cell.group, "system": cell.system, "candidate": cell.candidate}
            row |= {"settings": settings_text(cell.settings), "metric": metric}
            rows.append(row | spread(scores.get(cell.candidate, [])))
        if not (trained := [row for row in rows if row["mean"] is not None]):
            raise MmcapError(
                f"every candidate of {name} diverged. Try a lower train.learning_rate, or "
                "train.clip_norm."
            )
        best = max(trained, key=lambda row: sign * row["mean"])  # the first wins a tie
        note(f"chose {best['settings']} for {name}, by {metric} on {_SWEEP_SPLIT}")
        table += [row | {"chosen": row is best} for row in rows]
    return table


def _sweep_table(rows: Sequence[Row]) -> TextTable:
    group, metric = rows[0]["group"], rows[0]["metric"]
    lines = [
        {
            "system": row["system"],
            "settings": row["settings"].replace(",", ", "),
            metric: Entry(score_text(row), bold=row["chosen"]),
        }
        for row in rows
    ]
    remark = (
        f"Bold is each system's best mean {title_of(metric)}. "
        "The table of scores is of those settings."
    )
    return TextTable(f"{group}: sweep on the {_SWEEP_SPLIT} split", lines, [remark])


def _with_installed_metrics(study: Study, references: Iterable[ReferenceSet]) -> Study:
    metrics = list(study.metrics)
    for name in study.if_installed:
        if errors := [error for one in references if (error := obstacle(name, one))]:
            note(f"{name} is left out. {errors[0]}")
        elif name not in metrics:
            metrics.append(name)
    return replace(study, metrics=metrics)


def _systems(study: Study, cells: Sequence[Cell], has_chosen: bool) -> list[StudySystem]:
    systems = []
    baseline_first = sorted(cells, key=lambda cell: cell.system not in study.baselines[:1])
    for seeds in _grouped(baseline_first, "group", "system"):
        first = seeds[0]
        name = f"{first.group}-{first.system}".removeprefix("all-")
        if first.settings and not has_chosen:
            systems.append(StudySystem(name, []))
        else:
            keys = [key for key in first.settings if key.startswith("decode.")]
            decode = {key.removeprefix("decode."): first.settings[key] for key in keys}
            systems.append(StudySystem(name, [cell.run_name for cell in seeds], decode))
    return systems


def _tables(
    study: Study, cells: Sequence[Cell], results: Mapping[str, Result], sweep: Sequence[Row]
) -> tuple[list[Row], dict[str, str]]:
    """The rows of results.csv, and the text of each file of tables."""
    seed_count = f"mean ± s.d. of {len(study.seeds)} seeds" if study.seeds[1:] else "one seed"
    subject, all_rows = f"{study.split} split, {seed_count}", []
    tables: list[TextTable] = []
    for group in study.groups:
        own = _grouped((cell for cell in cells if cell.group == group), "system")
        seeds = {one[0].system: one for one in own}
        scored = {name: [results[cell.name] for cell in one] for name, one in seeds.items()}
        rows = summarise(study, scored, group)
        remarks = []
        if study.published:
            remarks.append(f"The paper's figures are from {study.published.source}.")
            figures = study.published.scores.get(group, {})
            for row in rows:
                row["published"] = figures.get(row["system"], {}).get(row["metric"])
        tables += score_tables(rows, study.baselines, subject, f"{group}: ", remarks).values()
        if candidates := [row for row in sweep if row["group"] == group]:
            tables.append(_sweep_table(candidates))
        if sweep:
            for row in rows:
                cell = seeds[row["system"]][0]
                row["settings"] = settings_text(cell.settings)
                row |= {"candidate": cell.candidate, "runs": cell.runs}
        all_rows += rows
    files = table_files(tables, all_rows, results.values())
    if sweep:
        files["sweep.csv"] = as_csv(sweep)
    return all_rows, files


@checked
@takes_urls(out="update")
def ablate(
    study: PathLike,
    data: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    *,
    seeds: Sequence[int] | None = None,
    together: bool | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Train and score every system of a study with every seed. This calls `mmcap.configure`.

    If the study has a sweep, every candidate is scored on the validation split, and only each
    system's best is then scored on the study's split.

    Args:
        study: A YAML file or a shipped name, such as "studies/elliott".
        data: The data set.
        out: The study's folder or URL, which gets the runs and the tables. Runs that are already
            scored are skipped, and unfinished ones are resumed.
        overrides: Config keys for every run, as a dict or as "KEY=VALUE" strings.
        seeds: Seeds to use in place of the study's.
        together: Whether to train a system's seeds in one program. The default is to do so on a
            GPU or TPU.
        overwrite: Whether `out` may hold other files, and tables that this study did not write
            may be replaced. Runs and their scores are kept all the same.

    Returns:
        The rows of `results.csv`.

    >>> from pathlib import Path
    >>> _ = Path("study.yaml").write_text("{systems: {mlm: elliott/mlm}, metrics: [cider]}")
    >>> small = {"model.hidden": 8, "train.max_epochs": 1}
    >>> [row["system"] for row in ablate("study.yaml", "data", "study", small, seeds=[0])]
    ['mlm']
    """
    path, dataset = locate(study), Store(data)
    dataset.verify()
    loaded = load_study(path, {} if seeds is None else {"seeds": list(seeds)})
    cells = grid(loaded, path.parent, parse_overrides(overrides), dataset)
    cells = _scaled_as_begun(cells, Path(out))
    folder, runner = StudyFolder(Path(out), overwrite), Runner(loaded, cells, dataset, Path(out))
    final = runner.stage(loaded, "scores")
    loaded = _with_installed_metrics(loaded, final.references.values())
    final = final._replace(scoring=loaded)
    names, stage = list(TABLE_FILES), None
    if swept := [cell for cell in cells if cell.settings]:
        scoring = Scoring(split=_SWEEP_SPLIT, metrics=[sweep_metric(loaded, swept)])
        names, stage = [*names, "sweep.csv"], runner.stage(scoring, "sweep")
        if loaded.split == _SWEEP_SPLIT:
            warn("the sweep chooses on the split that it reports, so its scores are too high")

    configure()
    hosts.connect()
    runs = [cell.run_name for cell in cells]
    hosts.on_lead(folder.begin, _systems(loaded, cells, has_chosen=False), runs, names)
    together = not devices.on_cpu() if together is None else together
    batch_by = "candidate" if together else "name"  # what the runs of one program have in common
    sweep = _sweep(runner, swept, stage, batch_by) if stage else []
    beaten = {row["candidate"] for row in sweep if not row["chosen"]}
    cells, results = [cell for cell in cells if cell.candidate not in beaten], {}
    for batch in _grouped(cells, batch_by):
        for cell, outcome in zip(batch, runner.outcomes(batch, final), strict=True):
            results[cell.name] = outcome.result
    rows, files = _tables(loaded, cells, results, sweep)
    hosts.on_lead(folder.finish, _systems(loaded, cells, has_chosen=True), files)
    return rows
