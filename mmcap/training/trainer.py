"""A run in training, and the stacking of several seeds for one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mmcap.data.batches import Arrays
from mmcap.data.feed import Feed
from mmcap.models.base import Params
from mmcap.runs.history import PartEpoch, Progress
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import Settings, TrainState


@dataclass(eq=False)
class Trainer:
    run: Run
    feed: Feed
    state: TrainState
    progress: Progress
    sampler: ScstSampler | None = None

    @property
    def place(self) -> tuple[int, int]:
        """The epoch in progress, and its finished batches."""
        return len(self.progress.history) + 1, (self.progress.part or PartEpoch()).batches

    def _rates(self, batches: Sequence[int]) -> list[float]:
        config, history, steps = self.run.config.train, self.progress.history, len(self.feed)
        rate, first = schedule.learning_rate(config, history), len(history) * steps
        return [rate * schedule.rate_share(config, first + batch, steps) for batch in batches]

    def learning_rate(self, batch: int) -> float:
        """The rate for this batch of the epoch in progress."""
        return self._rates([batch])[0]

    def learning_rates(self) -> Float[np.ndarray, " batches"]:
        """The rates for all its batches."""
        return np.array(self._rates(range(len(self.feed))), np.float32)

    def settings(self, batch: int) -> Settings:
        return Settings(np.uint32(self.run.config.seed), np.float32(self.learning_rate(batch)))

    def prepare(
        self, params: Params, batch: Arrays, number: int
    ) -> tuple[Arrays, dict[str, float]]:
        """The batch to update on, and the counts that it adds to the epoch's totals."""
        if self.sampler is None:
            return batch, {"tokens": int(np.count_nonzero(batch["weights"]))}
        epoch, _ = self.place
        trained, part = Trained(self.run, params), self.feed.part_of(number)
        return self.sampler(trained, batch, part, (epoch, number))


class Update(NamedTuple):
    """One dispatch, on which the device may still be working."""

    state: TrainState
    steps: int
    counts: Sequence[dict[str, float]]  # what it adds to each trainer's totals on this host


def keep_one_queued(previous: jax.Array | None, state: TrainState) -> jax.Array:
    """Wait for the dispatch before the one that gives this state. Return the next `previous`.

    With one dispatch queued the device is never idle, few batches wait in memory, and a signal is
    soon heard.
    """
    jax.block_until_ready(previous)
    return jax.numpy.copy(state.step)  # the state itself is donated to the next dispatch


def stacked(trees: Sequence[Any], seeds: int, axis: int = 0) -> Any:
    """The trainers' trees as one, for a program that has room for this many seeds.

    The first trainer fills the places of seeds that have stopped, so the program stays the same.
    """
    if seeds == 1:
        return trees[0]
    spare = [trees[0]] * (seeds - len(trees))
    return jax.tree.map(lambda *xs: np.stack(xs, axis), *trees, *spare)
