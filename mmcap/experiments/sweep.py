"""Choosing each system's best candidate on the validation split."""

import math
from collections.abc import Sequence

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError
from mmcap.base.tables import Entry
from mmcap.config.effects import flatten
from mmcap.experiments.outcome import VOCABULARY_KEYS
from mmcap.experiments.runner import Runner, Stage
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.study import Cell, Study, describe
from mmcap.experiments.summary import Row, direction, spread
from mmcap.experiments.tables import Table, score_text, title_of
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import choose

_SPLIT = "val"
_DIVERGED = "training diverged"  # how the trainer's error begins


def _metric(study: Study, swept: Sequence[Cell]) -> str:
    """The metric that chooses. Its scores must be comparable among a system's candidates."""
    names = choose([study.select] if study.select else study.metrics, MODEL_METRICS)
    if not names or direction(names[0]) is None:
        raise MmcapError("the sweep needs a metric to choose by. Give the study `select: cider`.")
    if names[0] == "perplexity":
        first: dict[tuple[str, str, str], object] = {}
        for cell in swept:
            keys = flatten(cell.config)
            for key in VOCABULARY_KEYS:
                if first.setdefault((cell.group, cell.system, key), keys[key]) != keys[key]:
                    raise MmcapError(
                        f"{key} changes the vocabulary, so perplexity cannot choose among its "
                        "values. Give the study `select: cider`."
                    )
    return names[0]


class Selection:
    """Scores the candidates of the systems that have a sweep. It never reads the test split."""

    def __init__(self, study: Study, cells: Sequence[Cell], runner: Runner) -> None:
        self._cells, self._runner = cells, runner
        self._swept = [cell for cell in cells if cell.settings]
        self._stage: Stage | None = None
        self.rows: list[Row] = []  # those of sweep.csv, one for each candidate
        if self._swept:
            scoring = Scoring(split=_SPLIT, metrics=[_metric(study, self._swept)])
            self._stage = runner.stage(scoring, "sweep")
            if study.split == _SPLIT:
                warn("the sweep chooses on the split that it reports, so its scores are too high")

    def _scores(self, stage: Stage, together: bool) -> dict[str, list[float]]:
        """Each candidate's score for every seed. One that diverged with any seed is left out."""
        (metric,) = stage.scoring.metrics
        scores: dict[str, list[float]] = {cell.candidate: [] for cell in self._swept}
        for batch in self._runner.batches(self._swept, together):
            if (candidate := batch[0].candidate) not in scores:
                continue
            try:
                outcomes = self._runner.outcomes(batch, stage)
            except MmcapError as error:
                if not str(error).startswith(_DIVERGED):
                    raise
                warn(f"{candidate} diverged, so the sweep goes on without it")
                del scores[candidate]
                continue
            for outcome in outcomes:
                if (score := outcome.scores[metric]) is None or not math.isfinite(score):
                    cause = outcome.scores.get(f"{metric}_error", f"It is {score}.")
                    raise MmcapError(f"the sweep cannot choose by {metric}. {cause}")
                scores[candidate].append(score)
        return scores

    def choose(self, together: bool) -> list[Cell]:
        """The cells of each system's best candidate, and those of the systems without a sweep."""
        if self._stage is None:
            return list(self._cells)
        (metric,), scores = self._stage.scoring.metrics, self._scores(self._stage, together)
        sign = direction(metric) or 1
        systems: dict[tuple[str, str], list[Row]] = {}
        for candidate, cell in {cell.candidate: cell for cell in self._swept}.items():
            row = {"group": cell.group, "system": cell.system, "candidate": candidate}
            row |= {"settings": describe(cell.settings), "metric": metric}
            own = spread(scores.get(candidate, []))
            systems.setdefault((cell.group, cell.system), []).append(row | own)
        for (group, system), rows in systems.items():
            if not (trained := [row for row in rows if row["mean"] is not None]):
                raise MmcapError(
                    f"every candidate of {group}-{system} diverged. Try a lower "
                    "train.learning_rate, or train.clip_norm."
                )
            best = max(trained, key=lambda row: sign * row["mean"])  # the first wins a tie
            note(f"chose {best['settings']} for {group}-{system}, by {metric} on {_SPLIT}")
            self.rows += [row | {"chosen": row is best} for row in rows]
        chosen = {row["candidate"] for row in self.rows if row["chosen"]}
        return [cell for cell in self._cells if not cell.settings or cell.candidate in chosen]

    def tables(self, group: str) -> list[Table]:
        """The group's table of candidates, if it has any."""
        rows = [row for row in self.rows if row["group"] == group]
        if not rows:
            return []
        lines = [
            {
                "system": row["system"],
                "settings": row["settings"].replace(",", ", "),
                row["metric"]: Entry(score_text(row), bold=row["chosen"]),
            }
            for row in rows
        ]
        remark = (
            f"Bold is each system's best mean {title_of(rows[0]['metric'])}. "
            "The table of scores is of those settings."
        )
        return [Table(f"{group}: sweep on the {_SPLIT} split", lines, [remark])]
