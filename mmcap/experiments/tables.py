"""A study's means, deviations and p-values, as Markdown, CSV and LaTeX."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from mmcap.base.files import write_text
from mmcap.base.tables import as_csv, as_latex
from mmcap.experiments.outcome import Outcome
from mmcap.experiments.study import Scoring, Study
from mmcap.metrics.registry import METRICS
from mmcap.metrics.significance import p_value

Row = dict[str, Any]
Table = list[Row]
Outcomes = Mapping[tuple[str, str], Sequence[Outcome]]  # by group and system, in order of seed


def _p(metric: str, first: Sequence[Outcome], second: Sequence[Outcome]) -> float | None:
    """None where there is nothing to pair: no statistics, another language, or fewer seeds."""
    both = [*first, *second]
    languages = {outcome.config.language for outcome in both}
    unlike = len(languages) > 1 or len(first) != len(second)
    if first is second or unlike or any(metric not in o.statistics for o in both):
        return None
    own, other = (np.stack([o.statistics[metric] for o in runs]) for runs in (first, second))
    lang = languages.pop()
    return p_value(own, other, lambda totals: METRICS[metric].reduce(totals, lang))


def summarise(study: Scoring, metrics: Sequence[str], outcomes: Outcomes) -> list[Row]:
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


def tables_of(scoring: Scoring, rows: Sequence[Row]) -> tuple[Table, Table]:
    """One group's scores, and its p-values."""
    scores: dict[str, Row] = {}
    tests: dict[tuple[str, str], Row] = {}
    for row in rows:
        system = row["system"]
        scores.setdefault(system, {"system": system})[row["metric"]] = _cell(row)
        for name in scoring.baselines:
            if (p := row[f"p_{name}"]) is not None:
                line = tests.setdefault((name, system), {"system": system, "against": name})
                line[row["metric"]] = f"{p:.4f}"
    ordered = sorted(tests.values(), key=lambda line: scoring.baselines.index(line["against"]))
    return list(scores.values()), ordered


def _titled(study: Study, rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    seeds = f"mean ± s.d. of {len(study.seeds)} seeds" if study.seeds[1:] else "one seed"
    for group in study.groups:
        scores, tests = tables_of(study, [row for row in rows if row["group"] == group])
        yield f"{group}: {study.split} split, {seeds}", scores
        if tests:
            yield f"{group}: p-values by approximate randomisation", tests


def _as_markdown(table: Table) -> str:
    return tabulate(table, "keys", "github", missingval="-", disable_numparse=True) + "\n"


def write_tables(folder: Path, study: Study, rows: Sequence[Row], outcomes: Outcomes) -> None:
    signatures = sorted({run.scores["signature"] for runs in outcomes.values() for run in runs})
    for suffix, render, heading, remark in (
        ("md", _as_markdown, "## {}\n\n", "`{}`\n\n"),
        ("tex", as_latex, "% {}\n", "% {}\n"),
    ):
        tables = [
            f"{heading.format(title)}{render(table)}\n" for title, table in _titled(study, rows)
        ]
        remarks = [remark.format(" ".join(signature.split())) for signature in signatures]
        write_text(folder / f"results.{suffix}", "".join(tables + remarks).rstrip() + "\n")
    marked = [row | {"mean": "failed"} if row["mean"] is None else row for row in rows]
    write_text(folder / "results.csv", as_csv(marked))
