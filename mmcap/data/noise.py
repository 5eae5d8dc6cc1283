"""Hiding inputs at random in training, so that a model learns to do without them."""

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
