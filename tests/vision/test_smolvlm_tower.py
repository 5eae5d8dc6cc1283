"""SmolVLM's vision tower against transformers, on random weights."""

import numpy as np
import pytest
import tiny_smolvlm
import torch
from numpy.testing import assert_allclose
from PIL import Image

from mmcap import MmcapError
from mmcap.vision.extractor import Extractor, published_recipe

SHAPES = [(40, 40), (61, 100), (300, 47), (2, 400)]


@torch.no_grad()
def test_photographs_of_any_shape_get_the_tokens_of_transformers(tmp_path):
    theirs, processor = tiny_smolvlm.save(tmp_path)
    random = np.random.default_rng(0)
    photos = [Image.fromarray(random.integers(256, size=(*x, 3), dtype=np.uint8)) for x in SHAPES]
    pixels = processor([[photo] for photo in photos], return_tensors="pt").pixel_values[:, 0]
    expected = theirs.model.connector(theirs.model.vision_model(pixels).last_hidden_state)

    found = Extractor(published_recipe(str(tmp_path)))(photos)
    assert_allclose([item["image"] for item in found], expected.flatten(1), atol=1e-4)
    with pytest.raises(MmcapError, match="reads 32 pixels"):
        Extractor(published_recipe(str(tmp_path), size=64))
    with pytest.raises(MmcapError, match="no objects"):
        published_recipe(str(tmp_path), "detr")
