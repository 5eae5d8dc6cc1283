"""The epoch loop: train, validate, save."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from typing import Any

import jax

from mmcap.data.feed import Feed
from mmcap.data.store import Store
from mmcap.distributed import devices, hosts
from mmcap.inference.model import Model
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError
from mmcap.models import check, training_losses
from mmcap.models.registry import is_plugin
from mmcap.runs.checkpoints import Saved
from mmcap.runs.metadata import PartEpoch, Progress, best_epoch
from mmcap.runs.run import Run, write_metrics
from mmcap.training import schedule
from mmcap.training.callbacks import Callback, TensorBoard
from mmcap.training.dispatch import Dispatcher
from mmcap.training.epoch import train_epoch
from mmcap.training.interrupts import deferred_interrupts
from mmcap.training.keeping import rehearsal_data
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import TrainState, initial_state
from mmcap.training.task_data import feed_for, training_data, validation_data
from mmcap.training.trainer import Trainer
from mmcap.training.validation import Validation


def _state(run: Run, model: Model, saved: Saved | None) -> TrainState:
    state = initial_state(model)
    if saved is None:
        return state
    if not model.fits(saved.params):
        raise run.inconsistent()
    epochs, part = len(saved.progress.history), saved.progress.part
    place = f"after step {part.batches} of epoch {epochs + 1}" if part else f"after epoch {epochs}"
    if saved.step:
        note(f"resuming {run.path} {place}")
    return state.restored(saved.params, saved.optimizer_leaves, saved.step)


def _scores(line: dict[str, Any]) -> str:
    return ", ".join(
        f"{key[4:]} {value:.2f}"
        for key, value in line.items()
        if key.startswith("val_") and key != "val_seconds"
    )


def _report(line: dict[str, Any], auxiliary: Sequence[str]) -> None:
    sown = "".join(f"{name} {line[f'train_{name}_loss']:.3f}, " for name in auxiliary)
    name = "reward" if "train_reward" in line else "loss"
    note(
        f"epoch {line['epoch']}: {name} {line[f'train_{name}']:.3f}, {sown}"
        f"{line['train_tokens'] / line['train_seconds']:,.0f} tokens/s; "
        f"validation {_scores(line)}{' (best)' if line['best'] else ''}"
    )


class DivergedError(MmcapError):
    """The loss or the perplexity is no longer finite."""


def _check_finite(run: Run, epoch: int, value: float) -> None:
    if not math.isfinite(value):
        raise DivergedError(
            f"training diverged in epoch {epoch}; {run.path} keeps the epochs before it. "
            "Start a new run with a lower train.learning_rate, or with train.clip_norm."
        )


def _save(trainer: Trainer) -> None:
    run, state, progress = trainer.run, trainer.state, trainer.progress
    run.checkpoints.save(int(state.step), *state.stored, progress)
    if progress.part is None:
        write_metrics(run.path, progress.history)
        _report(progress.history[-1], trainer.auxiliary)


class _Recorder:
    """Validates and saves one run, and tells its callbacks. Only the lead host has any."""

    def __init__(
        self, trainer: Trainer, validation: Validation, callbacks: Sequence[Callback]
    ) -> None:
        self._trainer, self._validation, self.callbacks = trainer, validation, callbacks
        self._start: dict[str, Any] | None = None

    def on_step(self, metrics: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_step(self._trainer.run.path, dict(metrics))

    def _on_validation(self, line: dict[str, Any], captions: list[dict[str, Any]]) -> None:
        for callback in self.callbacks:
            callback.on_validation(self._trainer.run.path, deepcopy(line), captions)

    def validate_start(self) -> None:
        """Score the weights that the run took from another, which are its checkpoint of step 0.

        The scores are stored with the first epoch, so resuming within that epoch repeats this.
        """
        run = self._trainer.run
        if self._trainer.progress.history or 0 not in run.checkpoints.steps():
            return
        try:
            params = devices.replicate(run.checkpoints.params(0))
        except MmcapError as error:
            warn(f"{error}, so the epochs are not compared with the starting weights.")
            return
        scores, captions = self._validation.measure(self._trainer.model_with(params))
        _check_finite(run, 0, scores["val_perplexity"])
        del scores["val_seconds"]
        self._start = {"epoch": 0, "step": 0, **scores, "best": True}
        note(f"the starting weights: validation {_scores(scores)}")
        if self._trainer.progress.part is None:
            hosts.on_lead(self._on_validation, self._start, captions)

    def _line(self, done: PartEpoch, scores: dict[str, float]) -> dict[str, Any]:
        """A finished epoch's line of metrics."""
        trainer, history = self._trainer, self._trainer.progress.history
        line: dict[str, Any] = {
            "epoch": len(history) + 1,
            "step": int(trainer.state.step),
            "learning_rate": trainer.learning_rate(done.batches - 1),
            "train_loss": done.loss / done.tokens,
            "train_tokens": done.tokens,
            "train_seconds": round(done.seconds, 3),
            **scores,
        }
        sums = done.tallies
        for name in trainer.auxiliary:
            captions = sums.get("samples", trainer.feed.examples)
            line[f"train_{name}_loss"] = sums[f"{name}_loss"] / captions
        if trainer.sampler:
            line["train_reward"] = 100 * sums["reward"] / sums["samples"]
            line["reward_seconds"] = round(sums["reward_seconds"], 3)
        if self._start and not history:
            line["start"] = self._start
        return line | {"best": schedule.improves(trainer.run.config.train.select, line, history)}

    def record(self, done: PartEpoch) -> None:
        """Save a part of an epoch, or validate and save a whole one."""
        trainer = self._trainer
        run, history = trainer.run, trainer.progress.history
        _check_finite(run, len(history) + 1, done.loss)
        if done.batches < len(trainer.feed):
            trainer.progress = Progress(history, done)
            hosts.on_lead(_save, trainer)
            return
        scores, captions = self._validation.measure(trainer.model_with(trainer.state.stored[0]))
        _check_finite(run, len(history) + 1, scores["val_perplexity"])
        line = self._line(done, scores)
        trainer.progress = Progress([*history, line])
        hosts.on_lead(_save, trainer)
        hosts.on_lead(self._on_validation, line, captions)


def _unfinished(trainers: Sequence[Trainer]) -> list[Trainer]:
    return [x for x in trainers if not schedule.is_finished(x.run.config.train, x.progress.history)]


def _try_plugin(model: Model, feed: Feed) -> list[str]:
    """Check a user's module on batches of each task. Return the names of its sown losses."""
    if not is_plugin(model.module):
        return []
    names: set[str] = set()
    for batch in feed.samples():
        check(model.module, batch)
        losses = partial(training_losses, model.module)
        names |= jax.eval_shape(losses, model.weights, batch, jax.random.key(0)).auxiliary.keys()
    return sorted(names)


def _open(run: Run, saved: Saved | None, sets: Sequence[Store]) -> tuple[Trainer, Validation]:
    languages = " and ".join(run.config.targets)
    model, cache = Model.of_run(run, None), run.path / "cache"
    note(f"{run.path}: writes {languages}, with a vocabulary of {len(model.vocabulary):,} tokens")
    parts = training_data(run.config, sets)
    parts += rehearsal_data(run.path, run.config, parts)
    feed = feed_for(model, parts, cache)
    validation = Validation(model, validation_data(run.config, sets), cache)
    if run.config.train.accumulate > len(feed):
        raise MmcapError(
            f"train.accumulate is {run.config.train.accumulate:,}, but an epoch has only "
            f"{len(feed):,} batches, so some epochs would make no update. Lower it."
        )
    steps = run.config.train.max_epochs * len(feed)
    if steps < (warmup := run.config.train.warmup_steps):
        note(
            f"this run ends after {steps:,} steps, within its warm-up of {warmup:,}. To reach the "
            "full learning rate, lower train.warmup_steps or raise train.max_epochs."
        )
    sampler = ScstSampler(model, parts) if run.config.train.self_critical else None
    progress = saved.progress if saved else Progress([])
    auxiliary, state = _try_plugin(model, feed), _state(run, model, saved)
    return Trainer(run, model, feed, state, progress, sampler, auxiliary), validation


def _train(recorders: dict[Trainer, _Recorder], seeds: int) -> None:
    trainers = list(recorders)
    dispatcher = Dispatcher(trainers, seeds)
    minutes = trainers[0].run.config.train.checkpoint_minutes
    watched = hosts.largest(any(recorder.callbacks for recorder in recorders.values()))

    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> None:
        recorders[trainer].on_step(metrics)

    def should_save() -> bool:
        """The hosts' clocks differ, so all of them save when the first finds that it is time."""
        due = minutes is not None and time.monotonic() - saved_at >= 60 * minutes
        return interrupted() or bool(hosts.largest(due))

    with deferred_interrupts() as interrupted:
        while (trainers := _unfinished(trainers)) and not interrupted():
            # After a kill between two saves, the seeds that are behind catch up first.
            earliest = min(trainer.place for trainer in trainers)
            group = [trainer for trainer in trainers if trainer.place == earliest]
            saved_at = time.monotonic()
            parts = train_epoch(group, should_save, dispatcher, on_step if watched else None)
            for trainer, done in zip(group, parts, strict=True):
                recorders[trainer].record(done)
        for trainer in trainers:
            step = int(trainer.state.step)
            note(f"saved {trainer.run.path} at step {step:,}. The same command resumes it.")
    if trainers:  # a handler let the program go on
        raise MmcapError(f"training of {trainers[0].run.path} was interrupted.")


def fit(runs: Sequence[Run], sets: Sequence[Store], callbacks: Sequence[Callback] = ()) -> None:
    """Train from the latest whole checkpoint until the stopping rule holds.

    Several runs, which may differ in their seed only, train in one program.
    """
    is_lead, recorders = hosts.is_lead(), {}
    callbacks = list(callbacks) if is_lead else []
    with ExitStack() as writers:
        for run in runs:
            saved = run.checkpoints.resume()
            history = saved.progress.history if saved else []
            hosts.on_lead(write_metrics, run.path, history)
            if schedule.is_finished(run.config.train, history):
                continue
            (trainer, validation), own = _open(run, saved, sets), list(callbacks)
            if run.config.train.tensorboard and is_lead:
                board = TensorBoard(run.path, int(trainer.state.step))
                own.append(writers.enter_context(closing(board)))
            recorders[trainer] = _Recorder(trainer, validation, own)
            recorders[trainer].validate_start()
        if recorders:
            _train(recorders, len(runs))
    for run in runs:
        history = run.history()
        best = best_epoch(history)
        if best["epoch"]:
            note(f"{run.path} is finished: epoch {best['epoch']} of {len(history)} is best")
        else:
            warn(
                f"no epoch of {run.path} beat the weights that it started from, so it keeps those."
            )
        for callback in callbacks:
            callback.on_end(run.path, deepcopy(best))
