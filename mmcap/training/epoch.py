"""One pass over the training split, for one run or for several seeds in one program."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from mmcap.base import devices, hosts
from mmcap.base.console import progress_bar
from mmcap.config.effects import for_step
from mmcap.data.stream import prefetched
from mmcap.runs.history import PartEpoch
from mmcap.training.dispatch import dispatcher_for
from mmcap.training.step import TrainState, make_step
from mmcap.training.step_log import OnStep, StepLog
from mmcap.training.trainer import Trainer, Update, keep_one_queued, stacked

_STEPS_BETWEEN_HOST_POLLS = 16  # asking the other hosts whether to stop empties the device's queue


class Program:
    """How these trainers' steps reach the device. It serves any of them, in every epoch.

    It has room for `seeds` trainers, however many are left, and so it compiles only once.
    """

    def __init__(self, trainers: Sequence[Trainer], seeds: int | None = None) -> None:
        self.seeds = seeds or len(trainers)
        self.dispatcher = dispatcher_for(trainers, self.seeds)

    def _step_by_step(
        self, trainers: Sequence[Trainer], state: TrainState
    ) -> Generator[Update, None, None]:
        (epoch, first), run = trainers[0].place, trainers[0].run
        update = make_step(run.model, for_step(run.config.train), self.seeds > 1)
        steps = zip(*[one.feed.epoch(epoch, first) for one in trainers], strict=True)
        previous = None
        with closing(prefetched(steps)) as loaded:
            for number, step in enumerate(loaded, first):
                ready = [
                    x.prepare(state.params, y, number) for x, y in zip(trainers, step, strict=True)
                ]
                batches, counts = zip(*ready, strict=True)
                settings = stacked([one.settings(number) for one in trainers], self.seeds)
                state = update(state, settings, stacked(batches, self.seeds, axis=1))
                previous = keep_one_queued(previous, state)
                yield Update(state, 1, counts)

    def updates(
        self, trainers: Sequence[Trainer], state: TrainState
    ) -> Generator[Update, None, None]:
        """Run the rest of the epoch, and yield after each dispatch."""
        return (self.dispatcher or self._step_by_step)(trainers, state)


def _unstacked(state: TrainState, seeds: int) -> list[TrainState]:
    if seeds == 1:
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
    trainers: Sequence[Trainer],
    should_stop: Callable[[], bool] = lambda: False,
    program: Program | None = None,
    on_step: OnStep | None = None,
) -> list[PartEpoch]:
    """Update the trainers' states to the end of their epoch, or until told to stop.

    They must be at the same step, and differ in their seed only. Self-critical training takes
    one trainer at a time. Either all hosts pass `on_step`, or none does.
    """
    (epoch, batches), run = trainers[0].place, trainers[0].run
    program = program or Program(trainers)
    log = StepLog(trainers, on_step) if on_step else None
    before = [one.progress.part or PartEpoch() for one in trainers]
    states = [
        one.state._replace(loss=np.float32(part.loss), gradient_norm=np.float32(0) if log else None)
        for one, part in zip(trainers, before, strict=True)
    ]
    state = devices.replicate(stacked(states, program.seeds))
    poll = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_HOST_POLLS
    tallies: list[Any] = [Counter() for _ in trainers]
    start = time.perf_counter()
    with progress_bar() as bar, closing(program.updates(trainers, state)) as updates:
        title = f"epoch {epoch}/{run.config.train.max_epochs}"
        task = bar.add_task(title, total=len(trainers[0].feed), completed=batches, rate="")
        for update in updates:
            state, batches = update.state, batches + update.steps
            for tally, counts in zip(tallies, update.counts, strict=True):
                tally.update(counts)
            tokens = [tally["tokens"] for tally in tallies]
            if log:
                log.after_dispatch(state, batches, tokens)
            speed = sum(tokens) * jax.process_count() / (time.perf_counter() - start)
            bar.update(task, advance=update.steps, rate=f"{speed:,.0f} tokens/s")
            if batches % poll < update.steps and should_stop():
                break
        jax.block_until_ready(state)
    seconds, done = time.perf_counter() - start, []
    if log:
        log.finish(state, batches, tokens)
    for one, own, part, tally in zip(
        trainers, _unstacked(state, program.seeds), before, tallies, strict=False
    ):
        one.state = own
        done.append(_extended(part, batches, float(own.loss), seconds, tally))
    return done
