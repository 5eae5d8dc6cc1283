"""A split of the data set, whole, on the peer's device."""

from pathlib import Path

import numpy as np
import torch

from bench.peer.linear import DEVICE
from mmcap.data.store import Store
from mmcap.text.vocabulary import Vocabulary


class Inputs:
    def __init__(self, folder: Path, name: str) -> None:
        data = Store(folder / "data")
        self.split = split = data.split(name)
        texts = (texts[0] for texts in data.split("train").captions("en"))
        self.vocabulary = Vocabulary.build(texts, 1, drop_unknown=False)
        image = data.arrays["image"]
        items = [image[split.rows, None]]
        if "object_features" in data.arrays:
            objects = data.arrays["object_features"].reshape(len(image), -1, image.shape[1])
            items.insert(0, objects[split.rows])
        # For each image, any objects and then the whole image.
        self.items = torch.from_numpy(np.concatenate(items, axis=1)).to(DEVICE)
