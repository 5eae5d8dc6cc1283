"""A run in training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from mmcap.data.feed import Feed
from mmcap.inference.model import Model
from mmcap.models.base import Params
from mmcap.runs.metadata import PartEpoch, Progress
from mmcap.runs.run import Run
from mmcap.training import schedule
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import TrainState


@dataclass(eq=False)
class Trainer:
    run: Run
    model: Model
    feed: Feed
    state: TrainState
    progress: Progress
    sampler: ScstSampler | None = None
    auxiliary: Sequence[str] = ()  # the names of the losses that the module sows

    @property
    def place(self) -> tuple[int, int]:
        """The epoch in progress, and its finished batches."""
        return len(self.progress.history) + 1, (self.progress.part or PartEpoch()).batches

    def _rates(self, batches: Sequence[int]) -> list[float]:
        config, history, steps = self.model.config.train, self.progress.history, len(self.feed)
        rate, first = schedule.learning_rate(config, history), len(history) * steps
        return [rate * schedule.rate_share(config, first + batch, steps) for batch in batches]

    def learning_rate(self, batch: int) -> float:
        """The rate for this batch of the epoch in progress."""
        return self._rates([batch])[0]

    def learning_rates(self) -> Float[np.ndarray, " batches"]:
        """The rates for all its batches."""
        return np.array(self._rates(range(len(self.feed))), np.float32)

    def model_with(self, params: Params) -> Model:
        """Unlike `Model.with_params`, this makes no copy, so it serves only until the next step."""
        return replace(self.model, weights=params)
