"""Hiding or blurring inputs at random in training, so that a model does not rely on them."""

import numpy as np
from jaxtyping import Float

from mmcap.config.keys import DataConfig
from mmcap.data.batches import Arrays
from mmcap.data.task import FEATURES
from mmcap.text.vocabulary import EOS, PAD, UNK


def with_noise(
    batch: Arrays, config: DataConfig, draws: Float[np.ndarray, "batch words+1"]
) -> Arrays:
    """Mask source tokens, and take from some rows their source or their features, never both.

    `draws` are uniform: one for each row, and then one for each of its source tokens.
    """
    source, own = batch["source"], draws[:, 0]
    source = np.where((draws[:, 1:] < config.mask_source) & (source > EOS), UNK, source)
    if not FEATURES & batch.keys():
        return batch | {"source": source}
    source = np.where(own[:, None] < config.drop_source, PAD, source)
    return batch | {"source": source, "image_mask": own < 1 - config.drop_image}


def with_image_noise(batch: Arrays, config: DataConfig, from_text: bool) -> Arrays:
    """Say how much noise the training step is to add to the image vectors.

    Real photographs get a deviation of zero, so that their batches need no program of their own.
    """
    if not config.text_noise or "image" not in batch:
        return batch
    deviation = config.text_noise if from_text else 0
    return batch | {"image_noise": np.full(len(batch["image"]), deviation, np.float32)}
