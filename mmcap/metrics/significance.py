"""A paired approximate-randomisation test over several seeds, as in MultEval."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from mmcap.metrics.registry import Scores, Totals

Runs = Float[np.ndarray, "seeds images statistics"]

_TRIALS_AT_ONCE = 500


def p_value(
    first: Runs,
    second: Runs,
    reduce: Callable[[Totals], Scores],
    trials: int = 10_000,
    seed: int = 0,
) -> float:
    """The chance of a gap this large between two systems' mean scores if they were alike.

    Run k of one system is paired with run k of the other. A trial swaps the two outputs for each
    image of each pair with probability one half, and scores every run again as a corpus.
    """
    random = np.random.default_rng(seed)
    totals = first.sum(axis=1)[:, None], second.sum(axis=1)[:, None]

    def gap(moved: np.ndarray | float) -> np.ndarray:
        return np.abs((reduce(totals[0] + moved) - reduce(totals[1] - moved)).mean(axis=0))

    observed = gap(0.0)[0] - 1e-9  # so that rounding cannot hide a tie
    as_large = 0
    for done in range(0, trials, _TRIALS_AT_ONCE):
        shape = (len(first), min(_TRIALS_AT_ONCE, trials - done), first.shape[1])
        swapped = random.integers(2, size=shape).astype(float)
        as_large += int((gap(swapped @ (second - first)) >= observed).sum())
    return (as_large + 1) / (trials + 1)
