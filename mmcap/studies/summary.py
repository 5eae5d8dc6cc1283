"""Systems' means over seeds, the best of them, and the tests of their differences."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from mmcap.config.keys import STRICT
from mmcap.io.console import warn
from mmcap.io.errors import MmcapError
from mmcap.metrics.registry import METRICS, Scores, Totals, reducer
from mmcap.metrics.scoring import ScoreSheet
from mmcap.metrics.significance import holm, interval_or_warning, p_value, p_value_with_seeds

Row = dict[str, Any]
ControlName = Literal["image", "source", "masked", "masked+image"]


@pydantic.dataclasses.dataclass(frozen=True, config=STRICT)
class Scoring:
    """How runs are scored and compared."""

    baselines: list[str] = field(default_factory=list)
    split: str = "test"
    metrics: list[str] = field(default_factory=lambda: ["bleu4", "cider", "perplexity"])
    controls: list[ControlName] = field(default_factory=list)
    control_metric: str = "cider"
    mask_source: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    tokenizer: Literal["ptb", "unicode", "char", "none"] | None = None
    intervals: bool = False

    def control(self, name: str) -> tuple[str | None, float | None]:
        """The input that a control shuffles, and the share of source words that it masks."""
        shuffle = name.removeprefix("masked").lstrip("+") or None
        return shuffle, self.mask_source if name.startswith("masked") else None

    def control_title(self, name: str) -> str:
        shuffle, mask = self.control(name)
        parts = f"{mask:.0%} masked" if mask else "", f"shuffled {shuffle}" if shuffle else ""
        return f"{self.control_metric} ({', '.join(filter(None, parts))})"


@dataclass(frozen=True)
class Result:
    """The scores of one run, or of one file of captions."""

    lang: str
    scores: dict[str, Any]
    statistics: dict[str, np.ndarray]  # per image, for each text metric that succeeded
    controls: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    vocabulary: tuple[object, ...] = ()  # perplexities compare only where this is equal

    @classmethod
    def of_sheet(cls, sheet: ScoreSheet) -> "Result":
        rows = {name: found.rows for name, found in sheet.statistics.items()}
        return cls(sheet.references.lang, sheet.scores(), rows)


Seeds = Mapping[str, Sequence[Result]]  # for each system of a group, its results in order of seed
_Pair = tuple[frozenset[str], str]  # two systems and a metric


class _PValues(NamedTuple):
    """The fields' names are those of the columns, before the baseline's name."""

    p: float | None = None  # over images alone
    seed_p: float | None = None  # over seeds and images
    holm_p: float | None = None  # `seed_p`, corrected for the group's number of tests


def direction(metric: str) -> int | None:
    """1 if higher is better, -1 if lower is, and None for a column that ranks no systems."""
    if metric in METRICS:
        return 1 if METRICS[metric].higher_is_better else -1
    return -1 if metric == "perplexity" else None


def spread(values: Sequence[float | None]) -> Row:
    """The number of seeds, their mean and their s.d. If any value is None, so is the mean."""
    known = [value for value in values if value is not None]
    whole = 0 < len(known) == len(values)
    return {
        "seeds": len(values),
        "mean": statistics.mean(known) if whole else None,
        "sd": statistics.stdev(known) if whole and len(known) > 1 else None,
    }


def _test(metric: str, first: Sequence[Result], second: Sequence[Result]) -> _PValues:
    """No test is made of a metric without statistics, or between two languages."""
    both = [*first, *second]
    if len({run.lang for run in both}) > 1 or any(metric not in run.statistics for run in both):
        return _PValues()
    own, other = (np.stack([run.statistics[metric] for run in runs]) for runs in (first, second))
    reduce = reducer(metric, first[0].lang)
    try:
        with_seeds = p_value_with_seeds(own, other, reduce)
    except MmcapError as error:
        warn(f"{metric} is not tested: {error}")
        return _PValues()
    return _PValues(p_value(own, other, reduce) if len(own) == len(other) else None, with_seeds)


def _tests(systems: Seeds, scoring: Scoring) -> dict[_Pair, _PValues]:
    """Every system against every baseline. Two baselines against each other are one test."""
    tests: dict[_Pair, _PValues] = {}
    for baseline, system, metric in product(scoring.baselines, systems, scoring.metrics):
        pair = frozenset((system, baseline)), metric
        if system != baseline and pair not in tests:
            tests[pair] = _test(metric, systems[system], systems[baseline])
    corrected = holm([test.seed_p for test in tests.values()])
    return {pair: tests[pair]._replace(holm_p=p) for pair, p in zip(tests, corrected, strict=True)}


def _interval(metric: str, runs: Sequence[Result]) -> tuple[float | None, float | None]:
    """The 95% bootstrap interval of the mean over seeds. All seeds get the same images."""
    if any(metric not in run.statistics for run in runs):
        return None, None
    reduce = reducer(metric, runs[0].lang)

    def mean_score(totals: Totals) -> Scores:
        return np.mean([reduce(own) for own in np.split(totals, len(runs), axis=-1)], axis=0)

    rows = np.hstack([run.statistics[metric] for run in runs])
    return interval_or_warning(metric, rows, mean_score)


def _columns(scoring: Scoring, runs: Sequence[Result]) -> dict[str, list[float | None]]:
    """Each score for every seed. A file has no perplexity, and a control needs its input."""
    columns = {x: [run.scores[x] for run in runs] for x in scoring.metrics if x in runs[0].scores}
    for control in scoring.controls:
        found = [scores for run in runs if (scores := run.controls.get(control))]
        if found:
            columns[scoring.control_title(control)] = [x[scoring.control_metric] for x in found]
    return columns


def _mark_best(rows: Sequence[Row], systems: Seeds) -> None:
    """Set `best` where a column has scores that can be compared. Ties are as the table rounds."""
    for metric in {row["metric"] for row in rows}:
        scored = [row for row in rows if row["metric"] == metric and row["mean"] is not None]
        runs = [run for row in scored for run in systems[row["system"]]]
        comparable = len(scored) > 1 and len({run.lang for run in runs}) == 1
        if metric == "perplexity" and len({run.vocabulary for run in runs}) > 1:
            comparable = False
        if comparable and (sign := direction(metric)):
            best = max(sign * round(row["mean"], 1) for row in scored)
            for row in scored:
                row["best"] = sign * round(row["mean"], 1) == best


def summarise(scoring: Scoring, systems: Seeds, group: str = "all") -> list[Row]:
    """A row for each system and metric. If a metric failed for a seed, its mean is None."""
    tests, rows = _tests(systems, scoring), []
    for system, runs in systems.items():
        for metric, values in _columns(scoring, runs).items():
            row = {"group": group, "system": system, "metric": metric, **spread(values)}
            for kind, baseline in product(_PValues._fields, scoring.baselines):
                test = tests.get((frozenset((system, baseline)), metric), _PValues())
                row[f"{kind}_{baseline}"] = getattr(test, kind)
            row["best"] = False
            if scoring.intervals:
                row["low"], row["high"] = _interval(metric, runs)
            rows.append(row)
    _mark_best(rows, systems)
    return rows
