"""One language's part of a report: its tables, figures and galleries, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import cosine_distances

from mmcap.base.errors import MmcapError
from mmcap.data.store import Dataset, Split
from mmcap.experiments.study import Scoring
from mmcap.experiments.tables import Table, summarise, tables_of
from mmcap.metrics.references import ReferenceSet, ptb
from mmcap.metrics.registry import METRICS
from mmcap.reports import figures
from mmcap.reports.findings import Finding, SystemScorer
from mmcap.reports.systems import Systems
from mmcap.runs.tasks import resolve_task

SHARES = ("distinct", "copied", "cut_off")
_CURVES = {
    "train_loss": "training loss",
    "val_perplexity": "validation perplexity",
    "val_cider": "validation CIDEr",
    "val_bleu4": "validation BLEU-4",
}
_RANDOM, _CHANGES, _ATTENDED, _QUERIES, _NEIGHBOURS = 8, 4, 4, 3, 4


@dataclass(frozen=True)
class Options:
    scoring: Scoring
    sentence_metric: str
    beam: int | None
    seed: int
    checkpoint: str | int


def _neighbours(states: np.ndarray, images: Sequence[int]) -> list[list[int]]:
    """Each image, and then those whose states are nearest to its own."""
    distances = cosine_distances(states[list(images)], states)
    distances[np.arange(len(images)), list(images)] = -1
    return np.argsort(distances, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS].tolist()


def _common_split(systems: Systems, data: Dataset, name: str, lang: str) -> Split:
    split = data.split(name)
    sources = {resolve_task(runs[0].config, split, lang).source for runs in systems.values()}
    return split.having(lang, *sorted(filter(None, sources)))


class Section:
    def __init__(self, lang: str, systems: Systems, data: Dataset, options: Options) -> None:
        self.lang, self.metric, self.baseline = lang, options.sentence_metric, next(iter(systems))
        self.split = split = _common_split(systems, data, options.scoring.split, lang)
        self.references, training = split.captions(lang), None
        if "train" in data.split_names:
            training = frozenset(
                ptb(x) for own in data.split("train").texts for x in own.get(lang, ())
            )
        self.random = np.random.default_rng(options.seed).permutation(len(split))[:_RANDOM].tolist()
        scoring, references = options.scoring, ReferenceSet(split.ids, self.references, lang)
        measured = replace(scoring, metrics=[*scoring.metrics, "distinct", "cut_off"])
        scorer = SystemScorer(
            split,
            references,
            measured,
            options.beam,
            training,
            self.random[:_ATTENDED],
            options.checkpoint,
        )
        self.findings = {name: scorer(runs) for name, runs in systems.items()}
        self.scores = {name: self._sentence_scores(x) for name, x in self.findings.items()}
        self.tables = self._tables(scoring, [x for x in SHARES if x != "copied" or training])
        self.neighbours = {
            name: _neighbours(found.states, self.random[-_QUERIES:])
            for name, found in self.findings.items()
            if len(split) > _NEIGHBOURS and np.ptp(found.states, axis=0).max() > 1e-5
        }
        self.figures = self._figures()

    def _sentence_scores(self, finding: Finding) -> np.ndarray:
        outcome = finding.outcomes[0]
        if self.metric not in outcome.statistics:
            cause = outcome.scores[f"{self.metric}_error"]
            raise MmcapError(f"choose another --sentence-metric than {self.metric}: {cause}")
        return METRICS[self.metric].reduce(outcome.statistics[self.metric], self.lang)

    def _tables(self, scoring: Scoring, shares: Sequence[str]) -> dict[str, Table]:
        outcomes = {(self.lang, name): found.outcomes for name, found in self.findings.items()}
        plain = replace(scoring, controls=[], baselines=[self.baseline])
        scores, tests = tables_of(plain, summarise(plain, scoring.metrics, outcomes))
        checks = summarise(scoring, [scoring.control_metric, *shares], outcomes)
        return {"scores": scores, "significance": tests, "controls": tables_of(scoring, checks)[0]}

    def _figures(self) -> dict[str, Figure]:
        histories = {name: found.histories for name, found in self.findings.items()}
        drawn = {key: figures.curves(histories, key, label) for key, label in _CURVES.items()}
        drawn["sentence_scores"] = figures.histogram(self.scores, self.metric)
        for number, (name, groups) in enumerate(self.neighbours.items(), 1):
            drawn[f"states_{number}"] = figures.state_map(self.findings[name].states, groups)
        return drawn

    @property
    def curves(self) -> Mapping[str, str]:
        return _CURVES

    @property
    def signatures(self) -> dict[str, str]:
        return {name: x.outcomes[0].scores["signature"] for name, x in self.findings.items()}

    @property
    def changes(self) -> dict[str, dict[str, list[int]]]:
        """For each other system, the images on which it gains and loses most."""
        changes = {}
        for name in list(self.scores)[1:]:
            gain = self.scores[name] - self.scores[self.baseline]
            order = np.argsort(gain, kind="stable").tolist()
            changes[name] = {
                "gains": [image for image in order[::-1][:_CHANGES] if gain[image] > 0],
                "losses": [image for image in order[:_CHANGES] if gain[image] < 0],
            }
        return changes

    def sources(self, image: int) -> list[str]:
        """The sentences that the systems read."""
        languages = dict.fromkeys(found.source for found in self.findings.values())
        return [self.split.texts[image][lang][0] for lang in languages if lang]

    def captions_table(self, images: Sequence[int]) -> list[dict[str, Any]]:
        """A row for each of these images and each system."""
        return [
            {
                "image": self.split.ids[image],
                "system": name,
                "caption": found.captions[image],
                self.metric: round(float(self.scores[name][image]), 1),
            }
            for image in images
            for name, found in self.findings.items()
        ]
