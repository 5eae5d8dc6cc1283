"""The figures of every few steps, which are read without making the device wait."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmcap.base import hosts
from mmcap.runs.history import PartEpoch
from mmcap.training.step import TrainState
from mmcap.training.trainer import Trainer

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
        self._every = trainers[0].run.config.train.log_every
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
