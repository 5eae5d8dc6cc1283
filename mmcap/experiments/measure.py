"""Scoring a finished run, with its controls."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.base.console import warn
from mmcap.data.store import Split
from mmcap.evaluation.evaluate import evaluate_split
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.study import Scoring
from mmcap.inference.request import Request
from mmcap.metrics.references import ReferenceSet
from mmcap.runs.history import best_epoch
from mmcap.runs.run import Trained
from mmcap.runs.tasks import task_for


def measure(
    trained: Trained,
    split: Split,
    references: ReferenceSet,
    request: Request,
    scoring: Scoring,
    out: Path | None = None,
) -> tuple[Outcome, list[str]]:
    """The run's scores, and its captions, which also go to `out`."""
    run, job = trained.run, ([trained], split, references)
    texts, report = evaluate_split(*job, request, scoring.metrics, out)
    for metric, cause in report.failures.items():
        warn(f"{run.path}: {metric} failed: {cause}")
    task = task_for(run.config, split, request.lang, request.without)
    controls: dict[str, Any] = dict.fromkeys(scoring.controls)
    for name in controls:
        spoilt = replace(request, controls=scoring.control(name)[1])
        if not spoilt.controls.unread(run, task):
            controls[name] = evaluate_split(*job, spoilt, [scoring.control_metric])[1].scores()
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
