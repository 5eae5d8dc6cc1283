"""Scoring a model on a split, with its controls."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.data.store import Split
from mmcap.distributed import hosts
from mmcap.inference.evaluation import Controls, Evaluation
from mmcap.inference.inputs import tasks_for
from mmcap.inference.model import Model
from mmcap.ingest.results import write_results
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError
from mmcap.metrics.references import ReferenceSet
from mmcap.studies.summary import Result, Scoring
from mmcap.text.tokenizer import tokenizer_for


def one_tokenizer(own: Iterable[tuple[str, str | None]], lang: str, advice: str) -> str:
    """The tokeniser that runs share. `own` has each run's name and tokeniser, if it chose one."""
    users = {tokenizer_for(name, lang).name: run for run, name in own}
    if len(users) > 1:
        listed = " and ".join(f"{run} with {name}" for name, run in users.items())
        raise MmcapError(
            f"scores on different tokens cannot be compared, but this would score {listed}. "
            f"{advice}"
        )
    return next(iter(users))


def measure(
    model: Model, split: Split, references: ReferenceSet, scoring: Scoring, out: Path | None = None
) -> tuple[Result, list[str]]:
    """The model's scores, and its captions, which also go to `out`."""
    tasks, options = tasks_for(model, split, references.lang), model.options
    evaluation = Evaluation(model, split, tasks, references)
    evaluation.warn_of_flattery(model)

    def keep(results: list[dict[str, Any]]) -> None:
        if out is not None:
            hosts.on_lead(write_results, out, results, None)

    texts, sheet = evaluation.score(model, options, scoring.metrics, keep)
    for metric, cause in sheet.failures.items():
        warn(f"{model.name}: {metric} failed: {cause}")
    controls: dict[str, Any] = dict.fromkeys(scoring.controls)
    for name in controls:
        control = Controls(*scoring.control(name))
        if not control.unread(model, tasks[0]):
            spoilt = Evaluation(model, split, tasks, references, control)
            controls[name] = spoilt.score(model, options, [scoring.control_metric])[1].scores()
    vocabulary = (model.config.data.rare_words, *model.vocabulary.tokens)
    return replace(Result.of_sheet(sheet), controls=controls, vocabulary=vocabulary), texts
