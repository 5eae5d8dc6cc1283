"""One pass over the training split, for one run or for several seeds in one program."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mmcap import devices, hosts
from mmcap.console import progress_bar
from mmcap.runs.checkpoints import PartEpoch, Progress
from mmcap.runs.run import Run
from mmcap.training import schedule
from mmcap.training.feed import Feed
from mmcap.training.step import Settings, TrainState, make_step

_STEPS_BETWEEN_HOST_POLLS = 16  # asking the other hosts whether to stop empties the device's queue


@dataclass
class Learner:
    """A run in training."""

    run: Run
    feed: Feed
    state: TrainState
    progress: Progress

    @property
    def place(self) -> tuple[int, int]:
        """The epoch in progress, and its finished batches."""
        return len(self.progress.history) + 1, (self.progress.part or PartEpoch()).batches

    @property
    def settings(self) -> Settings:
        rate = schedule.learning_rate(self.run.config.train, self.progress.history)
        return Settings(np.uint32(self.run.config.seed), np.float32(rate))


def _stacked(trees: Sequence[Any], axis: int = 0) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *xs: np.stack(xs, axis), *trees)


def _unstacked(state: TrainState, count: int) -> list[TrainState]:
    if count == 1:
        return [state]
    leaves, structure = jax.tree.flatten(jax.device_get(state))
    each = (jax.tree.unflatten(structure, own) for own in zip(*leaves, strict=True))
    return list(map(devices.replicate, each))


def train_epoch(
    learners: Sequence[Learner], should_stop: Callable[[], bool] = lambda: False
) -> list[PartEpoch]:
    """Update the learners' states to the end of their epoch, or until told to stop.

    They must stand at the same place, and differ in their seed only.
    """
    (epoch, batches), run = learners[0].place, learners[0].run
    update = make_step(run.model, run.config.train, len(learners) > 1)
    before = [one.progress.part or PartEpoch() for one in learners]
    states = [
        one.state._replace(loss=np.float32(part.loss))
        for one, part in zip(learners, before, strict=True)
    ]
    state, settings = devices.replicate(_stacked(states)), _stacked([x.settings for x in learners])
    poll = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_HOST_POLLS
    tokens, start = np.zeros(len(learners), np.int32), time.perf_counter()
    with progress_bar() as bar:
        title = f"epoch {epoch}/{run.config.train.max_epochs}"
        task = bar.add_task(title, total=len(learners[0].feed), completed=batches, rate="")
        for step in zip(*[one.feed.epoch(epoch, batches) for one in learners], strict=True):
            state = update(state, settings, _stacked(step, axis=1))
            batches += 1
            tokens += [np.count_nonzero(batch["weights"]) for batch in step]
            speed = tokens.sum() * jax.process_count() / (time.perf_counter() - start)
            bar.update(task, advance=1, rate=f"{speed:,.0f} tokens/s")
            if batches % poll == 0 and should_stop():
                break
        jax.block_until_ready(state)
    seconds, done = time.perf_counter() - start, []
    counts = hosts.joined(tokens[None]).sum(axis=0).tolist()
    for one, own, part, count in zip(
        learners, _unstacked(state, len(learners)), before, counts, strict=True
    ):
        one.state = own
        done.append(
            PartEpoch(batches, part.tokens + count, float(own.loss), part.seconds + seconds)
        )
    return done
