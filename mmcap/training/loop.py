"""The epoch loop: train, validate, save."""

import math
from typing import Any

import jax

from mmcap.console import note
from mmcap.data.store import Dataset
from mmcap.errors import MmcapError
from mmcap.evaluation.validation import Validation
from mmcap.runs.checkpoints import History, PartEpoch, Progress, Saved, best_epoch
from mmcap.runs.run import Run, Trained
from mmcap.training import schedule
from mmcap.training.epoch import train_epoch
from mmcap.training.feed import Feed
from mmcap.training.interrupts import deferred_interrupts
from mmcap.training.step import TrainState, initial_state, placed


def _state(run: Run, saved: Saved | None) -> TrainState:
    state = initial_state(run.model, run.config.train, run.config.seed)
    if saved is None:
        return state
    run.check_params(saved.params)
    epochs, part = len(saved.progress.history), saved.progress.part
    place = f"after step {part.batches} of epoch {epochs + 1}" if part else f"after epoch {epochs}"
    note(f"resuming {run.path} {place}")
    optimizer = jax.tree.unflatten(jax.tree.structure(state.optimizer), saved.optimizer_leaves)
    return placed(saved.params, optimizer, saved.step)


def _report(run: Run, line: dict[str, Any]) -> None:
    scores = ", ".join(
        f"{key[4:]} {value:.2f}"
        for key, value in line.items()
        if key.startswith("val_") and key != "val_seconds"
    )
    note(
        f"epoch {line['epoch']}: loss {line['train_loss']:.3f}, "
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


def _line(
    run: Run, validation: Validation, state: TrainState, history: History, done: PartEpoch
) -> dict[str, Any]:
    """Validate a finished epoch, and give its line of metrics."""
    config = run.config.train
    line: dict[str, Any] = {
        "epoch": len(history) + 1,
        "step": int(state.step),
        "learning_rate": schedule.learning_rate(config, history),
        "train_loss": done.loss / done.tokens,
        "train_tokens": done.tokens,
        "train_seconds": round(done.seconds, 3),
        **validation.measure(Trained(run, state.params)),
    }
    _check_finite(run, line["epoch"], line["val_perplexity"])
    return line | {"best": schedule.improves(config.select, line, history)}


def _train(run: Run, data: Dataset, saved: Saved | None) -> History:
    note(f"{run.path}: writes {run.config.language}, with {len(run.vocabulary):,} tokens")
    feed = Feed(run, run.captioned(data, "train"))
    validation = Validation(run, run.captioned(data, "val"))
    state, progress = _state(run, saved), saved.progress if saved else Progress([])
    with deferred_interrupts() as interrupted:
        while not (schedule.is_finished(run.config.train, progress.history) or interrupted()):
            history = progress.history
            state, done = train_epoch(run, feed, state, progress, interrupted)
            _check_finite(run, len(history) + 1, done.loss)
            if done.batches < len(feed):
                progress = Progress(history, done)
            else:
                progress = Progress([*history, _line(run, validation, state, history, done)])
            run.checkpoints.save(int(state.step), state.params, state.optimizer, progress)
            if progress.part is None:
                run.write_metrics(progress.history)
                _report(run, progress.history[-1])
        if interrupted():
            note(f"saved {run.path} at step {int(state.step):,}. The same command resumes it.")
    if not schedule.is_finished(run.config.train, progress.history):
        raise MmcapError(f"training of {run.path} was interrupted.")  # a handler let it go on
    return progress.history


def fit(run: Run, data: Dataset) -> History:
    """Train from the latest whole checkpoint until the stopping rule holds."""
    saved = run.checkpoints.resume()
    history = saved.progress.history if saved else []
    run.write_metrics(history)
    if not schedule.is_finished(run.config.train, history):
        history = _train(run, data, saved)
    note(f"{run.path} is finished: epoch {best_epoch(history)['epoch']} of {len(history)} is best")
    return history
