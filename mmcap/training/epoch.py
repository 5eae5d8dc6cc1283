"""One pass over the training split, for one run or for several seeds in one program."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmcap.distributed import devices, hosts
from mmcap.io.console import progress_bar
from mmcap.runs.metadata import PartEpoch
from mmcap.training.dispatch import Dispatcher, stacked
from mmcap.training.step import TrainState
from mmcap.training.trainer import Trainer

_STEPS_BETWEEN_HOST_POLLS = 16  # asking the other hosts whether to stop empties the device's queue


OnStep = Callable[[Trainer, dict[str, Any]], None]


class _Mark(NamedTuple):
    """The totals after some batches of an epoch, with a value for each trainer."""

    batches: int
    tokens: np.ndarray
    losses: Any
    gradient_norms: Any = None


class StepLog:
    """Copies the totals on the device, and reads them once the next dispatch is under way."""

    def __init__(self, trainers: Sequence[Trainer], on_step: OnStep) -> None:
        self._trainers, self._on_step = trainers, on_step
        self._every = trainers[0].model.config.train.log_every
        self._epoch, batches = trainers[0].place
        self._earlier_steps = int(trainers[0].state.step) - batches
        losses = np.array([(one.progress.part or PartEpoch()).loss for one in trainers])
        self._reported = _Mark(batches, np.zeros(len(trainers)), losses)
        self._time = time.perf_counter()
        self._waiting: _Mark | None = None

    def _report(self) -> None:
        if (mark := self._waiting) is None:
            return
        losses, norms = map(np.ravel, jax.device_get((mark.losses, mark.gradient_norms)))
        before, now = self._reported, time.perf_counter()
        for seed, trainer in enumerate(self._trainers):
            tokens = float(mark.tokens[seed] - before.tokens[seed])
            metrics = {
                "epoch": self._epoch,
                "step": self._earlier_steps + mark.batches,
                "loss": (float(losses[seed]) - float(before.losses[seed])) / tokens,
                "learning_rate": trainer.learning_rate(mark.batches - 1),
                "gradient_norm": float(norms[seed]),
                "tokens_per_second": tokens / (now - self._time),
            }
            self._on_step(trainer, metrics)
        self._reported, self._time, self._waiting = mark._replace(losses=losses), now, None

    def _mark(self, state: TrainState, batches: int, tokens: Sequence[float]) -> None:
        # The next dispatch takes over the state's memory, so these have to be copies.
        copies = jnp.copy(state.loss), jnp.copy(state.gradient_norm)
        self._waiting = _Mark(batches, np.array(list(map(hosts.summed, tokens))), *copies)

    def after_dispatch(self, state: TrainState, batches: int, tokens: Sequence[float]) -> None:
        """`tokens` are those of this host since the log began, for each trainer."""
        self._report()
        last, step = (self._earlier_steps + n for n in (self._reported.batches, batches))
        if step // self._every > last // self._every:
            self._mark(state, batches, tokens)

    def finish(self, state: TrainState, batches: int, tokens: Sequence[float]) -> None:
        """Report the steps that are left."""
        self._report()
        if batches > self._reported.batches:
            self._mark(state, batches, tokens)
            self._report()


def _unstacked(state: TrainState, seeds: int) -> list[TrainState]:
    if seeds == 1:
        return [state]
    leaves, structure = jax.tree.flatten(jax.device_get(state))
    each = (jax.tree.unflatten(structure, own) for own in zip(*leaves, strict=True))
    return list(map(devices.replicate, each))


def _extended(
    part: PartEpoch, batches: int, state: TrainState, seconds: float, tally: Any
) -> PartEpoch:
    """The part of an epoch after some more of it, with the tallies of all hosts."""
    added = {name: hosts.summed(value) for name, value in sorted(tally.items())}
    tokens = part.tokens + round(added.pop("tokens"))
    added |= {f"{name}_loss": float(total) for name, total in state.auxiliary.items()}
    sums = {name: part.tallies.get(name, 0) + value for name, value in added.items()}
    return PartEpoch(batches, tokens, float(state.loss), part.seconds + seconds, sums)


def train_epoch(
    trainers: Sequence[Trainer],
    should_stop: Callable[[], bool] = lambda: False,
    dispatcher: Dispatcher | None = None,
    on_step: OnStep | None = None,
) -> list[PartEpoch]:
    """Update the trainers' states to the end of their epoch, or until told to stop.

    They must be at the same step, and differ in their seed only. Self-critical training takes
    one trainer at a time. Either all hosts pass `on_step`, or none does.
    """
    (epoch, batches), config = trainers[0].place, trainers[0].model.config
    dispatcher = dispatcher or Dispatcher(trainers)
    log = StepLog(trainers, on_step) if on_step else None
    before = [one.progress.part or PartEpoch() for one in trainers]
    states = [
        one.state._replace(
            loss=np.float32(part.loss),
            gradient_norm=np.float32(0) if log else None,
            auxiliary=dict.fromkeys(one.auxiliary, np.float32(0)),
        )
        for one, part in zip(trainers, before, strict=True)
    ]
    state = devices.replicate(stacked(states, dispatcher.seeds))
    poll = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_HOST_POLLS
    tallies: list[Any] = [Counter() for _ in trainers]
    start = time.perf_counter()
    with progress_bar() as bar, closing(dispatcher(trainers, state)) as updates:
        title = f"epoch {epoch}/{config.train.max_epochs}"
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
        trainers, _unstacked(state, dispatcher.seeds), before, tallies, strict=False
    ):
        one.state = own
        done.append(_extended(part, batches, own, seconds, tally))
    return done
