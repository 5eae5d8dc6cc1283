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
from mmcap.training.epoch import Learner, train_epoch
from mmcap.training.feed import Feed
from mmcap.training.interrupts import deferred_interrupts
from mmcap.training.lessons import held_out, lessons_of
from mmcap.training.self_critical import Critic
from mmcap.training.step import TrainState, initial_state
from mmcap.training.validation import Validation


def _state(run: Run, saved: Saved | None) -> TrainState:
    state = initial_state(run.model, run.config.train, run.config.seed)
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


def _line(learner: Learner, validation: Validation, done: PartEpoch) -> dict[str, Any]:
    """Validate a finished epoch, and give its line of metrics."""
    run, state, history = learner.run, learner.state, learner.progress.history
    line: dict[str, Any] = {
        "epoch": len(history) + 1,
        "step": int(state.step),
        "learning_rate": learner.learning_rate(done.batches - 1),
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


def _save(learner: Learner) -> None:
    run, state, progress = learner.run, learner.state, learner.progress
    run.checkpoints.save(int(state.step), *state.stored, progress)
    if progress.part is None:
        run.write_metrics(progress.history)
        _report(run, progress.history[-1])


def _record(learner: Learner, validation: Validation, done: PartEpoch) -> None:
    """Save a part of an epoch, or validate and save a whole one."""
    run, history = learner.run, learner.progress.history
    _check_finite(run, len(history) + 1, done.loss)
    if done.batches < len(learner.feed):
        learner.progress = Progress(history, done)
    else:
        learner.progress = Progress([*history, _line(learner, validation, done)])
    hosts.on_lead(_save, learner)


def _unfinished(learners: Sequence[Learner]) -> list[Learner]:
    return [x for x in learners if not schedule.is_finished(x.run.config.train, x.progress.history)]


def _train(starts: Sequence[tuple[Run, Saved | None]], sets: Sequence[Dataset]) -> None:
    learners, validations = [], {}
    for run, saved in starts:
        languages = " and ".join(run.config.targets)
        note(f"{run.path}: writes {languages}, with {len(run.vocabulary):,} tokens")
        lessons, exam = lessons_of(run.config, sets), held_out(run.config, sets)
        feed, validations[run] = Feed(run, lessons), Validation(run, exam.split, exam.task)
        critic = Critic(run, lessons) if run.config.train.self_critical else None
        progress = saved.progress if saved else Progress([])
        learners.append(Learner(run, feed, _state(run, saved), progress, critic))
    with deferred_interrupts() as interrupted:
        while (learners := _unfinished(learners)) and not interrupted():
            # After a kill between two saves, the seeds that are behind catch up first.
            earliest = min(learner.place for learner in learners)
            group = [learner for learner in learners if learner.place == earliest]
            for learner, done in zip(group, train_epoch(group, interrupted), strict=True):
                _record(learner, validations[learner.run], done)
        for learner in learners:
            step = int(learner.state.step)
            note(f"saved {learner.run.path} at step {step:,}. The same command resumes it.")
    if learners:  # a handler let the program go on
        raise MmcapError(f"training of {learners[0].run.path} was interrupted.")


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
