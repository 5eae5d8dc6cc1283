"""Making a small run to share, from one checkpoint or from the mean of several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mmcap.base.arguments import checked, takes_urls
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import PathLike
from mmcap.base.writing import NOTHING, is_vacant, staged
from mmcap.runs.run import Checkpoint, Run, Trained, open_run


def open_to_copy(run: PathLike, out: PathLike) -> Run:
    """Open a run from which a new one is to be made at `out`."""
    if not is_vacant(Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    return open_run(run)


def _describe(out: PathLike, epochs: Sequence[int]) -> dict[str, Any]:
    files = [path for path in Path(out).rglob("*") if path.is_file()]
    return {"epochs": list(epochs), "bytes": sum(path.stat().st_size for path in files)}


@checked
@takes_urls(out="write")
def pack(run: PathLike, out: PathLike, *, checkpoint: Checkpoint = "best") -> dict[str, Any]:
    """Write a small copy of a run for others to load.

    It holds one checkpoint's weights in half precision, names no path, and cannot be resumed.

    Args:
        run: A run's folder or URL.
        out: The folder or URL to write.
        checkpoint: "best", "last" or an epoch.

    Returns:
        The "epochs" whose weights it holds, and its size in "bytes".

    >>> pack("run", "packed", checkpoint="last")["epochs"]
    [5]
    """
    trained = open_to_copy(run, out).load(checkpoint)
    with staged(Path(out), replacing=NOTHING) as folder:
        trained.pack(folder)
    return _describe(out, trained.epochs)


@checked
@takes_urls(out="write")
def average(
    run: PathLike, out: PathLike, *, last: int | None = None, epochs: Sequence[int] | None = None
) -> dict[str, Any]:
    """Make a run whose weights are the mean of several checkpoints.

    The result is like a packed run, but stays in float32 and remembers its data set. A run keeps
    the checkpoints of its last `train.keep_epochs` epochs.

    Args:
        run: A run's folder or URL.
        out: The folder or URL to write.
        last: Average this many of the last epochs.
        epochs: Or average these epochs. The default is every epoch that the run has kept.

    Returns:
        The "epochs" that were averaged, and the new run's size in "bytes".

    >>> average("run", "averaged", last=2)["epochs"]
    [4, 5]
    """
    opened = open_to_copy(run, out)
    if last is not None and epochs is not None:
        raise MmcapError("pass either --last or --epochs.")
    count = len(opened.history())
    if last is not None:
        if not 2 <= last <= count:
            raise MmcapError(f"--last must be from 2 to the run's {count} epochs, not {last}.")
        epochs = range(count - last + 1, count + 1)
    chosen = sorted(set(map(int, opened.kept_epochs() if epochs is None else epochs)))
    if len(chosen) < 2:
        raise MmcapError(
            f"averaging needs at least two epochs, not only {some(chosen) or 'none'}. Train with "
            "train.keep_epochs to keep more."
        )
    total = None
    for epoch in chosen:
        params = jax.tree.map(np.float64, jax.device_get(opened.load(epoch).params))
        total = params if total is None else jax.tree.map(np.add, total, params)
    mean = jax.tree.map(lambda x: (x / len(chosen)).astype(np.float32), total)
    with staged(Path(out), replacing=NOTHING) as folder:
        Trained(opened, mean, tuple(chosen)).pack(folder, to_share=False)
    return _describe(out, chosen)
