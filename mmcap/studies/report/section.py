"""One language's part of a report: its figures, tables and galleries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE
from sklearn.metrics.pairwise import cosine_distances

from mmcap.io.errors import MmcapError
from mmcap.metrics.registry import METRICS
from mmcap.runs.metadata import History
from mmcap.studies.outputs import TextTable, score_tables, scores_table, title_of
from mmcap.studies.report.systems import Finding, ReportOptions, Subject
from mmcap.studies.summary import Scoring, summarise

ImageScores = Float[np.ndarray, " images"]

# Users' names are no formulas, PDFs embed real fonts, and the same figure gives the same bytes.
STYLE = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "mmcap",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_SIZE, _BINS = (4.4, 3.2), 10
_STAR: dict[str, Any] = {"s": 110, "marker": "*", "edgecolors": "black", "linewidths": 0.5}
SHARES = ("distinct", "copied", "cut_off")
_CURVES = {
    "train_loss": "training loss",
    "val_perplexity": "validation perplexity",
    "val_cider": "validation CIDEr",
    "val_bleu4": "validation BLEU-4",
}
_CHANGES, _QUERIES, _NEIGHBOURS = 4, 3, 4


def _canvas(size: tuple[float, float] = _SIZE) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots()


def _legend(figure: Figure, handles: Sequence, names: Sequence[str]) -> None:
    short = [name if len(name) <= 28 else f"…{name[-27:]}" for name in names]
    figure.legend(handles, short, loc="outside lower center", ncols=2, frameon=False)


def curves(histories: Mapping[str, Sequence[History]], key: str, label: str) -> Figure:
    """One line for each seed, and one colour for each system."""
    (figure, axes), handles = _canvas(), []
    for colour, seeds in enumerate(histories.values()):
        for history in seeds:
            values = [line[key] for line in history]
            # No epoch is best if none beat the weights that the run started from.
            best = [n for n, line in enumerate(history) if line["best"]][-1:]
            style = {"color": f"C{colour}", "marker": "o", "markevery": best, "markersize": 4}
            (line,) = axes.plot(range(1, len(values) + 1), values, linewidth=1.2, **style)  # type: ignore[arg-type]
        handles.append(line)
    axes.set(xlabel="epoch", ylabel=label)
    if key == "val_perplexity":  # the first epochs would flatten the rest
        ends = [min(line[key] for line in one) for seeds in histories.values() for one in seeds]
        axes.set_ylim(0.9 * min(ends), min(axes.get_ylim()[1], 2 * max(ends)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, handles, list(histories))
    return figure


def change_by_bin(
    baseline: ImageScores, other: ImageScores
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The baseline's bins, their counts, and the other's mean change in each; NaN if empty."""
    rounded = baseline.round(6)  # scores that differ only by rounding leave no room for bins
    counts, edges = np.histogram(rounded, _BINS)
    totals = np.histogram(rounded, edges, weights=other - baseline)[0]
    return edges, counts, np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def histogram(scores: Mapping[str, ImageScores], metric: str) -> Figure:
    """The first system's sentence scores, and below them each other's change in every bin."""
    (name, baseline), *others = scores.items()
    figure = Figure((_SIZE[0] * 1.4, _SIZE[1] * (1.5 if others else 1)), layout="constrained")
    panels = figure.subplots(1 + bool(others), sharex=True, squeeze=False)[:, 0]
    edges, counts, _ = change_by_bin(baseline, baseline)
    centres, width = (edges[1:] + edges[:-1]) / 2, 0.9 * (edges[1] - edges[0])
    handles = [panels[0].bar(centres, counts, width, color="C0")]
    panels[0].set(ylabel="images")
    for place, (_, own) in enumerate(others):
        x = centres + width * ((place + 0.5) / len(others) - 0.5)
        change = change_by_bin(baseline, own)[2]
        handles.append(panels[1].bar(x, change, width / len(others), color=f"C{place + 1}"))
        panels[1].axhline(0, color="black", linewidth=0.6)
        panels[1].set(ylabel=f"mean change in {metric}")
    panels[-1].set(xlabel=f"sentence {metric} of {name}")
    _legend(figure, handles, list(scores))
    return figure


def state_map(
    states: Float[np.ndarray, "images hidden"], groups: Sequence[Sequence[int]]
) -> Figure:
    """t-SNE of the states. Each group is an image, drawn as a star, and its neighbours."""
    tsne = TSNE(perplexity=min(30, (len(states) - 1) / 3), max_iter=500, random_state=0)
    (x, y), (figure, axes) = tsne.fit_transform(states).T, _canvas((3.6, 3.6))
    axes.scatter(x, y, s=5, color="0.75", linewidths=0)
    for number, (image, *near) in enumerate(groups):
        axes.scatter(x[near], y[near], s=22, color=f"C{number}", linewidths=0)
        axes.scatter(x[image], y[image], color=f"C{number}", **_STAR)
        letter, place = "ABCDEFGH"[number], (x[image], y[image])
        axes.annotate(letter, place, (6, 6), textcoords="offset points", weight="bold")
    axes.axis("off")
    return figure


def rendered(figure: Figure, kind: str) -> bytes:
    """As "svg" or "pdf"."""
    content, undated = BytesIO(), {"Date" if kind == "svg" else "CreationDate": None}
    figure.savefig(content, format=kind, metadata=undated)
    return content.getvalue()


def _neighbours(states: np.ndarray, images: Sequence[int]) -> list[list[int]]:
    """Each image, and then those whose states are nearest to its own."""
    distances = cosine_distances(states[list(images)], states)
    distances[np.arange(len(images)), list(images)] = -1
    return np.argsort(distances, axis=1, kind="stable")[:, : 1 + _NEIGHBOURS].tolist()


class Section:
    """The first finding is the baseline's."""

    def __init__(self, subject: Subject, options: ReportOptions) -> None:
        findings = {name: subject.finding(one, options) for name, one in subject.systems.items()}
        references = subject.references
        self.ids, self.references, self.lang = references.ids, references.raw, references.lang
        self.where, self.findings, self.baseline = subject.where, findings, next(iter(findings))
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

    def _tables(self, scoring: Scoring) -> dict[str, TextTable]:
        results = {name: found.results for name, found in self.findings.items()}
        rows = summarise(replace(scoring, controls=[], baselines=[self.baseline]), results)
        tables = score_tables(rows, [self.baseline], f"Scores on {len(self.ids):,} images")
        shares = [scoring.control_metric, *SHARES]
        checks = summarise(replace(scoring, metrics=shares, intervals=False), results)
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
        drawn = {key: curves(histories, key, label) for key, label in self.curves.items()}
        drawn["sentence_scores"] = histogram(self.scores, self.metric_title)
        for number, (name, states) in enumerate(self._states.items(), 1):
            drawn[f"states_{number}"] = state_map(states, self.neighbours[name])
        return drawn

    @property
    def curves(self) -> Mapping[str, str]:
        """Those that all runs have. A run that validates on one image has no CIDEr."""
        runs = [history for found in self.findings.values() for history in found.histories]
        lines = [line for history in runs for line in history]
        return {key: x for key, x in _CURVES.items() if runs and all(key in one for one in lines)}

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
        systems, metric = list(self.findings), self.metric_title
        return {"systems": systems, "metric": metric, "lang": self.lang, "images": images}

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
