"""What a metric consists of, and the table of all metrics by name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmcap.io.errors import MmcapError
from mmcap.io.validation import checked
from mmcap.metrics.references import ReferenceSet

Totals = Float[np.ndarray, "*any statistics"]
Scores = Float[np.ndarray, "*any"]

# The keys that every result has, and the scores that need the model and not only its captions.
ALWAYS = ("images", "signature")
MODEL_METRICS = ("perplexity", "distinct", "cut_off", "unknown_words")


class MetricError(MmcapError):
    """One metric cannot be computed. The others still are, and the result gives this cause."""


class Statistics(NamedTuple):
    """A row of numbers for each image, and the settings that belong in the score's signature."""

    rows: Float[np.ndarray, "images statistics"]
    signature: str = ""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric, as statistics that add up over images and a function of their sums.

    In this form any set of images can be scored again at little cost, which per-image scores and
    significance tests rely on.

    Attributes:
        name: The key of its score, in lower case.
        statistics: Takes a caption for each image and the `ReferenceSet`. Returns `Statistics`.
        reduce: Takes sums of those rows, of shape (..., statistics), and the language code.
            Returns scores of shape (...).
        higher_is_better: The direction in which `train.select` looks for the best epoch.
        check: Takes the `ReferenceSet`, and raises `MetricError` if the metric cannot work. It
            runs before decoding, so that a missing program is reported at once.
    """

    name: str
    statistics: Callable[[Sequence[str], ReferenceSet], Statistics]
    reduce: Callable[[Totals, str], Scores]
    higher_is_better: bool
    check: Callable[[ReferenceSet], object] | None = None

    def __post_init__(self) -> None:
        if not (callable(self.statistics) and callable(self.reduce)):
            raise TypeError(f"the statistics and reduce of {self.name!r} must be functions.")
        if not (self.check is None or callable(self.check)):
            raise TypeError(f"the check of {self.name!r} must be a function or None.")
        if not isinstance(self.higher_is_better, bool):
            raise TypeError(f"higher_is_better of {self.name!r} must be True or False.")
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise MmcapError(
                f"a metric's name has lower-case letters, digits and _, not {self.name!r}."
            )


METRICS: dict[str, Metric] = {}


def reducer(name: str, lang: str) -> Callable[[Totals], Scores]:
    return lambda totals: METRICS[name].reduce(totals, lang)


@checked
def register(metric: Metric) -> None:
    """Make a metric available to `score`, `evaluate`, studies and `train.select`.

    >>> from mmcap import metrics
    >>> def lengths(captions, references):
    ...     return metrics.per_image([len(caption.split()) < 3 for caption in captions])
    >>> metrics.register(
    ...     metrics.Metric(
    ...         name="too_short", statistics=lengths, reduce=metrics.mean, higher_is_better=False
    ...     )
    ... )
    >>> scores = metrics.score(["a dog", "a black cat"], ["a dog", "a cat"], metrics="too_short")
    >>> scores["too_short"]
    50.0
    """
    if metric.name in (*METRICS, *ALWAYS, *MODEL_METRICS):
        raise MmcapError(f"there is already a metric named {metric.name}. Choose another name.")
    METRICS[metric.name] = metric


@checked
def per_image(scores: Sequence[float | bool], signature: str = "") -> Statistics:
    """The statistics of a metric that averages one score for each image. Reduce them by `mean`.

    >>> per_image([0.5, 0.25]).rows.tolist()
    [[0.5, 1.0], [0.25, 1.0]]
    """
    return Statistics(np.stack([scores, np.ones(len(scores))], axis=1), signature)


@checked
def mean(totals: np.ndarray, lang: str = "") -> Scores:
    """The mean of the scores given to `per_image`, times 100.

    >>> float(mean(per_image([0.5, 0.25]).rows.sum(axis=0)))
    37.5
    """
    return 100 * totals[..., 0] / totals[..., 1]
