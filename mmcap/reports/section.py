"""One language's part of a report: its tables, figures and galleries, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import cosine_distances

from mmcap.base.errors import MmcapError
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.summary import summarise
from mmcap.experiments.tables import Table, score_tables, scores_table, title_of
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import METRICS
from mmcap.reports import figures
from mmcap.reports.findings import Finding, Options

SHARES = ("distinct", "copied", "cut_off")
_CURVES = {
    "train_loss": "training loss",
    "val_perplexity": "validation perplexity",
    "val_cider": "validation CIDEr",
    "val_bleu4": "validation BLEU-4",
}
_CHANGES, _QUERIES, _NEIGHBOURS = 4, 3, 4


def _neighbours(states: np.ndarray, images: Sequence[int]) -> list[list[int]]:
    """Each image, and then those whose states are nearest to its own."""
    distances = cosine_distances(states[list(images)], states)
    distances[np.arange(len(images)), list(images)] = -1
    return np.argsort(distances, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS].tolist()


class Section:
    """The first finding is the baseline's. `where` names the images, as in "the val split"."""

    def __init__(
        self, references: ReferenceSet, where: str, findings: dict[str, Finding], options: Options
    ) -> None:
        self.ids, self.references, self.lang = references.ids, references.raw, references.lang
        self.where, self.findings, self.baseline = where, findings, next(iter(findings))
        self.metric, self.metric_title = options.sentence_metric, title_of(options.sentence_metric)
        self.random = options.random_images(len(self.ids))
        self.scores = {name: self._sentence_scores(found) for name, found in findings.items()}
        self.tables = self._tables(options.scoring)
        self.neighbours = {
            name: _neighbours(states, self.random[-_QUERIES:])
            for name, states in self._states.items()
        }
        self.figures = self._figures()

    def _sentence_scores(self, finding: Finding) -> np.ndarray:
        result = finding.results[0]
        if self.metric not in result.statistics:
            cause = result.scores[f"{self.metric}_error"]
            raise MmcapError(f"choose another --sentence-metric than {self.metric}: {cause}")
        return METRICS[self.metric].reduce(result.statistics[self.metric], self.lang)

    def _tables(self, scoring: Scoring) -> dict[str, Table]:
        results = {(self.lang, name): found.results for name, found in self.findings.items()}
        rows = summarise(
            replace(scoring, controls=[], baselines=[self.baseline]), scoring.metrics, results
        )
        tables = score_tables(rows, [self.baseline], f"Scores on {len(self.ids):,} images")
        checks = summarise(
            replace(scoring, intervals=False), [scoring.control_metric, *SHARES], results
        )
        controls = scores_table([row | {"best": False} for row in checks], [], "Controls")
        return tables | {"controls": controls}

    @property
    def _states(self) -> dict[str, np.ndarray]:
        """The first states of the systems whose states differ from image to image."""
        if len(self.ids) <= _NEIGHBOURS:
            return {}
        return {
            name: found.states
            for name, found in self.findings.items()
            if found.states is not None and np.ptp(found.states, axis=0).max() > 1e-5
        }

    def _figures(self) -> dict[str, Figure]:
        histories = {name: x.histories for name, x in self.findings.items() if x.histories}
        drawn = {key: figures.curves(histories, key, label) for key, label in self.curves.items()}
        drawn["sentence_scores"] = figures.histogram(self.scores, self.metric_title)
        for number, (name, states) in enumerate(self._states.items(), 1):
            drawn[f"states_{number}"] = figures.state_map(states, self.neighbours[name])
        return drawn

    @property
    def curves(self) -> Mapping[str, str]:
        return _CURVES if any(found.histories for found in self.findings.values()) else {}

    @property
    def signatures(self) -> dict[str, str]:
        return {name: x.results[0].scores["signature"] for name, x in self.findings.items()}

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
        return list(dict.fromkeys(x.sources[image] for x in self.findings.values() if x.sources))

    @property
    def all_images(self) -> dict[str, Any]:
        """What the page's script needs to search and sort every image."""
        scores = np.stack(list(self.scores.values()), axis=1)
        images = [
            {
                "id": str(image),
                "captions": [found.captions[row] for found in self.findings.values()],
                "scores": scores[row].round(2).tolist(),
                "references": list(self.references[row]),
                "sources": self.sources(row),
            }
            for row, image in enumerate(self.ids)
        ]
        systems = list(self.findings)
        return {
            "systems": systems,
            "metric": self.metric_title,
            "lang": self.lang,
            "images": images,
        }

    def captions_table(self, images: Sequence[int]) -> list[dict[str, Any]]:
        """A row for each of these images and each system."""
        return [
            {
                "image": self.ids[image],
                "system": name,
                "caption": found.captions[image],
                self.metric: round(float(self.scores[name][image]), 1),
            }
            for image in images
            for name, found in self.findings.items()
        ]
