"""The callback that `train.tensorboard` turns on."""

from pathlib import Path
from typing import Any

from mmcap.training.callbacks import Callback

_SAMPLE_CAPTIONS = 8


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
