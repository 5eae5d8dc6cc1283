"""One pass over the training split."""

import time
from collections.abc import Callable

import numpy as np

from mmcap.console import progress_bar
from mmcap.runs.checkpoints import PartEpoch, Progress
from mmcap.runs.run import Run
from mmcap.training import schedule
from mmcap.training.feed import Feed
from mmcap.training.step import Settings, TrainState, make_step, placed


def train_epoch(
    run: Run,
    feed: Feed,
    state: TrainState,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
) -> tuple[TrainState, PartEpoch]:
    """Go on with the epoch that follows the history, to its end or until told to stop."""
    config, epoch = run.config, len(progress.history) + 1
    update = make_step(run.model, config.train)
    rate = schedule.learning_rate(config.train, progress.history)
    settings = Settings(np.uint32(config.seed), np.float32(rate))
    before = progress.part or PartEpoch()
    state = placed(state.params, state.optimizer, int(state.step), before.loss)
    batches, tokens, start = before.batches, before.tokens, time.perf_counter() - before.seconds
    with progress_bar() as bar:
        title = f"epoch {epoch}/{config.train.max_epochs}"
        task = bar.add_task(title, total=len(feed), completed=batches, rate="")
        for batch in feed.epoch(epoch, batches):
            state = update(state, settings, batch)
            batches, tokens = batches + 1, tokens + int(np.count_nonzero(batch["weights"]))
            speed = tokens / (time.perf_counter() - start)
            bar.update(task, advance=1, rate=f"{speed:,.0f} tokens/s")
            if should_stop():
                break
        loss = float(state.loss)
    return state, PartEpoch(batches, tokens, loss, time.perf_counter() - start)
