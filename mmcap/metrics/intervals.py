"""Confidence intervals for a corpus score, by the bootstrap over images."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from mmcap.metrics.registry import MetricError, Scores, Totals

_RESAMPLES = 1000
SIGNATURE = f"intervals:95%,bootstrap={_RESAMPLES}"


def bootstrap_interval(
    rows: Float[np.ndarray, "images statistics"],
    reduce: Callable[[Totals], Scores],
    resamples: int = _RESAMPLES,
    seed: int = 0,
) -> tuple[float, float]:
    """The 95% percentile interval of a score, from resampling the images with replacement.

    It shows how much the score depends on the choice of test images, and not how much it would
    change with another training seed.

    Args:
        rows: A metric's statistics for each image.
        reduce: Turns sums of statistics, of shape (..., statistics), into scores of shape (...).
        resamples: How many sets of images to draw.
        seed: Seeds the draws. With the same seed, every metric is scored on the same sets.

    >>> from mmcap.metrics import mean, per_image
    >>> low, high = bootstrap_interval(per_image([0.0, 1.0] * 200).rows, mean)
    >>> round(low), round(high)
    (45, 55)
    """
    random, images = np.random.default_rng(seed), len(rows)
    if images < 2:
        raise MetricError("resampling needs at least two images.")
    totals = [
        np.bincount(random.integers(images, size=images), minlength=images) @ rows
        for _ in range(resamples)
    ]
    scores = reduce(np.stack(totals))
    if not np.isfinite(scores).all():
        raise MetricError("the score is not finite for some sets of images.")
    low, high = np.percentile(scores, [2.5, 97.5])
    return float(low), float(high)
