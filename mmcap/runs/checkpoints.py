"""Checkpoints, through Orbax. They hold host arrays, so they load on any number of devices."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from mmcap.errors import MmcapError

History = list[dict[str, Any]]  # a line of metrics for each epoch

_ITEMS = ("params", "optimizer", "progress")


class _Keep:
    """An Orbax preservation policy: the two latest checkpoints, and the best."""

    def __init__(self, best: int) -> None:
        self.best = best

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {self.best, *sorted(checkpoint.step for checkpoint in checkpoints)[-2:]}
        return [checkpoint.step in kept for checkpoint in checkpoints]


def best_epoch(history: History) -> dict[str, Any]:
    """The line of the last epoch that improved on all before it."""
    return next(line for line in reversed(history) if line["best"])


class Checkpoints:
    """The checkpoints in one folder, each named by the number of train steps before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    @contextmanager
    def _manager(self, **options: Any) -> Iterator[Any]:
        logging.getLogger("absl").setLevel(logging.ERROR)
        settings = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
        with ocp.CheckpointManager(self._folder, options=settings, item_names=_ITEMS) as manager:
            yield manager

    def _restore(self, step: int, item: str, how: Any) -> Any:
        try:
            with self._manager(read_only=True) as manager:
                return manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax and TensorStore raise all kinds, Exception included
            raise MmcapError(
                f"cannot read the checkpoint {self._folder / str(step)}: {str(error)[:200]}. "
                "Restore it from a copy, or delete it to go on from the one before."
            ) from error

    def history(self) -> History:
        """The epochs up to the latest checkpoint."""
        steps = ocp.utils.checkpoint_steps(self._folder) if self._folder.is_dir() else []
        if not steps:
            return []
        return self._restore(max(steps), "progress", ocp.args.JsonRestore())["history"]

    def params(self, step: int) -> Any:
        return self._restore(step, "params", ocp.args.StandardRestore())

    def optimizer(self, step: int, like: Any) -> Any:
        leaves = self._restore(step, "optimizer", ocp.args.StandardRestore())
        return jax.tree.unflatten(jax.tree.structure(like), leaves["leaves"])

    def save(self, params: Any, optimizer: Any, history: History) -> None:
        """Save the state after the last epoch of `history`. It appears whole or not at all."""
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(jax.device_get(params)),
            # As a flat list, so that the format does not depend on how optax nests its state.
            optimizer=ocp.args.StandardSave({"leaves": jax.device_get(jax.tree.leaves(optimizer))}),
            progress=ocp.args.JsonSave({"history": history}),
        )
        keep = _Keep(best_epoch(history)["step"])
        with self._manager(preservation_policy=keep, cleanup_tmp_directories=True) as manager:
            manager.save(history[-1]["step"], args=items, force=True)
