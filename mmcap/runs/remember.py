"""Giving a model that learnt from captions a memory of those captions."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mmcap.base.arguments import checked, takes_urls
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths
from mmcap.base.writing import NOTHING, staged
from mmcap.data.store import Split, Store
from mmcap.models.recall import MOST_AXES, OWN_SHARE
from mmcap.runs import training_images
from mmcap.runs.feature_checks import check_features
from mmcap.runs.pack import open_to_copy
from mmcap.runs.run import Checkpoint, Run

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


def _training_split(run: Run, path: Path) -> Split:
    data = Store(path)
    data.verify()
    if "sentence" not in data.arrays:
        raise MmcapError(f"{path} has no vectors of captions. `mmcap embed` makes those.")
    check_features(run, split := data.split("train"), frozenset({"image"}))
    return split


@checked
@takes_urls(out="write")
def remember(
    run: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    checkpoint: Checkpoint = "best",
) -> dict[str, Any]:
    """Make a run that looks up the training captions which match a photograph, before it writes.

    The result is like an averaged run. Any captions that the run remembered before are replaced.

    Args:
        run: A translator or Transformer that reads SigLIP's image vectors.
        data: A data set from `embed`, or a list of them. Their training splits are remembered.
        out: The folder or URL to write.
        checkpoint: "best", "last" or an epoch.

    Returns:
        The number of "captions" that it remembers.

    >>> remember("everyday", "birds", "bird-captioner")  # doctest: +SKIP
    {'captions': 2}
    """
    old = open_to_copy(run, out)
    if not hasattr(old.config.model, "remembered") or "image" not in old.widths:
        raise MmcapError(f"{run} is no translator or Transformer that reads the image vector.")
    if not (splits := [_training_split(old, path) for path in as_paths(data)]):
        raise MmcapError("name at least one data set with --data.")
    sentences, images = (
        np.concatenate([split.arrays[name][split.rows] for split in splits]).astype(np.float32)
        for name in ("sentence", "image")
    )
    trained, new = old.load(checkpoint), copy(old)
    weights = recall_weights(sentences, images, old.metadata.scale)
    new.config = replace(old.config, model=replace(old.config.model, remembered=len(sentences)))  # type: ignore[call-arg]
    seen = training_images.hashes_of([image for split in splits for image in split.ids])
    new.training_images = np.union1d(old.training_images, seen)
    params = {**jax.device_get(trained.params), "recall": weights}
    with staged(Path(out), replacing=NOTHING) as folder:
        replace(trained, run=new, params=params).pack(folder, to_share=False)
    return {"captions": len(sentences)}
