"""Real data to decode: Flickr8k with its features, and Multi30K."""

from pathlib import Path

import mmcap
from bench.works import Model


def prepare(folder: Path, model: Model, real: Path) -> None:
    """`real` holds flickr8k/ and multi30k/, as docs/results.md describes them."""
    if not model.features:
        mmcap.prepare("multi30k", real / "multi30k", folder / "data", task=1)
        return
    features = real / "flickr8k/features"
    mmcap.prepare(
        "flickr",
        real / "flickr8k",
        folder / "data",
        features=features / "dinov2-small.npy",
        feature_ids=features / "images.txt",
        objects=features / "dinov2-small-objects.npz",
    )
