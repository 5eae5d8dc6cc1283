"""Making a run to share: from one checkpoint, from the mean of several, or with a memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mmcap.data.scaling import Scaling
from mmcap.data.store import Split, Store
from mmcap.inference.inputs import check_features
from mmcap.inference.model import Model, load
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike, as_paths
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import NOTHING, is_vacant, staged
from mmcap.models.layers import MOST_AXES, OWN_SHARE
from mmcap.runs.metadata import hashes_of
from mmcap.runs.run import Checkpoint, open_run


def _describe(out: PathLike, model: Model) -> dict[str, Any]:
    files = [path for path in Path(out).rglob("*") if path.is_file()]
    return {"epochs": model.weights_from, "bytes": sum(path.stat().st_size for path in files)}


@checked
@takes_urls(out="write")
def pack(
    run: PathLike | Model, out: PathLike, *, checkpoint: Checkpoint = "best"
) -> dict[str, Any]:
    """Write a small copy of a run for others to load.

    It holds one checkpoint's weights in half precision, names no path, and cannot be resumed.

    Args:
        run: A run's folder or URL, or a `Model`.
        out: The folder or URL to write.
        checkpoint: "best", "last" or an epoch.

    Returns:
        The "epochs" whose weights it holds, and its size in "bytes".

    >>> pack("run", "packed", checkpoint="last")["epochs"]
    [5]
    """
    model = load(run, checkpoint=checkpoint)
    model.pack(Path(out), np.float16, keep_paths=False)
    return _describe(out, model)


@checked
@takes_urls(out="write")
def average(
    run: PathLike, out: PathLike, *, last: int | None = None, epochs: Sequence[int] | None = None
) -> dict[str, Any]:
    """Make a run whose weights are the mean of several checkpoints.

    The result is a run as `Model.save` writes it. A run keeps the checkpoints
    of its last `train.keep_epochs` epochs.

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
    if (opened := open_run(run)).packed:
        raise MmcapError(f"{run} is packed, and has one set of weights. Average its original run.")
    model = Model.of_run(opened)
    if last is not None and epochs is not None:
        raise MmcapError("pass either --last or --epochs.")
    count = len(model.history)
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
        params = jax.tree.map(np.float64, opened.params(epoch)[0])
        total = params if total is None else jax.tree.map(np.add, total, params)
    mean = jax.tree.map(lambda x: x / len(chosen), total)
    averaged = replace(model.with_params(mean), history=model.history, epochs=chosen)
    averaged.pack(Path(out), np.float32, keep_paths=True)
    return _describe(out, averaged)


# These were chosen on COCO's and Flickr8k's validation photographs.
_TEMPERATURE, _RECALLED_SHARE = 0.008, 0.7

Vectors = Float[np.ndarray, "captions width"]


def recall_weights(sentences: Vectors, images: Vectors, scale: float) -> dict[str, np.ndarray]:
    """The weights of `Recall`, for a model that reads image vectors divided by `scale`."""
    sentences, images = sentences - sentences.mean(axis=0), images / scale
    axes = np.linalg.eigh(sentences.T @ sentences)[1][:, ::-1][:, :MOST_AXES]
    codes, mean = sentences @ axes, images.mean(axis=0)
    # An image vector is an affine function of its sentence's. The cut-off ignores rounding noise.
    values = np.linalg.lstsq(codes, images - mean, rcond=1e-3)[0]
    return {
        "codes": codes,
        "keys": axes * scale / _TEMPERATURE,
        "values": _RECALLED_SHARE * values,
        "bias": (1 - OWN_SHARE) * mean,
    }


def _extended(
    recall: dict[str, np.ndarray], sentences: Vectors, images: Vectors, scale: float
) -> dict[str, np.ndarray]:
    """The weights of `Recall` with further captions, on the axes that it has."""
    codes = sentences @ recall["keys"] * _TEMPERATURE / scale
    # The old captions' mean is not stored. The new codes' mean must recall the new images' mean.
    offset = images.mean(axis=0) / scale - recall["bias"] / (1 - OWN_SHARE)
    centre = np.linalg.lstsq(recall["values"].T / _RECALLED_SHARE, offset, rcond=1e-3)[0]
    return recall | {"codes": np.concatenate([recall["codes"], codes - codes.mean(0) + centre])}


def _training_split(model: Model, path: Path) -> Split:
    data = Store(path)
    data.verify()
    if "sentence" not in data.arrays:
        raise MmcapError(f"{path} has no vectors of captions. `mmcap embed` makes those.")
    check_features(model, split := data.split("train"), frozenset({"image"}))
    return split


@checked
@takes_urls(out="write")
def remember(
    run: PathLike | Model,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    checkpoint: Checkpoint = "best",
    forget: bool = False,
) -> dict[str, Any]:
    """Make a run that looks up the training captions which match a photograph, before it writes.

    The result is a run as `Model.save` writes it.

    Args:
        run: A translator or Transformer that reads SigLIP's image vectors.
        data: A data set from `embed`, or a list of them. Their training splits are remembered.
        out: The folder or URL to write.
        checkpoint: "best", "last" or an epoch.
        forget: Whether to drop the captions that the run remembers already.

    Returns:
        The number of "captions" that it remembers.

    >>> remember("everyday", "birds", "bird-captioner")  # doctest: +SKIP
    {'captions': 37250}
    """
    old = load(run, checkpoint=checkpoint)
    if not hasattr(old.config.model, "remembered") or "image" not in old.module.reads:
        raise MmcapError(f"{old.name} is no translator or Transformer that reads the image vector.")
    if not (splits := [_training_split(old, path) for path in as_paths(data)]):
        raise MmcapError("name at least one data set with --data.")
    sentences, images = (
        np.concatenate([split.arrays[name][split.rows] for split in splits]).astype(np.float32)
        for name in ("sentence", "image")
    )
    scaling = old.metadata.scalings.get("image", Scaling())
    images -= scaling.terms[0]
    if "recall" in old.weights and not forget:
        known = jax.device_get(old.weights["recall"])
        recall = _extended(known, sentences, images, scaling.scale)
    else:
        recall = recall_weights(sentences, images, scaling.scale)
    seen = hashes_of(image for split in splits for image in split.ids)
    new = replace(
        old,
        network=old.module.clone(remembered=len(recall["codes"])),
        weights={**old.weights, "recall": recall},
        training_images=np.union1d(old.training_images, seen),
    )
    new.pack(Path(out), np.float32, keep_paths=True)
    return {"captions": len(recall["codes"])}


@checked
@takes_urls(out="write")
def merge(run: PathLike | Model, out: PathLike, *, checkpoint: Checkpoint = "best") -> None:
    """Write a fine-tuned SmolVLM or T5 as a folder that transformers loads.

    The adapters are merged into its weights, which are float32. SmolVLM's processor is set not to
    cut photographs into tiles.

    Args:
        run: A run of `vlm/lora` or `t5/lora`, or its `Model`.
        out: The folder or URL to write.
        checkpoint: "best", "last" or an epoch.

    >>> merge("fine-tuned", "for-transformers")  # doctest: +SKIP
    """
    if not is_vacant(Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    model = load(run, checkpoint=checkpoint)
    if model.base is None:
        raise MmcapError(f"{model.name} is no pretrained model with adapters. Use `mmcap pack`.")
    with staged(Path(out), replacing=NOTHING) as folder:
        model.base.write_merged(folder, model.module, model.all_weights)
