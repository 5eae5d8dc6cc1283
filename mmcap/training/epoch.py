"""One pass over the training split, for one run or for several seeds in one program."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mmcap.base import devices, hosts
from mmcap.base.console import progress_bar
from mmcap.config.effects import for_step
from mmcap.data.batches import Arrays
from mmcap.data.feed import Feed
from mmcap.models.base import Params
from mmcap.runs.history import PartEpoch, Progress
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import Settings, TrainState, make_step

_STEPS_BETWEEN_HOST_POLLS = 16  # asking the other hosts whether to stop empties the device's queue


@dataclass
class Trainer:
    """A run in training."""

    run: Run
    feed: Feed
    state: TrainState
    progress: Progress
    sampler: ScstSampler | None = None

    @property
    def place(self) -> tuple[int, int]:
        """The epoch in progress, and its finished batches."""
        return len(self.progress.history) + 1, (self.progress.part or PartEpoch()).batches

    def learning_rate(self, batch: int) -> float:
        """The rate for this batch of the epoch in progress."""
        config, history, steps = self.run.config.train, self.progress.history, len(self.feed)
        share = schedule.rate_share(config, len(history) * steps + batch, steps)
        return schedule.learning_rate(config, history) * share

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


def _stacked(trees: Sequence[Any], axis: int = 0) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *xs: np.stack(xs, axis), *trees)


def _unstacked(state: TrainState, count: int) -> list[TrainState]:
    if count == 1:
        return [state]
    leaves, structure = jax.tree.flatten(jax.device_get(state))
    each = (jax.tree.unflatten(structure, own) for own in zip(*leaves, strict=True))
    return list(map(devices.replicate, each))


def _extended(part: PartEpoch, batches: int, loss: float, seconds: float, tally: Any) -> PartEpoch:
    """The part of an epoch after some more of it, with the tallies of all hosts."""
    added = {name: hosts.summed(value) for name, value in sorted(tally.items())}
    tokens = part.tokens + round(added.pop("tokens"))
    sums = {name: part.tallies.get(name, 0) + value for name, value in added.items()}
    return PartEpoch(batches, tokens, loss, part.seconds + seconds, sums)


def train_epoch(
    trainers: Sequence[Trainer], should_stop: Callable[[], bool] = lambda: False
) -> list[PartEpoch]:
    """Update the trainers' states to the end of their epoch, or until told to stop.

    They must be at the same step, and differ in their seed only. Self-critical training takes
    one trainer at a time.
    """
    (epoch, batches), run = trainers[0].place, trainers[0].run
    update = make_step(run.model, for_step(run.config.train), len(trainers) > 1)
    before = [one.progress.part or PartEpoch() for one in trainers]
    states = [
        one.state._replace(loss=np.float32(part.loss))
        for one, part in zip(trainers, before, strict=True)
    ]
    state = devices.replicate(_stacked(states))
    poll = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_HOST_POLLS
    tallies: list[Any] = [Counter() for _ in trainers]
    start = time.perf_counter()
    with progress_bar() as bar:
        title = f"epoch {epoch}/{run.config.train.max_epochs}"
        task = bar.add_task(title, total=len(trainers[0].feed), completed=batches, rate="")
        for step in zip(*[one.feed.epoch(epoch, batches) for one in trainers], strict=True):
            ready = []
            for one, given, tally in zip(trainers, step, tallies, strict=True):
                batch, counts = one.prepare(state.params, given, batches)
                ready.append(batch)
                tally.update(counts)
            settings = _stacked([one.settings(batches) for one in trainers])
            state = update(state, settings, _stacked(ready, axis=1))
            batches += 1
            tokens = sum(tally["tokens"] for tally in tallies) * jax.process_count()
            speed = tokens / (time.perf_counter() - start)
            bar.update(task, advance=1, rate=f"{speed:,.0f} tokens/s")
            if batches % poll == 0 and should_stop():
                break
        jax.block_until_ready(state)
    seconds, done = time.perf_counter() - start, []
    for one, own, part, tally in zip(
        trainers, _unstacked(state, len(trainers)), before, tallies, strict=True
    ):
        one.state = own
        done.append(_extended(part, batches, float(own.loss), seconds, tally))
    return done
