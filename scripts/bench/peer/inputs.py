"""The training split, whole, on the peer's device."""

from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bench.peer.linear import DEVICE
from bench.trained import BOS, SCALINGS
from mmcap.data.store import Store
from mmcap.text.vocabulary import Vocabulary


def _padded(rows: list[list[int]]) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows))).to(DEVICE)


def _scaled(features: np.ndarray, folder: Path, name: str) -> np.ndarray:
    """As mmcap's side reads them. Its file has the centre, followed by the factor."""
    terms = np.load(folder / SCALINGS)[name]
    return (features - terms[:-1]) * terms[-1]


def items_of(image: np.ndarray, objects: np.ndarray, counts: np.ndarray) -> Tensor:
    """For each image, its objects, then the whole image, and then padding."""
    items = np.concatenate([objects, image[:, None]], axis=1)
    items[np.arange(len(items)), counts] = image
    return torch.from_numpy(items).to(DEVICE)


class Inputs:
    """Token arrays have the axes (steps, captions). `counts` and the lengths are on the host."""

    def __init__(self, folder: Path) -> None:
        data = Store(folder / "data")
        split = data.split("train")
        texts = {lang: list(chain(*split.captions(lang))) for lang in data.languages}
        everything = (text for own in texts.values() for text in own)
        self.vocabulary = Vocabulary.build(everything, 1, drop_unknown=False)
        captions = list(map(self.vocabulary.encode, texts.get("de", texts["en"])))
        self.tokens = _padded([[BOS, *ids] for ids in captions])
        self.lengths = np.array(list(map(len, captions)))
        if "de" in texts:
            sources = list(map(self.vocabulary.encode, texts["en"]))
            self.items, self.counts = _padded(sources).T, np.array(list(map(len, sources)))
            return
        image = _scaled(data.arrays["image"][split.rows], folder, "image")
        offsets = data.arrays.get("object_offsets", np.zeros(len(image) + 1, int))[: len(image) + 1]
        counts = np.diff(offsets) * ("objects" in np.load(folder / SCALINGS))  # if it reads any
        objects = np.zeros((len(image), counts.max(), image.shape[1]), np.float32)
        if counts.any():
            present = np.arange(counts.max()) < counts[:, None]
            objects[present] = _scaled(
                data.arrays["object_features"][: offsets[-1]], folder, "objects"
            )
        own = np.repeat(np.arange(len(image)), list(map(len, split.captions("en"))))
        self.items, self.counts = items_of(image[own], objects[own], counts[own]), counts[own] + 1
