"""The hooks by which a user's code watches training, and the callback for TensorBoard."""

from pathlib import Path
from typing import Any

_SAMPLE_CAPTIONS = 8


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


def _sample(captions: list[dict[str, Any]]) -> str:
    """The same few images each time. TensorBoard reads Markdown, so they are a block of code."""
    stride = max(1, len(captions) // _SAMPLE_CAPTIONS)
    lines = []
    for one in captions[::stride][:_SAMPLE_CAPTIONS]:
        lines += [str(one["image_id"]), f"model: {one['caption']}"]
        lines += [f"reference: {one['references'][0]}", ""]
    return "\n".join("    " + " ".join(line.split()) for line in lines)


class TensorBoard(Callback):
    """Writes one run's events. The tags under "step/" count steps, and the others count epochs."""

    def __init__(self, run: Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        # Purging hides what a killed process logged after its last checkpoint.
        self._writer = SummaryWriter(
            str(run / "tensorboard"), purge_step=step + 1, flush_secs=10, filename_suffix=f".{step}"
        )

    def on_step(self, run: Path, metrics: dict[str, Any]) -> None:
        for key in metrics.keys() - {"epoch", "step"}:
            self._writer.add_scalar(f"step/{key}", metrics[key], metrics["step"])

    def on_validation(
        self, run: Path, metrics: dict[str, Any], captions: list[dict[str, Any]]
    ) -> None:
        for key in metrics.keys() - {"epoch", "best", "start"}:
            self._writer.add_scalar(key, metrics[key], metrics["epoch"])
        self._writer.add_text("captions", _sample(captions), metrics["epoch"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
