"""The report's figures."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from mmcap.runs.history import History

Scores = Float[np.ndarray, " images"]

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


def change_by_bin(baseline: Scores, other: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The baseline's bins, their counts, and the other's mean change in each; NaN if empty."""
    counts, edges = np.histogram(baseline, _BINS)
    totals = np.histogram(baseline, edges, weights=other - baseline)[0]
    return edges, counts, np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def histogram(scores: Mapping[str, Scores], metric: str) -> Figure:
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
        axes.scatter(
            x[image],
            y[image],
            s=110,
            color=f"C{number}",
            marker="*",
            edgecolors="black",
            linewidths=0.5,
        )
        axes.annotate(
            "ABCDEFGH"[number],
            (x[image], y[image]),
            (6, 6),
            textcoords="offset points",
            weight="bold",
        )
    axes.axis("off")
    return figure


def rendered(figure: Figure, kind: str) -> bytes:
    """As "svg" or "pdf"."""
    content = BytesIO()
    figure.savefig(
        content, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
    )
    return content.getvalue()
