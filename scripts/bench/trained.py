"""What mmcap's side leaves for the peers. Reading it imports no JAX."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmcap.config.keys import Config
from mmcap.config.loading import load_config
from mmcap.io.files import read_utf8_json
from mmcap.text.vocabulary import SpecialTokens, Subwords, Vocabulary

PAD, BOS, EOS, UNK = SpecialTokens()  # those of every model that is timed
RUN, WEIGHTS, INPUTS = "trained", "weights.npz", "inputs.npz"
INITIAL, SCALINGS = "initial.npz", "scalings.npz"  # what every side's training starts from


class Exported(NamedTuple):
    config: Config
    vocabulary: Vocabulary
    weights: dict[str, np.ndarray]  # by their paths in the tree, joined by dots
    inputs: dict[str, np.ndarray]  # one batch, with the whole test split


def read(folder: Path) -> Exported:
    config = load_config(folder / RUN / "config.yaml")
    if config.data.subwords:
        vocabulary: Vocabulary = Subwords((folder / RUN / "subwords.model").read_bytes(), False)
    else:
        vocabulary = Vocabulary(read_utf8_json(folder / RUN / "vocabulary.json")["words"], False)
    return Exported(
        config, vocabulary, dict(np.load(folder / WEIGHTS)), dict(np.load(folder / INPUTS))
    )
