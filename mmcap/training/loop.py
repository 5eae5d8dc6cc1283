"""The epoch loop: train, validate, save."""

import math
from collections.abc import Sequence
from typing import Any

from mmcap.base import hosts
from mmcap.base.console import note
from mmcap.base.errors import MmcapError
from mmcap.data.store import Dataset
from mmcap.runs.checkpoints import Saved
from mmcap.runs.history import PartEpoch, Progress, best_epoch
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.epoch import Trainer, train_epoch
from mmcap.training.interrupts import deferred_interrupts
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import TrainState, initial_state
from mmcap.training.task_data import feed_for, training_data, validation_data
from mmcap.training.validation import Validation


def _state(run: Run, saved: Saved | None) -> TrainState:
    state = initial_state(run)
    if saved is None:
        return state
    run.check_params(saved.params)
    epochs, part = len(saved.progress.history), saved.progress.part
    place = f"after step {part.batches} of epoch {epochs + 1}" if part else f"after epoch {epochs}"
    if saved.step:
        note(f"resuming {run.path} {place}")
    return state.restored(saved.params, saved.optimizer_leaves, saved.step)


def _report(run: Run, line: dict[str, Any]) -> None:
    scores = ", ".join(
        f"{key[4:]} {value:.2f}"
        for key, value in line.items()
        if key.startswith("val_") and key != "val_seconds"
    )
    name = "reward" if "train_reward" in line else "loss"
    note(
        f"epoch {line['epoch']}: {name} {line[f'train_{name}']:.3f}, "
        f"{line['train_tokens'] / line['train_seconds']:,.0f} tokens/s; "
        f"validation {scores}{' (best)' if line['best'] else ''}"
    )
    if run.config.train.tensorboard:
        from tensorboardX import SummaryWriter

        with SummaryWriter(
            str(run.path / "tensorboard"), filename_suffix=f".{line['epoch']}"
        ) as writer:
            for key in line.keys() - {"epoch", "best"}:
                writer.add_scalar(key, line[key], line["epoch"])


def _check_finite(run: Run, epoch: int, value: float) -> None:
    if not math.isfinite(value):
        raise MmcapError(
            f"training diverged in epoch {epoch}; {run.path} keeps the epochs before it. "
            "Start a new run with a lower train.learning_rate, or with train.clip_norm."
        )


def _line(trainer: Trainer, validation: Validation, done: PartEpoch) -> dict[str, Any]:
    """Validate a finished epoch, and give its line of metrics."""
    run, state, history = trainer.run, trainer.state, trainer.progress.history
    line: dict[str, Any] = {
        "epoch": len(history) + 1,
        "step": int(state.step),
        "learning_rate": trainer.learning_rate(done.batches - 1),
        "train_loss": done.loss / done.tokens,
        "train_tokens": done.tokens,
        "train_seconds": round(done.seconds, 3),
        **validation.measure(Trained(run, state.stored[0])),
    }
    if sums := done.tallies:
        line["train_reward"] = 100 * sums["reward"] / sums["samples"]
        line["reward_seconds"] = round(sums["reward_seconds"], 3)
    _check_finite(run, line["epoch"], line["val_perplexity"])
    return line | {"best": schedule.improves(run.config.train.select, line, history)}


def _save(trainer: Trainer) -> None:
    run, state, progress = trainer.run, trainer.state, trainer.progress
    run.checkpoints.save(int(state.step), *state.stored, progress)
    if progress.part is None:
        run.write_metrics(progress.history)
        _report(run, progress.history[-1])


def _record(trainer: Trainer, validation: Validation, done: PartEpoch) -> None:
    """Save a part of an epoch, or validate and save a whole one."""
    run, history = trainer.run, trainer.progress.history
    _check_finite(run, len(history) + 1, done.loss)
    if done.batches < len(trainer.feed):
        trainer.progress = Progress(history, done)
    else:
        trainer.progress = Progress([*history, _line(trainer, validation, done)])
    hosts.on_lead(_save, trainer)


def _unfinished(trainers: Sequence[Trainer]) -> list[Trainer]:
    return [x for x in trainers if not schedule.is_finished(x.run.config.train, x.progress.history)]


def _train(starts: Sequence[tuple[Run, Saved | None]], sets: Sequence[Dataset]) -> None:
    trainers, validations = [], {}
    for run, saved in starts:
        languages = " and ".join(run.config.targets)
        note(f"{run.path}: writes {languages}, with {len(run.vocabulary):,} tokens")
        parts = training_data(run.config, sets)
        feed, validations[run] = (
            feed_for(run, parts),
            Validation(run, validation_data(run.config, sets)),
        )
        sampler = ScstSampler(run, parts) if run.config.train.self_critical else None
        progress = saved.progress if saved else Progress([])
        trainers.append(Trainer(run, feed, _state(run, saved), progress, sampler))
    with deferred_interrupts() as interrupted:
        while (trainers := _unfinished(trainers)) and not interrupted():
            # After a kill between two saves, the seeds that are behind catch up first.
            earliest = min(trainer.place for trainer in trainers)
            group = [trainer for trainer in trainers if trainer.place == earliest]
            for trainer, done in zip(group, train_epoch(group, interrupted), strict=True):
                _record(trainer, validations[trainer.run], done)
        for trainer in trainers:
            step = int(trainer.state.step)
            note(f"saved {trainer.run.path} at step {step:,}. The same command resumes it.")
    if trainers:  # a handler let the program go on
        raise MmcapError(f"training of {trainers[0].run.path} was interrupted.")


def fit(runs: Sequence[Run], sets: Sequence[Dataset]) -> None:
    """Train from the latest whole checkpoint until the stopping rule holds.

    Several runs, which may differ in their seed only, train in one program.
    """
    starts = []
    for run in runs:
        saved = run.checkpoints.resume()
        history = saved.progress.history if saved else []
        hosts.on_lead(run.write_metrics, history)
        if not schedule.is_finished(run.config.train, history):
            starts.append((run, saved))
    _train(starts, sets)
    for run in runs:
        history = run.history()
        best = best_epoch(history)["epoch"]
        note(f"{run.path} is finished: epoch {best} of {len(history)} is best")
