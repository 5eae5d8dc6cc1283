"""Which examples form step n of an epoch, and in which shape.

The shape depends on (epoch, n) alone and the rows on (seed, epoch, n). So a run resumes exactly,
and runs that differ only in their seed share every compiled program.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mmcap.data.batches import FILLER

Shape = tuple[int, int]  # items, steps

MAX_SHAPES = 16
ACCELERATOR_SHAPES = 4  # there, compiling is slower and padding is cheaper
# One more shape has to save this many padded tokens an epoch to be worth compiling.
_SHAPE_COST = 1000
_GOLDEN = (5**0.5 - 1) / 2


def _chunk(values: np.ndarray, batch_size: int, filler: int) -> np.ndarray:
    """Cut into batches. The incomplete one comes first, where captions are shortest."""
    padded = np.pad(values, (-len(values) % batch_size, 0), constant_values=filler)
    return padded.reshape(-1, batch_size)


def fastest_steps(
    lengths: Int[np.ndarray, " examples"],
    batch_size: int,
    compile_cost: int = 1,
    most: int = MAX_SHAPES,
) -> list[int]:
    """The bucket lengths that cost least in padding and compiling, by dynamic programming."""
    needs, counts = np.unique(_chunk(np.sort(lengths), batch_size, 0)[:, -1], return_counts=True)
    rows = np.concatenate([[0], np.cumsum(counts)]) * batch_size
    # best[j] is the cheapest way to cover the j shortest needs with the shapes allowed so far.
    best: list[tuple[float, list[int]]] = [(np.inf if n else 0, []) for n in rows]
    for _ in range(most):
        best = best[:1] + [
            min(
                (
                    cost + _SHAPE_COST * compile_cost + (rows[j] - rows[i]) * need,
                    [*edges, int(need)],
                )
                for i, (cost, edges) in enumerate(best[:j])
            )
            for j, need in enumerate(needs, 1)
        ]
    return best[-1][1]


def fewer_shapes(shapes: Sequence[Shape], most: int) -> dict[Shape, Shape]:
    """Map each batch's shape to one of `most` that holds it, with the least padding in all.

    The shapes must have the same number of items.
    """
    kept = sorted({steps for _, steps in shapes})
    if len(kept) > most:
        kept = fastest_steps(np.array([steps for _, steps in shapes]), 1, 0, most)
    return {(items, steps): (items, kept[bisect_left(kept, steps)]) for items, steps in set(shapes)}


def _first_to_hold(sizes: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    holds = (np.minimum(sizes, buckets[-1])[:, None] <= buckets[None]).all(axis=2)
    return holds.argmax(axis=1)


def interleaved(counts: Sequence[int]) -> list[tuple[int, int]]:
    """(part, step) for every step of parts with these numbers of steps, each spread evenly."""
    steps = [(part, step) for part, count in enumerate(counts) for step in range(count)]
    return sorted(steps, key=lambda pair: (pair[1] + 0.5) / counts[pair[0]])


class Plan:
    """Batches of examples from the same bucket, which is the first to hold them.

    What is left of a bucket shares a batch with the next, so only one batch has filler rows.
    The last bucket must be the largest, and also takes the examples that are larger still.
    """

    def __init__(
        self, sizes: Int[np.ndarray, "examples 2"], buckets: Sequence[Shape], batch_size: int
    ) -> None:
        shapes = np.array(buckets)
        self._batch_size = batch_size
        self._buckets = _first_to_hold(sizes, shapes)
        members = _chunk(np.sort(self._buckets), batch_size, self._buckets.min())
        self._shapes = shapes[_first_to_hold(shapes[members].max(axis=1), shapes)]

    def __len__(self) -> int:
        return len(self._shapes)

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each batch, in no particular order."""
        return [(items, steps) for items, steps in self._shapes.tolist()]

    def epoch(self, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Every step's rows, and its shape."""
        shuffled = np.random.default_rng([seed, epoch, 1]).permutation(len(self._buckets))
        rows = shuffled[np.argsort(self._buckets[shuffled], kind="stable")]
        # Batches of one length each pull the model toward ending there. Striding through them by
        # the golden ratio makes every few steps a fair sample of the lengths, so the pulls cancel.
        spread = (np.random.default_rng(epoch).random() + np.arange(len(self)) * _GOLDEN) % 1
        order = spread.argsort().argsort()
        return _chunk(rows, self._batch_size, FILLER)[order], self._shapes[order]
