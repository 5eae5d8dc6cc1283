"""A study's means, deviations and p-values, as Markdown, CSV and LaTeX."""

import csv
import statistics
from collections.abc import Iterator, Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from mmcap.experiments.outcome import Outcome
from mmcap.experiments.study import Study
from mmcap.files import write_text
from mmcap.metrics.scoring import reducer
from mmcap.metrics.significance import p_value

Row = dict[str, Any]
Outcomes = Mapping[tuple[str, str], Sequence[Outcome]]  # by group and system, in order of seed


def _p(metric: str, first: Sequence[Outcome], second: Sequence[Outcome]) -> float | None:
    """None where there is nothing to compare: no statistics, or captions in different languages."""
    both = [*first, *second]
    languages = {outcome.config.language for outcome in both}
    if first is second or len(languages) > 1 or any(metric not in o.statistics for o in both):
        return None
    own, other = (np.stack([o.statistics[metric] for o in runs]) for runs in (first, second))
    return p_value(own, other, reducer(metric, languages.pop()))


def summarise(study: Study, metrics: Sequence[str], outcomes: Outcomes) -> list[Row]:
    """A row for each group, system and metric. If a metric failed for a seed, its mean is None."""
    rows = []
    for (group, system), runs in outcomes.items():
        columns = {metric: [run.scores[metric] for run in runs] for metric in metrics}
        for control in study.controls:
            if found := [
                scores[study.control_metric] for run in runs if (scores := run.controls[control])
            ]:
                columns[study.control(control)[0]] = found
        for metric, values in columns.items():
            whole = None not in values
            rows.append(
                {
                    "group": group,
                    "system": system,
                    "metric": metric,
                    "seeds": len(values),
                    "mean": statistics.mean(values) if whole else None,
                    "sd": statistics.stdev(values) if whole and len(values) > 1 else None,
                    **{
                        f"p_{name}": _p(metric, runs, outcomes[group, name])
                        for name in study.baselines
                    },
                }
            )
    return rows


def _cell(row: Row) -> str:
    if row["mean"] is None:
        return "failed"
    return f"{row['mean']:.1f}" + ("" if row["sd"] is None else f" ± {row['sd']:.1f}")


def _tables(study: Study, rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """For each group, its scores and then its p-values, each with a title."""
    for group in study.groups:
        scores: dict[str, Row] = {}
        tests: dict[tuple[str, str], Row] = {}
        for row in (row for row in rows if row["group"] == group):
            system = row["system"]
            scores.setdefault(system, {"system": system})[row["metric"]] = _cell(row)
            for name in study.baselines:
                if (p := row[f"p_{name}"]) is not None:
                    line = tests.setdefault((name, system), {"system": system, "against": name})
                    line[row["metric"]] = f"{p:.4f}"
        seeds = f"mean ± s.d. of {len(study.seeds)} seeds" if study.seeds[1:] else "one seed"
        yield f"{group}: {study.split} split, {seeds}", list(scores.values())
        if tests:
            ordered = sorted(
                tests.values(), key=lambda line: study.baselines.index(line["against"])
            )
            yield f"{group}: p-values by approximate randomisation", ordered


def write_tables(folder: Path, study: Study, rows: Sequence[Row], outcomes: Outcomes) -> None:
    signatures = sorted({run.scores["signature"] for runs in outcomes.values() for run in runs})
    for suffix, style, heading, remark in (
        ("md", "github", "## {}\n\n", "`{}`\n\n"),
        ("tex", "latex_booktabs", "% {}\n", "% {}\n"),
    ):
        tables = [
            heading.format(title)
            + tabulate(table, "keys", style, missingval="-", disable_numparse=True)
            + "\n\n"
            for title, table in _tables(study, rows)
        ]
        remarks = [remark.format(" ".join(signature.split())) for signature in signatures]
        write_text(folder / f"results.{suffix}", "".join(tables + remarks).rstrip() + "\n")
    text = StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {"mean": "failed"} if row["mean"] is None else row for row in rows)
    write_text(folder / "results.csv", text.getvalue())
