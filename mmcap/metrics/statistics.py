"""A metric as per-image statistics that add up, which is what a significance test needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Totals = Float[np.ndarray, "*any statistics"]
Scores = Float[np.ndarray, "*any"]


class MetricError(Exception):
    """One metric cannot be computed. The others still are."""


@dataclass(frozen=True)
class Measurement:
    """`reduce` turns any sum of rows into a score on the x100 scale."""

    rows: Float[np.ndarray, "images statistics"]
    reduce: Callable[[Totals], Scores]
    signature: str = ""

    @property
    def score(self) -> float:
        return float(self.reduce(self.rows.sum(axis=0)))

    @property
    def per_image(self) -> list[float]:
        return self.reduce(self.rows).tolist()


def mean(totals: Totals) -> Scores:
    return 100 * totals[..., 0] / totals[..., 1]


def averaged(scores: list[float], signature: str = "") -> Measurement:
    """For a metric whose corpus score is the mean of its image scores."""
    return Measurement(np.stack([scores, np.ones(len(scores))], axis=1), mean, signature)
