"""Generated captions and features at the size of Elliott et al.'s model on Multi30K German."""

from pathlib import Path

import numpy as np

import mmcap
from mmcap.files import write_text
from mmcap.text.vocabulary import SPECIALS

VOCABULARY = 5382
FEATURES = 4096
# A log-normal fit to the words a caption in Multi30K task 1 German, less its rare words.
_LOG_MEAN, _LOG_DEVIATION, _LONGEST = 2.30, 0.36, 39
_VALIDATION = 2


def prepare(folder: Path, captions: int) -> Path:
    """Write a data set whose words follow Zipf's law, and return its path."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(_LOG_MEAN, _LOG_DEVIATION, captions + _VALIDATION)
    lengths = np.clip(lengths.round().astype(int), 1, _LONGEST)
    weights = 1 / np.arange(1, VOCABULARY - len(SPECIALS) + 1)
    words = random.choice(len(weights), lengths.sum(), p=weights / weights.sum())
    # Every word occurs in training, so that a small set has the full output layer.
    trained = lengths[:captions].sum()
    present = min(trained, len(weights))
    words[random.choice(trained, present, replace=False)] = np.arange(present)
    texts = [" ".join(f"w{n}" for n in row) for row in np.split(words, np.cumsum(lengths)[:-1])]
    names = [f"{number}.jpg" for number in range(len(texts))]
    for split, rows in (("train", slice(captions)), ("val", slice(captions, None))):
        write_text(folder / "task1/image_splits" / f"{split}.txt", "\n".join(names[rows]))
        write_text(folder / "task1/raw" / f"{split}.de", "\n".join(texts[rows]))
    write_text(folder / "images.txt", "\n".join(names))
    np.save(folder / "features.npy", random.random((len(names), FEATURES), np.float32))
    mmcap.prepare("multi30k", folder, folder / "data", features=folder)
    return folder / "data"
