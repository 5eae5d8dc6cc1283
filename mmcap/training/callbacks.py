"""The hooks by which a user's code watches training."""

from pathlib import Path
from typing import Any


class Callback:
    """Watches training. Override any of the methods, and pass it in `mmcap.train(callbacks=...)`.

    The methods are called in the training thread, on host 0 only. An exception in one of them
    ends training, and the run resumes from its latest checkpoint.

    >>> import mmcap
    >>> class Printer(mmcap.Callback):
    ...     def on_validation(self, run, metrics, captions):
    ...         print(run.name, metrics["epoch"], len(captions))
    >>> small = {"model.hidden": 8, "train.max_epochs": 1}
    >>> _ = mmcap.train("elliott/mlm", "data", "watched", small, callbacks=[Printer()])
    watched 1 20
    """

    def on_step(self, run: Path, metrics: dict[str, Any]) -> None:
        """Called every `train.log_every` steps, and before a checkpoint for any steps since.

        The device already works on later steps, so a quick callback does not hold it up.

        Args:
            run: The run's folder.
            metrics: The "epoch" and the "step" of the run, both from 1; that step's
                "learning_rate" and "gradient_norm" before clipping; and the mean "loss" of a
                token and the "tokens_per_second" since the previous call.
        """

    def on_validation(
        self, run: Path, metrics: dict[str, Any], captions: list[dict[str, Any]]
    ) -> None:
        """Called once an epoch is validated and saved, and with epoch 0 for the weights of `init`.

        Args:
            run: The run's folder.
            metrics: The epoch's line of `metrics.jsonl`.
            captions: The "image_id", "caption" and "references" of each validation image.
        """

    def on_end(self, run: Path, best: dict[str, Any]) -> None:
        """Called when the run is finished, but not when it is interrupted or fails.

        Args:
            run: The run's folder.
            best: The best epoch's line of `metrics.jsonl`.
        """
