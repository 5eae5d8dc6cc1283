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
from mmcap.data.batches import Batch
from mmcap.models.base import Params
from mmcap.runs.history import PartEpoch, Progress
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.feed import Feed
from mmcap.training.self_critical import Critic
from mmcap.training.step import Settings, TrainState, essentials, make_step

_STEPS_BETWEEN_HOST_POLLS = 16  # asking the other hosts whether to stop empties the device's queue


@dataclass
class Learner:
    """A run in training."""

    run: Run
    feed: Feed
    state: TrainState
    progress: Progress
    critic: Critic | None = None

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

    def study(self, params: Params, batch: Batch, number: int) -> tuple[Batch, dict[str, float]]:
        """The batch to update on, and its tallies."""
        if self.critic is None:
            return batch, {"tokens": int(np.count_nonzero(batch["weights"]))}
        return self.critic(Trained(self.run, params), batch, (self.place[0], number))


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
    learners: Sequence[Learner], should_stop: Callable[[], bool] = lambda: False
) -> list[PartEpoch]:
    """Update the learners' states to the end of their epoch, or until told to stop.

    They must stand at the same place, and differ in their seed only. Only a learner that is
    alone can have a critic.
    """
    (epoch, batches), run = learners[0].place, learners[0].run
    update = make_step(run.model, essentials(run.config.train), len(learners) > 1)
    before = [one.progress.part or PartEpoch() for one in learners]
    states = [
        one.state._replace(loss=np.float32(part.loss))
        for one, part in zip(learners, before, strict=True)
    ]
    state = devices.replicate(_stacked(states))
    poll = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_HOST_POLLS
    tallies: list[Any] = [Counter() for _ in learners]
    start = time.perf_counter()
    with progress_bar() as bar:
        title = f"epoch {epoch}/{run.config.train.max_epochs}"
        task = bar.add_task(title, total=len(learners[0].feed), completed=batches, rate="")
        for step in zip(*[one.feed.epoch(epoch, batches) for one in learners], strict=True):
            ready = []
            for one, given, tally in zip(learners, step, tallies, strict=True):
                batch, counts = one.study(state.params, given, batches)
                ready.append(batch)
                tally.update(counts)
            settings = _stacked([one.settings(batches) for one in learners])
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
        learners, _unstacked(state, len(learners)), before, tallies, strict=True
    ):
        one.state = own
        done.append(_extended(part, batches, float(own.loss), seconds, tally))
    return done
