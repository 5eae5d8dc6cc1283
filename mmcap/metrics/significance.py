"""Tests of the difference between two systems, and the correction for making many of them."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from mmcap.io.console import warn
from mmcap.io.errors import MmcapError
from mmcap.metrics.registry import MetricError, Scores, Totals

Rows = Float[np.ndarray, "images statistics"]
Runs = Float[np.ndarray, "seeds images statistics"]
Reduce = Callable[[Totals], Scores]  # from sums of statistics, (..., statistics), to scores, (...)

_TRIALS_AT_ONCE = 500
_TIE = 1e-9  # scores this close are equal but for rounding
_RESAMPLES = 1000
SIGNATURE = f"intervals:95%,bootstrap={_RESAMPLES}"


def bootstrap_interval(rows: Rows, reduce: Reduce) -> tuple[float, float]:
    """The 95% percentile interval of a score, from resampling the images with replacement.

    It shows how much the score depends on the choice of test images, and not how much it would
    change with another training seed. Every metric is scored on the same seeded sets of images.

    >>> from mmcap.metrics import mean, per_image
    >>> low, high = bootstrap_interval(per_image([0.0, 1.0] * 200).rows, mean)
    >>> round(low), round(high)
    (45, 55)
    """
    random, images = np.random.default_rng(0), len(rows)
    if images < 2:
        raise MetricError("resampling needs at least two images.")
    totals = [
        np.bincount(random.integers(images, size=images), minlength=images) @ rows
        for _ in range(_RESAMPLES)
    ]
    scores = reduce(np.stack(totals))
    if not np.isfinite(scores).all():
        raise MetricError("the score is not finite for some sets of images.")
    low, high = np.percentile(scores, [2.5, 97.5])
    return float(low), float(high)


def interval_or_warning(name: str, rows: Rows, reduce: Reduce) -> tuple[float | None, float | None]:
    try:
        return bootstrap_interval(rows, reduce)
    except MetricError as error:
        warn(f"{name} has no interval: {error}")
        return None, None


def p_value(
    first: Runs, second: Runs, reduce: Reduce, trials: int = 10_000, seed: int = 0
) -> float:
    """The p-value of a paired approximate randomisation test over images, as in MultEval.

    It asks whether these particular runs differ, and takes no account of how much a system's
    score varies from seed to seed. To compare systems, use `p_value_with_seeds`.

    Run k of one system is paired with run k of the other. A trial swaps the two outputs for each
    image of each pair with probability one half, and scores every run again as a corpus.
    """
    random = np.random.default_rng(seed)
    totals = first.sum(axis=1)[:, None], second.sum(axis=1)[:, None]

    def gap(moved: np.ndarray | float) -> np.ndarray:
        return np.abs((reduce(totals[0] + moved) - reduce(totals[1] - moved)).mean(axis=0))

    observed = gap(0.0)[0] - _TIE
    as_large = 0
    for done in range(0, trials, _TRIALS_AT_ONCE):
        shape = (len(first), min(_TRIALS_AT_ONCE, trials - done), first.shape[1])
        swapped = random.integers(2, size=shape).astype(float)
        as_large += int((gap(swapped @ (second - first)) >= observed).sum())
    return (as_large + 1) / (trials + 1)


def _check_runs(first: Runs, second: Runs) -> None:
    same_images = first.ndim == second.ndim == 3 and first.shape[1:] == second.shape[1:]
    if not same_images or first.size == 0 or second.size == 0:
        raise MmcapError(
            "both systems need statistics of shape (seeds, images, statistics) for the same "
            f"images, but their shapes are {first.shape} and {second.shape}."
        )


def _seed_error(
    first: Float[np.ndarray, " seeds"], second: Float[np.ndarray, " other_seeds"]
) -> tuple[float, float]:
    """The standard error that seeds give the gap in mean score, and its degrees of freedom."""
    fewer, more = sorted((first, second), key=len)
    if len(more) == 1:
        return 0.0, 1.0
    if len(fewer) == 1:  # the single run is assumed to vary as much as the other system's runs
        return float(more.std(ddof=1) * np.sqrt(1 + 1 / len(more))), len(more) - 1
    variances = np.array([scores.var(ddof=1) / len(scores) for scores in (fewer, more)])
    error = float(np.sqrt(variances.sum()))
    # Welch's degrees of freedom reject too often if the system with fewer seeds varies more.
    # Those of the smaller sample are safe whatever the variances are.
    if len(fewer) < len(more) or error < _TIE:
        return error, len(fewer) - 1
    return error, float((len(fewer) - 1) * variances.sum() ** 2 / (variances**2).sum())


def _image_gaps(
    first: Runs, second: Runs, reduce: Reduce, trials: int, seed: int
) -> Float[np.ndarray, " trials"]:
    """The gaps in mean score after each image changes sides with probability one half.

    An image changes sides in all runs at once, since a system that suits it does so with every
    seed. Each run then takes the other system's mean statistics, so runs need not be paired.
    """
    random, gaps = np.random.default_rng(seed), []
    sides = [
        (own.sum(axis=1, keepdims=True), other.mean(axis=0, keepdims=True) - own)
        for own, other in ((first, second), (second, first))
    ]
    for done in range(0, trials, _TRIALS_AT_ONCE):
        shape = (min(_TRIALS_AT_ONCE, trials - done), first.shape[1])
        swapped = random.integers(2, size=shape).astype(float)
        means = [reduce(totals + swapped @ changes).mean(axis=0) for totals, changes in sides]
        gaps.append(means[0] - means[1])
    return np.concatenate(gaps)


def p_value_with_seeds(
    first: Runs, second: Runs, reduce: Reduce, trials: int = 10_000, seed: int = 0
) -> float:
    """The two-sided p-value of the gap between two systems, allowing for seeds and for images.

    If the systems are equal, the gap between their mean scores is the sum of two kinds of noise:

        p = P(|image noise + seed noise| >= |observed gap|)

    The image noise comes from approximate randomisation, as in `p_value`. The seed noise follows
    Student's t distribution, scaled by the standard error over seeds as in Welch's test. Drawing
    from the seeds themselves, as a bootstrap would, understates it when there are only a few.

    If one system has a single run, it is assumed to vary as much as the other. If both have a
    single run, nothing is known about seeds, and the result is that of `p_value`.

    The number of seeds may differ. With `trials` randomisations, p is at least 1 / (trials + 1).
    Here the first system is better on average, but its three seeds disagree:

    >>> from mmcap.metrics import mean, per_image
    >>> def runs(*scores):
    ...     return np.stack([per_image([score] * 100).rows for score in scores])
    >>> first, second = runs(0.3, 0.5, 0.7), runs(0.4, 0.4, 0.4)
    >>> p_value(first, second, mean) < 0.001, round(p_value_with_seeds(first, second, mean), 1)
    (True, 0.5)
    """
    from scipy.special import stdtr  # imported here, so that scoring alone starts quickly

    _check_runs(first, second)
    scores = [reduce(runs.sum(axis=1)) for runs in (first, second)]
    gaps = _image_gaps(first, second, reduce, trials, seed)
    if not all(np.isfinite(values).all() for values in (*scores, gaps)):
        raise MmcapError("the metric is not finite on these runs, so their gap cannot be tested.")
    observed = abs(scores[0].mean() - scores[1].mean())
    error, freedom = _seed_error(*scores)
    if error < _TIE:
        as_large = np.abs(gaps) >= observed - _TIE
    else:  # for each trial, the chance that seed noise carries its gap past the observed one
        as_large = stdtr(freedom, (gaps - observed) / error)
        as_large += stdtr(freedom, (-gaps - observed) / error)
    return min(1.0, (float(as_large.sum()) + 1) / (trials + 1))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust p-values for the number of comparisons, by Holm's step-down method.

    The k-th smallest of n values is multiplied by n - k + 1, and raised if needed to keep their
    order. Marking those that are then at most 0.05 gives at most a 5% chance of any false mark.
    None stands for a comparison that was not made. It stays None and is not counted.

    >>> holm([0.04, 0.01, None, 0.03])
    [0.06, 0.03, None, 0.06]
    """
    ranked = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for rank, (p, place) in enumerate(ranked):
        if not 0 <= p <= 1:
            raise MmcapError(f"a p-value lies between 0 and 1, but one of these is {p}.")
        largest = max(largest, float(p) * (len(ranked) - rank))
        adjusted[place] = min(1.0, largest)
    return adjusted
