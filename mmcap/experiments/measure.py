"""Scoring a finished run, with its controls."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.data.store import Split
from mmcap.evaluation.controls import Controls
from mmcap.evaluation.evaluate import evaluate_split
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.scoring import Scoring
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet
from mmcap.runs.history import best_epoch
from mmcap.text.tokenizer import tokenizer_for


def one_tokenizer(own: Mapping[str, str | None], lang: str, advice: str) -> str:
    """The tokeniser that runs share. `own` has each run's, with None for the language's default."""
    users = {tokenizer_for(name, lang).name: run for run, name in own.items()}
    if len(users) > 1:
        listed = " and ".join(f"{run} with {name}" for name, run in users.items())
        raise MmcapError(
            f"scores on different tokens cannot be compared, but this would score {listed}. "
            f"{advice}"
        )
    return next(iter(users))


def measure(
    request: Request,
    split: Split,
    references: ReferenceSet,
    scoring: Scoring,
    out: Path | None = None,
) -> tuple[Outcome, list[str]]:
    """The run's scores, and its captions, which also go to `out`."""
    run, task = request.models[0].run, request.task
    run.warn_if_trained_on(split)
    texts, report = evaluate_split(request, split, references, scoring.metrics, out=out)
    for metric, cause in report.failures.items():
        warn(f"{run.path}: {metric} failed: {cause}")
    controls: dict[str, Any] = dict.fromkeys(scoring.controls)
    for name in controls:
        control = Controls(*scoring.control(name))
        if not control.unread(run, task):
            _, sheet = evaluate_split(request, split, references, [scoring.control_metric], control)
            controls[name] = sheet.scores()
    history = run.history()
    training = {
        "epochs": len(history),
        "best_epoch": best_epoch(history)["epoch"],
        "seconds": round(sum(line["train_seconds"] + line["val_seconds"] for line in history)),
    }
    rows = {name: found.rows for name, found in report.statistics.items()}
    config = replace(run.config, data=replace(run.config.data, target=task.lang))
    scores, fingerprint = report.scores(), run.fingerprint
    return Outcome(
        run.path, config, fingerprint, split.name, training, scores, controls, rows
    ), texts
